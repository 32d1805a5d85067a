"""The paper's counterfactual form of AUGI for classifiers."""

from collections.abc import Sequence

from torch import Tensor

from hf_debias.errors import UserError, format_option
from hf_debias.objectives.augi.calibration import fit_score_parameters
from hf_debias.objectives.augi.gates import Gates
from hf_debias.objectives.augi.settings import PAPER, AUGISettings
from hf_debias.objectives.base import SettingDefault
from hf_debias.objectives.baselines.cfvqa import CFVQA
from hf_debias.pathways import BackboneType, Layout, Pathways


class FusedAUGI(CFVQA):
    """CF-VQA whose direct effect includes a gated fraction of the joint and vision logits (Eq. 5-7).

    Attributes:
        gates: The gates of the joint pathway and, unless `fusion` is `rubi`, the vision pathway.
    """

    paper = PAPER
    Settings = AUGISettings
    setting_defaults = CFVQA.setting_defaults | {
        "fusion": SettingDefault("sum", as_printed="linear"),
        "gate_error_weight": SettingDefault(1.0, as_printed=0.0),
        "fit_gates": SettingDefault(True, as_printed=False),
    }

    @classmethod
    def supports_backbone(cls, backbone_type: BackboneType, settings: AUGISettings) -> bool:
        return super().supports_backbone(backbone_type, settings) and settings.fuses_branches

    def __init__(self, settings: AUGISettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        settings = self.settings
        if not self.needs.vision and (settings.uncertainty_branch == "vision" or settings.vision_gate is not None):
            raise UserError(
                f"{format_option('fusion', 'rubi')} has no vision branch, which {format_option('vision_gate')} and "
                f"{format_option('uncertainty_branch', 'vision')} require. Remove those options or use another fusion."
            )
        self.gates = Gates(settings, layout, ["joint", "vision"] if self.needs.vision else ["joint"])
        self.requires_calibration = bool(settings.fit_gates and self.gates.learned_gates)

    def _compute_adaptive_direct_effect(self, pathways: Pathways, gates: dict[str, Tensor]) -> Tensor:
        joint, question, vision = (logits.detach() for logits in self._get_branch_logits(pathways))
        joint = self.constant.lerp(joint, gates["joint"][:, None])
        if "vision" in gates:
            vision = self.constant.lerp(vision, gates["vision"][:, None])
        return self.fuse_logits(joint, question, vision)

    def _compute_inference_direct_effect(self, pathways: Pathways) -> Tensor:
        return self._compute_adaptive_direct_effect(pathways, self.gates(pathways, self.compute_uncertainty(pathways)))

    def forward(self, pathways: Pathways) -> dict[str, Tensor]:
        gates, gate_losses = self.gates.run_training_step(pathways, self._compute_total_effect(pathways).detach())
        if self.settings.kl == "adaptive":
            direct_effect = self._compute_adaptive_direct_effect(pathways, gates)
        else:
            direct_effect = self._compute_static_direct_effect(pathways)
        return self._compute_losses(pathways, direct_effect) | gate_losses

    def compute_uncertainty(self, pathways: Pathways) -> Tensor:
        return self.gates.measure_uncertainty(pathways, self._compute_total_effect(pathways))[0]

    def calibrate(self, validation_batches: Sequence[Pathways]) -> None:
        priors = [pathways.prior for pathways in validation_batches]
        parameters = list(self.gates.learned_gates.parameters())
        fit_score_parameters(self.scores, parameters, validation_batches, priors, self.strength)
