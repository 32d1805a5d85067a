"""The config and the trainer of AUGI, for convenience. `DebiasTrainer` runs any method without such classes."""

from dataclasses import dataclass

from hf_debias.config_fields import create_field
from hf_debias.objectives.augi import AUGISettings
from hf_debias.training.config import DebiasConfig
from hf_debias.training.trainer import DebiasTrainer


@dataclass
class AUGIConfig(AUGISettings, DebiasConfig):
    """`DebiasConfig` with AUGI's settings as fields."""

    method: str = create_field("augi", "The method, which this config fixes.", ["augi"])


class AUGITrainer(DebiasTrainer):
    """Fine-tunes with AUGI, whose correction grows with the model's uncertainty.

    From "Harnessing Model Uncertainty for Adaptive Causal Debiasing in Visual Question Answering".
    """

    config_class = AUGIConfig
