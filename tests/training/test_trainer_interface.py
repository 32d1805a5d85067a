"""The parts of the `transformers.Trainer` interface that users' scripts and subclasses rely on."""

import ast
import json
import math
import re
from dataclasses import fields

import optuna
import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import PredictionOutput

import runs
import tiny
from hf_debias import DebiasConfig, DebiasTrainer, UserError, VQAModel
from hf_debias.data import get_column
from hf_debias.training import trainer_hooks
from hf_debias.training.unsupported_arguments import UNSUPPORTED_FIELDS

CHECKPOINTS = {"save_strategy": "steps", "save_steps": 1, "eval_steps": 1, "max_steps": 3}
SMALL_MICRO_BATCHES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "share_images": False}


def get_test_rows():
    return runs.get_scenes()["test"].select(range(12))


def create_trainer(output_directory, trainer_class=DebiasTrainer, settings=None, **keywords):
    values = tiny.get_model_options("updn") | runs.QUIET | {"validation_fraction": 0, "save_strategy": "no"}
    values |= {"per_device_train_batch_size": 8, "max_steps": 2, "warmup_steps": 0} | (settings or {})
    model = values.pop("model_name_or_path")
    keywords = ({} if "model_init" in keywords else {"model": model}) | keywords
    keywords.setdefault("train_dataset", runs.get_scenes()["train"])
    return trainer_class(args=DebiasConfig(str(output_directory), **values), **keywords)


def train_weights(*arguments, **keywords):
    trainer = create_trainer(*arguments, **keywords)
    trainer.train()
    return runs.get_trained_weights(trainer.model)


# compute_loss and data_collator.


class DoubledLossTrainer(DebiasTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        losses, _ = model(inputs)
        return 2 * losses["answer"].mean()


def test_compute_loss_override_sets_gradients_and_eval_loss_for_any_micro_batch_size(tmp_path):
    settings = runs.COMPARABLE | {"max_grad_norm": 0}
    default = create_trainer(tmp_path / "default", settings=settings | {"learning_rate": 0.1})
    doubled = create_trainer(tmp_path / "doubled", DoubledLossTrainer, settings | SMALL_MICRO_BATCHES)
    assert doubled.train().training_loss == pytest.approx(2 * default.train().training_loss, rel=1e-4)
    runs.assert_close(runs.get_trained_weights(doubled.model), runs.get_trained_weights(default.model))
    default_loss, doubled_loss = (trainer.evaluate(get_test_rows())["eval_loss"] for trainer in (default, doubled))
    assert doubled_loss == pytest.approx(2 * default_loss, rel=1e-4)


def test_train_raises_when_compute_loss_override_is_not_finite(tmp_path):
    class NaNTrainer(DebiasTrainer):
        def compute_loss(self, *arguments, **keywords):
            return super().compute_loss(*arguments, **keywords) * math.nan

    with pytest.raises(UserError, match="compute_loss is nan at step 1"):
        create_trainer(tmp_path, NaNTrainer).train()


def test_data_collator_builds_inputs_of_compute_loss_in_training_and_evaluation(tmp_path):
    question_counts = {True: 0, False: 0}

    def add_weights(groups, collate):
        return collate(groups) | {"weights": torch.ones(sum(map(len, groups)))}

    class CountingTrainer(DebiasTrainer):
        def compute_loss(self, model, inputs, **keywords):
            question_counts[model.training] += len(inputs["weights"])
            return super().compute_loss(model, inputs, **keywords)

    create_trainer(tmp_path, CountingTrainer, data_collator=add_weights, eval_dataset=get_test_rows()).train()
    assert question_counts == {True: 16, False: 12}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"data_collator": lambda features: features}, r"\(groups, collate\)"),
        ({"model": None}, "exactly one of `model` and `model_init`"),
        ({"model": "updn", "model_init": lambda: "updn"}, "exactly one of `model` and `model_init`"),
        ({"settings": {"metric_for_best_model": "f1"}}, "'f1'` is not a validation metric; choose from loss"),
        ({"eval_dataset": {}}, "one or more non-empty strings"),
    ],
)
def test_trainer_raises_user_error_for_invalid_argument(keywords, message, tmp_path):
    with pytest.raises(UserError, match=message):
        create_trainer(tmp_path, **keywords)


def test_documented_subclass_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write_jsonl(runs.get_scenes()["train"], tmp_path / "questions.jsonl")
    example = re.findall(r"```python\n(.*?)```", (runs.ROOT / "docs" / "training.md").read_text(), re.S)[1]
    example = re.sub(r"HuggingFaceTB/[\w-]+", tiny.get_model_options("llava")["model_name_or_path"], example)
    example = example.replace(".csv", ".jsonl").replace(
        "metric_for", "max_steps=1, validation_fraction=0.5, metric_for"
    )
    exec(example, {})
    assert "eval_exact_match" in json.loads((tmp_path / "smolvlm-penalized" / "train_results.json").read_text())


# Evaluation and prediction.


def count_exact_matches(prediction):
    assert get_column(prediction.inputs, "answers") == prediction.label_ids.tolist()
    pairs = zip(prediction.predictions, prediction.label_ids, strict=True)
    return {"matches": sum(answer in references for answer, references in pairs)}


def test_predict_returns_answers_references_and_metrics_in_row_order(tmp_path):
    trainer = create_trainer(
        tmp_path, settings={"include_for_metrics": ["inputs"]}, compute_metrics=count_exact_matches
    )
    rows = get_test_rows()
    output, expected = trainer.predict(rows), trainer.model.predict_dataset(rows)
    assert isinstance(output, PredictionOutput)
    runs.assert_same_answers([answer.to_dict() for answer in output.predictions], expected)
    assert output.label_ids.tolist() == get_column(rows, "answers")
    assert output.metrics["test_accuracy"] == pytest.approx(100 * output.metrics["test_matches"] / 12)
    assert output.metrics["test_loss"] > 0

    unlabeled = trainer.predict([{"image": row["image"], "question": row["question"]} for row in rows])
    assert unlabeled.predictions.tolist() == output.predictions.tolist()
    assert unlabeled.label_ids is None and "test_accuracy" not in unlabeled.metrics


@pytest.mark.parametrize("backbone", ["llava", "updn"])
def test_eval_loss_equals_training_loss_on_same_questions(backbone, tmp_path):
    settings = {"per_device_train_batch_size": 21, "max_steps": 1, "disable_dropout": True}
    trainer = runs.create_trainer(backbone, tmp_path, validation=runs.get_scenes()["train"], **settings)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.train().training_loss, rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected_step"),
    [
        ({"metric_for_best_model": "eval_loss"}, 2),
        ({"metric_for_best_model": "f1"}, 1),
        ({"metric_for_best_model": "f1", "greater_is_better": False}, 2),
    ],
)
def test_final_model_is_best_checkpoint_by_loss_or_custom_metric(settings, expected_step, tmp_path):
    weights_by_step = {}

    def get_score():
        weights_by_step.setdefault(trainer.state.global_step, runs.get_trained_weights(trainer.model))
        return {1: 0.9, 2: 0.1, 3: 0.5}[trainer.state.global_step]

    class ScriptedLossTrainer(DebiasTrainer):
        def compute_loss(self, model, inputs, **keywords):
            return super().compute_loss(model, inputs) if model.training else torch.tensor(get_score())

    keywords = {"eval_dataset": get_test_rows(), "compute_metrics": lambda _: {"f1": get_score()}}
    trainer = create_trainer(tmp_path, ScriptedLossTrainer, CHECKPOINTS | settings, **keywords)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"checkpoint-{expected_step}")
    saved_weights = runs.get_trained_weights(VQAModel.from_pretrained(tmp_path))
    torch.testing.assert_close(saved_weights, weights_by_step[expected_step])


@pytest.mark.parametrize(("metric", "expected_metric"), [("loss", "a_loss"), ("eval_a_b_loss", "a_b_loss")])
def test_eval_dataset_dict_gives_metrics_for_each_key_and_selects_on_one(metric, expected_metric, tmp_path):
    datasets = {"a": get_test_rows(), "a_b": get_test_rows().select(range(5))}
    settings = CHECKPOINTS | {"metric_for_best_model": metric, "max_steps": 2}
    trainer = create_trainer(tmp_path, settings=settings, eval_dataset=datasets, callbacks=[EarlyStoppingCallback(5)])
    results = trainer.train().metrics
    assert (results["eval_a_n"], results["eval_a_b_n"]) == (12, 5)
    assert trainer.state.best_metric == pytest.approx(results[f"eval_{expected_metric}"])
    assert results["eval_a_loss"] != results["eval_a_b_loss"]
    assert trainer.evaluate("a_b")["eval_n"] == 5
    assert trainer.evaluate({"other": datasets["a"]}, metric_key_prefix="test")["test_other_n"] == 12


# model_init and hyperparameter_search.


def test_train_restarts_from_model_init_and_equals_passing_model(tmp_path):
    expected = train_weights(tmp_path / "model")
    trainer = create_trainer(tmp_path / "init", settings={"overwrite_output_dir": True}, model_init=lambda: "updn")
    for _ in range(2):
        trainer.train()
        torch.testing.assert_close(runs.get_trained_weights(trainer.model), expected, rtol=0, atol=0)


def test_hyperparameter_search_runs_each_trial_in_separate_directory_with_its_values(tmp_path):
    class RecordRuns(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            observed.append((args.train_batch_size, model.objective.settings.lpf_gamma))

    def suggest_values(trial):
        return {
            "per_device_train_batch_size": (4, 8)[trial.number],
            "lpf_gamma": trial.number + 1.0,
            "learning_rate": trial.suggest_categorical("learning_rate", [1e-9, 0.01]),
        }

    observed, settings = [], {"method": "lpf", "save_strategy": "steps"}
    trainer = create_trainer(tmp_path, settings=settings, model_init=lambda trial: "updn", eval_dataset=get_test_rows())
    trainer.add_callback(RecordRuns())
    sampler = optuna.samplers.GridSampler({"learning_rate": [1e-9, 0.01]}, seed=0)
    best_run = trainer.hyperparameter_search(suggest_values, n_trials=2, sampler=sampler)
    assert observed == [(4, 1.0), (8, 2.0)]
    losses = [json.loads((tmp_path / f"run-{index}/train_results.json").read_text())["eval_loss"] for index in (0, 1)]
    assert (best_run.objective, best_run.run_id) == (min(losses), str(losses.index(min(losses))))

    trainer.args.learning_rate = 0.01
    trainer.train()
    assert json.loads((tmp_path / "checkpoint-2/run.json").read_text())["learning_rate"] == 0.01
    assert len(list(tmp_path.glob("run-*/checkpoint-2"))) == 2


# TrainingArguments.

HONORED_FIELDS = {
    "by this package": """
        accelerator_config data_seed dataloader_multiprocessing_context dataloader_num_workers
        dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_timeout deepspeed
        gradient_accumulation_steps greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision
        hub_strategy hub_token include_for_metrics load_best_model_at_end max_steps metric_for_best_model
        num_train_epochs output_dir per_device_eval_batch_size per_device_train_batch_size push_to_hub
        resume_from_checkpoint save_total_limit seed""",
    "by upstream code that is not overridden": """
        activation_checkpointing activation_checkpointing_kwargs adam_beta1 adam_beta2 adam_epsilon bf16 ddp_backend
        ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph debug disable_tqdm
        eval_delay eval_on_start eval_steps eval_strategy fp16 fsdp fsdp_config full_determinism
        gradient_checkpointing gradient_checkpointing_kwargs learning_rate local_rank log_level log_level_replica
        log_on_each_node logging_first_step logging_nan_inf_filter logging_steps logging_strategy
        lr_scheduler_kwargs lr_scheduler_type max_grad_norm optim optim_args optim_target_modules project report_to
        restore_callback_states_from_checkpoint run_name save_on_each_node save_only_model save_steps save_strategy
        skip_memory_metrics tf32 torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps
        trackio_bucket_id trackio_space_id trackio_static_space_id use_cpu warmup_steps weight_decay""",
    "by the calling script, as with Trainer": "do_eval do_predict do_train",
}


def test_every_training_argument_is_classified_as_honored_or_unsupported():
    classified_names = [*" ".join(HONORED_FIELDS.values()).split(), *UNSUPPORTED_FIELDS]
    assert sorted(classified_names) == sorted(option.name for option in fields(TrainingArguments) if option.init)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, getattr(DebiasConfig, name) is not True) for name in UNSUPPORTED_FIELDS),
        ("include_for_metrics", ["loss"]),
        ("optim", "lomo"),
        ("accelerator_config", {"split_batches": True}),
        ("accelerator_config", {"gradient_accumulation_kwargs": {"sync_each_batch": True}}),
    ],
)
def test_config_raises_user_error_for_value_without_effect(name, value):
    with pytest.raises(UserError, match=f"^`{name}"):
        DebiasConfig(**{name: value})


def test_trainer_honors_eval_batch_size_cache_clearing_and_optimizer_modes(tmp_path, monkeypatch):
    events, batch_sizes = [], []

    class ModalSGD(torch.optim.SGD):
        def train(self):
            events.append("train")

        def eval(self):
            events.append("eval")

    monkeypatch.setattr("transformers.trainer.clear_device_cache", lambda: events.append("clear"))
    settings = {"per_device_eval_batch_size": 5, "torch_empty_cache_steps": 1, "share_images": False, "max_steps": 1}
    trainer = create_trainer(tmp_path, settings=settings, optimizer_cls_and_kwargs=(ModalSGD, {"lr": 0.1}))
    trainer.train()
    assert events == ["train", "clear", "eval"]
    trainer.model.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    trainer.predict(get_test_rows().remove_columns("answers"))
    assert batch_sizes == [5, 5, 2]


# Private methods of Trainer.


def test_private_trainer_methods_are_used_only_in_trainer_hooks():
    private_names = {name for name, value in vars(Trainer).items() if callable(value) and not name.startswith("__")}
    private_names = {name for name in private_names if name.startswith("_")}
    for path in (runs.ROOT / "hf_debias" / "training").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        expected = set(trainer_hooks.PRIVATE_METHODS) if path.name == "trainer_hooks.py" else set()
        assert names & private_names == expected, path


@pytest.mark.parametrize("replacement", [None, lambda self, directory: None])
def test_check_private_methods_raises_when_method_is_renamed_or_changed(replacement, monkeypatch):
    monkeypatch.setattr(Trainer, "_push_from_checkpoint", replacement)
    with pytest.raises(ImportError, match=r"Trainer._push_from_checkpoint\(checkpoint_folder\)"):
        trainer_hooks.check_private_methods()
