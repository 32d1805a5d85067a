"""AUGI for generators."""

import torch
from torch import Tensor

from hf_debias.errors import UserError, format_option
from hf_debias.objectives.augi.gates import Gates
from hf_debias.objectives.augi.settings import PAPER, AUGISettings
from hf_debias.objectives.base import Objective, SettingDefault
from hf_debias.objectives.baselines.logit_adjust import compute_prior_offset
from hf_debias.pathways import Layout, Needs, Pathways


class GeneratorAUGI(Objective):
    """Cross-entropy with a logit offset and a loss weight, both computed from the prior and scaled by the gate.

    The adapter learns the entire correction, so inference uses the unmodified logits.

    Attributes:
        gates: The gate of the joint pathway.
    """

    paper = PAPER
    Settings = AUGISettings
    backbone_types = ("generator",)
    setting_defaults = {
        "regulariser": SettingDefault("offset", as_printed="penalty"),
        "question_weight": SettingDefault(0.0, as_printed=0.0),
        "gate_error_weight": SettingDefault(1.0, as_printed=0.0),
        "debias_from": SettingDefault(0.2, as_printed=0.0),
        "debias_ramp": SettingDefault(0.2, as_printed=0.0),
    }

    def __init__(self, settings: AUGISettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        settings = self.settings
        if settings.vision_gate is not None or settings.fusion is not None or settings.kl != "static":
            raise UserError(
                f"{format_option('vision_gate')}, {format_option('fusion')} and {format_option('kl')} apply to "
                "classifiers only, because a generator does not fuse branches. Remove them or use a classifier."
            )
        self.gates = Gates(settings, layout, ["joint"])
        trains_question_branch = settings.regulariser == "penalty" or bool(settings.question_weight)
        reads_question_branch = settings.offset_prior == "blind" or settings.uncertainty_branch == "question"
        self.needs = Needs(
            question=trains_question_branch or reads_question_branch,
            vision=settings.uncertainty_branch == "vision",
            prior=settings.offset_prior == "counted",
            unimodal_gradient=trains_question_branch,
        )

    @property
    def uncertainty_needs(self) -> Needs:
        branch = self.settings.uncertainty_branch
        return Needs(question=branch == "question", vision=branch == "vision")

    def _compute_ramp_weight(self, progress: float) -> float:
        """Return the debiasing weight at `progress`: 0 until `debias_from`, then linear up to 1 over `debias_ramp`.

        A model that does not use the image yet would only learn to invert the prior.
        """
        elapsed = progress - self.settings.debias_from
        return (
            float(elapsed >= 0)
            if not self.settings.debias_ramp
            else min(max(elapsed / self.settings.debias_ramp, 0), 1)
        )

    def _compute_corrected_loss(self, pathways: Pathways, scale: Tensor) -> Tensor:
        """Return the [Q] cross-entropy with the prior correction, scaled per question by `scale`.

        A logit offset and a loss weight each cancel the prior, so `reweighting` divides the correction between them.
        The weights are normalized to a mean of 1 under the prior.
        """
        prior = pathways.prior if self.needs.prior else pathways.question.logits.detach().softmax(-1)
        correction = scale[pathways.owner, None] * compute_prior_offset(prior)
        reweighting = self.settings.reweighting
        class_weights = (-reweighting * correction).exp()
        mean_weight = (prior * class_weights).sum(-1)
        label_weights = torch.where(mean_weight > 0, pathways.gather_label_values(class_weights) / mean_weight, 1)
        log_probabilities = (pathways.joint.logits + (1 - reweighting) * correction).log_softmax(-1)
        return -pathways.per_question(label_weights * pathways.gather_label_values(log_probabilities))

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        logits = pathways.joint.logits
        gates, losses = self.gates.run_training_step(pathways, logits)
        # Without `detach`, the loss would drive the gate to 0.
        scale = self.strength * self._compute_ramp_weight(pathways.progress) * gates["joint"].detach()
        if self.settings.regulariser == "penalty":
            losses["blind_penalty"] = scale * pathways.answer_probability(pathways.question.logits)
            answer_loss = pathways.cross_entropy(logits)
        else:
            answer_loss = self._compute_corrected_loss(pathways, 2 * scale)
        if self.settings.question_weight:
            losses["question"] = self.settings.question_weight * pathways.cross_entropy(pathways.question.logits)
        return {"answer": answer_loss, **losses}

    def compute_uncertainty(self, pathways: Pathways) -> Tensor:
        return self.gates.measure_uncertainty(pathways, pathways.joint.logits)[0]

    def scores(self, pathways: Pathways) -> Tensor:
        if self.settings.uncertainty_branch == "joint":  # decoding computes only the joint branch
            pathways.notes["uncertainty"] = self.compute_uncertainty(pathways)
        return pathways.joint.logits

    def compute_answer_details(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"gate": self.gates.compute_gates(metrics["uncertainty"])["joint"]} if metrics else {}
