"""The error that users can correct, and how its messages name an option."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

_NO_VALUE = object()
_COLUMN_SUFFIX = "_column"
# The flags whose Python parameter has another name.
_PARAMETER_NAMES = {"dataset_config": "config_name", "predictions_encoding": "encoding"}
_is_command_line = False


class UserError(ValueError):
    """An error in the user's input. The message names the cause and the fix; commands print it without a traceback."""


@contextmanager
def use_flag_names() -> Iterator[None]:
    """Make `format_option` return command-line flags within the block."""
    global _is_command_line
    previous, _is_command_line = _is_command_line, True
    try:
        yield
    finally:
        _is_command_line = previous


def format_option(name: str, value: object = _NO_VALUE) -> str:
    """Name an option as the caller would type it: as a flag in a command, and as a parameter in Python.

    Call it when the message is built, not at import.

    Args:
        name: The flag without its dashes, such as `image_dir`. A name such as `image_column` stands for an entry
            of the Python parameter `columns`.
        value: The value to show with it.

    Returns:
        Text such as "--image_dir" or "`--skip_invalid true`", or else "`image_dir`" or "`skip_invalid=True`".
    """
    if _is_command_line:
        if value is _NO_VALUE:
            return f"--{name}"
        return f"`--{name} {str(value).lower() if isinstance(value, bool) else shlex.quote(str(value))}`"
    if name.endswith(_COLUMN_SUFFIX):
        column_name = "..." if value is _NO_VALUE else repr(value)
        return f"`columns={{{name.removesuffix(_COLUMN_SUFFIX)!r}: {column_name}}}`"
    name = _PARAMETER_NAMES.get(name, name)
    return f"`{name}`" if value is _NO_VALUE else f"`{name}={value!r}`"


def format_flag_or_text(name: str, python_text: str) -> str:
    """Name an option whose Python equivalent is not a parameter.

    Args:
        name: The flag without its dashes.
        python_text: The equivalent for a Python caller.

    Returns:
        The flag in a command, and `python_text` otherwise.
    """
    return f"--{name}" if _is_command_line else python_text
