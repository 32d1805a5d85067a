"""Decoding of text files."""

import codecs
from contextlib import suppress
from pathlib import Path

from hf_debias.errors import UserError, format_option

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, encoding: str | None = None, option_name: str = "encoding") -> str:
    """Decode a text file. The encoding is never detected.

    Args:
        path: The file.
        encoding: The codec name. Default: UTF-8, with or without a byte-order mark.
        option_name: The flag that error messages name for `encoding`.

    Returns:
        The text without a byte-order mark.

    Raises:
        UserError: If `encoding` is unknown, cannot decode the file, or conflicts with its content.
    """
    data = path.read_bytes()
    try:
        if encoding:
            _check_encoding(path, data, encoding, option_name)
        return data.decode(encoding or "utf-8-sig").removeprefix("\ufeff")  # utf-8 and utf-16-le keep the mark.
    except LookupError as error:
        raise UserError(
            f"{format_option(option_name, encoding)} is an unknown encoding. Try utf-8 or cp1252."
        ) from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: the text is not {error.encoding.upper()}. Save the file as UTF-8, or pass "
            f"its encoding: {format_option(option_name, 'cp1252')} for Excel's CSV in Western Europe and America, "
            "utf-16 for its Unicode Text."
        ) from error


def _check_encoding(path: Path, data: bytes, encoding: str, option_name: str) -> None:
    """Raise `UserError` if `data` contradicts `encoding`, since a legacy codec decodes almost any bytes silently."""
    if byte_order_mark := next(filter(data.startswith, _BYTE_ORDER_MARKS), None):
        if byte_order_mark.decode(encoding, "replace") not in ("", "\ufeff"):
            declared_encoding = _BYTE_ORDER_MARKS[byte_order_mark]
            raise UserError(
                f"{path} starts with a {declared_encoding.upper()} byte-order mark, which conflicts with "
                f"{format_option(option_name, encoding)}. Pass {format_option(option_name, declared_encoding)}."
            )
    elif not (codecs.lookup(encoding).name.startswith("utf") or data.isascii()):
        with suppress(UnicodeDecodeError):
            data.decode()
            raise UserError(
                f"{path} is valid UTF-8, which conflicts with {format_option(option_name, encoding)}: its non-ASCII "
                f"characters would be corrupted. Pass {format_option(option_name, 'utf-8')}, or convert the file to "
                f"UTF-8 if it is {encoding}."
            )
