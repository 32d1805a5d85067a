"""The config and the trainer of BayesVQA, for convenience. `DebiasTrainer` runs any method without such classes."""

from dataclasses import dataclass

from hf_debias.config_fields import create_field
from hf_debias.objectives.bayesvqa.objective import BayesVQASettings
from hf_debias.training.config import DebiasConfig
from hf_debias.training.trainer import DebiasTrainer


@dataclass
class BayesVQAConfig(BayesVQASettings, DebiasConfig):
    """`DebiasConfig` with BayesVQA's settings as fields."""

    method: str = create_field("bayesvqa", "The method, which this config fixes.", ["bayesvqa"])


class BayesVQATrainer(DebiasTrainer):
    """Fine-tunes with BayesVQA, which perturbs the fused state under the guidance of its energy.

    From "BayesVQA: Energy-Guided Bayesian Debiasing for Language-Bias-Robust Visual Question Answering".
    """

    config_class = BayesVQAConfig
