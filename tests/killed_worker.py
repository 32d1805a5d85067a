"""One training process for test_random_kills.py, which optionally sends itself a signal."""

import os
import threading

import torch
from transformers import TrainerCallback

import runs

SETTINGS = {"method": "augi", "curriculum": True, "max_steps": 80, "save_strategy": "steps", "save_steps": 2}


class DelayedSignalCallback(TrainerCallback):
    def __init__(self, signal_number, step, delay):
        self.timer, self.step = threading.Timer(delay, os.kill, [os.getpid(), signal_number]), step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step >= self.step and not self.timer.ident:
            self.step = state.global_step
            self.timer.start()
        elif state.global_step >= self.step + 3:  # otherwise a fast machine would finish before the last signal
            self.timer.join()


def train_model(model_options, output_directory, environment, signal_arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    callbacks = [DelayedSignalCallback(*signal_arguments)] if signal_arguments else []
    trainer = runs.create_trainer(model_options, output_directory, callbacks=callbacks, **SETTINGS)
    assert trainer.args.world_size == int(environment.get("WORLD_SIZE", 1))
    trainer.train(True)
