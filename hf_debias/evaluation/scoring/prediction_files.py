"""Reads predictions from JSON, JSON Lines, CSV or TSV files."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_debias.data.readers.cells import coerce_ids, exceeds_nesting_limit, is_blank
from hf_debias.data.readers.columns import ColumnNames, normalize_header
from hf_debias.data.readers.csv_files import read_csv
from hf_debias.data.readers.json_files import read_json, read_json_values
from hf_debias.data.readers.rows import Rows
from hf_debias.data.readers.text_files import read_text
from hf_debias.errors import UserError
from hf_debias.evaluation.scoring.predictions import ID_KEYS, Prediction, convert_to_records

MAX_PREDICTION_CHARACTERS = 1_000_000

_DETAIL_KEYS = ("confidence", "truncated", "gate", "top_answers", "attended_box", "error")


def read_predictions(
    path: str | os.PathLike[str], answer_key: str | None = None, encoding: str | None = None
) -> list[Prediction]:
    """Read and validate a predictions file.

    Args:
        path: The file. It is parsed as JSON or JSON Lines unless its suffix is `.csv` or `.tsv`.
        answer_key: The key or column of the model's answers. By default it is inferred.
        encoding: The text encoding. The default is UTF-8.

    Returns:
        Records with `question_id`, `answer` and any further keys of the file.
    """
    path = Path(path)
    read_text(path, encoding, "predictions_encoding")  # the readers below would name the data set's flag
    read_content = _read_csv_records if path.suffix.lower() in (".csv", ".tsv") else _read_json_content
    content = read_content(path, encoding)
    if isinstance(content, list):
        _normalize_details([record for record in content if isinstance(record, dict)])
    try:
        records = convert_to_records(content, answer_key)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    for record in records:
        if len(record["answer"]) > MAX_PREDICTION_CHARACTERS:
            raise UserError(
                f"{path}: the answer to question {record['question_id']} has {len(record['answer']):,} characters, "
                f"and the limit is {MAX_PREDICTION_CHARACTERS:,}. Shorten it."
            )
    return records


def _read_json_content(path: Path, encoding: str | None) -> Any:
    values, _ = read_json_values(path, encoding)
    if len(values) != 1:
        return values
    (content,) = values
    if isinstance(content, dict) and any(isinstance(value, dict | list) for value in content.values()):
        # A list under one key, records keyed by id, or pandas' column orientation.
        return _convert_rows_to_records(read_json(path, encoding))
    return content


def _convert_rows_to_records(rows: Rows) -> list[dict[str, Any]]:
    return [dict(zip(rows.columns, cells, strict=True)) for cells in zip(*rows.columns.values(), strict=True)]


def _read_csv_records(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    for id_key in ID_KEYS:
        # `read_csv` locates the header row by the question column, so the id column is passed as that column.
        rows = read_csv(path, ColumnNames(question=id_key), encoding)
        if id_column := rows.find_header(id_key):
            id_texts = rows.parse_column(id_column, lambda cell: (cell or "").strip())
            rows.columns[id_column] = list(coerce_ids(id_texts, all_typed_as_text=False))
            break
    for cells in rows.columns.values():
        # An empty cell represents a failed prediction, so it must not be read as an empty answer.
        cells[:] = [None if is_blank(cell) else cell for cell in cells]
    return _convert_rows_to_records(rows)


def _normalize_details(records: list[dict[str, Any]]) -> None:
    """Rename keys that match `_DETAIL_KEYS` to their canonical form, and parse their string values, in place."""
    canonical_keys = {normalize_header(key): key for key in _DETAIL_KEYS}
    for key in set().union(*records):
        if canonical_key := canonical_keys.get(normalize_header(key)):
            for record in (record for record in records if key in record):
                value = record.pop(key)
                record[canonical_key] = _parse_cell(value) if isinstance(value, str) else value


def _parse_cell(cell: str) -> Any:
    for text in (cell, cell.lower()):  # Python writes True, and Excel writes TRUE
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            return cell if exceeds_nesting_limit([value]) else value
    return cell
