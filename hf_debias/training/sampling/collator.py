"""Adds the run's progress, seeds and prior to a backbone's labeled batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_debias.data.examples import ImageGroup, VQAExample
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.pathways import Needs
from hf_debias.processing.batches import ObjectiveInputs
from hf_debias.processing.collator import Collator

Distribution = tuple[np.ndarray, np.ndarray]  # label ids, and their probabilities
_EMPTY_DISTRIBUTION: Distribution = np.zeros(0, np.int64), np.zeros(0, np.float32)
Collate = Callable[[Sequence[ImageGroup]], Any]
DataCollator = Callable[[Sequence[ImageGroup], Collate], Any]


def collate_unchanged(groups: Sequence[ImageGroup], collate: Collate) -> Any:
    """The default `data_collator`.

    Args:
        groups: The labeled examples of one micro-batch, grouped by image.
        collate: Builds the model's inputs from `groups`.

    Returns:
        The inputs of `compute_loss`.
    """
    return collate(groups)


class TokenPrior:
    """The counted prior of each answer position, given the question's type and the answer's earlier tokens.

    Args:
        prior: The distribution of normalized answers for each question type.
        surface_forms: Maps a normalized answer to the text that the model is trained on.
        collator: Converts answers to label ids.
    """

    def __init__(self, prior: AnswerPrior, surface_forms: dict[str, str], collator: Collator[Any]) -> None:
        self.prior, self.surface_forms, self.collator = prior, surface_forms, collator
        self._distributions_by_type: dict[str, dict[tuple[int, ...], Distribution]] = {}

    def __call__(self, examples: Sequence[VQAExample]) -> list[Tensor]:
        """Return the row indices, column indices and values of the sparse [S, classes] prior of `examples`."""
        answers = self.collator.encode_answers([example.answer or "" for example in examples])
        distributions = [
            self._get_distributions(example.question_type).get(tuple(label_ids[:length]), _EMPTY_DISTRIBUTION)
            for example, label_ids in zip(examples, answers, strict=True)
            for length in range(max(len(label_ids), 1))
        ]
        columns, probabilities = zip(*distributions, strict=True)
        rows = np.repeat(np.arange(len(distributions)), list(map(len, columns)))
        return [torch.from_numpy(array) for array in (rows, np.concatenate(columns), np.concatenate(probabilities))]

    def _get_distributions(self, question_type: str) -> dict[tuple[int, ...], Distribution]:
        """Return the distribution of the next label after each answer prefix."""
        if question_type not in self._distributions_by_type:
            answer_distribution = self.prior.get_distribution(question_type)
            answers = self.collator.encode_answers([self.surface_forms[answer] for answer in answer_distribution])
            masses_by_prefix: dict[tuple[int, ...], dict[int, float]] = defaultdict(lambda: defaultdict(float))
            for label_ids, probability in zip(answers, answer_distribution.values(), strict=True):
                for length, label_id in enumerate(label_ids):
                    masses_by_prefix[tuple(label_ids[:length])][label_id] += probability
            self._distributions_by_type[question_type] = {
                prefix: (
                    np.array(list(masses)),
                    np.array(list(masses.values()), np.float32) / np.float32(sum(masses.values())),
                )
                for prefix, masses in masses_by_prefix.items()
            }
        return self._distributions_by_type[question_type]


class TrainingCollator:
    """Builds `ObjectiveInputs`. Like the backbone's collator, it holds no weights and can be pickled.

    Args:
        collator: The backbone's collator.
        token_prior: Computes the prior, for the objectives that need it.
        seed: The run's seed.
    """

    def __init__(self, collator: Collator[Any], token_prior: TokenPrior, seed: int) -> None:
        self.collator, self.token_prior, self.seed = collator, token_prior, seed

    def __call__(
        self, groups: Sequence[ImageGroup], needs: Needs, step: int = 0, progress: float = 1.0
    ) -> ObjectiveInputs[Any]:
        """Collate one micro-batch.

        Args:
            groups: The labeled examples, grouped by image.
            needs: What the objective reads.
            step: The index of the optimizer step, which seeds the objective's noise.
            progress: The fraction of training that is complete.

        Returns:
            The input of `VQAModel.forward`.
        """
        examples = [example for group in groups for example in group]
        return {
            "batch": self.collator(groups, needs, with_labels=True),
            "progress": progress,
            "seeds": [(self.seed, step, example.index) for example in examples],
            "prior": self.token_prior(examples) if needs.prior else None,
        }

    def bind(self, needs: Needs, step: int = 0, progress: float = 1.0) -> Collate:
        """Fix all arguments of a call except the examples.

        Args:
            needs: What the objective reads.
            step: The index of the optimizer step.
            progress: The fraction of training that is complete.

        Returns:
            The `collate` argument of a `data_collator`.
        """
        return partial(self, needs=needs, step=step, progress=progress)
