"""The question table that every source is converted to: a `datasets.Dataset` with one row per question."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

STRING_LIST_TYPE = pa.list_(pa.string())
# `question_id` is omitted because it keeps the source's type, integer or string.
COLUMN_TYPES = {
    "image": pa.string(),
    "question": pa.string(),
    "answers": STRING_LIST_TYPE,
    "image_id": pa.string(),
    "question_type": pa.string(),
    "answer_type": pa.string(),
    "group": pa.string(),
    "subsets": STRING_LIST_TYPE,
    # Present only if the source has invalid rows, so that `validate_table` can report their location and cause.
    "origin": pa.string(),
    "image_count": pa.int64(),
}
REQUIRED_COLUMNS = ("image", "question", "answers", "question_id", "image_id")


def create_table(columns: Mapping[str, Sequence[Any]]) -> Dataset:
    """Build a table without parsing or validating the values.

    Args:
        columns: The values by column name, with the types of `COLUMN_TYPES`.

    Returns:
        The table.
    """
    return _create_table_from_arrow(
        {name: pa.array(values, COLUMN_TYPES.get(name)) for name, values in columns.items()}
    )


def _create_table_from_arrow(columns: Mapping[str, Any]) -> Dataset:
    # Without `fingerprint`, `datasets` would pickle and hash every row to compute one.
    return Dataset(pa.table(dict(columns)), fingerprint=uuid.uuid4().hex[:16])


def set_column(table: Dataset, name: str, values: Any) -> Dataset:
    """Add or replace a column.

    Args:
        table: The table, which is not modified.
        name: The column name.
        values: A list or an Arrow array with one value per row.

    Returns:
        A new table.
    """
    array = pa.array(values, COLUMN_TYPES.get(name)) if isinstance(values, list) else values
    return _create_table_from_arrow(
        {column_name: get_arrow_column(table, column_name) for column_name in table.column_names} | {name: array}
    )


def select_rows(table: Dataset, row_indices: Sequence[int] | np.ndarray) -> Dataset:
    """Copy rows. Unlike the result of `Dataset.select`, the copy has fast column access and writes no cache file.

    Args:
        table: The source table.
        row_indices: The rows to copy, in output order.

    Returns:
        A new in-memory table.
    """
    index_array = pa.array(row_indices, pa.int64())
    return _create_table_from_arrow(
        {name: get_arrow_column(table, name).take(index_array) for name in table.column_names}
    )


def concatenate_tables(tables: Sequence[Dataset]) -> Dataset:
    """Concatenate the rows of multiple tables.

    Args:
        tables: The tables, whose columns may differ.

    Returns:
        A table with the union of the columns, null in the rows of a table without that column.
    """
    arrow_tables = [pa.table({name: get_arrow_column(table, name) for name in table.column_names}) for table in tables]
    concatenated = pa.concat_tables(arrow_tables, promote_options="default")
    return _create_table_from_arrow(dict(zip(concatenated.column_names, concatenated.columns, strict=True)))


def get_arrow_column(table: Dataset, name: str) -> pa.ChunkedArray:
    """Read one column as Arrow data, without reading the other columns.

    Args:
        table: A table, which may be the result of `select` or `shuffle`.
        name: The column name.

    Returns:
        The values in the table's row order.
    """
    values = table.data.column(name)
    # `select` and `shuffle` only store an index mapping, which the public accessors apply row by row.
    return values if table._indices is None else values.take(table._indices.column(0))


def get_column(table: Dataset, name: str) -> list[Any]:
    """Read one column as Python values.

    Args:
        table: A table, which may be the result of `select` or `shuffle`.
        name: The column name.

    Returns:
        The values in the table's row order.
    """
    values = get_arrow_column(table, name)
    # For strings, conversion through NumPy is several times faster.
    return values.to_numpy().tolist() if values.type == pa.string() else values.to_pylist()


def get_optional_column(table: Dataset, name: str) -> list[Any]:
    """Read a column that may be missing.

    Args:
        table: The table.
        name: The column name.

    Returns:
        The result of `get_column`, or `None` for each row if the table has no such column.
    """
    return get_column(table, name) if name in table.column_names else [None] * len(table)


def has_answers(table: Dataset) -> bool:
    """Test whether a split is labeled.

    Args:
        table: The split.

    Returns:
        Whether at least one row has a reference answer.
    """
    return len(pc.list_flatten(get_arrow_column(table, "answers"))) > 0
