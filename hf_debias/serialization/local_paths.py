"""Placeholders for the local paths in uploaded files, which only the uploading machine can resolve."""

import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import xxhash

from hf_debias.cache import get_cache_directory, tolerate_cache_errors
from hf_debias.errors import UserError, format_option

PREFIX = "local-folder:"
# Two components below a root or a home directory. A prompt can start with a slash too, but it has a {field}.
_ROOTED_PATH = re.compile(r"(~[\w.-]*|[A-Za-z]:|[/\\]+[^/\\{}\n]+)[/\\][^{}\n]+")


def is_local_path(text: str) -> bool:
    """Check whether a setting's value is a path.

    Args:
        text: Any text.

    Returns:
        True for an absolute path, even a deleted one, and for an existing relative path. A bare word such as `updn`
        is not a path, even if a directory has that name.
    """
    exists = os.path.exists(text)  # noqa: PTH110 (Path raises on a long text)
    return bool(_ROOTED_PATH.fullmatch(text) or (exists and re.search(r"[/\\.][^/\\.]|\w[/\\]", text)))


def replace_local_paths(value: Any, replace_path: Callable[[str], str]) -> Any:
    """Replace the local paths in nested settings.

    Args:
        value: A dict, list or tuple, or a single value.
        replace_path: Returns the replacement for one path.

    Returns:
        A copy of `value`.
    """
    if isinstance(value, dict):
        return {key: replace_local_paths(item, replace_path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_local_paths(item, replace_path) for item in value]
    is_path = isinstance(value, PurePath) or (isinstance(value, str) and is_local_path(value))
    return replace_path(str(value)) if is_path else value


def anonymize_path(name: str) -> str:
    """Get a path's placeholder. It is random, because a hash would confirm a guessed path.

    Args:
        name: A local path.

    Returns:
        The same placeholder each time on this machine.
    """
    record_directory = get_cache_directory("local_folders")
    key_file = record_directory / f"{xxhash.xxh3_64_hexdigest(os.fsencode(name))}.key"
    key = (key_file.exists() and key_file.read_text()) or secrets.token_hex(8)
    with tolerate_cache_errors():
        record_directory.mkdir(parents=True, exist_ok=True)
        key_file.write_text(key)
        (record_directory / key).write_bytes(os.fsencode(name))
    return PREFIX + key


def resolve_anonymized_path(name: str, option_name: str) -> str:
    """Invert `anonymize_path`.

    Args:
        name: A placeholder, or any other name.
        option_name: The option that the error names if the placeholder is from another machine.

    Returns:
        The path, or else `name`.
    """
    if not name.startswith(PREFIX):
        return name
    record_path = get_cache_directory("local_folders") / Path(name.removeprefix(PREFIX)).name
    if not record_path.is_file():
        raise UserError(
            f"This model depends on a directory on another machine. Name your copy with {format_option(option_name)}."
        )
    return os.fsdecode(record_path.read_bytes())


def resolve_if_local(name: str) -> str:
    """Make a model's name valid in any working directory.

    Args:
        name: A Hub id or a directory.

    Returns:
        The absolute path of a directory, or else `name`.
    """
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name
