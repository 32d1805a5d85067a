"""Checks that the requested distribution strategy is active, and orders the setup of the processes."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from accelerate import Accelerator, DistributedType
from torch import distributed, nn
from transformers import TrainingArguments

from hf_debias.errors import UserError
from hf_debias.model import VQAModel

logger = logging.getLogger(__name__)
SHARDING_TYPE_BY_VARIABLE = {
    "ACCELERATE_USE_FSDP": DistributedType.FSDP,
    "ACCELERATE_USE_DEEPSPEED": DistributedType.DEEPSPEED,
}
PREPARATION_TIMEOUT = timedelta(days=14)


@contextmanager
def run_main_process_first(args: TrainingArguments, *, local: bool) -> Iterator[None]:
    """Run a block in the main process and then in the others, which may take longer than `ddp_timeout`.

    An exception in one process ends the block in all of them, with its message.

    Args:
        args: The run's arguments.
        local: Whether each machine has a main process.
    """
    if args.world_size == 1:
        yield
        return
    is_main = (args.local_process_index if local else args.process_index) == 0
    group: Any = distributed.new_group(timeout=PREPARATION_TIMEOUT)

    def exchange_errors(message: str | None = None) -> None:
        messages: list[str | None] = [None] * args.world_size
        distributed.all_gather_object(messages, message, group)
        if message is None and any(messages):
            raise UserError(next(filter(None, messages)))

    exchange_errors()  # NCCL connects on first use, under the default group's timeout
    if not is_main:
        exchange_errors()
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, UserError | OSError) else repr(error)
        exchange_errors(f"Process {args.process_index} failed: {cause}")
        raise
    if is_main:
        exchange_errors()
    exchange_errors()
    distributed.destroy_process_group(group)


def is_sharded(accelerator: Accelerator) -> bool:
    """Test for sharded training.

    Args:
        accelerator: The trainer's accelerator.

    Returns:
        Whether FSDP or DeepSpeed is active.
    """
    return accelerator.distributed_type in SHARDING_TYPE_BY_VARIABLE.values()


def check_launch(accelerator: Accelerator, model: VQAModel) -> None:
    """Prepare the model for sharding. Raise `UserError` if Accelerate disabled FSDP, which it does silently on CPUs.

    Args:
        accelerator: The trainer's accelerator.
        model: The model to train.
    """
    for variable, expected_type in SHARDING_TYPE_BY_VARIABLE.items():
        if os.environ.get(variable, "").lower() == "true" and accelerator.distributed_type != expected_type:
            raise UserError(
                f"{expected_type.value} needs GPUs. On CPUs, launch with accelerate_configs/2_cpu_processes.yaml."
            )
    if is_sharded(accelerator):
        _prepare_sharding(accelerator, model)
    process_text = "one process" if accelerator.num_processes == 1 else f"{accelerator.num_processes} processes"
    sharding_text = f" with {accelerator.distributed_type.value}" if is_sharded(accelerator) else ""
    logger.info(f"Running {process_text} on {accelerator.device.type}{sharding_text}.")


def _prepare_sharding(accelerator: Accelerator, model: VQAModel) -> None:
    layer_names, is_fsdp = (
        model.backbone.get_shardable_layer_names(),
        accelerator.distributed_type == DistributedType.FSDP,
    )
    # In fp32, ZeRO stages 1 and 2 leave the weights as they are.
    if not layer_names and (is_fsdp or accelerator.mixed_precision != "no"):
        raise UserError(
            f"{model.backbone.display_name} cannot be sharded. Launch with accelerate_configs/2xa6000.yaml, "
            "which keeps a copy on each GPU."
        )
    if is_fsdp:
        # The vision encoder is not wrapped: its number of forward passes depends on each process's cache misses.
        accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = layer_names
    elif accelerator.device.type == "cpu":
        from deepspeed import ops

        ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a C++ compiler, and gloo does the same work
    # Sharding casts every weight to the training precision, but an objective computes in fp32.
    for module in model.objective.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(_cast_to_weight_dtype)
            module.register_forward_hook(lambda _module, _inputs, output: output.float())


def _cast_to_weight_dtype(module: Any, inputs: tuple[Any, ...]) -> Any:
    return inputs[0].to(module.weight.dtype)
