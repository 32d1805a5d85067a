"""LLaVA-1.5, from "Improved Baselines with Visual Instruction Tuning"."""

from typing import Any

from transformers import LlavaImageProcessor

from hf_debias.backbones.generative.causal_lm import CHAT_USAGE_EXAMPLE, CausalLMBackbone
from hf_debias.backbones.pretrained import PretrainedSpec

VICUNA_VOCABULARY_SIZE = 32_000
VICUNA_SYSTEM_PROMPT = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


class LlavaBackbone(CausalLMBackbone):
    """The models of type `llava`."""

    spec = PretrainedSpec(
        display_name="LLaVA",
        vision_modules=("model.vision_tower", "model.multi_modal_projector"),
        usage_example=CHAT_USAGE_EXAMPLE,
        pretraining_data="VQA v2",
    )
    saved_option_names = (*CausalLMBackbone.saved_option_names, "pad_to_square")

    @classmethod
    def get_default_options(cls, processor: Any, is_base_model: bool) -> dict[str, Any]:
        defaults = super().get_default_options(processor, is_base_model)
        # LLaVA-1.5 was trained with Vicuna's system prompt and on padded images; its processor applies neither.
        # Other models of this type have another tokenizer or another template.
        has_vicuna_vocabulary = processor.tokenizer.vocab_size == VICUNA_VOCABULARY_SIZE
        if is_base_model and has_vicuna_vocabulary and "ASSISTANT:" in (processor.chat_template or ""):
            defaults |= {"system_prompt": VICUNA_SYSTEM_PROMPT, "pad_to_square": True}
        return defaults

    def configure_images(self) -> int:
        processor, vision_config = self.pretrained.processor, self.pretrained.config.vision_config
        if self.options.pad_to_square is not None:
            settings = processor.image_processor.to_dict() | {"do_pad": self.options.pad_to_square}
            del settings["image_processor_type"]
            processor.image_processor = LlavaImageProcessor(**settings)
        return (vision_config.image_size // vision_config.patch_size) ** 2

    def get_image_settings(self) -> object:
        return self.pretrained.config.vision_feature_layer, self.pretrained.config.vision_feature_select_strategy
