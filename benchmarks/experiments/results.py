"""An experiment's metrics, as JSON and as a Markdown table."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean
from typing import Any

from experiments.studies import Experiment
from experiments.tasks import FASHION_BIASES, SCENE_SKEWS
from experiments.trials import Trial
from hf_debias.data.priors.answers import normalize_answer
from hf_debias.evaluation import Run, compare_runs

METRIC_HEADERS = {
    "accuracy": "Accuracy",
    "accuracy_with_prior": "With the prior",
    "accuracy_against_prior": "Against it",
    "balanced_accuracy": "Balanced",
    "grounding_gain": "Grounding gain",
}


def compute_malformed_fraction(run: Run) -> float:
    """Return the fraction of predictions that are truncated, or not a reference answer for their two-word prefix."""
    prefixes = [" ".join(name.lower().split()[:2]) for name in run.evaluation_set.question_types]
    valid_answers = defaultdict(set)
    for prefix, answer in zip(prefixes, run.evaluation_set.answers, strict=True):
        valid_answers[prefix].add(answer)
    return fmean(
        is_truncated or normalize_answer(answer) not in valid_answers[prefix]
        for prefix, answer, is_truncated in zip(prefixes, run.answers, run.details["truncated"], strict=True)
    )


def compute_truncated_or_empty_fraction(run: Run) -> float:
    predictions = zip(run.answers, run.details["truncated"], strict=True)
    return fmean(is_truncated or not answer.strip() for answer, is_truncated in predictions)


def compute_results(experiment: Experiment, scored_trials: list[tuple[Trial, Run]]) -> dict[str, Any]:
    """Return the record of a results file: each variant's scores, and under "less" its differences from baselines."""
    all_runs = {label: [run for trial, run in scored_trials if trial.label == label] for label in experiment.variants}
    # The grounding gain is averaged over the seeds that have it, and the other metrics over all seeds.
    grounding_runs = {label: [run for run in runs if run.mismatched_scores] for label, runs in all_runs.items()}
    all_runs = {label: [replace(run, mismatched_scores=None) for run in runs] for label, runs in all_runs.items()}
    rows: dict[str, Any] = {label: {"scores": {}, "less": defaultdict(dict)} for label in all_runs}
    for baseline in (name for name in experiment.baselines if name in all_runs):
        for runs_by_label in [grounding_runs, all_runs] if all(grounding_runs.values()) else [all_runs]:
            for label, result in compare_runs(runs_by_label, baseline)["runs"].items():
                rows[label]["scores"] |= result["scores"]
                rows[label]["less"][baseline] |= result["differences"]
    for label, runs in all_runs.items():
        rows[label]["unstopped_or_empty"] = round(100 * fmean(map(compute_truncated_or_empty_fraction, runs)), 2)
        if experiment.task in SCENE_SKEWS | FASHION_BIASES:  # only these tasks have closed answer sets
            rows[label]["malformed"] = round(100 * fmean(map(compute_malformed_fraction, runs)), 2)
    evaluation_set = scored_trials[0][1].evaluation_set
    return {
        "task": experiment.task,
        "model": experiment.model,
        "settings": experiment.settings,
        "protocol": evaluation_set.protocol.name,
        "questions": len(evaluation_set),
        "rows": rows,
    }


def format_markdown(results: dict[str, Any]) -> str:
    """Format a return value of `compute_results` as a table."""
    rows = results["rows"]
    first_row = next(iter(rows.values()))
    metric_names, baselines = [name for name in METRIC_HEADERS if name in first_row["scores"]], list(first_row["less"])
    if results["protocol"] != "plain":
        metric_names += [name for name in first_row["scores"] if name.startswith("per_")]
    header = [
        "Method",
        *(METRIC_HEADERS.get(name) or name.partition("/")[2] for name in metric_names),
        *(f"Balanced, less `{name}`" for name in baselines),
    ]
    lines = [header, ["---"] * len(header)]
    for label, row in rows.items():
        scores = [_format_score(row["scores"][name], with_std=name == "balanced_accuracy") for name in metric_names]
        differences = [_format_difference(row["less"][name].get("balanced_accuracy")) for name in baselines]
        lines.append([f"`{label}`", *scores, *differences])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_score(score: dict[str, Any], with_std: bool) -> str:
    return f"{score['mean']:.1f}" + (f" ± {score['std']:.1f}" if with_std and score["std"] is not None else "")


def _format_difference(comparison: dict[str, Any] | None) -> str:
    if comparison is None:
        return ""
    interval = comparison["interval"]
    return f"{comparison['difference']:+.1f}" + (" [{:.1f}, {:.1f}]".format(*interval) if interval else "")
