"""Blocks a training run at a specified point, as a long step or validation would, and sends it a signal there."""

import os
import signal
import time

import pytest
from transformers import TrainerCallback

import runs

STALL_SECONDS = 120  # longer than any launcher's timeout
# Dropout stays on, and AUGI's running statistics change in every step.
SETTINGS = {"method": "augi", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 6}
SETTINGS |= {"save_strategy": "steps", "save_steps": 100, "eval_steps": 2}


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


class StallCallback(TrainerCallback):
    """Calls `notify` and sleeps in the first `task` after `step` steps. `backward` is the backward pass of `loss`."""

    def __init__(self, task, step, notify=send_sigterm, seconds=STALL_SECONDS):
        self.task, self.step, self.notify, self.seconds = task, step, notify, seconds

    def on_train_begin(self, args, state, control, model, **_):
        def intercept_forward(_model, inputs, output):
            task = inputs[1] if len(inputs) > 1 else "loss" if model.training else "eval_loss"
            if state.global_step == self.step and task == self.task:
                self.sleep_once()
            elif state.global_step == self.step and (task, self.task) == ("loss", "backward"):
                next(iter(output[0].values())).register_hook(lambda _gradient: self.sleep_once())

        model.register_forward_hook(intercept_forward, prepend=True)

    def sleep_once(self):
        self.step = None
        self.notify()
        time.sleep(self.seconds)


def train_until_stopped(settings, output_directory, stall, *data):
    """Train until SIGTERM, and return the names of the checkpoints."""
    with pytest.raises(SystemExit) as exit_info:
        runs.train_model(settings, output_directory, *data, callbacks=[stall] if stall else [])
    assert exit_info.value.code == 128 + signal.SIGTERM
    return sorted(path.parent.name for path in output_directory.glob("checkpoint-*/trainer_state.json"))
