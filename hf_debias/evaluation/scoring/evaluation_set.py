"""The model-independent properties of the scored questions, and each question's weight in each metric."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_answer_type, get_main_answers
from hf_debias.data.priors.question_types import QuestionTypes
from hf_debias.data.schema import get_arrow_column, get_column, get_optional_column
from hf_debias.data.splitting.clusters import compute_cluster_ids
from hf_debias.errors import format_option
from hf_debias.evaluation.scoring.blind_baselines import compute_majority_mask, predict_blind_answers
from hf_debias.evaluation.scoring.protocols import AnswerScorer, ScoringProtocol
from hf_debias.evaluation.statistics import compute_balancing_weights, factorize_labels
from hf_debias.serialization.records import store_as

# Longer answers are free text, for which an exact match is unlikely.
MAX_SHORT_ANSWER_WORDS = 6


@dataclass
class PriorStatistics:
    """The training prior, applied to the scored questions.

    Attributes:
        question_types: The type of each question, as the prior assigns it.
        follows_prior: Whether each question's main answer is a majority answer of its type in training.
        train_answer_counts: The training answer counts of each type, in descending order.
        baseline_scores: The per-question scores of each blind baseline.
    """

    question_types: list[str] = store_as("types")
    follows_prior: list[bool] = store_as("follows")
    train_answer_counts: dict[str, dict[str, int]] = store_as("train_counts")
    baseline_scores: dict[str, list[float]] = store_as("blind_scores")


@dataclass
class EvaluationSet:
    """The scored questions, with one element per question in each list.

    It omits the lists of references, so that a scores file can store it.

    Attributes:
        protocol: The scoring protocol.
        digest: A hash of the question ids, question texts and references.
        question_ids: The ids.
        questions: The question texts.
        images: The image paths.
        cluster_indices: The bootstrap clusters. Questions with the same image or group have the same index.
        has_groups: Whether the table has a `group` column.
        question_types: The table's question types, or types derived from the question texts.
        answer_types: The table's answer types, or types derived from the main answers.
        answers: The main answers.
        subsets: The row indices of each subset.
        prior: The training prior's statistics, if a prior was provided.
        best_constant_scores: By metric, the best score, from 0 to 1, of one constant answer per question type. For
            balanced accuracy, this is the chance level.
    """

    protocol: ScoringProtocol = store_as("protocol")
    digest: str = store_as("digest")
    question_ids: list[Any] = store_as("question_ids")
    questions: list[str] = store_as("questions")
    images: list[str | None] = store_as("images")
    cluster_indices: list[int] = store_as("clusters")
    has_groups: bool = store_as("has_groups")
    question_types: list[str] = store_as("question_types")
    answer_types: list[str] = store_as("answer_types")
    answers: list[str] = store_as("answers")
    subsets: dict[str, list[int]] = store_as("subsets")
    prior: PriorStatistics | None = store_as("prior", default=None)
    best_constant_scores: dict[str, float] = store_as("best_constant", default_factory=dict)

    @classmethod
    def from_table(cls, table: Dataset, scorer: AnswerScorer, prior: AnswerPrior | None) -> EvaluationSet:
        """Build the evaluation set of a table.

        Args:
            table: The questions to score.
            scorer: The scorer of `table`'s references.
            prior: The training prior, if available.

        Returns:
            The evaluation set, in the row order of `table`.
        """
        answers, questions = get_main_answers(table), get_column(table, "question")
        derived_answer_types = {answer: get_answer_type(answer) for answer in set(answers)}
        answer_types = [
            provided_type or derived_answer_types[answer]
            for provided_type, answer in zip(get_optional_column(table, "answer_type"), answers, strict=True)
        ]
        subsets = defaultdict(list)
        for row_index, subset_names in enumerate(get_optional_column(table, "subsets")):
            for name in subset_names or ():
                subsets[name].append(row_index)
        evaluation_set = cls(
            scorer.protocol,
            _compute_digest(table),
            get_column(table, "question_id"),
            questions,
            get_column(table, "image"),
            factorize_labels(compute_cluster_ids(table))[0].tolist(),
            "group" in table.column_names,
            _fill_question_types(questions, get_optional_column(table, "question_type")),
            answer_types,
            answers,
            dict(subsets),
            _compute_prior_statistics(table, answers, scorer, prior) if prior else None,
        )
        evaluation_set.best_constant_scores = {
            metric: scorer.compute_best_constant_score(evaluation_set.type_codes, evaluation_set.weights[metric])
            for metric in ("accuracy", "balanced_accuracy")
            if evaluation_set.weights[metric].any()
        }
        return evaluation_set

    def __len__(self) -> int:
        return len(self.question_ids)

    @cached_property
    def type_codes(self) -> np.ndarray:
        """The integer code of each question's type."""
        return factorize_labels(self.question_types)[0]

    @cached_property
    def is_long_answer(self) -> np.ndarray:
        """Whether each main answer has more than `MAX_SHORT_ANSWER_WORDS` words."""
        codes, distinct_answers = factorize_labels(self.answers)
        return np.array([len(answer.split()) > MAX_SHORT_ANSWER_WORDS for answer in distinct_answers])[codes]

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The per-question weights of each accuracy metric. A name `group/member` denotes a nested metric."""
        is_short = ~self.is_long_answer
        follows_prior = np.array(self.prior.follows_prior) if self.prior else None
        answer_codes = factorize_labels(self.answers)[0]
        weights = {
            "accuracy": np.ones(len(self)),
            "balanced_accuracy": compute_balancing_weights(self.type_codes, answer_codes, is_short),
            "accuracy_with_prior": np.zeros(len(self)) if follows_prior is None else is_short & follows_prior,
            "accuracy_against_prior": np.zeros(len(self)) if follows_prior is None else is_short & ~follows_prior,
        }
        if not is_short.all():
            weights["short_answer_accuracy"] = is_short
        answer_type_codes, type_names = factorize_labels(self.answer_types)
        for name in sorted(type_names):
            weights[f"per_answer_type/{name}"] = answer_type_codes == type_names.index(name)
        subset_masks = {name: np.bincount(indices, minlength=len(self)) > 0 for name, indices in self.subsets.items()}
        weights |= {f"per_subset/{name}": subset_masks[name] for name in sorted(subset_masks)}
        if self.protocol.name == "vqa-vs":
            weights["ood_mean"] = sum((mask / mask.sum() for mask in subset_masks.values()), np.zeros(len(self)))
        return {metric: values.astype(float) for metric, values in weights.items()}

    def explain_missing_metric(self, metric: str) -> str:
        """Explain why every question has weight 0 in a metric.

        Args:
            metric: A key of `weights`, or `grounding_gain`.

        Returns:
            A sentence for the `reasons` of a scores file.
        """
        if metric == "ood_mean":
            return "The data marks no out-of-distribution sets."
        if self.is_long_answer.all():
            return "Every answer is long free text: see the token F1."
        if metric in ("balanced_accuracy", "grounding_gain"):
            return "No question type has two different answers to balance."
        if not self.prior:
            return explain_missing_prior()
        return f"No answer {'follows' if metric == 'accuracy_with_prior' else 'goes against'} the training prior."


def explain_missing_prior() -> str:
    """Explain why the metrics that need the training prior are missing.

    Returns:
        Text for the `reasons` of a scores file.
    """
    return f"The training prior is not known. Pass {format_option('train_dataset')}."


def _fill_question_types(questions: list[str], provided_types: list[str | None]) -> list[str]:
    # Fitted on the scored questions, so that a score does not depend on whether the training set is available.
    derived_types = provided_types if all(provided_types) else QuestionTypes.fit(questions).get_types(questions)
    return [provided or derived or "" for provided, derived in zip(provided_types, derived_types, strict=True)]


def _compute_prior_statistics(
    table: Dataset, answers: list[str], scorer: AnswerScorer, prior: AnswerPrior
) -> PriorStatistics:
    question_types = prior.get_types(table)
    baseline_predictions = predict_blind_answers(prior, question_types)
    return PriorStatistics(
        question_types,
        compute_majority_mask(prior, question_types, answers),
        {name: prior.get_counts(name) for name in sorted(set(question_types))},
        {name: scorer.score_answers(predictions).tolist() for name, predictions in baseline_predictions.items()},
    )


def _compute_digest(table: Dataset) -> str:
    """Hash the ids, question texts and references of `table`, independently of the row order."""
    question_ids = get_arrow_column(table, "question_id").cast(pa.string())
    references = pc.binary_join(get_arrow_column(table, "answers"), "\t")
    rows = pc.binary_join_element_wise(question_ids, get_arrow_column(table, "question"), references, "\t")
    return xxhash.xxh3_64_hexdigest("\n".join(sorted(rows.to_pylist())).encode())
