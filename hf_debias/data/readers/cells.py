"""Conversion of raw cell values to text, lists and ids."""

import ast
import datetime
import gc
import json
import math
import numbers
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

MAX_NESTING_DEPTH = 100
NESTING_ERROR_MESSAGE = f"is nested deeper than the limit of {MAX_NESTING_DEPTH} levels. Flatten it"
# Python's parser needs hundreds of bytes for each character.
MAX_PYTHON_LIST_CHARACTERS = 1_000_000

# Possessive quantifiers keep no backtracking state, which would grow with the cell's length.
_QUOTED_STRING = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
# Python writes ['a', 'b'], and NumPy ['a' 'b'], which `literal_eval` would silently join into one word.
_QUOTED_STRING_LIST = re.compile(rf"\[\s*(?:{_QUOTED_STRING}[\s,]*+)*+\]")
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0+)?")


class CellError(Exception):
    """An invalid cell. The caller that catches it adds the file and row to the message."""


@dataclass(frozen=True)
class UnreadableCell:
    """An invalid value, which raises `CellError` only if its column is used.

    Attributes:
        cause: The message of that error.
    """

    cause: str


def parse_cell_text(value: Any) -> str:
    """Convert a cell to stripped NFC text. Strings are never reinterpreted: "None" and "007" are unchanged.

    Args:
        value: A string, number, boolean, date, time or `None`.

    Returns:
        The text, which is "" for an empty cell, and "yes" or "no" for a boolean.

    Raises:
        CellError: If `value` has another type or is not valid Unicode.
    """
    if isinstance(value, str):
        if value.isascii() and "\r" not in value:
            return value.strip()
        if re.search("[\ud800-\udfff]", value):
            raise CellError("contains an unpaired UTF-16 surrogate. Remove or replace it")
        return unicodedata.normalize("NFC", value.replace("\r\n", "\n")).strip().strip("\ufeff\u200b").strip()
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, numbers.Integral | Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, numbers.Real):
        if isinstance(value, np.floating):
            value = float(str(value))  # A numeric cast would turn the float32 0.1 into 0.10000000149.
        # Spreadsheets display 15 significant digits: 0.1 + 0.2 is 0.3, and 2.0 is 2.
        return "" if math.isnan(value) else np.format_float_positional(float(f"{value:.15g}"), trim="-")
    if isinstance(value, UnreadableCell):
        raise CellError(value.cause)
    raise CellError(f"contains a {type(value).__name__} instead of text or a number: {value!r:.60}")


def is_blank(value: Any) -> bool:
    """Test for an empty cell.

    Args:
        value: A raw cell value.

    Returns:
        Whether it is `None` or a string of only whitespace.
    """
    return value is None or (isinstance(value, str) and not value.strip())


def parse_cell_texts(value: Any) -> list[str]:
    """Convert a cell with one value or a list of values, such as reference answers, to texts.

    Args:
        value: A scalar or a list. A dict is replaced by its `answer` entry.

    Returns:
        The non-empty texts.
    """
    if isinstance(value, dict):  # `datasets` may store a list of objects as an object of lists.
        value = value.get("answer", value)
    items = value if isinstance(value, list | tuple | np.ndarray) else [value]
    texts = [parse_cell_text(item.get("answer", item) if isinstance(item, dict) else item) for item in items]
    return texts if all(texts) else list(filter(None, texts))


def exceeds_nesting_limit(values: list[Any]) -> bool:
    """Measure the depth of parsed JSON without recursion.

    Args:
        values: Results of a JSON parser.

    Returns:
        Whether any item is inside more than `MAX_NESTING_DEPTH` lists and objects.
    """
    for _ in range(MAX_NESTING_DEPTH + 1):
        # The items of all containers on one level, collected in C: VQA's annotations have millions.
        values = gc.get_referents(*values)
        if not values:
            return False
    return True


def unpack_list(value: Any) -> Any:
    """Parse a list that is serialized as text, such as ["red", "dark red"].

    Args:
        value: A raw cell value.

    Returns:
        The list, or `value` unchanged if it is not a string that starts with "[".

    Raises:
        CellError: If the list is malformed or exceeds a limit.
    """
    if not isinstance(value, str) or not (text := value.strip()).startswith("["):
        return value
    items = _parse_list(text)
    if exceeds_nesting_limit([items]):
        raise CellError(NESTING_ERROR_MESSAGE)
    return items


def _parse_list(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise CellError(NESTING_ERROR_MESSAGE) from None
    except ValueError:
        pass
    if len(text) > MAX_PYTHON_LIST_CHARACTERS:
        raise CellError(
            f"is not JSON, and exceeds the limit of {MAX_PYTHON_LIST_CHARACTERS:,} characters for other lists. "
            'Write it as ["a", "b"]'
        )
    try:
        if _QUOTED_STRING_LIST.fullmatch(text):
            return [ast.literal_eval(item.replace("\n", "\\n")) for item in re.findall(_QUOTED_STRING, text)]
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise CellError(f'starts with "[" but is not a valid list: {text!r:.60}. Write it as ["a", "b"]') from error


def is_serialized_list_column(cells: Sequence[Any]) -> bool:
    """Detect a column of string lists that pandas saved as text, such as ['red', 'dark red'].

    Args:
        cells: The column's raw values.

    Returns:
        Whether every non-blank cell has that form.
    """
    return all(
        is_blank(cell) or (isinstance(cell, str) and _QUOTED_STRING_LIST.fullmatch(cell.strip())) for cell in cells
    )


def coerce_ids(texts: list[str], all_typed_as_text: bool) -> list[int | None] | list[str | None]:
    """Convert ids to integers if all are integers, so that 7, "7" and "7.0" are equal while "007" is preserved.

    Args:
        texts: The ids as text, with "" for a missing id.
        all_typed_as_text: Whether the source explicitly stores every id as a string, which prevents the conversion.

    Returns:
        Either all integers or all strings, with `None` for a missing id.
    """
    if not all_typed_as_text and all(_INTEGER.fullmatch(text) for text in texts if text):
        return [int(text.partition(".")[0]) if text else None for text in texts]
    return [text or None for text in texts]
