"""Templated questions about images of four Fashion-MNIST items, with region features for the classifiers.

The items and their labels are from "Fashion-MNIST: a Novel Image Dataset for Benchmarking Machine Learning Algorithms".
"""

import gzip
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hf_debias.data import convert_to_table
from hf_debias.data.splitting.export import SPLITS_LAYOUT, write_splits
from hf_debias.features.region_store import RegionStore
from hf_debias.outputs.directories import OutputDirectory

ITEMS = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
BOXES = {
    "top left": (0, 0, 0.5, 0.5),
    "top right": (0.5, 0, 1, 0.5),
    "bottom left": (0, 0.5, 0.5, 1),
    "bottom right": (0.5, 0.5, 1, 1),
}
CATEGORIES = {
    "shoes": ("sandal", "sneaker", "boot"),
    "tops": ("t-shirt", "pullover", "shirt"),
    "other clothes": ("trouser", "dress", "coat"),
}
COUNT_ANSWERS = ("0", "1", "2")
ANSWERS = (*ITEMS, "yes", "no", *COUNT_ANSWERS)
QUESTION_COUNTS = {"train": 8000, "validation": 4000, "test": 10000}
VALIDATION_ITEM_COUNT = 10000
PRINCIPAL_COMPONENT_COUNT = 24
POSITION_SCALE = 3.0  # scales the one-hot position, so that the principal components do not dominate the features


@dataclass(frozen=True)
class Template:
    text: str
    answers: tuple[str, ...]
    majority_answer: str
    compute_answer: Callable[[list[str]], str]  # takes the item in each of `BOXES`


def create_identification_template(index: int, position: str) -> Template:
    return Template(f"What is at the {position}?", ITEMS, ITEMS[3 * index], lambda scene: scene[index])


def create_presence_template(index: int, item: str) -> Template:
    answers = ("yes", "no")
    return Template(f"Is there a {item}?", answers, answers[index % 2], lambda scene: answers[item not in scene])


def create_counting_template(index: int, category: str) -> Template:
    return Template(
        f"How many {category} are there?",
        COUNT_ANSWERS,
        COUNT_ANSWERS[index],
        lambda scene: str(sum(item in CATEGORIES[category] for item in scene)),
    )


TEMPLATES = [
    create_template(index, name)
    for create_template, names in [
        (create_identification_template, BOXES),
        (create_presence_template, ITEMS),
        (create_counting_template, CATEGORIES),
    ]
    for index, name in enumerate(names)
]


@dataclass(frozen=True)
class BiasConfig:
    """The biases of a generated data set. `None` means a uniform distribution.

    Attributes:
        skew: The probability of a template's majority answer in the train split.
        test_skew: The same in the validation and test splits.
        shortcut: The probability that a training image has the background pattern of its answer. With `None`, images
            have no background.
    """

    skew: float | None = None
    test_skew: float | None = None
    shortcut: float | None = None


def sample_answer(rng: random.Random, answers: tuple[str, ...], mode: str, mode_probability: float | None) -> str:
    """Return `mode` with probability `mode_probability`, or else another of `answers`. `None` samples uniformly."""
    if mode_probability is None:
        return rng.choice(answers)
    return mode if rng.random() < mode_probability else rng.choice([answer for answer in answers if answer != mode])


def read_items(source_directory: Path) -> dict[str, tuple[Tensor, np.ndarray]]:
    """Return each split's pixels and labels. The splits are disjoint."""

    def read_idx_file(name: str, header_size: int) -> np.ndarray:
        content = gzip.decompress((source_directory / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size)

    def read_split(prefix: str) -> tuple[Tensor, np.ndarray]:
        pixels = torch.tensor(read_idx_file(f"{prefix}-images-idx3", 16)).view(-1, 28 * 28) / 255
        return pixels, read_idx_file(f"{prefix}-labels-idx1", 8)

    pixels, labels = read_split("train")
    return {
        "train": (pixels[VALIDATION_ITEM_COUNT:], labels[VALIDATION_ITEM_COUNT:]),
        "validation": (pixels[:VALIDATION_ITEM_COUNT], labels[:VALIDATION_ITEM_COUNT]),
        "test": read_split("t10k"),
    }


def create_backgrounds() -> Tensor:
    """Return a random pattern of gray squares for each of `ANSWERS`, with shape [answers, pixels]."""
    cells = torch.rand(len(ANSWERS), 4, 4, generator=torch.Generator().manual_seed(0)) < 0.5
    return 0.4 * cells.repeat_interleave(7, 1).repeat_interleave(7, 2).flatten(1)


def generate_split(split: str, pixels: Tensor, labels: np.ndarray, bias: BiasConfig) -> tuple[list[dict], Tensor]:
    """Return the rows, one for each image, and the images with shape [questions, 4, pixels].

    The answer is sampled first, and then a scene with that answer, by rejection sampling.
    """
    rng = random.Random(split)
    indices_by_item = {item: np.flatnonzero(labels == label) for label, item in enumerate(ITEMS)}
    skew, shortcut = (bias.skew, bias.shortcut) if split == "train" else (bias.test_skew, None)
    rows, item_indices, background_indices = [], [], []
    for row_index in range(QUESTION_COUNTS[split]):
        template = rng.choice(TEMPLATES)
        answer = sample_answer(rng, template.answers, template.majority_answer, skew)
        while template.compute_answer(scene := rng.choices(ITEMS, k=len(BOXES))) != answer:
            pass
        item_indices.append([rng.choice(indices_by_item[item]) for item in scene])
        background_indices.append(ANSWERS.index(sample_answer(rng, template.answers, answer, shortcut)))
        row_id = f"{split}-{row_index}"
        ids = {"image": f"{row_id}.png", "image_id": row_id, "question_id": row_id}
        rows.append(ids | {"question": template.text, "question_type": template.text, "answers": [answer]})
    images = pixels[torch.tensor(item_indices)]
    return rows, images.maximum(create_backgrounds()[background_indices, None]) if bias.shortcut else images


def write_fashion_dataset(output_directory: Path, source_directory: Path, bias: BiasConfig) -> None:
    """Write one file for each split, and the store `regions` with each item's principal components and position."""
    splits = {split: generate_split(split, *items, bias) for split, items in read_items(source_directory).items()}
    training_pixels = splits["train"][1].flatten(0, 1)
    variances, axes = torch.linalg.eigh(training_pixels.T.cov())
    # Partial whitening. Full whitening would give the noisy minor components the same weight as the major ones.
    mean, projection = training_pixels.mean(0), (axes / variances**0.25)[:, -PRINCIPAL_COMPONENT_COUNT:]
    projection /= ((training_pixels - mean) @ projection).std()
    boxes, positions, store = torch.tensor(list(BOXES.values())), POSITION_SCALE * torch.eye(len(BOXES)), None
    for rows, images in splits.values():
        for row, components in zip(rows, (images - mean) @ projection, strict=True):
            regions = {"features": torch.cat([components, positions], -1), "boxes": boxes}
            store = store or RegionStore.open_for_import(output_directory / "regions", row["image_id"], regions)
            store.put(row["image_id"], regions)
    output = OutputDirectory(output_directory, SPLITS_LAYOUT)
    with output.claim():
        write_splits({split: convert_to_table(rows) for split, (rows, _) in splits.items()}, output)
