"""From "BLIP-2: Bootstrapping Language-Image Pre-training with Frozen Image Encoders and Large Language Models"."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_debias.backbones.base import Backbone, BackboneComponents
from hf_debias.backbones.generative.causal_lm import CausalLMBackbone
from hf_debias.backbones.generative.seq2seq import EncoderOutput, Seq2SeqBackbone
from hf_debias.backbones.pretrained import PretrainedComponent, PretrainedSpec
from hf_debias.backbones.vision import create_image_encoder, encode_pixel_values, preprocess_with_fixed_span
from hf_debias.errors import UserError
from hf_debias.features.image_encoder import ImageEncoder
from hf_debias.processing.batches import EncoderInputs
from hf_debias.processing.plain_prompt import PlainPrompt
from hf_debias.processing.seq2seq_collator import Seq2SeqCollator, pad_prompts

T5_LAYER_PATTERN = r"\..*\.(q|k|v|o|wi|wi_0|wi_1|wo)"

USAGE_EXAMPLE = """\
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained({repository!r})
model = AutoModelForImageTextToText.from_pretrained({repository!r}, dtype="float32")
inputs = processor(images=Image.open("photo.jpg"), text={text!r}, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens={max_new_tokens}, do_sample=False)
print(processor.decode(tokens[0, START:], skip_special_tokens=True).strip())"""

BLIP2_OPT_SPEC = PretrainedSpec(
    display_name="BLIP-2",
    vision_modules=("vision_model", "qformer", "language_projection"),
    lora_targets=r"language_model\..*\.(q_proj|k_proj|v_proj|out_proj|fc1|fc2)",
    output_head="language_model.lm_head",
    architecture="Blip2ForConditionalGeneration",
    example_model="Salesforce/blip2-flan-t5-xl",
    usage_example=USAGE_EXAMPLE.replace("START", 'inputs["input_ids"].shape[1] '),
)
BLIP2_T5_SPEC = replace(
    BLIP2_OPT_SPEC, lora_targets="language_model" + T5_LAYER_PATTERN, usage_example=USAGE_EXAMPLE.replace("START", "1")
)


def create_blip2_image_encoder(backbone: Backbone[Any], pretrained: PretrainedComponent) -> ImageEncoder:
    """Create the encoder that runs BLIP-2's vision model and Q-Former.

    Args:
        backbone: Provides the cache options.
        pretrained: The BLIP-2 in `backbone`.

    Returns:
        The encoder.
    """
    config, image_processor = pretrained.config, pretrained.processor.image_processor
    if config.image_token_id is None:
        raise UserError(f"{pretrained.name} has no `image_token_id` in its config. Download its latest revision.")
    return create_image_encoder(
        backbone,
        partial(preprocess_with_fixed_span, image_processor, config.image_token_id, config.num_query_tokens),
        partial(encode_pixel_values, partial(_compute_query_embeddings, pretrained), dtype=pretrained.dtype),
        pretrained.base_model.query_tokens.tolist(),
    )


class Blip2OptBackbone(CausalLMBackbone):
    """BLIP-2 with OPT, which has no chat template."""

    spec = BLIP2_OPT_SPEC
    saved_option_names = ("load_in_4bit", "prompt", "max_new_tokens")
    default_prompt = "Question: {question} Answer:"

    @property
    def language_model(self) -> Any:
        return self.pretrained.base_model.language_model.model.decoder

    def configure_images(self) -> int:
        return self.pretrained.config.num_query_tokens

    def create_image_encoder(self) -> ImageEncoder:
        return create_blip2_image_encoder(self, self.pretrained)

    def create_prompt(self) -> PlainPrompt:
        # `generate` stops at the model's EOS token, which differs from the tokenizer's.
        tokenizer, stop_token_id = self.pretrained.processor.tokenizer, self.language_model.config.eos_token_id
        return PlainPrompt(tokenizer, self.options.prompt or "", stop_token_id, is_decoder_only=True)

    def get_stop_token_ids(self) -> list[int]:
        return [self.collator.prompt.stop_token_id]

    def get_max_sequence_length(self) -> int:
        return self.language_model.config.max_position_embeddings


class Blip2T5Backbone(Seq2SeqBackbone):
    """BLIP-2 with T5. Its encoder is bidirectional, so an image's questions share only the frozen modules.

    Args:
        components: The loaded components.
    """

    spec = BLIP2_T5_SPEC
    default_prompt = "Question: {question} Short answer:"

    def __init__(self, components: BackboneComponents) -> None:
        super().__init__(components)
        config = self.pretrained.config
        self.image_encoder = create_blip2_image_encoder(self, self.pretrained)
        self.collator = Seq2SeqCollator(
            PlainPrompt(
                self.pretrained.processor.tokenizer, self.options.prompt or "", config.text_config.eos_token_id
            ),
            self.image_encoder.loader,
            self.options.max_new_tokens,
            config.text_config.decoder_start_token_id,
            pad_prompts,
            repeated_image_token_count=config.num_query_tokens,
        )

    def run_encoder(self, inputs: EncoderInputs, image_features: Tensor | None) -> EncoderOutput:
        model = self.pretrained.base_model
        embeddings, mask = model.get_input_embeddings()(inputs["input_ids"]), inputs["attention_mask"]
        if image_features is not None:
            embeddings = torch.cat([image_features[inputs["image_indices"]].to(embeddings.dtype), embeddings], 1)
            mask = nn.functional.pad(mask, (image_features.shape[1], 0), value=1)
        output = model.language_model.encoder(inputs_embeds=embeddings, attention_mask=mask)
        return EncoderOutput(output.last_hidden_state, mask)

    def run_decoder(self, input_ids: Tensor, encoder_output: EncoderOutput, cache: Any = None) -> Tensor:
        t5 = self.pretrained.base_model.language_model
        hidden_states = t5.decoder(
            input_ids,
            encoder_hidden_states=encoder_output.hidden_states,
            encoder_attention_mask=encoder_output.attention_mask,
            cache=cache,
            use_cache=cache is not None,
        ).last_hidden_state
        return hidden_states * t5.model_dim**-0.5 if t5.config.scale_decoder_outputs else hidden_states


def _compute_query_embeddings(pretrained: PretrainedComponent, pixel_values: Tensor) -> Tensor:
    return pretrained.base_model.get_image_features(pixel_values).pooler_output
