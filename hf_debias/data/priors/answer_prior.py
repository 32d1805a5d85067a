"""Answer frequencies by question type in the training data."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from datasets import Dataset

from hf_debias.data.priors.answers import get_main_answers
from hf_debias.data.priors.question_types import GLOBAL_TYPE, VQA_TYPES, QuestionTypes, list_proper_prefixes
from hf_debias.data.schema import get_column, get_optional_column
from hf_debias.data.text_limits import check_text_lengths
from hf_debias.errors import UserError, format_option

FORMAT_VERSION = 1

CountsByType = Mapping[str, Mapping[str, int]]


class AnswerPrior:
    """Counts of main answers by question type, and the question types fitted on the same data.

    Args:
        question_types: Derives a type from a question's text.
        types: The types of the training rows.
        counts: The answer counts for each of `types`, and for the prefixes that unseen types back off to.
        overall_counts: The answer counts over all questions.
    """

    def __init__(
        self,
        question_types: QuestionTypes,
        types: Iterable[str],
        counts: CountsByType,
        overall_counts: Mapping[str, int],
    ) -> None:
        self.question_types = question_types
        self.types = sorted(types)
        self._counts = {name: _sort_by_frequency(answers) for name, answers in sorted(counts.items())}
        self.overall_counts = _sort_by_frequency(overall_counts)

    @classmethod
    def fit(cls, table: Dataset) -> AnswerPrior:
        """Count the main answers of a training split.

        Args:
            table: The training split. At least one row must have an answer.

        Returns:
            The fitted prior.
        """
        check_text_lengths(table)
        answers, provided_types = get_main_answers(table), get_optional_column(table, "question_type")
        overall_counts = Counter(filter(None, answers))
        if not overall_counts:
            raise UserError(
                "The training data has no answers. Add an `answer` column, or load the data with "
                f"{format_option('answer_column')}."
            )
        if VQA_TYPES.issuperset(provided_types):
            return cls(
                QuestionTypes.from_vqa(),
                set(provided_types),
                _count_answers_by_type(provided_types, answers),
                overall_counts,
            )
        # Derived types are counted even if all rows have a `question_type`, because later questions may have none.
        questions = get_column(table, "question")
        question_types = QuestionTypes.fit(questions)
        derived_types = question_types.get_types(questions)
        derived_counts = _count_answers_by_type(derived_types, answers)
        derived_counts.pop(GLOBAL_TYPE, None)
        # A prefix that is not itself a type pools the answers of all types that start with it.
        for name, counts in [(name, counts.copy()) for name, counts in derived_counts.items()]:
            for prefix in set(list_proper_prefixes(name)) - question_types.names:
                derived_counts[prefix].update(counts)
        return cls(
            question_types,
            set(_fill_missing_types(provided_types, derived_types)),
            derived_counts | _count_answers_by_type(provided_types, answers),
            overall_counts,
        )

    def get_types(self, table: Dataset) -> list[str]:
        """Determine each row's question type, without reading its answers.

        Args:
            table: Any split.

        Returns:
            Each row's `question_type`, or the type derived from its text if that is missing.
        """
        provided_types = get_optional_column(table, "question_type")
        return (
            provided_types
            if all(provided_types)
            else _fill_missing_types(provided_types, self.question_types.get_types(get_column(table, "question")))
        )

    def get_counts(self, question_type: str) -> dict[str, int]:
        """Look up the answer counts of a question type.

        Args:
            question_type: An unseen type backs off to its longest seen prefix, and then to `overall_counts`.

        Returns:
            The count of each answer, in descending order.
        """
        if question_type in self._counts:
            return self._counts[question_type]
        prefixes = [] if question_type == GLOBAL_TYPE else list_proper_prefixes(question_type)
        return next((self._counts[prefix] for prefix in prefixes if prefix in self._counts), self.overall_counts)

    def get_distribution(self, question_type: str) -> dict[str, float]:
        """Normalize the answer counts of a question type.

        Args:
            question_type: A seen or unseen type.

        Returns:
            The probability of each answer, in descending order.
        """
        counts = self.get_counts(question_type)
        total = sum(counts.values())
        return {answer: answer_count / total for answer, answer_count in counts.items()}

    def get_majority_answer(self, question_type: str) -> str:
        """Predict an answer from the question type alone.

        Args:
            question_type: A seen or unseen type.

        Returns:
            Its most frequent answer, the alphabetically first on a tie.
        """
        return next(iter(self.get_counts(question_type)))

    def save(self, path: str | Path) -> None:
        """Write the prior as JSON.

        Args:
            path: The destination file.
        """
        state = {
            "format_version": FORMAT_VERSION,
            "question_types": {"names": sorted(self.question_types.names), "vqa_rules": self.question_types.vqa_rules},
            "types": self.types,
            "counts": self._counts,
            "overall_counts": self.overall_counts,
        }
        Path(path).write_text(json.dumps(state, ensure_ascii=False), encoding="utf-8")

    @classmethod
    def load(cls, path: str | Path) -> AnswerPrior:
        """Read a saved prior.

        Args:
            path: A file written by `save`.

        Returns:
            The prior.

        Raises:
            UserError: If the file is invalid or has another `format_version`.
        """
        try:
            state = json.loads(Path(path).read_bytes())
            if state["format_version"] == FORMAT_VERSION:
                question_types = QuestionTypes(**state["question_types"])
                return cls(question_types, state["types"], state["counts"], state["overall_counts"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not a saved answer prior ({error}). Restore it from the run.") from error
        raise UserError(
            f"{path} has format_version {state['format_version']}, not {FORMAT_VERSION}. Upgrade hf-debias."
        )


def _fill_missing_types(provided_types: Sequence[str | None], derived_types: Sequence[str]) -> list[str]:
    return [
        provided_type or derived_type for provided_type, derived_type in zip(provided_types, derived_types, strict=True)
    ]


def _count_answers_by_type(types: Sequence[str | None], answers: Sequence[str]) -> defaultdict[str, Counter[str]]:
    answers_by_type = defaultdict(list)
    for question_type, answer in zip(types, answers, strict=True):
        if question_type and answer:
            answers_by_type[question_type].append(answer)
    return defaultdict(
        Counter, {question_type: Counter(type_answers) for question_type, type_answers in answers_by_type.items()}
    )


def _sort_by_frequency(counts: Mapping[str, int]) -> dict[str, int]:
    # Two single-key sorts are several times faster than a tuple sort. Stability keeps ties in alphabetical order.
    return {answer: counts[answer] for answer in sorted(sorted(counts), key=counts.__getitem__, reverse=True)}
