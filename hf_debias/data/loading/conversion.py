"""Conversion of a source's raw rows to question tables."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict

from hf_debias.data.images.paths import NO_IMAGE_ID_PREFIX, ImagePathResolver
from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.readers.arrow_datasets import read_dataset
from hf_debias.data.readers.cells import (
    coerce_ids,
    is_serialized_list_column,
    parse_cell_text,
    parse_cell_texts,
    unpack_list,
)
from hf_debias.data.readers.columns import ColumnNames, normalize_header
from hf_debias.data.readers.conversations import flatten_conversations
from hf_debias.data.readers.rows import Rows
from hf_debias.data.readers.vqa_rad import apply_vqa_rad_conventions
from hf_debias.data.schema import COLUMN_TYPES, REQUIRED_COLUMNS, create_table
from hf_debias.data.splitting.split_names import is_test_split, normalize_split_name
from hf_debias.errors import UserError, format_option

logger = logging.getLogger(__name__)

# For ids, types, groups and split names. `validate_table` limits questions and answers, whose rows can be skipped.
MAX_LABEL_CHARACTERS = 10_000
MAX_SPLITS = 100

Columns = dict[str, list[Any]]
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}


@dataclass(frozen=True)
class SourceShard:
    """The rows of one file, worksheet or Dataset.

    Attributes:
        rows: The raw rows.
        image_resolver: Resolves their image cells.
        split: The split that the file or worksheet name indicates, if any.
    """

    rows: Rows
    image_resolver: ImagePathResolver
    split: str | None = None


def convert_to_table(dataset: Any) -> Dataset:
    """Convert one split of in-memory data to a question table.

    Args:
        dataset: A Dataset, a DataFrame or a list of dicts.

    Returns:
        The table. An unformatted Dataset that already has the table's schema is returned unchanged.
    """
    if isinstance(dataset, DatasetDict):
        raise UserError(f"Expected one split, such as data['train'], but got a DatasetDict with: {', '.join(dataset)}.")
    if isinstance(dataset, Dataset) and _is_table(dataset):
        return dataset if dataset.format["type"] is None else dataset.with_format(None)
    rows = flatten_conversations(read_in_memory_rows(dataset, "The data", ColumnNames()), ReadOptions())
    return _create_table_with_uniform_ids(
        _parse_shard(SourceShard(rows, ImagePathResolver(Path(), Path())), ColumnNames(), first_index=0)
    )


def read_in_memory_rows(data: Any, source: str, column_names: ColumnNames) -> Rows:
    """Read in-memory data as raw rows.

    Args:
        data: A Dataset, a DataFrame or an iterable of dicts.
        source: The name to use in error messages.
        column_names: The source's column names.

    Returns:
        The raw rows.
    """
    if isinstance(data, Dataset):
        return read_dataset(data, source, column_names)
    if hasattr(data, "notna"):  # A DataFrame, which has several representations of a missing value.
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, str | Path | Mapping) or not isinstance(data, Iterable):
        raise UserError(f"Expected a Dataset or a list of dicts, not {data!r:.60}. To read a file, call load_vqa.")
    return Rows.from_records(source, list(data), location_unit="row")


def convert_to_tables(shards: Iterable[SourceShard], options: ReadOptions) -> DatasetDict:
    """Parse shards, and group their rows by split.

    Args:
        shards: The shards, in row order.
        options: The column names and conversation options.

    Returns:
        One table per split, with train, validation and test first.
    """
    column_chunks: defaultdict[str, list[Columns]] = defaultdict(list)
    row_counts: defaultdict[str | None, int] = defaultdict(int)
    for shard in shards:
        rows = apply_vqa_rad_conventions(shard.rows, derive_splits=shard.split is None)
        shard = replace(shard, rows=flatten_conversations(rows, options))
        columns = _parse_shard(shard, options.columns, row_counts[shard.split])
        row_counts[shard.split] += len(shard.rows)
        split_labels = _read_split_labels(shard, options.columns)
        for split in dict.fromkeys(split_labels):
            row_indices = [row_index for row_index, label in enumerate(split_labels) if label == split]
            is_single_split = len(row_indices) == len(split_labels)
            column_chunks[split].append(
                columns
                if is_single_split
                else {name: [cells[row_index] for row_index in row_indices] for name, cells in columns.items()}
            )
    split_names = sorted(column_chunks, key=lambda split: _SPLIT_ORDER.get(split, len(_SPLIT_ORDER)))
    return DatasetDict(
        {split: _create_table_with_uniform_ids(_concatenate_columns(column_chunks[split])) for split in split_names}
    )


def _is_table(dataset: Dataset) -> bool:
    schema = dataset.data.schema
    if dataset.format["type"] == "custom" or not set(REQUIRED_COLUMNS) <= set(schema.names):
        return False
    if any(field.type != COLUMN_TYPES.get(field.name, field.type) for field in schema):
        return False
    if any(dataset.data.column(name).null_count for name in ("question", "answers", "image_id")):
        return False
    is_resolved_path = pc.match_substring_regex(dataset.data.column("image"), r"^($|/|[A-Za-z]:\\|[a-z0-9]+://)")
    id_type = schema.field("question_id").type
    return id_type in (pa.int64(), pa.string()) and pc.all(is_resolved_path, min_count=0).as_py()


def _parse_shard(shard: SourceShard, column_names: ColumnNames, first_index: int) -> Columns:
    rows = shard.rows
    if not len(rows):
        raise UserError(f"{rows.source} has no questions. Add rows with an `image` and a `question`.")
    headers_by_role = column_names.require_headers(rows.columns, rows.source)
    row_indices = range(first_index, first_index + len(rows))

    def read_role_labels(role: str) -> list[str]:
        return _read_labels(rows, headers_by_role[role][0]) if role in headers_by_role else [""] * len(rows)

    images = _read_first_nonempty(
        rows, dict.fromkeys(headers_by_role.get("image", [])[:1], shard.image_resolver.resolve_paths)
    )
    answers = _read_first_nonempty(
        rows, {header: _select_answer_parser(rows, header) for header in headers_by_role.get("answer", [])}
    )
    columns: Columns = {
        "image": [paths[0] if len(paths) == 1 else None for paths in images],
        "question": rows.parse_column(headers_by_role["question"][0], parse_cell_text),
        "answers": answers,
        "question_id": list(row_indices),
        "image_id": [
            provided_id
            or (shard.image_resolver.get_default_id(paths[0]) if paths else f"{NO_IMAGE_ID_PREFIX}{row_index}")
            for provided_id, paths, row_index in zip(read_role_labels("image_id"), images, row_indices, strict=True)
        ],
    }
    if any(ids := read_role_labels("question_id")):
        cells = rows.columns[headers_by_role["question_id"][0]]
        columns["question_id"] = coerce_ids(
            ids, rows.has_typed_cells and all(isinstance(cell, str | None) for cell in cells)
        )
    for role in ("question_type", "answer_type", "group"):
        if any(values := read_role_labels(role)):
            columns[role] = [value or None for value in values]
    if header := rows.find_header("subsets"):
        columns["subsets"] = rows.parse_column(header, lambda cell: parse_cell_texts(unpack_list(cell)))
    return columns | _build_diagnostic_columns(rows, columns, list(map(len, images)))


def _read_labels(rows: Rows, header: str) -> list[str]:
    labels = rows.parse_column(header, parse_cell_text)
    if len(longest_label := max(labels, key=len)) > MAX_LABEL_CHARACTERS:
        raise UserError(
            f"{rows.get_location(labels.index(longest_label))}: {header!r} has {len(longest_label):,} "
            f"characters, and the limit is {MAX_LABEL_CHARACTERS:,}. Shorten it."
        )
    return labels


def _select_answer_parser(rows: Rows, header: str) -> Callable[[Any], list[str]]:
    # In a column named `answer`, text such as the bounding box "[1, 2]" is a single answer.
    if normalize_header(header).endswith("answers") or (
        not rows.has_typed_cells and is_serialized_list_column(rows.columns[header])
    ):
        return lambda cell: parse_cell_texts(unpack_list(cell))
    return parse_cell_texts


def _read_first_nonempty(rows: Rows, parsers: dict[str, Any]) -> list[list[str]]:
    """Return each row's first non-empty value among the columns in `parsers`."""
    values: list[list[str]] = [[]] * len(rows)
    for header, parser in parsers.items():
        if not all(values):
            values = [
                previous_value or value
                for previous_value, value in zip(values, rows.parse_column(header, parser), strict=True)
            ]
    return values


def _build_diagnostic_columns(rows: Rows, columns: Columns, image_counts: list[int]) -> Columns:
    """Record the location of each incomplete row, since the required fields are known only at validation."""
    invalid_rows = {row_index for row_index, image_count in enumerate(image_counts) if image_count > 1}
    diagnostic_columns: Columns = {"image_count": image_counts} if invalid_rows else {}
    for name in ("image", "question", "answers"):
        if name == "question" or any(columns[name]):
            invalid_rows.update(row_index for row_index, value in enumerate(columns[name]) if not value)
    seen_ids: set[Any] = {None}
    for row_index, question_id in enumerate(columns["question_id"]):
        if question_id in seen_ids:
            invalid_rows.add(row_index)
        seen_ids.add(question_id)
    if invalid_rows:
        diagnostic_columns["origin"] = [
            rows.get_location(row_index) if row_index in invalid_rows else None for row_index in range(len(rows))
        ]
    return diagnostic_columns


def _read_split_labels(shard: SourceShard, column_names: ColumnNames) -> list[str]:
    rows = shard.rows
    headers = column_names.match_headers(rows.columns).get("split")
    raw_labels = _read_labels(rows, headers[0]) if headers else []
    if not any(raw_labels):
        return [shard.split or "train"] * len(rows)
    split_by_label = {label: normalize_split_name(label) or label.lower() for label in set(raw_labels)}
    if shard.split and not column_names.split:
        # The file name takes precedence, except that rows labeled as test are excluded from train.
        return [
            split_by_label[label] if shard.split == "train" and is_test_split(label) else shard.split
            for label in raw_labels
        ]
    if "" in split_by_label:
        location = rows.get_location(raw_labels.index(""))
        raise UserError(f"{location}: {headers[0]!r} is empty. Set it to train, validation or test.")  # type: ignore[index]
    if (split_count := len(set(split_by_label.values()))) > MAX_SPLITS:
        raise UserError(
            f"{rows.source} has {split_count:,} different splits, and the limit is {MAX_SPLITS}. Use train, "
            f"validation or test in the split column, or select another column with {format_option('split_column')}."
        )
    if nonstandard_labels := sorted(label for label in split_by_label if not normalize_split_name(label)):
        logger.warning(
            "%s: rows labeled %s form separate splits, which are used only if selected by name.",
            rows.source,
            ", ".join(map(repr, nonstandard_labels[:10])),
        )
    return [split_by_label[label] for label in raw_labels]


def _concatenate_columns(column_chunks: list[Columns]) -> Columns:
    if len(column_chunks) == 1:
        return column_chunks[0]
    column_names = dict.fromkeys(name for chunk in column_chunks for name in chunk)
    return {
        name: [cell for chunk in column_chunks for cell in chunk.get(name, [None] * len(chunk["question"]))]
        for name in column_names
    }


def _create_table_with_uniform_ids(columns: Columns) -> Dataset:
    ids = columns["question_id"]
    if len(set(map(type, ids)) - {type(None)}) > 1:
        ids = coerce_ids(list(map(parse_cell_text, ids)), all_typed_as_text=False)
    return create_table(columns | {"question_id": ids})
