"""The CSV and TSV reader. Cells are read as text, so that "NA" and "007" are preserved."""

import csv
import io
from contextlib import suppress
from itertools import islice
from pathlib import Path

from hf_debias.data.readers.columns import ColumnNames
from hf_debias.data.readers.grids import MAX_ROWS_ABOVE_HEADER, compute_best_header_score, extract_rows
from hf_debias.data.readers.rows import Rows
from hf_debias.data.readers.text_files import read_text
from hf_debias.errors import UserError

DELIMITERS = ",\t;|"


def read_csv(path: Path, column_names: ColumnNames, encoding: str | None = None) -> Rows:
    """Read a delimited text file, detecting its delimiter and its header row.

    Args:
        path: The file.
        column_names: The source's column names, which identify the header row.
        encoding: As in `read_text`.

    Returns:
        The raw rows.
    """
    text = read_text(path, encoding)
    # An over-long cell is reported by validation, or ignored if its column is unused.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = io.StringIO(text, newline="").readlines()

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        leading_rows: list[list[str]] = []
        with suppress(csv.Error):
            leading_rows += islice(
                csv.reader(lines, delimiter=delimiter, skipinitialspace=True), MAX_ROWS_ABOVE_HEADER + 1
            )
        return compute_best_header_score(leading_rows, column_names)

    # Select the delimiter with the best header score. Counting delimiters would fail on commas in the questions.
    reader = csv.reader(lines, delimiter=max(DELIMITERS, key=score_delimiter), skipinitialspace=True, strict=True)
    grid, line_numbers = [], [1]
    try:
        for cells in reader:
            grid.append(cells)
            line_numbers.append(reader.line_num + 1)
    except csv.Error as error:
        raise UserError(
            f"{path}, row {line_numbers[-1]}: not valid CSV ({error}). "
            'A cell that starts with a double quote must end with one, and any inside it must be doubled ("").'
        ) from error
    return extract_rows(str(path), grid, line_numbers[:-1], column_names, is_delimited=True)
