"""The `TrainingArguments` values that the trainer's batching, loss or evaluation would ignore."""

from dataclasses import fields
from typing import Any

from transformers.trainer_pt_utils import AcceleratorConfig

from hf_debias.errors import UserError, format_option

_SAMPLING = "questions are shuffled by image, and micro-batches are already grouped by length"
_LIGER = "logits are already computed only at answer positions"
_FULL_EVAL = "evaluation runs in the training precision"
_GATHERING = "evaluation collects answers as text, all at once"
# Each field that must keep its default, and the reason.
UNSUPPORTED_FIELDS = {
    "auto_find_batch_size": "max_batch_tokens, not the batch size, bounds the memory",
    "average_tokens_across_devices": "the loss is always the mean over all questions of a step",
    "batch_eval_metrics": _GATHERING,
    "bf16_full_eval": _FULL_EVAL,
    "dataloader_drop_last": "a short last step is weighted by its question count",
    "dataloader_in_order": "the order of the steps depends only on the seed",
    "enable_jit_checkpoint": "SIGTERM and Ctrl-C always save a checkpoint",
    "eval_accumulation_steps": _GATHERING,
    "eval_do_concat_batches": _GATHERING,
    "eval_use_gather_object": _GATHERING,
    "fp16_full_eval": _FULL_EVAL,
    "ignore_data_skip": "a resumed run starts at its step without reading earlier batches",
    "include_num_input_tokens_seen": "questions share image tokens, so the trainer counts questions",
    "label_names": "the labels are the answers column",
    "label_smoothing_factor": "the method defines the loss",
    "length_column_name": _SAMPLING,
    "liger_kernel_config": _LIGER,
    "neftune_noise_alpha": "shared tokens cannot have separate noise for each question",
    "parallelism_config": "only DDP, FSDP2 and DeepSpeed are supported",
    "prediction_loss_only": "evaluation always scores the answers",
    "remove_unused_columns": "a transform receives every column",
    "train_sampling_strategy": _SAMPLING,
    "use_cache": "only generation uses a key-value cache",
    "use_liger_kernel": _LIGER,
}
_DATALOADER_KEYS = ("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler", "non_blocking")


def check_supported_fields(args: Any) -> None:
    """Raise `UserError` if a field has a value that would have no effect.

    Args:
        args: A `DebiasConfig`, before `TrainingArguments.__post_init__`.
    """
    for option in fields(args):
        value = getattr(args, option.name)
        # `False`, `0` and `None` all disable a feature that is off by default.
        if option.name in UNSUPPORTED_FIELDS and value != option.default and (value or option.default is True):
            reason = UNSUPPORTED_FIELDS[option.name]
            raise UserError(f"{format_option(option.name, value)} is not supported: {reason}. Omit it.")
    if set(args.include_for_metrics) - {"inputs"}:
        raise UserError(f"{format_option('include_for_metrics')} supports only 'inputs'. Remove the other values.")
    if args.optim and (args.optim in ("lomo", "adalomo") or args.optim.endswith("_layerwise")):
        raise UserError(
            f"{format_option('optim', args.optim)} updates the weights in every backward pass, but a step has several "
            "micro-batches. Choose another optimizer."
        )


def check_accelerator_config(config: AcceleratorConfig) -> None:
    """Raise `UserError` if `accelerator_config` sets how batches are loaded or accumulated.

    Args:
        config: The parsed value of `accelerator_config`.
    """
    accumulation_values, default_config = config.gradient_accumulation_kwargs or {}, AcceleratorConfig()
    if "num_steps" in accumulation_values:
        raise UserError(
            f"{format_option('accelerator_config')} cannot set num_steps. "
            f"Use {format_option('gradient_accumulation_steps')}."
        )
    keys = [key for key in _DATALOADER_KEYS if bool(getattr(config, key)) != bool(getattr(default_config, key))]
    keys += [key for key, value in accumulation_values.items() if key == "sync_each_batch" and value]
    if keys:
        raise UserError(
            f"{format_option('accelerator_config')} cannot set {', '.join(keys)}: the trainer assigns the "
            "micro-batches to the processes. Omit it."
        )
