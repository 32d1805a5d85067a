"""`Trainer`'s saving and loading under FSDP and DeepSpeed, restricted to the weights that are trained."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import save_fsdp_optimizer
from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch import nn
from torch.distributed import checkpoint as distributed_checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from transformers.trainer import SCHEDULER_NAME

from hf_debias.errors import UserError
from hf_debias.model import VQAModel
from hf_debias.training.distributed.deepspeed_config import finalize_deepspeed_config
from hf_debias.training.trainer_hooks import HookedTrainer

FSDP_WEIGHTS_DIRECTORY = "pytorch_model_fsdp_0"
# The name pattern of the optimizer state in each checkpoint format.
OPTIMIZER_PATTERNS = {
    "without FSDP or DeepSpeed": "optimizer.pt",
    "with DeepSpeed": "global_step*",
    "with FSDP and FULL_STATE_DICT": "optimizer.bin",
    "with FSDP and SHARDED_STATE_DICT": "optimizer_0",
}


class ShardedTrainer(HookedTrainer):
    """`Trainer` itself recognizes an adapter only in a `PeftModel`, and saves no model from a sharded state dict."""

    vqa_model: VQAModel

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the trained weights. Every process must call this.

        Args:
            output_dir: The directory; only the main process's value is used. Default: the run's.
            _internal_call: Whether to skip the upload that `push_to_hub` would start.
        """
        state: dict[str, Any] | None = None
        if self.is_fsdp_enabled:
            options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=True)
            state = get_model_state_dict(self.model, options=options)
        elif self.is_deepspeed_enabled:  # the trained weights are views of one buffer
            weights = self.vqa_model.state_dict(keep_vars=True)
            state = {name: value.detach().clone() if value.requires_grad else value for name, value in weights.items()}
        self.write_model_files(output_dir or self.args.output_dir, state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def write_optimizer_state(self, directory: str) -> None:
        if self.is_fsdp_enabled:
            distributed_checkpoint.save(self._get_shards(), checkpoint_id=Path(directory) / FSDP_WEIGHTS_DIRECTORY)
            plugin = self.accelerator.state.fsdp_plugin
            save_fsdp_optimizer(plugin, self.accelerator, self.optimizer, self.model, directory)
        elif self.is_deepspeed_enabled:
            self.model_wrapped.save_checkpoint(directory, exclude_frozen_parameters=True)
        else:
            super().write_optimizer_state(directory)
            return
        if self.args.should_save and not isinstance(self.lr_scheduler, DeepSpeedSchedulerWrapper):
            torch.save(self.lr_scheduler.state_dict(), Path(directory) / SCHEDULER_NAME)

    def _get_shards(self) -> dict[str, Any]:
        return {"model": get_model_state_dict(self.model, options=StateDictOptions(ignore_frozen_params=True))}

    def load_checkpoint_weights(self, directory: str, model: nn.Module | None = None) -> None:
        weights_directory = Path(directory) / FSDP_WEIGHTS_DIRECTORY
        if not weights_directory.is_dir():  # earlier versions saved a FULL_STATE_DICT in one file
            super().load_checkpoint_weights(directory, model)
            return
        shards = self._get_shards()
        distributed_checkpoint.load(shards, checkpoint_id=weights_directory)
        set_model_state_dict(self.model, shards["model"], options=StateDictOptions(strict=False))

    def load_best_weights(self) -> None:
        if self.is_fsdp_enabled:
            ShardedTrainer.load_checkpoint_weights(self, self.state.best_model_checkpoint)
        else:
            super().load_best_weights()

    def prepare_training(self, step_count: int, dataloader: Any, checkpoint: str | None) -> tuple[nn.Module, Any]:
        if checkpoint:
            self._check_optimizer_format(Path(checkpoint))
        if self.is_deepspeed_enabled:
            finalize_deepspeed_config(self.args, self.vqa_model, step_count)
            self.vqa_model.register_load_state_dict_post_hook(_allow_missing_frozen_weights)
        return super().prepare_training(step_count, dataloader, checkpoint)

    def _check_optimizer_format(self, checkpoint: Path) -> None:
        """`Trainer` would start with a new optimizer, or fail on a missing file."""
        expected = "with DeepSpeed" if self.is_deepspeed_enabled else "without FSDP or DeepSpeed"
        if self.is_fsdp_enabled:
            expected = f"with FSDP and {self.accelerator.state.fsdp_plugin.state_dict_type.name}"
        formats = [name for name, pattern in OPTIMIZER_PATTERNS.items() if any(checkpoint.glob(pattern))]
        if formats and expected not in formats:
            raise UserError(
                f"{checkpoint} was saved {formats[0]}, so its optimizer state cannot be loaded {expected}. "
                f"Launch the run {formats[0]}."
            )


def _allow_missing_frozen_weights(model: nn.Module, keys: Any) -> None:
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in frozen]
