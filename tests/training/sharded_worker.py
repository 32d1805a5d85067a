"""Trains under real FSDP2 on two CPU processes, for test_launch.py."""

import json
import os
import sys
from pathlib import Path

import accelerate.state
import pytest
from accelerate import DistributedType

import runs
import stalls
from hf_debias.training.checkpointing import interruption
from hf_debias.training.distributed.sharded_trainer import ShardedTrainer
from hf_debias.training.trainer_hooks import HookedTrainer


def allow_fsdp_on_cpus():
    """Accelerate shards on GPUs only, although PyTorch supports CPUs."""
    original_init = accelerate.state.AcceleratorState.__init__

    def init_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        original_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = accelerate.state.PartialState._shared_state["distributed_type"] = (
                DistributedType.FSDP
            )

    accelerate.state.AcceleratorState.__init__ = init_with_fsdp


if __name__ == "__main__":
    allow_fsdp_on_cpus()
    directory = Path(sys.argv[1])
    data = runs.get_scenes()["train"], runs.get_scenes()["test"]
    interruption.ABORT_DELAY_SECONDS = 0.01
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"  # Accelerate's default
    jobs = json.loads((directory / "jobs.json").read_text())
    for (name, settings), state_dict_type in zip(jobs.items(), ["SHARDED_STATE_DICT", "FULL_STATE_DICT"], strict=True):
        os.environ["FSDP_STATE_DICT_TYPE"] = state_dict_type
        settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        trainer = runs.train_model(settings, directory / name, *data, save_strategy="steps", save_steps=4)
        runs.create_trainer(settings, directory / f"{name}-resumed", *data).train(directory / name / "checkpoint-4")
        trainer.save_model(str(directory / f"{name}-exported"))
        trainer.state.best_global_step, trainer.state.best_model_checkpoint = 4, str(directory / name / "checkpoint-4")
        trainer.load_best_weights()
        trainer.save_model(str(directory / f"{name}-best"))

        signaled_directory = directory / f"{name}-signaled"
        stall = stalls.StallCallback("loss", 4, seconds=0.5) if trainer.args.process_index else None
        with pytest.MonkeyPatch.context() as patch:  # a checkpoint as `Trainer` itself saves it, with frozen weights
            patch.setattr(ShardedTrainer, "write_optimizer_state", HookedTrainer.write_optimizer_state)
            assert stalls.train_until_stopped(settings, signaled_directory, stall, *data) == ["checkpoint-4"]
        runs.create_trainer(settings, signaled_directory, *data).train(True)
        sharded_class_names = sorted(
            {type(module).__name__ for module in trainer.model.modules() if "FSDP" in type(module).__name__}
        )
        if trainer.args.process_index == 0:
            (directory / f"{name}.json").write_text(json.dumps([trainer.args.world_size, sharded_class_names]))
