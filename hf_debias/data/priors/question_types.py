"""Question types derived from the question text, for data without a `question_type` column."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from hf_debias.data.text import split_words

GLOBAL_TYPE = "none of the above"
MIN_QUESTIONS_IN_TYPE = 5
MAX_PREFIX_WORDS = 8
# Indexing every prefix of a long question would take memory quadratic in its length.
MAX_INDEXED_PREFIX_WORDS = 64

# Together with `GLOBAL_TYPE`, these are the 65 question types of the VQA annotations.
_VQA_PREFIXES = """
are, are the, are there, are there any, are these, are they, can you, could, do, do you, does the, does this, has,
how, how many, how many people are, how many people are in, is, is he, is it, is that a, is the, is the man,
is the person, is the woman, is there, is there a, is this, is this a, is this an, is this person, was, what,
what animal is, what are, what are the, what brand, what color, what color are the, what color is, what color is the,
what does the, what is, what is in the, what is on the, what is the, what is the color of the, what is the man,
what is the name, what is the person, what is the woman, what is this, what kind of, what number is, what room is,
what sport is, what time, what type of, where are the, where is the, which, who is, why, why is the
"""
VQA_TYPES = frozenset({*map(str.strip, _VQA_PREFIXES.split(",")), GLOBAL_TYPE})


class QuestionTypes:
    """Maps a question to the longest type that is a prefix of it, which may be the entire question.

    If there is no such type, the result is the longest prefix shared with any type, or else `GLOBAL_TYPE`.

    Args:
        names: The types, as space-separated normalized words.
        vqa_rules: Follow the VQA annotations: do not fall back to a shared prefix, and read "what's" as one word.
    """

    def __init__(self, names: Iterable[str], vqa_rules: bool = False) -> None:
        self.names = frozenset(names) - {GLOBAL_TYPE}
        self.vqa_rules = vqa_rules
        self._prefixes = {prefix for name in self.names for prefix in list_proper_prefixes(name)} | self.names

    @classmethod
    def from_vqa(cls) -> QuestionTypes:
        """Create the question types of the VQA annotations.

        Returns:
            `VQA_TYPES` with `vqa_rules=True`.
        """
        return cls(VQA_TYPES, vqa_rules=True)

    @classmethod
    def fit(cls, questions: Sequence[str]) -> QuestionTypes:
        """Select each frequent question as a type, and then each frequent prefix of the remaining questions.

        Args:
            questions: The training questions, including repeats.

        Returns:
            The fitted types.
        """
        min_count = max(2, min(MIN_QUESTIONS_IN_TYPE, len(questions) // 20))
        question_counts: Counter[tuple[str, ...]] = Counter()
        for question, question_count in Counter(questions).items():
            question_counts[tuple(split_words(question))] += question_count
        names = {words for words, question_count in question_counts.items() if words and question_count >= min_count}
        prefix_counts_by_length: defaultdict[int, Counter[tuple[str, ...]]] = defaultdict(Counter)
        for words, question_count in question_counts.items():
            if words not in names:
                prefix = words[:MAX_PREFIX_WORDS]
                prefix_counts_by_length[len(prefix)][prefix] += question_count
        for length in range(MAX_PREFIX_WORDS, 0, -1):
            for prefix, question_count in prefix_counts_by_length[length].items():
                if question_count >= min_count:
                    names.add(prefix)
                elif prefix not in names:
                    prefix_counts_by_length[length - 1][prefix[:-1]] += question_count
        return cls(" ".join(words) for words in names)

    def get_type(self, question: str) -> str:
        """Derive the type of one question.

        Args:
            question: The question text.

        Returns:
            A type, a prefix of one, or `GLOBAL_TYPE`.
        """
        words = split_words(question.replace("'", "") if self.vqa_rules else question)
        if len(words) > MAX_INDEXED_PREFIX_WORDS and (normalized_question := " ".join(words)) in self.names:
            return normalized_question
        name = matched_prefix = ""
        for word in words:
            extended_prefix = f"{matched_prefix} {word}" if matched_prefix else word
            if extended_prefix not in self._prefixes:
                break
            matched_prefix = extended_prefix
            name = matched_prefix if matched_prefix in self.names else name
        return name or ("" if self.vqa_rules else matched_prefix) or GLOBAL_TYPE

    def get_types(self, questions: Sequence[str]) -> list[str]:
        """Apply `get_type` once per distinct question.

        Args:
            questions: The question texts.

        Returns:
            The type of each question.
        """
        type_by_question = {question: self.get_type(question) for question in set(questions)}
        return [type_by_question[question] for question in questions]


def list_proper_prefixes(name: str) -> list[str]:
    """List the prefixes that a question type backs off to.

    Args:
        name: The type, as space-separated words.

    Returns:
        Its proper prefixes of up to `MAX_INDEXED_PREFIX_WORDS` words, longest first.
    """
    words = name.split(maxsplit=MAX_INDEXED_PREFIX_WORDS)
    return [" ".join(words[:length]) for length in range(len(words) - 1, 0, -1)]
