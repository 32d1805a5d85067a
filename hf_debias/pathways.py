"""The interface between backbones, which compute `Pathways`, and objectives, which read them.

Shapes: Q questions, S answer slots, A answer classes. A slot is one prediction. A classifier has one slot per question
and one class per answer. A generator has one slot per answer token and one for the stop token, and its classes are
its vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

BackboneType = Literal["generator", "classifier"]


@dataclass(frozen=True)
class Needs:
    """The outputs that an objective requires in addition to the joint branch. A backbone computes only these.

    Attributes:
        question: Whether to compute `Pathways.question`.
        vision: Whether to compute `Pathways.vision`.
        prior: Whether to provide `Pathways.prior`.
        unimodal_gradient: Whether gradients flow from the unimodal branches into the weights that they share with
            the joint branch. Off by default, because a unimodal loss would reinforce that modality's bias in them.
    """

    question: bool = False
    vision: bool = False
    prior: bool = False
    unimodal_gradient: bool = False


@dataclass(frozen=True)
class Layout:
    """A backbone's type and output sizes, from which an objective builds its heads.

    Attributes:
        kind: The backbone type.
        classes: A, the number of answer classes.
        joint_width: The hidden size of the joint branch.
        question_width: The hidden size of the question-only branch.
        vision_width: The hidden size of the image-only branch.
    """

    kind: BackboneType
    classes: int
    joint_width: int
    question_width: int
    vision_width: int


@dataclass
class Branch:
    """The fp32 outputs for one set of inputs: the question, the image, or both.

    Attributes:
        hidden: [S, hidden size] the final hidden states.
        logits: [S, A] the answer logits.
    """

    hidden: Tensor
    logits: Tensor


@dataclass
class Labels:
    """The reference answers. They are absent at inference, so no prediction can depend on them.

    Attributes:
        classes: [S] the class or token id of the main reference answer.
        scores: [S, A] the soft VQA scores for a classifier; `None` for a generator.
    """

    classes: Tensor
    scores: Tensor | None = None


@dataclass
class Pathways:
    """A backbone's outputs for one batch, with the labels and the training state that objectives read.

    Attributes:
        joint: The outputs for the image and the question together.
        head: Maps joint hidden states to logits.
        owner: [S] the question index of each slot, in ascending order.
        is_stop: [S] whether the slot predicts a generator's stop token.
        count: Q, the number of questions.
        optional_labels: The value of `labels`, or `None` at inference.
        question_branch: The value of `question`, or `None` if it was not requested.
        vision_branch: The value of `vision`, or `None` if it was not requested.
        counted_prior: The value of `prior`, or `None` if it was not requested.
        progress: The completed fraction of training.
        seeds: One random seed per question, different at every step.
        notes: [Q] metrics by name, which the objective adds for logging.
    """

    joint: Branch
    head: Callable[[Tensor], Tensor]
    owner: Tensor
    is_stop: Tensor
    count: int
    optional_labels: Labels | None = None
    question_branch: Branch | None = None
    vision_branch: Branch | None = None
    counted_prior: Tensor | None = None
    progress: float = 1.0
    seeds: list[tuple[int, ...]] = field(default_factory=list)
    notes: dict[str, Tensor] = field(default_factory=dict)

    @property
    def question(self) -> Branch:
        """The question-only outputs. For a generator this is the blind branch: the same prompt without the image."""
        assert self.question_branch is not None, "`pathways.question` requires `needs = Needs(question=True)`"
        return self.question_branch

    @property
    def vision(self) -> Branch:
        """The image-only outputs."""
        assert self.vision_branch is not None, "`pathways.vision` requires `needs = Needs(vision=True)`"
        return self.vision_branch

    @property
    def prior(self) -> Tensor:
        """[S, A] each class's relative frequency in the training answers with the same question type and prefix."""
        assert self.counted_prior is not None, "`pathways.prior` requires `needs = Needs(prior=True)`"
        return self.counted_prior

    @property
    def labels(self) -> Labels:
        """The reference answers."""
        assert self.optional_labels is not None, "`pathways.labels` is not available at inference"
        return self.optional_labels

    @property
    def soft_targets(self) -> Tensor:
        """[S, A] a classifier's soft VQA scores."""
        assert self.labels.scores is not None, "`pathways.soft_targets` is available only for a classifier"
        return self.labels.scores

    def sum_per_question(self, values: Tensor) -> Tensor:
        """Sum over each question's slots.

        Args:
            values: [S] one value per slot.

        Returns:
            [Q] the sums.
        """
        return values.new_zeros(self.count).index_add(0, self.owner, values)

    def per_question(self, values: Tensor, *, with_stop: bool = True) -> Tensor:
        """Average over each question's slots.

        Args:
            values: [S] one value per slot.
            with_stop: Whether to include the slot of the stop token.

        Returns:
            [Q] the means.
        """
        weights = torch.ones_like(values) if with_stop else (~self.is_stop).to(values.dtype)
        return self.sum_per_question(values * weights) / self.sum_per_question(weights).clamp(min=1)

    def gather_label_values(self, values: Tensor) -> Tensor:
        """Select the entry of each slot's label.

        Args:
            values: [S, A] one value per slot and class.

        Returns:
            [S] the entries at `labels.classes`.
        """
        return values.gather(-1, self.labels.classes[:, None]).squeeze(-1)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Compute the cross-entropy against `labels.scores` if they exist, and otherwise against `labels.classes`.

        Args:
            logits: [S, A] the answer logits.

        Returns:
            [Q] the mean loss over each question's slots.
        """
        log_probabilities = logits.log_softmax(-1)
        if self.labels.scores is None:
            return -self.per_question(self.gather_label_values(log_probabilities))
        return -self.per_question((self.labels.scores * log_probabilities).sum(-1))

    def answer_probability(self, logits: Tensor) -> Tensor:
        """Compute the probability of the reference answer.

        Args:
            logits: [S, A] the answer logits.

        Returns:
            [Q] the product of the label probabilities over each question's slots, excluding the stop token.
        """
        return self.sum_per_question(self.gather_label_values(logits.log_softmax(-1)) * ~self.is_stop).exp()

    def is_right(self, logits: Tensor) -> Tensor:
        """Check whether each question's prediction is correct.

        Args:
            logits: [S, A] the answer logits.

        Returns:
            [Q] whether the argmax equals the label in all of the question's slots.
        """
        return self.sum_per_question((logits.argmax(-1) != self.labels.classes).float()) == 0

    def noise(self, *shape: int, stream: int = 0) -> Tensor:
        """Sample standard normal noise that depends on the step and the question, but not on the rest of the batch.

        Args:
            shape: The shape of each slot's sample.
            stream: The index of the random stream. Different streams are independent.

        Returns:
            [S, *shape] the samples.
        """
        slot_counts = self.owner.bincount(minlength=self.count).tolist()
        samples = [
            np.random.default_rng([*seed, stream]).standard_normal((slot_count, *shape), dtype=np.float32)
            for seed, slot_count in zip(self.seeds, slot_counts, strict=True)
        ]
        return torch.from_numpy(np.concatenate(samples)).to(self.owner.device)
