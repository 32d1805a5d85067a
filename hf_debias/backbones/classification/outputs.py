"""The outputs of all classifiers: the three branches of `Pathways`, and ranked answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_debias.backbones.base import AnswersAndMetrics, Scorer
from hf_debias.data.examples import Answer
from hf_debias.pathways import Branch, Labels, Layout, Needs, Pathways
from hf_debias.processing.batches import ClassifierBatch

TOP_ANSWER_COUNT = 5


@dataclass
class Encoding:
    """A classifier's representations, with one row for each question."""

    joint: Tensor
    question: Tensor  # independent of the image
    vision: Tensor  # independent of the question
    attended_boxes: Tensor | None = None


def compute_masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Average over the positions that are not padding.

    Args:
        states: [N, L, size] the values.
        mask: [N, L] false for padding.

    Returns:
        [N, size] the means.
    """
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class UnimodalHeads(nn.ModuleDict):
    """The heads of the `question` and `vision` branches."""

    def configure(self, needs: Needs, layout: Layout, hidden_size: int, device: torch.device) -> None:
        """Create the heads that an objective needs, keep those that exist, and remove the others.

        Args:
            needs: The branches that the objective reads.
            layout: The input and output sizes.
            hidden_size: The size of a head's hidden layers.
            device: Where to create them.
        """
        for name, input_size in (("question", layout.question_width), ("vision", layout.vision_width)):
            if not getattr(needs, name):
                self._modules.pop(name, None)
            elif name not in self:
                self[name] = nn.Sequential(
                    nn.Linear(input_size, hidden_size),
                    nn.ReLU(),
                    nn.Linear(hidden_size, hidden_size),
                    nn.ReLU(),
                    nn.Linear(hidden_size, layout.classes),
                ).to(device)

    def compute_branch(self, name: str, states: Tensor, needs: Needs) -> Branch | None:
        """Return the branch `name` of `states`, or `None` if it is not in `needs`."""
        if not getattr(needs, name):
            return None
        states = states if needs.unimodal_gradient else states.detach()
        return Branch(states.float(), self[name](states.detach().float()).float())


def create_pathways(
    encoding: Encoding, classifier: nn.Module, unimodal_heads: UnimodalHeads, batch: ClassifierBatch[Any]
) -> Pathways:
    """Apply a classifier's heads.

    Args:
        encoding: The representations of `batch`.
        classifier: Maps the joint representation to logits.
        unimodal_heads: The other branches' heads.
        batch: Provides the labels and the branches to compute.

    Returns:
        The pathways.
    """

    def compute_logits(states: Tensor) -> Tensor:
        return classifier(states).float()

    joint, labels = encoding.joint.float(), batch["labels"]
    question_indices = torch.arange(len(joint), device=joint.device)
    return Pathways(
        Branch(joint, compute_logits(joint)),
        compute_logits,
        question_indices,
        torch.zeros_like(question_indices, dtype=torch.bool),
        len(joint),
        Labels(labels["label_ids"], labels["scores"]) if labels else None,
        unimodal_heads.compute_branch("question", encoding.question, batch["needs"]),
        unimodal_heads.compute_branch("vision", encoding.vision, batch["needs"]),
    )


def rank_answers(
    pathways: Pathways, scorer: Scorer, class_answers: Sequence[str], attended_boxes: Tensor | None
) -> AnswersAndMetrics:
    """Select each question's answer.

    Args:
        pathways: The batch's pathways.
        scorer: The objective's `scores`.
        class_answers: The answer of each class.
        attended_boxes: [Q, 4] the region that each question attends to most, if the model has one.

    Returns:
        The answers, and the per-question values that `scorer` logged.
    """
    top = scorer(pathways).softmax(-1).topk(min(TOP_ANSWER_COUNT, len(class_answers)))
    answers = []
    for label_ids, probabilities in zip(top.indices.tolist(), top.values.tolist(), strict=True):
        ranking = [[class_answers[index], value] for index, value in zip(label_ids, probabilities, strict=True)]
        answers.append(Answer(class_answers[label_ids[0]], probabilities[0], top_answers=ranking))
    if attended_boxes is not None:
        for answer, box in zip(answers, attended_boxes.tolist(), strict=True):
            answer.details["attended_box"] = box
    return answers, pathways.notes
