"""Builds scatter plots and training curves, and maps their values to SVG coordinates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, pairwise

import numpy as np

from hf_debias.evaluation.analysis.summary import compute_baseline_metrics
from hf_debias.evaluation.report.tables import BASELINE_LABELS
from hf_debias.evaluation.scoring.runs import Run
from hf_debias.evaluation.statistics import WeightedMean

PALETTE = ("#2563a8", "#e07b24", "#2a9272", "#a4519c", "#c9a50e", "#55a9d6", "#b8453c", "#6b5b3e")
BASELINE_COLORS = ("#3d4350", "#9aa1ad")
PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 52, 448, 12, 252
_CURVE_TITLES = {"accuracy": "Validation accuracy", "balanced_accuracy": "Balanced validation accuracy"}


@dataclass
class Series:
    """The points of one run or baseline.

    Attributes:
        name: The legend label.
        color: A CSS color.
        points: The (x, y) values.
        is_line: Whether the points are connected.
        has_square_markers: Whether the markers are squares instead of circles.
        stage_points: The points at which a curriculum stage begins.
    """

    name: str
    color: str
    points: list[tuple[float, float]]
    is_line: bool = False
    has_square_markers: bool = False
    stage_points: list[tuple[float, float]] = field(default_factory=list)


@dataclass
class Chart:
    """A plot with linear axes.

    Attributes:
        title: The heading.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        series: The plotted data.
        x_ticks: The ticks of the x axis. The first and last are its limits.
        y_ticks: The same for the y axis.
        note: The caption.
        has_diagonal: Whether the line y = x is drawn.
    """

    title: str
    x_label: str
    y_label: str
    series: list[Series]
    x_ticks: Sequence[float] = range(0, 101, 25)
    y_ticks: Sequence[float] = range(0, 101, 25)
    note: str = ""
    has_diagonal: bool = False

    def scale_x(self, value: float) -> float:
        """Map a value to the horizontal axis.

        Args:
            value: An x value.

        Returns:
            Its SVG coordinate.
        """
        return _scale_value(value, self.x_ticks, PLOT_LEFT, PLOT_RIGHT)

    def scale_y(self, value: float) -> float:
        """Map a value to the vertical axis.

        Args:
            value: A y value.

        Returns:
            Its SVG coordinate.
        """
        return _scale_value(value, self.y_ticks, PLOT_BOTTOM, PLOT_TOP)

    @property
    def legend(self) -> list[Series]:
        """One series per distinct name."""
        return list({series.name: series for series in self.series}.values())


def _scale_value(value: float, ticks: Sequence[float], start: float, end: float) -> float:
    return round(start + (value - ticks[0]) / (ticks[-1] - ticks[0]) * (end - start), 1)


def _compute_ticks(values: Sequence[float]) -> list[float]:
    """Return about five ticks that enclose `values`, with a step of 1, 2 or 5 times a power of ten."""
    minimum, maximum = min(values), max(values)
    min_step = (maximum - minimum or 1) / 5
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    first_index = math.floor(minimum / step)
    last_index = max(math.ceil(maximum / step), first_index + 1)
    return [round(index * step, 10) for index in range(first_index, last_index + 1)]


def build_scatter_plots(groups: Mapping[str, list[Run]]) -> list[Chart]:
    """Plot in-distribution against out-of-distribution accuracy of the same weights, with one point per seed.

    Args:
        groups: The result of `align_runs`.

    Returns:
        The charts for which the runs have data.
    """
    evaluation_set = next(iter(groups.values()))[0].evaluation_set
    colors = dict(zip(groups, cycle(PALETTE)))

    def compute_metric(run: Run, metric: str) -> float | None:
        if metric == "validation":
            return run.info.validation_accuracy
        weights = evaluation_set.weights.get(metric)
        return None if weights is None else WeightedMean(np.array(run.scores), weights).percentage

    def build_series(x_metric: str, y_metric: str) -> list[Series]:
        series = []
        for name, group in groups.items():
            pairs = [(compute_metric(run, x_metric), compute_metric(run, y_metric)) for run in group]
            if points := [(x, y) for x, y in pairs if x is not None and y is not None]:
                series.append(Series(name, colors[name], points))
        return series

    charts = []
    if series := build_series("accuracy_with_prior", "accuracy_against_prior"):
        baseline_metrics = compute_baseline_metrics(evaluation_set) or {}
        for (name, metrics), color in zip(baseline_metrics.items(), BASELINE_COLORS, strict=True):
            point = metrics["accuracy_with_prior"] or 0, metrics["accuracy_against_prior"] or 0
            series.append(Series(BASELINE_LABELS[name], color, [point], has_square_markers=True))
        note = (
            "Top right is best. On the diagonal, a model is as good on unusual answers as on usual ones. "
            "Moving towards a blind guesser needs no image. Each dot is one set of weights."
        )
        labels = "With and against the prior", "Accuracy with the prior", "Accuracy against the prior"
        charts.append(Chart(*labels, series, note=note, has_diagonal=True))
    if series := build_series("accuracy", "ood_mean"):
        charts.append(Chart("VQA-VS", "In-distribution accuracy", "Mean of the OOD sets", series, has_diagonal=True))
    if series := build_series("validation", "accuracy"):
        note = "The drop below the diagonal is what the change from the validation split costs."
        labels = "Validation and these questions", "Validation accuracy", "Accuracy here"
        charts.append(Chart(*labels, series, note=note, has_diagonal=True))
    return charts


def build_training_curves(groups: Mapping[str, list[Run]]) -> list[Chart]:
    """Plot validation scores against the training step, as in Fig. 4 of the AUGI paper.

    Args:
        groups: The result of `align_runs`.

    Returns:
        One chart per metric for which a run has at least two validations.
    """
    charts = []
    for metric, title in _CURVE_TITLES.items():
        curves = [
            curve
            for (name, group), color in zip(groups.items(), cycle(PALETTE))
            for run in group
            if len((curve := _build_curve(name, color, run, metric)).points) > 1
        ]
        if curves:
            steps, scores = zip(*(point for curve in curves for point in curve.points), strict=True)
            has_stages = any(curve.stage_points for curve in curves)
            note = "A ring marks the first validation of a curriculum stage." if has_stages else ""
            x_ticks, y_ticks = _compute_ticks([0, *steps]), _compute_ticks(scores)
            charts.append(Chart(title, "Step", "Percent", curves, x_ticks, y_ticks, note))
    return charts


def _build_curve(name: str, color: str, run: Run, metric: str) -> Series:
    history = [entry for entry in run.info.history if entry.get(metric) is not None]
    stage_entries = [
        entry
        for previous_entry, entry in pairwise(history)
        if entry.get("curriculum_stage") != previous_entry.get("curriculum_stage")
    ]
    points, stage_points = (
        [(entry["step"], entry[metric]) for entry in entries] for entries in (history, stage_entries)
    )
    return Series(name, color, points, is_line=True, stage_points=stage_points)
