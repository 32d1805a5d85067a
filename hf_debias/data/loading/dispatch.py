"""`load_vqa`, which selects the loader for a source."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import datasets
from datasets import DatasetDict

from hf_debias.data.benchmarks import BENCHMARKS
from hf_debias.data.images.paths import ImagePathResolver
from hf_debias.data.loading.conversion import SourceShard, convert_to_tables, read_in_memory_rows
from hf_debias.data.loading.local_files import DATA_SUFFIXES, find_files, load_path
from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.loading.table_cache import read_with_cache
from hf_debias.data.readers.columns import ColumnNames
from hf_debias.data.readers.vqa_layout import find_annotation_file
from hf_debias.data.splitting.split_names import normalize_split_name
from hf_debias.errors import UserError, format_option

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_vqa(
    source: Any,
    *,
    data_dir: str | Path | None = None,
    image_dir: str | Path | None = None,
    columns: ColumnNames | Mapping[str, str] | None = None,
    independent_turns: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
    config_name: str | None = None,
) -> DatasetDict:
    """Load questions about images as one table per split.

    Args:
        source: A benchmark name, a file, a directory, a Hub id, a Dataset or DatasetDict, a DataFrame, or a list of
            dicts.
        data_dir: The directory with local benchmark files. A relative `source` is also looked up in it.
        image_dir: The base directory of relative image paths. Default: the directory of the file that lists them.
        columns: The source's names for the table's columns, such as `{"question": "prompt", "group": "patient"}`.
        independent_turns: Read each turn of a conversation as a separate, self-contained question.
        encoding: The encoding of a text file that is not UTF-8, such as "cp1252".
        sheet: The worksheet to read, if more than one contains questions.
        config_name: The configuration of a Hub dataset that has more than one.

    Returns:
        The question tables by split name.
    """
    options = ReadOptions(
        _resolve_directory(data_dir, "data_dir"),
        _resolve_directory(image_dir, "image_dir"),
        _parse_column_names(columns),
        independent_turns,
        encoding,
        sheet,
        config_name,
    )
    if not isinstance(source, str | os.PathLike):
        return _load_in_memory(source, "The data", options)
    if source in BENCHMARKS:
        return _load_benchmark(str(source), options)
    if source == "scenes":
        return import_module("hf_debias.data.benchmarks.synthetic_scenes").load_scenes()
    path = _resolve_path(source, options.data_dir)
    if _is_saved_dataset(path):
        return _load_disk_backed(datasets.load_from_disk(str(path)), str(path), options, path)
    if path.exists():
        return load_path(path, options)
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not source.lower().endswith(DATA_SUFFIXES):
        return _load_disk_backed(_load_from_hub(source, config_name), source, options, Path())
    raise UserError(
        f"{source} does not exist. Pass a file, a directory, a Hub id such as owner/name, "
        f"or one of the benchmarks: {', '.join(BENCHMARKS)}."
    )


def list_data_files(source: str, data_dir: str | None = None) -> list[Path]:
    """List the question and annotation files that `load_vqa` would read.

    Args:
        source: As in `load_vqa`.
        data_dir: As in `load_vqa`.

    Returns:
        The files, or the directory of a saved Dataset. Empty if `source` is not a local path.
    """
    path = _resolve_path(source, _resolve_directory(data_dir, "data_dir"))
    if source in BENCHMARKS or source == "scenes" or not path.exists():
        return []
    if _is_saved_dataset(path):
        return [path]
    files = [file for split_files in find_files(path)[0].values() for file in split_files]
    return [*files, *filter(None, map(find_annotation_file, files))]


def _resolve_path(source: str | os.PathLike[str], data_dir: Path | None) -> Path:
    path = Path(source).expanduser()
    return data_dir / path if not path.exists() and data_dir and (data_dir / path).exists() else path


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


def _load_benchmark(name: str, options: ReadOptions) -> DatasetDict:
    tables = BENCHMARKS[name].load(options)
    if options.columns.group and not any("group" in table.column_names for table in tables.values()):
        raise UserError(f"{name} has no column {options.columns.group!r}. Remove {format_option('group_column')}.")
    return tables


def _resolve_directory(directory: str | Path | None, option_name: str) -> Path | None:
    if not directory:
        return None
    path = Path(directory).expanduser().absolute()
    if not path.is_dir():
        raise UserError(f"{format_option(option_name, str(directory))} is not a directory. Check the path.")
    return path


def _parse_column_names(columns: ColumnNames | Mapping[str, str] | None) -> ColumnNames:
    if isinstance(columns, ColumnNames):
        return columns
    roles = [field.name for field in fields(ColumnNames)]
    if unknown_roles := set(columns or {}).difference(roles):
        raise UserError(
            f"`columns` has the unknown key {min(unknown_roles)!r}. The valid keys are: {', '.join(roles)}."
        )
    return ColumnNames(**(columns or {}))


def _load_from_hub(hub_id: str, config_name: str | None) -> DatasetDict:
    try:
        return datasets.load_dataset(hub_id, config_name)
    except Exception as error:  # `datasets` and its HTTP clients share no base class.
        raise UserError(
            f"{hub_id} is not a local path, and loading it from the Hub failed: {error}\n"
            "Check the name. For a private dataset, run `hf auth login`. For one with multiple configurations, pass "
            f"{format_option('dataset_config')}."
        ) from error


def _load_disk_backed(data: Any, source: str, options: ReadOptions, directory: Path) -> DatasetDict:
    """Convert and cache a disk-backed dataset, whose fingerprint is stable across runs."""
    splits = data if isinstance(data, DatasetDict) else {"": data}
    files = [
        (file["filename"], Path(file["filename"]).stat().st_mtime_ns)
        for split in splits.values()
        for file in split.cache_files
    ]
    cache_key = [(name, split._fingerprint) for name, split in splits.items()], files, directory.absolute(), options
    return read_with_cache(cache_key, lambda: _load_in_memory(data, source, options, directory))


def _load_in_memory(data: Any, source: str, options: ReadOptions, directory: Path = Path()) -> DatasetDict:
    image_resolver = ImagePathResolver(options.image_dir or directory, options.image_dir or directory)
    if not isinstance(data, Mapping):
        return convert_to_tables(
            [SourceShard(read_in_memory_rows(data, source, options.columns), image_resolver)], options
        )
    # `datasets` names a single file "train", regardless of the split labels of its rows.
    is_single_split = list(data) == ["train"]
    shards = (
        SourceShard(
            read_in_memory_rows(split, f"{source}, split {name}", options.columns),
            image_resolver,
            None if is_single_split else normalize_split_name(str(name)) or str(name),
        )
        for name, split in data.items()
    )
    return convert_to_tables(shards, options)
