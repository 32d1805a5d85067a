"""Token ids for models that have no chat template."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from hf_debias.processing.batches import PaddedTokens
from hf_debias.processing.prompt import QUESTION_PLACEHOLDER, Prompt


class PlainPrompt(Prompt):
    """Encodes prompts for a model that reads its image before any text.

    Args:
        tokenizer: The model's tokenizer.
        prompt: The text to encode, containing `{question}`.
        stop_token_id: The id that ends an answer.
        is_decoder_only: Whether the answer continues the prompt's sequence, after a space.
    """

    def __init__(
        self, tokenizer: Any, prompt: str = QUESTION_PLACEHOLDER, stop_token_id: int = 0, is_decoder_only: bool = False
    ) -> None:
        super().__init__(tokenizer, prompt)
        self.stop_token_id = stop_token_id
        if is_decoder_only:
            self.answer_context, self.answer_prefix = self.format_question("?"), " "

    def encode_text_prompts(self, questions: Sequence[str]) -> list[list[int]]:
        texts = [self.format_question(self.escape(question)) for question in questions]
        return self.tokenizer(texts, verbose=False)["input_ids"]

    def encode_multimodal_prompts(self, questions: Sequence[str], image_span: list[int]) -> list[list[int]]:
        return [image_span + prompt for prompt in self.encode_text_prompts(questions)]


def pad_token_ids(sequences: Sequence[Sequence[int]]) -> PaddedTokens:
    """Pad sequences on the right, regardless of the tokenizer's `padding_side`.

    Args:
        sequences: The token ids of each sequence.

    Returns:
        The ids and their attention mask.
    """
    tensors = list(map(torch.tensor, sequences))
    return {
        "input_ids": pad_sequence(tensors, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tensors)), batch_first=True),
    }
