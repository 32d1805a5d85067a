"""Writes an evaluation, a comparison or an audit as one self-contained HTML page without scripts."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_debias.evaluation.analysis.comparison import NamedRuns, align_runs, compare_runs
from hf_debias.evaluation.analysis.summary import compute_frequent_answer_metrics, summarize
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.report import charts, distributions, examples, gates, tables
from hf_debias.evaluation.scoring.runs import Run
from hf_debias.outputs.atomic import write_text

MAX_TYPES_IN_TABLE = 30

_SENTENCE_BOUNDARY = re.compile(r"(?<=\.) ")
_OPTION_NAME = re.compile(r"(--\w+|`\w+`)")  # the two forms of `format_option`


def write_run_report(path: str | os.PathLike[str], run: Run, scores: Mapping[str, Any] | None = None) -> Path:
    """Write the report of one run.

    Args:
        path: The output file.
        run: A result of `score_run`.
        scores: `summarize(run)`, if it is already computed.

    Returns:
        The path of the report.
    """
    scores = scores or summarize(run)
    return _write_page(
        path,
        title=f"Evaluation of {run.info.name}",
        verdict=scores["verdict"],
        uses_image=scores["uses_image"],
        tables=[tables.build_scores_table(scores)],
        missing_metric_reasons=tables.explain_missing_metrics(scores),
        **_build_model_sections({run.info.name: [run]}),
    )


def write_comparison_report(
    path: str | os.PathLike[str], runs: NamedRuns, comparison: Mapping[str, Any] | None = None
) -> Path:
    """Write the report that compares runs on the same questions.

    Args:
        path: The output file.
        runs: By name, a result of `score_run`, or a list of them that differ only in their seed.
        comparison: `compare_runs(runs)`, if it is already computed.

    Returns:
        The path of the report.

    Example:
        >>> runs = {
        ...     name: score_run(test, model.predict_dataset, train_dataset=train, info=RunInfo.from_directory(path))
        ...     for name, model, path in trained_models
        ... }
        >>> write_comparison_report("report.html", runs)
    """
    groups = align_runs(runs)
    comparison = comparison or compare_runs(groups)
    groups = {name: groups[name] for name in comparison["runs"]}
    comparison_tables = tables.build_comparison_tables(comparison)
    return _write_page(
        path,
        title=f"Comparison of {', '.join(groups)}",
        verdict=comparison["verdict"],
        tables=comparison_tables[:2],
        collapsed_tables=comparison_tables[2:],
        **_build_model_sections(groups),
    )


def write_audit_report(
    path: str | os.PathLike[str], audit: Mapping[str, Any], name: str, run: Run | None = None
) -> Path:
    """Write the report of an audit.

    Args:
        path: The output file.
        audit: The result of `audit_dataset`. If `run` is passed, `audit["model"]` must be `summarize(run)`, with
            `audit_model(run)` under the key `leaning`.
        name: The dataset's name, for the title.
        run: The audited model's result of `score_run`, if any.

    Returns:
        The path of the report.
    """
    audit_tables = tables.build_audit_tables(audit, MAX_TYPES_IN_TABLE)
    if run is None:
        return _write_page(
            path,
            title=f"Audit of {name}",
            subtitle_items=[
                f"{split}: {size['n']:,} questions on {size['images']:,} images"
                for split, size in audit["splits"].items()
            ],
            verdict=audit["verdict"],
            tables=audit_tables,
            distributions=distributions.build_split_distributions(audit["question_types"]),
        )
    model_scores = audit["model"]
    return _write_page(
        path,
        title=f"Audit of {run.info.name} on {name}",
        verdict=audit["verdict"],
        uses_image=model_scores["uses_image"],
        tables=[
            tables.build_scores_table(model_scores),
            tables.build_question_reliance_table(model_scores["leaning"], MAX_TYPES_IN_TABLE),
            *audit_tables,
        ],
        missing_metric_reasons=tables.explain_missing_metrics(model_scores),
        **_build_model_sections({run.info.name: [run]}),
    )


def _build_model_sections(groups: Mapping[str, list[Run]]) -> dict[str, Any]:
    """Return the template variables of every report on models. Per-answer sections use each name's first seed."""
    first_runs = {name: group[0] for name, group in groups.items()}
    evaluation_set = next(iter(first_runs.values())).evaluation_set
    confusion_tables = [
        tables.build_confusion_table(name, compute_frequent_answer_metrics(run)) for name, run in first_runs.items()
    ]
    return {
        "subtitle_items": [
            f"{len(evaluation_set):,} questions",
            f"{max(evaluation_set.cluster_indices) + 1:,} {'groups' if evaluation_set.has_groups else 'images'}",
            f"{evaluation_set.protocol} protocol",
        ],
        "has_multiple_seeds": any(len(group) > 1 for group in groups.values()),
        "scatter_plots": charts.build_scatter_plots(groups),
        "distributions": distributions.build_run_distributions(first_runs),
        "confusion_tables": [table for table in confusion_tables if table.rows],
        "histograms": gates.build_histograms(first_runs),
        "heatmap": gates.build_heatmap(groups, MAX_TYPES_IN_TABLE),
        "training_curves": charts.build_training_curves(groups),
        "examples": examples.select_examples(first_runs),
    }


def _write_page(path: str | os.PathLike[str], *, verdict: str, **variables: Any) -> Path:
    environment = Environment(
        loader=PackageLoader(__name__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percentage"] = format_percentage
    # Each sentence becomes a list that alternates text and option names, which the page renders as unbreakable code.
    conclusion, *warnings = map(_OPTION_NAME.split, _SENTENCE_BOUNDARY.split(verdict))
    template = environment.get_template("page.html.jinja")
    return write_text(path, template.render(conclusion=conclusion, warnings=warnings, **variables))
