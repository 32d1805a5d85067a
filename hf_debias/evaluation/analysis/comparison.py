"""Compares runs: means over seeds, and paired differences from a baseline."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from hf_debias.errors import UserError, format_flag_or_text, format_option
from hf_debias.evaluation.analysis.summary import compute_baseline_metrics, get_best_constant_score
from hf_debias.evaluation.analysis.verdict import describe_stronger_baseline, format_difference, format_strength_advice
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.scoring.runs import Run
from hf_debias.evaluation.statistics import (
    DEFAULT_RESAMPLES,
    WeightedMean,
    bootstrap_means,
    compute_confidence_interval,
    convert_to_percentage,
)

NamedRuns = Mapping[str, Run | Sequence[Run]]
_RELATIONS_BY_SIGN = {1: "beats", -1: "trails", 0: "cannot be told apart from"}


def align_runs(runs: NamedRuns) -> dict[str, list[Run]]:
    """Give all runs the same evaluation set, and so the same row order and prior.

    Args:
        runs: By name, one run or one run per seed.

    Returns:
        The list of aligned runs of each name.

    Raises:
        UserError: If there are fewer than two runs, or they differ in protocol, questions or references.
    """
    groups = {name: [value] if isinstance(value, Run) else list(value) for name, value in runs.items()}
    named_runs = [(name, run) for name, group in groups.items() for run in group]
    if len(named_runs) < 2 or not all(groups.values()):
        raise UserError("A comparison requires at least two runs, and at least one per name.")
    for name, run in named_runs[1:]:
        _check_comparable(*named_runs[0], name, run)
    evaluation_set = next(
        (run.evaluation_set for _, run in named_runs if run.evaluation_set.prior), named_runs[0][1].evaluation_set
    )
    return {
        name: [run if run.evaluation_set is evaluation_set else run.align_with(evaluation_set) for run in group]
        for name, group in groups.items()
    }


def _check_comparable(first_name: str, first_run: Run, second_name: str, second_run: Run) -> None:
    subject = f"{first_name} and {second_name}" if second_name != first_name else f"The runs of {first_name}"
    first_set, second_set = first_run.evaluation_set, second_run.evaluation_set
    if first_set.protocol != second_set.protocol:
        raise UserError(
            f"{subject} were scored under different protocols: {first_set.protocol} and {second_set.protocol}. "
            f"Evaluate both with the same {format_option('protocol')}."
        )
    first_ids, second_ids = set(map(str, first_set.question_ids)), set(map(str, second_set.question_ids))
    if first_ids != second_ids:
        advice = f"Evaluate both on the same {format_option('dataset')} and {format_flag_or_text('split', 'split')}"
        if first_run.excluded_trained_count != second_run.excluded_trained_count:
            advice += f", and either pass {format_option('keep_trained_questions', True)} or train on the same data"
        raise UserError(
            f"{subject} were scored on different questions: {len(first_ids):,} and {len(second_ids):,}, with "
            f"{len(first_ids & second_ids):,} in common. {advice}."
        )
    if first_set.digest != second_set.digest:
        raise UserError(
            f"{subject} were scored on different questions: the ids match, but the question texts or reference "
            f"answers differ. Evaluate both on the same {format_option('dataset')}."
        )


def compare_runs(
    runs: NamedRuns, baseline: str | None = None, resamples: int = DEFAULT_RESAMPLES, seed: int = 0
) -> dict[str, Any]:
    """Compare runs that were scored on the same questions.

    Args:
        runs: By name, a result of `score_run`, or several that differ only in their seed.
        baseline: The name to compute differences from. The default is the first `sft` run, or else the first run.
        resamples: The number of bootstrap samples. Each has the same images for every run, and resamples the seeds.
        seed: The random seed of the bootstrap.

    Returns:
        The content of the JSON file that `hf-debias compare` writes.
    """
    groups = align_runs(runs)
    baseline = baseline or next((name for name in groups if groups[name][0].info.method == "sft"), next(iter(groups)))
    if baseline not in groups:
        raise UserError(f"{format_option('baseline', baseline)} names no run; choose from {', '.join(groups)}.")
    groups = {baseline: groups[baseline]} | groups
    evaluation_set = groups[baseline][0].evaluation_set
    means = {name: _collect_seed_means(group) for name, group in groups.items()}
    samples = _bootstrap_over_seeds(means, np.array(evaluation_set.cluster_indices), resamples, seed)

    results: dict[str, Any] = {}
    for name, group in groups.items():
        scores = {
            metric: _summarize_seeds(seed_means, samples.get((name, metric)))
            for metric, seed_means in means[name].items()
        }
        differences = {}
        for metric in (metric for metric in scores if metric in means[baseline] and name != baseline):
            paired_samples = samples[name, metric] - samples[baseline, metric] if (name, metric) in samples else None
            difference = _average_seeds(means[name][metric]) - _average_seeds(means[baseline][metric])
            differences[metric] = {
                "difference": convert_to_percentage(difference),
                "interval": compute_confidence_interval(paired_samples),
            }
        results[name] = {
            "members": [run.info.name for run in group],
            "seeds": [run.info.seed for run in group],
            "method": group[0].info.method,
            "scores": scores,
            "differences": differences,
        }
    return {
        "verdict": " ".join(_generate_verdict_sentences(results, baseline, groups)),
        "baseline": baseline,
        "n": len(evaluation_set),
        "protocol": evaluation_set.protocol.name,
        "normalize_predictions": evaluation_set.protocol.normalize_predictions,
        "runs": results,
        "blind_baselines": compute_baseline_metrics(evaluation_set),
        "chance_balanced_accuracy": get_best_constant_score(evaluation_set, "balanced_accuracy"),
    }


def _collect_seed_means(group: Sequence[Run]) -> dict[str, list[WeightedMean]]:
    """Return one mean per seed, for each metric that has nonzero weight and exists for every seed."""
    means_by_run = [run.compute_means() for run in group]
    return {
        metric: [means[metric] for means in means_by_run]
        for metric, mean in means_by_run[0].items()
        if mean.weights.any() and all(metric in means for means in means_by_run)
    }


def _bootstrap_over_seeds(
    means: Mapping[str, Mapping[str, list[WeightedMean]]], cluster_indices: np.ndarray, resamples: int, seed: int
) -> dict[tuple[str, str], np.ndarray]:
    """Resample the clusters and each name's seeds. Return the samples by run name and metric."""
    flat_means = {
        (name, metric, seed_index): mean
        for name, metrics in means.items()
        for metric, seed_means in metrics.items()
        for seed_index, mean in enumerate(seed_means)
    }
    seed_samples = bootstrap_means(flat_means, cluster_indices, resamples, seed)
    generator, samples = np.random.default_rng([seed, 1]), {}
    for name, metrics in means.items():
        seed_count = len(metrics["accuracy"])
        sampled_seed_indices = generator.integers(seed_count, size=(seed_count, resamples))
        for metric in (metric for metric in metrics if (name, metric, 0) in seed_samples):
            values = np.stack([seed_samples[name, metric, seed_index] for seed_index in range(seed_count)])
            samples[name, metric] = np.take_along_axis(values, sampled_seed_indices, axis=0).mean(axis=0)
    return samples


def _average_seeds(seed_means: Sequence[WeightedMean]) -> float:
    return fmean(mean.fraction for mean in seed_means)


def _summarize_seeds(seed_means: Sequence[WeightedMean], bootstrap_samples: np.ndarray | None) -> dict[str, Any]:
    return {
        "mean": convert_to_percentage(_average_seeds(seed_means)),
        "std": convert_to_percentage(stdev(mean.fraction for mean in seed_means)) if len(seed_means) > 1 else None,
        "per_seed": [mean.percentage for mean in seed_means],
        "interval": compute_confidence_interval(bootstrap_samples),
    }


def _generate_verdict_sentences(
    results: Mapping[str, Any], baseline: str, groups: Mapping[str, list[Run]]
) -> Iterator[str]:
    metric = "balanced_accuracy" if "balanced_accuracy" in results[baseline]["scores"] else "accuracy"
    metric_label = metric.replace("_", " ")
    ranked_names = sorted(set(results) - {baseline}, key=lambda name: (-results[name]["scores"][metric]["mean"], name))
    if not ranked_names:
        score = results[baseline]["scores"][metric]
        mean = format_percentage(score["mean"])
        yield f"{baseline} has a {metric_label} of {mean}, with a deviation of {score['std']:.1f} over seeds."
    for name in ranked_names:
        change = results[name]["differences"][metric]
        relation = _RELATIONS_BY_SIGN[_get_interval_sign(change["interval"])] if change["interval"] else "against"
        yield f"{name} {relation} {baseline} in {metric_label}: {_format_change(change)}."

    gain_intervals = {name: run["scores"].get("grounding_gain", {}).get("interval") for name, run in results.items()}
    if ungrounded_names := [
        name for name, bounds in gain_intervals.items() if bounds and _get_interval_sign(bounds) < 1
    ]:
        yield f"The grounding gain gives no evidence that {' or '.join(ungrounded_names)} uses the image."
    yield from _describe_accuracy_losses(results, baseline, groups)
    blind_metrics = compute_baseline_metrics(groups[baseline][0].evaluation_set)
    clauses = {
        name: clause
        for name, result in results.items()
        if (clause := describe_stronger_baseline(blind_metrics, result["scores"]["accuracy"]["mean"]))
    }
    if clauses:
        yield f"{next(iter(clauses.values()))}, no less than {' or '.join(clauses)}."
    for name in (name for name, group in groups.items() if any(run.included_trained_count for run in group)):
        yield f"{name} was trained on some of these questions, so its scores flatter it."
    if ranked_names and any(len(group) == 1 for group in groups.values()):
        yield "With one seed, an interval covers the choice of images but not the luck of training."


def _describe_accuracy_losses(
    results: Mapping[str, Any], baseline: str, groups: Mapping[str, list[Run]]
) -> Iterator[str]:
    """Yield a sentence for each run that scores below `baseline` and is debiased or has an unknown method."""
    has_loss = False
    for name, result in results.items():
        info, changes = groups[name][0].info, result["differences"]
        if name == baseline or not (info.is_debiased or info.method is None):
            continue
        overall_change, with_prior_change = changes["accuracy"], changes.get("accuracy_with_prior")
        if overall_change["difference"] < 0:
            has_loss = True
            qualifier = "" if _get_interval_sign(overall_change["interval"]) else ", which may be luck"
            yield f"{name} lowered plain accuracy: {_format_change(overall_change)}{qualifier}."
        elif with_prior_change and _get_interval_sign(with_prior_change["interval"]) < 0:
            has_loss = True
            yield f"{name} lowered accuracy with the prior: {_format_change(with_prior_change)}."
    if has_loss:
        yield format_strength_advice()


def _format_change(change: Mapping[str, Any]) -> str:
    return format_difference(change["difference"], change["interval"])


def _get_interval_sign(interval: Sequence[float] | None) -> int:
    """Return 1 if `interval` is entirely above zero, -1 if it is entirely below zero, and otherwise 0."""
    return (interval[0] > 0) - (interval[1] < 0) if interval else 0
