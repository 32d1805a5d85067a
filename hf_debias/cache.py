"""The cache directory, and the fallbacks for a cache that is read-only or full."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

_reported_directories: set[Path] = set()


def get_cache_directory(name: str) -> Path:
    """Locate a subdirectory of the cache, without creating it.

    Args:
        name: The subdirectory, such as "tables".

    Returns:
        A path under `HF_DEBIAS_CACHE`, or under `HF_HOME/hf_debias` if that variable is not set.
    """
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_DEBIAS_CACHE") or Path(HF_HOME) / "hf_debias") / name


@contextmanager
def tolerate_cache_errors() -> Iterator[None]:
    """Suppress an `OSError` from a block that writes to the cache. The first one is logged."""
    try:
        yield
    except OSError as error:
        if (directory := get_cache_directory("")) not in _reported_directories:
            _reported_directories.add(directory)
            logger.warning(
                "The cache %s cannot be written (%s), so this run is not cached. Set HF_DEBIAS_CACHE to a writable "
                "directory to speed up later runs.",
                directory,
                error.strerror or error,
            )


@cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="hf-debias-", ignore_cleanup_errors=True)


def get_temporary_directory() -> Path:
    """Return the directory for required files that cannot be written to the cache.

    Returns:
        A private directory, which is created on the first call and deleted when the process exits.
    """
    return Path(_create_temporary_directory().name)


def is_temporary_file(path: str) -> bool:
    """Test a path without creating the temporary directory.

    Args:
        path: An absolute path.

    Returns:
        Whether `path` is under `get_temporary_directory()`.
    """
    return bool(_create_temporary_directory.cache_info().currsize) and path.startswith(
        _create_temporary_directory().name
    )
