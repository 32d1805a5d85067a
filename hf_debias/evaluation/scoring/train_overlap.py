"""Detects the questions that a model was trained on, from digests that do not contain their text."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import xxhash
from datasets import Dataset

from hf_debias.data import convert_to_table, get_column
from hf_debias.data.images.identity import get_content_digest, is_same_image
from hf_debias.data.images.paths import NO_IMAGE_ID_PREFIX
from hf_debias.data.text import fold_text


class _QuestionKey(NamedTuple):
    """The digests of one row. Saved models store them joined by ".", in this order."""

    question: str
    question_id: str
    image_id: str
    image_content: str  # empty if there is no image file, as with region features


def question_keys(table: Dataset) -> list[str]:
    """Compute the keys that identify training questions, for `evaluate_vqa(trained_questions=...)`.

    Args:
        table: The training set, or any other input of `convert_to_table`.

    Returns:
        One short digest per row, of its question text, question id and image.
    """
    table, hash_image = convert_to_table(table), cache(_hash_image_file)
    return [
        ".".join(
            _QuestionKey(_hash_question(question), _hash_text(str(question_id)), _hash_text(image_id), hash_image(path))
        )
        for question, question_id, image_id, path in _iterate_rows(table)
    ]


def compute_candidate_keys(train_table: Dataset, table: Dataset, ids_are_row_indices: bool) -> list[str]:
    """Compute `question_keys` only for the training rows that may be in `table`, to avoid reading other images.

    Args:
        train_table: The training set.
        table: The questions to score.
        ids_are_row_indices: Whether the question ids of `table` are row indices.

    Returns:
        The keys of the candidate rows of `train_table`.
    """

    def iterate_lookup_keys(source_table: Dataset) -> Iterable[tuple[Any, ...]]:
        for question, question_id, image_id, _ in _iterate_rows(source_table):
            text = fold_text(question)
            yield (text,) if ids_are_row_indices else (str(question_id), (text, image_id))

    test_keys = set().union(*iterate_lookup_keys(table))
    indices = [index for index, keys in enumerate(iterate_lookup_keys(train_table)) if not test_keys.isdisjoint(keys)]
    return question_keys(train_table.select(indices)) if indices else []


def find_trained_rows(table: Dataset, keys: Iterable[str], ids_are_row_indices: bool) -> tuple[np.ndarray, np.ndarray]:
    """Match the rows of a table against training questions.

    The question text, question id and image must all match, because a benchmark counts the same question under two
    ids as two questions.

    Args:
        table: The questions to score.
        keys: The `question_keys` of the training set.
        ids_are_row_indices: Whether the question ids of `table` are row indices. Those are not comparable across files,
            so only the question text and the image's bytes are matched.

    Returns:
        Two masks: the rows that are training questions, and the other rows that repeat one under a different id.
    """
    train_keys, hash_image = [_QuestionKey(*key.split(".")) for key in keys], cache(_hash_image_file)
    is_trained, is_repeated = np.zeros((2, len(table)), dtype=bool)
    if not train_keys:
        return is_trained, is_repeated
    # A model that was trained on several datasets can have several keys with the same id.
    keys_by_question_id, keys_by_image_id = defaultdict(list), defaultdict(list)
    for key in train_keys:
        keys_by_question_id[key.question, key.question_id].append(key)
        keys_by_image_id[key.question, key.image_id].append(key)
    content_pairs = {(key.question, key.image_content) for key in train_keys if key.image_content}
    question_hashes = {question_hash for question_hash, _ in content_pairs}
    for index, (question, question_id, image_id, path) in enumerate(_iterate_rows(table)):
        question_hash = _hash_question(question)
        if ids_are_row_indices:
            is_trained[index] = question_hash in question_hashes and (question_hash, hash_image(path)) in content_pairs
        elif matches := keys_by_question_id.get((question_hash, _hash_text(str(question_id)))):
            is_trained[index] = any(_has_same_image(key, hash_image(path), image_id) for key in matches)
        if image_id.startswith(NO_IMAGE_ID_PREFIX):  # a placeholder that is derived from the row index
            continue
        if matches := keys_by_image_id.get((question_hash, _hash_text(image_id))):
            is_repeated[index] = any(_has_same_image(key, hash_image(path), image_id) for key in matches)
    return is_trained, is_repeated & ~is_trained


def are_row_indices(question_ids: Collection[Any]) -> bool:
    """Detect the default ids of a file without an id column.

    Args:
        question_ids: All question ids of one file.

    Returns:
        Whether they are the integers from 0 to `len(question_ids) - 1`.
    """
    return set(question_ids) == set(range(len(question_ids)))


def _has_same_image(key: _QuestionKey, content_hash: str, image_id: str) -> bool:
    return is_same_image(key.image_content, key.image_id, content_hash, _hash_text(image_id))


def _iterate_rows(table: Dataset) -> Iterable[tuple[Any, ...]]:
    return zip(*(get_column(table, name) for name in ("question", "question_id", "image_id", "image")), strict=True)


def _hash_question(question: str) -> str:
    return _hash_text(fold_text(question))


def _hash_text(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())[:10]


def _hash_image_file(path: str | None) -> str:
    return get_content_digest(path)[:10]
