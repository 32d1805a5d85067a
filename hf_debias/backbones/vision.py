"""Runs the frozen vision encoder of a pretrained model through the feature cache."""

from collections.abc import Callable
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from hf_debias.backbones.base import Backbone
from hf_debias.backbones.pretrained import MERGED_PIXEL_SCALE_KEY
from hf_debias.features.cache import open_feature_cache
from hf_debias.features.image_encoder import ImageEncoder, ImageLoader, Tensors, compute_fingerprint

# A vision encoder with a smaller fraction of the weights saves too little time to be worth the disk space.
MIN_CACHED_PARAMETER_FRACTION = 0.15


def extract_pixel_values(image_processor: Any, image: Image) -> Tensors:
    """Preprocess an image.

    Args:
        image_processor: The model's image processor.
        image: An RGB image.

    Returns:
        Its `pixel_values`.
    """
    return {"pixel_values": image_processor(image, return_tensors="pt")["pixel_values"]}


def preprocess_with_fixed_span(image_processor: Any, image_token_id: int, token_count: int, image: Image) -> Tensors:
    """Preprocess an image for a model in which all images have the same number of tokens.

    Args:
        image_processor: The model's image processor.
        image_token_id: The id that stands for an image token.
        token_count: The number of tokens in an image.
        image: An RGB image.

    Returns:
        `pixel_values`, and `span`: the ids that stand for the image.
    """
    return extract_pixel_values(image_processor, image) | {"span": torch.full((token_count,), image_token_id)}


def encode_pixel_values(
    compute_features: Callable[[Tensor], Any], images: list[Tensors], dtype: torch.dtype
) -> list[Tensors]:
    """Encode preprocessed images as one batch.

    Args:
        compute_features: Maps the concatenated `pixel_values` to one entry for each image.
        images: Each image's tensors.
        dtype: The vision model's dtype.

    Returns:
        Each image's tensors, with `features` in place of `pixel_values`.
    """
    features = compute_features(torch.cat([image["pixel_values"] for image in images]).to(dtype))
    return [
        {name: value for name, value in image.items() if name != "pixel_values"} | {"features": image_features}
        for image, image_features in zip(images, features, strict=True)
    ]


def create_image_encoder(
    backbone: Backbone[Any],
    preprocess: Callable[[Image], Tensors],
    encode_batch: Callable[[list[Tensors]], list[Tensors]],
    settings: object = None,
) -> ImageEncoder:
    """Create the image encoder of a backbone whose pretrained model has its own vision encoder.

    Args:
        backbone: Provides the model, its configured processor and the cache options.
        preprocess: See `ImageLoader`.
        encode_batch: See `ImageEncoder`.
        settings: What the features depend on, besides the vision modules and the image processor.

    Returns:
        The encoder.
    """
    pretrained, options = backbone.pretrained, backbone.options
    assert pretrained is not None
    modules, is_cached = pretrained.get_vision_modules(), options.cache_features
    if is_cached is None:
        parameter_count = sum(weight.numel() for module in modules for weight in module.parameters())
        is_cached = parameter_count >= MIN_CACHED_PARAMETER_FRACTION * pretrained.base_model.num_parameters()
    cache = None
    if is_cached:
        image_processor = pretrained.processor.image_processor
        processor_settings = type(image_processor).__name__, image_processor.to_json_string()
        fingerprint = compute_fingerprint(modules, backbone.family, processor_settings, settings)
        cache = open_feature_cache(fingerprint, options.feature_cache_gb)
    pixel_scale = getattr(pretrained.config, MERGED_PIXEL_SCALE_KEY, {})
    return ImageEncoder(ImageLoader(preprocess, cache, backbone.max_aspect_ratio, pixel_scale), encode_batch)
