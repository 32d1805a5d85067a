"""BayesVQA's optional contrastive loss between the question-only and image-only branches."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_debias.pathways import Layout, Pathways
from hf_debias.serialization.state_keys import ModuleWithStateKeys

PROJECTION_SIZE = 128
TEMPERATURE = 0.07


class UnimodalContrast(ModuleWithStateKeys):
    """Aligns the question and image embeddings of examples for which either unimodal prediction is correct.

    If exactly one prediction is correct, its embedding is detached, so only the other one is updated.
    From "UniS-MMC: Multimodal Classification via Unimodality-supervised Multimodal Contrastive Learning".

    Args:
        layout: The backbone's output sizes.
    """

    state_keys = {"question_projection": "question", "vision_projection": "vision"}

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.question_projection = nn.Linear(layout.question_width, PROJECTION_SIZE)
        self.vision_projection = nn.Linear(layout.vision_width, PROJECTION_SIZE)

    def forward(self, pathways: Pathways, is_question_correct: Tensor, is_vision_correct: Tensor) -> Tensor:
        """Compute the contrastive loss.

        Args:
            pathways: The batch, with both unimodal branches.
            is_question_correct: [Q] whether the question-only prediction is correct.
            is_vision_correct: [Q] whether the image-only prediction is correct.

        Returns:
            [Q] the batch's scalar loss, repeated for each question.
        """
        question = normalize(self.question_projection(pathways.question.hidden))
        vision = normalize(self.vision_projection(pathways.vision.hidden))
        is_question_target = (is_question_correct & ~is_vision_correct)[pathways.owner, None]
        is_vision_target = (is_vision_correct & ~is_question_correct)[pathways.owner, None]
        question = torch.where(is_question_target, question.detach(), question)
        vision = torch.where(is_vision_target, vision.detach(), vision)
        similarity = pathways.per_question((question * vision).sum(-1), with_stop=False) / TEMPERATURE
        is_positive = is_question_correct | is_vision_correct
        positive_similarity = similarity[is_positive] if is_positive.any() else similarity
        return (similarity.logsumexp(0) - positive_similarity.logsumexp(0)).expand(pathways.count)
