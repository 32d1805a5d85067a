"""Computes the metrics of a scores file."""

from collections.abc import Iterable
from itertools import compress
from operator import eq
from typing import Any

import numpy as np

from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import normalize_answer
from hf_debias.evaluation.analysis import diagnostics
from hf_debias.evaluation.analysis.verdict import build_verdict
from hf_debias.evaluation.scoring.evaluation_set import EvaluationSet, explain_missing_prior
from hf_debias.evaluation.scoring.predictions import Prediction, Predictor
from hf_debias.evaluation.scoring.runs import Run, score_run
from hf_debias.evaluation.statistics import (
    DEFAULT_RESAMPLES,
    MIN_CLUSTERS,
    WeightedMean,
    bootstrap_means,
    check_resamples,
    compute_confidence_interval,
    compute_percentage_by_label,
    convert_to_percentage,
)

PRIMARY_METRICS = ("accuracy", "balanced_accuracy", "accuracy_with_prior", "accuracy_against_prior")


def evaluate_vqa(
    dataset: Any,
    predictions: Iterable[Prediction] | Predictor,
    *,
    train_dataset: Any = None,
    prior: AnswerPrior | None = None,
    protocol: str = "plain",
    resamples: int = DEFAULT_RESAMPLES,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Score a model's answers, and test whether they depend on the image.

    Args:
        dataset: One split from `load_vqa`, or any other input of `convert_to_table`.
        predictions: Dicts with `question_id` and `answer`, a DataFrame of them, a mapping from id to answer, or a
            function that maps a table to one of those, such as `VQAModel.predict_dataset`. A function is called again
            with mismatched images to measure the grounding gain.
        train_dataset: The training set, which supplies the prior. Its questions are excluded from `dataset` and
            counted.
        prior: The training prior, if `train_dataset` is not available.
        protocol: `plain`, `official`, `vqa-ce` or `vqa-vs`.
        resamples: The number of bootstrap samples of images; 0 skips the confidence intervals.
        seed: The random seed of the bootstrap and of the image permutation.
        options: Further arguments of `score_run`: `normalize_predictions`, `trained_questions`,
            `keep_trained_questions`, `grounding`, `unscored_ids` and `info`.

    Returns:
        The metrics, in percent. A metric that is undefined for this data is None, and `reasons` explains why.
    """
    check_resamples(resamples)
    run = score_run(
        dataset, predictions, train_dataset=train_dataset, prior=prior, protocol=protocol, seed=seed, **options
    )
    return summarize(run, resamples, seed)


def summarize(run: Run, resamples: int = DEFAULT_RESAMPLES, seed: int = 0) -> dict[str, Any]:
    """Aggregate per-question results.

    Args:
        run: A result of `score_run`.
        resamples: The number of bootstrap samples of images; 0 skips the confidence intervals.
        seed: The random seed of the bootstrap.

    Returns:
        The metrics that `evaluate_vqa` returns.
    """
    evaluation_set, means = run.evaluation_set, run.compute_means()
    scores: dict[str, Any] = {"verdict": "", "uses_image": None, "n": len(evaluation_set)}
    scores |= _nest_metrics({name: mean.percentage for name, mean in means.items()})
    reasons = {name: evaluation_set.explain_missing_metric(name) for name in means if not means[name].weights.any()}
    if "grounding_gain" not in means:
        scores["grounding_gain"], reasons["grounding_gain"] = None, run.mismatch_skip_reason

    samples = bootstrap_means(means, np.array(evaluation_set.cluster_indices), resamples, seed)
    intervals = {name: compute_confidence_interval(samples.get(name)) for name in means if name not in reasons}
    if not all(intervals.values()):
        sample_size_reason = f"A figure that rests on fewer than {MIN_CLUSTERS} images or groups has no interval."
        reasons["intervals"] = sample_size_reason if resamples else "The bootstrap was turned off."
    scores["intervals"] = _nest_metrics(intervals)

    # Each metric's value, and the reason to report if the value is None.
    optional_metrics = {
        "mismatched_images": (_compute_mismatched_metrics(run), run.mismatch_skip_reason),
        "blind_baselines": (compute_baseline_metrics(evaluation_set), explain_missing_prior()),
        "chance_balanced_accuracy": (
            get_best_constant_score(evaluation_set, "balanced_accuracy"),
            evaluation_set.explain_missing_metric("balanced_accuracy"),
        ),
        "calibration_error": _compute_calibration_error(run),
        "truncated": (_count_truncated(run), "The predictions do not say whether generation reached its limit."),
        "validation_accuracy": (run.info.validation_accuracy, "There is no training run that recorded it."),
        "unreachable_answers": (
            _convert_optional_fraction(run.info.unreachable_answer_fraction),
            "No model was given.",
        ),
        "unreachable_training_answers": (
            _convert_optional_fraction(run.info.unreachable_training_answer_fraction),
            "There is no training run that recorded it.",
        ),
        "gate": (compute_gate_metrics(run), "The predictions have no gate."),
    }
    for name, (value, reason) in optional_metrics.items():
        scores[name] = value
        if value is None:
            reasons[name] = reason

    verbose_fraction = diagnostics.estimate_verbose_fraction(evaluation_set.answers, run.answers, run.scores)
    scores |= {
        "empty_answers": sum(not answer.strip() for answer in run.answers),
        "wordy_answers": convert_to_percentage(verbose_fraction),
        "best_constant_accuracy": get_best_constant_score(evaluation_set, "accuracy"),
        "per_question_type": compute_percentage_by_label(np.array(run.scores), evaluation_set.question_types),
        "frequent_answers": compute_frequent_answer_metrics(run),
        "counts": _nest_metrics({name: int(np.count_nonzero(mean.weights)) for name, mean in means.items()}),
        "images_or_groups": max(evaluation_set.cluster_indices) + 1,
        "trained_questions_left_out": run.excluded_trained_count,
        "trained_questions_kept": run.included_trained_count,
        "trained_questions_repeated": run.repeated_trained_count,
        "protocol": evaluation_set.protocol.name,
        "normalize_predictions": evaluation_set.protocol.normalize_predictions,
        "reasons": reasons,
    }
    return scores | build_verdict(scores, run.info)


def _convert_optional_fraction(fraction: float | None) -> float | None:
    return None if fraction is None else convert_to_percentage(fraction)


def _nest_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Convert each key `group/member` to a key `member` in a nested dict under `group`."""
    nested_metrics: dict[str, Any] = {}
    for name, value in metrics.items():
        group, separator, member = name.partition("/")
        if separator:
            nested_metrics.setdefault(group, {})[member] = value
        else:
            nested_metrics[name] = value
    return nested_metrics


def compute_baseline_metrics(evaluation_set: EvaluationSet) -> dict[str, dict[str, float | None]] | None:
    """Aggregate the scores of the blind baselines.

    Args:
        evaluation_set: The scored questions.

    Returns:
        The `PRIMARY_METRICS` of each baseline, or None if `evaluation_set` has no prior.
    """
    if not evaluation_set.prior:
        return None
    baseline_scores = evaluation_set.prior.baseline_scores
    return {name: _compute_primary_metrics(evaluation_set, scores) for name, scores in baseline_scores.items()}


def get_best_constant_score(evaluation_set: EvaluationSet, metric: str) -> float | None:
    """Look up the best score of one constant answer per question type.

    Args:
        evaluation_set: The scored questions.
        metric: `accuracy` or `balanced_accuracy`.

    Returns:
        The score in percent, or None if `metric` is undefined for these questions.
    """
    return _convert_optional_fraction(evaluation_set.best_constant_scores.get(metric))


def _compute_primary_metrics(evaluation_set: EvaluationSet, scores: list[float]) -> dict[str, float | None]:
    values = np.array(scores)
    return {metric: WeightedMean(values, evaluation_set.weights[metric]).percentage for metric in PRIMARY_METRICS}


def _compute_mismatched_metrics(run: Run) -> dict[str, float | None] | None:
    if run.mismatched_scores is None or run.mismatched_answers is None:
        return None
    unchanged_count = sum(
        map(eq, map(normalize_answer, run.answers), map(normalize_answer, run.mismatched_answers), strict=True)
    )
    return _compute_primary_metrics(run.evaluation_set, run.mismatched_scores) | {
        "same_answer": convert_to_percentage(unchanged_count / len(run.answers))
    }


def _compute_calibration_error(run: Run) -> tuple[float | None, str]:
    """Return the calibration error on short answers, or None and the reason."""
    confidences, is_short = run.details.get("confidence"), ~run.evaluation_set.is_long_answer
    if confidences is None or None in confidences:
        return None, "It needs a confidence in every prediction, as predict --details writes."
    if is_short.sum() < diagnostics.MIN_QUESTIONS_FOR_CALIBRATION:
        return None, f"It needs at least {diagnostics.MIN_QUESTIONS_FOR_CALIBRATION} questions with short answers."
    return diagnostics.compute_calibration_error(np.array(confidences)[is_short], np.array(run.scores)[is_short]), ""


def _count_truncated(run: Run) -> int | None:
    return run.details["truncated"].count(True) if "truncated" in run.details else None


def compute_gate_metrics(run: Run) -> dict[str, Any] | None:
    """Summarize a run's gate values.

    Args:
        run: A result of `score_run`.

    Returns:
        The result of `summarize_gates`, or None if any prediction has no gate.
    """
    gates = run.details.get("gate")
    if gates is None or None in gates:
        return None
    return diagnostics.summarize_gates(np.array(gates), np.array(run.scores), run.evaluation_set.question_types)


def compute_frequent_answer_metrics(run: Run) -> dict[str, Any]:
    """Compute the confusion metrics of a run's most frequent short answers.

    Args:
        run: A result of `score_run`.

    Returns:
        The result of `compute_confusion_metrics`.
    """
    is_short = (~run.evaluation_set.is_long_answer).tolist()
    references, predictions = (
        list(compress(answers, is_short)) for answers in (run.evaluation_set.answers, run.answers)
    )
    return diagnostics.compute_confusion_metrics(references, predictions, run.evaluation_set.protocol.normalizer)
