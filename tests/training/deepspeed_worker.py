"""Trains under DeepSpeed on two CPU processes, for test_deepspeed.py."""

import json
import os
import sys
from pathlib import Path

import runs
import stalls
from hf_debias.training.checkpointing import interruption

if __name__ == "__main__":
    interruption.ABORT_DELAY_SECONDS = 0.01
    directory, data = Path(sys.argv[1]), (runs.get_scenes()["train"], runs.get_scenes()["test"])
    for name, settings in json.loads((directory / "jobs.json").read_text()).items():
        if "deepspeed" in settings:  # as under a launch config that does not mention DeepSpeed
            os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)
            os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        trainer = runs.train_model(settings, directory / name, *data)
        stall = stalls.StallCallback("loss", 2) if trainer.args.process_index else None
        assert stalls.train_until_stopped(settings, directory / f"{name}-resumed", stall, *data) == ["checkpoint-2"]
        runs.create_trainer(settings, directory / f"{name}-resumed", *data).train(True)
        if trainer.args.process_index == 0:
            engine = trainer.model_wrapped
            report = [
                trainer.args.world_size,
                engine.zero_optimization_stage(),
                trainer.run_metadata["questions_per_step"],
            ]
            (directory / f"{name}.json").write_text(json.dumps(report))
