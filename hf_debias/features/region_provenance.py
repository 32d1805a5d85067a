"""What an extracted entry of a `RegionStore` records of its image, to detect that the entry is stale."""

from pathlib import Path

import torch
import xxhash

from hf_debias.data.images.decoding import DECODER_VERSION, is_decoding_current
from hf_debias.data.images.identity import get_content_digest
from hf_debias.data.images.pixel_scale import PixelScale
from hf_debias.features.image_encoder import Tensors

_BOUNDS_PREFIX = "pixel_scale."
UNRECORDED_DECODER_VERSION = 1  # of the stores and entries that record none


def create_provenance(path: str, pixel_scale: PixelScale) -> Tensors:
    """Describe how an entry was made.

    Args:
        path: The image file.
        pixel_scale: The bounds that were applied to this image; empty for an 8-bit one.

    Returns:
        Tensors to store beside the features.
    """
    digests = {"file": _to_tensor(get_content_digest(path)), "path": _hash_path(path)}
    bounds = {_BOUNDS_PREFIX + name: torch.tensor(pair, dtype=torch.float64) for name, pair in pixel_scale.items()}
    return digests | bounds | {"decoder_version": torch.tensor(DECODER_VERSION)}


def matches_content(entry: Tensors, path: str) -> bool:
    """Compare an entry's image with a file's content.

    Args:
        entry: An extracted entry.
        path: An image file.

    Returns:
        Whether the entry was extracted from the same bytes.
    """
    return torch.equal(entry["file"], _to_tensor(get_content_digest(path)))


def matches_path(entry: Tensors, path: str) -> bool:
    """Compare an entry's image with a path.

    Args:
        entry: An extracted entry.
        path: An image file.

    Returns:
        Whether the entry was extracted from a file at that path.
    """
    return "path" in entry and torch.equal(entry["path"], _hash_path(path))


def matches_scale(entry: Tensors, pixel_scale: PixelScale) -> bool:
    """Compare an entry's bounds with a pixel scale.

    Args:
        entry: An extracted entry.
        pixel_scale: The model's scale.

    Returns:
        Whether the bounds that were applied to the entry's image, if any, are the same.
    """
    return all(
        bounds.tolist() == pixel_scale.get(name.removeprefix(_BOUNDS_PREFIX))
        for name, bounds in entry.items()
        if name.startswith(_BOUNDS_PREFIX)
    )


def is_entry_current(entry: Tensors, path: str, pixel_scale: PixelScale) -> bool:
    """Check that an entry is not stale.

    Args:
        entry: An extracted entry.
        path: An image file.
        pixel_scale: The model's scale.

    Returns:
        Whether extracting the file would give the entry again.
    """
    version = int(entry.get("decoder_version", UNRECORDED_DECODER_VERSION))
    return matches_content(entry, path) and matches_scale(entry, pixel_scale) and is_decoding_current(path, version)


def _hash_path(path: str) -> torch.Tensor:
    """A path is stored as a hash, because it can be private."""
    return _to_tensor(xxhash.xxh3_128_hexdigest(bytes(Path(path).resolve())))


def _to_tensor(hex_digest: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(hex_digest)), dtype=torch.uint8)
