"""Withholds from an upload the words and answers that occur with only a few training images."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from safetensors.torch import load, save

from hf_debias.data import get_column
from hf_debias.data.priors.answers import get_main_answers, normalize_answer
from hf_debias.data.text import split_words
from hf_debias.processing.vocabularies import SPECIAL_ID_COUNT, ClassifierVocabularies
from hf_debias.serialization.model_files import ANSWERS_FILE, FULL_WEIGHTS_FILE, WORDS_FILE

MIN_CLUSTER_COUNT = 5
WITHHELD_ANSWER = "[withheld answer {index}]"


def find_frequent_entries(
    texts: Iterable[str], cluster_ids: Iterable[str], split_text: Callable[[str], Iterable[str]]
) -> set[str]:
    """Find the vocabulary entries that occur in at least `MIN_CLUSTER_COUNT` distinct clusters.

    Args:
        texts: The text of each training row.
        cluster_ids: The result of `compute_cluster_ids`. Rows that share an image or a group count once.
        split_text: Returns the entries of one text.

    Returns:
        The frequent entries.
    """
    # Each set stops growing at the threshold, which bounds the memory by the number of texts and entries.
    clusters_by_text: dict[str, set[str]] = defaultdict(set)
    for text, cluster_id in zip(texts, cluster_ids, strict=True):
        if len(clusters_by_text[text]) < MIN_CLUSTER_COUNT:
            clusters_by_text[text].add(cluster_id)
    clusters_by_entry: dict[str, set[str]] = defaultdict(set)
    for text, clusters in clusters_by_text.items():
        for entry in split_text(text):
            if len(clusters_by_entry[entry]) < MIN_CLUSTER_COUNT:
                clusters_by_entry[entry] |= clusters
    return {entry for entry, clusters in clusters_by_entry.items() if len(clusters) >= MIN_CLUSTER_COUNT}


def record_frequent_entries(vocabularies: ClassifierVocabularies, table: Any, cluster_ids: Sequence[str]) -> None:
    """Add the entries that are frequent in a training split to those that earlier runs recorded.

    Counts are not summed over runs, because two runs can share images.

    Args:
        vocabularies: The model's vocabularies, whose `frequent_entries` are updated.
        table: The training split.
        cluster_ids: The result of `compute_cluster_ids`.
    """
    answers = find_frequent_entries(get_main_answers(table), cluster_ids, lambda answer: [answer])
    vocabularies.frequent_entries["answers"] |= {
        answer for answer in vocabularies.answers if normalize_answer(answer) in answers
    }
    if vocabularies.words:
        words = find_frequent_entries(get_column(table, "question"), cluster_ids, split_words)
        vocabularies.frequent_entries["words"] |= words & vocabularies.words.word_ids.keys()


def find_rare_entries(vocabularies: ClassifierVocabularies) -> dict[str, set[str]]:
    """Find the entries that are not recorded as frequent, apart from placeholders.

    Args:
        vocabularies: The model's vocabularies.

    Returns:
        The entries, by vocabulary.
    """
    placeholders = {WITHHELD_ANSWER.format(index=index) for index in range(len(vocabularies.answers))}
    return {
        name: set(entries) - vocabularies.frequent_entries[name] - placeholders
        for name, entries in vocabularies.get_entries().items()
    }


def withhold_rare_entries(vocabularies: ClassifierVocabularies, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Build replacements for the saved files that contain rare entries.

    A rare answer keeps its class under a placeholder, since every score and gate depends on all the classes.

    Args:
        vocabularies: The model's vocabularies.
        files: The content of each saved file, by name.

    Returns:
        The new content of the files that change.
    """
    answers = [
        answer if answer in vocabularies.frequent_entries["answers"] else WITHHELD_ANSWER.format(index=index)
        for index, answer in enumerate(vocabularies.answers)
    ]
    replacements = {ANSWERS_FILE: json.dumps(answers).encode()}
    if vocabularies.words:
        # A rare word's embedding is removed too: its nearest neighbor in `word_embeddings` would identify the word.
        words = [word for word in vocabularies.words.words if word in vocabularies.frequent_entries["words"]]
        weights = load(files[FULL_WEIGHTS_FILE])
        row_indices = [*range(SPECIAL_ID_COUNT), *(vocabularies.words.word_ids[word] for word in words)]
        weights["embedding.weight"] = weights["embedding.weight"][row_indices]
        replacements |= {WORDS_FILE: json.dumps(words).encode(), FULL_WEIGHTS_FILE: save(weights)}
    return replacements
