"""AUGI: a gate computes the strength of each question's correction from the model's uncertainty."""

from hf_debias.objectives.augi.classifier import ClassifierAUGI
from hf_debias.objectives.augi.fused_classifier import FusedAUGI
from hf_debias.objectives.augi.generator import GeneratorAUGI
from hf_debias.objectives.augi.settings import PAPER, AUGISettings

__all__ = ["PAPER", "AUGISettings", "ClassifierAUGI", "FusedAUGI", "GeneratorAUGI"]
