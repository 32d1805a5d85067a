"""Learned-Mixin +H: a product of experts with the answer prior."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from hf_debias.config_fields import ValueRange, create_field
from hf_debias.objectives.base import Objective, ObjectiveSettings
from hf_debias.pathways import Layout, Needs, Pathways
from hf_debias.serialization.state_keys import ModuleWithStateKeys


@dataclass
class LMHSettings(ObjectiveSettings):
    """LMH's settings.

    Attributes:
        entropy_weight: The weight of the penalty on the bias term's entropy.
    """

    entropy_weight: float = create_field(0.36, "The weight of the penalty on the bias term's entropy.", ValueRange(0))


class LMH(Objective, ModuleWithStateKeys):
    """Binary cross-entropy on `logits + g(h) * logit(prior)`. An entropy penalty prevents `g` from collapsing to 0.

    Attributes:
        bias_gate: The linear layer of `g`, which takes the joint hidden states `h`.
        smoothing: The logit of the constant that smooths the prior.
    """

    paper = "Don't Take the Easy Way Out: Ensemble Based Methods for Avoiding Known Dataset Biases"
    Settings = LMHSettings
    backbone_types = ("classifier",)
    needs = Needs(prior=True)
    state_keys = {"bias_gate": "trust"}

    def __init__(self, settings: LMHSettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        self.bias_gate = nn.Linear(layout.joint_width, 1)
        self.smoothing = nn.Parameter(torch.tensor(-1.0))

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        smoothing = self.smoothing.sigmoid()
        log_odds = (pathways.prior + smoothing).log() - (1 - pathways.prior + smoothing).log()
        bias = softplus(self.bias_gate(pathways.joint.hidden)) * log_odds
        mixed_logits = pathways.joint.logits + self.strength * bias
        binary_entropy = softplus(bias) - bias * bias.sigmoid()
        return {
            "answer": binary_cross_entropy_with_logits(mixed_logits, pathways.soft_targets, reduction="none").sum(-1),
            "bias_entropy": self.settings.entropy_weight * binary_entropy.mean(-1),
        }
