"""LPF: lowers the loss weight of questions that the question-only branch answers correctly."""

from dataclasses import dataclass

from torch import Tensor

from hf_debias.config_fields import ValueRange, create_field
from hf_debias.objectives.base import Objective, ObjectiveSettings
from hf_debias.pathways import Needs, Pathways


@dataclass
class LPFSettings(ObjectiveSettings):
    """LPF's settings.

    Attributes:
        lpf_gamma: The exponent of the loss weight.
    """

    lpf_gamma: float = create_field(
        5.0, "The exponent that lowers the weight of questions that are answerable without the image.", ValueRange(0)
    )


class LPF(Objective):
    """Cross-entropy weighted by `(1 - p) ** gamma`, where `p` is the question branch's probability of the label."""

    paper = "LPF: A Language-Prior Feedback Objective Function for De-biased Visual Question Answering"
    Settings = LPFSettings
    needs = Needs(question=True)

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        question_only_probability = pathways.answer_probability(pathways.question.logits.detach())
        weight = (1 - question_only_probability) ** (self.strength * self.settings.lpf_gamma)
        losses = {"answer": weight * pathways.cross_entropy(pathways.joint.logits)}
        if self.layout.kind == "classifier":  # a generator's blind branch has no separate weights to train
            losses["question"] = pathways.cross_entropy(pathways.question.logits)
        return losses
