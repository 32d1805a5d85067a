"""Reads published region features, one image at a time: the bottom-up TSV, LXMERT's TSV, and HDF5."""

import base64
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from hf_debias.errors import UserError, format_option
from hf_debias.features.image_encoder import Tensors

ImageRegions = tuple[str, Tensors]  # an image's id; its `features`, and its `boxes` as fractions of its size

# By the number of columns: the indices of the width and the height, whose order differs between the two formats.
_SIZE_COLUMNS = {6: (1, 2), 10: (2, 1)}
_HDF5_SUFFIXES = (".h5", ".hdf5")
_INDEX_NAMES = ("{}_imgid2idx.json", "{}_imgid2idx.pkl")
_MAX_BOX_COORDINATE = 1.1  # a detector's boxes can extend slightly beyond the image


def read_regions(path: Path, index_path: Path | None = None) -> Iterator[ImageRegions]:
    """Read a feature file.

    Args:
        path: A `.tsv`, `.h5` or `.hdf5` file.
        index_path: Maps image ids to the rows of an HDF5 file. Default: the `_imgid2idx` file next to `path`.

    Returns:
        An iterator over its images.
    """
    if path.suffix.lower() in _HDF5_SUFFIXES:
        return _read_hdf5(path, index_path)
    if path.suffix.lower() == ".tsv":
        return _read_tsv(path)
    raise UserError(f"{path} is no .tsv, .h5 or .hdf5 file. If it is an archive, unpack it first.")


def _convert_regions(features: Any, boxes: Any) -> Tensors:
    arrays = {"features": features} | ({} if boxes is None else {"boxes": boxes})
    if not features.size or not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("it has no features, or a value that is not a number")
    regions = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
    if boxes is not None:
        if boxes.max() > _MAX_BOX_COORDINATE:
            raise ValueError("its boxes reach outside the image")
        regions["boxes"].clamp_(0, 1)
    return regions


def _read_tsv(path: Path) -> Iterator[ImageRegions]:
    with path.open("rb") as file:  # these files can be larger than the memory
        for line_number, line in enumerate(file, start=1):
            try:
                cells = [cell.strip(' "') for cell in line.decode("utf-8-sig").strip().split("\t")]
                if any(cells) and cells[0].lower() not in ("image_id", "img_id"):
                    yield cells[0], _parse_tsv_row(cells)
            except ValueError as error:
                raise UserError(
                    f"{path}, line {line_number}, is no row of region features: {error}. The file must be an unchanged "
                    "bottom-up or LXMERT TSV in UTF-8; if it is truncated, download it again."
                ) from error


def _parse_tsv_row(cells: list[str]) -> Tensors:
    if len(cells) not in _SIZE_COLUMNS:
        raise ValueError(f"it has {len(cells)} tab-separated columns, not 6 or 10")
    width, height = (int(cells[column]) for column in _SIZE_COLUMNS[len(cells)])
    box_count = int(cells[-3])
    if min(width, height, box_count) < 1:
        raise ValueError("its width, height and number of boxes must be positive")
    boxes, features = (np.frombuffer(base64.b64decode(cell, validate=True), "<f4") for cell in cells[-2:])
    relative_boxes = boxes.reshape(box_count, 4) / (width, height, width, height)
    return _convert_regions(features.reshape(box_count, -1), relative_boxes)


def _read_hdf5(path: Path, index_path: Path | None) -> Iterator[ImageRegions]:
    import h5py

    rows_by_id = _read_index(index_path or _find_index(path))
    try:
        file = h5py.File(path)
    except OSError as error:
        raise UserError(f"{path} is no whole HDF5 file ({error}). If it is truncated, download it again.") from error
    with file:
        features, boxes = file.get("image_features"), file.get("spatial_features")
        if getattr(features, "ndim", 0) != 3 or (boxes is not None and boxes.shape[:2] != features.shape[:2]):
            raise UserError(
                f"{path} must hold `image_features` of shape (images, regions, feature size), and may hold their "
                f"`spatial_features`. It has: {', '.join(file)}."
            )
        if sorted(rows_by_id.values()) != list(range(len(features))):
            raise UserError(
                f"The index of {path} does not name each of its {len(features):,} rows once. Pass the index that "
                f"came with it as {format_option('index')}."
            )
        for image_id, row in sorted(rows_by_id.items(), key=lambda entry: entry[1]):
            try:
                yield image_id, _convert_regions(features[row], None if boxes is None else boxes[row, :, :4])
            except ValueError as error:
                raise UserError(f"{path}, image {image_id}, cannot be used: {error}. Download it again.") from error


def _find_index(path: Path) -> Path:
    candidates = [path.with_name(name.format(path.stem)) for name in _INDEX_NAMES]
    if index_path := next(filter(Path.is_file, candidates), None):
        return index_path
    raise UserError(
        f"{path} needs the file that gives each image's row, such as {candidates[0].name}: pass "
        f"{format_option('index')}."
    )


class _RestrictedUnpickler(pickle.Unpickler):
    """Reads dicts, numbers and strings, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would load {module}.{name}")


def _read_index(path: Path) -> dict[str, int]:
    try:
        with path.open("rb") as file:
            index = _RestrictedUnpickler(file).load() if path.suffix.lower() == ".pkl" else json.load(file)
        return {str(image_id): int(row) for image_id, row in index.items()}
    except (ValueError, TypeError, AttributeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is no plain map of image ids to rows ({error}). Save it as a JSON object.") from error
