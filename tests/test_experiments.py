"""The accuracy benchmark's generated data and result caching, and the papers' experiments on tiny models."""

import gzip
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest

import runs
import tiny
from experiments import fashion, queue
from experiments.papers import MODELS, PAPER_EXPERIMENTS
from experiments.results import format_markdown
from experiments.studies import Experiment, create_method_variants
from experiments.tasks import Task
from hf_debias import DebiasTrainer
from hf_debias.data.benchmarks import BENCHMARKS
from hf_debias.data.schema import get_column, set_column

FAMILY_BY_MODEL = {model: family for family, (model, _) in MODELS.items()}
TINY_SETTINGS = {"max_steps": 8, "per_device_train_batch_size": 16, "validation_fraction": 0, "save_strategy": "no"}


@pytest.fixture
def fashion_mnist_directory(tmp_path, monkeypatch):
    """Files in Fashion-MNIST's format, in which the index of an item's brightest pixel equals its label."""
    labels = np.arange(200, dtype=np.uint8) % 10
    pixels = np.random.default_rng(0).integers(50, size=(200, 784), dtype=np.uint8)
    pixels[np.arange(200), labels] = 255
    for prefix in ("train", "t10k"):
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    monkeypatch.setattr(fashion, "VALIDATION_ITEM_COUNT", 50)
    monkeypatch.setattr(fashion, "QUESTION_COUNTS", {"train": 400, "validation": 20, "test": 200})
    return tmp_path


def test_generate_split_matches_answers_to_images_and_skews_only_train_split(fashion_mnist_directory):
    templates_by_text = {template.text: template for template in fashion.TEMPLATES}
    items = fashion.read_items(fashion_mnist_directory)
    for split, expected_majority_fraction in [("train", 0.85), ("test", 0.38)]:
        rows, images = fashion.generate_split(split, *items[split], fashion.BiasConfig(skew=0.85))
        scenes = [[fashion.ITEMS[label] for label in labels] for labels in images.argmax(-1).tolist()]
        templates, answers = [templates_by_text[row["question"]] for row in rows], [row["answers"][0] for row in rows]
        assert answers == [template.compute_answer(scene) for template, scene in zip(templates, scenes, strict=True)]
        is_majority = [answer == template.majority_answer for answer, template in zip(answers, templates, strict=True)]
        assert np.mean(is_majority) == pytest.approx(expected_majority_fraction, abs=0.08)


def test_run_experiment_skips_training_when_results_are_cached(fashion_mnist_directory, tmp_path, monkeypatch):
    args = Namespace(output_dir=tmp_path / "runs", fashion_mnist=fashion_mnist_directory, split="test")
    settings = TINY_SETTINGS | {"hidden_size": 8, "word_embeddings": "random"}
    experiment = Experiment("fashion", "updn", create_method_variants("sft", "augi"), settings, seed_count=2)
    results = queue.run_experiment(experiment, args)
    assert results["questions"] == 200
    assert len(results["rows"]["augi"]["scores"]["grounding_gain"]["per_seed"]) == 2
    monkeypatch.delattr(DebiasTrainer, "train")
    assert queue.run_experiment(experiment, args) == results


@pytest.mark.parametrize(
    "experiment",
    [
        pytest.param(
            experiment, marks=() if (experiment.task, experiment.model) == ("vqa-ce", "updn") else pytest.mark.slow
        )
        for experiment in PAPER_EXPERIMENTS
    ],
    ids=lambda experiment: f"{experiment.task}-{FAMILY_BY_MODEL[experiment.model]}",
)
def test_paper_experiment_reports_every_variant_with_tiny_model(experiment, tmp_path, monkeypatch):
    test_table = set_column(runs.get_scenes()["test"], "subsets", [["easy"], ["hard"]] * 15)
    test_table = set_column(test_table, "answers", [answers * 10 for answers in get_column(test_table, "answers")])
    splits = {"train": runs.get_scenes()["train"], "test": test_table}
    task = Task(splits, protocol=BENCHMARKS[experiment.task].protocol)
    monkeypatch.setattr(queue, "load_task", lambda name, args: task)
    options = dict(tiny.get_model_options(FAMILY_BY_MODEL[experiment.model]))
    model_name = options.pop("model_name_or_path")
    tiny_experiment = replace(experiment, model=model_name, settings=experiment.settings | options | TINY_SETTINGS)
    results = queue.run_experiment(tiny_experiment, Namespace(output_dir=tmp_path, split="test"))
    header, _, *lines = format_markdown(results).splitlines()
    assert "| easy | hard |" in header
    assert [line.split("`")[1] for line in lines] == list(experiment.variants)
