"""The Excel workbook reader, which reads cell values as Excel displays them."""

import datetime
import re
from itertools import islice
from pathlib import Path
from typing import Any

from hf_debias.data.readers.cells import UnreadableCell, is_blank
from hf_debias.data.readers.columns import ColumnNames
from hf_debias.data.readers.grids import MAX_ROWS_ABOVE_HEADER, compute_header_score, extract_rows
from hf_debias.data.readers.rows import Rows, check_empty_cell_count
from hf_debias.data.readers.worksheets import SparseGrid, read_worksheets
from hf_debias.data.splitting.split_names import normalize_split_name
from hf_debias.errors import UserError, format_option

# A workbook stores repeated text once, so its size does not bound the table's.
MAX_SHEET_CHARACTERS = 500_000_000

_PLAIN_NUMBER_FORMAT = re.compile(r"(?P<integer>0+)(\.(?P<decimals>0+))?(?P<percent>%?)")
_TEXT_FORMAT_ADVICE = "Format the column as Text and type the value again"


def read_workbook(path: Path, column_names: ColumnNames, sheet: str | None = None) -> dict[str | None, Rows]:
    """Read the worksheets that contain questions.

    Args:
        path: An xlsx or xlsm file.
        column_names: The source's column names, which identify the header row.
        sheet: The title of the worksheet to read. Default: search all visible worksheets.

    Returns:
        The rows of a single worksheet under the key `None`, or rows by split if the titles are split names.
    """
    grids = read_worksheets(path, sheet, _get_displayed_value)
    headers = {title: _find_header(grid, column_names) for title, grid in grids.items()}
    header_scores = {
        title: compute_header_score(list(header.values()), column_names) for title, header in headers.items()
    }
    titles = [title for title in grids if header_scores[title][0]] or [max(grids, key=header_scores.__getitem__)]
    splits = [None] if len(titles) == 1 else list(map(normalize_split_name, titles))
    if len(titles) > 1 and len(set(splits) - {None}) < len(titles):
        raise UserError(
            f"{path} has questions on several sheets ({', '.join(titles)}). Select one with {format_option('sheet')}."
        )
    return {
        split: _select_rows(f"{path}, sheet {title!r}", grids[title], headers[title], column_names)
        for split, title in zip(splits, titles, strict=True)
    }


def _find_header(grid: SparseGrid, column_names: ColumnNames) -> dict[int, Any]:
    candidates = islice(grid.values(), MAX_ROWS_ABOVE_HEADER + 1)
    return max(candidates, key=lambda cells: compute_header_score(list(cells.values()), column_names), default={})


def _select_rows(source: str, grid: SparseGrid, header: dict[int, Any], column_names: ColumnNames) -> Rows:
    """Extract the columns that are named in `header`, ignoring cells in other columns."""
    columns = sorted(column for column, value in header.items() if not is_blank(value))
    check_empty_cell_count(source, len(grid), len(columns), sum(map(len, grid.values())))
    dense_grid = [list(map(cells.get, columns)) for cells in grid.values()]
    character_count = sum(len(value) for cells in grid.values() for value in cells.values() if isinstance(value, str))
    if character_count > MAX_SHEET_CHARACTERS:
        raise UserError(
            f"{source} has {character_count:,} characters, and the limit is {MAX_SHEET_CHARACTERS:,}. "
            "Delete the long cells, or save the questions as CSV."
        )
    return extract_rows(source, dense_grid, list(grid), column_names, is_delimited=False)


def _get_displayed_value(cell: Any) -> Any:
    value, number_format = cell.value, cell.number_format.lower().replace("\\", "")
    if cell.data_type == "e":
        return UnreadableCell(f"contains the formula error {value}. Correct the formula")
    if isinstance(value, datetime.datetime) and number_format.startswith("yyyy-mm-dd"):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.time) and number_format in ("h:mm", "hh:mm"):
        return f"{value.hour:0{number_format.count('h')}}:{value.minute:02}"
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return UnreadableCell(
            f"contains a date or time ({value}); Excel also converts 1/2 or 3-4 to dates. {_TEXT_FORMAT_ADVICE}"
        )
    if isinstance(value, int | float) and not isinstance(value, bool):
        if format_match := _PLAIN_NUMBER_FORMAT.fullmatch(number_format):
            decimal_count, scaled_value = (
                len(format_match["decimals"] or ""),
                value * 100 if format_match["percent"] else value,
            )
            width = len(format_match["integer"]) + (decimal_count and decimal_count + 1) + (scaled_value < 0)
            # If the format would round the value, the stored number is used instead.
            if abs(round(scaled_value, decimal_count) - scaled_value) < 1e-9:
                return f"{scaled_value:0{width}.{decimal_count}f}{format_match['percent']}"
        if "%" in number_format:
            return f"{value * 100:.12g}%"
    return value
