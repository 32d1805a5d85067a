"""Validates a run's data, and splits it into training and validation tables."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import xxhash
from datasets import Dataset, IterableDataset, IterableDatasetDict

from hf_debias.data import convert_to_table, get_column
from hf_debias.data.examples import VQAExample
from hf_debias.data.images.decoding import MAX_ASPECT_RATIO
from hf_debias.data.images.identity import index_references
from hf_debias.data.images.pixel_scale import PixelScale
from hf_debias.data.images.records import fit_scale_on_records
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_main_answers, get_most_frequent_forms
from hf_debias.data.schema import set_column
from hf_debias.data.splitting.holdout import split_validation_set
from hf_debias.data.validation import inspect_table
from hf_debias.errors import UserError
from hf_debias.evaluation import question_keys
from hf_debias.pathways import BackboneType
from hf_debias.training.config import DebiasConfig
from hf_debias.training.sampling.labels import Labeler
from hf_debias.training.sampling.schedule import Indices
from hf_debias.training.sampling.transform import (
    RowTransform,
    convert_transformed_dataset,
    find_source_rows,
    has_transform,
    list_transformed_images,
)

logger = logging.getLogger(__name__)
VALIDATION_FRACTION = 0.1


def read_table(dataset: Any, parameter_name: str) -> Dataset:
    """Convert a trainer's data to a table. A streaming data set is refused, since it would be read to its end.

    Args:
        dataset: One split.
        parameter_name: The name of the caller's parameter, for the error message.

    Returns:
        The question table.
    """
    if isinstance(dataset, IterableDataset | IterableDatasetDict | torch.utils.data.IterableDataset):
        raise UserError(
            f"`{parameter_name}` is a streaming {type(dataset).__name__}, but the trainer needs all rows before it "
            "starts. Load it without `streaming=True`, or pass a prefix such as `list(dataset.take(10_000))`."
        )
    return convert_to_table(dataset)


def get_image_indices(table: Dataset) -> Indices:
    """Index a table's images in order of first appearance, which is independent of file locations.

    Args:
        table: A question table.

    Returns:
        The image index of each row.
    """
    return index_references(table)[0]


def sample_by_image(table: Dataset, max_question_count: int) -> Dataset:
    """Sample the rows of random images. The sample is the same in every run.

    Args:
        table: A question table.
        max_question_count: The maximum number of rows.

    Returns:
        The sampled rows, in their original order.
    """
    if len(table) <= max_question_count:
        return table
    image_indices = get_image_indices(table)
    order = np.argsort(np.random.default_rng(0).permutation(len(image_indices))[image_indices], kind="stable")
    return table.select(np.sort(order[:max_question_count]))


@dataclass
class TrainingData:
    """A run's validated data.

    Attributes:
        train: The training table.
        validation: The validation table that selects the best checkpoint and calibrates the objective, or `None`.
        validation_sets: All validation tables by their key in `eval_dataset`, which is "" unless that is a dict.
        labeler: Creates labeled examples.
        pixel_scale: Fitted on the images of `train`.
        transform: The transform of the training data, if it has one.
    """

    train: Dataset
    validation: Dataset | None
    validation_sets: dict[str, Dataset]
    labeler: Labeler
    pixel_scale: PixelScale = field(default_factory=dict)
    transform: RowTransform | None = None

    @classmethod
    def prepare(
        cls,
        train_dataset: Any,
        eval_dataset: Any | None,
        args: DebiasConfig,
        need_images: bool,
        max_aspect_ratio: int = MAX_ASPECT_RATIO,
        validation_name: str = "",
    ) -> TrainingData:
        """Validate the data, hold out a validation split unless one is provided, and fit the prior.

        Args:
            train_dataset: The trainer's `train_dataset`.
            eval_dataset: The trainer's `eval_dataset`.
            args: The run's config.
            need_images: Whether each row must have a readable image.
            max_aspect_ratio: The limit of the model's image processor.
            validation_name: The key of `eval_dataset` that becomes `validation`, if it is a dict.

        Returns:
            The prepared data.
        """
        if train_dataset is None:
            raise UserError("`train_dataset` is None. Pass a split, such as load_vqa(...)['train'].")
        inspect = partial(
            inspect_table, skip_invalid=args.skip_invalid, need_images=need_images, max_aspect_ratio=max_aspect_ratio
        )
        is_transformed = has_transform(train_dataset)
        source_table = (
            convert_transformed_dataset(train_dataset) if is_transformed else read_table(train_dataset, "train_dataset")
        )
        train, image_records = inspect(source_table)
        if eval_dataset is not None:
            validation_sets = {
                name: inspect(sample_by_image(read_table(dataset, "eval_dataset"), args.max_eval_questions)).table
                for name, dataset in (eval_dataset if isinstance(eval_dataset, Mapping) else {"": eval_dataset}).items()
            }
        else:
            train, held_out = _hold_out_validation(train, args)
            if held_out is not None and is_transformed:  # the transform may be preprocessing that the model relies on
                row_indices = find_source_rows(train_dataset, source_table, held_out)
                held_out = set_column(held_out, "image", list_transformed_images(train_dataset, row_indices))
            validation_sets = {} if held_out is None else {"": held_out}
        if validation_sets:
            validation_count = sum(map(len, validation_sets.values()))
            logger.info(f"Training on {len(train):,} questions, and validating on {validation_count:,}.")
        else:
            logger.info(f"Training on all {len(train):,} questions. With no validation split, the last step is kept.")
        pixel_scale = fit_scale_on_records(image_records, get_column(train, "image"))
        labeler, transform = Labeler(AnswerPrior.fit(train), get_most_frequent_forms(train)), None
        if is_transformed:
            transform = RowTransform(train_dataset, find_source_rows(train_dataset, source_table, train), labeler)
        return cls(train, validation_sets.get(validation_name), validation_sets, labeler, pixel_scale, transform)

    @property
    def prior(self) -> AnswerPrior:
        """The answer distribution of each question type in `train`."""
        return self.labeler.prior

    def create_labeled_examples(self, table: Dataset, backbone_type: BackboneType) -> list[VQAExample]:
        """Convert a table to labeled examples.

        Args:
            table: Rows with reference answers.
            backbone_type: Determines the labels.

        Returns:
            One example per row, in row order.
        """
        return self.labeler.create_examples(table, backbone_type)

    @cached_property
    def question_keys(self) -> list[str]:
        """The digest of each training question and its image."""
        return question_keys(self.train)

    def compute_fingerprint(self) -> str:
        """Return a digest of the training questions, their images and their main answers."""
        return xxhash.xxh3_64_hexdigest(repr((self.question_keys, get_main_answers(self.train))).encode())


def _hold_out_validation(table: Dataset, args: DebiasConfig) -> tuple[Dataset, Dataset | None]:
    fraction = args.validation_fraction
    if fraction is None:
        fraction = min(VALIDATION_FRACTION, args.max_eval_questions / len(table))
    train, validation = split_validation_set(table, fraction)
    return train, None if validation is None else sample_by_image(validation, args.max_eval_questions)
