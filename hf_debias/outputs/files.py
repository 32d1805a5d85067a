"""Outputs that are single files."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from hf_debias.errors import UserError
from hf_debias.outputs.atomic import is_stream
from hf_debias.outputs.locking import lock_output

SIGNATURE_BYTES = 1 << 16


class OutputFile(NamedTuple):
    """A file that a command will write.

    Attributes:
        path: `None` if the output was not requested.
        signature: A regular expression that matches the start of every output of this type. An existing file that
            does not match it was not written by hf_debias.
    """

    path: Path | None
    signature: bytes


def has_signature(path: Path, signature: bytes) -> bool:
    """Test the first `SIGNATURE_BYTES` bytes of a file, with CRLF read as LF.

    Args:
        path: An existing file.
        signature: A regular expression.

    Returns:
        Whether `signature` matches the start of the file.
    """
    with path.open("rb") as file:
        return re.match(signature, file.read(SIGNATURE_BYTES).replace(b"\r\n", b"\n"), re.DOTALL) is not None


def is_same_file(first: Path, second: Path) -> bool:
    """Compare two paths, allowing for links and case-insensitive file systems.

    Args:
        first: A path, which need not exist.
        second: The path to compare it with.

    Returns:
        Whether both refer to the same file.
    """
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


@contextmanager
def claim_output_files(outputs: Iterable[OutputFile], input_paths: Iterable[Path] = ()) -> Iterator[None]:
    """Check and lock a command's output files, before it does any work.

    Args:
        outputs: The files to write.
        input_paths: The files that the command reads.

    Raises:
        UserError: If an output is a directory, an input, another output, a file that hf_debias did not write, or a
            path that is locked or not writable.
    """
    used_paths = list(input_paths)
    with ExitStack() as locks:
        for path, signature in outputs:
            if path is None or is_stream(path):
                continue
            if path.is_dir() or any(is_same_file(path, used_path) for used_path in used_paths):
                raise UserError(
                    f"{path} is a directory, an input or another output. Use a separate file path for each output."
                )
            used_paths.append(target := path.resolve())
            locks.enter_context(lock_output(path, target.with_name(f".{target.name}.lock")))
            if path.exists() and not os.access(path, os.W_OK):
                raise UserError(f"{path} is read-only. Choose another path.")
            if path.exists() and path.stat().st_size and not has_signature(path, signature):
                raise UserError(
                    f"{path} exists and is not an earlier output of this type, so it is not replaced. Choose another "
                    "path, or delete the file."
                )
        yield
