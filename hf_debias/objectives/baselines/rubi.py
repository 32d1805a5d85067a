"""RUBi: masks the joint logits with the question-only logits in training."""

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from hf_debias.objectives.base import Objective, ObjectiveSettings
from hf_debias.pathways import Layout, Needs, Pathways


class RUBi(Objective):
    """Cross-entropy on `logits * sigmoid(question logits)`.

    Attributes:
        question_classifier: A linear layer on the question logits, whose loss trains the question branch.
    """

    paper = "RUBi: Reducing Unimodal Biases for Visual Question Answering"
    backbone_types = ("classifier",)
    needs = Needs(question=True)

    def __init__(self, settings: ObjectiveSettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.question_classifier = nn.Linear(layout.classes, layout.classes)

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        mask = (self.strength * logsigmoid(pathways.question.logits)).exp()
        return {
            "answer": pathways.cross_entropy(pathways.joint.logits * mask),
            "question": pathways.cross_entropy(self.question_classifier(pathways.question.logits)),
        }
