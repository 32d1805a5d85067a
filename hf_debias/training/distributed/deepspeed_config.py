"""Reconciles a DeepSpeed config with the training arguments.

The trainer splits a step into a varying number of forward passes and scales the loss itself, so the engine receives
a config with one batch per step and no accumulation, whatever the user's config has.
"""

import copy
import os
from pathlib import Path
from typing import Any

from accelerate.utils import DeepSpeedPlugin, is_deepspeed_available, patch_environment
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from torch import nn
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from hf_debias.errors import UserError, format_option

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# DeepSpeed ignores unknown keys, and its data pipeline and model parallelism do not apply to this trainer.
SUPPORTED_KEYS = {
    *BATCH_KEYS,
    *("optimizer", "scheduler", "gradient_clipping", "prescale_gradients", "gradient_predivide_factor"),
    *("fp16", "bf16", "torch_autocast", "data_types", "communication_data_type", "keep_in_fp32_modules"),
    *("zero_optimization", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "disable_allgather"),
    *("checkpoint", "aio", "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "timers"),
    *("log_level", "flops_profiler", "comms_logger", "tensorboard", "wandb", "comet", "csv_monitor"),
}
# A config key -> the training argument that it sets, that argument's default, and the types of a valid value.
ARGUMENTS: dict[str, tuple[str, Any, tuple[type, ...]]] = {
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", None, (int,)),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", 1, (int,)),
    "gradient_clipping": ("max_grad_norm", None, (int, float)),
    "optimizer.params.lr": ("learning_rate", None, (int, float)),
    "optimizer.params.eps": ("adam_epsilon", 1e-8, (int, float)),
    "optimizer.params.weight_decay": ("weight_decay", 0, (int, float)),
    "scheduler.params.warmup_max_lr": ("learning_rate", None, (int, float)),
    "bf16.enabled": ("bf16", None, (bool,)),
    "fp16.enabled": ("fp16", False, (bool,)),
}
MAX_BUCKET_ELEMENTS = 2**24
SINGLE_PROCESS_ENVIRONMENT = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}


def read_deepspeed_config(source: str | dict[str, Any] | None) -> HfDeepSpeedConfig | None:
    """Read the DeepSpeed config of a run.

    Args:
        source: The value of `deepspeed`. Without it, the config is that of `accelerate launch`.

    Returns:
        The config, or `None` if the run does not use DeepSpeed.
    """
    if not source and os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() != "true":
        return None
    if isinstance(source, str) and source.endswith(".json") and not Path(source).is_file():
        raise UserError(f"{format_option('deepspeed', source)} is not a file. Pass the path of a JSON config.")
    if source and os.environ.get("ACCELERATE_CONFIG_DS_FIELDS"):
        raise UserError(f"Both {format_option('deepspeed')} and the Accelerate config configure DeepSpeed. Remove one.")
    try:
        config = HfDeepSpeedConfig(source or DeepSpeedPlugin().deepspeed_config)
    except (ValueError, AttributeError) as error:
        raise UserError(f"The DeepSpeed config is not valid: {error}") from error
    if unsupported_keys := sorted(config.config.keys() - SUPPORTED_KEYS):
        raise UserError(f"The DeepSpeed config's {', '.join(unsupported_keys)} would have no effect here. Remove it.")
    if config.is_zero3():
        raise UserError("ZeRO stage 3 would shard the vision encoder. Use accelerate_configs/fsdp2.yaml, or stage 2.")
    if config.get_value("zero_optimization.offload_param.device") not in (None, "none", "auto"):
        raise UserError("The DeepSpeed config's offload_param has no effect below ZeRO stage 3. Remove it.")
    return config


def adopt_deepspeed_values(args: Any, config: HfDeepSpeedConfig) -> None:
    """Set each training argument that has its default value and an explicit value in `config`.

    Args:
        args: A `DebiasConfig`, which is changed in place.
        config: The user's DeepSpeed config.
    """
    for key, (name, default, types) in ARGUMENTS.items():
        if (value := _get_explicit_value(config, key, types)) is None:
            continue
        if getattr(args, name) not in (default, value):
            raise UserError(
                f"The DeepSpeed config has {key}={value}, which conflicts with "
                f"{format_option(name, getattr(args, name))}. "
                f'Make them equal, or set {key} to "auto".'
            )
        setattr(args, name, value)
    if "optimizer" in config.config and args.optim is not None:
        raise UserError(f"Both {format_option('optim')} and the DeepSpeed config set the optimizer. Remove one.")
    if "scheduler" in config.config and (args.lr_scheduler_type != "linear" or args.lr_scheduler_kwargs):
        raise UserError(
            f"Both {format_option('lr_scheduler_type')} and the DeepSpeed config set the scheduler. Remove one."
        )
    if total_batch_size := _get_explicit_value(config, "train_batch_size", (int,)):
        _adopt_total_batch_size(
            args, total_batch_size, config.get_value("gradient_accumulation_steps") in (None, "auto")
        )


def _get_explicit_value(config: HfDeepSpeedConfig, key: str, types: tuple[type, ...]) -> Any:
    value = config.get_value(key)
    if value in (None, "auto"):
        return None
    if type(value) not in types or value < (key in BATCH_KEYS):
        expected = "a positive integer" if key in BATCH_KEYS else "true, false" if bool in types else "a number >= 0"
        raise UserError(f'The DeepSpeed config has {key}={value!r}. It must be {expected} or "auto".')
    return value


def _adopt_total_batch_size(args: Any, total_batch_size: int, is_accumulation_auto: bool) -> None:
    process_count, accumulation = int(os.environ.get("WORLD_SIZE", 1)), args.gradient_accumulation_steps
    batch_size = args.per_device_train_batch_size or max(total_batch_size // (process_count * accumulation), 1)
    if is_accumulation_auto and accumulation == 1:
        accumulation = max(total_batch_size // (process_count * batch_size), 1)
    if batch_size * accumulation * process_count != total_batch_size:
        raise UserError(
            f"The DeepSpeed config has train_batch_size={total_batch_size}, which is not batch size {batch_size} "
            f"x accumulation {accumulation} x {process_count} processes. "
            'Make them equal, or set train_batch_size to "auto".'
        )
    args.per_device_train_batch_size, args.gradient_accumulation_steps = batch_size, accumulation


def prepare_deepspeed_environment() -> None:
    """Set the variables of a single-process group if no launcher has, since DeepSpeed would otherwise require MPI."""
    if not is_deepspeed_available():
        raise UserError("DeepSpeed is not installed. Run `pip install deepspeed`.")
    if "LOCAL_RANK" not in os.environ:
        os.environ.update(SINGLE_PROCESS_ENVIRONMENT)


def build_deepspeed_plugin(args: Any) -> None:
    """Replace the plugin that `TrainingArguments` built before the defaults were known.

    Args:
        args: The completed copy of a `DebiasConfig`, which is changed in place.
    """
    values = copy.deepcopy(args.user_deepspeed_config) | dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto")
    args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(values)
    args.hf_deepspeed_config.trainer_config_process(args)
    # Accelerate refuses a config object while its YAML fields are set, but `values` already has those.
    with patch_environment(ACCELERATE_CONFIG_DS_FIELDS=""):
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)


def finalize_deepspeed_config(args: Any, model: nn.Module, step_count: int) -> None:
    """Fill the values that depend on the model and on the run's length, and refuse the conflicts that remain.

    Args:
        args: The config that `build_deepspeed_plugin` changed.
        model: The model to train.
        step_count: The number of optimizer steps in the run.
    """
    config = args.hf_deepspeed_config
    # transformers derives these from `model.config.hidden_size`, but only the trained weights are reduced.
    size = min(sum(weight.numel() for weight in model.parameters() if weight.requires_grad), MAX_BUCKET_ELEMENTS)
    for key in ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"):
        config.fill_only(f"zero_optimization.{key}", size)
    try:
        config.trainer_config_finalize(args, model, step_count)
    except ValueError as error:
        raise UserError(str(error)) from error
