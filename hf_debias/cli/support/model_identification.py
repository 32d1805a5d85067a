"""Identifies the model of a `train` command, and validates the flags that depend on it."""

import argparse
import logging
from dataclasses import replace
from typing import Any

from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.registry import CLASSIFIER_SUFFIX, get_family
from hf_debias.backbones.source import ModelSource
from hf_debias.errors import UserError
from hf_debias.objectives import get_objective_class
from hf_debias.training.config import DebiasConfig

logger = logging.getLogger(__name__)
_LORA_OPTIONS = ("lora_r", "lora_alpha", "lora_dropout")


def identify_model(config: DebiasConfig, args: argparse.Namespace) -> ModelSource:
    """Identify `--model_name_or_path`, downloading no weights. Raise `UserError` for a flag that does not apply.

    Args:
        config: The run's config. If a flag replaces a recipe's model, the recipe's defaults that do not apply to the
            new model are reset in place.
        args: The flags from `parse_train_arguments`.

    Returns:
        The model's source, which `DebiasTrainer` accepts as its `model`.
    """
    recipe_defaults = {} if "model_name_or_path" in args.recipe_defaults else args.recipe_defaults
    library_defaults: dict[str, Any] = {option.name: option.default for option in BackboneOptions.get_flag_fields()}
    resets = {name: value for name, value in library_defaults.items() if recipe_defaults.get(name, value) != value}
    source = ModelSource.identify(args.model_name_or_path, replace(config.get_backbone_options(), **resets))
    if "as_classifier" in resets and not source.is_saved:
        source = replace(source, family=get_family({"model_type": source.family}, as_classifier=True))
    if recipe_defaults.get("activation_checkpointing"):
        resets["activation_checkpointing"] = False
    for name in sorted(resets.keys() - _list_applicable_defaults(source)):
        logger.info(f"Ignoring the recipe's {name}, which does not apply to {args.model_name_or_path}.")
        setattr(config, name, resets[name])
        setattr(args, name, resets[name])

    get_objective_class(config.method, source.backbone_class.kind, config.get_objective_settings())
    if config.hub_base_model and not source.spec:
        raise UserError(f"--hub_base_model has no effect, because {source.family} has no base model. Omit it.")
    return replace(source, options=config.get_backbone_options())


def _list_applicable_defaults(source: ModelSource) -> set[str]:
    """Return the options whose values carry over from a recipe's model to `source`."""
    names = source.backbone_class.list_option_names(source.family) - {"model_revision"}
    if source.is_saved:  # Its weights fix these.
        names -= {*_LORA_OPTIONS, *source.backbone_class.training_option_names}
    if source.family.endswith(CLASSIFIER_SUFFIX):
        names.add("as_classifier")
    if source.spec and source.spec.supports_activation_checkpointing:
        names.add("activation_checkpointing")
    return names
