"""RMLVQA: an angular margin loss with margins that depend on the answer frequency."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hf_debias.objectives.base import Objective, ObjectiveSettings
from hf_debias.pathways import Layout, Needs, Pathways
from hf_debias.serialization.state_keys import ModuleWithStateKeys

LOGIT_SCALE = 16
TEMPERATURE = 0.2
MARGIN_NOISE_STD = 0.1
LEARNED_MARGIN_FRACTION = 0.1  # of a reference answer's margin, in the second half of training
MAX_PRIOR_ENTROPY_BITS = 4.5  # a prior with at least this entropy is uninformative, and is ignored


def add_angle(cosine: Tensor, angle: Tensor) -> Tensor:
    """Compute `cos(theta + angle)`, with a linear extension beyond pi so that it still decreases with `theta`.

    Args:
        cosine: `cos(theta)`.
        angle: The angle to add, in radians.

    Returns:
        The cosine of the sum.
    """
    sine = (1 - cosine**2).clamp(min=1e-6).sqrt()
    return torch.where(cosine > -angle.cos(), cosine * angle.cos() - sine * angle.sin(), cosine - angle * angle.sin())


def _compute_supervised_contrastive_loss(hidden_states: Tensor, label_ids: Tensor) -> Tensor:
    """Return a scalar loss for the batch. Pairs with the same label are positives, and all others are negatives."""
    embeddings = normalize(hidden_states)
    similarity, is_positive = embeddings @ embeddings.T, label_ids[:, None] == label_ids
    negative_term = 0 if is_positive.all() else similarity[~is_positive].logsumexp(0)
    return negative_term - similarity[is_positive].mean()


class RMLVQA(Objective, ModuleWithStateKeys):
    """A cosine head with larger angular margins for rarer answers. Inference averages it with the backbone's head.

    Attributes:
        class_embeddings: [A, hidden size] the weights of the cosine head.
    """

    paper = "RMLVQA: A Margin Loss Approach for Visual Question Answering With Language Biases"
    backbone_types = ("classifier",)
    needs = Needs(prior=True)
    state_keys = {"class_embeddings": "directions"}

    def __init__(self, settings: ObjectiveSettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.class_embeddings = nn.Parameter(nn.init.xavier_uniform_(torch.empty(layout.classes, layout.joint_width)))

    def _compute_cosines(self, pathways: Pathways) -> Tensor:
        return normalize(pathways.joint.hidden) @ normalize(self.class_embeddings).T

    def compute_margins(self, pathways: Pathways) -> Tensor:
        """Compute the angular margins from the prior with noise, and later in training also from the joint logits.

        Args:
            pathways: The batch, with labels and the prior.

        Returns:
            [S, A] the margins, in radians.
        """
        entropy_bits = torch.special.entr(pathways.prior).sum(-1, keepdim=True) / math.log(2)
        prior = pathways.prior * (entropy_bits < MAX_PRIOR_ENTROPY_BITS)
        frequency = prior + MARGIN_NOISE_STD * pathways.noise(self.layout.classes)
        if pathways.progress >= 0.5:
            learned_frequency = (pathways.joint.logits.masked_fill(prior == 0, -1000) / TEMPERATURE).softmax(-1)
            frequency = frequency.lerp(learned_frequency, LEARNED_MARGIN_FRACTION * (pathways.soft_targets > 0).float())
        return self.strength * (1 - frequency)

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        contrastive_loss = _compute_supervised_contrastive_loss(pathways.joint.hidden, pathways.labels.classes)
        margin_logits = LOGIT_SCALE * add_angle(self._compute_cosines(pathways), self.compute_margins(pathways))
        return {
            "answer": pathways.cross_entropy(margin_logits),
            "bias_head": pathways.cross_entropy(pathways.joint.logits),
            "contrastive": contrastive_loss.expand(pathways.count),
        }

    def scores(self, pathways: Pathways) -> Tensor:
        cosine_head_probabilities = normalize(self._compute_cosines(pathways)).softmax(-1)
        bias_head_probabilities = (normalize(pathways.joint.logits) / TEMPERATURE).softmax(-1)
        return ((cosine_head_probabilities + bias_head_probabilities) / 2).log()
