"""An exclusive lock for each output path."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hf_debias.errors import UserError


@contextmanager
def lock_output(output: Path, lock_path: Path) -> Iterator[None]:
    """Hold the lock of `output`. Creating the lock file also proves that its directory is writable.

    Args:
        output: The file or directory to name in errors.
        lock_path: The lock file. The operating system releases it if the process is killed.

    Raises:
        UserError: If another command holds the lock, or the lock file cannot be created.
    """
    lock = FileLock(lock_path, blocking=False)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UserError(f"Another command is writing {output}. Wait for it to end, or choose another path.") from None
    except OSError as error:
        raise UserError(f"{output} cannot be written ({error.strerror}). Choose another path.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes the file on release, and not before
            lock_path.unlink()
        lock.release()
