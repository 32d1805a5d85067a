"""Loading of a local file or directory."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from datasets import Dataset, DatasetDict

from hf_debias.data.files import walk_directories
from hf_debias.data.images.paths import (
    ImagePathResolver,
    has_no_image_paths,
    has_no_image_references,
    index_image_files,
    set_images_by_id,
)
from hf_debias.data.loading.conversion import SourceShard, convert_to_tables
from hf_debias.data.loading.options import ReadOptions
from hf_debias.data.loading.table_cache import read_files_with_cache
from hf_debias.data.readers import vqa_rad
from hf_debias.data.readers.arrow_datasets import read_parquet
from hf_debias.data.readers.csv_files import read_csv
from hf_debias.data.readers.json_files import read_json
from hf_debias.data.readers.rows import Rows
from hf_debias.data.readers.vqa_layout import find_annotation_file, find_question_file, join_annotations
from hf_debias.data.readers.workbooks import read_workbook
from hf_debias.data.splitting.split_names import find_split_names, normalize_split_name
from hf_debias.errors import UserError

logger = logging.getLogger(__name__)

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
DATA_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?(-[0-9a-f]{16})?$")

FilesBySplit = Mapping[str | None, Sequence[Path]]


def load_path(path: Path, options: ReadOptions) -> DatasetDict:
    """Load a file or directory, and look up images by `image_id` for splits without image paths.

    Args:
        path: An existing file or directory.
        options: The read options.

    Returns:
        The tables by split name.
    """
    files, unused_files = find_files(path)
    if unused_files:
        logger.info("Ignored files in %s: %s", path, _format_paths(unused_files, path))
    root = path if path.is_dir() else path.parent
    tables = read_files(files, root, options)
    if any(map(has_no_image_paths, tables.values())):
        # Some formats, such as VQA's, have image ids but no paths.
        search_root = options.image_dir or root
        image_directories = [
            directory
            for directory, _ in walk_directories(search_root, max_depth=2)
            if options.image_dir or _is_image_directory_candidate(directory, search_root)
        ]
        for name, table in tables.items():
            if has_no_image_paths(table) and not has_no_image_references(table):
                ranked_directories = sorted(
                    image_directories, key=lambda directory: name not in find_split_names(directory.name)
                )
                tables[name] = set_images_by_id(table, index_image_files(ranked_directories))
    return tables


def read_files(
    files: FilesBySplit,
    root: Path,
    options: ReadOptions,
    annotations: Mapping[Path, Path] | None = None,
    postprocess: Callable[[Dataset], Dataset] | None = None,
) -> DatasetDict:
    """Read data files, using the table cache.

    Args:
        files: The files by split. Under the key `None`, the file's content determines the splits.
        root: The base directory of default image ids.
        options: The read options.
        annotations: The annotation file of each question file, where it is not in the same directory.
        postprocess: Applied to each table before it is cached.

    Returns:
        The tables by split name.
    """
    paths = [path for split_files in files.values() for path in split_files]
    annotation_paths = {
        path: annotation_path
        for path in paths
        if (annotation_path := (annotations or {}).get(path) or find_annotation_file(path))
    }
    image_directories = {path: _get_image_directory(path, options) for path in paths}

    def read_shards() -> Iterator[SourceShard]:
        for split, split_files in files.items():
            for path in split_files:
                directory = image_directories[path]
                image_resolver = ImagePathResolver(directory, root if directory == path.parent else directory)
                for sheet_split, rows in _read_file(path, annotation_paths.get(path), options).items():
                    yield SourceShard(rows, image_resolver, sheet_split or split)

    def read_tables() -> DatasetDict:
        tables = convert_to_tables(read_shards(), options)
        return DatasetDict({name: postprocess(table) for name, table in tables.items()}) if postprocess else tables

    absolute_directories = [directory.absolute() for directory in (root, *image_directories.values())]
    return read_files_with_cache(
        [*paths, *annotation_paths.values()],
        (list(files), absolute_directories, options, bool(postprocess)),
        read_tables,
    )


def _read_file(path: Path, annotation_path: Path | None, options: ReadOptions) -> dict[str | None, Rows]:
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(path, options.columns, options.sheet)
    if suffix == ".parquet":
        return {None: read_parquet(path, options.columns)}
    if suffix in (".csv", ".tsv", ".txt"):
        return {None: read_csv(path, options.columns, options.encoding)}
    if suffix not in JSON_SUFFIXES:
        raise UserError(f"{path} has an unsupported file type. Save it as one of: {' '.join(DATA_SUFFIXES)}")
    rows = read_json(path, options.encoding)
    if annotation_path and "answer" not in options.columns.match_headers(rows.columns):
        rows = join_annotations(rows, read_json(annotation_path, options.encoding))
    return {None: rows}


def _get_image_directory(path: Path, options: ReadOptions) -> Path:
    if options.image_dir:
        return options.image_dir
    sibling_directory = path.with_name(vqa_rad.IMAGE_DIRECTORY_NAME)
    return sibling_directory if path.name.startswith("VQA_RAD") and sibling_directory.is_dir() else path.parent


def _is_image_directory_candidate(directory: Path, search_root: Path) -> bool:
    """Return whether to search `directory` for images by id, which excludes unrelated sibling directories."""
    names = directory.relative_to(search_root).parts
    return all(normalize_split_name(name) or re.search("im(a?g|s$)|coco", name.lower()) for name in names)


def find_files(directory: Path) -> tuple[FilesBySplit, list[Path]]:
    """Find the data files of a source.

    Args:
        directory: The directory to search, or a single file.

    Returns:
        The files by the split that their paths indicate (`None` if no path does), and the unused data files.
    """
    if not directory.is_dir():
        return {None: [find_question_file(directory) or directory]}, []
    data_files = [
        parent / name
        for parent, names in walk_directories(directory, max_depth=2)
        for name in names
        if name.lower().endswith(DATA_SUFFIXES) and not name.startswith((".", "~$"))
    ]
    candidates = [path for path in data_files if not find_question_file(path)]
    paths_by_split = defaultdict(list)
    for path in candidates:
        split_names = find_split_names(path.stem) or find_split_names(str(path.parent.relative_to(directory)))
        if len(split_names) == 1:
            paths_by_split[split_names.pop()].append(path)
    files: FilesBySplit = {split: _select_shards(paths, directory) for split, paths in paths_by_split.items()}
    files = files or {None: _select_shards(candidates, directory)}
    return files, sorted(set(candidates).difference(*files.values()))


def _select_shards(paths: list[Path], directory: Path) -> list[Path]:
    """Select one file from `paths`, or all shards of one file."""
    if not paths:
        raise UserError(
            f"{directory} has no data file, such as metadata.csv. Supported types: {' '.join(DATA_SUFFIXES)}"
        )

    def get_base_name(path: Path) -> str:
        return _SHARD_NUMBER.sub("", path.stem)

    standard_paths = [
        path
        for path in paths
        if normalize_split_name(get_base_name(path))
        or get_base_name(path) == "metadata"
        or path.name == vqa_rad.FILE_NAME
        or find_annotation_file(path)
    ]
    selected_paths = standard_paths or paths
    # Text files whose names differ by a number may be versions, so they count as shards only with "-of-".
    are_shards = all(path.suffix == ".parquet" or "-of-" in path.stem for path in selected_paths)
    if len(selected_paths) > 1 and not (
        are_shards and len({(path.parent, get_base_name(path), path.suffix) for path in selected_paths}) == 1
    ):
        raise UserError(
            f"{directory} has several files that could be the dataset: {_format_paths(selected_paths, directory)}. "
            "Pass the path of one."
        )
    return sorted(selected_paths)


def _format_paths(paths: Sequence[Path], directory: Path) -> str:
    return ", ".join(str(path.relative_to(directory)) for path in paths[:10]) + (", ..." if len(paths) > 10 else "")
