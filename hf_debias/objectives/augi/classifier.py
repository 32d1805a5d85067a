"""The default form of AUGI for classifiers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hf_debias.objectives.augi.calibration import fit_score_parameters
from hf_debias.objectives.augi.gates import Gates
from hf_debias.objectives.augi.settings import PAPER, AUGISettings
from hf_debias.objectives.base import Objective, SettingDefault
from hf_debias.objectives.baselines.cfvqa import compute_plausibility_mask
from hf_debias.objectives.baselines.logit_adjust import compute_prior_offset
from hf_debias.pathways import Layout, Needs, Pathways
from hf_debias.serialization.state_keys import ModuleWithStateKeys

MIN_PRIOR_PROBABILITY = 1e-6  # gives an answer with a count of zero a finite logit


class ClassifierAUGI(Objective, ModuleWithStateKeys):
    """Trains on `logits + log(prior)`. Inference subtracts the residual prior, scaled by the gate.

    Attributes:
        gates: The gate of the joint pathway.
        residual_prior_scale: The coefficient of the log prior that remains in the joint logits. It can be estimated
            only on held-out questions, so it is 0 until `calibrate` runs.
    """

    paper = PAPER
    Settings = AUGISettings
    backbone_types = ("classifier",)
    setting_defaults = {
        "question_weight": SettingDefault(1.0, as_printed=1.0),
        "plausibility": SettingDefault(0.01, as_printed=0.0),
        "gate_error_weight": SettingDefault(1.0, as_printed=0.0),
        "fit_gates": SettingDefault(True, as_printed=False),
    }
    state_keys = {"residual_prior_scale": "leftover"}

    def __init__(self, settings: AUGISettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        settings = self.settings
        uses_vision = bool(settings.vision_gate) or settings.uncertainty_branch == "vision"
        self.inference_needs = Needs(question=True, vision=uses_vision)
        self.needs = Needs(question=True, vision=uses_vision, prior=settings.offset_prior == "counted")
        self.gates = Gates(settings, layout, ["joint"])
        self.residual_prior_scale = nn.Parameter(torch.zeros(1), requires_grad=False)
        # Validation images have the training split's visual shortcut, so they favor the checkpoint that uses it most.
        self.supports_checkpoint_selection = not settings.vision_gate
        self.requires_calibration = bool(settings.fit_gates)

    def _compute_prior(self, pathways: Pathways, bias_logits: Tensor) -> Tensor:
        """Return the softmax of `bias_logits`, after adding the vision logits scaled by `vision_gate` if it is set."""
        if self.settings.vision_gate:
            bias_logits = bias_logits + self.settings.vision_gate * pathways.vision.logits
        return bias_logits.softmax(-1)

    def _compute_training_bias_logits(self, pathways: Pathways) -> Tensor:
        """Return the log of the counted prior, or the detached question logits if `offset_prior` is `blind`.

        The counted prior is accurate from the first step, whereas the question branch must be trained first.
        """
        if self.needs.prior:
            return pathways.prior.clamp(min=MIN_PRIOR_PROBABILITY).log()
        return pathways.question.logits.detach()

    def _compute_total_effect(self, pathways: Pathways, bias_logits: Tensor | None = None) -> Tensor:
        """Return the joint logits plus the prior offset. `bias_logits` defaults to the question logits."""
        prior = self._compute_prior(pathways, pathways.question.logits if bias_logits is None else bias_logits)
        return pathways.joint.logits + self.strength * compute_prior_offset(prior)

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        bias_logits = self._compute_training_bias_logits(pathways)
        losses = {
            "answer": pathways.cross_entropy(self._compute_total_effect(pathways, bias_logits)),
            "question": self.settings.question_weight * pathways.cross_entropy(pathways.question.logits),
        }
        if self.needs.vision:
            # Adding `bias_logits` stops the vision branch from learning the answer frequencies a second time.
            vision_loss = pathways.cross_entropy(pathways.vision.logits + bias_logits)
            losses["vision"] = self.settings.vision_weight * vision_loss
        _, gate_losses = self.gates.run_training_step(pathways, self._compute_total_effect(pathways).detach())
        return losses | gate_losses

    def compute_uncertainty(self, pathways: Pathways) -> Tensor:
        return self.gates.measure_uncertainty(pathways, self._compute_total_effect(pathways))[0]

    def scores(self, pathways: Pathways) -> Tensor:
        gate = self.gates(pathways, self.compute_uncertainty(pathways))["joint"]
        offset = compute_prior_offset(self._compute_prior(pathways, pathways.question.logits))
        scores = pathways.joint.logits - self.residual_prior_scale * 2 * gate[:, None] * offset
        is_plausible = compute_plausibility_mask(
            self._compute_total_effect(pathways), pathways.question.logits, self.settings.plausibility
        )
        return scores.masked_fill(~is_plausible, -math.inf)

    def calibrate(self, validation_batches: Sequence[Pathways]) -> None:
        self.residual_prior_scale.zero_().requires_grad_()
        priors = [
            self._compute_prior(pathways, self._compute_training_bias_logits(pathways))
            for pathways in validation_batches
        ]
        parameters = [self.residual_prior_scale, *self.gates.learned_gates.parameters()]
        fit_score_parameters(self.scores, parameters, validation_batches, priors, self.strength)
        self.residual_prior_scale.requires_grad_(False)
