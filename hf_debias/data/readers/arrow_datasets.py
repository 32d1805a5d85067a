"""Readers for a `datasets.Dataset` and for a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.utils.file_utils import xopen
from tqdm.auto import tqdm

from hf_debias.data.images.decoding import store_image
from hf_debias.data.readers.columns import ColumnNames
from hf_debias.data.readers.rows import Rows
from hf_debias.errors import UserError

# Embedded images are stored in batches of this many rows, so that a large dataset is never fully in memory.
BATCH_SIZE = 256


def read_dataset(dataset: datasets.Dataset, source: str, column_names: ColumnNames) -> Rows:
    """Read a Dataset, and write its embedded images to the image store.

    Args:
        dataset: One split. A transform set by `with_transform` is applied once.
        source: The name to use in error messages.
        column_names: The source's column names.

    Returns:
        The raw rows.
    """
    if dataset.format["type"] == "custom":  # The transform may provide the images.
        return Rows.from_records(source, list(dataset), location_unit="row")
    batches = dataset.with_format("arrow").iter(BATCH_SIZE if _has_binary_columns(dataset.features) else 1 << 16)
    return _read_batches(source, dataset.features, batches, len(dataset), column_names)


def read_parquet(path: Path, column_names: ColumnNames) -> Rows:
    """Read a Parquet file, and write its embedded images to the image store.

    Args:
        path: The file.
        column_names: The source's column names.

    Returns:
        The raw rows.
    """
    try:
        with pq.ParquetFile(path) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            return _read_batches(
                str(path), features, file.iter_batches(BATCH_SIZE), file.metadata.num_rows, column_names
            )
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}). Copy or export it again.") from error


def _has_binary_columns(features: datasets.Features) -> bool:
    return any("binary" in str(field.type) for field in features.arrow_schema)


def _read_batches(
    source: str, features: datasets.Features, batches: Iterator[Any], row_count: int, column_names: ColumnNames
) -> Rows:
    image_headers = column_names.match_headers(features).get("image", [])[:1]
    # If no column has a default image name, use the only column with an `Image` feature.
    image_feature_headers = [header for header, feature in features.items() if isinstance(feature, datasets.Image)]
    renamed_headers = (
        {image_feature_headers[0]: "image"}
        if not image_headers and not column_names.image and len(image_feature_headers) == 1
        else {}
    )
    columns: dict[str, list[Any]] = {header: [] for header in features}
    with tqdm(desc="Reading rows", total=row_count, unit="row", delay=2, disable=None) as progress:
        for batch in batches:
            for header, cells in columns.items():
                if header in image_headers or header in renamed_headers:
                    cells += map(_store_embedded_images, batch.column(header).to_pylist())
                elif "binary" in str(batch.schema.field(header).type):
                    cells += [b""] * len(batch)
                elif pa.types.is_floating(batch.schema.field(header).type):
                    cells += list(batch.column(header).to_numpy(zero_copy_only=False))  # Preserves the dtype.
                else:
                    cells += _decode_class_labels(batch.column(header).to_pylist(), features[header])
            progress.update(len(batch))
    return Rows(
        source,
        {renamed_headers.get(header, header): cells for header, cells in columns.items()},
        range(1, row_count + 1),
    )


def _store_embedded_images(image: Any) -> Any:
    if isinstance(image, list):
        return list(map(_store_embedded_images, image))
    if isinstance(image, dict) and not image.get("bytes") and "://" in (image.get("path") or ""):
        with xopen(image["path"], "rb") as file:  # `datasets` points into an archive or a Hub repository.
            return store_image(file.read())
    data = image.get("bytes") if isinstance(image, dict) else image
    return store_image(data) if isinstance(data, bytes) and data else image


def _decode_class_labels(cell: Any, feature: Any) -> Any:
    """Convert `ClassLabel` indices to their names. An index of -1 means unlabeled."""
    labels = getattr(feature, "feature", feature)
    if not isinstance(labels, datasets.ClassLabel):
        return cell
    if isinstance(cell, list):
        return [_decode_class_labels(item, labels) for item in cell]
    return None if cell is None or cell < 0 else labels.names[cell]
