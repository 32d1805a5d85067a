"""The metadata of an evaluated model, read from its training output directory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_debias.errors import UserError
from hf_debias.serialization.records import store_as


@dataclass
class RunInfo:
    """The metadata of the model that produced a run's answers. Unavailable values are None or empty.

    Attributes:
        name: The run's name in tables and reports.
        method: The training method.
        seed: The training seed.
        settings: The method's settings.
        history: One entry per validation during training.
        validation_accuracy: The validation accuracy of the saved weights, in percent.
        unreachable_training_answer_fraction: The fraction of training questions whose main answer the model cannot
            output.
        unreachable_answer_fraction: The same fraction of the scored questions.
    """

    name: str = store_as("name", default="predictions")
    method: str | None = store_as("method", default=None)
    seed: int | None = store_as("seed", default=None)
    settings: dict[str, Any] = store_as("settings", default_factory=dict)
    history: list[dict[str, Any]] = store_as("history", default_factory=list)
    validation_accuracy: float | None = store_as("validation_accuracy", default=None)
    unreachable_training_answer_fraction: float | None = store_as("unreachable_training_answer_fraction", default=None)
    unreachable_answer_fraction: float | None = store_as("unreachable_answer_fraction", default=None)

    @classmethod
    def from_directory(cls, directory: str | Path, name: str | None = None) -> RunInfo:
        """Read the metadata of a saved model.

        Args:
            directory: The `output_dir` of a training run. A model from the Hub records only its method and settings.
            name: The run's name. The default is the name of `directory`.

        Returns:
            The metadata.
        """
        manifest = _read_optional_json(directory, "hf_debias.json", {})
        train_results = _read_optional_json(directory, "train_results.json", {})
        return cls(
            name or Path(directory).resolve().name,
            manifest.get("method"),
            train_results.get("seed"),
            manifest.get("settings", {}),
            _read_optional_json(directory, "validation_history.json", []),
            train_results.get("eval_accuracy"),
            manifest.get("unreachable_answer_fraction"),
        )

    @property
    def is_debiased(self) -> bool:
        """Whether the model was trained with a debiasing method at nonzero strength."""
        return self.method not in (None, "sft", "untuned") and self.settings.get("debias_strength") != 0


def _read_optional_json(directory: str | Path, file_name: str, default: Any) -> Any:
    path = Path(directory) / file_name
    try:
        return json.loads(path.read_bytes()) if path.is_file() else default
    except ValueError as error:
        raise UserError(f"{path} is corrupt ({error}). Restore the original file, or delete it.") from None
