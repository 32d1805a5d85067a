"""The raw rows of a source, before they are parsed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hf_debias.data.readers.cells import NESTING_ERROR_MESSAGE, CellError, is_blank
from hf_debias.data.readers.columns import normalize_header
from hf_debias.errors import UserError

MAX_EMPTY_CELLS = 50_000_000


def check_empty_cell_count(source: str, row_count: int, column_count: int, stored_cell_count: int) -> None:
    """Reject a sparse source whose table would be far larger than the source itself.

    Args:
        source: The name to use in the `UserError`.
        row_count: The table's height.
        column_count: The table's width.
        stored_cell_count: The number of cells that the source stores.
    """
    if row_count * column_count - stored_cell_count > MAX_EMPTY_CELLS:
        raise UserError(
            f"{source} has {row_count:,} rows and {column_count:,} columns, with more than the limit of "
            f"{MAX_EMPTY_CELLS:,} absent cells. Remove the unused columns, and use the same names in every row."
        )


@dataclass(frozen=True)
class Rows:
    """The raw columns of a source, and the location of each row.

    Attributes:
        source: The name to use in messages.
        columns: The raw cell values by header.
        row_numbers: The one-based position of each row in the source.
        location_unit: What `row_numbers` counts: "row", "line" or "record".
        has_typed_cells: `False` if the format does not distinguish 7 from "7".
    """

    source: str
    columns: dict[str, list[Any]]
    row_numbers: Sequence[int]
    location_unit: str = "row"
    has_typed_cells: bool = True

    @classmethod
    def from_records(
        cls,
        source: str,
        records: Sequence[Any],
        row_numbers: Sequence[int] | None = None,
        location_unit: str = "record",
    ) -> Rows:
        """Build rows from mappings, whose keys may be missing or spelled differently. Blank records are skipped.

        Args:
            source: The name to use in messages.
            records: One mapping per row.
            row_numbers: The position of each record. Default: consecutive from 1.
            location_unit: What `row_numbers` counts.

        Returns:
            The rows.
        """
        row_numbers = row_numbers or range(1, len(records) + 1)
        retained_records, retained_row_numbers = [], []
        for record, row_number in zip(records, row_numbers, strict=True):
            if record is not None and not isinstance(record, Mapping):
                raise UserError(
                    f"{source}, {location_unit} {row_number}: expected an object with a question, not {record!r:.60}."
                )
            if record and not all(map(is_blank, record.values())):
                retained_records.append(record)
                retained_row_numbers.append(row_number)
        rows = cls(source, {}, retained_row_numbers, location_unit)
        keys = {key: None for record in retained_records for key in record}
        check_empty_cell_count(source, len(retained_records), len(keys), sum(map(len, retained_records)))
        header_by_key: dict[str, str] = {}
        for key in keys:
            header = header_by_key.setdefault(normalize_header(str(key)), str(key))
            rows._merge_column(header, str(key), [record.get(key) for record in retained_records])
        return rows

    def __len__(self) -> int:
        return len(self.row_numbers)

    def get_location(self, row_index: int) -> str:
        """Describe a row's location for a message.

        Args:
            row_index: The zero-based index in `columns`.

        Returns:
            Text such as "questions.csv, row 3".
        """
        return f"{self.source}, {self.location_unit} {self.row_numbers[row_index]}"

    def find_header(self, *names: str) -> str | None:
        """Find a column, ignoring case and separators.

        Args:
            *names: The candidate names, in order of precedence.

        Returns:
            The source's header for the first name that matches, or `None`.
        """
        header_by_key = {normalize_header(header): header for header in self.columns}
        return next((header_by_key[key] for key in map(normalize_header, names) if key in header_by_key), None)

    def parse_column[T](self, header: str, parse_cell: Callable[[Any], T]) -> list[T]:
        """Parse each cell of a column.

        Args:
            header: A key of `columns`.
            parse_cell: Converts one raw value, or raises `CellError`.

        Returns:
            The parsed values.

        Raises:
            UserError: If a cell is invalid. The message includes its location.
        """
        values: list[T] = []
        try:
            for cell in self.columns[header]:
                values.append(parse_cell(cell))
        except CellError as error:
            raise UserError(f"{self.get_location(len(values))}: {header!r} {error}.") from error
        except RecursionError:  # Python objects have not passed a JSON parser's depth check.
            raise UserError(f"{self.get_location(len(values))}: {header!r} {NESTING_ERROR_MESSAGE}.") from None
        return values

    def select_rows(self, row_indices: Iterable[int]) -> Rows:
        """Copy rows together with their locations.

        Args:
            row_indices: The rows to copy, in output order. Repeats are allowed.

        Returns:
            The selected rows.
        """
        row_indices = list(row_indices)
        columns = {header: [cells[row_index] for row_index in row_indices] for header, cells in self.columns.items()}
        return Rows(
            self.source,
            columns,
            [self.row_numbers[row_index] for row_index in row_indices],
            self.location_unit,
            self.has_typed_cells,
        )

    def _merge_column(self, header: str, key: str, cells: list[Any]) -> None:
        if header not in self.columns:
            self.columns[header] = cells
            return
        for row_index, (existing_cell, cell) in enumerate(zip(self.columns[header], cells, strict=True)):
            if existing_cell is None:
                self.columns[header][row_index] = cell
            elif cell is not None and cell != existing_cell:
                raise UserError(f"{self.get_location(row_index)}: has both {header!r} and {key!r}. Keep one.")
