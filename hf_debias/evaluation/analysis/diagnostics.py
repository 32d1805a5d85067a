"""Secondary metrics: token F1, confusion counts, calibration error and gate statistics."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hf_debias.data.text import split_words
from hf_debias.evaluation.statistics import compute_correlation, convert_to_percentage

MAX_CONFUSION_ANSWERS = 10
CALIBRATION_BIN_COUNT = 10
MIN_QUESTIONS_FOR_CALIBRATION = 20
MAX_VERBOSITY_SAMPLE_SIZE = 2000


def compute_token_f1(answer: str, references: Sequence[str]) -> float:
    """Compute the harmonic mean of word precision and recall.

    Args:
        answer: The prediction.
        references: The question's references.

    Returns:
        The maximum F1 over `references`, from 0 to 1.
    """
    answer_words = Counter(split_words(answer))
    return max(
        2 * (answer_words & reference_words).total() / (answer_words.total() + reference_words.total() or 1)
        for reference_words in (Counter(split_words(reference)) for reference in references)
    )


def estimate_verbose_fraction(references: Sequence[str], predictions: Sequence[str], scores: Sequence[float]) -> float:
    """Estimate how many predictions score 0 although they contain the reference's words, as "Yes, it is." does.

    Args:
        references: The main answer of each question.
        predictions: The predicted answers.
        scores: Their scores.

    Returns:
        The fraction among at most `MAX_VERBOSITY_SAMPLE_SIZE` evenly spaced questions.
    """
    sample_indices = range(0, len(references), math.ceil(len(references) / MAX_VERBOSITY_SAMPLE_SIZE))
    verbose_count = 0
    for index in (index for index in sample_indices if not scores[index]):
        reference_words, predicted_words = (set(split_words(texts[index])) for texts in (references, predictions))
        verbose_count += bool(reference_words) and reference_words < predicted_words
    return verbose_count / len(sample_indices)


def compute_confusion_metrics(
    references: Sequence[str], predictions: Sequence[str], normalizer: Callable[[str], str]
) -> dict[str, Any]:
    """Compute precision, recall and confusion counts.

    Args:
        references: The main answer of each question.
        predictions: The predicted answers.
        normalizer: The function that is applied to both before they are compared.

    Returns:
        The metrics of each of the `MAX_CONFUSION_ANSWERS` most frequent references that occurs more than once.
    """
    references, predictions = list(map(normalizer, references)), list(map(normalizer, predictions))
    predicted_counts = Counter(predictions)
    frequent_answers = Counter(references).most_common(MAX_CONFUSION_ANSWERS)
    reference_counts = {answer: frequency for answer, frequency in frequent_answers if frequency > 1}
    pair_counts = Counter(pair for pair in zip(references, predictions, strict=True) if pair[0] in reference_counts)
    metrics = {}
    for answer, reference_count in reference_counts.items():
        correct_count, predicted_count = pair_counts[answer, answer], predicted_counts[answer]
        confusion_counts = {
            prediction: pair_count for prediction in reference_counts if (pair_count := pair_counts[answer, prediction])
        }
        metrics[answer] = {
            "n": reference_count,
            "predicted": predicted_count,
            "precision": convert_to_percentage(correct_count / predicted_count) if predicted_count else None,
            "recall": convert_to_percentage(correct_count / reference_count),
            "confusion": confusion_counts,
            "confusion_other": reference_count - sum(confusion_counts.values()),
        }
    return metrics


def compute_calibration_error(confidences: np.ndarray, scores: np.ndarray) -> float:
    """Compute the expected calibration error over `CALIBRATION_BIN_COUNT` equal-width confidence bins.

    Args:
        confidences: The confidence of each prediction, from 0 to 1.
        scores: The score of each prediction.

    Returns:
        The error in percentage points.
    """
    bin_indices = np.minimum(confidences * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return convert_to_percentage(np.abs(np.bincount(bin_indices, confidences - scores)).sum() / len(scores))


def summarize_gates(gates: np.ndarray, scores: np.ndarray, question_types: Sequence[str]) -> dict[str, Any]:
    """Compute the statistics of AUGI's gate.

    Args:
        gates: The gate value of each question.
        scores: The score of each question.
        question_types: The type of each question.

    Returns:
        The mean, the standard deviation (`spread`), the mean per type, and the correlation with `scores`, which is
        negative if the gate is higher for incorrect answers.
    """
    gates_by_type: dict[str, list[float]] = {}
    for question_type, gate in zip(question_types, gates.tolist(), strict=True):
        gates_by_type.setdefault(question_type, []).append(gate)
    return {
        "mean": round(float(gates.mean()), 4),
        "spread": round(float(gates.std()), 4),
        "correlation_with_score": compute_correlation(gates, scores),
        "per_question_type": {
            question_type: round(math.fsum(values) / len(values), 4) for question_type, values in gates_by_type.items()
        },
    }


def compute_accuracy_gate_correlations(history: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Correlate each question type's accuracy with its mean gate over training (Eq. 14 and 15 of the AUGI paper).

    Args:
        history: One entry per validation.

    Returns:
        Pearson's coefficient by type. Types with fewer than three validations or a constant series are omitted.
    """
    points_by_type: dict[str, list[tuple[float, float]]] = {}
    for entry in history:
        for question_type, gate in (entry.get("gate_per_question_type") or {}).items():
            if (accuracy := (entry.get("per_question_type") or {}).get(question_type)) is not None:
                points_by_type.setdefault(question_type, []).append((accuracy, gate))
    return {
        question_type: correlation
        for question_type, points in points_by_type.items()
        if (correlation := compute_correlation(*zip(*points, strict=True))) is not None
    }
