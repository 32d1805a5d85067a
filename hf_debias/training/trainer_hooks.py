"""The only module that overrides or calls private methods of `transformers.Trainer`.

Each override forwards to a public hook, whose default is the upstream behavior. Importing this module fails if the
installed transformers has renamed one of the methods, which would otherwise disable its override without an error.
"""

import inspect
import time
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import Trainer

# Each private method that is used here, with its leading parameters.
PRIVATE_METHODS = {
    "_determine_best_metric": ("metrics", "trial"),
    "_finish_current_push": (),
    "_get_output_dir": ("trial",),
    "_hp_search_setup": ("trial",),
    "_load_best_model": (),
    "_load_from_checkpoint": ("resume_from_checkpoint", "model"),
    "_load_rng_state": ("checkpoint",),
    "_maybe_log_save_evaluate": (
        "tr_loss",
        "grad_norm",
        "model",
        "trial",
        "epoch",
        "ignore_keys_for_eval",
        "start_time",
    ),
    "_prepare_for_training": ("max_steps", "train_dataloader", "resume_from_checkpoint"),
    "_prepare_inputs": ("inputs",),
    "_push_from_checkpoint": ("checkpoint_folder",),
    "_save": ("output_dir", "state_dict"),
    "_save_checkpoint": ("model", "trial"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_save_rng_state": ("output_dir",),
}


def check_private_methods() -> None:
    """Raise `ImportError` unless `Trainer` has each of `PRIVATE_METHODS`, with the same leading parameters."""
    for name, expected_parameters in PRIVATE_METHODS.items():
        method = getattr(Trainer, name, None)
        parameters = tuple(inspect.signature(method).parameters)[1:] if method else None
        if parameters is None or parameters[: len(expected_parameters)] != expected_parameters:
            raise ImportError(
                f"hf_debias requires Trainer.{name}({', '.join(expected_parameters)}), which transformers "
                f"{transformers.__version__} does not have. Upgrade hf_debias, or install an earlier transformers."
            )


check_private_methods()


class HookedTrainer(Trainer):
    """`Trainer`, with a public hook in place of each private method that a subclass needs."""

    def write_model_files(self, directory: str, state_dict: dict[str, Tensor] | None) -> None:
        """Write the model's files.

        Args:
            directory: A checkpoint or a staging directory.
            state_dict: The gathered weights if they are sharded, and otherwise `None`.
        """
        super()._save(directory, state_dict)

    def write_checkpoint(self) -> None:
        """Write the checkpoint of the current step. Every process must call this."""
        super()._save_checkpoint(self.model_wrapped, None)

    def write_optimizer_state(self, directory: str) -> None:
        """Write the state of the optimizer and of the scheduler.

        Args:
            directory: The checkpoint.
        """
        super()._save_optimizer_and_scheduler(directory)

    def write_rng_state(self, directory: str) -> None:
        """Write the state of this process's random number generators.

        Args:
            directory: The checkpoint.
        """
        super()._save_rng_state(directory)

    def push_checkpoint(self, directory: str) -> None:
        """Upload a checkpoint as `hub_strategy` specifies.

        Args:
            directory: The checkpoint.
        """
        super()._push_from_checkpoint(directory)

    def load_checkpoint_weights(self, directory: str, model: nn.Module | None = None) -> None:
        """Load the weights of a checkpoint.

        Args:
            directory: The checkpoint.
            model: The wrapped model under FSDP, and otherwise `None`.
        """
        super()._load_from_checkpoint(directory, model)

    def load_best_weights(self) -> None:
        """Load the weights of `state.best_model_checkpoint`."""
        super()._load_best_model()

    def update_best_step(self, metrics: dict[str, float]) -> bool:
        """Update `state.best_metric` and `state.best_global_step` after a validation.

        Args:
            metrics: The result of `evaluate`.

        Returns:
            Whether the current step is now the best.
        """
        return super()._determine_best_metric(metrics, None)

    def prepare_training(self, step_count: int, dataloader: Any, checkpoint: str | None) -> tuple[nn.Module, Any]:
        """Create the optimizer, and wrap the model for distributed training.

        Args:
            step_count: The number of optimizer steps in the run.
            dataloader: The result of `get_train_dataloader`.
            checkpoint: The checkpoint to resume from, or `None`.

        Returns:
            The wrapped model and the data loader.
        """
        return super()._prepare_for_training(step_count, dataloader, checkpoint)

    def move_to_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Move a micro-batch to the model's device.

        Args:
            inputs: The result of `data_collator`.

        Returns:
            The input of `compute_loss`.
        """
        return super()._prepare_inputs(inputs)

    def wait_for_push(self) -> None:
        """Block until the background upload, if there is one, has finished."""
        self._finish_current_push()

    def repeat_validation(self, checkpoint: str) -> None:
        """Run the validation that a signal aborted, and the checkpoint selection that follows it.

        Args:
            checkpoint: The checkpoint that was saved after the signal.
        """
        self._load_rng_state(checkpoint)  # the checkpoint may be saved again
        self.control.should_evaluate, self.control.should_save = True, False
        self._maybe_log_save_evaluate(
            self._tr_loss, None, self.model_wrapped, None, self.state.epoch, None, time.time()
        )

    def _save(self, output_dir: str, state_dict: dict[str, Tensor] | None = None) -> None:
        self.write_model_files(output_dir, state_dict)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.write_checkpoint()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.write_optimizer_state(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        self.write_rng_state(output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self.push_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.load_checkpoint_weights(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self.load_best_weights()

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        return self.update_best_step(metrics)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        return self.prepare_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.move_to_device(inputs)

    # A trial's hyperparameters and directory are already in `args` when `Trainer.train` starts.

    def _hp_search_setup(self, trial: Any) -> None:
        self._trial = trial

    def _get_output_dir(self, trial: Any) -> str:
        return self.args.output_dir
