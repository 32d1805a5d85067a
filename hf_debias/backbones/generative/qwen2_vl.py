"""Qwen2-VL and its successors.

See "Qwen2-VL: Enhancing Vision-Language Model's Perception of the World at Any Resolution" and "Qwen3-VL Technical
Report".
"""

from functools import partial
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from hf_debias.backbones.generative.causal_lm import CHAT_USAGE_EXAMPLE, CausalLMBackbone
from hf_debias.backbones.pretrained import PretrainedSpec
from hf_debias.backbones.vision import create_image_encoder
from hf_debias.data.images.decoding import STRICTEST_ASPECT_RATIO
from hf_debias.features.image_encoder import ImageEncoder, Tensors
from hf_debias.processing.causal_lm_collator import PositionFunction
from hf_debias.processing.token_tree import TokenTree

# A COCO photo keeps its size. The checkpoints' bounds allow up to 16,384 tokens for an image.
DEFAULT_MAX_PIXELS = 640 * 640
_DISPLAY_NAMES = {"qwen2_5_vl": "Qwen2.5-VL", "qwen3_vl": "Qwen3-VL"}


class Qwen2VLBackbone(CausalLMBackbone):
    """Qwen2-VL, Qwen2.5-VL and Qwen3-VL, whose first layers also receive features from inside the vision encoder."""

    max_aspect_ratio = STRICTEST_ASPECT_RATIO
    saved_option_names = (*CausalLMBackbone.saved_option_names, "max_pixels")

    @classmethod
    def get_spec(cls, family: str) -> PretrainedSpec:
        return PretrainedSpec(
            display_name=_DISPLAY_NAMES.get(family, "Qwen2-VL"),
            vision_modules=("model.visual",),
            # A checkpoint's repetition penalty would count against the answers that occur in the question.
            usage_example=CHAT_USAGE_EXAMPLE.replace("do_sample=False", "do_sample=False, repetition_penalty=1.0"),
            pretraining_data="data that is not fully disclosed and may include VQA v2",
        )

    @classmethod
    def get_default_options(cls, processor: Any, is_base_model: bool) -> dict[str, Any]:
        max_pixels = min(DEFAULT_MAX_PIXELS, processor.image_processor.size.longest_edge)
        return super().get_default_options(processor, is_base_model) | {"max_pixels": max_pixels}

    def configure_images(self) -> int:
        processor, max_pixels = self.pretrained.processor.image_processor, self.options.max_pixels
        assert max_pixels is not None
        min_pixels = min(processor.size.shortest_edge, max_pixels)
        processor.size = type(processor.size)(shortest_edge=min_pixels, longest_edge=max_pixels)
        return max(max_pixels // (processor.patch_size * processor.merge_size) ** 2, 1)

    def create_image_encoder(self) -> ImageEncoder:
        preprocess = partial(_preprocess_image, self.pretrained.processor.image_processor, self.image_token_id)
        return create_image_encoder(self, preprocess, self.encode_images)

    def create_position_function(self) -> PositionFunction:
        return partial(_compute_positions, self.image_token_id, self.pretrained.processor.image_processor.merge_size)

    def encode_images(self, images: list[Tensors]) -> list[Tensors]:
        pixel_values, grids = [image["pixel_values"] for image in images], [image["grid"] for image in images]
        output = self.pretrained.base_model.model.get_image_features(torch.cat(pixel_values), torch.stack(grids))
        results = []
        for index, image in enumerate(images):
            tensors = {"span": image["span"], "grid": image["grid"], "features": output.pooler_output[index]}
            if levels := getattr(output, "deepstack_features", None):
                tensors["deepstack"] = torch.stack([level[index] for level in levels])
            results.append(tensors)
        return results

    def get_extra_inputs(self, input_ids: Tensor, images: list[Tensors]) -> dict[str, Any]:
        if not images or "deepstack" not in images[0]:
            return {}
        levels = torch.cat([image["deepstack"] for image in images], 1)
        return {"visual_pos_masks": input_ids == self.image_token_id, "deepstack_visual_embeds": list(levels)}


def _preprocess_image(image_processor: Any, image_token_id: int, image: Image) -> Tensors:
    inputs = image_processor(image, return_tensors="pt")
    grid = inputs["image_grid_thw"][0]
    span = torch.full((int(grid.prod()) // image_processor.merge_size**2,), image_token_id)
    return {"span": span, "grid": grid, "pixel_values": inputs["pixel_values"]}


def _compute_positions(image_token_id: int, merge_size: int, tree: TokenTree, image: Tensors | None) -> Tensor:
    """Return the time, row and column ids. Text has one value on all three axes, and follows the image's maximum."""
    position_ids = torch.tensor(tree.depths).repeat(3, 1)
    if image is not None:
        start, token_count = tree.token_ids.index(image_token_id), len(image["span"])
        row_count, column_count = (image["grid"][1:] // merge_size).tolist()
        cells = torch.cartesian_prod(torch.arange(1), torch.arange(row_count), torch.arange(column_count))
        position_ids[:, start : start + token_count] = start + cells.T
        position_ids[:, start + token_count :] -= token_count - max(row_count, column_count)
    return position_ids
