"""The flags of `hf-debias train`. They depend on `--method`, because each of a method's settings is a flag."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Any, NoReturn

from transformers import HfArgumentParser

from hf_debias.backbones.options import BackboneOptions
from hf_debias.cli.arguments.data import DATA_GROUP, add_data_arguments
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.arguments.yaml_config import read_config_flags
from hf_debias.config_fields import BOOLEAN_ARGUMENT
from hf_debias.errors import UserError
from hf_debias.objectives import METHODS, ObjectiveSettings, get_settings_class
from hf_debias.training.config import DebiasConfig

# `--help` shows these first, in this order.
MAIN_OPTIONS = (
    *("model_name_or_path", "dataset", "output_dir", "method", "debias_strength", "config", "image_dir"),
    *("skip_invalid", "validation_fraction", "num_train_epochs", "learning_rate", "per_device_train_batch_size"),
    *("lora_r", "max_batch_tokens", "load_in_4bit", "activation_checkpointing", "seed", "resume_from_checkpoint"),
    *("prepare_only", "push_to_hub"),
)


def _list_field_names(dataclass_type: Any) -> list[str]:
    return [field.name for field in fields(dataclass_type) if field.init]


def _create_config_class(method: str) -> type[DebiasConfig]:
    settings_class = get_settings_class(method)
    if settings_class is ObjectiveSettings:
        return DebiasConfig
    method_names = set(_list_field_names(settings_class)) - set(_list_field_names(ObjectiveSettings))
    if duplicate_names := method_names & {field.name for field in fields(DebiasConfig)}:
        raise UserError(
            f"The method's setting {', '.join(sorted(duplicate_names))} has the name of a training flag. Rename it."
        )
    return make_dataclass("MethodConfig", [], bases=(settings_class, DebiasConfig))


class _TrainParser(CommandParser, HfArgumentParser):
    """The parser of `train` for one method, with a recipe's defaults."""

    def __init__(self, method: str, defaults: Mapping[str, Any], program: str) -> None:
        self.method, self.config_class = method, _create_config_class(method)
        usage = "%(prog)s --model_name_or_path M --dataset D --method augi --output_dir O [flags]"
        description = f"Fine-tune a model. The methods are {', '.join(METHODS)}; `--method M --help` adds M's flags."
        if defaults:
            usage = "%(prog)s [flags]"
            description += f" This recipe sets {', '.join(f'{name}={value}' for name, value in defaults.items())}."
        super().__init__(
            dataclass_types=self.config_class,
            prog=program,
            usage=usage,
            description=description,
            formatter_class=argparse.HelpFormatter,
            conflict_handler="resolve",
            allow_abbrev=False,
        )
        self.add_argument("--config", help="A YAML file of flags, without their dashes.")
        self.add_argument(
            "--model_name_or_path",
            required="model_name_or_path" not in defaults,
            help="A Hub id, a directory, or the name of a classifier, such as updn.",
        )
        self.add_argument(
            "--prepare_only",
            help="Download and validate the model and the data, then exit. The run then works with HF_HUB_OFFLINE=1.",
            **BOOLEAN_ARGUMENT,
        )
        add_data_arguments(self, required="dataset" not in defaults)
        self.set_defaults(**defaults)

    def format_help(self) -> str:
        config_names = _list_field_names(self.config_class)
        sections = {
            "main flags": MAIN_OPTIONS,
            f"method {self.method}": _list_field_names(get_settings_class(self.method)),
            DATA_GROUP: self.list_group_options(DATA_GROUP),
            "model": [option.name for option in BackboneOptions.get_flag_fields()],
            "curriculum": [name for name in config_names if name.startswith("curriculum")],
            "validation and checkpoints": [
                name for name in config_names if {"eval", "save", "best", "predict", "output"} & set(name.split("_"))
            ],
            "Hub": [name for name in config_names if name.startswith("hub_")],
        }
        return self.format_sections(sections, "other flags, most of them from transformers.TrainingArguments")

    def format_suggestion(self, name: str, prefix: str = "--") -> str:
        methods = [method for method in METHODS if name in _list_field_names(get_settings_class(method))]
        return f"It requires --method {' or '.join(methods)}." if methods else super().format_suggestion(name, prefix)

    def reject_unknown_flag(self, name: str) -> NoReturn:
        raise UserError(f"Unknown flag for --method {self.method}: --{name}. {self.format_suggestion(name)}")


def parse_train_arguments(
    argv: Sequence[str], defaults: Mapping[str, Any], program: str = "hf-debias train"
) -> tuple[DebiasConfig, argparse.Namespace]:
    """Parse the flags, which override `--config`, which overrides a recipe's defaults.

    Args:
        argv: The command-line arguments.
        defaults: A recipe's defaults. The settings of a method other than the selected one are dropped.
        program: The command's name in `--help`.

    Returns:
        The config, and all parsed flags. `recipe_defaults` in the latter has the `defaults` that no flag overrides.
    """
    initial_parser = argparse.ArgumentParser(prog=program, add_help=False, allow_abbrev=False)
    initial_parser.add_argument("--config", type=Path)
    initial_parser.add_argument("--method", default=defaults.get("method", "sft"))
    config_path = initial_parser.parse_known_args(argv)[0].config
    config_flags = read_config_flags(config_path) if config_path else {}
    argv = [*(argument for arguments in config_flags.values() for argument in arguments), *argv]

    parser = _TrainParser(initial_parser.parse_known_args(argv)[0].method, defaults, program)
    for key in config_flags:
        if not parser.has_flag(key):
            raise UserError(f"Unknown key in {config_path}: {key}. {parser.format_suggestion(key, prefix='')}")
    args = parser.parse_args(argv)
    provided_names = parser.list_provided_options(argv)
    if args.model_name_or_path == defaults.get("model_name_or_path"):
        provided_names.discard("model_name_or_path")
    args.recipe_defaults = {name: value for name, value in defaults.items() if name not in provided_names}
    config_names = _list_field_names(parser.config_class)
    return parser.config_class(**{name: value for name, value in vars(args).items() if name in config_names}), args
