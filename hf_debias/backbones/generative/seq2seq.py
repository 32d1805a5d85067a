"""Models whose encoder reads the image and the question, and whose decoder generates the answer."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from hf_debias.backbones.base import AnswersAndMetrics, Backbone, Scorer
from hf_debias.backbones.generative.decoding import create_pathways, decode_greedily
from hf_debias.backbones.pretrained import PretrainedComponent
from hf_debias.features.image_encoder import ImageEncoder
from hf_debias.pathways import Branch, Layout, Pathways
from hf_debias.processing.batches import EncoderInputs, PaddedTokens, Seq2SeqBatch
from hf_debias.processing.seq2seq_collator import Seq2SeqCollator


class EncoderOutput(NamedTuple):
    """The encoder's last hidden states, with one row for each prompt."""

    hidden_states: Tensor
    attention_mask: Tensor

    def select(self, prompt_indices: Tensor) -> EncoderOutput:
        """Return the rows at `prompt_indices`."""
        return EncoderOutput(self.hidden_states[prompt_indices], self.attention_mask[prompt_indices])


class Seq2SeqBackbone(Backbone[Seq2SeqBatch]):
    """An encoder-decoder. A subclass sets `spec` and `default_prompt`, and creates `image_encoder` and `collator`.

    Attributes:
        default_prompt: The encoder's text, containing `{question}`.
    """

    kind = "generator"
    saved_option_names = ("load_in_4bit", "prompt", "max_new_tokens")
    default_prompt: ClassVar[str]
    pretrained: PretrainedComponent
    image_encoder: ImageEncoder
    collator: Seq2SeqCollator

    @abstractmethod
    def run_encoder(self, inputs: EncoderInputs, image_features: Tensor | None) -> EncoderOutput:
        """Encode prompts.

        Args:
            inputs: The prompts.
            image_features: One entry for each image; `None` for the question-only branch.

        Returns:
            The encoder's output.
        """

    @abstractmethod
    def run_decoder(self, input_ids: Tensor, encoder_output: EncoderOutput, cache: Any = None) -> Tensor:
        """Return the decoder's last hidden states for `input_ids`, which has the rows of `encoder_output`."""

    @classmethod
    def get_default_options(cls, processor: Any, is_base_model: bool) -> dict[str, Any]:
        return {"prompt": cls.default_prompt}

    @property
    def layout(self) -> Layout:
        config = self.pretrained.config.text_config
        return Layout(self.kind, config.vocab_size, *[config.hidden_size] * 3)

    def forward(self, batch: Seq2SeqBatch) -> Pathways:
        encoder_output, decoder_inputs = self._encode_with_images(batch), batch["decoder_inputs"]
        assert decoder_inputs is not None
        joint = self._compute_branch(encoder_output.select(batch["prompt_indices"]), decoder_inputs)
        pathways = create_pathways(joint, self.pretrained.compute_logits, batch["labels"], len(batch["prompt_indices"]))
        with torch.set_grad_enabled(torch.is_grad_enabled() and batch["unimodal_gradient"]):
            if (vision_indices := batch["vision_prompt_indices"]) is not None:
                pathways.vision_branch = self._compute_branch(encoder_output.select(vision_indices), decoder_inputs)
            if question_inputs := batch["question_only_inputs"]:
                pathways.question_branch = self._compute_branch(self.run_encoder(question_inputs, None), decoder_inputs)
        return pathways

    def generate_answers(self, batch: Seq2SeqBatch, scorer: Scorer) -> AnswersAndMetrics:
        encoder_output, cache = self._encode_with_images(batch), EncoderDecoderCache(DynamicCache(), DynamicCache())
        collator, stop_token_id = self.collator, self.collator.prompt.stop_token_id
        active_indices = torch.arange(len(batch["prompt_indices"]), device=self.device)

        def run_step(token_ids: Tensor) -> Tensor:
            # Finished answers are removed from the batch, so that one long answer does not slow down all.
            nonlocal encoder_output, active_indices
            kept_rows = (token_ids[active_indices] != stop_token_id).nonzero()[:, 0]
            if len(kept_rows) < len(active_indices):
                encoder_output, active_indices = encoder_output.select(kept_rows), active_indices[kept_rows]
                cache.batch_select_indices(kept_rows)
            states = self.run_decoder(token_ids[active_indices, None], encoder_output, cache)[:, 0]
            return states.new_zeros(len(token_ids), states.shape[-1]).index_put((active_indices,), states)

        return decode_greedily(
            run_step(torch.full_like(batch["prompt_indices"], collator.start_token_id)),
            run_step,
            self.pretrained.compute_logits,
            collator.prompt.decode,
            [stop_token_id],
            min(collator.max_answer_length, collator.max_sequence_length or collator.max_answer_length),
            scorer,
        )

    def _encode_with_images(self, batch: Seq2SeqBatch) -> EncoderOutput:
        images = self.image_encoder.encode(batch["images"], self.device)
        return self.run_encoder(batch["multimodal_inputs"], torch.stack([image["features"] for image in images]))

    def _compute_branch(self, encoder_output: EncoderOutput, decoder_inputs: PaddedTokens) -> Branch:
        states = self.run_decoder(decoder_inputs["input_ids"], encoder_output)[decoder_inputs["attention_mask"].bool()]
        return Branch(states.float(), self.pretrained.compute_logits(states))
