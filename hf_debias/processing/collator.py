"""The base classes of collators, which turn examples into a backbone's batches."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import torch

from hf_debias.data.examples import ImageGroup, VQAExample
from hf_debias.data.priors.answers import normalize_answer
from hf_debias.errors import UserError
from hf_debias.features.image_encoder import ImageLoader
from hf_debias.pathways import Needs
from hf_debias.processing.batches import TokenLabels
from hf_debias.processing.prompt import Prompt

logger = logging.getLogger(__name__)

AVERAGE_BYTES_PER_TOKEN = 4
DEFAULT_MAX_NEW_TOKENS = 32  # for a model that has no training answers
ANSWER_LENGTH_MARGIN = 8


class Collator[Batch](ABC):
    """Holds tokenizers and processors but no weights, and can be pickled for DataLoader workers.

    Attributes:
        image_token_count: An upper bound on the tokens that the questions of one image share.
        max_sequence_length: The model's limit on a sequence, if it has one.
    """

    image_token_count = 0
    max_sequence_length: int | None = None

    @abstractmethod
    def __call__(self, groups: Sequence[ImageGroup], needs: Needs, with_labels: bool) -> Batch:
        """Build a batch on the CPU.

        Args:
            groups: The examples, grouped by image. The batch keeps their order.
            needs: The branches that the objective reads.
            with_labels: Whether to include the answers.

        Returns:
            The batch.
        """

    @abstractmethod
    def encode_answers(self, answers: Sequence[str]) -> list[list[int]]:
        """Return each answer's token ids, or its one class; an empty list for an answer that has no class."""

    @abstractmethod
    def find_unreachable_answers(self, answers: Sequence[str]) -> set[str]:
        """Return those of `answers` that the model cannot output, whatever its weights."""

    @abstractmethod
    def estimate_token_count(self, example: VQAExample) -> int:
        """Return about how many tokens `example` adds to its image's. It sizes batches and never truncates."""

    def check_lengths(self, examples: Sequence[VQAExample]) -> None:
        """Raise `UserError` now if one of `examples` would exceed `max_sequence_length` during a run."""
        if not self.max_sequence_length:
            return
        for example in examples:
            # Only an example that would be too long at one token for each byte is tokenized.
            upper_bound = self.image_token_count + AVERAGE_BYTES_PER_TOKEN * self.estimate_token_count(example)
            if upper_bound > self.max_sequence_length:
                self([[example]], Needs(), with_labels=example.answer is not None)

    def _check_length(self, token_count: int, examples: Sequence[VQAExample]) -> None:
        """`token_count` is the length of the longest sequence that one of `examples` gives."""
        if self.max_sequence_length and token_count > self.max_sequence_length:
            longest = max(examples, key=self.estimate_token_count)
            raise UserError(
                f"The question {longest.text[:60]!r}, or its answer, takes {token_count:,} tokens, and the model "
                f"accepts at most {self.max_sequence_length:,}. Shorten it."
            )


class GenerativeCollator[Batch, PromptType: Prompt](Collator[Batch]):
    """The part of collation that all generators share.

    Args:
        prompt: Converts text to token ids.
        image_loader: Prepares the images.
        max_new_tokens: The limit on a generated answer; `None` takes it from the training answers.
        prompt_token_count: The tokens that the prompt adds to each question.
        image_token_count: See `Collator`.
        max_sequence_length: See `Collator`.
    """

    def __init__(
        self,
        prompt: PromptType,
        image_loader: ImageLoader,
        max_new_tokens: int | None,
        prompt_token_count: int,
        image_token_count: int,
        max_sequence_length: int | None,
    ) -> None:
        self.prompt, self.image_loader, self.max_new_tokens = prompt, image_loader, max_new_tokens
        self.prompt_token_count, self.image_token_count = prompt_token_count, image_token_count
        self.max_sequence_length = max_sequence_length

    @property
    def max_answer_length(self) -> int:
        """The maximum number of tokens to generate."""
        return self.max_new_tokens or DEFAULT_MAX_NEW_TOKENS

    def encode_answers(self, answers: Sequence[str]) -> list[list[int]]:
        return self.prompt.encode_answers(answers)

    def find_unreachable_answers(self, answers: Sequence[str]) -> set[str]:
        return set(self._find_altered_answers(answers, self.max_answer_length))

    def estimate_token_count(self, example: VQAExample) -> int:
        byte_count = len((example.text + (example.answer or "")).encode())
        return self.prompt_token_count + byte_count // AVERAGE_BYTES_PER_TOKEN

    def fit_answers(self, examples: Sequence[VQAExample], max_new_tokens: int | None) -> None:
        """Set the limit on generated answers, and check that the tokenizer can encode the training answers.

        Args:
            examples: The training examples.
            max_new_tokens: The limit; `None` keeps the current one, or else derives it from the longest answer.
        """
        counts = Counter(example.answer or "" for example in examples)
        self.max_new_tokens = max_new_tokens or self.max_new_tokens
        if not self.max_new_tokens:
            self.max_new_tokens = max(map(len, self.encode_answers(list(counts)))) + ANSWER_LENGTH_MARGIN
        # A tokenizer that drops accents, or lacks a script, can never produce some answers.
        if not (altered_answers := self._find_altered_answers(list(counts))):
            return
        affected_count, answer = (
            sum(map(counts.__getitem__, altered_answers)),
            max(altered_answers, key=counts.__getitem__),
        )
        message = (
            f"The model's tokenizer cannot encode the answers to {affected_count:,} of {counts.total():,} questions: "
            f"{answer[:60]!r} decodes to {altered_answers[answer][:60]!r}, which is scored as wrong. Change their "
            "spelling, or use a classifier or a model such as SmolVLM."
        )
        if 2 * affected_count > counts.total():
            raise UserError(message)
        logger.warning(message)

    def _find_altered_answers(self, answers: Sequence[str], max_tokens: int | None = None) -> dict[str, str]:
        """Map each answer that its first `max_tokens` tokens do not decode to, to what they decode to."""
        texts = [self.prompt.decode(token_ids[:-1][:max_tokens]) for token_ids in self.encode_answers(answers)]
        pairs = zip(answers, texts, strict=True)
        return {answer: text for answer, text in pairs if normalize_answer(answer) != normalize_answer(text)}


def create_token_labels(answer_ids: Sequence[Sequence[int]]) -> TokenLabels:
    """Flatten a batch's answers.

    Args:
        answer_ids: Each answer's token ids, ending with the stop token.

    Returns:
        One label for each token.
    """
    return {
        "token_ids": torch.tensor([token_id for ids in answer_ids for token_id in ids]),
        "question_indices": torch.tensor([index for index, ids in enumerate(answer_ids) for _ in ids]),
        "is_stop": torch.tensor([index == len(ids) - 1 for ids in answer_ids for index in range(len(ids))]),
    }
