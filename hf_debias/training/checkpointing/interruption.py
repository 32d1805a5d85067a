"""Saves a checkpoint of the last completed step on Ctrl-C or SIGTERM.

`accelerate launch` sends SIGKILL 5 s after SIGTERM (30 s with several processes), so a step or a validation that is
still running `ABORT_DELAY_SECONDS` after the signal is aborted, and the resumed run repeats it.
"""

import logging
import random
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import TrainerCallback

from hf_debias.errors import format_option
from hf_debias.objectives.running_statistics import RunningStatistics

logger = logging.getLogger(__name__)
SIGNALS = (signal.SIGINT, signal.SIGTERM)
DUPLICATE_SIGNAL_SECONDS = 1.0
ABORT_DELAY_SECONDS = 1.0


class Interrupted(BaseException):
    """Unwinds the training loop to `SignalCheckpointCallback.handle_signals`."""


class StepSnapshot:
    """The state that a step changes before the optimizer runs: the random number generators and some buffers.

    Args:
        buffers: The buffers to copy.
        device: The device whose generator is included.
    """

    def __init__(self, buffers: list[torch.Tensor], device: torch.device) -> None:
        self.generator_states: list[tuple[Any, Any]] = [
            (random.setstate, random.getstate()),
            (np.random.set_state, np.random.get_state()),
            (torch.set_rng_state, torch.get_rng_state()),
        ]
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            self.generator_states.append((backend.set_rng_state, backend.get_rng_state()))
        self.buffers = [(buffer, buffer.clone()) for buffer in buffers]

    def restore(self) -> None:
        """Reset the generators and the buffers to their recorded state."""
        for set_state, state in self.generator_states:
            set_state(state)
        for buffer, value in self.buffers:
            buffer.detach().copy_(value)


class SignalCheckpointCallback(TrainerCallback):
    """All processes save the same step, whichever of them received the signal.

    The signal handler raises only while `is_abortable` is set, which is in code that changes no weight and runs no
    collective operation. Each such section ends in `_poll_processes`, which a process that aborted calls too.

    Args:
        trainer: The `DebiasTrainer` whose state is saved.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.is_active = False
        self.received_signal = 0

    @contextmanager
    def handle_signals(self, checkpoint: Path | None) -> Iterator[None]:
        """After a signal, save a checkpoint and raise `KeyboardInterrupt` or `SystemExit`.

        Args:
            checkpoint: The checkpoint that the run resumes from.
        """
        self.checkpoint = checkpoint
        self.received_signal = self.stop_signal = 0
        self.is_abortable = self.is_abort_requested = self.has_earlier_weights = False
        self.snapshot: StepSnapshot | None = None
        self.timer = threading.Timer(ABORT_DELAY_SECONDS, self._request_abort)
        with ExitStack() as self.cleanup:
            if threading.current_thread() is threading.main_thread():
                for signal_number in SIGNALS:
                    self.cleanup.callback(
                        signal.signal, signal_number, signal.signal(signal_number, self._receive_signal)
                    )
            try:
                try:
                    self.is_active = True
                    yield
                    self._poll_processes(bool(self.received_signal))
                finally:
                    self.is_active = self.is_abortable = False
                    self.timer.cancel()
                    if self.timer.is_alive():
                        self.timer.join()
            except Interrupted:
                self._save_last_step()
                raise (
                    KeyboardInterrupt if self.stop_signal == signal.SIGINT else SystemExit(128 + self.stop_signal)
                ) from None

    def begin_step(self) -> None:
        """Stop if a signal arrived, or else take a snapshot. Call it after the previous step's validation and save."""
        if not self.is_active:
            return
        self._poll_processes(bool(self.received_signal))
        self.snapshot = StepSnapshot(self.buffers, self.trainer.args.device)
        if self.trainer.args.world_size == 1 and not self.trainer.is_fsdp_enabled:
            self._enable_abort()

    @contextmanager
    def allow_abort(self) -> Iterator[None]:
        """Let a signal abort the block. Every process must enter it, and only FSDP may run collectives in it."""
        if not self.is_active or self.trainer.is_fsdp_enabled:
            yield
            return
        was_abortable = self.is_abortable
        self._enable_abort()
        yield
        self._poll_processes(self.is_abort_requested)
        self.is_abortable = was_abortable

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        model = self.trainer.vqa_model
        self.saved_step = state.global_step if self.checkpoint else None
        trained_modules = [
            module
            for module in model.backbone.modules()
            if any(weight.requires_grad for weight in module.parameters(False))
        ]
        self.buffers = [
            *model.objective.buffers(),
            *(buffer for module in trained_modules for buffer in module.buffers(False)),
        ]
        # These run inside the forward pass of DDP, which may begin with a broadcast, and before the hook of FSDP.
        self.cleanup.enter_context(model.register_forward_pre_hook(self._begin_forward, prepend=True))
        self.cleanup.enter_context(model.register_forward_hook(self._end_forward))
        if args.device.type == "cpu":
            # Signal handlers run only in Python code, and a backward pass on a CPU can take longer than 5 s.
            for weight in model.parameters():
                if weight.requires_grad:
                    self.cleanup.enter_context(weight.register_post_accumulate_grad_hook(lambda _weight: None))
        if self.checkpoint and state.stateful_callbacks["TrainerControl"]["args"]["should_evaluate"]:
            self.trainer.repeat_validation(str(self.checkpoint))  # the checkpoint was saved during a validation

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_abortable, self.snapshot = False, None

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        has_loaded_best = args.load_best_model_at_end and state.best_model_checkpoint
        self.has_earlier_weights = bool(has_loaded_best) and state.best_global_step != state.global_step

    def _begin_forward(self, model: nn.Module, _inputs: Any) -> None:
        if self.trainer.is_fsdp_enabled:  # every layer runs a collective operation
            self._poll_processes(self.is_abort_requested)
        elif model.training and self.snapshot:
            self._enable_abort()

    def _end_forward(self, model: nn.Module, _inputs: Any, _output: Any) -> None:
        trainer = self.trainer
        if trainer.is_fsdp_enabled or not model.training:
            return
        # DeepSpeed reduces gradients in every backward pass, and DDP in the last of a step.
        if trainer.is_deepspeed_enabled or (trainer.args.world_size > 1 and trainer.accelerator.sync_gradients):
            self._poll_processes(self.is_abort_requested)

    def _receive_signal(self, signal_number: int, _frame: Any) -> None:
        if not self.received_signal:
            self.received_signal, self.received_time = signal_number, time.monotonic()
            if self.is_active:
                self.timer.start()
            logger.warning("Stopping with a checkpoint. A second Ctrl-C exits immediately.")
        # One Ctrl-C can arrive twice, from the terminal and from the launcher.
        elif (
            self.received_signal == signal_number == signal.SIGINT
            and time.monotonic() > self.received_time + DUPLICATE_SIGNAL_SECONDS
        ):
            raise KeyboardInterrupt
        elif self.is_abortable:
            self._enable_abort()

    def _request_abort(self) -> None:
        """Runs in the timer's thread. The second signal wakes the main thread from a blocking call."""
        self.is_abort_requested = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _enable_abort(self) -> None:
        self.is_abortable = True
        if self.is_abort_requested:
            self.is_abortable = False
            raise Interrupted

    def _poll_processes(self, should_stop: bool) -> None:
        """Raise `Interrupted` in all processes if `should_stop` is true in any."""
        self.is_abortable = False
        vote_counts = [float(should_stop and self.received_signal == signal_number) for signal_number in SIGNALS]
        if self.trainer.args.world_size > 1:
            vote_counts = self.trainer.accelerator.reduce(
                torch.tensor(vote_counts, device=self.trainer.args.device), "sum"
            ).tolist()
        self.stop_signal = next(
            (signal_number for signal_number, vote_count in zip(SIGNALS, vote_counts, strict=True) if vote_count), 0
        )
        if self.stop_signal:
            raise Interrupted

    def _save_last_step(self) -> None:
        trainer, step = self.trainer, self.trainer.state.global_step
        if not self.stop_signal:  # this process aborted, and the others wait for it in `_poll_processes`
            with suppress(Interrupted):
                self._poll_processes(True)
        if self.snapshot:
            self.snapshot.restore()
        trainer.step_metrics.step_sums.clear()
        for module in trainer.vqa_model.objective.modules():
            if isinstance(module, RunningStatistics):
                module.pending_values.clear()
        if step == 0 and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            logger.warning("No step was completed, so there is no sharded optimizer state to save.")
            return
        if step != self.saved_step and not self.has_earlier_weights:
            trainer.write_checkpoint()
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        # The launcher kills the other processes when one exits.
        trainer.accelerator.wait_for_everyone()
        logger.warning(f"Saved step {self.saved_step}. Continue with {format_option('resume_from_checkpoint', True)}.")
