"""Runs all two-process jobs of test_equalities.py in one launch, because process startup is slow."""

import json
import sys
from pathlib import Path

from safetensors.torch import save_file

import runs

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    data = runs.get_scenes()["train"].select(range(17)), runs.get_scenes()["test"]
    for name, settings in json.loads((directory / "jobs.json").read_text()).items():
        settings |= runs.TWO_PROCESS_RUN | {"per_device_train_batch_size": 4}
        uninterrupted = runs.train_model(settings, directory / name, *data, save_strategy="steps", save_steps=4)
        resumed = runs.create_trainer(settings, directory / f"{name}-resumed", *data)
        resumed.train(directory / name / "checkpoint-4")
        rank = uninterrupted.args.process_index
        save_file(runs.get_trained_weights(uninterrupted.model), directory / f"{name}-uninterrupted-{rank}.safetensors")
        save_file(runs.get_trained_weights(resumed.model), directory / f"{name}-resumed-{rank}.safetensors")
        if rank == 0:
            report = {
                "world_size": uninterrupted.args.world_size,
                "wrapper": type(uninterrupted.model_wrapped).__name__,
                "steps": uninterrupted.state.global_step,
                "validated": uninterrupted.scores["validation"]["n"],
            }
            (directory / f"{name}.json").write_text(json.dumps(report))
