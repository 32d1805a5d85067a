"""Builds the charts of AUGI's gate: its distribution, and its correlation with accuracy during training."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np

from hf_debias.evaluation.analysis.diagnostics import compute_accuracy_gate_correlations
from hf_debias.evaluation.analysis.summary import compute_gate_metrics
from hf_debias.evaluation.report.charts import PALETTE
from hf_debias.evaluation.scoring.runs import Run

BIN_COUNT = 25


@dataclass
class Histogram:
    """The distribution of one run's gate values.

    Attributes:
        name: The run's name.
        color: The run's CSS color.
        question_counts: The number of questions in each of `BIN_COUNT` bins from 0 to 1.
        metrics: The result of `compute_gate_metrics`.
    """

    name: str
    color: str
    question_counts: list[int]
    metrics: dict[str, Any]


def build_histograms(runs: Mapping[str, Run]) -> list[Histogram]:
    """Bin the gate values.

    Args:
        runs: The runs by name.

    Returns:
        One histogram per run that has a gate value for every question.
    """
    return [
        Histogram(name, color, np.histogram(run.details["gate"], BIN_COUNT, (0, 1))[0].tolist(), metrics)
        for (name, run), color in zip(runs.items(), cycle(PALETTE))
        if (metrics := compute_gate_metrics(run))
    ]


def build_heatmap(groups: Mapping[str, list[Run]], max_types: int) -> dict[str, dict[str, float | None]]:
    """Compute the negated accuracy-gate correlations of Fig. 3 of the AUGI paper, averaged over seeds.

    Args:
        groups: The result of `align_runs`.
        max_types: The maximum number of question types.

    Returns:
        The values by question type, most frequent first, and by run name.
    """
    correlations_by_name = {
        name: seed_correlations
        for name, group in groups.items()
        if any(seed_correlations := [compute_accuracy_gate_correlations(run.info.history) for run in group])
    }
    type_sizes = Counter(next(iter(groups.values()))[0].evaluation_set.question_types)
    question_types = set().union(*(correlations for seeds in correlations_by_name.values() for correlations in seeds))

    def average_seeds(name: str, question_type: str) -> float | None:
        values = [-by_type[question_type] for by_type in correlations_by_name[name] if question_type in by_type]
        return fmean(values) if values else None

    return {
        question_type: {name: average_seeds(name, question_type) for name in correlations_by_name}
        for question_type in sorted(question_types, key=lambda name: (-type_sizes[name], name))[:max_types]
    }
