"""Decodes images with more than 8 bits per channel, which Pillow alone would clip if gray, and truncate if in color."""

import io
import re
import struct
import sys
import zlib
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, SAMPLEFORMAT

from hf_debias.data.images.pixel_scale import PixelScale, scale_to_8_bits

# Pillow's raw modes for 16-bit color end in the byte order: big, little or native.
_BYTE_ORDER = re.compile(r"(?<=[RGBAX];16)[BLN]$")
_SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_WHITE_IS_ZERO, _SEPARATE_PLANES, _UNSIGNED = 0, 2, (1,)  # values of the TIFF tags above


class HighBitDepthImage(NamedTuple):
    """An image at its full bit depth, with its EXIF orientation applied.

    Attributes:
        samples: The gray [H, W] or color [H, W, 3] samples.
        alpha: The [H, W] uint8 alpha channel, if any.
        white_is_zero: Whether the lowest value is white.
    """

    samples: np.ndarray
    alpha: np.ndarray | None = None
    white_is_zero: bool = False

    def convert_to_8_bits(self, scale: PixelScale) -> Image.Image:
        """Scale the samples to 8 bits per channel.

        Args:
            scale: The sample values that map to 0 and 255.

        Returns:
            The image, with its alpha channel if it has one.
        """
        pixels = scale_to_8_bits(self.samples, scale, self.white_is_zero)
        return Image.fromarray(pixels if self.alpha is None else np.dstack([pixels, self.alpha]))

    def encode(self) -> bytes:
        """Encode the image losslessly.

        Returns:
            The bytes of a PNG file for color, or of a TIFF file for gray.
        """
        if self.samples.ndim == 3:
            alpha = [] if self.alpha is None else [self.alpha.astype(np.uint16) * 257]
            return _encode_color_png(np.dstack([self.samples, *alpha]))
        tags = {PHOTOMETRIC_INTERPRETATION: _WHITE_IS_ZERO} if self.white_is_zero else {}
        Image.fromarray(self.samples).save(encoded := io.BytesIO(), "TIFF", tiffinfo=tags)
        return encoded.getvalue()


def has_high_bit_depth(image: Image.Image) -> bool:
    """Test an image's bit depth from its header, without decoding it.

    Args:
        image: An open image.

    Returns:
        Whether it has more than 8 bits per channel.
    """
    tiles = getattr(image, "tile", [])  # the decoder's instructions; empty after decoding
    return image.mode.startswith(("I", "F")) or (image.mode in ("RGB", "RGBA") and _swap_byte_order(tiles) != tiles)


def decode_high_bit_depth_image(image: Any) -> HighBitDepthImage:
    """Decode an image at its full bit depth, and apply its EXIF orientation.

    Args:
        image: An open image for which `has_high_bit_depth` is true.

    Returns:
        The decoded image.
    """
    tags = getattr(image, "tag_v2", {})
    if image.mode not in ("RGB", "RGBA"):
        samples = np.asarray(ImageOps.exif_transpose(image))
        if image.mode == "I" and tags and tags.get(SAMPLEFORMAT, _UNSIGNED) == _UNSIGNED:
            samples = samples.view(np.uint32)  # Pillow has no unsigned 32-bit mode
        return HighBitDepthImage(samples, white_is_zero=tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO)
    if image.tile[0].args == "LA;16B":  # gray and alpha, whose four bytes can be read as one RGBA pixel
        pixels = _decode_tiles(image, [tile._replace(args="RGBA") for tile in image.tile])
        return HighBitDepthImage(
            np.dstack([pixels[..., 0].astype(np.uint16) << 8 | pixels[..., 1]] * 3), pixels[..., 2]
        )
    # Pillow keeps the upper byte of each channel. With the byte order swapped, it keeps the lower byte.
    upper_bytes, lower_bytes = _decode_tiles(image, image.tile), _decode_tiles(image, _swap_byte_order(image.tile))
    # For compressed planes it returns the upper byte both times, which suffices only if all 16 bits are in use.
    if (
        tags.get(PLANAR_CONFIGURATION) == _SEPARATE_PLANES
        and image.use_load_libtiff
        and upper_bytes[..., :3].max() < 64
    ):
        raise ValueError(
            "Pillow drops the lower 8 bits of a compressed planar 16-bit TIFF, and this one uses at most 14 bits; "
            "save it uncompressed, with interleaved channels, or as PNG"
        )
    samples = upper_bytes[..., :3].astype(np.uint16) << 8 | lower_bytes[..., :3]
    return HighBitDepthImage(samples, upper_bytes[..., 3] if image.mode == "RGBA" else None)


def _swap_byte_order(tiles: list[Any]) -> list[Any]:
    def swap_raw_modes(args: Any) -> Any:
        if isinstance(args, tuple):
            return tuple(map(swap_raw_modes, args))
        return _BYTE_ORDER.sub(lambda match: _SWAPPED_BYTE_ORDER[match[0]], args) if isinstance(args, str) else args

    return [tile._replace(args=swap_raw_modes(tile.args)) for tile in tiles]


def _decode_tiles(image: Any, tiles: list[Any]) -> np.ndarray:
    """Decode `tiles` from a copy of the file, so that `image` can be read again."""
    image.fp.seek(0)
    with Image.open(io.BytesIO(image.fp.read())) as image_copy:
        image_copy.seek(image.tell())
        image_copy.tile = list(tiles)
        return np.asarray(ImageOps.exif_transpose(image_copy))


def _encode_color_png(samples: np.ndarray) -> bytes:
    """Encode `samples` as a 16-bit color PNG, which Pillow cannot write."""
    height, width, channel_count = samples.shape
    chunks = (
        b"IHDR" + struct.pack(">IIBBxxx", width, height, 16, 2 if channel_count == 3 else 6),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples), 1),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
