"""Runs under `accelerate launch` for test_interruption.py. Its last run stalls until the launcher gets a signal."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import save_file

import runs
import stalls
from hf_debias import UserError
from hf_debias.training.sampling import dataset as training_data

DDP_TIMEOUT_SECONDS = 1


def record_preparation(settings, directory, rank):
    """Each process checks the data for longer than ddp_timeout, and then the first one fails."""
    inspect_table = training_data.inspect_table

    def check_slowly(*args, **options):
        time.sleep(DDP_TIMEOUT_SECONDS + 1)
        return inspect_table(*args, **options)

    def fail_in_first_process(*args, **options):
        if rank == 0:
            raise UserError("Row 7 has no image.")
        return inspect_table(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        runs.create_trainer(settings, directory / "imports").accelerator.wait_for_everyone()
        patch.setattr(training_data, "inspect_table", check_slowly)
        runs.create_trainer(settings, directory / "slow", ddp_timeout=DDP_TIMEOUT_SECONDS)
        patch.setattr(training_data, "inspect_table", fail_in_first_process)
        with pytest.raises(UserError) as error:
            runs.create_trainer(settings, directory / "failed")
    (directory / f"error-{rank}.txt").write_text(str(error.value))


def record_partial_signals(settings, directory, rank):
    """Only one process receives the signal, in a step and in a validation."""
    data = runs.get_scenes()["train"], runs.get_scenes()["test"]
    expected = runs.train_model(settings, directory / "uninterrupted", *data)
    save_file(runs.get_trained_weights(expected.model), directory / f"uninterrupted-{rank}.safetensors")
    for task, step, signaled_rank in (("loss", 1, 1), ("answer", 2, 0)):
        stall = stalls.StallCallback(task, step) if rank == signaled_rank else None
        names = stalls.train_until_stopped(settings, directory / task, stall, *data)
        assert names == [f"checkpoint-{step}"]
        resumed = runs.train_model(settings, directory / task, *data, resume_from_checkpoint="true")
        assert resumed.history == expected.history
        save_file(runs.get_trained_weights(resumed.model), directory / f"{task}-{rank}.safetensors")


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(os.environ.get("RANK", 0))
    settings = json.loads((directory / "settings.json").read_text())
    if "--all" in sys.argv:
        record_preparation(settings, directory, rank)
        record_partial_signals(settings, directory, rank)
    # One launch covers the default start method, whose workers import the libraries again.
    workers = {
        "dataloader_num_workers": 1,
        "dataloader_multiprocessing_context": "fork" if "--all" in sys.argv else None,
    }
    stall = stalls.StallCallback("loss", 3, notify=(directory / f"stalled-{rank}").touch)
    runs.train_model(settings, directory / "signaled", callbacks=[stall], **workers)
