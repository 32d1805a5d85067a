"""Builds stacked bars of each question type's answer distribution in each split and in each model's predictions."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from PIL import ImageColor

from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.report.charts import PALETTE
from hf_debias.evaluation.scoring.runs import Run

MAX_CHARTS = 66
MAX_ANSWERS_PER_CHART = 6
REMAINDER_COLOR = "#d9dde3"
_INITIAL_COLORS = {"yes": PALETTE[0], "no": PALETTE[1]}


@dataclass
class Segment:
    """One answer's segment of a bar, or its legend entry.

    Attributes:
        answer: The label.
        color: A CSS color.
        fraction: The answer's relative frequency.
    """

    answer: str
    color: str
    fraction: float = 0

    @property
    def text_color(self) -> str:
        """A color that contrasts with `color`."""
        return "#1c2230" if ImageColor.getcolor(self.color, "L") > 135 else "#fff"  # type: ignore[operator]


@dataclass
class Bar:
    """One answer distribution.

    Attributes:
        name: The split or run.
        segments: The answers with nonzero frequency.
        annotation: The text after the bar.
    """

    name: str
    segments: list[Segment]
    annotation: str


@dataclass
class DistributionChart:
    """The answer distributions of one question type.

    Attributes:
        question_type: The heading.
        bars: One bar per split or run.
        legend: One entry per displayed answer.
    """

    question_type: str
    bars: list[Bar]
    legend: list[Segment]


class _Distribution(NamedTuple):
    name: str
    answer_counts: Counter[str]
    annotation: str


def build_run_distributions(runs: Mapping[str, Run]) -> list[DistributionChart]:
    """Compare the training, test and predicted answers.

    Args:
        runs: Aligned runs by name.

    Returns:
        One chart for each of the `MAX_CHARTS` most frequent question types.
    """
    evaluation_set = next(iter(runs.values())).evaluation_set
    prior, normalize = evaluation_set.prior, cache(evaluation_set.protocol.normalizer)
    indices_by_type = defaultdict(list)
    for index, question_type in enumerate(prior.question_types if prior else evaluation_set.question_types):
        indices_by_type[question_type].append(index)

    charts, assigned_colors = [], dict(_INITIAL_COLORS)
    for question_type, indices in sorted(indices_by_type.items(), key=lambda item: -len(item[1]))[:MAX_CHARTS]:
        train_counts: Counter[str] = Counter()
        for answer, frequency in (prior.train_answer_counts[question_type] if prior else {}).items():
            train_counts[normalize(answer)] += frequency
        distributions = [_create_split_distribution("Train", train_counts)] if train_counts else []
        test_counts = Counter(normalize(evaluation_set.answers[index]) for index in indices)
        distributions.append(_create_split_distribution("Test", test_counts))
        for name, run in runs.items():
            accuracy = format_percentage(100 * sum(run.scores[index] for index in indices) / len(indices), 0)
            predicted_counts = Counter(normalize(run.answers[index]) for index in indices)
            distributions.append(_Distribution(name, predicted_counts, f"{accuracy}% right"))
        charts.append(_build_chart(question_type, distributions, assigned_colors))
    return charts


def build_split_distributions(question_types: Mapping[str, Mapping[str, Any]]) -> list[DistributionChart]:
    """Compare the answers of a dataset's splits.

    Args:
        question_types: The value of that key in the result of `audit_dataset`.

    Returns:
        One chart for each of the first `MAX_CHARTS` types.
    """
    charts, assigned_colors = [], dict(_INITIAL_COLORS)
    for question_type, statistics in list(question_types.items())[:MAX_CHARTS]:
        distributions = [
            _create_split_distribution(split, Counter(answer_counts))
            for split, answer_counts in statistics["answers"].items()
        ]
        charts.append(_build_chart(question_type, distributions, assigned_colors))
    return charts


def _create_split_distribution(name: str, answer_counts: Counter[str]) -> _Distribution:
    return _Distribution(name, answer_counts, f"n = {answer_counts.total():,}")


def _build_chart(
    question_type: str, distributions: list[_Distribution], assigned_colors: dict[str, str]
) -> DistributionChart:
    summed_fractions: defaultdict[str, float] = defaultdict(float)
    for distribution in distributions:
        question_count = distribution.answer_counts.total()
        for answer, frequency in distribution.answer_counts.items():
            summed_fractions[answer] += frequency / question_count
    top_answers = sorted(summed_fractions, key=lambda answer: -summed_fractions[answer])[:MAX_ANSWERS_PER_CHART]
    top_answers.sort(key=lambda answer: -distributions[0].answer_counts[answer])
    colors = _assign_colors(top_answers, assigned_colors)
    legend = [Segment(answer or "(empty)", color) for answer, color in zip(top_answers, colors, strict=True)]
    if len(summed_fractions) > len(top_answers):
        legend.append(Segment("(other)", REMAINDER_COLOR))

    bars = []
    for name, answer_counts, annotation in distributions:
        frequencies = [answer_counts[answer] for answer in top_answers]
        frequencies.append(answer_counts.total() - sum(frequencies))
        segments = [
            Segment(entry.answer, entry.color, frequency / sum(frequencies))
            for entry, frequency in zip(legend, frequencies, strict=False)
            if frequency
        ]
        bars.append(Bar(name, segments, annotation))
    return DistributionChart(question_type, bars, legend)


def _assign_colors(answers: list[str], assigned_colors: dict[str, str]) -> list[str]:
    """Return a color per answer, reusing and updating `assigned_colors` so that colors are stable across charts.

    If most of `answers` are color names, each is drawn in the color that it names.
    """
    if sum(answer in ImageColor.colormap for answer in answers) > len(answers) / 2:
        grays = iter(("#5b6472", "#8b93a1"))
        return [_desaturate_color(answer) if answer in ImageColor.colormap else next(grays) for answer in answers]
    chart_colors: dict[str, str] = {}
    for answer in sorted(answers, key=lambda answer: answer not in assigned_colors):
        unused_colors = [color for color in PALETTE if color not in chart_colors.values()]
        least_used_color = min(unused_colors, key=list(assigned_colors.values()).count)
        is_reusable = assigned_colors.get(answer) in unused_colors
        chart_colors[answer] = assigned_colors[answer] if is_reusable else least_used_color
        assigned_colors.setdefault(answer, chart_colors[answer])
    return [chart_colors[answer] for answer in answers]


def _desaturate_color(color: str) -> str:
    return "#" + "".join(f"{round(0.72 * channel + 50):02x}" for channel in ImageColor.getrgb(color)[:3])
