"""Region features from a vision transformer or a ResNet."""

from functools import partial
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from hf_debias.features.extractor import ExtractorOptions, RegionExtractor
from hf_debias.features.image_encoder import Tensors, compute_fingerprint

DEFAULT_FEATURE_MODEL = "facebook/dinov2-small"
GRID_SIZE = 6  # 36 regions, as in the bottom-up features


class GridExtractor(RegionExtractor):
    """Averages a frozen vision model's feature map over the cells of a grid.

    Args:
        name: The model's Hub id or directory.
        options: How to load it.
    """

    def __init__(self, name: str, options: ExtractorOptions) -> None:
        self.model = AutoModel.from_pretrained(name, dtype=torch.float32, **options.hub_keywords)
        self.model.to(options.device).eval().requires_grad_(False)
        processor, config = AutoImageProcessor.from_pretrained(name, **options.hub_keywords), self.model.config
        size = getattr(processor, "crop_size", None) or processor.size
        self.image_size = size.get("height") or size.get("shortest_edge")
        normalization = list(processor.image_mean), list(processor.image_std)
        super().__init__(
            name,
            options,
            partial(_preprocess_image, processor, self.image_size),
            getattr(config, "hidden_size", None) or config.hidden_sizes[-1],
            compute_fingerprint([self.model], "grid", GRID_SIZE, self.image_size, *normalization),
        )

    def extract_regions(self, images: list[Tensors]) -> list[Tensors]:
        states = self.model(pixel_values=torch.cat([image["pixel_values"] for image in images])).last_hidden_state
        if states.ndim == 3:  # a transformer's patches follow its class and register tokens
            patch_count = self.image_size // self.model.config.patch_size
            states = states[:, -(patch_count**2) :].transpose(1, 2).unflatten(2, (patch_count, patch_count))
        cells = torch.nn.functional.adaptive_avg_pool2d(states, GRID_SIZE).flatten(2).transpose(1, 2)
        boxes = _compute_cell_boxes().to(cells.device)
        return [{"features": features, "boxes": boxes} for features in cells]


def _preprocess_image(processor: Any, image_size: int, image: Image) -> Tensors:
    # The image is resized to a square, because a crop could remove what the question refers to.
    square = image.resize((image_size, image_size))
    inputs = processor(square, do_resize=False, do_center_crop=False, return_tensors="pt")
    return {"pixel_values": inputs["pixel_values"]}


def _compute_cell_boxes() -> Tensor:
    """Return each cell's x1, y1, x2, y2 as fractions of the image's size, with shape [36, 4]."""
    corners = torch.cartesian_prod(*[torch.arange(GRID_SIZE)] * 2).flip(-1)
    return torch.cat([corners, corners + 1], -1) / GRID_SIZE
