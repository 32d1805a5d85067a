"""Scores one model's answers to one table, per question."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from datasets import Dataset

from hf_debias.data import convert_to_table, get_column
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.schema import get_arrow_column
from hf_debias.data.text_limits import check_text_lengths
from hf_debias.errors import UserError, format_flag_or_text
from hf_debias.evaluation.analysis.diagnostics import compute_token_f1
from hf_debias.evaluation.scoring.evaluation_set import EvaluationSet
from hf_debias.evaluation.scoring.grounding import mismatch_images
from hf_debias.evaluation.scoring.predictions import Prediction, Predictor, align_predictions
from hf_debias.evaluation.scoring.protocols import AnswerScorer, ScoringProtocol
from hf_debias.evaluation.scoring.run_info import RunInfo
from hf_debias.evaluation.scoring.train_overlap import are_row_indices, compute_candidate_keys, find_trained_rows
from hf_debias.evaluation.statistics import WeightedMean
from hf_debias.serialization.records import store_as

logger = logging.getLogger(__name__)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, float | int | Real) and math.isfinite(value)


def _is_answer_ranking(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and _is_finite_number(pair[1]) for pair in value
    )


def _is_bounding_box(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 4 and all(map(_is_finite_number, value))


# Another tool's predictions may use these keys for other data. A value that fails validation is ignored.
_DETAIL_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "confidence": _is_finite_number,
    "truncated": lambda value: isinstance(value, bool),
    "gate": _is_finite_number,
    "top_answers": _is_answer_ranking,
    "attended_box": _is_bounding_box,
}


@dataclass
class Run:
    """One model's answers and scores. Each list has one element per question, in the order of the evaluation set.

    Attributes:
        evaluation_set: The evaluation set.
        info: The model's metadata.
        answers: The predicted answers.
        scores: Their scores, from 0 to 1.
        details: The optional values that the predictions contain, such as `confidence` and `gate`, by key.
        token_f1: The token F1, which is 0 for questions with short answers. None if no question has a long answer.
        mismatched_answers: The answers with mismatched images, if that pass was run.
        mismatched_scores: Their scores.
        mismatch_skip_reason: Why that pass was not run, or "".
        excluded_trained_count: The number of training questions that were excluded from scoring.
        included_trained_count: The number of training questions that were scored.
        repeated_trained_count: The number of scored questions that repeat a training question's text and image under
            a different id.
    """

    evaluation_set: EvaluationSet = store_as("sheet")
    info: RunInfo = store_as("info")
    answers: list[str] = store_as("answers")
    scores: list[float] = store_as("scores")
    details: dict[str, list[Any]] = store_as("details")
    token_f1: list[float] | None = store_as("token_f1")
    mismatched_answers: list[str] | None = store_as("mismatched_answers", default=None)
    mismatched_scores: list[float] | None = store_as("mismatched_scores", default=None)
    mismatch_skip_reason: str = store_as("why_not_mismatched", default="")
    excluded_trained_count: int = store_as("trained_left_out", default=0)
    included_trained_count: int = store_as("trained_kept", default=0)
    repeated_trained_count: int = store_as("trained_repeats", default=0)

    def compute_means(self) -> dict[str, WeightedMean]:
        """Express the metrics as weighted means.

        Returns:
            Every metric that can have a confidence interval, by name.
        """
        scores, weights = np.array(self.scores), self.evaluation_set.weights
        means = {metric: WeightedMean(scores, weights[metric]) for metric in weights}
        if self.mismatched_scores is not None:
            means["grounding_gain"] = WeightedMean(scores - self.mismatched_scores, weights["balanced_accuracy"])
        if self.token_f1 is not None:
            means["long_answer_f1"] = WeightedMean(
                np.array(self.token_f1), self.evaluation_set.is_long_answer.astype(float)
            )
        return means

    def align_with(self, evaluation_set: EvaluationSet) -> Run:
        """Reorder this run to match another evaluation set.

        Args:
            evaluation_set: An evaluation set with the same question ids.

        Returns:
            A copy that has the row order, question types and prior of `evaluation_set`.
        """
        indices_by_id = {str(question_id): index for index, question_id in enumerate(self.evaluation_set.question_ids)}
        indices = [indices_by_id[str(question_id)] for question_id in evaluation_set.question_ids]
        list_fields: dict[str, Any] = {
            name: [values[index] for index in indices]
            for name, values in vars(self).items()
            if isinstance(values, list)
        }
        details = {key: [values[index] for index in indices] for key, values in self.details.items()}
        return replace(self, evaluation_set=evaluation_set, details=details, **list_fields)


def score_run(
    dataset: Any,
    predictions: Iterable[Prediction] | Predictor,
    *,
    train_dataset: Any = None,
    prior: AnswerPrior | None = None,
    protocol: str = "plain",
    normalize_predictions: bool = False,
    trained_questions: Iterable[str] | None = None,
    keep_trained_questions: bool = False,
    grounding: bool = True,
    unscored_ids: Iterable[Any] = (),
    info: RunInfo | None = None,
    seed: int = 0,
) -> Run:
    """Score each question.

    Args:
        dataset: One split from `load_vqa`, or any other input of `convert_to_table`.
        predictions: Dicts with `question_id` and `answer`, a DataFrame of them, a mapping from id to answer, or a
            function that maps a table to one of those.
        train_dataset: The training set, which supplies the prior. Its questions are excluded from `dataset`.
        prior: The training prior, if `train_dataset` is not available.
        protocol: `plain`, `official`, `vqa-ce` or `vqa-vs`.
        normalize_predictions: Whether to normalize the answers as for the VQA server.
        trained_questions: The `question_keys` of the training set. These questions are excluded.
        keep_trained_questions: Whether to score the training questions too.
        grounding: Whether to call `predictions`, if it is a function, again with mismatched images.
        unscored_ids: Ids whose predictions are ignored.
        info: The model's metadata.
        seed: The random seed of the image permutation.

    Returns:
        The per-question results, for `summarize`, `compare_runs`, `audit_model` and the reports.
    """
    table = check_text_lengths(convert_to_table(dataset))
    question_ids, unscored_ids = get_column(table, "question_id"), list(unscored_ids)
    _check_unique_ids(question_ids)
    train_keys, ids_are_row_indices = list(trained_questions or ()), are_row_indices([*question_ids, *unscored_ids])
    if train_dataset is not None:
        train_table = convert_to_table(train_dataset)
        prior = AnswerPrior.fit(train_table)
        # `trained_questions` takes precedence: part of `train_dataset` may have been held out for validation.
        train_keys = train_keys or compute_candidate_keys(train_table, table, ids_are_row_indices)
    is_trained, is_repeated = find_trained_rows(table, train_keys, ids_are_row_indices)
    # Scoring the training set itself is assumed to be intentional, and the verdict warns about it.
    is_excluded = np.zeros_like(is_trained) if keep_trained_questions or is_trained.all() else is_trained
    excluded_ids = [question_ids[index] for index in np.flatnonzero(is_excluded)]
    if excluded_ids:
        logger.info("Excluding %s of %s questions that were trained on", f"{len(excluded_ids):,}", f"{len(table):,}")
        table = table.select(np.flatnonzero(~is_excluded))

    scorer = AnswerScorer(
        get_arrow_column(table, "answers").combine_chunks(), ScoringProtocol(protocol, normalize_predictions)
    )
    evaluation_set = EvaluationSet.from_table(table, scorer, prior)
    records = align_predictions(
        predictions(table) if callable(predictions) else predictions,
        evaluation_set.question_ids,
        [*excluded_ids, *unscored_ids],
    )
    answers = [str(record["answer"]) for record in records]
    run = Run(
        evaluation_set,
        info or RunInfo(),
        answers,
        scorer.score_answers(answers).tolist(),
        _collect_details(records),
        _score_long_answers(table, answers, evaluation_set.is_long_answer),
        excluded_trained_count=len(excluded_ids),
        included_trained_count=int(is_trained.sum()) - len(excluded_ids),
        repeated_trained_count=int(is_repeated.sum()),
    )

    if not callable(predictions):
        option = format_flag_or_text("model_name_or_path", "a function as `predictions`")
        run.mismatch_skip_reason = f"It needs the model, for a pass with mismatched images. Pass {option}."
    elif not grounding:
        run.mismatch_skip_reason = "The pass with mismatched images was turned off."
    elif (mismatched_table := mismatch_images(table, seed)) is None:
        run.mismatch_skip_reason = "There is only one image, so none to exchange it with."
    else:
        logger.info("Predicting again with mismatched images")
        records = align_predictions(predictions(mismatched_table), evaluation_set.question_ids)
        run.mismatched_answers = [str(record["answer"]) for record in records]
        run.mismatched_scores = scorer.score_answers(run.mismatched_answers).tolist()
    return run


def _check_unique_ids(question_ids: Sequence[Any]) -> None:
    if len(set(question_ids)) < len(question_ids):
        repeated_id, row_count = Counter(question_ids).most_common(1)[0]
        raise UserError(f"The dataset has {row_count} rows with `question_id={repeated_id!r}`. Make the ids unique.")


def _collect_details(records: Sequence[Prediction]) -> dict[str, list[Any]]:
    record_keys = set().union(*records)
    return {
        key: [value if is_valid(value := record.get(key)) else None for record in records]
        for key, is_valid in _DETAIL_VALIDATORS.items()
        if key in record_keys
    }


def _score_long_answers(table: Dataset, answers: Sequence[str], is_long_answer: np.ndarray) -> list[float] | None:
    if not is_long_answer.any():
        return None
    indices, f1_scores = np.flatnonzero(is_long_answer).tolist(), np.zeros(len(table))
    reference_lists = get_arrow_column(table, "answers").take(indices).to_pylist()
    f1_scores[indices] = [
        compute_token_f1(answers[index], references) for index, references in zip(indices, reference_lists, strict=True)
    ]
    return f1_scores.tolist()
