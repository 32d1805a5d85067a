"""`DebiasConfig`, the arguments of a training run."""

import logging
import os
from dataclasses import dataclass, field, fields, make_dataclass
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import disable_fsdp_ram_efficient_loading, parse_flag_from_env
from transformers import TrainingArguments

from hf_debias.backbones.options import BackboneOptions
from hf_debias.config_fields import ValueRange, check_choices, create_boolean_field, create_field
from hf_debias.errors import UserError
from hf_debias.objectives import ObjectiveSettings, create_settings, get_settings_class
from hf_debias.training.distributed.deepspeed_config import (
    adopt_deepspeed_values,
    prepare_deepspeed_environment,
    read_deepspeed_config,
)
from hf_debias.training.sampling.curriculum import CurriculumSettings
from hf_debias.training.unsupported_arguments import check_accelerator_config, check_supported_fields

logger = logging.getLogger(__name__)


# `TrainingArguments` is mutable, so a config cannot inherit from the frozen `BackboneOptions`.
_BackboneArguments: Any = make_dataclass(
    "_BackboneArguments",
    [
        (option.name, option.type, field(default=option.default, metadata=option.metadata))
        for option in BackboneOptions.get_flag_fields()
    ],
)


@dataclass
class DebiasConfig(_BackboneArguments, CurriculumSettings, ObjectiveSettings, TrainingArguments):
    """`TrainingArguments`, the model's options, and the method with its settings.

    Batch size x accumulation x processes is the number of questions in an optimizer step. The trainer derives
    each `None` default from the backbone and the size of the data. Each field's help text describes it.
    """

    method: str = create_field("sft", "A built-in method, or a custom one as file.py:Class.")
    method_settings: dict | str | None = field(
        default=None, metadata={"help": "In Python: the settings of a method that has no config class."}
    )
    validation_fraction: float | None = create_field(
        None, "The fraction of training images to hold out. Default: 0.1, less on large data.", ValueRange(0, 0.9)
    )
    max_eval_questions: int = create_field(
        2000, "How many validation questions are answered during training.", ValueRange(1)
    )
    skip_invalid: bool = create_boolean_field(False, "Drop and count invalid rows instead of raising an error.")
    overwrite_output_dir: bool = create_boolean_field(False, "Replace the run in the output directory.")
    hub_base_model: str | None = create_field(
        None, "The Hub id to publish for a base model that was loaded from a directory."
    )
    hub_dataset_name: str | None = create_field(
        None, "The data set's name in the model card. Default: its public name."
    )
    hub_include_rare_entries: bool = create_boolean_field(
        False, "Classifiers: also upload the words and answers that occur with only a few training images or groups."
    )

    learning_rate: float | None = create_field(None, "Default: 2e-4 for LoRA, 2e-3 from scratch.", ValueRange(0))
    per_device_train_batch_size: int | None = create_field(
        None, "The number of questions. Default: derived from the size of the data.", ValueRange(1)
    )
    num_train_epochs: float | None = create_field(
        None, "Default: 3 for LoRA (1 on large data), 15 from scratch.", ValueRange(1e-9)
    )
    optim: str | None = create_field(None, "Any of Trainer's, or adamax. Default: AdamW for LoRA, adamax from scratch.")
    max_grad_norm: float | None = create_field(None, "Default: 1 for LoRA, 0.25 from scratch.", ValueRange(0))
    warmup_steps: float = create_field(
        0.03, "The learning rate's warm-up: steps, or below 1 a fraction of all steps.", ValueRange(0)
    )
    bf16: bool | None = create_boolean_field(None, "Train in bfloat16. Default: on a GPU that has it.")
    logging_steps: float = create_field(10, "Steps between log lines.")
    eval_strategy: str = create_field("steps", "When to score the validation split.", ["no", "steps", "epoch"])
    eval_steps: float | None = create_field(None, "Default: an epoch, or 500 steps if that is less.")
    save_steps: float | None = create_field(None, "Default: an epoch, or 500 steps if that is less.")
    save_total_limit: int | None = create_field(2, "How many checkpoints to keep, the best included; 0 keeps all.")
    load_best_model_at_end: bool | None = create_boolean_field(
        None, "End on an earlier checkpoint if it is significantly better. Default: with a validation split."
    )
    metric_for_best_model: str = create_field(
        "balanced_accuracy", "The validation metric that selects the best checkpoint, such as accuracy or loss."
    )
    per_device_eval_batch_size: int | None = create_field(
        None, "Questions in a micro-batch of several images. Default: 64, or 512 for a classifier.", ValueRange(1)
    )
    dataloader_persistent_workers: bool = create_boolean_field(True, "Keep the loader workers between epochs.")
    remove_unused_columns: bool = create_boolean_field(False, "Must be false: a transform receives every column.")
    resume_from_checkpoint: str | None = create_field(
        None, "A checkpoint's directory; or true, for the last complete checkpoint in the output directory if any."
    )
    hub_private_repo: bool = create_boolean_field(
        True, "Push only to a private repository; false requests a public one."
    )
    ddp_find_unused_parameters: bool = create_boolean_field(
        False, "Needed only where a custom objective leaves weights unused."
    )
    ddp_broadcast_buffers: bool = create_boolean_field(False, "Buffers are equal on all processes already.")

    def __post_init__(self) -> None:
        self.metric_for_best_model = self.metric_for_best_model.removeprefix("eval_")
        check_choices(self)
        check_supported_fields(self)
        self.get_objective_settings()
        self.user_deepspeed_config = None
        if deepspeed_config := read_deepspeed_config(self.deepspeed):
            adopt_deepspeed_values(self, deepspeed_config)
            prepare_deepspeed_environment()
            self.user_deepspeed_config = deepspeed_config.config
        if parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING"):  # Accelerate's default
            logger.warning("fsdp_cpu_ram_efficient_loading is off: every process hashes the vision encoder's weights.")
            disable_fsdp_ram_efficient_loading()
        # Without this, several processes on CPUs would each train independently.
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
            has_bf16 = not self.use_cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
            self.bf16 = not self.fp16 and (
                launcher_precision == "bf16" or (launcher_precision == "no" and has_bf16 and not self.dtype)
            )

        # `TrainingArguments` would reject `None` and adamax, so it validates placeholders.
        placeholders = {
            "optim": "adamw_torch" if self.optim in (None, "adamax") else self.optim,
            "eval_steps": self.eval_steps or 1,
            "save_steps": self.save_steps or 1,
            "load_best_model_at_end": False,
            "per_device_train_batch_size": self.per_device_train_batch_size or 1,
        }
        user_values = {name: getattr(self, name) for name in placeholders}
        self.__dict__.update(placeholders)
        try:
            super().__post_init__()
        except ValueError as error:
            raise UserError(str(error)) from error
        self.__dict__.update(user_values)
        check_accelerator_config(self.accelerator_config)
        if self.use_cpu and self.world_size > 1:  # transformers passes ddp_timeout only to GPU process groups
            torch.distributed.set_timeout(timedelta(seconds=self.ddp_timeout))

    def get_backbone_options(self) -> BackboneOptions:
        """Return the fields that configure the backbone, with the training precision as the default dtype."""
        values = {option.name: getattr(self, option.name) for option in fields(_BackboneArguments)}
        default_dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(self.mixed_precision, "float32")
        return BackboneOptions(**values, default_dtype=default_dtype)

    def get_objective_settings(self) -> Any:
        """Return the method's validated settings, from this config's fields and `method_settings`."""
        names = [setting.name for setting in fields(get_settings_class(self.method))]
        field_values = {name: getattr(self, name) for name in names if hasattr(self, name)}
        if isinstance(self.method_settings, str):
            raise UserError("On the command line, pass each setting of a method as a separate flag.")
        return create_settings(self.method, field_values | (self.method_settings or {}))
