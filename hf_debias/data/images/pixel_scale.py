"""The range of high-bit-depth values that maps to 0..255, measured on one image or fitted on a dataset."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

logger = logging.getLogger(__name__)

# By sample type ("integer" or "float"), the values that become black and white. Empty if nothing was fitted.
type PixelScale = dict[str, list[float]]

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
# Values that scanners and raster formats write outside the field of view.
PADDING_VALUES = (-(2**31), -32768, -32767, -9999, -3024, -2048, -2000, 32767, 65535, 2**31 - 1, 2**32 - 1)
MAX_FLOAT_MAGNITUDE = 1e30  # float rasters pad with values near the limits of float32
OUTLIER_PIXEL_FRACTION = 0.005
OUTLIER_IMAGE_FRACTION = 0.01
OUTLIER_GAP = 0.05  # as a fraction of the range of the other pixels
MIN_LEVELS_TO_DETECT_PADDING = 16


class PixelRange(NamedTuple):
    """The extremes of one high-bit-depth image, without padding and outliers.

    Attributes:
        sample_type: "integer" or "float".
        low: The minimum, at most 0.
        high: The maximum, at least 0.
    """

    sample_type: str
    low: float
    high: float


def get_sample_type(samples: np.ndarray) -> str:
    """Select the key of a `PixelScale`.

    Args:
        samples: An image's samples.

    Returns:
        "float" or "integer".
    """
    return "float" if samples.dtype.kind == "f" else "integer"


def measure_pixel_range(samples: np.ndarray) -> PixelRange:
    """Find the extremes of an image's signal.

    Args:
        samples: The image's gray or color samples, of any shape.

    Returns:
        The range, which is 0..0 if every sample is padding.
    """
    sample_type = get_sample_type(samples)
    levels, counts = _count_signal_levels(samples)
    if not len(levels):
        return PixelRange(sample_type, 0.0, 0.0)
    cumulative_counts = counts.cumsum()
    total_count = int(cumulative_counts[-1])
    tail_count = max(
        int(total_count * OUTLIER_PIXEL_FRACTION), min(total_count // 32, 8)
    )  # the second term is for thumbnails
    first_index, last_index = map(int, np.searchsorted(cumulative_counts, [tail_count + 1, total_count - tail_count]))
    if levels[first_index] == levels[last_index] == 0:  # a sparse image, whose tails are its only signal
        first_index, last_index = 0, len(levels) - 1
    bulk_low, bulk_high = min(levels[first_index], 0), max(levels[last_index], 0)
    max_gap = OUTLIER_GAP * (bulk_high - bulk_low)
    low = _extend_to_gap(levels[first_index::-1], max_gap) if bulk_low < 0 else 0
    high = max(_extend_to_gap(levels[last_index:], max_gap), 0)
    full_scale = _round_up_to_full_scale(sample_type, bulk_high)
    if low == 0 and full_scale < high <= full_scale * (1 + OUTLIER_GAP):
        high = full_scale
    return PixelRange(sample_type, float(low), float(high))


def fit_pixel_scale(ranges: Iterable[PixelRange]) -> PixelScale:
    """Fit one mapping to 8 bits for each sample type.

    Args:
        ranges: One entry for each high-bit-depth image of a dataset.

    Returns:
        Bounds that cover all but `OUTLIER_IMAGE_FRACTION` of the images on each side.
    """
    ranges, scale = list(ranges), {}
    for sample_type in sorted({entry.sample_type for entry in ranges}):
        lows, highs = np.array([entry[1:] for entry in ranges if entry.sample_type == sample_type]).T
        low = float(np.quantile(lows, OUTLIER_IMAGE_FRACTION, method="lower"))
        high = float(np.quantile(highs, 1 - OUTLIER_IMAGE_FRACTION, method="higher"))
        scale[sample_type] = [low, high if low < 0 else _round_up_to_full_scale(sample_type, high)]
    return scale


def update_pixel_scale(current_scale: PixelScale, fitted_scale: PixelScale) -> PixelScale:
    """Combine a model's scale with one that was fitted on further training images.

    Args:
        current_scale: The scale that the model has.
        fitted_scale: The scale of the new images.

    Returns:
        `current_scale`, with the bounds of `fitted_scale` for each sample type where it would clip the new images.
    """
    scale = dict(current_scale)
    for sample_type, (low, high) in fitted_scale.items():
        if (
            sample_type not in current_scale
            or low < current_scale[sample_type][0]
            or high > current_scale[sample_type][1]
        ):
            scale[sample_type] = [low, high]
            logger.info(f"High-bit-depth {sample_type} samples map to 8 bits with {low:g} as black, {high:g} as white.")
    return scale


def scale_to_8_bits(samples: np.ndarray, scale: PixelScale, white_is_zero: bool) -> np.ndarray:
    """Map high-bit-depth samples linearly to uint8. Values out of bounds are clipped, and NaN is black.

    Args:
        samples: An image's gray or color samples.
        scale: If it has no entry for the type of `samples`, the bounds are fitted on this image alone.
        white_is_zero: Whether the lower bound is white.

    Returns:
        An array of the same shape.
    """
    sample_type = get_sample_type(samples)
    low, high = scale.get(sample_type) or fit_pixel_scale([measure_pixel_range(samples)])[sample_type]
    values = (samples.astype(np.float32).clip(low, high) - low) * (255 / (high - low))
    return np.nan_to_num(255 - values if white_is_zero else values).round().astype(np.uint8)


def _count_signal_levels(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values that are not padding, and their counts."""
    levels, counts = np.unique(samples, return_counts=True)
    levels = levels.astype(np.float64)
    is_signal = (np.abs(levels) < MAX_FLOAT_MAGNITUDE) & ~np.isin(levels, PADDING_VALUES)
    levels, counts = levels[is_signal], counts[is_signal]
    # Any other padding value shows as one negative level far below a continuous histogram.
    if len(levels) > MIN_LEVELS_TO_DETECT_PADDING and levels[0] < 0:
        gaps = np.diff(levels[:MIN_LEVELS_TO_DETECT_PADDING])
        if gaps[0] > max(OUTLIER_GAP * (levels[-1] - levels[1]), 4 * np.median(gaps)):
            return levels[1:], counts[1:]
    return levels, counts


def _extend_to_gap(levels: np.ndarray, max_gap: float) -> float:
    """Return the last of the monotonic `levels` before the first step that exceeds `max_gap`."""
    gap_indices = np.flatnonzero(np.abs(np.diff(levels)) > max_gap)
    return float(levels[gap_indices[0] if len(gap_indices) else -1])


def _round_up_to_full_scale(sample_type: str, high: float) -> float:
    """Round `high` up to a standard maximum, since files record neither the bits in use nor a float's unit."""
    if sample_type == "integer":
        return float(next((2**bit_depth - 1 for bit_depth in SENSOR_BIT_DEPTHS if high < 2**bit_depth), high))
    return 1.0 if high <= 1 else 255.0 if 255 / 4 < high <= 255 else float(high)
