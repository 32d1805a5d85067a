"""Answer normalization for user data, and the main answer of each question."""

import re
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from hf_debias.data.schema import get_arrow_column
from hf_debias.data.text import fold_text

_BLOCK_ROW_COUNT = 1024  # The references of one block fit in the CPU cache while they are sorted.
_LOW_32_BITS = 2**32 - 1
_TRAILING_PUNCTUATION = ".。।۔։። "
_NUMBER = re.compile(r"[-+−]?(\d[\d,]*(\.\d+)?|\.\d+)")
_NUMBER_WORDS = {"zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"}


@lru_cache(maxsize=1 << 18)
def normalize_answer(text: str) -> str:
    """Normalize Unicode form, case, whitespace and a trailing period, and nothing else: "-5" differs from "5".

    Args:
        text: A reference or predicted answer.

    Returns:
        The form in which answers are compared.
    """
    folded = fold_text(text)
    return folded.rstrip(_TRAILING_PUNCTUATION) or folded


def get_main_answers(table: Dataset) -> list[str]:
    """Select each row's most frequent normalized reference. Vectorized, because VQA v2 has 4.4 million references.

    Args:
        table: A question table.

    Returns:
        One answer per row: the alphabetically first on a tie, and "" for a row without references.
    """
    references = get_arrow_column(table, "answers").combine_chunks()
    encoded_references = pc.list_flatten(references).dictionary_encode()
    normalized_answers = list(map(normalize_answer, encoded_references.dictionary.to_numpy(zero_copy_only=False)))
    # Reverse order makes the highest code win a tie, and reserves code 0 for rows without references.
    vocabulary = ["", *sorted(set(normalized_answers), reverse=True)]
    code_by_answer = {answer: code for code, answer in enumerate(vocabulary)}
    codes = np.array([code_by_answer[answer] for answer in normalized_answers], dtype=np.int64)
    row_indices, form_indices = pc.list_parent_indices(references).to_numpy(), encoded_references.indices.to_numpy()
    best_keys = np.zeros(len(table), dtype=np.int64)
    block_boundaries = np.searchsorted(row_indices, range(0, len(table) + _BLOCK_ROW_COUNT, _BLOCK_ROW_COUNT))
    for start, end in pairwise(block_boundaries):
        pairs, vote_counts = np.unique(
            row_indices[start:end] << 32 | codes[form_indices[start:end]], return_counts=True
        )
        np.maximum.at(best_keys, pairs >> 32, vote_counts << 32 | pairs & _LOW_32_BITS)
    return np.array(vocabulary, dtype=object)[best_keys & _LOW_32_BITS].tolist()


def get_most_frequent_forms(table: Dataset) -> dict[str, str]:
    """Select a surface form for each answer.

    Args:
        table: A question table.

    Returns:
        For each normalized answer, its most frequent form among the references.
    """
    form_counts = pc.value_counts(pc.list_flatten(get_arrow_column(table, "answers")))
    sorted_counts = form_counts.take(
        pc.sort_indices(form_counts, sort_keys=[("counts", "descending"), ("values", "ascending")])
    )
    surface_forms: dict[str, str] = {}
    for answer in sorted_counts.field("values").to_numpy(zero_copy_only=False):
        surface_forms.setdefault(normalize_answer(answer), answer)
    return surface_forms


def get_answer_type(answer: str) -> str:
    """Classify an answer into the three VQA answer types.

    Args:
        answer: An answer, which need not be normalized.

    Returns:
        "yes/no", "number" or "other".
    """
    answer = normalize_answer(answer)
    if answer in ("yes", "no"):
        return "yes/no"
    return "number" if answer in _NUMBER_WORDS or _NUMBER.fullmatch(answer) else "other"
