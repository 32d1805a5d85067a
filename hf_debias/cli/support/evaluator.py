"""Scores a run as the flags of `evaluate`, `audit` and `compare` specify."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datasets import Dataset

from hf_debias.cli.arguments.data import load_splits, select_split
from hf_debias.cli.arguments.model import fit_untuned_pixel_scale
from hf_debias.cli.arguments.scoring import resolve_protocol
from hf_debias.data import get_column
from hf_debias.data.images.decoding import STRICTEST_ASPECT_RATIO, find_image_error
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.splitting.holdout import split_validation_set
from hf_debias.data.text_limits import check_text_lengths
from hf_debias.data.validation import validate_table
from hf_debias.evaluation import Run, RunInfo, score_run
from hf_debias.evaluation.scoring.predictions import Prediction
from hf_debias.serialization.model_files import PRIOR_FILE

if TYPE_CHECKING:
    from hf_debias.model import VQAModel

logger = logging.getLogger(__name__)


class Evaluator:
    """Scores predictions or a model on the split that the flags select.

    Args:
        args: The parsed data and scoring flags.

    Attributes:
        protocol: The scoring protocol.
        splits: The splits of `--dataset`.
        table: The split to score.
        train_split: The train split of `--dataset`, unless it is `table`.
        train_table: The questions of `--train_dataset`, if that flag is set.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.protocol = args, resolve_protocol(args)
        self.splits = load_splits(args)
        self.table = select_split(self.splits, args.split, "test")
        self.train_split = None if self.splits.get("train") is self.table else self.splits.get("train")
        self.train_table = None
        if args.train_dataset:
            train_splits = load_splits(args, args.train_dataset)
            # A `--train_dataset` with a single split is the training data, whatever the name of that split.
            self.train_table = (
                select_split(train_splits, None, "train")
                if len(train_splits) > 1
                else next(iter(train_splits.values()))
            )
            self.train_table = check_text_lengths(self.train_table, args.skip_invalid)
            logger.info("Fitting the prior on %s training questions", f"{len(self.train_table):,}")

    def score_predictions(self, predictions: Sequence[Prediction], name: str) -> Run:
        """Score predictions on `table`.

        Args:
            predictions: The content of a predictions file.
            name: The run's name.

        Returns:
            The scored run.
        """
        table = validate_table(self.table, skip_invalid=self.args.skip_invalid, need_images=False)
        if self.args.skip_invalid:
            table = _drop_unanswerable_questions(table, predictions)
        return self._score_table(table, predictions, None, info=RunInfo(name))

    def score_model(self, model: VQAModel, grounding: bool = True, max_questions: int = 0) -> Run:
        """Score a model on `table`.

        Args:
            model: The model of `--model_name_or_path`.
            grounding: Whether to predict again with mismatched images.
            max_questions: The approximate size of a sample to score; 0 for all questions.

        Returns:
            The scored run.
        """
        table = self.table
        if 0 < max_questions < len(table):
            table = split_validation_set(table, max_questions / len(table))[1] or table
            logger.info("Sampled %s of those questions for the model", f"{len(table):,}")
        table = validate_table(
            table,
            skip_invalid=self.args.skip_invalid,
            need_images=model.needs_images,
            max_aspect_ratio=model.max_aspect_ratio,
        )
        fit_untuned_pixel_scale(model, table, self.train_split if self.train_table is None else self.train_table)
        source = self.args.model_name_or_path
        name = Path(source).resolve().name if Path(source).exists() else source
        if model.backbone.is_fine_tuned and model.trained_questions is None and self.train_table is None:
            logger.warning("This model has no record of its training questions. Pass --train_dataset to exclude them.")
        prior = None
        if model.directory:
            info = RunInfo.from_directory(model.directory, name)
            prior = AnswerPrior.load(model.directory / PRIOR_FILE) if (model.directory / PRIOR_FILE).is_file() else None
        else:  # The method of a merged model or of another tool's adapter is unknown.
            info = RunInfo(name, None if model.backbone.is_fine_tuned else model.method)
        run = self._score_table(
            table,
            model.predict_dataset,
            prior,
            grounding=grounding,
            info=info,
            trained_questions=model.trained_questions,
        )
        run.info.unreachable_answer_fraction = model.compute_unreachable_fraction(run.evaluation_set.answers)
        return run

    def _score_table(self, table: Dataset, predictions: Any, prior: AnswerPrior | None, **options: Any) -> Run:
        if not prior and self.train_table is None and self.train_split is not None:
            logger.info("Fitting the prior on the train split")
            prior = AnswerPrior.fit(check_text_lengths(self.train_split, self.args.skip_invalid))
        return score_run(
            table,
            predictions,
            train_dataset=self.train_table,
            prior=prior,
            protocol=self.protocol.name,
            normalize_predictions=self.protocol.normalize_predictions,
            keep_trained_questions=bool(self.args.keep_trained_questions),
            unscored_ids=set(get_column(self.table, "question_id")) - set(get_column(table, "question_id")),
            seed=self.args.seed,
            **options,
        )


def _drop_unanswerable_questions(table: Dataset, predictions: Sequence[Prediction]) -> Dataset:
    """Drop the questions that `predict --skip_invalid` dropped: those with no prediction and no readable image."""
    answered_ids = {str(prediction["question_id"]) for prediction in predictions}
    rows = enumerate(zip(get_column(table, "question_id"), get_column(table, "image"), strict=True))
    retained_indices = [
        row_index
        for row_index, (question_id, path) in rows
        if str(question_id) in answered_ids or (path and not find_image_error(path, STRICTEST_ASPECT_RATIO))
    ]
    if len(retained_indices) < len(table):
        logger.warning(
            "Skipping %d questions with no prediction and no readable image", len(table) - len(retained_indices)
        )
    return table.select(retained_indices)
