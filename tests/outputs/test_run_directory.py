"""Training and saving replace only what an earlier run wrote, and only with a complete and finite model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

import runs
import tiny
from hf_debias import UserError, VQAModel
from hf_debias.cli import main
from hf_debias.data.text import split_words
from hf_debias.hub.publishing import collect_public_files

CHECKPOINTS = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}


class AfterStepCallback(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.action(model)


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def write_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user content")


def list_checkpoints(directory):
    return sorted(path.parent.name for path in directory.rglob("run.json"))


def fill_with_nan(model):
    next(weight for weight in model.parameters() if weight.requires_grad).data.fill_(torch.nan)


@pytest.mark.parametrize(
    "name",
    ["README.md", "answers.json", "checkpoint-500/model.safetensors", "model-00001-of-00002.safetensors"],
)
def test_train_refuses_directory_with_foreign_file_even_when_overwriting(name, tmp_path):
    write_file(tmp_path / name)
    with pytest.raises(UserError, match=f"did not write.*{Path(name).name}"):
        runs.train_model("updn", tmp_path, overwrite_output_dir=True, **CHECKPOINTS)
    assert read_tree(tmp_path) == {name: b"user content"}


@pytest.mark.parametrize("has_record", [True, False])
def test_overwrite_replaces_earlier_run_and_keeps_user_files(has_record, tmp_path):
    runs.train_model("llava", tmp_path, **CHECKPOINTS | {"max_steps": 5})
    if not has_record:
        (tmp_path / ".hf_debias_files.json").unlink()
    user_files = ["config.json", "scores.json", "checkpoint-5/scores.json", "checkpoint-1-copy/model.safetensors"]
    for name in user_files:
        write_file(tmp_path / name)
    runs.train_model("updn", tmp_path, overwrite_output_dir=True, save_total_limit=1, **CHECKPOINTS)
    files = read_tree(tmp_path)
    assert [files[name] for name in user_files] == [b"user content"] * 4
    assert not [name for name in files if "adapter" in name or "tokenizer" in name or "replaced" in name]
    assert list_checkpoints(tmp_path) == ["checkpoint-3"]
    assert VQAModel.from_pretrained(tmp_path).backbone.kind == "classifier"


@pytest.mark.parametrize("backbone", ["llava", "lxmert"])
def test_rotation_leaves_no_file_of_deleted_checkpoint(backbone, tmp_path):
    runs.train_model(backbone, tmp_path, **CHECKPOINTS)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_train_command_refuses_base_model_as_output_directory(overwrite, tmp_path):
    base = shutil.copytree(tiny.get_model_options("llava")["model_name_or_path"], tmp_path / "base")
    files = read_tree(base)
    flags = {"model_name_or_path": base, "dataset": "scenes", "output_dir": base, "overwrite_output_dir": overwrite}
    with pytest.raises(SystemExit, match="is an input") as error:
        main(["train", *runs.format_flags(flags)])
    assert "overwrite" not in str(error.value).replace(str(tmp_path), "")
    assert read_tree(base) == files


@pytest.mark.parametrize("source", ["", "checkpoint-3"])
def test_train_refuses_to_replace_model_that_it_starts_from(source, tmp_path):
    runs.train_model("llava", tmp_path, **CHECKPOINTS)
    with pytest.raises(UserError, match="is an input"):
        runs.train_model({"model_name_or_path": str(tmp_path / source)}, tmp_path, overwrite_output_dir=True)


def test_save_refuses_base_model_directory(tmp_path):
    base = shutil.copytree(tiny.get_model_options("llava")["model_name_or_path"], tmp_path / "base")
    files, trainer = read_tree(base), runs.create_trainer({"model_name_or_path": str(base)}, tmp_path / "run")
    for save in (trainer.model.save_pretrained, trainer.save_model):
        with pytest.raises(UserError, match="did not write"):
            save(base)
    assert read_tree(base) == files


def test_save_model_keeps_results_of_run_and_works_during_training(tmp_path):
    trainer = runs.create_trainer(
        "llava", tmp_path, callbacks=[AfterStepCallback(1, lambda _: trainer.save_model())], max_steps=2
    )
    trainer.train()
    files = read_tree(tmp_path)
    trainer.save_model()
    trainer.create_model_card()
    assert read_tree(tmp_path) == files


def test_overwrite_keeps_earlier_run_until_new_one_is_complete(tmp_path):
    runs.train_model("llava", tmp_path, **CHECKPOINTS)
    earlier_files = read_tree(tmp_path)
    settings = CHECKPOINTS | {"seed": 1, "overwrite_output_dir": True}
    with pytest.raises(UserError, match="not finite"):
        runs.train_model("llava", tmp_path, callbacks=[AfterStepCallback(2, fill_with_nan)], **settings)
    files = read_tree(tmp_path)
    assert all(files[name] == content for name, content in earlier_files.items() if "/" not in name)
    assert set(earlier_files.values()) < set(files.values())
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]

    runs.create_trainer("llava", tmp_path, **CHECKPOINTS, seed=1).train(resume_from_checkpoint=True)
    assert json.loads((tmp_path / "train_results.json").read_text())["seed"] == 1
    assert list_checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-3"]


def test_resume_from_other_directory_refuses_directory_of_another_run(tmp_path):
    runs.train_model("updn", tmp_path / "first", **CHECKPOINTS)
    runs.train_model("updn", tmp_path / "second", max_steps=1)
    with pytest.raises(UserError, match="already holds a model"):
        runs.create_trainer("updn", tmp_path / "second", **CHECKPOINTS).train(tmp_path / "first" / "checkpoint-2")


def test_second_run_is_refused_while_first_is_training(tmp_path):
    errors = []

    def start_second_run(_model):
        with pytest.raises(UserError) as error:
            runs.train_model("updn", tmp_path, overwrite_output_dir=True)
        errors.append(str(error.value))

    runs.train_model("llava", tmp_path, callbacks=[AfterStepCallback(1, start_second_run)], max_steps=2)
    assert errors == [f"Another command is writing {tmp_path}. Wait for it to end, or choose another path."]
    assert VQAModel.from_pretrained(tmp_path).backbone.kind == "generator"


@pytest.mark.parametrize("backbone", ["llava", "blip", "updn"])
@pytest.mark.parametrize("save_strategy", ["no", "steps"])
def test_train_saves_nothing_if_last_step_overflows(backbone, save_strategy, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        runs.train_model(backbone, tmp_path, max_steps=1, learning_rate=1e30, save_strategy=save_strategy)
    assert not read_tree(tmp_path)


@pytest.mark.parametrize("backbone", ["llava", "updn"])
def test_model_with_non_finite_weights_neither_answers_nor_saves(backbone, tmp_path):
    model = runs.create_trainer(backbone, tmp_path).model
    fill_with_nan(model)
    with pytest.raises(UserError, match="not finite"):
        model.predict_dataset(runs.get_scenes()["test"])
    with pytest.raises(UserError, match="not finite"):
        model.save_pretrained(tmp_path)
    assert not read_tree(tmp_path)


def test_train_refuses_user_files_under_names_of_deleted_run(tmp_path):
    runs.train_model("updn", tmp_path, max_steps=1)
    for path in tmp_path.glob("[!.]*"):
        path.unlink()
    write_file(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="did not write.*model.safetensors"):
        runs.train_model("updn", tmp_path, max_steps=1)


def test_rotation_and_upload_skip_user_files_in_checkpoint(tmp_path):
    trainer = runs.train_model("llava", tmp_path, **CHECKPOINTS)
    user_files = ["README.md", "answers.json", "scores.json"]
    for name in user_files:
        write_file(tmp_path / "checkpoint-3" / name)
    uploaded_names = collect_public_files(trainer.model.backbone, tmp_path / "checkpoint-3").keys()
    assert "optimizer.pt" in uploaded_names and uploaded_names.isdisjoint(user_files)
    runs.train_model("llava", tmp_path, **CHECKPOINTS | {"max_steps": 5}, resume_from_checkpoint="true")
    assert read_tree(tmp_path / "checkpoint-3") == dict.fromkeys(user_files, b"user content")


def test_train_refuses_foreign_checkpoint_that_has_run_file(tmp_path):
    write_file(tmp_path / "checkpoint-500" / "model.safetensors")
    (tmp_path / "checkpoint-500" / "run.json").write_text('{"experiment": 7}')
    with pytest.raises(UserError, match="did not write"):
        runs.train_model("updn", tmp_path, **CHECKPOINTS)


def test_train_refuses_to_delete_replaced_checkpoint_that_it_starts_from(tmp_path):
    runs.train_model("llava", tmp_path, **CHECKPOINTS)
    source = shutil.copytree(tmp_path / "checkpoint-3", tmp_path / "replaced_checkpoints" / "id" / "checkpoint-3")
    with pytest.raises(UserError, match="is an input"):
        runs.train_model({"model_name_or_path": str(source)}, tmp_path, overwrite_output_dir=True)


def test_save_pretrained_removes_results_of_model_that_it_replaces(tmp_path):
    runs.train_model("llava", tmp_path / "run", max_steps=1)
    classifier = runs.create_trainer("updn", tmp_path / "unused").model
    for name in ("run", "fresh"):
        classifier.save_pretrained(tmp_path / name)
    assert read_tree(tmp_path / "run") == read_tree(tmp_path / "fresh")


def test_save_pretrained_accepts_identical_processor_files(tmp_path):
    model = runs.create_trainer("llava", tmp_path).model
    model.processor.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert VQAModel.from_pretrained(tmp_path).method == "sft"


def test_train_saves_nothing_if_only_later_questions_overflow(tmp_path):
    def overflow_on_word(model):
        backbone = model.backbone
        last_question = trainer.train_examples[-1].text
        word = min(set(split_words(last_question)) - set(split_words(trainer.train_examples[0].text)))
        word_id = backbone.vocabularies.words.word_ids[word]
        backbone.embedding.register_forward_hook(lambda _, ids, states: states / (ids[0] != word_id)[..., None] * 0)

    trainer = runs.create_trainer("updn", tmp_path, callbacks=[AfterStepCallback(1, overflow_on_word)], max_steps=1)
    with pytest.raises(UserError, match="outputs are not finite"):
        trainer.train()
