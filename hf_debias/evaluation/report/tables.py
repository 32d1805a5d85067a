"""Builds the result tables that the commands print and the report shows."""

from collections.abc import Mapping, Sequence
from typing import Any

from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.report.text_table import TextTable

MISSING_CELL = "-"
METRIC_LABELS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy_with_prior": "With the prior",
    "accuracy_against_prior": "Against the prior",
    "grounding_gain": "Grounding gain",
    "ood_mean": "Mean of the OOD sets",
    "short_answer_accuracy": "Short answers",
    "long_answer_f1": "Long answers (token F1)",
}
BASELINE_LABELS = {
    "follow_prior": "Blind: follow prior",
    "invert_prior": "Blind: invert prior",
    "follow_wording": "Blind: follow wording",
}
_GROUP_LABELS = {"per_answer_type": "Answer type", "per_subset": "Subset"}
_SHORTCUT_LABELS = {True: "gives it away", False: "not clearly", None: "too few to tell"}
_SHORTCUT_TABLE_TITLES = {
    "question_types": "Question types, the most predictable first",
    "wordings": "Wordings that give their answer away",
}


def _format_score(value: float | None, is_signed: bool = False) -> str:
    if value is None:
        return MISSING_CELL
    return f"{round(value, 1) + 0.0:+.1f}" if is_signed else format_percentage(value)


def _format_interval(interval: Sequence[float] | None, is_signed: bool = False) -> str:
    return f"[{_format_score(interval[0], is_signed)}, {_format_score(interval[1], is_signed)}]" if interval else ""


def _get_metric_label(metric: str) -> str:
    group, _, member = metric.partition("/")
    return f"{_GROUP_LABELS[group]}: {member}" if group in _GROUP_LABELS else METRIC_LABELS[metric]


def _flatten_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Select the metrics that have a label, with nested metrics under the key `group/member`."""
    top_level_metrics = {name: metrics[name] for name in METRIC_LABELS if name in metrics}
    return top_level_metrics | {
        f"{group}/{member}": value for group in _GROUP_LABELS for member, value in metrics.get(group, {}).items()
    }


def build_scores_table(scores: Mapping[str, Any]) -> TextTable:
    """Tabulate one run's metrics.

    Args:
        scores: The result of `summarize`.

    Returns:
        One row per defined metric, with columns for mismatched images and the blind baselines where available.
    """
    intervals, question_counts = _flatten_metrics(scores["intervals"]), _flatten_metrics(scores["counts"])
    controls = {"Mismatched images": scores["mismatched_images"]} if scores["mismatched_images"] else {}
    controls |= {BASELINE_LABELS[name]: metrics for name, metrics in (scores["blind_baselines"] or {}).items()}
    rows = []
    for metric, value in _flatten_metrics(scores).items():
        if value is not None:
            is_signed = metric == "grounding_gain"
            control_scores = [metrics.get(metric) for metrics in controls.values()]
            rows.append(
                [
                    _get_metric_label(metric),
                    _format_score(value, is_signed),
                    _format_interval(intervals.get(metric), is_signed),
                    f"{question_counts[metric]:,}",
                    *("" if score is None else _format_score(score) for score in control_scores),
                ]
            )
    note_values = {
        "Chance for balanced accuracy is {}.": scores["chance_balanced_accuracy"],
        "Calibration error is {} points.": scores["calibration_error"],
        "The same weights scored {} on their validation split.": scores["validation_accuracy"],
    }
    note = " ".join(text.format(_format_score(value)) for text, value in note_values.items() if value is not None)
    return TextTable("Scores in percent", ["", "Score", "95% interval", "Questions", *controls], rows, note)


def explain_missing_metrics(scores: Mapping[str, Any]) -> list[str]:
    """List the displayed metrics that are undefined.

    Args:
        scores: The result of `summarize`.

    Returns:
        One line per distinct reason, prefixed with the labels of the metrics that it applies to.
    """
    labels = METRIC_LABELS | {"calibration_error": "Calibration error", "intervals": "Intervals"}
    labels_by_reason: dict[str, list[str]] = {}
    for metric, reason in scores["reasons"].items():
        if metric in labels:
            labels_by_reason.setdefault(reason, []).append(labels[metric])
    return [f"{', '.join(metric_labels)}: {reason}" for reason, metric_labels in labels_by_reason.items()]


def build_comparison_tables(comparison: Mapping[str, Any]) -> list[TextTable]:
    """Tabulate a comparison.

    Args:
        comparison: The result of `compare_runs`.

    Returns:
        A table of scores and a table of paired differences for the main metrics, then for answer types and subsets.
        Empty tables are omitted.
    """
    metrics = list(dict.fromkeys(metric for run in comparison["runs"].values() for metric in run["scores"]))
    main_metrics = [metric for metric in METRIC_LABELS if metric in metrics]
    tables = [
        _build_means_table("Scores in percent", comparison, main_metrics),
        _build_differences_table("Differences", comparison, main_metrics),
    ]
    for group, label in _GROUP_LABELS.items():
        group_metrics = [metric for metric in metrics if metric.startswith(f"{group}/")]
        if len(group_metrics) > 1:
            tables.append(_build_means_table(f"Accuracy by {label.lower()}", comparison, group_metrics))
            tables.append(_build_differences_table(f"Differences by {label.lower()}", comparison, group_metrics))
    return [table for table in tables if table.rows]


def _get_column_labels(metrics: Sequence[str]) -> list[str]:
    return [metric.partition("/")[2] or METRIC_LABELS[metric] for metric in metrics]


def _build_means_table(title: str, comparison: Mapping[str, Any], metrics: Sequence[str]) -> TextTable:
    def format_cell(run: Mapping[str, Any], metric: str) -> str:
        if (score := run["scores"].get(metric)) is None:
            return MISSING_CELL
        deviation_text = "" if score["std"] is None else f" ± {_format_score(score['std'])}"
        return _format_score(score["mean"], is_signed=metric == "grounding_gain") + deviation_text

    runs, notes = comparison["runs"], []
    rows = [
        [name, str(len(run["seeds"])), *(format_cell(run, metric) for metric in metrics)] for name, run in runs.items()
    ]
    if any(len(run["seeds"]) > 1 for run in runs.values()):
        notes.append("Mean ± standard deviation over seeds.")
    if "accuracy" in metrics:
        for name, scores in (comparison["blind_baselines"] or {}).items():
            rows.append([BASELINE_LABELS[name], "", *(_format_score(scores.get(metric)) for metric in metrics)])
        if (chance_level := comparison["chance_balanced_accuracy"]) is not None:
            notes.append(f"Chance for balanced accuracy is {_format_score(chance_level)}.")
    return TextTable(title, ["Run", "Seeds", *_get_column_labels(metrics)], rows, " ".join(notes))


def _build_differences_table(title: str, comparison: Mapping[str, Any], metrics: Sequence[str]) -> TextTable:
    def format_cell(change: Mapping[str, Any] | None) -> str:
        if not change:
            return MISSING_CELL
        interval_text = _format_interval(change["interval"], is_signed=True)
        return f"{_format_score(change['difference'], is_signed=True)} {interval_text}".strip()

    baseline = comparison["baseline"]
    rows = [
        [name, *(format_cell(run["differences"].get(metric)) for metric in metrics)]
        for name, run in comparison["runs"].items()
        if name != baseline
    ]
    note = f"Each run less {baseline}, in points, on the same questions, with 95% intervals."
    return TextTable(title, ["Run", *_get_column_labels(metrics)], rows, note)


def build_confusion_table(title: str, answer_metrics: Mapping[str, Mapping[str, Any]]) -> TextTable:
    """Tabulate precision, recall and confusion counts.

    Args:
        title: The table's title.
        answer_metrics: The result of `compute_frequent_answer_metrics`.

    Returns:
        One row per reference answer, and one count column per predicted answer.
    """
    rows = [
        [answer, f"{metrics['n']:,}", _format_score(metrics["precision"]), _format_score(metrics["recall"])]
        + [f"{metrics['confusion'].get(prediction, 0):,}" for prediction in answer_metrics]
        + [f"{metrics['confusion_other']:,}"]
        for answer, metrics in answer_metrics.items()
    ]
    return TextTable(title, ["True answer", "Questions", "Precision", "Recall", *answer_metrics, "(other)"], rows)


def _build_shortcuts_table(
    title: str, type_statistics: Mapping[str, Any], splits: Sequence[str], max_types: int
) -> TextTable:
    """Tabulate the first `max_types` types. `splits[0]` is the split on which the prior was fitted."""
    return TextTable(
        title,
        ["Type", "Shortcut", "Top answer", f"Questions in {splits[0]}", *(f"Its % in {split}" for split in splits)],
        [
            [
                question_type,
                _SHORTCUT_LABELS[statistics["gives_answer_away"]],
                statistics["top_answer"][:40],
                f"{statistics['n']:,}",
                *(_format_score(statistics["top_share"].get(split)) for split in splits),
            ]
            for question_type, statistics in list(type_statistics.items())[:max_types]
        ],
        _format_omission_note(len(type_statistics) - max_types),
        text_column_count=3,
    )


def build_audit_tables(audit: Mapping[str, Any], max_types: int) -> list[TextTable]:
    """Tabulate an audit.

    Args:
        audit: The result of `audit_dataset`.
        max_types: The maximum number of rows of each table of shortcuts.

    Returns:
        The tables of blind accuracy, leaks and shortcuts. Empty tables are omitted.
    """
    blind_accuracy, prior_split = audit["blind_accuracy"], audit["prior_split"]
    shortcut_tables = [
        _build_shortcuts_table(title, audit[key], list(blind_accuracy), max_types)
        for key, title in _SHORTCUT_TABLE_TITLES.items()
    ]
    baselines = [name for name in BASELINE_LABELS if any(name in scores for scores in blind_accuracy.values())]
    baseline_table = TextTable(
        "Accuracy without the image",
        ["Split", "Questions", "Images", *(BASELINE_LABELS[name] for name in baselines)],
        [
            [split, *(f"{audit['splits'][split][key]:,}" for key in ("n", "images"))]
            + [_format_score(scores.get(name)) for name in baselines]
            for split, scores in blind_accuracy.items()
        ],
        f"The guessers learn from {prior_split}. There, they are scored on images that they did not learn from.",
    )
    leak_table = TextTable(
        "Leaks between splits",
        ["In", "Also in", "Images", "Questions on those images", "Same image and question", "Groups"],
        [
            [
                leak["to"],
                leak["from"],
                _format_id_count(leak["shared_images"]),
                f"{leak['questions_on_shared_images']:,}",
                _format_id_count(leak["repeated_questions"]),
                _format_id_count(leak["shared_groups"]),
            ]
            for leak in audit["leaks"]
        ],
        "The JSON output lists every id." if any(leak["shared_images"] for leak in audit["leaks"]) else "",
        text_column_count=2,
    )
    return [table for table in (baseline_table, leak_table, *shortcut_tables) if table.rows]


def build_question_reliance_table(type_metrics: Mapping[str, Mapping[str, Any]], max_types: int) -> TextTable:
    """Tabulate a model's reliance on the question text.

    Args:
        type_metrics: The result of `audit_model`.
        max_types: The maximum number of rows.

    Returns:
        One row per question type.
    """
    rows = [
        [question_type, f"{metrics['n']:,}"]
        + [_format_score(metrics[key]) for key in ("accuracy", "mismatched_accuracy", "same_answer")]
        for question_type, metrics in list(type_metrics.items())[:max_types]
    ]
    header = ["Type", "Questions", "Accuracy", "With mismatched images", "Same answer to both"]
    note = _format_omission_note(len(type_metrics) - max_types)
    return TextTable("How far the model leans on the question", header, rows, note)


def _format_omission_note(omitted_count: int) -> str:
    return f"The JSON output has {omitted_count:,} more." if omitted_count > 0 else ""


def _format_id_count(ids: Sequence[Any]) -> str:
    return f"{len(ids):,} (such as id {str(ids[0]).rpartition('/')[2]})" if ids else "0"
