"""The JSON and JSON Lines reader."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from hf_debias.data.readers.cells import NESTING_ERROR_MESSAGE, exceeds_nesting_limit
from hf_debias.data.readers.rows import Rows, check_empty_cell_count
from hf_debias.data.readers.text_files import read_text
from hf_debias.data.splitting.split_names import normalize_split_name
from hf_debias.errors import UserError

_VALUE_SEPARATOR = re.compile(r"[\s\ufeff]*")
_REFERENCE_KEYS = {"answer", "answer_confidence", "answer_id"}


def read_json(path: Path, encoding: str | None = None) -> Rows:
    """Read one record per line, or one value that contains all records, regardless of the file's suffix.

    Args:
        path: The file.
        encoding: As in `read_text`.

    Returns:
        The raw rows.
    """
    values, line_numbers = read_json_values(path, encoding)
    if len(values) == 1:
        return Rows.from_records(str(path), _extract_records(values[0], path))
    return Rows.from_records(str(path), values, line_numbers, "line")


def read_json_values(path: Path, encoding: str | None = None) -> tuple[list[Any], list[int]]:
    """Parse a sequence of whitespace-separated JSON values.

    Args:
        path: The file.
        encoding: As in `read_text`.

    Returns:
        The top-level values, and the line number at which each starts.

    Raises:
        UserError: If the JSON is invalid, has a duplicate key or exceeds the nesting limit.
    """
    text = read_text(path, encoding)
    decoder = json.JSONDecoder(object_pairs_hook=_build_object, strict=False)
    values, line_numbers = [], []
    line_number, start, end = 1, 0, 0
    while (next_start := _VALUE_SEPARATOR.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line_number, start = line_number + text.count("\n", start, next_start), next_start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            location = f"line {error.lineno}, column {error.colno}"
            context = f" in the value that starts on line {line_number}" if line_number != error.lineno else ""
            raise UserError(f"{path}, {location}: not valid JSON ({error.msg}){context}. Correct it.") from error
        except RecursionError:
            raise UserError(f"{path}, from line {line_number}: the JSON {NESTING_ERROR_MESSAGE}.") from None
        except ValueError as error:
            raise UserError(f"{path}, from line {line_number}: {error}.") from error
        values.append(value)
        line_numbers.append(line_number)
    if exceeds_nesting_limit(values):
        line_number = next(
            line_number
            for line_number, value in zip(line_numbers, values, strict=True)
            if exceeds_nesting_limit([value])
        )
        raise UserError(f"{path}, from line {line_number}: the JSON {NESTING_ERROR_MESSAGE}.")
    return values, line_numbers


def _build_object(pairs: list[tuple[str, Any]]) -> Any:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((repeated_key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{repeated_key!r} appears twice in {record!r:.80}. Keep one")
    # VQA wraps each of its millions of references in an object; keeping them would take gigabytes.
    if record.keys() == _REFERENCE_KEYS and isinstance(record["answer"], str):
        return sys.intern(record["answer"])
    return record


def _extract_records(value: Any, path: Path) -> list[Any]:
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise UserError(f"{path} contains {value!r:.60}. Expected a list of objects, each with a question.")
    if value and all(isinstance(item, dict) for item in value.values()):
        if all(key.isdigit() for item in value.values() for key in item):  # pandas: {column: {row: cell}}
            row_keys = {row_key: None for cells in value.values() for row_key in cells}
            check_empty_cell_count(str(path), len(row_keys), len(value), sum(map(len, value.values())))
            return [{header: cells.get(row_key) for header, cells in value.items()} for row_key in row_keys]
        return [{"question_id": key, **record} for key, record in value.items()]
    record_lists = {
        key: item
        for key, item in value.items()
        if isinstance(item, list) and item and isinstance(item[0], dict) and key not in ("conversations", "messages")
    }
    if not record_lists or any(isinstance(item, str) and "question" in key.lower() for key, item in value.items()):
        return [value]
    if all(map(normalize_split_name, record_lists)):
        return [
            {**item, "split": key} if isinstance(item, dict) else item
            for key in record_lists
            for item in record_lists[key]
        ]
    if len(record_lists) > 1:
        raise UserError(f"{path} has several lists of objects ({', '.join(record_lists)}). Keep only the questions.")
    return next(iter(record_lists.values()))
