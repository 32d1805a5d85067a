"""Collates prompts and answers for encoder-decoder models."""

from collections.abc import Callable, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from hf_debias.data.examples import ImageGroup
from hf_debias.features.image_encoder import ImageLoader
from hf_debias.pathways import Needs
from hf_debias.processing.batches import EncoderInputs, Seq2SeqBatch
from hf_debias.processing.collator import GenerativeCollator, create_token_labels
from hf_debias.processing.plain_prompt import PlainPrompt, pad_token_ids

PromptsByImage = list[list[list[int]]]


def pack_prompts_by_image(prompts: PromptsByImage) -> EncoderInputs:
    """Concatenate each image's prompts in one row, so that the image's keys and values are projected once.

    Args:
        prompts: For each image, the token ids of each of its prompts.

    Returns:
        Inputs with `segment_ids` and `position_ids`.
    """
    lengths = [torch.tensor([len(prompt) for prompt in group]) for group in prompts]
    position_ids = [torch.cat([torch.arange(len(prompt)) for prompt in group]) for group in prompts]
    rows = [[token_id for prompt in group for token_id in prompt] for group in prompts]
    return {
        "input_ids": pad_token_ids(rows)["input_ids"],
        "attention_mask": pad_token_ids([prompt for group in prompts for prompt in group])["attention_mask"],
        "segment_ids": pad_sequence(list(map(torch.repeat_interleave, lengths)), batch_first=True, padding_value=-1),
        "position_ids": pad_sequence(position_ids, batch_first=True),
    }


def pad_prompts(prompts: PromptsByImage) -> EncoderInputs:
    """Put each prompt in its own row.

    Args:
        prompts: For each image, the token ids of each of its prompts.

    Returns:
        Inputs with `image_indices`.
    """
    image_indices = torch.repeat_interleave(torch.tensor([len(group) for group in prompts]))
    return {**pad_token_ids([prompt for group in prompts for prompt in group]), "image_indices": image_indices}


class Seq2SeqCollator(GenerativeCollator[Seq2SeqBatch, PlainPrompt]):
    """Builds the encoder's and the decoder's inputs.

    Args:
        prompt: Converts text to token ids.
        image_loader: Prepares the images.
        max_new_tokens: The limit on a generated answer.
        start_token_id: The decoder's first input.
        build_encoder_inputs: `pack_prompts_by_image` or `pad_prompts`.
        shared_image_token_count: An image's cost in tokens, if its questions share it.
        repeated_image_token_count: An image's tokens, if each of its questions repeats them.
        max_sequence_length: The model's limit on a sequence, if it has one.
    """

    def __init__(
        self,
        prompt: PlainPrompt,
        image_loader: ImageLoader,
        max_new_tokens: int | None,
        start_token_id: int,
        build_encoder_inputs: Callable[[PromptsByImage], EncoderInputs],
        shared_image_token_count: int = 0,
        repeated_image_token_count: int = 0,
        max_sequence_length: int | None = None,
    ) -> None:
        prompt_token_count = len(prompt.encode_text_prompts([""])[0]) + repeated_image_token_count
        token_counts = prompt_token_count, shared_image_token_count
        super().__init__(prompt, image_loader, max_new_tokens, *token_counts, max_sequence_length)
        self.start_token_id, self.build_encoder_inputs = start_token_id, build_encoder_inputs

    def __call__(self, groups: Sequence[ImageGroup], needs: Needs, with_labels: bool) -> Seq2SeqBatch:
        examples = [example for group in groups for example in group]
        # The vision branch reads one empty question for each image, after the image's other questions.
        with_vision = with_labels and needs.vision
        texts = ([example.text for example in group] + [""] * with_vision for group in groups)
        prompts = list(map(self.prompt.encode_text_prompts, texts))
        self._check_length(max(len(prompt) for group in prompts for prompt in group), examples)
        prompt_indices = torch.arange(sum(map(len, prompts))).split([len(group) for group in prompts])
        indices_and_sizes = list(zip(prompt_indices, map(len, groups), strict=True))
        batch: Seq2SeqBatch = {
            "images": [self.image_loader(group[0].image) for group in groups],
            "multimodal_inputs": self.build_encoder_inputs(prompts),
            "prompt_indices": torch.cat([indices[:size] for indices, size in indices_and_sizes]),
            "labels": None,
            "decoder_inputs": None,
            "vision_prompt_indices": None,
            "question_only_inputs": None,
            "unimodal_gradient": needs.unimodal_gradient,
        }
        if with_labels:
            answer_ids = self.encode_answers([example.answer or "" for example in examples])
            self._check_length(max(map(len, answer_ids)), examples)
            batch["labels"] = create_token_labels(answer_ids)
            batch["decoder_inputs"] = pad_token_ids([[self.start_token_id, *ids[:-1]] for ids in answer_ids])
        if with_vision:
            batch["vision_prompt_indices"] = torch.cat(
                [indices[-1].repeat(size) for indices, size in indices_and_sizes]
            )
        if with_labels and needs.question:
            question_prompts = [group[:-1] for group in prompts] if with_vision else prompts
            batch["question_only_inputs"] = self.build_encoder_inputs(question_prompts)
        return batch
