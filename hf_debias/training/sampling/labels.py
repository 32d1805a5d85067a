"""Converts a table's reference answers to training labels."""

from dataclasses import dataclass
from functools import cache

from datasets import Dataset

from hf_debias.data import get_column
from hf_debias.data.examples import VQAExample, create_examples
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_main_answers
from hf_debias.evaluation import soft_scores
from hf_debias.pathways import BackboneType


@dataclass(frozen=True)
class Labeler:
    """Labels any table consistently with the training split.

    Attributes:
        prior: The training prior, which assigns the question types.
        surface_forms: Maps a normalized answer to the text that the model is trained on.
    """

    prior: AnswerPrior
    surface_forms: dict[str, str]

    def create_examples(self, table: Dataset, backbone_type: BackboneType) -> list[VQAExample]:
        """Convert a table to labeled examples.

        Args:
            table: Rows with reference answers.
            backbone_type: A classifier's examples also get `answer_scores`.

        Returns:
            One example per row, in row order.
        """

        @cache
        def compute_answer_scores(references: tuple[str, ...]) -> dict[str, float]:
            scores = soft_scores(list(references))
            return {self.surface_forms.get(answer, answer): score for answer, score in scores.items()}

        examples = create_examples(table)
        for example, answer, question_type in zip(
            examples, get_main_answers(table), self.prior.get_types(table), strict=True
        ):
            example.answer, example.question_type = self.surface_forms.get(answer, answer), question_type
        if backbone_type == "classifier":
            for example, references in zip(examples, get_column(table, "answers"), strict=True):
                example.answer_scores = compute_answer_scores(tuple(sorted(references)))
        return examples
