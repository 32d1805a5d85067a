"""Text normalization and word splitting for any script."""

import unicodedata
from collections.abc import Sequence

import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LETTERS = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+"
_WORD = regex.compile(rf"{_LETTERS}|[{_UNSPACED}--\p{{P}}]\p{{M}}*", regex.VERSION1)
_SPACE_IN_UNSPACED_SCRIPT = regex.compile(rf"(?<={_UNSPACED}) | (?={_UNSPACED})")


def fold_text(text: str) -> str:
    """Normalize text for comparison.

    Args:
        text: Text in any script.

    Returns:
        The text in NFKC form, case-folded, with whitespace collapsed, or removed next to an unspaced script.
    """
    if text.isascii():
        return " ".join(text.lower().split())
    # Case folding can decompose characters, so NFKC is applied again afterwards.
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text.replace("\u200b", " ")).casefold())
    return unicodedata.normalize("NFKC", _SPACE_IN_UNSPACED_SCRIPT.sub("", " ".join(folded.split())))


def split_words(text: str) -> list[str]:
    """Split text into case-folded words without punctuation.

    Args:
        text: Text in any script.

    Returns:
        The words. In scripts written without spaces, each character is a word.
    """
    return _WORD.findall(fold_text(text))


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Measure the common prefix of two sequences.

    Args:
        first: A string or a list of tokens.
        second: The sequence to compare it with.

    Returns:
        The number of leading items that are equal.
    """
    mismatch_indices = (
        index
        for index, (first_item, second_item) in enumerate(zip(first, second, strict=False))
        if first_item != second_item
    )
    return next(mismatch_indices, min(len(first), len(second)))
