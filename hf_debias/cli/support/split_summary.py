"""The tables that `hf-debias split` prints."""

from collections import Counter, defaultdict

from datasets import DatasetDict

from hf_debias.data.images.paths import list_image_ids
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_main_answers
from hf_debias.data.splitting.prior_shift import compute_prior_shifts
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.report.text_table import TextTable

MAX_TYPES_SHOWN = 10
MAX_ANSWERS_SHOWN = 4

_DEFINITIONS = """\
Prior shift: the mean total variation distance of a question type's answers from train's (0 equal, 1 disjoint).
Rare answers raise it by chance alone, as the validation row shows.
Blind guess: accuracy of always predicting train's majority answer for the question type."""


def format_split_summary(splits: DatasetDict) -> str:
    """Describe the result of `create_splits`.

    Args:
        splits: The splits, including `train`.

    Returns:
        Each split's size and prior shift, then the answer counts of the most frequent question types.
    """
    prior = AnswerPrior.fit(splits["train"])
    sections = [
        _build_size_table(splits, prior).format_terminal(),
        _DEFINITIONS,
        _build_count_table(splits, prior).format_terminal(),
    ]
    return "\n\n".join(sections)


def _build_size_table(splits: DatasetDict, prior: AnswerPrior) -> TextTable:
    rows = []
    for name, table in splits.items():
        shifts = compute_prior_shifts(prior, table)
        distance = sum(shift.distance * shift.question_count for shift in shifts) / len(table)
        accuracy = sum(shift.split_frequency * shift.question_count for shift in shifts) / len(table)
        sizes = [f"{len(table):,}", f"{len(list_image_ids(table)):,}"]
        rows.append([name, *sizes, f"{distance:.2f}", f"{format_percentage(100 * accuracy)}%"])
    return TextTable("", ["split", "questions", "images", "prior shift", "blind guess"], rows)


def _build_count_table(splits: DatasetDict, prior: AnswerPrior) -> TextTable:
    counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, table in splits.items():
        for question_type, answer in zip(prior.get_types(table), get_main_answers(table), strict=True):
            counts[question_type, name][answer] += 1
            totals[question_type][answer] += 1
    rows = []
    for question_type in sorted(totals, key=lambda name: (-totals[name].total(), name))[:MAX_TYPES_SHOWN]:
        for index, (answer, _) in enumerate(totals[question_type].most_common(MAX_ANSWERS_SHOWN)):
            cells = [_format_count(counts[question_type, name], answer) for name in splits]
            rows.append(["" if index else question_type[:40], answer[:20], *cells])
    title = "The most frequent answers of the most frequent question types"
    return TextTable(title, ["question type", "answer", *splits], rows, text_column_count=2)


def _format_count(counts: Counter[str], answer: str) -> str:
    return f"{counts[answer]:,} ({format_percentage(100 * counts[answer] / (counts.total() or 1))}%)"
