"""The settings of all three forms of AUGI."""

from dataclasses import dataclass

from hf_debias.config_fields import ValueRange, create_boolean_field, create_field
from hf_debias.objectives.augi.gates import GateSettings
from hf_debias.objectives.baselines.cfvqa import CFVQASettings

PAPER = "Harnessing Model Uncertainty for Adaptive Causal Debiasing in Visual Question Answering"


@dataclass
class AUGISettings(GateSettings, CFVQASettings):
    """AUGI's settings. The objective's `setting_defaults` resolve those that are `None`.

    Attributes:
        kl: Classifiers: the direct effect in the KL term.
        fit_gates: Classifiers: whether to fit the gates on the validation split.
        regulariser: Generators: the term that the gate scales.
        offset_prior: The source of the offset's prior in training.
        reweighting: Generators: the fraction of the correction that is applied as a loss weight.
        debias_from: Generators: the fraction of training after which the correction starts.
        debias_ramp: Generators: the fraction of training over which the correction increases to full strength.
    """

    kl: str = create_field(
        "static",
        "Classifiers: the direct effect in the KL term, from section 3.2 or Appendix A.",
        ["static", "adaptive"],
    )
    fit_gates: bool | None = create_boolean_field(
        None, "Classifiers: fit the gates on the validation split. Default: true."
    )
    regulariser: str | None = create_field(
        None,
        "Generators: the term that the gate scales, a logit offset (default) or a penalty on the blind branch.",
        ["offset", "penalty"],
    )
    offset_prior: str = create_field("counted", "The source of the offset's prior in training.", ["counted", "blind"])
    reweighting: float = create_field(
        0.5,
        "Generators: the fraction of the correction that is applied as a loss weight instead of a logit offset.",
        ValueRange(0, 1),
    )
    debias_from: float | None = create_field(
        None, "Generators: the fraction of training after which the correction starts. Default: 0.2.", ValueRange(0, 1)
    )
    debias_ramp: float | None = create_field(
        None,
        "Generators: the fraction of training over which the correction increases to full strength. Default: 0.2.",
        ValueRange(0, 1),
    )

    @property
    def fuses_branches(self) -> bool:
        """Whether a classifier uses the paper's counterfactual form, `FusedAUGI`."""
        return self.fusion is not None or self.kl != "static" or self.as_printed
