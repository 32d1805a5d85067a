"""The conversion between text and token ids that all pretrained backbones share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from hf_debias.errors import UserError, format_option

QUESTION_PLACEHOLDER = "{question}"
_ZERO_WIDTH_SPACE = "\u200b"


def split_prompt(prompt: str) -> tuple[str, str]:
    """Split a prompt at its placeholder.

    Args:
        prompt: Text that contains `{question}` once.

    Returns:
        The text before and after the question.
    """
    if prompt.count(QUESTION_PLACEHOLDER) != 1:
        raise UserError(
            f"{format_option('prompt')} must contain {QUESTION_PLACEHOLDER} exactly once, but it is {prompt!r}."
        )
    before, after = prompt.split(QUESTION_PLACEHOLDER)
    return before, after


class Prompt(ABC):
    """Encodes and decodes answers. Subclasses encode the questions.

    Args:
        tokenizer: The model's tokenizer.
        prompt: The user's turn, containing `{question}`.
        control_tokens: Strings to escape in users' text, in addition to the tokenizer's special tokens.

    Attributes:
        answer_context: The text that precedes an answer in the same sequence; empty for an encoder-decoder.
        answer_prefix: The text between `answer_context` and the answer.
        stop_token_id: The id that ends an answer.
    """

    answer_context = answer_prefix = ""
    stop_token_id: int

    def __init__(self, tokenizer: Any, prompt: str, control_tokens: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.before, self.after = split_prompt(prompt)
        special_tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        longest_first = sorted(special_tokens.union(control_tokens), key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._answer_ids: dict[str, list[int]] = {}

    def escape(self, text: str) -> str:
        """Insert a zero-width space into each control token in `text`, so that it is tokenized as text."""
        return self._control_pattern.sub(lambda match: match[0][0] + _ZERO_WIDTH_SPACE + match[0][1:], text)

    def format_question(self, question: str) -> str:
        """Return `question` inside the prompt, without repeating a part of the prompt that it already has."""
        before, after, stripped = self.before.strip(), self.after.strip(), question.strip()
        prefix = "" if before and stripped.startswith(before) else self.before
        suffix = "" if after and stripped.endswith(after) else self.after
        return prefix + question + suffix

    @abstractmethod
    def encode_text_prompts(self, questions: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each question's prompt, without an image."""

    @abstractmethod
    def encode_multimodal_prompts(self, questions: Sequence[str], image_span: list[int]) -> list[list[int]]:
        """Return the token ids of each question's prompt, on the image whose placeholder ids are `image_span`."""

    def encode_answers(self, answers: Sequence[str]) -> list[list[int]]:
        """Return each answer's token ids, followed by the stop token.

        They are the ids that follow the prompt when both are tokenized together. Tokenized alone, an answer can
        get other ids: a SentencePiece tokenizer prepends a space to the start of a text.
        """
        if new_answers := [answer for answer in dict.fromkeys(answers) if answer not in self._answer_ids]:
            texts = [self.answer_context + self.answer_prefix + self.escape(answer) for answer in new_answers]
            context_ids, *sequences = self._tokenize([self.answer_context, *texts])
            for answer, ids in zip(new_answers, sequences, strict=True):
                if ids[: len(context_ids)] != context_ids:
                    raise UserError(
                        f"The tokenizer merges the end of the prompt, {self.answer_context[-20:]!r}, with the answer "
                        f"{answer[:60]!r}, so the model could not generate that answer from the prompt. Remove the "
                        "trailing whitespace from the chat template's generation prompt."
                    )
                self._answer_ids[answer] = [*ids[len(context_ids) :], self.stop_token_id]
        return [self._answer_ids[answer].copy() for answer in answers]

    def encode_answers_without_context(self, answers: Sequence[str]) -> list[list[int]]:
        """Return the ids that checkpoints without a record of their answer ids were trained on."""
        sequences = self._tokenize([self.answer_prefix + self.escape(answer) for answer in answers])
        return [[*ids, self.stop_token_id] for ids in sequences]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of a generated answer's `token_ids`."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=True).replace(_ZERO_WIDTH_SPACE, "").strip()

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
