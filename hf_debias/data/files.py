"""Directory traversal, file hashing and caching of per-file results."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path

import xxhash
from tqdm.auto import tqdm

from hf_debias.cache import get_cache_directory, get_temporary_directory, tolerate_cache_errors
from hf_debias.data.text import get_common_prefix_length
from hf_debias.outputs.atomic import write_atomically, write_text

# For fewer files, recomputing the results is faster than caching them on disk.
MIN_FILES_TO_CACHE = 200


def store_cached_file(path: Path, content: bytes) -> Path:
    """Store content that the run needs as a file, even if the cache is read-only or full.

    Args:
        path: A path in the cache whose name identifies `content`.
        content: The bytes to write, unless the file exists.

    Returns:
        `path`, or a file of the same name in the process's temporary directory.
    """

    def write_if_missing(destination: Path) -> Path:
        if not destination.exists():
            with write_atomically(destination) as temporary_path:
                temporary_path.write_bytes(content)
        return destination

    with tolerate_cache_errors():
        return write_if_missing(path)
    return write_if_missing(get_temporary_directory() / path.name)


def walk_directories(root: Path, max_depth: int) -> Iterator[tuple[Path, list[str]]]:
    """Traverse a directory tree in sorted order, following links and skipping hidden directories.

    Args:
        root: The directory to start from.
        max_depth: The number of levels below `root` to visit.

    Yields:
        Each directory and the names of its files.
    """
    for parent, subdirectories, file_names in os.walk(root, followlinks=True):
        is_deepest = len(Path(parent).relative_to(root).parts) >= max_depth
        subdirectories[:] = (
            [] if is_deepest else sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        )
        yield Path(parent), file_names


def compute_file_digest(path: str | os.PathLike[str]) -> str:
    """Hash the content of a file.

    Args:
        path: An existing file.

    Returns:
        The XXH3-128 digest in hexadecimal.
    """
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def get_file_stats(paths: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Read the metadata that reveals a changed file.

    Args:
        paths: File paths, which need not exist.

    Returns:
        For each path that exists, its size in bytes and the later of its mtime and ctime in nanoseconds.
    """
    stats = {}
    for path in paths:
        try:
            stat = os.stat(path)  # noqa: PTH116
        except OSError, ValueError:
            continue
        stats[path] = stat.st_size, max(stat.st_mtime_ns, stat.st_ctime_ns)
    return stats


def map_files_with_cache(
    stats: dict[str, tuple[int, int]], function: Callable[[str], str], task_name: str
) -> dict[str, str]:
    """Apply `function` to files in a thread pool, and cache each result until its file changes.

    Args:
        stats: The files, as returned by `get_file_stats`.
        function: Computes a result from a path.
        task_name: The progress bar's label, which is also part of the cache key.

    Returns:
        The result for each path.
    """
    if len(stats) < MIN_FILES_TO_CACHE:
        return {path: function(path) for path in stats}
    first_path, last_path = min(stats), max(stats)
    common_directory = first_path[: get_common_prefix_length(first_path, last_path)].rpartition(os.sep)[0]
    cache_path = (
        get_cache_directory("files") / f"{xxhash.xxh3_64_hexdigest(ascii((task_name, common_directory)).encode())}.json"
    )
    cached_results: dict[str, str] = {}
    with suppress(OSError, ValueError):
        cached_results = json.loads(cache_path.read_bytes())
    keys = {
        path: f"{path[len(common_directory) :]} {size} {change_time}" for path, (size, change_time) in stats.items()
    }
    if uncached_paths := [path for path, key in keys.items() if key not in cached_results]:
        batches = batched(uncached_paths, 64, strict=False)
        with (
            ThreadPoolExecutor() as pool,
            tqdm(desc=task_name, total=len(uncached_paths), delay=2, disable=None) as progress,
        ):
            for results in pool.map(lambda batch: {keys[path]: function(path) for path in batch}, batches):
                cached_results.update(results)
                progress.update(len(results))
        with tolerate_cache_errors():
            write_text(cache_path, json.dumps(cached_results))
    return {path: cached_results[key] for path, key in keys.items()}
