"""Validation of all rows of a table in one pass, before a model is loaded."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from hf_debias.cache import get_cache_directory, tolerate_cache_errors
from hf_debias.data.benchmarks.image_sets import fetch_benchmark_images
from hf_debias.data.images.decoding import MAX_ASPECT_RATIO, ImageRecord, find_image_error
from hf_debias.data.images.records import inspect_images
from hf_debias.data.schema import get_arrow_column, get_column, get_optional_column, select_rows
from hf_debias.errors import UserError, format_option
from hf_debias.outputs.atomic import write_atomically

logger = logging.getLogger(__name__)

MAX_TEXT_CHARACTERS = 10_000
MAX_LINES_PER_ISSUE_TYPE = 25


class ValidationIssue(NamedTuple):
    """One reason why a row is invalid.

    Attributes:
        issue_type: The heading under which it is reported, such as "missing image".
        row_index: The row's index in the table.
        detail: The decoding error, for an issue with an image file.
    """

    issue_type: str
    row_index: int
    detail: str = ""


class ValidatedTable(NamedTuple):
    """The result of `inspect_table`.

    Attributes:
        table: The valid rows.
        image_records: The result of decoding each image, by path.
    """

    table: Dataset
    image_records: dict[str, ImageRecord]


def validate_table(table: Dataset, *, skip_invalid: bool = False, **options: Any) -> Dataset:
    """Validate every row, and report all issues in one `UserError`.

    Args:
        table: One split.
        skip_invalid: Drop and log the invalid rows instead of raising.
        **options: Further arguments of `inspect_table`.

    Returns:
        The valid rows.
    """
    return inspect_table(table, skip_invalid=skip_invalid, **options).table


def inspect_table(
    table: Dataset,
    *,
    skip_invalid: bool | None = None,
    need_answers: bool = True,
    need_images: bool = True,
    max_aspect_ratio: int = MAX_ASPECT_RATIO,
) -> ValidatedTable:
    """Validate every row, report all issues in one `UserError`, and keep the image records.

    Args:
        table: One split.
        skip_invalid: Drop and log the invalid rows instead of raising. `None` means that the caller has no such option,
            so the message does not suggest it.
        need_answers: Whether each row must have an answer.
        need_images: Whether each row must have a readable image. If so, missing benchmark images are downloaded.
        max_aspect_ratio: The limit of the model's image processor.

    Returns:
        The valid rows and the records of the decoded images.
    """
    if not len(table):
        raise UserError("The data has no questions.")
    image_issues, records = _inspect_image_column(table, max_aspect_ratio) if need_images else ([], {})
    issues = [*image_issues, *_find_text_issues(table, need_answers), *_find_id_issues(table)]
    if not issues:
        return ValidatedTable(table, records)
    invalid_rows = {issue.row_index for issue in issues}
    summary, report = f"{len(invalid_rows):,} of {len(table):,} questions", _format_issues(table, issues)
    if skip_invalid is None or len(invalid_rows) == len(table):
        raise UserError(f"{summary} are invalid.\n{report}")
    if not skip_invalid:
        option = format_option("skip_invalid", True)
        raise UserError(f"{summary} are invalid.\n{report}\nCorrect them, or pass {option} to skip them.")
    logger.warning("Skipping %s.\n%s", summary, report)
    return ValidatedTable(
        select_rows(table, [row_index for row_index in range(len(table)) if row_index not in invalid_rows]), records
    )


def check_model_inputs(table: Dataset, *, need_images: bool, max_aspect_ratio: int) -> None:
    """Raise a `UserError` that lists the rows that a model cannot answer. Answers and ids are not checked.

    Args:
        table: The questions.
        need_images: Whether the model reads image files.
        max_aspect_ratio: The limit of the model's image processor.
    """
    image_issues = _inspect_image_column(table, max_aspect_ratio)[0] if need_images else []
    if issues := [*image_issues, *_find_text_issues(table, need_answers=False)]:
        raise UserError(
            f"Correct or remove these rows, which the model cannot answer.\n{_format_issues(table, issues)}"
        )


def _inspect_image_column(
    table: Dataset, max_aspect_ratio: int
) -> tuple[list[ValidationIssue], dict[str, ImageRecord]]:
    images = get_column(table, "image")
    paths = set(filter(None, images))
    fetch_benchmark_images(paths)
    records = inspect_images(paths)
    errors = {path: ("missing image", find_image_error(path)) for path in paths - records.keys()}
    for path, record in records.items():
        if error := record.get_error(path, max_aspect_ratio):
            errors[path] = "unreadable image" if record.error else "unsupported image shape", error
    issues = []
    for row_index, (path, image_count) in enumerate(
        zip(images, get_optional_column(table, "image_count"), strict=True)
    ):
        if not path:
            issues.append(ValidationIssue("several images" if image_count else "no image", row_index))
        elif path in errors:
            issues.append(ValidationIssue(errors[path][0], row_index, errors[path][1]))
    return issues, records


def _find_text_issues(table: Dataset, need_answers: bool) -> Iterator[ValidationIssue]:
    lengths = _compute_text_lengths(get_arrow_column(table, "question"))
    yield from _create_issues("empty question", np.flatnonzero(lengths == 0))
    yield from _create_issues("over-long question", np.flatnonzero(lengths > MAX_TEXT_CHARACTERS))
    if need_answers:
        answers = get_arrow_column(table, "answers").combine_chunks()
        row_indices, lengths = (
            pc.list_parent_indices(answers).to_numpy(),
            _compute_text_lengths(pc.list_flatten(answers)),
        )
        yield from _create_issues(
            "empty answer", np.flatnonzero(np.bincount(row_indices[lengths > 0], minlength=len(table)) == 0)
        )
        yield from _create_issues("over-long answer", np.unique(row_indices[lengths > MAX_TEXT_CHARACTERS]))


def _compute_text_lengths(texts: Any) -> np.ndarray:
    """Return the character count of each text, or 0 if it is null or only whitespace."""
    return np.asarray(pc.utf8_length(texts).fill_null(0)) * ~np.asarray(pc.utf8_is_space(texts).fill_null(True))


def _create_issues(issue_type: str, row_indices: np.ndarray) -> list[ValidationIssue]:
    return [ValidationIssue(issue_type, row_index) for row_index in row_indices.tolist()]


def _find_id_issues(table: Dataset) -> Iterator[ValidationIssue]:
    if pc.count_distinct(get_arrow_column(table, "question_id")).as_py() == len(table):
        return
    seen_ids = set()
    for row_index, question_id in enumerate(get_column(table, "question_id")):
        if question_id is None or question_id in seen_ids:
            yield ValidationIssue("missing id" if question_id is None else "duplicate id", row_index)
        seen_ids.add(question_id)


def _get_advice_by_issue_type() -> dict[str, str]:
    """Return the suggested fix for each issue type, in report order."""
    image_dir, length_limit = format_option("image_dir"), f"The limit is {MAX_TEXT_CHARACTERS:,} characters."
    return {
        "missing image": f"Paths are relative to the file that lists them, or to {image_dir}.",
        "unreadable image": "",
        "unsupported image shape": "",
        "no image": f"Fill the image column, or load the data with {format_option('image_column')} or {image_dir}.",
        "several images": "Each question must have exactly one image. Keep one, or combine them into one file.",
        "empty question": "",
        "over-long question": length_limit,
        "empty answer": f"Fill the answer column, or load the data with {format_option('answer_column')}.",
        "over-long answer": length_limit,
        "missing id": "Set `question_id` in every row or in none.",
        "duplicate id": f"Make `question_id` unique, or load the data with {format_option('question_id_column')}.",
    }


def _format_issues(table: Dataset, issues: list[ValidationIssue]) -> str:
    """Format `issues` by type, with one line per invalid image regardless of its question count."""
    ids, questions, origins = (get_optional_column(table, name) for name in ("question_id", "question", "origin"))
    rows_by_type: defaultdict[str, defaultdict[str | int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for issue in issues:
        rows_by_type[issue.issue_type][issue.detail or issue.row_index].append(issue.row_index)

    def format_line(detail: str | int, row_indices: list[int]) -> str:
        row_index = row_indices[0]
        if isinstance(detail, str):
            suffix = f" and {len(row_indices) - 1} more" if len(row_indices) > 1 else ""
            return f"  {detail} (question {ids[row_index]}{suffix})"
        location = f"{origins[row_index]}: " if origins[row_index] else ""
        question_id = "without id" if ids[row_index] is None else ids[row_index]
        return f"  {location}question {question_id} {(questions[row_index] or '')[:60]!r}"

    advice_by_type = _get_advice_by_issue_type()
    all_lines, displayed_lines = [], []
    for issue_type in filter(rows_by_type.__contains__, advice_by_type):
        row_count = sum(map(len, rows_by_type[issue_type].values()))
        heading = f"{issue_type.capitalize()}: {row_count:,}. {advice_by_type[issue_type]}".rstrip()
        lines = [format_line(detail, row_indices) for detail, row_indices in rows_by_type[issue_type].items()]
        omitted_count = len(lines) - MAX_LINES_PER_ISSUE_TYPE
        all_lines += [heading, *lines]
        displayed_lines += [
            heading,
            *lines[:MAX_LINES_PER_ISSUE_TYPE],
            *([f"  ... and {omitted_count:,} more"] if omitted_count > 0 else []),
        ]
    if displayed_lines != all_lines:
        report = "\n".join(all_lines).encode()
        path = get_cache_directory("checks") / f"{xxhash.xxh3_64_hexdigest(report)}.txt"
        with tolerate_cache_errors():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(report)
            displayed_lines.append(f"The complete list is in {path}")
    return "\n".join(displayed_lines)
