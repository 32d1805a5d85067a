"""Collators for classifiers, one for each kind of input."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from hf_debias.data.examples import ImageGroup, VQAExample
from hf_debias.data.priors.answers import normalize_answer
from hf_debias.features.image_encoder import ImageLoader
from hf_debias.features.region_loader import RegionLoader
from hf_debias.pathways import Needs
from hf_debias.processing.batches import (
    ClassifierBatch,
    ClassLabels,
    PaddedTokens,
    TokenImageInputs,
    TokenRegionInputs,
    WordRegionInputs,
)
from hf_debias.processing.collator import AVERAGE_BYTES_PER_TOKEN, Collator
from hf_debias.processing.plain_prompt import PlainPrompt, pad_token_ids
from hf_debias.processing.vocabularies import WordVocabulary

SPECIAL_TOKEN_COUNT = 2
# Of 36 regions, which pass through about half as many layers as the tokens.
REGION_COST_IN_TOKENS = 18


class ClassifierCollator[Inputs](Collator[ClassifierBatch[Inputs]]):
    """Adds class labels and soft targets to the inputs that a subclass builds.

    Args:
        answers: The answer of each class.
    """

    def __init__(self, answers: Sequence[str]) -> None:
        self.label_ids = {answer: index for index, answer in enumerate(answers)}

    @abstractmethod
    def collate_inputs(self, groups: Sequence[ImageGroup], examples: list[VQAExample]) -> Inputs:
        """Return the inputs for `groups`, whose concatenation is `examples`."""

    def __call__(self, groups: Sequence[ImageGroup], needs: Needs, with_labels: bool) -> ClassifierBatch[Inputs]:
        examples = [example for group in groups for example in group]
        labels = self._collate_labels(examples) if with_labels else None
        return {"inputs": self.collate_inputs(groups, examples), "labels": labels, "needs": needs}

    def encode_answers(self, answers: Sequence[str]) -> list[list[int]]:
        return [[self.label_ids[answer]] if answer in self.label_ids else [] for answer in answers]

    def find_unreachable_answers(self, answers: Sequence[str]) -> set[str]:
        reachable_answers = set(map(normalize_answer, self.label_ids))
        return {answer for answer in answers if normalize_answer(answer) not in reachable_answers}

    def estimate_token_count(self, example: VQAExample) -> int:
        return SPECIAL_TOKEN_COUNT + len(example.text.encode()) // AVERAGE_BYTES_PER_TOKEN

    def _collate_labels(self, examples: list[VQAExample]) -> ClassLabels:
        scores = torch.zeros(len(examples), len(self.label_ids)).numpy()
        for index, example in enumerate(examples):
            for answer, score in example.answer_scores.items():
                if answer in self.label_ids:
                    scores[index, self.label_ids[answer]] = score
        # If the main answer has no class, the label is the highest-scoring class. Without any score, the loss is 0.
        pairs = zip(examples, scores.argmax(-1).tolist(), strict=True)
        label_ids = [self.label_ids.get(example.answer or "", fallback_id) for example, fallback_id in pairs]
        return {"label_ids": torch.tensor(label_ids), "scores": torch.from_numpy(scores)}

    def _tokenize(self, prompt: PlainPrompt, examples: list[VQAExample]) -> PaddedTokens:
        token_ids = prompt.encode_text_prompts([example.text for example in examples])
        self._check_length(max(map(len, token_ids)), examples)
        return pad_token_ids(token_ids)


class WordRegionCollator(ClassifierCollator[WordRegionInputs]):
    """Collates word ids and region features.

    Args:
        answers: The answer of each class.
        words: The question vocabulary.
        region_loader: Provides the regions.
    """

    def __init__(self, answers: Sequence[str], words: WordVocabulary, region_loader: RegionLoader) -> None:
        super().__init__(answers)
        self.words, self.region_loader = words, region_loader

    def collate_inputs(self, groups: Sequence[ImageGroup], examples: list[VQAExample]) -> WordRegionInputs:
        index_by_text: dict[str, int] = {}  # a text that recurs is encoded once
        text_indices = [index_by_text.setdefault(example.text, len(index_by_text)) for example in examples]
        return {
            "regions": self.region_loader(examples),
            "word_ids": self.words.encode(list(index_by_text)),
            "text_indices": torch.tensor(text_indices),
        }

    def estimate_token_count(self, example: VQAExample) -> int:
        return 0  # these models are small enough to run a step in one micro-batch


class TokenRegionCollator(ClassifierCollator[TokenRegionInputs]):
    """Collates token ids and region features.

    Args:
        answers: The answer of each class.
        prompt: Converts text to token ids.
        region_loader: Provides the regions.
        max_sequence_length: The model's limit on a question.
    """

    def __init__(
        self, answers: Sequence[str], prompt: PlainPrompt, region_loader: RegionLoader, max_sequence_length: int
    ) -> None:
        super().__init__(answers)
        self.prompt, self.region_loader, self.max_sequence_length = prompt, region_loader, max_sequence_length

    def collate_inputs(self, groups: Sequence[ImageGroup], examples: list[VQAExample]) -> TokenRegionInputs:
        return {"regions": self.region_loader(examples), "tokens": self._tokenize(self.prompt, examples)}

    def estimate_token_count(self, example: VQAExample) -> int:
        return super().estimate_token_count(example) + REGION_COST_IN_TOKENS


class TokenImageCollator(ClassifierCollator[TokenImageInputs]):
    """Collates token ids, and one image for each group.

    Args:
        answers: The answer of each class.
        prompt: Converts text to token ids.
        image_loader: Prepares the images.
        image_token_count: An image's cost in tokens.
        max_sequence_length: The model's limit on a question, if it has one.
    """

    def __init__(
        self,
        answers: Sequence[str],
        prompt: PlainPrompt,
        image_loader: ImageLoader,
        image_token_count: int,
        max_sequence_length: int | None,
    ) -> None:
        super().__init__(answers)
        self.prompt, self.image_loader = prompt, image_loader
        self.image_token_count, self.max_sequence_length = image_token_count, max_sequence_length

    def collate_inputs(self, groups: Sequence[ImageGroup], examples: list[VQAExample]) -> TokenImageInputs:
        question_masks = [torch.ones(len(group), dtype=torch.bool) for group in groups]
        return {
            "images": [self.image_loader(group[0].image) for group in groups],
            "tokens": self._tokenize(self.prompt, examples),
            "question_mask": pad_sequence(question_masks, batch_first=True),
        }
