"""The answer normalization of the official VQA evaluator (March 2021 version), including its bugs."""

import re
from functools import lru_cache

PUNCTUATION = frozenset(';/[]"{}()=+\\_-><@`,?!')
_COMMA_IN_NUMBER = re.compile(r"\d,\d", re.ASCII)
_PERIOD = re.compile(r"\.(?!\d)", re.ASCII)
# The evaluator passes a regex flag, whose value is 32, as the `count` argument of `sub`.
MAX_PERIODS_DELETED = 32

_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {"none": "0"} | {name: str(value) for value, name in enumerate(_NUMBER_NAMES)}

# Each of these is restored when exactly one of its apostrophes is missing.
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't mightn't've must've mustn't needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's
    someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
    there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
_WORD_REPLACEMENTS = {
    word[:position] + word[position + 1 :]: word
    for word in _CONTRACTIONS.split()
    for position, character in enumerate(word)
    if character == "'"
} | {"somebody'd": "somebodyd"}  # The evaluator's mapping has this entry reversed.


def normalize_whitespace(answer: str) -> str:
    """Apply the only normalization that the evaluator uses when a question's references are unanimous.

    Args:
        answer: A prediction or a reference.

    Returns:
        The stripped answer, with newlines and tabs replaced by spaces.
    """
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 18)
def normalize_submission_answer(answer: str) -> str:
    """Apply the evaluator's full normalization: punctuation, case, number words, articles and contractions.

    Submissions apply it in advance, because the evaluator scores "Yes" as 0 against ten references "yes".

    Args:
        answer: A prediction or a reference.

    Returns:
        The normalized answer.
    """
    return normalize_words(_remove_punctuation(normalize_whitespace(answer)))


def normalize_words(text: str) -> str:
    """Apply the evaluator's word-level normalization.

    Args:
        text: An answer whose punctuation is already normalized.

    Returns:
        The text in lowercase, with digits for number words, contractions restored and articles removed.
    """
    words = (_DIGITS.get(word, word) for word in text.lower().split())
    return " ".join(_WORD_REPLACEMENTS.get(word, word) for word in words if word not in _ARTICLES)


def _remove_punctuation(text: str) -> str:
    if PUNCTUATION.isdisjoint(text) and "." not in text:
        return text
    has_comma_in_number = _COMMA_IN_NUMBER.search(text)
    replacements = {
        ord(character): "" if has_comma_in_number or f"{character} " in text or f" {character}" in text else " "
        for character in PUNCTUATION.intersection(text)
    }
    return _PERIOD.sub("", text.translate(replacements), count=MAX_PERIODS_DELETED)
