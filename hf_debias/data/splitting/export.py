"""Export of splits as JSON Lines files that round-trip through `load_vqa`."""

import json
import os
import shutil
from pathlib import Path

from datasets import DatasetDict

from hf_debias.cache import is_temporary_file
from hf_debias.data.images.decoding import get_image_store_directory
from hf_debias.data.readers.columns import normalize_header
from hf_debias.data.schema import get_column
from hf_debias.outputs.directories import DirectoryLayout, OutputDirectory, list_matching_names
from hf_debias.outputs.files import has_signature

_SAVED_COLUMNS = ("question_id", "image", "image_id", "question", "answers", "question_type", "answer_type", "group")
_SPLIT_FILES = ("train.jsonl", "validation.jsonl", "test.jsonl")
_SIGNATURE = rb'\{"question_id": [^\n]*, "image": [^\n]*, "image_id": "[^\n]*", "question": "[^\n]*", "answers": \['


def _recognize_split_files(directory: Path) -> list[str]:
    names = list_matching_names(directory, _SPLIT_FILES)
    return [name for name in names if (directory / name).is_file() and has_signature(directory / name, _SIGNATURE)]


SPLITS_LAYOUT = DirectoryLayout(_SPLIT_FILES, ("train.jsonl",), _recognize_split_files, "*.jsonl")


def write_splits(splits: DatasetDict, output: OutputDirectory, group_column: str | None = None) -> None:
    """Replace the splits in `output` with one JSON Lines file each, whose image paths are relative to that file.

    Args:
        splits: The tables by split name.
        output: A claimed directory with `SPLITS_LAYOUT`.
        group_column: A second name under which to write the `group` column.
    """
    with output.stage() as staging_directory:
        for split, table in splits.items():
            columns = {
                name: get_column(table, name) for name in (*_SAVED_COLUMNS, "subsets") if name in table.column_names
            }
            images = set(filter(None, columns["image"]))
            saved_paths = {image: _export_image(image, staging_directory, output.path) for image in images}
            columns["image"] = list(map(saved_paths.get, columns["image"]))
            if (
                group_column
                and "group" in columns
                and normalize_header(group_column) not in map(normalize_header, columns)
            ):
                columns[group_column] = columns["group"]
            with (staging_directory / f"{split}.jsonl").open("w", encoding="utf-8") as file:
                for cells in zip(*columns.values(), strict=True):
                    print(json.dumps(dict(zip(columns, cells, strict=True)), ensure_ascii=False), file=file)


def _export_image(image: str, staging_directory: Path, output_directory: Path) -> str:
    """Return the image's path relative to `output_directory`."""
    if "://" in image:
        return image
    # Embedded images are copied, because the export must outlive the cache.
    if image.startswith(str(get_image_store_directory())) or is_temporary_file(image):
        (staging_directory / "images").mkdir(exist_ok=True)
        return os.path.relpath(shutil.copy(image, staging_directory / "images"), staging_directory)
    return os.path.relpath(Path(image).parent.resolve() / Path(image).name, output_directory.resolve())
