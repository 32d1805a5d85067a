"""The files of a checkpoint."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hf_debias.errors import UserError, format_option
from hf_debias.outputs.directories import list_matching_names
from hf_debias.serialization.model_files import HISTORY_FILE, TRAINER_STATE_FILE, list_model_files

RUN_FILE = "run.json"
DATA_KEY = "the training data's fingerprint"
DIFFICULTY_FILE = "difficulty.npy"
# What Trainer, FSDP and DeepSpeed write in addition to the model.
_TRAINING_STATE_PATTERNS = (
    *("optimizer.pt", "optimizer.bin", "optimizer_[0-9]*", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *("pytorch_model_fsdp*", "global_step[0-9]*", "latest", "zero_to_fp32.py", DIFFICULTY_FILE),
)


def list_checkpoints(directory: Path) -> list[Path]:
    """List a run's checkpoints. Unlike `sort_checkpoints` of transformers, it skips names such as `checkpoint-1-copy`.

    Args:
        directory: The run's output directory.

    Returns:
        The checkpoints, newest first.
    """
    checkpoints = [path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(checkpoints, key=lambda path: -int(path.name.rpartition("-")[2]))


def is_checkpoint_complete(checkpoint: Path) -> bool:
    """Test whether a checkpoint was written completely.

    Args:
        checkpoint: Its directory.

    Returns:
        Whether `trainer_state.json`, which is written last, is valid JSON.
    """
    try:
        json.loads((checkpoint / TRAINER_STATE_FILE).read_bytes())
    except OSError, ValueError:
        return False
    return True


def find_resume_checkpoint(request: bool | str | Path | None, output_dir: Path) -> Path | None:
    """Resolve the value of `resume_from_checkpoint`.

    Args:
        request: A checkpoint, `True` for the latest complete one, or `None`; booleans may be strings.
        output_dir: The run's output directory.

    Returns:
        The checkpoint, or `None` to start from step 0.
    """
    if str(request).lower() in ("none", "false"):
        return None
    if str(request).lower() == "true":
        return next(filter(is_checkpoint_complete, list_checkpoints(output_dir)), None)
    if not is_checkpoint_complete(checkpoint := Path(str(request))):
        raise UserError(
            f"{request} is not a complete checkpoint: {TRAINER_STATE_FILE} is missing or invalid. "
            f"Pass {format_option('resume_from_checkpoint', True)} to use the latest complete one."
        )
    return checkpoint


def list_checkpoint_files(checkpoint: Path) -> list[str]:
    """List the entries that hf_debias wrote in a checkpoint.

    Args:
        checkpoint: Its directory.

    Returns:
        Their names, in an order in which an interrupted deletion leaves a recognizably incomplete checkpoint.
    """
    if not _is_written_by_hf_debias(checkpoint):
        return []
    patterns = (*_TRAINING_STATE_PATTERNS, HISTORY_FILE, TRAINER_STATE_FILE)
    names = list_model_files(checkpoint) | list_matching_names(checkpoint, patterns)
    return [*sorted(names, key=lambda name: name != TRAINER_STATE_FILE), RUN_FILE]


def _is_written_by_hf_debias(checkpoint: Path) -> bool:
    """`run.json` is written first, and SIGKILL or a full disk may have truncated it."""
    try:
        return DATA_KEY in json.loads((checkpoint / RUN_FILE).read_bytes())
    except OSError, TypeError:
        return False
    except ValueError:
        return not is_checkpoint_complete(checkpoint)


def remove_checkpoint(checkpoint: Path, destination: Path | None = None) -> None:
    """Delete or move a checkpoint, except for the user's files in it.

    Args:
        checkpoint: Its directory.
        destination: The directory to move it to; `None` deletes it.
    """
    if checkpoint.is_symlink():  # its target is not in the output directory
        return
    names = list_checkpoint_files(checkpoint)
    for path in (checkpoint / name for name in names):
        if destination:
            destination.mkdir(parents=True, exist_ok=True)
            path.rename(destination / path.name)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    if names:
        with suppress(OSError):
            checkpoint.rmdir()


def is_training_state(name: str) -> bool:
    """Classify a checkpoint's file.

    Args:
        name: Its path relative to the checkpoint.

    Returns:
        Whether it is needed only to resume.
    """
    return (
        name in (RUN_FILE, DIFFICULTY_FILE, TRAINER_STATE_FILE) or "/" in name or name.endswith((".pt", ".pth", ".bin"))
    )


def begin_checkpoint(
    directory: Path, run_record: dict[str, Any], history: list[Any], difficulty: np.ndarray | None
) -> None:
    """Write this library's files, before those of `Trainer`.

    Args:
        directory: The checkpoint.
        run_record: The content of `run.json`.
        history: The validation history.
        difficulty: The curriculum's scores, if they have been computed.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / TRAINER_STATE_FILE).unlink(missing_ok=True)  # marks it as incomplete while it is overwritten
    (directory / RUN_FILE).write_text(json.dumps(run_record, indent=2, default=str))
    (directory / HISTORY_FILE).write_text(json.dumps(history))
    if difficulty is not None:
        np.save(directory / DIFFICULTY_FILE, difficulty)


def read_progress(checkpoint: Path) -> tuple[list[Any], np.ndarray | None]:
    """Read the state that `begin_checkpoint` wrote.

    Args:
        checkpoint: Its directory.

    Returns:
        The validation history, which is empty in a checkpoint from the Hub, and the curriculum's scores or `None`.
    """
    history_file, difficulty_file = checkpoint / HISTORY_FILE, checkpoint / DIFFICULTY_FILE
    history = json.loads(history_file.read_bytes()) if history_file.exists() else []
    return history, np.load(difficulty_file) if difficulty_file.exists() else None
