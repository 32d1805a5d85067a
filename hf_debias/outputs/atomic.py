"""Atomic file writes: a reader sees either the old content or the complete new content."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from hf_debias.errors import UserError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replace `path` with a temporary file when the block ends without an error.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        The temporary path to write to.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    """Write a UTF-8 file atomically. A failed write leaves the existing file unchanged.

    Args:
        path: The destination. A device or a pipe is written directly.
        text: The content.

    Returns:
        `path` as a `Path`.
    """
    path = Path(path)
    if is_stream(path):
        path.write_text(text, encoding="utf-8")
    else:
        with write_atomically(path.resolve()) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
            sync_file(temporary_path)
    return path


@contextmanager
def explain_write_errors(path: Path, advice: str = "Free some space, and run the command again.") -> Iterator[None]:
    """Convert a write error in the block into a `UserError`.

    safetensors reports a full disk as `SafetensorError`, torch as `RuntimeError`, and tokenizers as `Exception`.

    Args:
        path: The destination to name in the message.
        advice: The last sentence of the message.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError | SafetensorError | RuntimeError) and "os error" not in str(error):
            raise
        raise UserError(f"Writing to {path} failed ({error}). Its disk may be full. {advice}") from error


def is_stream(path: Path) -> bool:
    """Test for a destination that must be written directly instead of being replaced.

    Args:
        path: The destination.

    Returns:
        Whether `path` is a device or a pipe, such as /dev/null.
    """
    return path.exists() and not (path.is_file() or path.is_dir())


def sync_file(path: Path) -> None:
    """Flush a file to its disk. Network file systems report a full disk only at this point.

    Args:
        path: An existing, writable file.
    """
    with path.open("rb+") as file:
        os.fsync(file.fileno())
