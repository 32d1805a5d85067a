"""Checks that a model's weights fit in memory before they are downloaded."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from hf_debias.backbones.loading import count_parameters, resolve_dtype
from hf_debias.backbones.registry import get_backbone_class
from hf_debias.backbones.source import ModelSource
from hf_debias.cli.arguments.parser import get_flag_name
from hf_debias.errors import UserError
from hf_debias.training.config import DebiasConfig

SMALL_MODEL, SMALL_MODEL_FAMILY = "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3"
# The model of the README's recipe, so that the check of that recipe needs no network access.
PARAMETER_COUNTS = {"llava-hf/llava-1.5-7b-hf": 7.06e9}
NF4_BYTES_PER_PARAMETER = 0.65  # an average: the embeddings and the vision model are not quantized
MIN_OVERHEAD_FACTOR = 1.2  # for the adapters, their optimizer state and the activations of one image


def get_total_memory(device: torch.device) -> int | None:
    """Get the memory size of a device.

    Args:
        device: The training device.

    Returns:
        Its size in bytes, or `None` if it is neither a CPU nor a CUDA GPU.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total if device.type == "cpu" else None


def check_model_fits(model: ModelSource | str, dataset: str, config: DebiasConfig, command: Sequence[str]) -> None:
    """Raise `UserError`, with a command that needs less memory, if the weights alone exceed the device's memory.

    Args:
        model: The identified model, or a key of `PARAMETER_COUNTS`.
        dataset: The value of `--dataset`.
        config: The run's config.
        command: The command line that started the run.
    """
    total_bytes = get_total_memory(config.device)
    is_sharded = config.fsdp or config.deepspeed or config.distributed_state.distributed_type in ("FSDP", "DEEPSPEED")
    if total_bytes is None or is_sharded:
        return
    if isinstance(model, str):
        name, parameter_count = model, PARAMETER_COUNTS[model]
    elif model.spec:
        name, parameter_count = model.origin, count_parameters(model.spec, model.pretrained_reference, model.options)
    else:  # The models that are trained from scratch are small.
        return
    is_cpu, options = config.device.type == "cpu", config.get_backbone_options()
    replica_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_cpu else 1
    parameter_size = NF4_BYTES_PER_PARAMETER if options.load_in_4bit else resolve_dtype(options, config.device).itemsize
    required_bytes = MIN_OVERHEAD_FACTOR * replica_count * parameter_count * parameter_size
    if required_bytes <= total_bytes:
        return
    if not is_cpu and MIN_OVERHEAD_FACTOR * parameter_count * NF4_BYTES_PER_PARAMETER <= total_bytes:
        command = [*command, "--load_in_4bit", "true", "--activation_checkpointing", "true"]
    else:
        small_model_names = get_backbone_class(SMALL_MODEL_FAMILY).list_option_names(SMALL_MODEL_FAMILY)
        inapplicable_names = options.get_explicit_values().keys() - (small_model_names - {"model_revision"})
        command = [*_remove_flags(command, inapplicable_names), "--model_name_or_path", SMALL_MODEL]
        if not Path(dataset).exists():  # A benchmark would start a download of many gigabytes.
            command += ["--dataset", "scenes"]
    raise UserError(
        f"{name} needs at least {required_bytes / 1e9:.0f} GB, and this machine has {total_bytes / 1e9:.0f} GB "
        f"{'and no GPU' if is_cpu else 'on its GPU'}. No weights or data were downloaded. This command fits:\n\n"
        f"  {shlex.join(command)}"
    )


def _remove_flags(command: Sequence[str], names: set[str]) -> list[str]:
    """Return `command` without the flags `names` and their values."""
    arguments, is_removed = [], False
    for argument in command:
        if name := get_flag_name(argument):
            is_removed = name.replace("-", "_") in names
        if not is_removed:
            arguments.append(argument)
    return arguments
