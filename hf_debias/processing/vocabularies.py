"""A classifier's answers and question words, which come from its training data."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_debias.data.examples import VQAExample
from hf_debias.data.text import split_words
from hf_debias.errors import UserError
from hf_debias.serialization.model_files import ANSWERS_FILE, FREQUENT_ENTRIES_FILE, WORDS_FILE
from hf_debias.serialization.records import check_keys
from hf_debias.serialization.weights import read_saved_json

PADDING_ID, UNKNOWN_ID = 0, 1
SPECIAL_ID_COUNT = 2


class WordVocabulary:
    """Maps question words to ids, for a model that is trained from scratch.

    Args:
        words: The words, whose ids follow the special ids in this order.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.word_ids = {word: index for index, word in enumerate(words, start=SPECIAL_ID_COUNT)}

    @classmethod
    def fit(cls, questions: Iterable[str]) -> WordVocabulary:
        """Return the vocabulary of all words in `questions`."""
        return cls(sorted({word for question in set(questions) for word in split_words(question)}))

    def __len__(self) -> int:
        return len(self.words) + SPECIAL_ID_COUNT

    def encode(self, questions: Sequence[str]) -> Tensor:
        """Return the word ids of `questions`, padded on the right, with shape [Q, longest question]."""
        sequences = [[self.word_ids.get(word, UNKNOWN_ID) for word in split_words(text)] for text in questions]
        tensors = [torch.tensor(ids or [UNKNOWN_ID]) for ids in sequences]
        return pad_sequence(tensors, batch_first=True, padding_value=PADDING_ID)


class ClassifierVocabularies:
    """The training text that a classifier saves.

    Args:
        answers: The answer of each class.
        words: The question words, if the model has no tokenizer.

    Attributes:
        frequent_entries: By vocabulary, the entries that may be uploaded. Without a record, all are withheld.
    """

    def __init__(self, answers: Sequence[str], words: WordVocabulary | None = None) -> None:
        self.answers, self.words = answers, words
        self.frequent_entries: dict[str, set[str]] = {"words": set(), "answers": set()}

    @classmethod
    def fit(cls, examples: Sequence[VQAExample], max_answers: int, with_words: bool = False) -> ClassifierVocabularies:
        """Build the vocabularies of a training set.

        Args:
            examples: The labeled examples.
            max_answers: The maximum number of classes.
            with_words: Whether to build a word vocabulary.

        Returns:
            Vocabularies whose classes are the most frequent main answers, in descending order of frequency.
        """
        counts = Counter(example.answer or "" for example in examples)
        if len(counts) < 2:
            raise UserError("A classifier needs at least two different answers in the training data.")
        answers = sorted(counts, key=lambda answer: (-counts[answer], answer))[:max_answers]
        return cls(answers, WordVocabulary.fit(example.text for example in examples) if with_words else None)

    @classmethod
    def load(cls, directory: Path, with_words: bool = False) -> ClassifierVocabularies:
        """Return the vocabularies that `save` wrote to `directory`, including the words if `with_words` is set."""
        words = WordVocabulary(read_saved_json(directory / WORDS_FILE)) if with_words else None
        vocabularies = cls(read_saved_json(directory / ANSWERS_FILE), words)
        if (path := directory / FREQUENT_ENTRIES_FILE).exists():
            check_keys(recorded_entries := read_saved_json(path), vocabularies.frequent_entries, path)
            vocabularies.frequent_entries |= {name: set(entries) for name, entries in recorded_entries.items()}
        return vocabularies

    def save(self, directory: Path) -> None:
        """Write the vocabularies to `directory`."""
        (directory / ANSWERS_FILE).write_text(json.dumps(self.answers))
        if self.words:
            (directory / WORDS_FILE).write_text(json.dumps(self.words.words))
        frequent_entries = {name: sorted(entries) for name, entries in self.frequent_entries.items()}
        (directory / FREQUENT_ENTRIES_FILE).write_text(json.dumps(frequent_entries))

    def get_entries(self) -> dict[str, Sequence[str]]:
        """Return the entries of each vocabulary, by name."""
        return ({"words": self.words.words} if self.words else {}) | {"answers": self.answers}
