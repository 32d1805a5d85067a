"""Standard streams that print control characters as text, so that user data cannot inject terminal escape sequences."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

# C0 and C1 controls except tab and newline, bidirectional overrides, and the undecodable bytes of file names.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# tqdm starts a write with a carriage return to redraw a bar, and moves the cursor up in a separate write.
_PROGRESS_BAR_PREFIX = re.compile(r"\r|(\x1b\[A)+\Z")


def escape_control_characters(text: str) -> str:
    r"""Make `text` safe to print.

    Args:
        text: Any text, of one or more lines.

    Returns:
        `text` with each control character in Python's notation, such as `\x1b`.
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class _EscapingStream:
    def __init__(self, stream: TextIO, has_progress_bars: bool) -> None:
        self._stream, self._has_progress_bars = stream, has_progress_bars

    def write(self, text: str) -> int:
        prefix = _PROGRESS_BAR_PREFIX.match(text) if self._has_progress_bars else None
        start = prefix.end() if prefix else 0
        self._stream.write(text[:start] + escape_control_characters(text[start:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        # transformers colors its messages if stdout is a terminal.
        return self._has_progress_bars and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def escape_terminal_output() -> Iterator[None]:
    """Escape everything that is written to `sys.stdout` and `sys.stderr`, by this package or by a library."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # stderr already escapes what it cannot encode.
        sys.stdout.reconfigure(errors="replace")  # The encoding of a Windows pipe lacks most scripts.
    previous_colors = os.environ.get("PYTHON_COLORS")
    os.environ["PYTHON_COLORS"] = "0"  # argparse's color codes would be printed as text.
    try:
        with (
            redirect_stdout(_EscapingStream(sys.stdout, has_progress_bars=False)),
            redirect_stderr(_EscapingStream(sys.stderr, has_progress_bars=True)),
        ):
            yield
    finally:
        del os.environ["PYTHON_COLORS"]
        os.environ.update({} if previous_colors is None else {"PYTHON_COLORS": previous_colors})
