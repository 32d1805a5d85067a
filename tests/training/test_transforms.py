"""Training data with a `with_transform` augmentation, and streaming data."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from datasets import Dataset, IterableDataset
from PIL import Image

import runs
import tiny
from hf_debias import UserError
from hf_debias.data import get_column

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def augment(batch):
    """Uses all three global generators."""
    images = [Image.open(path).convert("RGB") for path in batch["image"]]
    angles = [90 * (random.random() + np.random.rand() + torch.rand(()).item()) for _ in images]
    return batch | {"image": [image.rotate(angle) for image, angle in zip(images, angles, strict=True)]}


def record_examples(trainer):
    examples_by_index = defaultdict(list)

    def record(groups, collate):
        for example in (example for group in groups for example in group):
            examples_by_index[example.index].append(example)
        return collate(groups)

    trainer.data_collator = record
    return examples_by_index


@pytest.mark.parametrize("backbone", ["llava", "updn"])
def test_transform_gives_new_image_each_epoch_without_writing_to_cache(backbone, tmp_path, monkeypatch):
    options, dataset = tiny.get_model_options(backbone), runs.get_scenes()["train"].select(range(6))
    monkeypatch.setenv("HF_DEBIAS_CACHE", str(tmp_path / "cache"))
    trainer = runs.create_trainer(options, tmp_path / "run", dataset.with_transform(augment), cache_features=True)
    examples_by_index = record_examples(trainer)
    trainer.train()
    assert len(examples_by_index) == 6
    assert all(first.image.tobytes() != second.image.tobytes() for first, second in examples_by_index.values())
    # The final check of the outputs encodes the untransformed images.
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == len(set(get_column(dataset, "image")))
    assert not list((tmp_path / "cache").rglob("*.png"))


def test_transform_gives_same_weights_after_resume_and_in_workers(tmp_path):
    dataset = runs.get_scenes()["train"].with_transform(augment)
    expected = runs.train_model("updn", tmp_path / "run", dataset, save_strategy="steps", save_steps=4)
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    resumed = runs.create_trainer("updn", tmp_path / "resumed", dataset, **workers)
    resumed.train(tmp_path / "run" / "checkpoint-4")
    runs.assert_close(runs.get_trained_weights(resumed.model), runs.get_trained_weights(expected.model))


def test_transform_applies_to_matching_row_after_holdout_and_skipped_rows(tmp_path):
    def append_suffix(batch):
        return augment(batch) | {"question": [text and f"{text} {random.random()}" for text in batch["question"]]}

    rows = runs.get_scenes()["train"].to_list()
    rows[0]["question"] = ""
    dataset = Dataset.from_list(rows).with_transform(append_suffix)
    settings = {"validation_fraction": 0.5, "skip_invalid": True, "eval_strategy": "no", "num_train_epochs": 1}
    trainer = runs.create_trainer("updn", tmp_path, dataset, **settings)
    examples_by_index = record_examples(trainer)
    trainer.train()
    assert len(examples_by_index) == len(trainer.train_examples) < 20
    for index, (example,) in examples_by_index.items():
        original = trainer.train_examples[index]
        assert example.text != original.text
        assert (example.text.rpartition(" ")[0], example.answer) == (original.text.rpartition(" ")[0], original.answer)
    train, validation = trainer.train_dataset, trainer.eval_dataset
    assert not set(get_column(train, "image_id")) & set(get_column(validation, "image_id"))
    assert not set(get_column(validation, "image")) & {row["image"] for row in rows}


def test_transform_may_create_required_columns(tmp_path):
    def create_rows(batch):
        images = [Image.new("RGB", (32, 32), (value, random.randrange(256), 0)) for value in batch["red"]]
        answers = ["yes" if value else "no" for value in batch["red"]]
        return {"image": images, "question": ["Is it red?"] * len(images), "answer": answers}

    trainer = runs.create_trainer("updn", tmp_path, Dataset.from_dict({"red": [0, 255]}).with_transform(create_rows))
    examples_by_index = record_examples(trainer)
    trainer.train()
    assert [example.answer for example in examples_by_index[1]] == ["yes", "yes"]
    assert len({example.image.tobytes() for example in examples_by_index[1]}) == 2


def generate_rows():
    raise AssertionError("The stream was read.")
    yield


@pytest.mark.parametrize(("keyword", "parameter"), [("train", "train_dataset"), ("validation", "eval_dataset")])
def test_trainer_refuses_streaming_dataset_without_reading_it(keyword, parameter, tmp_path):
    with pytest.raises(UserError, match=f"`{parameter}` is a streaming IterableDataset.*streaming=True"):
        runs.create_trainer("updn", tmp_path, **{keyword: IterableDataset.from_generator(generate_rows)})
