"""Merges a generator's adapter into its base model."""

import copy
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from hf_debias.backbones.base import Backbone
from hf_debias.backbones.generative.causal_lm import CausalLMBackbone
from hf_debias.backbones.pretrained import MERGED_OPTIONS_KEY, MERGED_PIXEL_SCALE_KEY
from hf_debias.processing.collator import GenerativeCollator


def is_mergeable(backbone: Backbone[Any]) -> bool:
    """Check whether transformers alone could run a merged model.

    Args:
        backbone: Any backbone.

    Returns:
        True for a generator that has a transformers class.
    """
    return bool(backbone.pretrained and backbone.pretrained.spec.usage_example)


def save_merged(backbone: Backbone[Any], directory: Path) -> None:
    """Write a stand-alone model, with its prompt, its image settings and greedy decoding.

    Args:
        backbone: A mergeable backbone with an adapter. It is not usable afterwards.
        directory: The output directory.
    """
    pretrained, options = backbone.pretrained, backbone.get_saved_options()
    assert pretrained is not None
    model = pretrained.model
    if options.pop("load_in_4bit"):
        # The adapter was trained against the quantized weights, so it is added to their dequantized values.
        state = get_peft_model_state_dict(model, save_embedding_layers=False)
        config, dtype = copy.deepcopy(model.active_peft_config), pretrained.dtype
        model = PeftModel(model.unload().dequantize(dtype), config)
        set_peft_model_state_dict(model, state)
    merged_model = model.merge_and_unload(safe_merge=True)
    setattr(merged_model.config, MERGED_OPTIONS_KEY, options)
    if backbone.pixel_scale:
        setattr(merged_model.config, MERGED_PIXEL_SCALE_KEY, backbone.pixel_scale)
    merged_model.save_pretrained(directory)
    pretrained.processor.save_pretrained(directory)
    if merged_model.can_generate():
        _write_greedy_config(backbone, merged_model.generation_config, directory)


def _write_greedy_config(backbone: Backbone[Any], original: GenerationConfig, directory: Path) -> None:
    """Keep only the token ids of `original`, whose sampling and penalties would change the answers."""
    token_ids = {name: value for name, value in original.to_diff_dict().items() if name.endswith("_token_id")}
    if isinstance(backbone, CausalLMBackbone):
        token_ids["eos_token_id"] = sorted(set(backbone.get_stop_token_ids()))
    assert isinstance(backbone.collator, GenerativeCollator)
    config = GenerationConfig(do_sample=False, max_new_tokens=backbone.collator.max_answer_length, **token_ids)
    # vLLM ignores `do_sample` and is greedy only at temperature 0, which `save_pretrained` refuses to write.
    config.temperature = 0.0
    config.to_json_file(directory / GENERATION_CONFIG_NAME)
