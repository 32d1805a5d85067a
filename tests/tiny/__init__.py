"""Tiny random models in each family's checkpoint format.

Each family's module defines `build_model(directory)`, which saves the model and returns the options that load it.
"""

import os
from functools import cache
from importlib import import_module
from pathlib import Path

from transformers import set_seed

DECODERS = ("llava", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")  # those with a chat processor in transformers
BLIPS = ("blip", "blip2_opt", "blip2_t5")
GENERATORS = (*DECODERS, "qwen_vl", *BLIPS)
FROM_SCRATCH = ("updn", "san", "smrl")
CLASSIFIERS = (*FROM_SCRATCH, "lxmert", *(f"{name}_classifier" for name in BLIPS))
BACKBONES = GENERATORS + CLASSIFIERS
# These share almost all their code with another backbone, so their training tests are marked slow.
VARIANTS = ("qwen2_5_vl", "blip2_opt_classifier", "blip2_t5_classifier")
PRETRAINED = tuple(name for name in BACKBONES if name not in FROM_SCRATCH)


@cache
def get_model_options(backbone):
    """Build `backbone`, and return `model_name_or_path` and the other options that keep it tiny and offline."""
    set_seed(0)
    directory = Path(os.environ["HF_DEBIAS_CACHE"]) / f"tiny-{backbone}-{os.getpid()}"
    return import_module(f"tiny.{backbone}").build_model(directory)
