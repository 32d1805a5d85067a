"""`Trainer`'s `model_init` and `hyperparameter_search`, for a trainer whose data and defaults depend on the model."""

import copy
import gc
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, set_seed

from hf_debias.errors import UserError
from hf_debias.model import VQAModel
from hf_debias.training.checkpointing.selection import SelectionMetric
from hf_debias.training.config import DebiasConfig
from hf_debias.training.trainer_hooks import HookedTrainer

# The attributes through which the previous model would stay in memory while the next one loads.
_MODEL_REFERENCES = ("model", "model_wrapped", "vqa_model", "deepspeed", "predictor", "optimizer", "lr_scheduler")


class SearchTrainer(HookedTrainer):
    """Repeats the trainer's construction for each run, so that a trial can set any field of the config.

    Attributes:
        user_args: The config before the trainer filled in its defaults.
        run_callbacks: The callbacks that `initialize` adds, which belong to one model.
    """

    args: DebiasConfig
    user_args: DebiasConfig
    vqa_model: VQAModel
    selection_metric: SelectionMetric
    run_callbacks: list[TrainerCallback]
    hp_name: Any
    hp_search_backend: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._initial_args = copy.copy(self.args)
        self._is_model_new = True

    def initialize(self, model: Any, args: DebiasConfig, callbacks: list[TrainerCallback] | None) -> None:
        """Prepare the data, build the model and call `Trainer.__init__`.

        Args:
            model: Any value of the trainer's `model` parameter.
            args: The run's config, which is not modified.
            callbacks: The user's callbacks.
        """
        raise NotImplementedError

    def create_model(self, args: DebiasConfig, trial: Any = None) -> Any:
        """Call `model_init`.

        Args:
            args: Gives the seed.
            trial: The argument of a `model_init` that takes one.

        Returns:
            The result of `model_init`.
        """
        set_seed(args.seed)
        return super().call_model_init(trial)

    def call_model_init(self, trial: Any = None) -> VQAModel:
        """Return the model to `Trainer.train`. `reinitialize` has already built it from the result of `model_init`."""
        return self.vqa_model

    def reinitialize(self, trial: Any) -> None:
        """Start again from a new result of `model_init`, unless the current one is untrained and has the same config.

        Args:
            trial: The Optuna trial whose hyperparameters apply, or `None`.
        """
        changes = self._get_changed_arguments()
        if trial is not None or changes or not self._is_model_new:
            self.user_args = replace(self.user_args, **changes)
            args = self.user_args if trial is None else self._create_trial_config(trial)
            handler, search_state = self.callback_handler, (self.hp_name, self.hp_search_backend)
            callbacks = [callback for callback in handler.callbacks if callback not in self.run_callbacks]
            handler.model = handler.optimizer = handler.lr_scheduler = None
            handler.callbacks, self.run_callbacks = callbacks, []
            self.__dict__.update(dict.fromkeys(_MODEL_REFERENCES))
            self.accelerator.free_memory()
            gc.collect()
            self.initialize(self.create_model(args, trial), args, None)
            self.callback_handler.callbacks = [*callbacks, *self.run_callbacks]
            self.hp_name, self.hp_search_backend = search_state
        self._is_model_new = False

    def _get_changed_arguments(self) -> dict[str, Any]:
        """Return the fields that were assigned on `trainer.args`, such as the best trial's hyperparameters."""
        values = {option.name: getattr(self.args, option.name) for option in fields(self.args) if option.init}
        return {name: value for name, value in values.items() if value != getattr(self._initial_args, name)}

    def _create_trial_config(self, trial: Any) -> DebiasConfig:
        args, values = self.user_args, self.hp_space(trial)
        field_names = {option.name for option in fields(args)}
        changes: dict[str, Any] = {name: value for name, value in values.items() if name in field_names}
        if method_settings := {name: value for name, value in values.items() if name not in field_names}:
            changes["method_settings"] = (changes.get("method_settings", args.method_settings) or {}) | method_settings
        directory = Path(args.output_dir, self.hp_name(trial) if self.hp_name else f"run-{trial.number}")
        changes.update(output_dir=str(directory), push_to_hub=False)
        return replace(args, **changes)

    def hyperparameter_search(
        self,
        hp_space: Callable[[Any], dict[str, Any]] | None = None,
        compute_objective: Callable[[dict[str, float]], Any] | None = None,
        n_trials: int = 20,
        direction: str | list[str] = "minimize",
        backend: Any = None,
        hp_name: Callable[[Any], str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Search with Optuna. Each trial is a complete run in a subdirectory of `output_dir`, and is not pushed.

        Args:
            hp_space: Maps a trial to values of config fields and of method settings.
            compute_objective: Maps the validation metrics to the objective. Default: `metric_for_best_model` if
                `direction` improves it; otherwise `eval_loss` to minimize, or `eval_accuracy` to maximize.
            n_trials: The number of trials.
            direction: "minimize" or "maximize"; a list of them for several objectives.
            backend: "optuna", or `None`.
            hp_name: Maps a trial to its subdirectory's name. Default: `run-<trial number>`.
            kwargs: Passed to `optuna.create_study` and `Study.optimize`.

        Returns:
            The `BestRun`, or a list of them for several objectives.
        """
        if backend not in (None, "optuna"):
            raise UserError(f"`backend={backend!r}` is not supported. Use `backend='optuna'`.")
        if self.eval_dataset is None:
            raise UserError("A search needs validation data. Pass `eval_dataset`, or raise `validation_fraction`.")
        metric = self.selection_metric
        if (direction == "maximize") != self.args.greater_is_better:
            metric = replace(metric, name="accuracy" if direction == "maximize" else "loss")
        original_args = self.args, self._initial_args
        try:
            objective = compute_objective or (lambda metrics: metrics[f"eval_{metric.resolve(metrics).key}"])
            return super().hyperparameter_search(hp_space, objective, n_trials, direction, "optuna", hp_name, **kwargs)
        finally:
            self.args, self._initial_args = original_args
            self.hp_name = self.hp_search_backend = None
