"""SmolVLM, from "SmolVLM: Redefining small and efficient multimodal models"."""

from typing import Any

from hf_debias.backbones.generative.causal_lm import CHAT_USAGE_EXAMPLE, CausalLMBackbone
from hf_debias.backbones.pretrained import PretrainedSpec
from hf_debias.features.image_encoder import Tensors

MAX_TILES_PER_SIDE = 4


class SmolVLMBackbone(CausalLMBackbone):
    """The models of type `idefics3`."""

    spec = PretrainedSpec(
        display_name="SmolVLM",
        vision_modules=("model.vision_model", "model.connector"),
        usage_example=CHAT_USAGE_EXAMPLE,
        pretraining_data="VQA v2 and VQA-RAD, as parts of The Cauldron",
    )
    saved_option_names = (*CausalLMBackbone.saved_option_names, "image_splitting")
    default_prompt = "{question}\nGive a very brief answer."

    @classmethod
    def get_default_options(cls, processor: Any, is_base_model: bool) -> dict[str, Any]:
        return super().get_default_options(processor, is_base_model) | {"image_splitting": False}

    @property
    def language_model(self) -> Any:
        return self.pretrained.base_model.model.text_model

    def configure_images(self) -> int:
        processor, is_splitting = self.pretrained.processor, bool(self.options.image_splitting)
        image_processor, tiles_per_side = processor.image_processor, MAX_TILES_PER_SIDE if is_splitting else 1
        image_processor.do_image_splitting = is_splitting
        # For one tile, the default size would enlarge every image only to shrink it again.
        longest_edge = tiles_per_side * image_processor.max_image_size["longest_edge"]
        image_processor.size = type(image_processor.size)(longest_edge=longest_edge)
        return processor.image_seq_len * (tiles_per_side**2 + is_splitting)

    def encode_images(self, images: list[Tensors]) -> list[Tensors]:
        encode_batch = super().encode_images
        # The number of tiles differs between images, and one image's tiles are a batch already.
        return [encode_batch([image])[0] for image in images] if self.options.image_splitting else encode_batch(images)
