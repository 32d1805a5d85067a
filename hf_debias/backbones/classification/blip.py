"""BLIP and BLIP-2 as classifiers, as in Appendix B.4 of the AUGI paper.

The pretrained model encodes the image and the question separately. In a new attention layer the question attends to
the image, and the answer is selected from the concatenation of its output, the question and the image.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from hf_debias.backbones.base import BackboneComponents
from hf_debias.backbones.classification.outputs import Encoding, compute_masked_mean
from hf_debias.backbones.classification.pretrained_classifier import PretrainedClassifierBackbone, create_answer_head
from hf_debias.backbones.generative.blip import BLIP_SPEC, create_blip_image_encoder, estimate_image_token_count
from hf_debias.backbones.generative.blip2 import (
    BLIP2_OPT_SPEC,
    BLIP2_T5_SPEC,
    T5_LAYER_PATTERN,
    create_blip2_image_encoder,
)
from hf_debias.backbones.pretrained import PretrainedSpec
from hf_debias.features.image_encoder import ImageEncoder
from hf_debias.pathways import Layout
from hf_debias.processing.batches import TokenImageInputs
from hf_debias.processing.classifier_collators import TokenImageCollator
from hf_debias.processing.plain_prompt import PlainPrompt

ATTENTION_HEAD_SIZE = 64
# By family: its specification, and the name of the module that encodes the question.
_VARIANTS = {
    "blip+classifier": (
        replace(
            BLIP_SPEC,
            lora_targets=r"text_encoder\..*\.attention\.self\.(query|key|value)",
            unused_modules=r"text_decoder|.*\.crossattention",
        ),
        "text_encoder",
    ),
    "blip-2/opt+classifier": (
        replace(BLIP2_OPT_SPEC, unused_modules=r"language_model\.lm_head"),
        "language_model.model.decoder",
    ),
    "blip-2/t5+classifier": (
        replace(
            BLIP2_T5_SPEC,
            lora_targets=r"language_model\.encoder" + T5_LAYER_PATTERN,
            unused_modules=r"language_model\.(decoder|lm_head)",
        ),
        "language_model.encoder",
    ),
}


class BlipClassifierBackbone(PretrainedClassifierBackbone[TokenImageInputs]):
    """The classifier variant of BLIP, and of BLIP-2 with OPT or T5.

    Args:
        components: The loaded components.
    """

    state_keys: ClassVar[Mapping[str, str]] = {"cross_attention": "look"}
    image_encoder: ImageEncoder

    def __init__(self, components: BackboneComponents) -> None:
        super().__init__(components)
        is_blip2 = self.family.startswith("blip-2")
        create_encoder = create_blip2_image_encoder if is_blip2 else create_blip_image_encoder
        self.image_encoder = create_encoder(self, self.pretrained)
        self.image_token_count = 0 if is_blip2 else estimate_image_token_count(self.pretrained.config)
        # In all variants, the image features have the language model's hidden size.
        self.feature_size = self.pretrained.config.text_config.hidden_size

    @classmethod
    def get_spec(cls, family: str) -> PretrainedSpec:
        spec = _VARIANTS[family][0]
        return replace(spec, display_name=f"{spec.display_name} classifier", usage_example=None)

    def build(self) -> None:
        answers, size = self.vocabularies.answers, self.feature_size
        self.collator = TokenImageCollator(
            answers,
            PlainPrompt(self.pretrained.processor.tokenizer),
            self.image_encoder.loader,
            self.image_token_count,
            getattr(self.pretrained.config.text_config, "max_position_embeddings", None),
        )
        head_count = size // ATTENTION_HEAD_SIZE if size % ATTENTION_HEAD_SIZE == 0 else 1
        self.cross_attention = nn.MultiheadAttention(size, head_count, batch_first=True).to(self.device)
        self.classifier = create_answer_head(3 * size, self.options.hidden_size, len(answers)).to(self.device)

    @property
    def layout(self) -> Layout:
        size = self.feature_size
        return Layout(self.kind, len(self.vocabularies.answers), 3 * size, size, size)

    def encode(self, inputs: TokenImageInputs) -> Encoding:
        tokens, question_mask = inputs["tokens"], inputs["question_mask"]
        text_encoder = self.pretrained.base_model.get_submodule(_VARIANTS[self.family][1])
        text_states = text_encoder(**tokens, use_cache=False).last_hidden_state
        question = compute_masked_mean(_standardize(text_states), tokens["attention_mask"])
        images = self.image_encoder.encode(inputs["images"], self.device)
        patches = _standardize(torch.stack([image["features"] for image in images]))
        # An image's questions are the queries of one row, so that its keys and values are projected once.
        queries = question.new_zeros(*question_mask.shape, self.feature_size).index_put((question_mask,), question)
        attended = self.cross_attention(queries, patches, patches, need_weights=False)[0][question_mask]
        vision = patches.mean(1)[question_mask.nonzero()[:, 0]]
        return Encoding(torch.cat([attended, question, vision], -1), question, vision)


def _standardize(states: Tensor) -> Tensor:
    """The two encoders' states differ in scale by orders of magnitude."""
    return nn.functional.layer_norm(states.float(), states.shape[-1:])
