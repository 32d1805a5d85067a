"""Reads a saved model's files, and refuses those that are corrupt or belong to another model."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from hf_debias.errors import UserError, format_option
from hf_debias.serialization.model_files import TRAINED_QUESTIONS_FILE


def get_divergence_advice() -> str:
    """Return the end of an error message about values that are not finite."""
    return f"If training diverged, lower {format_option('learning_rate')}. If fp16 overflowed, use bf16 or fp32."


def _create_corrupt_file_error(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is corrupt ({error}). Copy it again, or load one of the run's checkpoints.")


def read_saved_json(path: Path) -> Any:
    """Read a JSON file, raising `UserError` if it is corrupt.

    Args:
        path: The file.

    Returns:
        Its content.
    """
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise _create_corrupt_file_error(path, error) from error


def read_trained_questions(directories: Iterable[Path]) -> list[str] | None:
    """Read which questions some models were trained on.

    Args:
        directories: The models' directories.

    Returns:
        The distinct question keys; `None` if no directory has a record.
    """
    paths = [path for directory in directories if (path := directory / TRAINED_QUESTIONS_FILE).is_file()]
    return list(dict.fromkeys(key for path in paths for key in read_saved_json(path))) if paths else None


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, raising `UserError` if it is corrupt.

    Args:
        path: The file.

    Returns:
        Its tensors, by name.
    """
    try:
        return load_file(path)
    except SafetensorError as error:
        raise _create_corrupt_file_error(path, error) from error


def check_finite(weights: Mapping[str, Tensor]) -> None:
    """Raise `UserError` if a weight has a NaN or an infinite value.

    Args:
        weights: Tensors by name.
    """
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise UserError(f"The weight {name} is not finite, so the model is not saved. {get_divergence_advice()}")


def check_weight_shapes(saved: Mapping[str, Tensor], expected: Mapping[str, Tensor], path: Path) -> None:
    """Raise `UserError` unless a file's weights have a model's names and shapes.

    Args:
        saved: The file's weights.
        expected: The model's weights.
        path: The file, for the message.
    """
    mismatched_names = sorted(saved.keys() ^ expected.keys()) or [
        name for name in saved if saved[name].shape != expected[name].shape
    ]
    if mismatched_names:
        raise UserError(
            f"{path} does not match the model: {len(mismatched_names)} weights are missing, extra or of another "
            f"shape, such as {mismatched_names[0]}. Check the base model, and that all files come from one run."
        )


def load_module_weights(module: nn.Module, path: Path, ignore_extra: bool = False) -> None:
    """Load a weights file into a module.

    Args:
        module: The module, all of whose weights must be in the file.
        path: The safetensors file.
        ignore_extra: Whether the file may have other weights too.
    """
    saved, expected = read_weights(path), module.state_dict()
    if ignore_extra:
        saved = {name: value for name, value in saved.items() if name in expected}
    check_weight_shapes(saved, expected, path)
    module.load_state_dict(saved)
