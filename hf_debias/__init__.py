"""Fine-tune visual question answering models to answer from the image, and show whether they do."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `hf-debias --help` and the data tools do not pay for torch.
_MODULE_OF = {
    "AUGIConfig": "training.augi",
    "AUGITrainer": "training.augi",
    "Backbone": "backbones.base",
    "BayesVQAConfig": "training.bayesvqa",
    "BayesVQATrainer": "training.bayesvqa",
    "CausalLMBackbone": "backbones.generative.causal_lm",
    "DebiasConfig": "training.config",
    "DebiasTrainer": "training.trainer",
    "Encoding": "backbones.classification.outputs",
    "Layout": "pathways",
    "Needs": "pathways",
    "Objective": "objectives.base",
    "Pathways": "pathways",
    "PretrainedClassifierBackbone": "backbones.classification.pretrained_classifier",
    "PretrainedSpec": "backbones.pretrained",
    "RegionClassifierBackbone": "backbones.classification.region_classifier",
    "RunningStatistics": "objectives.running_statistics",
    "Seq2SeqBackbone": "backbones.generative.seq2seq",
    "UserError": "errors",
    "VQAModel": "model",
    "evaluate_vqa": "evaluation",
    "load_vqa": "data",
    "register_backbone": "backbones.registry",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
