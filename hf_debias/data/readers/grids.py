"""Header detection and row extraction, shared by the CSV and worksheet readers."""

import logging
from collections.abc import Sequence
from typing import Any

from hf_debias.data.readers.cells import is_blank
from hf_debias.data.readers.columns import ColumnNames, normalize_header
from hf_debias.data.readers.rows import Rows, check_empty_cell_count
from hf_debias.errors import UserError

logger = logging.getLogger(__name__)

MAX_ROWS_ABOVE_HEADER = 50

Grid = Sequence[Sequence[Any]]


def compute_header_score(cells: Sequence[Any], column_names: ColumnNames) -> tuple[bool, int, int]:
    """Score a row so that the header ranks above a title row or a data row.

    Args:
        cells: The row's values.
        column_names: The source's column names.

    Returns:
        Whether the row names the question column, the number of roles that it matches, and its number of text cells.
    """
    texts = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    roles = column_names.match_headers(texts)
    return "question" in roles, len(roles), len(texts)


def compute_best_header_score(grid: Grid, column_names: ColumnNames) -> tuple[bool, int, int]:
    """Score the first `MAX_ROWS_ABOVE_HEADER + 1` rows.

    Args:
        grid: The rows of cells.
        column_names: The source's column names.

    Returns:
        The highest `compute_header_score`.
    """
    return max(
        (compute_header_score(cells, column_names) for cells in grid[: MAX_ROWS_ABOVE_HEADER + 1]),
        default=(False, 0, 0),
    )


def extract_rows(
    source: str, grid: Grid, row_numbers: Sequence[int], column_names: ColumnNames, is_delimited: bool
) -> Rows:
    """Find the header row, and extract the rows below it, except blank rows and repeated headers.

    Args:
        source: The name to use in messages.
        grid: The rows of cells.
        row_numbers: The one-based position of each row in the file.
        column_names: The source's column names.
        is_delimited: Whether an unquoted delimiter can shift cells, which makes extra cells an error.

    Returns:
        The raw rows.
    """
    best_score = compute_best_header_score(grid, column_names)
    header_index = next(
        (row_index for row_index, cells in enumerate(grid) if compute_header_score(cells, column_names) == best_score),
        0,
    )
    headers = ["" if cell is None else str(cell).strip() for cell in grid[header_index]] if grid else []
    if not any(headers):
        return Rows(source, {}, [])
    keys = list(map(normalize_header, headers))
    _check_duplicate_headers(f"{source}, row {row_numbers[header_index]}", headers, column_names)
    column_count = max(column_index for column_index, header in enumerate(headers) if header) + 1
    if best_score[0] and any(not is_blank(cell) for cells in grid[:header_index] for cell in cells):
        logger.info("%s: the header is row %d, and the rows above it are ignored.", source, row_numbers[header_index])

    # If the last column can be empty, an unquoted delimiter may shift only an empty cell beyond the header.
    has_empty_last_cell = any(
        len(cells) == len(headers) and is_blank(cells[-1]) and any(cells) for cells in grid[header_index + 1 :]
    )
    retained_rows, retained_row_numbers = [], []
    for cells, row_number in zip(grid[header_index + 1 :], row_numbers[header_index + 1 :], strict=True):
        if all(map(is_blank, cells)) or _is_repeated_header(cells, keys[:column_count]):
            continue
        has_extra_cells = (has_empty_last_cell and len(cells) > len(headers)) or not all(
            map(is_blank, cells[column_count:])
        )
        if is_delimited and best_score[0] and has_extra_cells:
            raise UserError(
                f"{source}, row {row_number}: has more cells than the header's {column_count}. "
                "Put double quotes around text that contains the delimiter."
            )
        retained_rows.append(cells)
        retained_row_numbers.append(row_number)
    check_empty_cell_count(source, len(retained_rows), sum(map(bool, headers)), sum(map(len, retained_rows)))
    columns = {
        header: [cells[column_index] if column_index < len(cells) else None for cells in retained_rows]
        for column_index, header in enumerate(headers)
        if header
    }
    return Rows(source, columns, retained_row_numbers, has_typed_cells=False)


def _is_repeated_header(cells: Sequence[Any], keys: list[str]) -> bool:
    """Detect a header row that was repeated by concatenating exports, or for printing."""
    return len(cells) >= len(keys) and all(
        normalize_header(str(cell or "")) == key for cell, key in zip(cells, keys, strict=False)
    )


def _check_duplicate_headers(location: str, headers: list[str], column_names: ColumnNames) -> None:
    keys = list(map(normalize_header, headers))
    for matches in column_names.match_headers(headers).values():
        if keys.count(normalize_header(matches[0])) > 1:
            raise UserError(f"{location}: several columns are named {matches[0]!r}. Rename all but one.")
