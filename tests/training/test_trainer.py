import json
import logging

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForImageTextToText, TrainerCallback

import runs
import tiny
from hf_debias import AUGIConfig, AUGITrainer, BayesVQAConfig, BayesVQATrainer, DebiasConfig, UserError, VQAModel
from hf_debias.data import get_column
from hf_debias.data.benchmarks.synthetic_scenes import load_scenes
from hf_debias.training.distributed.inference import compute_scores


def test_augi_trainer_logs_loss_terms_and_gate_to_tensorboard(tmp_path):
    args = AUGIConfig(str(tmp_path), uncertainty="margin", logging_steps=1, report_to="tensorboard", **runs.QUIET)
    trainer = AUGITrainer(
        tiny.get_model_options("llava")["model_name_or_path"],
        args,
        runs.get_scenes()["train"],
        runs.get_scenes()["test"],
    )
    trainer.train()
    entry = trainer.state.log_history[1]
    losses = {name: value for name, value in entry.items() if name.startswith("loss_")}
    assert losses.keys() == {"loss_answer", "loss_gate_regulariser", "loss_gate_error"}
    assert sum(losses.values()) == pytest.approx(entry["loss"], rel=1e-4)
    assert 0 < entry["gate_mean"] < 1 and entry["gate_std"] > 0
    tags = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload().Tags()["scalars"]
    assert {"train/loss_answer", "train/gate_std", "eval/balanced_accuracy"} < set(tags)


def test_trainer_accepts_loaded_model_and_raw_dataset(tmp_path):
    rows = runs.get_scenes()["train"].select(range(8))
    dataset = Dataset.from_dict(
        {
            "image": [Image.open(path) for path in get_column(rows, "image")],
            "question": get_column(rows, "question"),
            "answer": [answers[0] for answers in get_column(rows, "answers")],
        }
    )
    model_directory = tiny.get_model_options("llava")["model_name_or_path"]
    results = []
    for index, model in enumerate(
        [
            model_directory,
            AutoModelForImageTextToText.from_pretrained(model_directory),
            VQAModel.from_pretrained(model_directory),
        ]
    ):
        trainer = BayesVQATrainer(model, BayesVQAConfig(str(tmp_path / str(index)), lora_r=2, **runs.QUIET), dataset)
        assert trainer.train().metrics["train_questions"] == 3 * len(trainer.train_dataset)
        results.append(runs.get_trained_weights(trainer.model))
    runs.assert_close(results[1], results[0])
    runs.assert_close(results[2], results[0])


@pytest.mark.parametrize("backbone", ["llava", "updn"])
def test_trainer_continues_from_trained_model(backbone, tmp_path):
    first = runs.train_model(backbone, tmp_path / "first", method="augi")
    second = runs.create_trainer({"model_name_or_path": str(tmp_path / "first")}, tmp_path / "second", method="augi")
    runs.assert_close(second.model.backbone.state_dict(), first.model.backbone.state_dict())
    second.train()
    assert runs.get_trained_weights(second.model).keys() == runs.get_trained_weights(first.model).keys()


def test_validation_split_is_grouped_by_image_and_independent_of_seed(tmp_path):
    table = load_scenes(train_images=40, test_images=0)["train"]
    first, second = (
        runs.create_trainer("updn", tmp_path, table, validation_fraction=None, seed=seed) for seed in (1, 2)
    )
    assert get_column(first.eval_dataset, "question_id") == get_column(second.eval_dataset, "question_id")
    assert len(first.train_dataset) + len(first.eval_dataset) == len(table)
    assert not set(get_column(first.eval_dataset, "image")) & set(get_column(first.train_dataset, "image"))
    assert len(runs.create_trainer("updn", tmp_path, table, table, max_eval_questions=10).eval_dataset) == 10


def test_trainer_uses_all_rows_and_logs_it_when_images_are_too_few(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hf_debias"):
        trainer = runs.create_trainer(
            "updn", tmp_path, runs.get_scenes()["train"].select(range(5)), validation_fraction=None
        )
    assert (len(trainer.train_dataset), trainer.eval_dataset) == (5, None)
    assert "Training on all 5 questions" in caplog.text


def test_classifier_answers_come_only_from_training_rows(tmp_path):
    validation = [row | {"answers": ["mauve"]} for row in runs.get_scenes()["test"]]
    trainer = runs.create_trainer("updn", tmp_path, validation=validation)
    assert set(trainer.model.backbone.vocabularies.answers) == {
        answers[0] for answers in get_column(runs.get_scenes()["train"], "answers")
    }


@pytest.mark.parametrize(("method_settings", "expected_step"), [({}, 4), ({"vision_gate": 1.0}, 6)])
def test_final_model_is_last_checkpoint_not_significantly_worse_unless_method_disables_selection(
    method_settings, expected_step, tmp_path, monkeypatch
):
    balanced_accuracies, weights_by_step = [30, 80, 50, 76, 72, 20, 76], {}

    def compute_scripted_scores(*arguments):
        step = trainer.state.global_step
        weights_by_step.setdefault(step, runs.get_trained_weights(trainer.model))
        balanced_accuracy = balanced_accuracies.pop(0)
        intervals = {"balanced_accuracy": [balanced_accuracy - 5, balanced_accuracy + 5]}
        return compute_scores(*arguments) | {
            "balanced_accuracy": balanced_accuracy,
            "accuracy": step,
            "intervals": intervals,
        }

    monkeypatch.setattr("hf_debias.training.evaluation_trainer.compute_scores", compute_scripted_scores)
    settings = {"save_strategy": "steps", "save_steps": 5, "eval_steps": 1, "method": "augi"}
    settings["method_settings"] = method_settings | {"fit_gates": False}
    trainer = runs.create_trainer("updn", tmp_path, validation=runs.get_scenes()["test"], **settings)
    trainer.train()
    torch.testing.assert_close(
        runs.get_trained_weights(VQAModel.from_pretrained(tmp_path)), weights_by_step[expected_step]
    )
    assert [entry["step"] for entry in json.loads((tmp_path / "validation_history.json").read_text())] == [*range(1, 7)]


def test_fit_gates_changes_only_gate_weights(tmp_path):
    settings = {
        "method": "augi",
        "validation": runs.get_scenes()["test"],
        "num_train_epochs": 10,
        "learning_rate": 0.01,
    }
    fitted, unfitted = (
        runs.get_trained_weights(
            runs.train_model(
                "updn", tmp_path / str(fits_gates), method_settings={"fit_gates": fits_gates}, **settings
            ).model
        )
        for fits_gates in (True, False)
    )
    assert all(".gates.learned." in name for name in fitted if not fitted[name].equal(unfitted[name]))


def test_trainer_uses_adamax_when_requested(tmp_path):
    assert type(runs.train_model("llava", tmp_path, optim="adamax").optimizer.optimizer) is torch.optim.Adamax


def test_train_replaces_finished_run_only_with_overwrite_output_dir(tmp_path):
    runs.train_model("updn", tmp_path, save_strategy="steps", num_train_epochs=3)
    (tmp_path / "notes.txt").write_text("user content")
    saved_bytes = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="already holds a model"):
        runs.train_model("updn", tmp_path, seed=5)
    assert (tmp_path / "model.safetensors").read_bytes() == saved_bytes
    runs.train_model("updn", tmp_path, seed=5, overwrite_output_dir=True)
    assert (tmp_path / "notes.txt").exists() and not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "logit_adjust"}, "method was sft, is logit_adjust"),
        ({"train": runs.get_scenes()["test"]}, "training data's fingerprint"),
        ({"per_device_train_batch_size": 4}, "questions_per_step was 8, is 4"),
        ({"lora_r": 2}, "lora_r was 4, is 2"),
    ],
)
def test_resume_raises_naming_changed_setting(change, message, tmp_path):
    runs.train_model("llava", tmp_path, save_strategy="steps", max_steps=1)
    with pytest.raises(UserError, match=message):
        runs.create_trainer("llava", tmp_path, **change).train(resume_from_checkpoint=True)


def test_resume_skips_truncated_checkpoint_and_starts_at_zero_without_checkpoint(tmp_path):
    class CrashCallback(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 4:
                raise MemoryError

    settings = {"save_strategy": "steps", "save_steps": 2, "method": "augi", "curriculum": True}
    uninterrupted = runs.create_trainer("llava", tmp_path / "uninterrupted", **settings)
    uninterrupted.train(resume_from_checkpoint=True)
    with pytest.raises(MemoryError):
        runs.train_model("llava", tmp_path / "crashed", callbacks=[CrashCallback()], **settings)
    (tmp_path / "crashed/checkpoint-4/trainer_state.json").write_text('{"global_st')
    (tmp_path / "crashed/checkpoint-4/optimizer.pt").write_bytes(b"PK")
    resumed = runs.create_trainer("llava", tmp_path / "crashed", **settings)
    resumed.train(resume_from_checkpoint=True)
    runs.assert_close(runs.get_trained_weights(resumed.model), runs.get_trained_weights(uninterrupted.model))


def test_resume_takes_no_step_when_run_is_finished(tmp_path):
    settings = {"save_strategy": "steps", "max_steps": 4}
    finished = runs.train_model("llava", tmp_path, **settings)
    resumed = runs.create_trainer("llava", tmp_path, **settings)
    assert resumed.train(resume_from_checkpoint=True).global_step == 4
    runs.assert_close(runs.get_trained_weights(resumed.model), runs.get_trained_weights(finished.model))


@pytest.mark.parametrize(
    ("create_config", "message"),
    [
        (lambda: AUGIConfig(uncertainty="invalid"), "choose from entropy, margin, ensemble"),
        (lambda: DebiasConfig(debias_strength=-1), "0 or more"),
        (lambda: DebiasConfig(method="ruby"), "Unknown method 'ruby'.*rubi"),
        (lambda: DebiasConfig(method="lpf", method_settings={"gamma": 1}), "no setting gamma.*lpf_gamma"),
        (lambda: AUGITrainer("updn", DebiasConfig()), "takes a AUGIConfig"),
    ],
)
def test_config_error_names_invalid_setting(create_config, message):
    with pytest.raises(UserError, match=message):
        create_config()


def test_evaluate_excludes_trained_questions(tmp_path):
    trainer, splits = runs.train_model("llava", tmp_path, max_steps=1), runs.get_scenes()
    overlapping = concatenate_datasets([splits["test"], splits["train"].select(range(5))])
    assert trainer.evaluate(overlapping, metric_key_prefix="test")["test_n"] == len(splits["test"])
    trainer.create_model_card()
    assert "were themselves trained on VQA v2" in (tmp_path / "README.md").read_text()


def test_history_has_same_question_types_for_gates_and_accuracies(tmp_path):
    train, test = (runs.get_scenes()[name].remove_columns("question_type") for name in ("train", "test"))
    entry = runs.train_model("updn", tmp_path, train, test, method="augi").history[-1]
    assert entry["gate_per_question_type"].keys() == entry["per_question_type"].keys()


@pytest.mark.slow
def test_torch_compile_changes_no_weight(tmp_path):
    eager, compiled = (
        runs.train_model(
            "llava", tmp_path / str(is_compiled), method="augi", torch_compile=is_compiled, **runs.COMPARABLE
        )
        for is_compiled in (False, True)
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    runs.assert_close(runs.get_trained_weights(compiled.model), runs.get_trained_weights(eager.model))
