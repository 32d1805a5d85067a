"""Loads a transformers model, with or without a saved adapter."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.utils import cached_file, extract_commit_hash

from hf_debias.backbones.adapters import create_saved_adapter
from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.pretrained import PretrainedComponent, PretrainedSpec, is_same_weight_sample, sample_weights
from hf_debias.errors import UserError, format_option
from hf_debias.serialization.local_paths import resolve_anonymized_path

ModelReference = tuple[str, str | None]  # a Hub id or a directory, and a revision


def resolve_dtype(options: BackboneOptions, device: torch.device) -> torch.dtype:
    """Select the dtype of the frozen weights.

    Args:
        options: Its `dtype` takes precedence over its `default_dtype`.
        device: Determines the dtype if `options` has neither.

    Returns:
        The dtype.
    """
    if name := options.dtype or options.default_dtype:
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32


def resolve_base_model(adapter_config: dict[str, Any], options: BackboneOptions) -> ModelReference:
    """Select an adapter's base model.

    Args:
        adapter_config: The content of `adapter_config.json`.
        options: Its `base_model` takes precedence over the recorded one.

    Returns:
        The model's name and revision.
    """
    if options.base_model:
        return options.base_model, None
    if not (name := adapter_config["base_model_name_or_path"]):
        raise UserError(f"This adapter does not record its base model. Name it with {format_option('base_model')}.")
    return resolve_anonymized_path(name, "base_model"), adapter_config.get("revision")


def count_parameters(spec: PretrainedSpec, reference: ModelReference, options: BackboneOptions) -> int:
    """Count a model's parameters from its config alone.

    Args:
        spec: The family's specification.
        reference: The model's name and revision.
        options: Provides the Hub token and cache.

    Returns:
        The number of parameters.
    """
    config = spec.load_config(reference[0], revision=reference[1], **options.hub_keywords)
    with torch.device("meta"):
        return getattr(spec.model_class, "from_config", spec.model_class)(config).num_parameters()


def load_base_model(
    spec: PretrainedSpec, source: Any, options: BackboneOptions, device: torch.device, processor: Any = None
) -> PretrainedComponent:
    """Load a model that has no saved adapter.

    Args:
        spec: The family's specification.
        source: A Hub id, a directory or a loaded model.
        options: Provides the revision, the dtype and the quantization.
        device: Where to load it.
        processor: The processor to use instead of the model's. It is copied.

    Returns:
        The model and its processor.
    """
    is_loaded = isinstance(source, nn.Module)
    name = source.name_or_path if is_loaded else source
    if processor is not None:
        processor = copy.deepcopy(processor)
    elif name:
        processor = spec.load_processor(name, revision=options.model_revision, **options.hub_keywords)
    else:
        raise UserError(
            "This model was not loaded from a name or a directory, so pass its processor as processing_class."
        )
    if is_loaded:
        _check_architecture(spec, source.config, name or "This model")
    model = source if is_loaded else _load_weights(spec, (name, options.model_revision), options, device)
    return PretrainedComponent(spec, model, processor)


def load_adapted_model(
    spec: PretrainedSpec,
    directory: Path,
    base_reference: ModelReference,
    expected_weight_sample: list[float] | None,
    options: BackboneOptions,
    device: torch.device,
    processor: Any = None,
) -> PretrainedComponent:
    """Load an adapter's base model, and create the adapter's layers.

    Args:
        spec: The family's specification.
        directory: The adapter's directory.
        base_reference: The base model.
        expected_weight_sample: The base model's sample in training; `None` for another tool's adapter.
        options: Provides the dtype and the quantization.
        device: Where to load it.
        processor: The processor to use instead of the adapter's. It is copied.

    Returns:
        The model, whose adapter weights are still to be loaded, and its processor.
    """
    has_processor = (directory / "tokenizer_config.json").exists()
    name, revision = (str(directory), None) if has_processor else base_reference
    saved_processor = spec.load_processor(name, revision=revision, **options.hub_keywords)
    if processor is not None:
        check_same_vocabulary(processor, saved_processor)
    processor = saved_processor if processor is None else copy.deepcopy(processor)
    model = _load_weights(spec, base_reference, options, device)
    if expected_weight_sample and not is_same_weight_sample(sample_weights(model), expected_weight_sample):
        raise UserError(
            f"The adapter in {directory} is incompatible with {base_reference[0]}: it was trained on other weights."
        )
    return PretrainedComponent(spec, create_saved_adapter(model, directory), processor)


def check_same_vocabulary(processor: Any, model_processor: Any) -> None:
    """Raise `UserError` unless a user's processor has the tokens that a model was trained with.

    Args:
        processor: The value of `processing_class`.
        model_processor: The model's processor or tokenizer; `None` if it has none.
    """
    tokenizers = [getattr(value, "tokenizer", value) for value in (processor, model_processor)]
    if model_processor is None or tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        raise UserError("`processing_class` has a different vocabulary from the model. Omit it.")


def _check_architecture(spec: PretrainedSpec, config: Any, name: str) -> None:
    """Another task's checkpoint would load, with random values for the weights that it lacks."""
    if spec.architecture and config.architectures and spec.architecture not in config.architectures:
        raise UserError(
            f"{name} is a {config.architectures[0]}, which does not support VQA. Use a {spec.architecture}, such as "
            f"{spec.example_model}."
        )


def _load_weights(
    spec: PretrainedSpec, reference: ModelReference, options: BackboneOptions, device: torch.device
) -> Any:
    name, dtype = reference[0], resolve_dtype(options, device)
    hub_keywords = {"revision": reference[1], **options.hub_keywords}
    config = spec.load_config(name, **hub_keywords)
    _check_architecture(spec, config, name)
    quantization_keywords = {}
    if options.load_in_4bit:
        quantization_keywords["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*spec.vision_modules, spec.output_head],
        )
    model = spec.model_class.from_pretrained(
        name,
        config=config,
        dtype=dtype,
        device_map={"": device},
        attn_implementation=spec.attention_implementation,
        **hub_keywords,
        **quantization_keywords,
    )
    if not Path(name).is_dir():
        model.hub_commit = extract_commit_hash(cached_file(name, "config.json", **hub_keywords), None)
    return model
