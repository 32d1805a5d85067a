"""From "BLIP: Bootstrapping Language-Image Pre-training for Unified Vision-Language Understanding and Generation"."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import BlipForQuestionAnswering

from hf_debias.backbones.base import Backbone, BackboneComponents
from hf_debias.backbones.generative.seq2seq import EncoderOutput, Seq2SeqBackbone
from hf_debias.backbones.pretrained import PretrainedComponent, PretrainedSpec
from hf_debias.backbones.vision import create_image_encoder, encode_pixel_values, extract_pixel_values
from hf_debias.features.image_encoder import ImageEncoder
from hf_debias.processing.batches import EncoderInputs
from hf_debias.processing.plain_prompt import PlainPrompt
from hf_debias.processing.seq2seq_collator import Seq2SeqCollator, pack_prompts_by_image
from hf_debias.processing.token_tree import convert_to_additive_mask
from hf_debias.processing.word_pieces import add_punctuation_decoder

# Only a patch's keys and values are projected, which costs about a seventh of a text token.
PATCHES_PER_TOKEN = 7

USAGE_EXAMPLE = """\
from PIL import Image
from transformers import AutoProcessor, BlipForQuestionAnswering

processor = AutoProcessor.from_pretrained({repository!r})
model = BlipForQuestionAnswering.from_pretrained({repository!r})
# One question at a time: this class lets padding change its answers.
inputs = processor(images=Image.open("photo.jpg"), text={text!r}, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens={max_new_tokens}, do_sample=False)
print(processor.decode(tokens[0, 1:], skip_special_tokens=True).strip())"""

BLIP_SPEC = PretrainedSpec(
    display_name="BLIP",
    vision_modules=("vision_model",),
    lora_targets=r"text_(encoder|decoder)\..*\.layer\.\d+\..*\.(query|key|value|dense)",
    output_head="text_decoder.cls",
    model_class=BlipForQuestionAnswering,
    architecture=BlipForQuestionAnswering.__name__,
    example_model="Salesforce/blip-vqa-base",
    attention_implementation="eager",
    embeddings_modified_in_place=("text_encoder", "text_decoder"),
    usage_example=USAGE_EXAMPLE,
    pretraining_data="VQA v2",
)


def create_blip_image_encoder(backbone: Backbone[Any], pretrained: PretrainedComponent) -> ImageEncoder:
    """Create the encoder that gives BLIP's patch embeddings.

    Args:
        backbone: Provides the cache options.
        pretrained: The BLIP in `backbone`.

    Returns:
        The encoder.
    """
    encode_batch = partial(encode_pixel_values, partial(_compute_patch_embeddings, pretrained), dtype=pretrained.dtype)
    return create_image_encoder(
        backbone, partial(extract_pixel_values, pretrained.processor.image_processor), encode_batch
    )


def estimate_image_token_count(config: Any) -> int:
    """Estimate the cost of attending to an image.

    Args:
        config: BLIP's transformers config.

    Returns:
        The equivalent number of text tokens.
    """
    return (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // PATCHES_PER_TOKEN


class BlipBackbone(Seq2SeqBackbone):
    """BLIP as a generator.

    Args:
        components: The loaded components.
    """

    spec = BLIP_SPEC
    default_prompt = "{question}"

    def __init__(self, components: BackboneComponents) -> None:
        super().__init__(components)
        model, processor, config = self.pretrained.base_model, self.pretrained.processor, self.pretrained.config
        processor.tokenizer = add_punctuation_decoder(processor.tokenizer)
        self.image_encoder = create_blip_image_encoder(self, self.pretrained)
        self.collator = Seq2SeqCollator(
            PlainPrompt(processor.tokenizer, self.options.prompt or "", config.text_config.sep_token_id),
            self.image_encoder.loader,
            self.options.max_new_tokens,
            model.decoder_start_token_id,
            pack_prompts_by_image,
            shared_image_token_count=estimate_image_token_count(config),
            max_sequence_length=config.text_config.max_position_embeddings,
        )
        for layer in model.text_decoder.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(_mask_question_padding, with_kwargs=True)

    def run_encoder(self, inputs: EncoderInputs, image_features: Tensor | None) -> EncoderOutput:
        segment_ids, mask = inputs["segment_ids"], inputs["attention_mask"]
        segment_mask = segment_ids[:, :, None] == segment_ids[:, None, :]
        packed_states = self.pretrained.base_model.text_encoder(
            input_ids=inputs["input_ids"],
            position_ids=inputs["position_ids"],
            attention_mask=convert_to_additive_mask(segment_mask, self.pretrained.dtype),
            encoder_hidden_states=image_features,
        ).last_hidden_state
        states = packed_states.new_zeros(*mask.shape, packed_states.shape[-1])
        return EncoderOutput(states.index_put((mask.bool(),), packed_states[segment_ids >= 0]), mask)

    def run_decoder(self, input_ids: Tensor, encoder_output: EncoderOutput, cache: Any = None) -> Tensor:
        return self.pretrained.base_model.text_decoder.bert(
            input_ids,
            encoder_hidden_states=encoder_output.hidden_states,
            encoder_attention_mask=encoder_output.attention_mask,
            cache=cache,
            use_cache=cache is not None,
            is_decoder=True,
        ).last_hidden_state


def _compute_patch_embeddings(pretrained: PretrainedComponent, pixel_values: Tensor) -> Tensor:
    return pretrained.base_model.vision_model(pixel_values).last_hidden_state


def _mask_question_padding(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """transformers passes the cross-attention mask as `attention_mask`, which that module ignores."""
    return args, {"encoder_attention_mask": kwargs.get("attention_mask")} | kwargs
