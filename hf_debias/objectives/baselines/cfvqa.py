"""CF-VQA: counterfactual inference that subtracts the question's direct effect."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_debias.config_fields import ValueRange, create_field
from hf_debias.objectives.base import Objective, ObjectiveSettings, SettingDefault
from hf_debias.objectives.fusion import FUSIONS
from hf_debias.pathways import Layout, Needs, Pathways

UNIMODAL_BRANCHES = ("question", "vision")


@dataclass
class CFVQASettings(ObjectiveSettings):
    """CF-VQA's settings, which PW-VQA and AUGI also have.

    Attributes:
        fusion: The key in `FUSIONS` of the function that fuses the three branches.
        kl_weight: The weight of the KL term.
        question_weight: The weight of the question branch's loss.
        vision_weight: The weight of the vision branch's loss.
        plausibility: The `min_probability_ratio` of `compute_plausibility_mask`.
    """

    fusion: str | None = create_field(
        None,
        "Classifiers: the function that fuses the three branches. Default: sum for CF-VQA, no fusion for AUGI.",
        list(FUSIONS),
    )
    kl_weight: float = create_field(
        1.0, "Classifiers: the weight of the KL term, which trains the constant.", ValueRange(0)
    )
    question_weight: float | None = create_field(None, "The weight of the question branch's loss.", ValueRange(0))
    vision_weight: float = create_field(1.0, "Classifiers: the weight of the vision branch's loss.", ValueRange(0))
    plausibility: float | None = create_field(
        None,
        "Classifiers: predict only answers whose probability under the fused or the question branch is at least "
        "this fraction of that branch's highest. Default: 0.01.",
        ValueRange(0, 1),
    )


def compute_plausibility_mask(total_effect: Tensor, question_logits: Tensor, min_probability_ratio: float) -> Tensor:
    """Select the answers that are probable under the total effect or under the question branch.

    Subtracting the direct effect also removes the answer type that the question implies. Without this mask, the
    model could answer "3" to a yes/no question.

    Args:
        total_effect: [S, A] the logits before the subtraction.
        question_logits: [S, A] the question-only logits.
        min_probability_ratio: The minimum ratio of an answer's probability to the highest probability.

    Returns:
        [S, A] whether the answer reaches `min_probability_ratio` under either set of logits.
    """
    min_log_ratio = math.log(min_probability_ratio) if min_probability_ratio else -math.inf
    log_ratios = (logits - logits.amax(-1, keepdim=True) for logits in (total_effect, question_logits))
    return torch.maximum(*log_ratios) >= min_log_ratio


class CFVQA(Objective):
    """Trains on the total effect `F(k, q, v)`. Inference subtracts the question's direct effect `F(c, q, c)`.

    Attributes:
        fuse_logits: The fusion function `F`.
        constant: The learned logit `c` that replaces a branch in the counterfactual.
        branch_weights: The loss weight of each unimodal branch.
        branch_classifiers: A linear layer on the logits of each unimodal branch that has a loss.
    """

    paper = "Counterfactual VQA: A Cause-Effect Look at Language Bias"
    Settings = CFVQASettings
    backbone_types = ("classifier",)
    setting_defaults = {
        "fusion": SettingDefault("sum", as_printed="sum"),
        "question_weight": SettingDefault(1.0, as_printed=1.0),
        "plausibility": SettingDefault(0.01, as_printed=0.0),
    }

    def __init__(self, settings: CFVQASettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        settings = self.settings
        self.fuse_logits = FUSIONS[self.settings.fusion]
        self.needs = self.inference_needs = Needs(question=True, vision=settings.fusion != "rubi")
        # With linear fusion the constant shifts all logits equally, so its gradient is zero.
        is_constant_trainable = settings.fusion != "linear" and settings.kl_weight > 0
        self.constant = nn.Parameter(torch.zeros(()), requires_grad=is_constant_trainable)
        self.branch_weights = {name: getattr(settings, f"{name}_weight") for name in UNIMODAL_BRANCHES}
        self.branch_classifiers = nn.ModuleDict(
            {
                name: nn.Linear(layout.classes, layout.classes)
                for name in UNIMODAL_BRANCHES
                if self.branch_weights[name] and getattr(self.needs, name)
            }
        )

    def _get_branch_logits(self, pathways: Pathways) -> tuple[Tensor, Tensor, Tensor]:
        joint = pathways.joint.logits
        return joint, pathways.question.logits, pathways.vision.logits if self.needs.vision else joint.new_zeros(())

    def _compute_total_effect(self, pathways: Pathways) -> Tensor:
        return self.fuse_logits(*self._get_branch_logits(pathways))

    def _compute_static_direct_effect(self, pathways: Pathways) -> Tensor:
        return self.fuse_logits(self.constant, pathways.question.logits.detach(), self.constant)

    def _compute_inference_direct_effect(self, pathways: Pathways) -> Tensor:
        """Return the [S, A] direct effect that `scores` subtracts from the total effect."""
        return self._compute_static_direct_effect(pathways)

    def _compute_losses(self, pathways: Pathways, direct_effect: Tensor) -> dict[str, Tensor]:
        total_effect = self._compute_total_effect(pathways)
        log_target = total_effect.detach().log_softmax(-1)
        divergence = (log_target.exp() * (log_target - direct_effect.log_softmax(-1))).sum(-1)
        losses = {"answer": pathways.cross_entropy(total_effect), "kl": self.settings.kl_weight * divergence}
        for name, classifier in self.branch_classifiers.items():
            branch_logits = classifier(getattr(pathways, name).logits)
            losses[name] = self.branch_weights[name] * pathways.cross_entropy(branch_logits)
        return losses

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        return self._compute_losses(pathways, self._compute_static_direct_effect(pathways))

    def scores(self, pathways: Pathways) -> Tensor:
        total_effect, question_logits = self._compute_total_effect(pathways), pathways.question.logits
        if "question" in self.branch_classifiers:
            question_logits = self.branch_classifiers["question"](question_logits)
        indirect_effect = total_effect - self.strength * self._compute_inference_direct_effect(pathways)
        is_plausible = compute_plausibility_mask(total_effect, question_logits, self.settings.plausibility)
        return indirect_effect.masked_fill(~is_plausible, -math.inf)
