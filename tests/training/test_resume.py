"""A checkpoint resumes only under the settings that it was trained with."""

import json
import shutil

import pytest
from peft import LoraConfig

import runs
import tiny
from hf_debias import DebiasConfig, DebiasTrainer, UserError

SETTINGS = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "optim": "adamw_torch"}
# All that the first release recorded, besides the backbone's and the method's settings.
FIRST_RELEASE_KEYS = {"method", "the training data's fingerprint", "questions_per_step", "seed", "data_seed"}
FIRST_RELEASE_KEYS |= {"learning_rate", "optim", "base_model", "lora_r", "curriculum", "train_runtime"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    runs.train_model("llava", directory, **SETTINGS)
    return directory / "checkpoint-2"


def copy_as_first_release(checkpoint, destination):
    shutil.copytree(checkpoint, destination)
    run_record = json.loads((checkpoint / "run.json").read_text())
    (destination / "run.json").write_text(json.dumps({key: run_record[key] for key in FIRST_RELEASE_KEYS}))
    return destination


def test_resume_names_every_changed_setting(checkpoint, tmp_path):
    changes = {"weight_decay": 0.1, "lr_scheduler_type": "cosine", "max_grad_norm": 0.5, "warmup_steps": 2}
    changes |= {"adam_beta2": 0.9, "share_images": False, "disable_dropout": True, "system_prompt": "Be brief."}
    for source in (checkpoint, copy_as_first_release(checkpoint, tmp_path / "old")):
        with pytest.raises(UserError) as error:
            runs.create_trainer("llava", tmp_path / "run", **SETTINGS | changes).train(source)
        differences = str(error.value).partition("another run: ")[2].partition(". Restore")[0].split("; ")
        assert {text.partition(" was ")[0]: text.partition(", is ")[2] for text in differences} == {
            name: str(value) for name, value in changes.items()
        }


def test_resume_refuses_other_question_types(checkpoint, tmp_path):
    rows = [row | {"question_type": "one type"} for row in runs.get_scenes()["train"]]
    with pytest.raises(UserError, match="labels was"):
        runs.create_trainer("llava", tmp_path, rows, **SETTINGS).train(checkpoint)


def test_resume_refuses_other_lora_variant(checkpoint, tmp_path):
    args = DebiasConfig(str(tmp_path), **SETTINGS | runs.QUIET)
    config = LoraConfig(r=4, lora_alpha=8, use_rslora=True)
    trainer = DebiasTrainer(
        tiny.get_model_options("llava")["model_name_or_path"], args, runs.get_scenes()["train"], peft_config=config
    )
    with pytest.raises(UserError, match="use_rslora was False, is True"):
        trainer.train(checkpoint)


def test_old_checkpoint_resumes_with_non_default_settings(tmp_path):
    settings = SETTINGS | {"weight_decay": 0.1, "lr_scheduler_type": "cosine", "warmup_steps": 1, "max_grad_norm": 0.5}
    expected = runs.get_trained_weights(runs.train_model("llava", tmp_path / "complete", **settings).model)
    old_checkpoint = copy_as_first_release(tmp_path / "complete" / "checkpoint-2", tmp_path / "old")
    trainer = runs.create_trainer("llava", tmp_path / "resumed", **settings)
    with pytest.raises(UserError, match='does not record max_grad_norm, .* add "max_grad_norm": 0.5 to'):
        trainer.train(old_checkpoint)
    (old_checkpoint / "run.json").write_text(
        (old_checkpoint / "run.json").read_text().replace("{", '{"max_grad_norm": 0.5, ', 1)
    )
    trainer.train(old_checkpoint)
    runs.assert_close(runs.get_trained_weights(trainer.model), expected)


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_old_checkpoint_resumes_only_if_answer_ids_are_unchanged(family, real_processor_model, tmp_path):
    settings = real_processor_model(family) | SETTINGS | {"max_steps": 3, "system_prompt": None, "warmup_steps": 0.03}
    runs.train_model(settings, tmp_path / "complete")
    old_checkpoint = copy_as_first_release(tmp_path / "complete" / "checkpoint-2", tmp_path / "old")
    trainer = runs.create_trainer(settings, tmp_path / "resumed")
    if family == "llava":
        with pytest.raises(UserError, match="trained on other token ids"):
            trainer.train(old_checkpoint)
    else:
        assert trainer.train(old_checkpoint).global_step == 3
