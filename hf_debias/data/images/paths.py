"""Resolution of image cells and image ids to file paths."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from PIL import Image

from hf_debias.cache import is_temporary_file
from hf_debias.data.images.decoding import get_image_store_directory, store_image
from hf_debias.data.readers.cells import is_blank, parse_cell_text
from hf_debias.data.schema import get_arrow_column, set_column

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
NO_IMAGE_ID_PREFIX = "no image "  # Followed by the row index, the `image_id` of a row with neither image nor id.
_COCO_NAME = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{12})")


class ImagePathResolver:
    """Resolves the cells of an image column to absolute paths.

    Args:
        directory: The base directory of relative paths.
        root: The base directory of default image ids.
    """

    def __init__(self, directory: Path, root: Path) -> None:
        self.directory, self._root, self._store_directory = (
            make_absolute_path(directory),
            make_absolute_path(root),
            str(get_image_store_directory()),
        )
        self._real_directory = os.path.realpath(self.directory)
        self._resolved_paths: dict[str | int, str] = {}
        self._retained_images: list[Image.Image] = []  # Prevents reuse of their `id()`.

    def resolve_paths(self, cell: Any) -> list[str]:
        """Resolve one cell. Embedded images are written to the image store.

        Args:
            cell: A path, a URL, bytes, a PIL image, a `datasets` image dict, or a list of these.

        Returns:
            One path or URL per image in the cell.
        """
        if isinstance(cell, list | tuple):
            return [path for item in cell for path in self.resolve_paths(item)]
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return [store_image(cell)] if cell else []
        if isinstance(cell, Image.Image):
            if id(cell) not in self._resolved_paths:
                self._resolved_paths[id(cell)] = store_image(cell)
                self._retained_images.append(cell)
            return [self._resolved_paths[id(cell)]]
        # File names are matched byte for byte, so a string is stripped but not normalized.
        name = os.fspath(cell).strip() if isinstance(cell, str | os.PathLike) else parse_cell_text(cell)
        if is_blank(name):
            return []
        if name not in self._resolved_paths:
            parse_cell_text(name)  # Raises `CellError` on an unpaired surrogate.
            # In a symlinked directory, ".." refers to the parent of the link's target.
            directory = self._real_directory if name.startswith("..") else self.directory
            self._resolved_paths[name] = (
                name if "://" in name else make_absolute_path(name.replace("\\", "/"), directory)
            )
        return [self._resolved_paths[name]]

    def get_default_id(self, path: str) -> str:
        """Derive an `image_id` that does not change when the dataset is moved.

        Args:
            path: A result of `resolve_paths`.

        Returns:
            The file name of a stored image, or else `path`, relative to `root` if it is under it.
        """
        if path.startswith(self._store_directory) or is_temporary_file(path):
            return path.rpartition(os.sep)[2]
        return path.removeprefix(self._root.rstrip(os.sep) + os.sep)


def make_absolute_path(path: str | Path, directory: str = "") -> str:
    """Expand "~" and make a path absolute, without resolving links.

    Args:
        path: An absolute or relative path.
        directory: The base of a relative `path`. Default: the working directory.

    Returns:
        The normalized absolute path.
    """
    # Uses strings because pathlib is several times slower, and this runs once per image.
    return os.path.abspath(os.path.join(directory, os.path.expanduser(path)))  # noqa: PTH100, PTH111, PTH118


def index_image_files(directories: Iterable[Path]) -> dict[str, str]:
    """Index the image files in `directories`, without recursion.

    Args:
        directories: The directories, in order of precedence.

    Returns:
        The absolute paths by file name, by stem and by COCO id.
    """
    index: dict[str, str] = {}
    for directory in reversed([make_absolute_path(directory) for directory in directories if directory.is_dir()]):
        for name in sorted(os.listdir(directory)):  # noqa: PTH208
            if name.lower().endswith(IMAGE_SUFFIXES):
                stem = name.rpartition(".")[0]
                index[name] = index[stem] = path = f"{directory}{os.sep}{name}"
                if coco_match := _COCO_NAME.fullmatch(stem):
                    index[coco_match[1].lstrip("0") or "0"] = path
    return index


def has_no_image_paths(table: Dataset) -> bool:
    """Test whether the `image` column is empty.

    Args:
        table: A question table.

    Returns:
        Whether `image` is null in every row.
    """
    return get_arrow_column(table, "image").null_count == len(table)


def has_no_image_references(table: Dataset) -> bool:
    """Test whether it is unknown which questions have the same image.

    Args:
        table: A question table.

    Returns:
        Whether the source had neither an image nor an `image_id` for any row.
    """
    return bool(pc.all(pc.starts_with(get_arrow_column(table, "image_id"), NO_IMAGE_ID_PREFIX)).as_py())


def list_image_ids(table: Dataset) -> list[str]:
    """List the distinct values of `image_id`.

    Args:
        table: A question table.

    Returns:
        The ids in order of first appearance.
    """
    return pc.unique(get_arrow_column(table, "image_id")).to_pylist()


def set_images_by_id(table: Dataset, path_by_id: dict[str, str]) -> Dataset:
    """Fill the `image` column from the `image_id` column.

    Args:
        table: A question table.
        path_by_id: The image path for each id.

    Returns:
        A new table, whose `image` is null for ids that are not in `path_by_id`.
    """
    ids = get_arrow_column(table, "image_id").combine_chunks().dictionary_encode()
    paths = pa.array(map(path_by_id.get, ids.dictionary.to_pylist()), pa.string())
    return set_column(table, "image", paths.take(ids.indices))
