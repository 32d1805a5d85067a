"""Equivalent computations must give equal results. `backbones/` compares with unmodified transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file

import runs
import tiny
from hf_debias.data import get_column
from runs import COMPARABLE, PAIRWISE, assert_close, assert_same_answers, list_case_groups, list_case_parameters


def compute_losses(trainer, groups):
    losses, _ = trainer.model.eval()(trainer.collator(groups, trainer.model.objective.needs, step=3, progress=0.9))
    order = torch.tensor([question.index for group in groups for question in group]).argsort()
    return {name: values[order] for name, values in losses.items()}


@pytest.mark.parametrize(("backbone", "method"), list_case_parameters(with_curriculum=False))
def test_loss_and_answer_are_equal_for_single_question_and_ragged_batch(backbone, method, tmp_path):
    trainer = runs.train_model(backbone, tmp_path, method=method, max_steps=2)
    questions = trainer.train_examples[:9]
    batch_losses = compute_losses(trainer, trainer.model.create_planner().group_by_image(questions))
    single_losses = [compute_losses(trainer, [[question]]) for question in questions]
    for name in batch_losses.keys() - {"contrastive"}:
        assert_close(torch.cat([losses[name] for losses in single_losses]), batch_losses[name])

    table = runs.get_scenes()["test"].select(range(8))
    single_answers = [
        trainer.model.predict(*pair)
        for pair in zip(get_column(table, "image"), get_column(table, "question"), strict=True)
    ]
    assert_same_answers([answer.to_dict() for answer in single_answers], trainer.model.predict_dataset(table))


@pytest.mark.parametrize(("backbone", "method"), list_case_parameters(with_curriculum=False))
def test_losses_and_gradients_are_equal_with_and_without_image_sharing_and_cache(backbone, method, tmp_path):
    def compute_losses_and_gradients(**settings):
        trainer = runs.create_trainer(backbone, tmp_path, method=method, **settings)
        runs.randomize_lora_weights(trainer.model)
        losses = compute_losses(trainer, trainer.model.create_planner().group_by_image(trainer.train_examples))
        sum(values.mean() for values in losses.values()).backward()
        return losses, {name: weight.grad for name, weight in trainer.model.named_parameters() if weight.requires_grad}

    expected = compute_losses_and_gradients(share_images=False, cache_features=False)
    assert [name for name, gradient in expected[1].items() if gradient is None] == []  # DDP would wait for them
    for _cache_state in ("cold", "warm"):
        assert_close(compute_losses_and_gradients(cache_features=True), expected)


def reuse_first_difficulty(trainer, difficulties):
    """Rounding can swap nearly tied questions, so check that the scores are close, and rank by the first run's."""
    compute_difficulty = trainer.predictor.compute_difficulty

    def record_difficulty(*arguments):
        difficulties.append(compute_difficulty(*arguments))
        assert_close(difficulties[-1], difficulties[0])
        return difficulties[0]

    trainer.predictor.compute_difficulty = record_difficulty


@pytest.mark.parametrize(("backbone", "method", "curriculum"), list_case_parameters(without=PAIRWISE))
def test_train_gives_same_weights_with_and_without_accumulation(backbone, method, curriculum, tmp_path):
    settings = COMPARABLE | {"method": method, "curriculum": curriculum}
    reference = runs.create_trainer(backbone, tmp_path / "reference", max_batch_tokens=100_000, **settings)
    initial_weights = runs.get_trained_weights(reference.model)
    difficulties = []
    reuse_first_difficulty(reference, difficulties)
    reference.train()
    accumulation_settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_batch_tokens": 80}
    accumulated = runs.create_trainer(backbone, tmp_path / "accumulated", **accumulation_settings, **settings)
    reuse_first_difficulty(accumulated, difficulties)
    accumulated.train()
    assert len(difficulties) == 2 * curriculum
    assert_close(runs.get_trained_weights(accumulated.model), runs.get_trained_weights(reference.model))
    with pytest.raises(AssertionError):
        assert_close(initial_weights, runs.get_trained_weights(reference.model))


@pytest.mark.parametrize("cases", list_case_groups(without=PAIRWISE))
def test_train_gives_same_weights_in_two_processes_and_after_resume(cases, tmp_path):
    # 17 questions leave one for the last step of an epoch, so one process runs only padding.
    train = runs.get_scenes()["train"].select(range(17))
    jobs = {
        "-".join(map(str, case)): tiny.get_model_options(case[0])
        | COMPARABLE
        | {"method": case[1], "curriculum": case[2]}
        for case in cases
    }
    for name, (backbone, method, _) in zip(list(jobs), cases, strict=True):
        if (
            backbone in ("llava", "blip_classifier") and method == "augi"
        ):  # DDP raises if a gradient is marked ready twice
            jobs[f"{name}-checkpointed"] = jobs[name] | {"activation_checkpointing": True}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    runs.launch_two_processes(runs.ROOT / "tests" / "two_process_worker.py", tmp_path)

    for name, settings in jobs.items():
        reference = runs.train_model(
            settings, tmp_path / "single-process" / name, train, runs.get_scenes()["test"], **runs.TWO_PROCESS_RUN
        )
        for result in ("uninterrupted-0", "uninterrupted-1", "resumed-0"):
            weights = load_file(tmp_path / f"{name}-{result}.safetensors")
            torch.testing.assert_close(
                weights, runs.get_trained_weights(reference.model), rtol=1e-3, atol=2e-5, msg=f"{name} {result}"
            )
        report = json.loads((tmp_path / f"{name}.json").read_text())
        assert report == {
            "world_size": 2,
            "wrapper": "DistributedDataParallel",
            "steps": reference.state.max_steps,
            "validated": len(runs.get_scenes()["test"]),
        }


@pytest.mark.parametrize(("backbone", "method", "curriculum"), list_case_parameters())
def test_train_gives_same_weights_after_resume(backbone, method, curriculum, tmp_path):
    settings = {"method": method, "curriculum": curriculum, "num_train_epochs": 3}
    settings |= {"lora_dropout": 0.1} if backbone in tiny.PRETRAINED else {}
    reference = runs.train_model(
        backbone, tmp_path / "reference", save_strategy="steps", save_steps=4, save_total_limit=0, **settings
    )
    resumed = runs.create_trainer(backbone, tmp_path / "resumed", **settings)
    results = resumed.train(tmp_path / "reference" / "checkpoint-4").metrics  # one step into the second epoch
    torch.testing.assert_close(
        runs.get_trained_weights(resumed.model), runs.get_trained_weights(reference.model), rtol=0, atol=1e-6
    )
    assert (
        results["train_questions"]
        == json.loads((tmp_path / "reference/train_results.json").read_text())["train_questions"]
    )


RELOAD_SCRIPT = """
import json, sys
from pathlib import Path
import runs
from hf_debias import VQAModel
for directory in map(Path, sys.argv[1:]):
    predictions = VQAModel.from_pretrained(directory).predict_dataset(runs.get_scenes()["test"])
    (directory / "reloaded.json").write_text(json.dumps(predictions))
"""


@pytest.mark.parametrize("cases", list_case_groups())
def test_from_pretrained_gives_same_answers_in_new_process(cases, tmp_path):
    expected = {}
    for backbone, method, curriculum in cases:
        directory = tmp_path / f"{backbone}-{method}-{curriculum}"
        settings = {"method": method, "curriculum": curriculum, "learning_rate": 0.01, "eval_strategy": "no"}
        trainer = runs.train_model(backbone, directory, validation=runs.get_scenes()["test"], **settings)
        expected[directory] = trainer.model.predict_dataset(runs.get_scenes()["test"])
    runs.run_python("-c", RELOAD_SCRIPT, *expected)
    for directory, predictions in expected.items():
        assert_same_answers(json.loads((directory / "reloaded.json").read_text()), predictions)


@pytest.mark.parametrize(("backbone", "method"), list_case_parameters(with_curriculum=False))
def test_predict_dataset_ignores_labels(backbone, method, tmp_path):
    model, table = runs.train_model(backbone, tmp_path, method=method, max_steps=2).model, runs.get_scenes()["test"]
    relabeled_rows = [row | {"answers": ["purple"], "question_type": "other"} for row in table]
    assert model.predict_dataset(relabeled_rows) == model.predict_dataset(table)
