"""The results of decoding image files, cached until the file or `DECODER_VERSION` changes."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache

from hf_debias.data.files import MIN_FILES_TO_CACHE, get_file_stats, map_files_with_cache
from hf_debias.data.images.decoding import DECODER_VERSION, ImageRecord, inspect_image
from hf_debias.data.images.pixel_scale import PixelRange, PixelScale, fit_pixel_scale


def inspect_images(paths: Iterable[str]) -> dict[str, ImageRecord]:
    """Decode each file once.

    Args:
        paths: Image paths, which need not exist.

    Returns:
        A record for each path that exists.
    """
    stats = get_file_stats(paths)
    task_name = f"Checking images (decoder {DECODER_VERSION})"  # also part of the cache key
    serialized = map_files_with_cache(stats, lambda path: _serialize_record(path, stats[path], task_name), task_name)
    records = {text: _parse_record(text) for text in set(serialized.values())}
    return {path: records[text] for path, text in serialized.items()}


def fit_scale_on_records(records: Mapping[str, ImageRecord], paths: Iterable[str]) -> PixelScale:
    """Fit the pixel scale on some of the inspected images.

    Args:
        records: The result of `inspect_images`.
        paths: The images to fit on. Repeats, and paths without a record, are ignored.

    Returns:
        The scale, which is empty if none of the images has a high bit depth.
    """
    ranges = {path: record.pixel_range for path, record in records.items() if record.pixel_range}
    return fit_pixel_scale(ranges[path] for path in ranges.keys() & paths) if ranges else {}


@lru_cache(MIN_FILES_TO_CACHE)  # covers datasets that are too small for the disk cache
def _serialize_record(path: str, *_cache_key: object) -> str:
    return json.dumps(inspect_image(path))


def _parse_record(text: str) -> ImageRecord:
    problem, size, pixel_range = json.loads(text)
    return ImageRecord(problem, tuple(size), pixel_range and PixelRange(*pixel_range))
