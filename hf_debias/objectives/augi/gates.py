"""AUGI's gates, which map a question's uncertainty to the strength of the intervention on each pathway."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from hf_debias.config_fields import ValueRange, create_field
from hf_debias.objectives.running_statistics import RunningStatistics
from hf_debias.objectives.uncertainty import (
    Ensemble,
    compute_ensemble_variance,
    compute_entropy,
    compute_margin_uncertainty,
)
from hf_debias.pathways import Branch, Layout, Pathways
from hf_debias.serialization.state_keys import ModuleWithStateKeys

MAX_Z_SCORE = 4.0  # the running variance can be near zero in the first steps
MIN_ERROR_RATE = 0.05


@dataclass
class GateSettings:
    """The settings of `Gates`.

    Attributes:
        uncertainty: The uncertainty measure.
        uncertainty_branch: The branch whose uncertainty is measured.
        ensemble_heads: The number of heads in the ensemble.
        gate: The gate function.
        gate_hidden_size: The hidden size of the MLP gate.
        gate_regulariser: The weight of Eq. 8's regularizer.
        gate_error_weight: The weight of the loss that trains the gates to predict errors.
        joint_gate: A constant gate for the joint pathway, or `None` for a learned one.
        vision_gate: A constant gate for the vision pathway.
    """

    uncertainty: str = create_field("entropy", "The uncertainty measure.", ["entropy", "margin", "ensemble"])
    uncertainty_branch: str = create_field(
        "joint", "The branch whose uncertainty is measured.", ["joint", "question", "vision"]
    )
    ensemble_heads: int = create_field(5, "The number of heads in the ensemble.", ValueRange(2))
    gate: str = create_field("sigmoid", "Eq. 4's scaled sigmoid, or Appendix A's MLP.", ["sigmoid", "mlp"])
    gate_hidden_size: int = create_field(16, "The hidden size of the MLP gate.", ValueRange(1))
    gate_regulariser: float = create_field(
        0.05, "The weight of Eq. 8's regularizer, which penalizes gates near 0 or 1.", ValueRange(0)
    )
    gate_error_weight: float | None = create_field(
        None, "The weight of the loss that raises the gates for incorrect predictions. Default: 1.", ValueRange(0)
    )
    joint_gate: float | None = create_field(None, "Fix the joint pathway's gate at this value.", ValueRange(0, 1))
    vision_gate: float | None = create_field(
        None, "Classifiers: fix the vision pathway's gate at this value.", ValueRange(0, 1)
    )


class SigmoidGate(ModuleWithStateKeys):
    """The argument of Eq. 4's sigmoid, initialized to the identity function.

    Attributes:
        steepness: The slope, before the softplus that makes it positive.
        center: The z-score at which the gate is 0.5.
    """

    state_keys = {"center": "centre"}

    def __init__(self) -> None:
        super().__init__()
        self.steepness = nn.Parameter(torch.tensor([math.log(math.e - 1)]))  # FSDP does not support scalar parameters
        self.center = nn.Parameter(torch.zeros(1))

    def forward(self, z_score: Tensor) -> Tensor:
        """Compute the gate's logit.

        Args:
            z_score: [Q] the standardized uncertainty.

        Returns:
            [Q] the logits.
        """
        return softplus(self.steepness) * (z_score - self.center)


def _build_mlp_gate(hidden_size: int) -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(0, (-1, 1)), nn.Linear(1, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 1), nn.Flatten(0)
    )


class Gates(ModuleWithStateKeys):
    """One gate per pathway. All gates take the same standardized uncertainty as input.

    Args:
        settings: The resolved settings.
        layout: The backbone's output sizes.
        pathway_names: The pathways to gate: `joint`, and optionally `vision`.

    Attributes:
        fixed_values: The constant gate of each pathway, or `None` where the gate is learned.
        learned_gates: The module that computes the logit of each learned gate.
        uncertainty_statistics: The running statistics of the raw uncertainty.
        error_rate: The running statistics of the 0-1 prediction error.
        ensemble: The ensemble if `settings.uncertainty` is `ensemble`, and otherwise `None`.
    """

    state_keys = {"learned_gates": "learned", "uncertainty_statistics": "statistics"}

    def __init__(self, settings: GateSettings, layout: Layout, pathway_names: list[str]) -> None:
        super().__init__()
        self.settings = settings
        self.fixed_values = {name: getattr(settings, f"{name}_gate") for name in pathway_names}
        self.learned_gates = nn.ModuleDict(
            {
                name: SigmoidGate() if settings.gate == "sigmoid" else _build_mlp_gate(settings.gate_hidden_size)
                for name, value in self.fixed_values.items()
                if value is None
            }
        )
        self.uncertainty_statistics = RunningStatistics()
        self.error_rate = RunningStatistics()
        self.ensemble = None
        if settings.uncertainty == "ensemble":
            hidden_size = getattr(layout, f"{settings.uncertainty_branch}_width")
            self.ensemble = Ensemble(settings.ensemble_heads, hidden_size, layout.classes)

    def measure_uncertainty(self, pathways: Pathways, joint_logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Measure the uncertainty of `settings.uncertainty_branch`.

        Args:
            pathways: The batch.
            joint_logits: [S, A] the logits to use for the joint branch.

        Returns:
            [Q] the detached raw uncertainty, and [M, S, A] the ensemble's logits, or `None` without an ensemble.
        """
        branch = Branch(pathways.joint.hidden, joint_logits)
        if self.settings.uncertainty_branch != "joint":
            branch = getattr(pathways, self.settings.uncertainty_branch)
        member_logits = self.ensemble(branch.hidden, branch.logits) if self.ensemble else None
        with torch.no_grad():
            if member_logits is not None:
                slot_uncertainty = compute_ensemble_variance(member_logits)
            elif self.settings.uncertainty == "entropy":
                slot_uncertainty = compute_entropy(branch.logits)
            else:
                slot_uncertainty = compute_margin_uncertainty(branch.logits)
            return pathways.per_question(slot_uncertainty, with_stop=False), member_logits

    def compute_gates(self, uncertainty: Tensor) -> dict[str, Tensor]:
        """Compute the gate of each pathway.

        Args:
            uncertainty: [Q] the raw uncertainty.

        Returns:
            [Q] gates from 0 to 1, by pathway name.
        """
        z_score = self._compute_z_score(uncertainty)
        return {
            name: self.learned_gates[name](z_score).sigmoid() if value is None else torch.full_like(z_score, value)
            for name, value in self.fixed_values.items()
        }

    def forward(self, pathways: Pathways, uncertainty: Tensor) -> dict[str, Tensor]:
        """Compute the gates and add them to `pathways.notes` for logging.

        Args:
            pathways: The batch.
            uncertainty: [Q] the raw uncertainty.

        Returns:
            [Q] gates from 0 to 1, by pathway name.
        """
        gates = self.compute_gates(uncertainty)
        pathways.notes |= {"gate" if name == "joint" else f"{name}_gate": gate.detach() for name, gate in gates.items()}
        return gates

    def run_training_step(
        self, pathways: Pathways, joint_logits: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Record the batch in the running statistics, and compute the gates and their loss terms.

        Args:
            pathways: The batch, with labels.
            joint_logits: [S, A] the logits to use for the joint branch.

        Returns:
            [Q] gates by pathway name, and [Q] weighted loss terms by name.
        """
        uncertainty, member_logits = self.measure_uncertainty(pathways, joint_logits)
        errors = (~pathways.is_right(joint_logits)).float()
        self.uncertainty_statistics.observe(uncertainty)
        self.error_rate.observe(errors)
        gates = self(pathways, uncertainty)

        losses = {}
        if self.ensemble and member_logits is not None:
            losses["ensemble"] = self.ensemble.compute_loss(member_logits, pathways)
        if self.learned_gates:
            bernoulli_variance = torch.stack([gates[name] * (1 - gates[name]) for name in self.learned_gates]).sum(0)
            losses["gate_regulariser"] = -self.settings.gate_regulariser * bernoulli_variance
        if self.learned_gates and self.settings.gate_error_weight:
            losses["gate_error"] = self.settings.gate_error_weight * self._compute_error_loss(uncertainty, errors)
        return gates, losses

    def _compute_z_score(self, uncertainty: Tensor) -> Tensor:
        """Standardize `uncertainty` (Eq. 3), and clamp the result to `MAX_Z_SCORE` in both directions."""
        return self.uncertainty_statistics.standardize(uncertainty).clamp(-MAX_Z_SCORE, MAX_Z_SCORE)

    def _compute_error_loss(self, uncertainty: Tensor, errors: Tensor) -> Tensor:
        """Train the gates to predict `errors`, because the regularizer alone drives every gate to 0.5.

        The loss is class-balanced. Otherwise the gates would approach 0 as the error rate decreases.
        """
        error_rate = torch.where(self.error_rate.update_count > 0, self.error_rate.mean, 0.5)
        error_rate = error_rate.clamp(MIN_ERROR_RATE, 1 - MIN_ERROR_RATE)
        weight = 0.5 / torch.where(errors > 0, error_rate, 1 - error_rate)
        z_score = self._compute_z_score(uncertainty)
        losses = [
            binary_cross_entropy_with_logits(gate(z_score), errors, weight, reduction="none")
            for gate in self.learned_gates.values()
        ]
        return torch.stack(losses).sum(0)
