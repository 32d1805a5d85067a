"""Runs a frozen vision model once for each image. Loading holds no weights, so DataLoader workers can do it."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, TypedDict

import torch
import xxhash
from PIL.Image import Image
from torch import Tensor, nn

from hf_debias.data.images.decoding import DECODER_VERSION, MAX_ASPECT_RATIO, load_image
from hf_debias.data.images.identity import get_content_digest
from hf_debias.data.images.pixel_scale import PixelScale
from hf_debias.features.cache import FeatureCache

Tensors = dict[str, Tensor]
IMAGE_BATCH_SIZE = 16


class ImageInput(TypedDict):
    """One image of a batch."""

    cache_key: str | None  # where to store its features; `None` if they are not to be cached
    tensors: Tensors  # has the key "features" once the image is encoded


def compute_fingerprint(modules: Iterable[nn.Module], *settings: object) -> str:
    """Hash weights and settings. A model's name does not identify it, since a directory's content can change.

    Args:
        modules: The modules whose state is hashed.
        settings: Values whose `repr` is hashed.

    Returns:
        A hexadecimal digest.
    """
    digest = xxhash.xxh3_128(repr(settings).encode())
    for module in modules:
        for tensor in module.state_dict().values():
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


@dataclass
class ImageLoader:
    """Reads an image's cached features, or else decodes and preprocesses it.

    Attributes:
        preprocess: Maps an image to the vision model's inputs. It must be picklable.
        cache: The feature cache, if it is enabled.
        max_aspect_ratio: The limit of `preprocess`.
        pixel_scale: How deep images map to 8 bits. It is fitted on the training images.
    """

    preprocess: Callable[[Image], Tensors]
    cache: FeatureCache | None
    max_aspect_ratio: int = MAX_ASPECT_RATIO
    pixel_scale: PixelScale = field(default_factory=dict)

    def __call__(self, image: Any) -> ImageInput:
        digest = get_content_digest(image) if self.cache else ""
        cache_key = f"{digest} {DECODER_VERSION} {sorted(self.pixel_scale.items())}" if digest else None
        tensors = self.cache.get(cache_key) if self.cache and cache_key else None
        tensors = tensors or self.preprocess(load_image(image, self.pixel_scale, self.max_aspect_ratio))
        return {"cache_key": cache_key, "tensors": tensors}


@dataclass
class EncodingStatistics:
    """The cost of encoding the images that were missing from the cache."""

    image_count: int = 0
    seconds: float = 0.0
    byte_count: int = 0


class ImageEncoder:
    """Encodes the images that `loader` did not find in the cache, and caches the result.

    Args:
        loader: Prepares the images.
        encode_batch: Maps several results of `loader.preprocess` to one result each, which has the key "features".
    """

    def __init__(self, loader: ImageLoader, encode_batch: Callable[[list[Tensors]], list[Tensors]]) -> None:
        self.loader, self._encode_batch = loader, encode_batch
        self.statistics = EncodingStatistics()

    @torch.no_grad()
    def encode(self, images: Sequence[ImageInput], device: torch.device) -> list[Tensors]:
        """Get the features of a batch's images.

        Args:
            images: Results of `loader`, on `device`.
            device: The vision model's device.

        Returns:
            Each image's tensors, with the key "features".
        """
        cache, start_time = self.loader.cache, time.perf_counter()
        results = [image["tensors"] for image in images]
        missing_indices = [index for index, tensors in enumerate(results) if "features" not in tensors]
        for indices in batched(missing_indices, IMAGE_BATCH_SIZE, strict=False):
            # Without autocast, a cache entry does not depend on the precision of the run that wrote it.
            with torch.autocast(device.type, enabled=False):
                outputs = self._encode_batch([results[index] for index in indices])
            for index, tensors in zip(indices, outputs, strict=True):
                results[index] = tensors
                if cache and (cache_key := images[index]["cache_key"]):
                    cache.put(cache_key, tensors)
                    self.statistics.image_count += 1
                    self.statistics.byte_count += sum(value.nbytes for value in tensors.values())
        if cache:
            self.statistics.seconds += time.perf_counter() - start_time
        return results
