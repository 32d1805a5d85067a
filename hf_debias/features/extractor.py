"""The base class of the models that compute region features."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image

from hf_debias.features.cache import open_feature_cache
from hf_debias.features.image_encoder import ImageEncoder, ImageLoader, Tensors
from hf_debias.serialization.local_paths import resolve_if_local


@dataclass(frozen=True)
class ExtractorOptions:
    """How to load an extractor.

    Attributes:
        device: Where it runs.
        cache_size_gb: The feature cache's budget; `None` disables the cache.
        hub_keywords: `token` and `cache_dir`, for `from_pretrained`.
    """

    device: torch.device
    cache_size_gb: float | None
    hub_keywords: dict[str, Any]


class RegionExtractor(ImageEncoder, ABC):
    """Encodes an image as `features` [regions, feature_size] and `boxes` [regions, 4].

    Args:
        name: The vision model's Hub id or directory.
        options: How it was loaded.
        preprocess: Maps an image to the inputs of `extract_regions`.
        feature_size: The length of a region's vector.
        fingerprint: A hash of all that the features depend on. Saved models record it, so it must never change.
    """

    def __init__(
        self,
        name: str,
        options: ExtractorOptions,
        preprocess: Callable[[Image], Tensors],
        feature_size: int,
        fingerprint: str,
    ) -> None:
        cache = None if options.cache_size_gb is None else open_feature_cache(fingerprint, options.cache_size_gb)
        super().__init__(ImageLoader(preprocess, cache), self.extract_regions)
        self.name, self.feature_size, self.fingerprint = resolve_if_local(name), feature_size, fingerprint

    @abstractmethod
    def extract_regions(self, images: list[Tensors]) -> list[Tensors]:
        """Run the vision model.

        Args:
            images: Results of `preprocess`.

        Returns:
            Each image's `features`, and its `boxes` as fractions of the image's size.
        """
