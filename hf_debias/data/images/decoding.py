"""Image decoding for training and prediction, and the content-addressed store for embedded images."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from hf_debias.cache import get_cache_directory
from hf_debias.data.files import store_cached_file
from hf_debias.data.images.bit_depth import decode_high_bit_depth_image, has_high_bit_depth
from hf_debias.data.images.pixel_scale import PixelRange, PixelScale, measure_pixel_range
from hf_debias.errors import UserError

# Increment when the same file would decode to different pixels. It is part of every derived cache key.
DECODER_VERSION = 2
MAX_PIXELS = 175_000_000
# A processor that resizes the short side needs memory in proportion to this ratio.
MAX_ASPECT_RATIO = 500
STRICTEST_ASPECT_RATIO = 200  # the lowest limit of any model family: that of Qwen2-VL's image processor
# Longer sides are scaled down, so that padding to a square stays within `MAX_PIXELS`.
MAX_SIDE = math.isqrt(MAX_PIXELS)

ImageSource = str | os.PathLike[str] | bytes | Image.Image


class ImageRecord(NamedTuple):
    """The model-independent result of decoding an image file.

    Attributes:
        error: Why the file cannot be decoded, or "".
        size: The width and height in pixels.
        pixel_range: The range of the samples, for a high-bit-depth image.
    """

    error: str
    size: tuple[int, ...] = (1, 1)
    pixel_range: PixelRange | None = None

    def get_error(self, path: str, max_aspect_ratio: int) -> str:
        """Check the record against a model's limit.

        Args:
            path: The file to name in the message.
            max_aspect_ratio: The limit on the long side divided by the short side.

        Returns:
            The decoding or shape error, or "" if the image is valid.
        """
        return self.error or _get_shape_error(path, self.size, max_aspect_ratio)


def load_image(
    source: ImageSource, pixel_scale: PixelScale | None = None, max_aspect_ratio: int = MAX_ASPECT_RATIO
) -> Image.Image:
    """Decode an image as a model reads it.

    Args:
        source: A path, the bytes of a file or a PIL image.
        pixel_scale: The mapping of high-bit-depth samples to 8 bits. Default: fitted on this image alone.
        max_aspect_ratio: The limit on the long side divided by the short side.

    Returns:
        An 8-bit RGB image with its EXIF orientation applied, composited over white.
    """
    with _open_image(source) as image:
        if shape_error := _get_shape_error(_get_display_name(source), image.size, max_aspect_ratio):
            raise UserError(shape_error)
        decoded = _convert_to_rgb(image, pixel_scale or {})
    if (longest_side := max(decoded.size)) > MAX_SIDE:
        width, height = (math.ceil(length * MAX_SIDE / longest_side) for length in decoded.size)
        return decoded.resize((width, height))
    return decoded


def inspect_image(path: str) -> ImageRecord:
    """Decode an image file without raising on an invalid one.

    Args:
        path: The file.

    Returns:
        Its record.
    """
    try:
        with _open_image(path) as image:
            size = image.size
            if has_high_bit_depth(image):
                return ImageRecord("", size, measure_pixel_range(decode_high_bit_depth_image(image).samples))
            image.draft(None, (1, 1))  # A JPEG is still read to its end, but decoded at an eighth of the size.
            _convert_to_rgb(image, {})
    except UserError as error:
        return ImageRecord(str(error))
    return ImageRecord("", size)


def find_image_error(path: str, max_aspect_ratio: int = MAX_ASPECT_RATIO) -> str:
    """Check an image file without raising.

    Args:
        path: The file.
        max_aspect_ratio: The limit on the long side divided by the short side.

    Returns:
        The message that `load_image` would raise, or "" if the image is valid.
    """
    return inspect_image(path).get_error(path, max_aspect_ratio)


def is_decoding_current(path: str, decoder_version: int) -> bool:
    """Test whether data derived from an image by an earlier decoder is still valid.

    Args:
        path: The image file.
        decoder_version: The `DECODER_VERSION` that decoded it.

    Returns:
        Whether that version returned the same pixels as `load_image` does.
    """
    if (decoder_version, DECODER_VERSION) == (1, 2):  # These versions differ only for high-bit-depth images.
        with _open_image(path) as image:
            return not has_high_bit_depth(image)
    return decoder_version == DECODER_VERSION


def get_image_store_directory() -> Path:
    """Locate the files of `store_image`.

    Returns:
        An absolute path in the cache.
    """
    return get_cache_directory("images").absolute()


def store_image(image: bytes | Image.Image) -> str:
    """Write an embedded image to a file named by its digest, so that equal images have the same path.

    Args:
        image: The bytes of a file, or a PIL image.

    Returns:
        The absolute path of the file.
    """
    if isinstance(image, Image.Image):
        image = _encode_losslessly(image)
    digest = xxhash.xxh3_128_hexdigest(image)
    suffix = ".jpg" if image.startswith(b"\xff\xd8") else ".png" if image.startswith(b"\x89PNG") else ""
    path = get_image_store_directory() / digest[:2] / f"{digest}{suffix}"
    return str(store_cached_file(path, image))


def _encode_losslessly(source: Image.Image) -> bytes:
    with _open_image(source) as image:
        if has_high_bit_depth(image):
            return decode_high_bit_depth_image(image).encode()
        _convert_to_rgb(image, {}).save(encoded := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return encoded.getvalue()


def _get_display_name(source: ImageSource) -> str:
    return "The image" if isinstance(source, bytes | Image.Image) else os.fspath(source)[:500]


def _get_shape_error(name: str, size: tuple[int, ...], max_aspect_ratio: int) -> str:
    if 0 < max(size) <= max_aspect_ratio * min(size):
        return ""
    return f"{name} is {size[0]:,} x {size[1]:,} pixels; the aspect ratio limit is {max_aspect_ratio}. Crop or pad it."


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open `source`, enforce `MAX_PIXELS`, and convert decoder exceptions to `UserError`."""
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise UserError(f"An image must be a path, the bytes of a file or a PIL image, not {source!r:.60}.")
    name = _get_display_name(source)
    if "://" in name:
        raise UserError(f"{name} is a URL. Download the image and pass its local path.")
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with nullcontext(file) if isinstance(file, Image.Image) else Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.") from error
    except FileNotFoundError as error:
        raise UserError(f"{name} does not exist.") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image that Pillow reads. Convert it to PNG or JPEG.") from error
    except Exception as error:  # Pillow's decoders raise many exception types on a corrupt file.
        raise UserError(f"{name} cannot be read ({error}). Replace the file.") from error


def _convert_to_rgb(image: Image.Image, pixel_scale: PixelScale) -> Image.Image:
    image = (
        decode_high_bit_depth_image(image).convert_to_8_bits(pixel_scale)
        if has_high_bit_depth(image)
        else ImageOps.exif_transpose(image)
    )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
