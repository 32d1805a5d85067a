"""From "Qwen-VL: A Versatile Vision-Language Model for Understanding, Localization, Text Reading, and Beyond"."""

import base64
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import normalizers
from torch import Tensor
from transformers import CLIPImageProcessorPil, PreTrainedTokenizerFast, ProcessorMixin
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.utils import cached_file

from hf_debias.backbones.generative.causal_lm import CausalLMBackbone
from hf_debias.backbones.generative.qwen_vl_model import IMAGE_TOKEN_COUNT, OriginalQwenVL, load_config
from hf_debias.backbones.pretrained import PretrainedSpec
from hf_debias.backbones.vision import create_image_encoder, preprocess_with_fixed_span
from hf_debias.features.image_encoder import ImageEncoder
from hf_debias.processing.chat_template import quote_for_jinja
from hf_debias.processing.prompt import Prompt

VOCABULARY_FILE = "qwen.tiktoken"
STOP_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
IMAGE_TOKEN = "<imgpad>"
# Their ids follow the vocabulary's, in this order.
CONTROL_TOKENS = (
    *STOP_TOKENS,
    *(f"<|extra_{number}|>" for number in range(205)),
    *(f"<{slash}{tag}>" for tag in ("ref", "box", "quad", "img") for slash in ("", "/")),
    IMAGE_TOKEN,
)
DEFAULT_PICTURE_LABEL = "Picture 1:"
CHAT_TEMPLATE = r"""
{{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' if messages[0]['role'] != 'system' else '' -}}
{%- for message in messages -%}
  {{- '<|im_start|>' ~ message['role'] ~ '\n' -}}
  {%- for part in message['content'] -%}
    {{- LABEL ~ '<img><imgpad></img>\n' if part['type'] == 'image' else part['text'] -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
"""


class _VocabularyConverter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        """Parse lines of a base64 token and its rank. This avoids a dependency on tiktoken."""
        fields = Path(path).read_bytes().split()
        return dict(zip(map(base64.b64decode, fields[::2]), map(int, fields[1::2]), strict=True))


def convert_tokenizer(vocabulary_path: str) -> PreTrainedTokenizerFast:
    """Convert Qwen-VL's vocabulary.

    Args:
        vocabulary_path: The tiktoken file.

    Returns:
        A tokenizer with Qwen-VL's control tokens.
    """
    converter = _VocabularyConverter(vocabulary_path, extra_special_tokens=CONTROL_TOKENS)
    converter.pattern = converter.pattern.replace(r"\p{N}{1,3}", r"\p{N}")  # Qwen reads numbers digit by digit
    backend = converter.converted()
    backend.normalizer = normalizers.NFC()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>")


class OriginalQwenVLProcessor(ProcessorMixin):
    """The processor that the checkpoint lacks, so that an adapter can be saved with one."""

    image_token = IMAGE_TOKEN

    def __init__(self, image_processor: Any, tokenizer: Any) -> None:
        super().__init__(image_processor, tokenizer)


def load_processor(name: str, **hub_keywords: Any) -> OriginalQwenVLProcessor:
    """Build the processor of a checkpoint or an adapter.

    Args:
        name: A Hub id or a directory.
        hub_keywords: `revision`, `token` and `cache_dir`.

    Returns:
        The processor.
    """
    if (Path(name) / "tokenizer.json").is_file():  # converted already, and saved with an adapter
        tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    else:
        tokenizer = convert_tokenizer(cached_file(name, VOCABULARY_FILE, **hub_keywords))
    return OriginalQwenVLProcessor(CLIPImageProcessorPil(do_center_crop=False), tokenizer)


class OriginalQwenVLBackbone(CausalLMBackbone):
    """The original Qwen-VL. The checkpoint's code is never run: its weights load into `OriginalQwenVL`."""

    spec = PretrainedSpec(
        display_name="Qwen-VL",
        vision_modules=("visual",),
        lora_targets=r"model\.layers\..*\.(q|k|v|o|gate|up|down)_proj",
        model_class=OriginalQwenVL,
        load_config=load_config,
        load_processor=load_processor,
        pretraining_data="VQA v2",
    )
    saved_option_names = (*CausalLMBackbone.saved_option_names, "picture_label")

    @classmethod
    def get_default_options(cls, processor: Any, is_base_model: bool) -> dict[str, Any]:
        return super().get_default_options(processor, is_base_model) | {"picture_label": DEFAULT_PICTURE_LABEL}

    @property
    def language_model(self) -> Any:
        return self.pretrained.base_model.model

    def get_stop_token_ids(self) -> list[int]:
        return self.pretrained.processor.tokenizer.convert_tokens_to_ids(list(STOP_TOKENS))

    def get_max_sequence_length(self) -> int:
        return self.pretrained.config.max_position_embeddings

    def create_prompt(self) -> Prompt:
        label = quote_for_jinja(self.options.picture_label or "")
        self.pretrained.processor.chat_template = CHAT_TEMPLATE.replace("LABEL", label)
        return super().create_prompt()

    def configure_images(self) -> int:
        processor, image_size = self.pretrained.processor.image_processor, self.pretrained.config.visual["image_size"]
        processor.size = type(processor.size)(height=image_size, width=image_size)
        return IMAGE_TOKEN_COUNT

    def create_image_encoder(self) -> ImageEncoder:
        image_processor = self.pretrained.processor.image_processor
        preprocess = partial(preprocess_with_fixed_span, image_processor, self.image_token_id, IMAGE_TOKEN_COUNT)
        return create_image_encoder(self, preprocess, self.encode_images)

    def compute_image_features(self, pixel_values: Tensor) -> Any:
        return self.pretrained.base_model.visual(pixel_values)
