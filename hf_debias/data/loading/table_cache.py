"""A disk cache of parsed tables, so that a large source is parsed only once."""

import json
import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset, DatasetDict
from filelock import FileLock

from hf_debias.cache import get_cache_directory, is_temporary_file, tolerate_cache_errors
from hf_debias.data.files import compute_file_digest
from hf_debias.data.images.decoding import get_image_store_directory
from hf_debias.data.schema import get_arrow_column
from hf_debias.outputs.atomic import write_atomically, write_text

logger = logging.getLogger(__name__)

# Increment when the same source would be parsed to a different table.
READER_VERSION = 3
# Smaller sources are fast to parse, and parsing them again repeats their warnings.
MIN_BYTES_TO_CACHE = 8 << 20


def read_files_with_cache(
    files: Iterable[Path], settings: object, read_tables: Callable[[], DatasetDict]
) -> DatasetDict:
    """Cache the tables parsed from `files`, if these have at least `MIN_BYTES_TO_CACHE` bytes in total.

    Args:
        files: The source files, whose paths and digests are part of the cache key.
        settings: Any other inputs, whose `repr` is part of the cache key.
        read_tables: Parses the files on a cache miss.

    Returns:
        The tables by split name.
    """
    files = list(files)
    total_bytes = sum(path.stat().st_size for path in files)
    if total_bytes < MIN_BYTES_TO_CACHE:
        return read_tables()

    def log_and_read_tables() -> DatasetDict:
        logger.info("Reading %s (%.0f MB). Later runs reuse the result.", files[0].name, total_bytes / 1e6)
        return read_tables()

    return read_with_cache(
        ([(str(path.absolute()), compute_file_digest(path)) for path in files], settings), log_and_read_tables
    )


def read_with_cache(key: object, read_tables: Callable[[], DatasetDict]) -> DatasetDict:
    """Load tables from the cache, or parse and cache them.

    Args:
        key: An object whose `repr` identifies the source and the read options.
        read_tables: Parses the source on a cache miss.

    Returns:
        The tables by split name, memory-mapped if they are cached.
    """
    digest = xxhash.xxh3_128_hexdigest(ascii((READER_VERSION, get_image_store_directory(), key)).encode())
    directory = get_cache_directory("tables") / digest
    if (tables := _load_tables(directory)) is not None:  # A read-only cache can be read, but not locked.
        return tables
    with ExitStack() as stack:
        # With multiple processes, one parses the source while the rest wait, which limits peak memory.
        with tolerate_cache_errors():
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(directory / "lock"))
        if (tables := _load_tables(directory)) is not None:
            return tables
        tables = read_tables()
        if not any(map(_has_temporary_images, tables.values())):
            with tolerate_cache_errors():
                _save_tables(tables, directory)
        return _load_tables(directory) or tables


def _save_tables(tables: DatasetDict, directory: Path) -> None:
    """Write one Arrow file per split.

    `DatasetDict.save_to_disk` writes batches of 1,000 rows, which are several times slower to save and to reopen. It
    also uses the split names, which come from the user's data, as directory names.
    """
    for index, table in enumerate(tables.values()):
        with (
            write_atomically(directory / f"{index}.arrow") as temporary_path,
            pa.ipc.new_stream(str(temporary_path), table.data.schema) as stream,
        ):
            stream.write_table(table.data.table)
    write_text(directory / "splits.json", json.dumps(list(tables)))


def _load_tables(directory: Path) -> DatasetDict | None:
    try:
        split_names = json.loads((directory / "splits.json").read_text())
        tables = DatasetDict(
            {name: Dataset.from_file(str(directory / f"{index}.arrow")) for index, name in enumerate(split_names)}
        )
    except OSError, ValueError:
        return None
    return tables if all(map(_has_all_stored_images, tables.values())) else None


def _has_temporary_images(table: Dataset) -> bool:
    return any(map(is_temporary_file, pc.unique(get_arrow_column(table, "image")).drop_null().to_pylist()))


def _has_all_stored_images(table: Dataset) -> bool:
    """Return `False` if an embedded image of `table` has been deleted from the image store."""
    images = get_arrow_column(table, "image")
    stored_paths = pc.unique(images.filter(pc.starts_with(images, str(get_image_store_directory()))))
    return all(Path(path).exists() for path in stored_paths.to_pylist())
