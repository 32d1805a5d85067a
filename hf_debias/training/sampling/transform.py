"""Applies the transform of `Dataset.with_transform` each time a training question is sampled."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from PIL.Image import Image

from hf_debias.data import convert_to_table, get_column
from hf_debias.data.examples import VQAExample
from hf_debias.data.images.decoding import store_image
from hf_debias.data.readers.columns import ColumnNames
from hf_debias.errors import UserError
from hf_debias.pathways import BackboneType
from hf_debias.training.sampling.labels import Labeler

# The table must be the same for every `seed`, because it determines the validation split and the data's fingerprint.
_TABLE_SEED = (0,)


def has_transform(dataset: Any) -> bool:
    """Test for a transform.

    Args:
        dataset: Any data that the trainer accepts.

    Returns:
        Whether `with_transform` or `set_transform` was called on it.
    """
    return isinstance(dataset, Dataset) and dataset.format["type"] == "custom"


def convert_transformed_dataset(dataset: Dataset) -> Dataset:
    """Apply a data set's transform once to each row, with a fixed seed.

    Args:
        dataset: A data set with a transform.

    Returns:
        The question table. It refers to the untransformed images if the data set has them, so that rows about one
        image stay in one split and no augmented image is written to disk.
    """
    source_paths = _list_source_paths(dataset)
    rows = [_read_row(dataset, index, _TABLE_SEED, path)[0] for index, path in enumerate(source_paths)]
    return convert_to_table(rows)


@dataclass(frozen=True)
class RowTransform:
    """Reads training examples through their data set's transform. It holds no weights.

    Attributes:
        dataset: The user's data set.
        row_indices: The row of `dataset` for each training example.
        labeler: Labels the transformed rows, whose questions and answers may have changed too.
    """

    dataset: Dataset
    row_indices: Sequence[int]
    labeler: Labeler

    def __call__(
        self, examples: Sequence[VQAExample], backbone_type: BackboneType, seed: tuple[int, ...]
    ) -> list[VQAExample]:
        """Transform examples.

        Args:
            examples: Training examples.
            backbone_type: Determines the labels.
            seed: The run's seed and the step, so that the result does not depend on the process or the worker.

        Returns:
            New examples. An image that the transform returns in memory stays there, which bypasses the feature cache.
        """
        rows, images = zip(
            *(_read_row(self.dataset, self.row_indices[example.index], seed, example.image) for example in examples),
            strict=True,
        )
        results = self.labeler.create_examples(convert_to_table(list(rows)), backbone_type)
        for result, example, image in zip(results, examples, images, strict=True):
            result.index, result.image_id = example.index, example.image_id
            result.image = result.image if image is None else image
        return results


def list_transformed_images(dataset: Dataset, row_indices: Sequence[int]) -> list[str]:
    """Store the images that a transform returns under the seed of `convert_transformed_dataset`.

    Args:
        dataset: A data set with a transform.
        row_indices: The rows to read.

    Returns:
        The path of each row's image.
    """
    rows = [_read_row(dataset, index, _TABLE_SEED, None)[0] for index in row_indices]
    return get_column(convert_to_table(rows), "image")


def _read_row(dataset: Dataset, index: int, seed: tuple[int, ...], path: str | None) -> tuple[dict[str, Any], Any]:
    """Return a transformed row with `path`, or else a stored copy, in place of its in-memory image; and that image."""
    with _seed_global_generators((*seed, index)):
        row = dataset[index]
    header = next(iter(ColumnNames().match_headers(row).get("image", [])), "")
    if not isinstance(image := row.get(header), Image | bytes):
        return row, None
    return row | {header: path or store_image(image)}, image


def _list_source_paths(dataset: Dataset) -> list[str | None]:
    try:
        paths = get_column(convert_to_table(dataset.with_format(None)), "image")
    except UserError:  # the transform creates required columns
        paths = []
    if len(paths) != len(dataset):
        return [None] * len(dataset)
    return [path if path and Path(path).is_file() else None for path in paths]


@contextmanager
def _seed_global_generators(entropy: tuple[int, ...]) -> Iterator[None]:
    """Seed the CPU generators of Python, NumPy and PyTorch within the block, without affecting later dropout."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence(entropy).generate_state(3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def find_source_rows(dataset: Dataset, source_table: Dataset, table: Dataset) -> list[int]:
    """Map rows back to their data set.

    Args:
        dataset: A data set with a transform.
        source_table: Its result of `convert_transformed_dataset`.
        table: Some rows of `source_table`.

    Returns:
        The index in `dataset` of each row of `table`.
    """
    if len(source_table) != len(dataset):
        raise UserError(
            f"`train_dataset` has a transform, and its {len(dataset):,} rows hold {len(source_table):,} questions. "
            "A transform needs one question per row: call `with_transform` on a split from `load_vqa`."
        )
    # Of rows with equal ids, `skip_invalid` retains the first.
    row_by_id = {key: index for index, key in reversed(list(enumerate(get_column(source_table, "question_id"))))}
    return [row_by_id[key] for key in get_column(table, "question_id")]
