"""The input and the output of a backbone for a single question."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_debias.data import get_column
from hf_debias.data.images.identity import ImageReference, get_image_reference


@dataclass
class VQAExample:
    """One question about one image.

    Attributes:
        image: A path, or any other source that `load_image` accepts.
        text: The question.
        image_id: The image's id in the table.
        index: The row index in the table.
        answer: The main answer, in the surface form that the model should generate.
        answer_scores: The soft VQA score of each reference answer.
        question_type: The type under which the answer prior counts the question.
    """

    image: Any
    text: str
    image_id: str = ""
    index: int = 0
    answer: str | None = None
    answer_scores: dict[str, float] = field(default_factory=dict)
    question_type: str = ""

    @property
    def image_key(self) -> ImageReference:
        """A hashable key that is equal only for examples with the same image."""
        return get_image_reference(self.image, self.image_id)


def create_examples(table: Any) -> list[VQAExample]:
    """Convert a table to examples without answers.

    Args:
        table: A question table.

    Returns:
        One example per row, in row order.
    """
    rows = zip(get_column(table, "image"), get_column(table, "question"), get_column(table, "image_id"), strict=True)
    return [VQAExample(image, text, image_id, index) for index, (image, text, image_id) in enumerate(rows)]


# Examples that share one image, which is encoded once for all of them.
ImageGroup = Sequence[VQAExample]


class Answer(str):
    """A model's answer. It is a `str`, with details as attributes.

    Attributes:
        confidence: The model's probability of the complete answer.
        truncated: Whether generation reached the token limit before an end-of-sequence token.
        details: Model-specific values: `top_answers`, `attended_box`, `gate`.
    """

    confidence: float
    truncated: bool
    details: dict[str, Any]

    def __new__(cls, text: str, confidence: float = 1.0, truncated: bool = False, **details: Any) -> Answer:
        answer = super().__new__(cls, text)
        answer.confidence, answer.truncated, answer.details = confidence, truncated, details
        return answer

    def to_dict(self) -> dict[str, Any]:
        """Serialize the answer.

        Returns:
            The keys `answer`, `confidence` and `truncated`, and those of `details`.
        """
        return {"answer": str(self), "confidence": self.confidence, "truncated": self.truncated, **self.details}
