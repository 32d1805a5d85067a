"""The stored cells of a workbook's sheets, in memory proportional to their number and not to a sheet's extent."""

import warnings
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from hf_debias.errors import UserError, format_option

# Worksheet XML compresses about 10 to 30 times.
MAX_COMPRESSION_RATIO = 200
MAX_HIGHLY_COMPRESSED_BYTES = 32_000_000
MAX_MERGED_CELLS = 5_000_000

# Row number -> column number -> value, for non-empty cells, with the rows in order.
SparseGrid = dict[int, dict[int, Any]]


def read_worksheets(path: Path, sheet_name: str | None, convert_cell: Callable[[Any], Any]) -> dict[str, SparseGrid]:
    """Read a workbook's non-empty cells.

    Args:
        path: An xlsx or xlsm file.
        sheet_name: The sheet to read, or None for all visible sheets.
        convert_cell: Maps an openpyxl cell to the value to keep.

    Returns:
        Each sheet's cells, by title.
    """
    import openpyxl  # Slow to import, and few runs need it.

    try:
        _check_compression(path)
        with (
            warnings.catch_warnings(action="ignore"),  # These warn about features that saving would discard.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as workbook,
        ):
            sheets = workbook.worksheets
            grids = {
                sheet.title: _read_cells(sheet, f"{path}, sheet {sheet.title!r}", convert_cell)
                for sheet in sheets
                if (sheet.title == sheet_name if sheet_name else sheet.sheet_state == "visible")
            }
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(f"{path} is not a readable workbook ({error}). Save it as .xlsx, with no password.") from error
    if not grids:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise UserError(
            f"{path} has no sheet {sheet_name or 'that is visible'!r}. Set {format_option('sheet')} to one of: "
            f"{titles}."
        )
    return grids


def _check_compression(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if "/media/" not in member.filename]
    uncompressed_bytes = sum(
        member.file_size for member in members if member.file_size > MAX_COMPRESSION_RATIO * member.compress_size
    )
    if uncompressed_bytes > MAX_HIGHLY_COMPRESSED_BYTES:
        raise UserError(
            f"{path} has {uncompressed_bytes / 1e6:,.0f} MB of content with a compression ratio above "
            f"{MAX_COMPRESSION_RATIO}. "
            f"The limit is {MAX_HIGHLY_COMPRESSED_BYTES / 1e6:.0f} MB. Save the questions as CSV."
        )


def _read_cells(sheet: Any, source: str, convert_cell: Callable[[Any], Any]) -> SparseGrid:
    # openpyxl's public readers create an object for every position in a merged range or in the sheet's extent.
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    workbook, grid = sheet.parent, SparseGrid()
    with sheet._get_source() as xml:
        parser = WorkSheetParser(
            xml,
            sheet._shared_strings,
            data_only=True,
            epoch=workbook.epoch,
            date_formats=workbook._date_formats,
            timedelta_formats=workbook._timedelta_formats,
        )
        for _, cells in parser.parse():
            for cell in cells:
                if cell["value"] is not None:
                    grid.setdefault(cell["row"], {})[cell["column"]] = convert_cell(ReadOnlyCell(sheet, **cell))
    grid = dict(sorted(grid.items()))
    _fill_merged_ranges(grid, parser.merged_cells.mergeCell if parser.merged_cells else [], source)
    return grid


def _fill_merged_ranges(grid: SparseGrid, ranges: Iterable[Any], source: str) -> None:
    """Copy each range's value down its first column, in rows that have cells, and drop the values that it hides."""
    row_numbers, cell_count = list(grid), 0
    for merged_range in ranges:
        covered_rows = row_numbers[
            bisect_left(row_numbers, merged_range.min_row) : bisect_right(row_numbers, merged_range.max_row)
        ]
        cell_count += len(covered_rows)
        if cell_count > MAX_MERGED_CELLS:
            raise UserError(
                f"{source}: merged ranges such as {merged_range.coord} fill more than the limit of "
                f"{MAX_MERGED_CELLS:,} cells. Unmerge them."
            )
        value = grid.get(merged_range.min_row, {}).get(merged_range.min_col)
        columns = range(merged_range.min_col, merged_range.max_col + 1)
        for cells in map(grid.__getitem__, covered_rows):
            for column in columns if len(columns) < len(cells) else [index for index in cells if index in columns]:
                cells.pop(column, None)
            if value is not None:
                cells[merged_range.min_col] = value
