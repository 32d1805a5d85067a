"""Creates LoRA adapters on a model's language side, and explains why one does not fit."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

from hf_debias.backbones.options import BackboneOptions
from hf_debias.errors import UserError
from hf_debias.serialization.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hf_debias.serialization.weights import read_weights

_LORA_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_")
_LAYER_PATH = re.compile(r"\.layers\.\d+\..*")


def create_lora_config(
    peft_config: Any,
    options: BackboneOptions,
    default_targets: str,
    vision_modules: Iterable[str],
    unused_modules: str | None,
) -> LoraConfig:
    """Build the config of a new adapter.

    Args:
        peft_config: The user's config, which is not modified; or `None` to use `options`.
        options: Provides the `lora_*` options.
        default_targets: The `target_modules` of a config that has none, or "all-linear".
        vision_modules: Names of modules that a list of `target_modules` must not match in.
        unused_modules: A regular expression for more such modules.

    Returns:
        The config.
    """
    if peft_config is None:
        alpha = options.lora_alpha or 2 * options.lora_r
        peft_config = LoraConfig(r=options.lora_r, lora_alpha=alpha, lora_dropout=options.lora_dropout)
    if not isinstance(peft_config, LoraConfig):
        raise UserError(f"peft_config must be a LoraConfig, not a {type(peft_config).__name__}.")
    config = copy.deepcopy(peft_config)
    if config.target_modules in (None, "all-linear"):
        config.target_modules = default_targets
    elif not isinstance(config.target_modules, str):
        # A bare name such as "q_proj" would also match in the vision encoder.
        excluded = "|".join(filter(None, [*map(re.escape, vision_modules), unused_modules]))
        config.target_modules = rf"(?!{excluded})(.*\.)?({'|'.join(map(re.escape, sorted(config.target_modules)))})"
    return config


def create_adapter(model: nn.Module, config: LoraConfig) -> Any:
    """Add a new, trainable adapter.

    Args:
        model: The base model.
        config: The adapter's config.

    Returns:
        The `PeftModel`.
    """
    with _explain_target_errors(config, model, "peft_config"):
        return get_peft_model(model, config)


def create_saved_adapter(model: nn.Module, directory: Path) -> PeftModel:
    """Create the layers of a saved adapter, without loading its weights.

    Args:
        model: The base model.
        directory: The adapter's directory.

    Returns:
        The `PeftModel`.
    """
    _check_adapter_layout(read_weights(directory / ADAPTER_WEIGHTS), model, directory / ADAPTER_WEIGHTS)
    config = LoraConfig.from_pretrained(directory)
    with _explain_target_errors(config, model, str(directory / ADAPTER_CONFIG)):
        return PeftModel(model, config)


def _check_adapter_layout(weight_names: Iterable[str], model: nn.Module, path: Path) -> None:
    """Raise `UserError` if the adapter's layers exist in `model`, but under other module names.

    Args:
        weight_names: The keys of the adapter's weights file.
        model: The base model.
        path: The weights file, for the message.
    """
    module_names = {name for name, _ in model.named_modules()}
    adapted_names = {match["module"] for name in weight_names if (match := _LORA_KEY.match(name))}
    for name in sorted(adapted_names - module_names):
        layer_path = _LAYER_PATH.search(name)
        if layer_path and (matches := [other for other in module_names if other.endswith(layer_path[0])]):
            current_name = min(matches, key=lambda other: ("language_model" not in other, other))
            raise UserError(
                f"{path} has an older key layout: it adapts {name}, which this version of transformers calls "
                f"{current_name}. It was saved by an earlier transformers or by the model's original code. Merge "
                "it into its base model with that code and load the result, or train the adapter again."
            )


@contextmanager
def _explain_target_errors(config: LoraConfig, model: nn.Module, source: str) -> Iterator[None]:
    """Replace PEFT's errors on `target_modules`, which print the whole model.

    Args:
        config: The config that the block applies to `model`.
        model: The base model.
        source: Where the config came from, for the message.
    """
    targets = config.target_modules
    container_names = [
        name
        for name, module in model.named_modules()
        if any(module.children())
        and (re.fullmatch(targets, name) if isinstance(targets, str) else name.rpartition(".")[2] in (targets or ()))
    ]
    try:
        yield
    except ValueError as error:
        if container_names:
            cause = f"matches {container_names[0]}, which is a container of layers and not a layer"
        else:
            cause = f"cannot be applied ({str(error).partition('\n')[0][:200]})"
        raise UserError(
            f"In {source}, target_modules={targets!r:.200} {cause}. Make it match only linear layers, as "
            "'.*language_model.*\\.(q_proj|v_proj)' does."
        ) from None
