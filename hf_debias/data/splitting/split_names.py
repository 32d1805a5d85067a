"""Recognition of the spellings of train, validation and test."""

import re

from hf_debias.data.text import fold_text

_SPLIT_PATTERNS = {
    "test-dev": r"test[-_ ]?dev",
    "train": r"train(ing)?",
    "validation": r"val(id(ation)?)?|dev",
    "test": r"test(ing)?",
}
_SUFFIX = r"([-_ ]?(set|split|data))?"


def normalize_split_name(name: str) -> str | None:
    """Convert a split name to its canonical form, such as "Val" or "val2014" to "validation".

    Args:
        name: The text, which must match in full.

    Returns:
        "train", "validation", "test" or "test-dev", or `None` if `name` is none of these.
    """
    name = fold_text(name).rstrip(".")
    return next(
        (split for split, pattern in _SPLIT_PATTERNS.items() if re.fullmatch(rf"({pattern}){_SUFFIX}(\d{{4}})?", name)),
        None,
    )


def find_split_names(name: str) -> set[str]:
    """Find the split names that occur as words in a text.

    Args:
        name: A file name or a path.

    Returns:
        The canonical names.
    """
    name, splits = name.lower(), set()
    for split, pattern in _SPLIT_PATTERNS.items():
        name, match_count = re.subn(rf"(?<![a-z])({pattern}){_SUFFIX}(?![a-z])", " ", name)
        if match_count:
            splits.add(split)
    return splits


def is_test_split(name: str) -> bool:
    """Test whether a split must be excluded from training.

    Args:
        name: The split's name.

    Returns:
        Whether `name` contains a spelling of "test" or "test-dev" as a word.
    """
    return bool(find_split_names(name) & {"test", "test-dev"})
