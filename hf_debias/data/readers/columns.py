"""Matching of a source's headers to the table's columns."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache

from hf_debias.errors import UserError, format_option

# For each role, the first of these names that the source has is used.
DEFAULT_COLUMN_NAMES = {
    "image": (
        "image",
        "image_path",
        "image_name",
        "image_file",
        "img_name",
        "file_name",
        "images",
        "img",
        "photo",
        "picture",
    ),
    "question": ("question",),
    "answer": ("answers", "answer", "multiple_choice_answer"),
    "question_id": ("question_id", "qid"),
    "image_id": ("image_id", "img_id"),
    "question_type": ("question_type",),
    "answer_type": ("answer_type",),
    "group": ("group",),
    "split": ("split",),
}


@dataclass(frozen=True)
class ColumnNames:
    """The source's header for each role. `None` selects the role's `DEFAULT_COLUMN_NAMES`.

    Attributes:
        image: The image path or embedded image.
        question: The question text.
        answer: The answer or the list of reference answers.
        question_id: The unique id of the question.
        image_id: The id of the image.
        question_type: The question type.
        answer_type: The answer type.
        group: The id of a set of rows that must be in the same split, such as a patient.
        split: The split label.
    """

    image: str | None = None
    question: str | None = None
    answer: str | None = None
    question_id: str | None = None
    image_id: str | None = None
    question_type: str | None = None
    answer_type: str | None = None
    group: str | None = None
    split: str | None = None

    def match_headers(self, headers: Iterable[str]) -> dict[str, list[str]]:
        """Match headers to roles, ignoring case and separators.

        Args:
            headers: The source's headers.

        Returns:
            For each role with at least one match, the matching headers in order of precedence.
        """
        header_by_key = {normalize_header(header): header for header in headers}
        assigned_keys = {normalize_header(custom_name) for custom_name in asdict(self).values() if custom_name}
        headers_by_role = {}
        for role, custom_name in asdict(self).items():
            keys = [normalize_header(name) for name in ([custom_name] if custom_name else DEFAULT_COLUMN_NAMES[role])]
            # A column that is explicitly assigned to a role loses its default role, unless it is assigned to `group`.
            available_keys = [
                key
                for key in keys
                if custom_name or key not in assigned_keys or key == normalize_header(self.group or "")
            ]
            if matches := [header_by_key[key] for key in available_keys if key in header_by_key]:
                headers_by_role[role] = matches
        return headers_by_role

    def require_headers(self, headers: Iterable[str], source: str) -> dict[str, list[str]]:
        """Match headers to roles, and check that the required columns exist.

        Args:
            headers: The source's headers.
            source: The name to use in error messages.

        Returns:
            The result of `match_headers`.

        Raises:
            UserError: If the question column or an explicitly named column is missing.
        """
        headers = list(headers)
        headers_by_role = self.match_headers(headers)
        for role, custom_name in asdict(self).items():
            if role not in headers_by_role and (custom_name or role == "question"):
                raise UserError(
                    f"{source} has no column {custom_name or role!r}. Its columns are: {', '.join(headers)[:300]}. "
                    f"Rename the column, or load the data with {format_option(f'{role}_column')}."
                )
        return headers_by_role


@lru_cache(maxsize=1024)
def normalize_header(header: str) -> str:
    """Normalize a header, so that "Question ID", "question_id" and "questionId" are equal.

    Args:
        header: A column header.

    Returns:
        The case-folded header without whitespace, underscores and hyphens.
    """
    return re.sub(r"[\s_\-\ufeff\u200b]", "", header).casefold()
