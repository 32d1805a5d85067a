"""The scoring protocols, and a vectorized scorer that applies one to all questions of a table."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from hf_debias.data.priors.answers import normalize_answer
from hf_debias.errors import UserError, format_option
from hf_debias.evaluation.scoring.official import normalize_submission_answer, normalize_whitespace
from hf_debias.serialization.records import store_as

PROTOCOLS = ("plain", "official", "vqa-ce", "vqa-vs")
# With fewer references, the leave-one-out average is below 1 even for an answer that matches all of them.
MIN_REFERENCES_FOR_CONSENSUS = 4


@dataclass(frozen=True)
class ScoringProtocol:
    """The rules for matching and scoring an answer.

    Attributes:
        name: One of `PROTOCOLS`.
        normalize_predictions: Whether predictions are first normalized as in a submission to the VQA server.
    """

    name: str = store_as("name", default="plain")
    normalize_predictions: bool = store_as("normalize_predictions", default=False)

    def __post_init__(self) -> None:
        if self.name not in PROTOCOLS:
            raise UserError(f"{format_option('protocol', self.name)} is unknown; choose from {', '.join(PROTOCOLS)}.")
        if self.name == "plain" and self.normalize_predictions:
            raise UserError(
                f"{format_option('normalize_predictions', True)} applies the official VQA normalization, which the "
                f"plain protocol does not use. Omit it, or pass {format_option('protocol', 'official')}."
            )

    def __str__(self) -> str:
        return f"{self.name} (predictions normalised)" if self.normalize_predictions else self.name

    @property
    def follows_official_evaluator(self) -> bool:
        """Whether answers are matched as in the official VQA evaluator."""
        return self.name in ("official", "vqa-ce")

    @property
    def normalizer(self) -> Callable[[str], str]:
        """The function that is applied to predictions and references before they are compared."""
        if self.name == "plain":
            return normalize_answer
        if self.follows_official_evaluator or self.normalize_predictions:
            return normalize_submission_answer
        return normalize_whitespace

    def compute_soft_accuracy(self, match_counts: np.ndarray, reference_counts: np.ndarray) -> np.ndarray:
        """Convert match counts to scores.

        Args:
            match_counts: The number of references that each answer matches.
            reference_counts: The number of references of each answer's question.

        Returns:
            The score of each answer, from 0 to 1.
        """
        full_scores = np.minimum(match_counts / 3, 1)
        if self.name == "vqa-vs":
            return full_scores
        scores_without_one_match = np.clip((match_counts - 1) / 3, 0, 1)
        consensus_scores = (
            match_counts * scores_without_one_match + (reference_counts - match_counts) * full_scores
        ) / reference_counts
        if self.name == "plain":
            return np.where(reference_counts < MIN_REFERENCES_FOR_CONSENSUS, match_counts > 0, consensus_scores)
        return consensus_scores


def soft_scores(answers: Sequence[str]) -> dict[str, float]:
    """Score each reference of one question as if it were the prediction, under the plain protocol.

    Args:
        answers: The question's references.

    Returns:
        The score, from 0 to 1, of each distinct normalized reference.
    """
    answer_counts = Counter(map(normalize_answer, answers))
    scores = ScoringProtocol().compute_soft_accuracy(np.array(list(answer_counts.values())), np.array(len(answers)))
    return dict(zip(answer_counts, scores.tolist(), strict=True))


class AnswerScorer:
    """Scores answers against fixed references. Each distinct string is normalized once and encoded as an integer.

    Args:
        references: The list of references of each question.
        protocol: The scoring protocol.

    Raises:
        UserError: If there are no questions, or too few references for `protocol`.
    """

    def __init__(self, references: pa.ListArray | Sequence[Sequence[str]], protocol: ScoringProtocol) -> None:
        list_array = references if isinstance(references, pa.Array) else pa.array(references, pa.list_(pa.string()))
        self.protocol = protocol
        self._reference_counts = list_array.value_lengths().fill_null(0).to_numpy()
        self._check_reference_counts()
        self._question_indices = np.repeat(np.arange(len(list_array)), self._reference_counts)
        self._codes_by_text: dict[str, int] = {}

        texts = list_array.flatten().dictionary_encode()
        self._reference_codes = self._encode_texts(texts, protocol.normalizer)
        # If the references are unanimous, the official evaluator normalizes only whitespace, and not even case.
        self._is_verbatim = np.zeros(len(list_array), dtype=bool)
        if protocol.follows_official_evaluator:
            raw_codes = self._encode_texts(texts, normalize_whitespace)
            offsets = np.cumsum(self._reference_counts) - self._reference_counts
            self._is_verbatim = np.minimum.reduceat(raw_codes, offsets) == np.maximum.reduceat(raw_codes, offsets)
            is_verbatim_reference = self._is_verbatim[self._question_indices]
            self._reference_codes = np.where(is_verbatim_reference, raw_codes, self._reference_codes)

    def _check_reference_counts(self) -> None:
        if not (question_count := len(self._reference_counts)):
            raise UserError("There are no questions to score. Check the dataset and its split.")
        if unanswered_count := int((self._reference_counts == 0).sum()):
            raise UserError(
                f"{unanswered_count:,} of {question_count:,} questions have no reference answer, so they cannot be "
                "scored. Choose a split with answers. For a hidden test set, write a file for its server with "
                "`hf-debias evaluate --submission`."
            )
        if self.protocol.name != "plain" and self._reference_counts.max() < MIN_REFERENCES_FOR_CONSENSUS:
            raise UserError(
                f"The {self.protocol.name} protocol expects about ten references per question, but the dataset has at "
                f"most {self._reference_counts.max()}, so correct answers would not get the full score. "
                f"Pass {format_option('protocol', 'plain')}."
            )

    def _encode_texts(self, texts: pa.DictionaryArray, *normalizers: Callable[[str], str]) -> np.ndarray:
        distinct_texts = texts.dictionary.to_pylist()
        for normalizer in normalizers:
            distinct_texts = list(map(normalizer, distinct_texts))
        codes = [self._codes_by_text.setdefault(text, len(self._codes_by_text)) for text in distinct_texts]
        return np.array(codes, dtype=np.int32)[texts.indices.to_numpy()]

    def score_answers(self, answers: Sequence[str]) -> np.ndarray:
        """Score one answer per question.

        Args:
            answers: The predictions, in the order of the references.

        Returns:
            The score of each question, from 0 to 1.
        """
        try:
            texts = pa.array(answers, pa.string()).dictionary_encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"`answer={error.object!a:.100}` contains an unpaired UTF-16 surrogate and cannot be encoded as UTF-8. "
                "Regenerate this prediction."
            ) from None
        preprocessors = [normalize_submission_answer] if self.protocol.normalize_predictions else []
        codes = self._encode_texts(texts, *preprocessors, self.protocol.normalizer)
        if self._is_verbatim.any():
            codes = np.where(self._is_verbatim, self._encode_texts(texts, *preprocessors, normalize_whitespace), codes)
        is_match = self._reference_codes == codes[self._question_indices]
        match_counts = np.bincount(self._question_indices[is_match], minlength=len(codes))
        # Rounded so that a scores file stores 0.9 rather than 0.8999...
        return self.protocol.compute_soft_accuracy(match_counts, self._reference_counts).round(10)

    def compute_best_constant_score(self, type_codes: np.ndarray, weights: np.ndarray) -> float:
        """Compute the best score that one constant answer per question type can reach.

        Args:
            type_codes: The integer code of each question's type.
            weights: The weight of each question.

        Returns:
            The weighted mean score, from 0 to 1.
        """
        code_count = len(self._codes_by_text)
        pair_codes, match_counts = np.unique(
            self._question_indices * code_count + self._reference_codes, return_counts=True
        )
        question_indices, answer_codes = np.divmod(pair_codes, code_count)
        candidate_codes, candidate_indices = np.unique(
            type_codes[question_indices] * code_count + answer_codes, return_inverse=True
        )
        pair_scores = self.protocol.compute_soft_accuracy(match_counts, self._reference_counts[question_indices])
        candidate_scores = np.bincount(candidate_indices, pair_scores * weights[question_indices])
        best_scores = np.zeros(type_codes.max() + 1)
        np.maximum.at(best_scores, candidate_codes // code_count, candidate_scores)
        return float(best_scores.sum() / weights.sum())
