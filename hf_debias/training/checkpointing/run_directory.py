"""A training run's output directory: the final model, its checkpoints, and those of a run that it replaces."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_debias.errors import UserError, format_option
from hf_debias.outputs.directories import OutputDirectory
from hf_debias.serialization.checkpoint_files import (
    RUN_FILE,
    find_resume_checkpoint,
    is_checkpoint_complete,
    list_checkpoint_files,
    list_checkpoints,
    remove_checkpoint,
)
from hf_debias.serialization.model_files import CARD_FILE, MANIFEST, get_model_layout
from hf_debias.training.config import DebiasConfig

REPLACED_DIRECTORY = "replaced_checkpoints"


class RunDirectory(OutputDirectory):
    """An earlier run's model and checkpoints are deleted only when the new model is complete.

    Args:
        args: Gives `output_dir`, `overwrite_output_dir` and `save_total_limit`.
        is_classifier: Whether the model is a classifier.
        input_paths: The data files and model directories that the run reads.
    """

    def __init__(self, args: DebiasConfig, is_classifier: bool, input_paths: Iterable[Path]) -> None:
        super().__init__(args.output_dir, get_model_layout(is_classifier, is_run=True), input_paths)
        self.overwrite, self.checkpoint_limit = args.overwrite_output_dir, args.save_total_limit
        self._earlier_checkpoints: list[Path] = []

    @contextmanager
    def claim_for_run(self, resume_from_checkpoint: bool | str | Path | None) -> Iterator[None]:
        """Like `claim`, but also check the checkpoints, and that an earlier run is resumed or may be replaced.

        Args:
            resume_from_checkpoint: A checkpoint, `True` for the last complete one, or `None`.
        """
        with self.claim(create=True):
            checkpoints = list_checkpoints(self.path)
            self.check_inputs([*checkpoints, *(self.path / REPLACED_DIRECTORY).glob("*/checkpoint-*")])
            for checkpoint in checkpoints:
                if not list_checkpoint_files(checkpoint):
                    self._check_checkpoint_names(checkpoint)
            resume_checkpoint = find_resume_checkpoint(resume_from_checkpoint, self.path)
            resumes_this_run = (
                resume_checkpoint is not None and resume_checkpoint.resolve().parent == self.path.resolve()
            )
            contains_run = MANIFEST in self.list_owned_files() or any(map(is_checkpoint_complete, checkpoints))
            if contains_run and not resumes_this_run and not self.overwrite:
                raise UserError(
                    f"{self.path} already holds a model or a checkpoint. Continue it with "
                    f"{format_option('resume_from_checkpoint', True)}, choose another {format_option('output_dir')}, "
                    f"or replace it with {format_option('overwrite_output_dir', True)}."
                )
            self._earlier_checkpoints = [] if resumes_this_run else checkpoints
            yield

    def prepare_checkpoint(self, checkpoint: Path) -> None:
        """Move an earlier run's checkpoints to `REPLACED_DIRECTORY`, and check that a checkpoint may be written.

        Args:
            checkpoint: The directory of the new checkpoint.
        """
        self._move_earlier_checkpoints()
        self._check_checkpoint_names(checkpoint)

    def _check_checkpoint_names(self, checkpoint: Path) -> None:
        # A checkpoint has no model card, so the user's README.md may stay there.
        self.check_reserved_names(checkpoint, {*list_checkpoint_files(checkpoint), CARD_FILE})
        if checkpoint.is_symlink() or ((checkpoint / RUN_FILE).exists() and not list_checkpoint_files(checkpoint)):
            raise UserError(
                f"{checkpoint} was not written by this run. Move it, or change {format_option('output_dir')}."
            )

    def rotate_checkpoints(self, latest_checkpoint: Path | None, best_checkpoint: str | None) -> None:
        """Delete the oldest checkpoints beyond `save_total_limit`.

        `Trainer` would delete any directory with a similar name, and the user's files in a checkpoint.

        Args:
            latest_checkpoint: The checkpoint to resume from, which is kept; `None` once the final model is saved.
            best_checkpoint: The checkpoint with the best validation score, which is also kept.
        """
        if not self.checkpoint_limit or self.checkpoint_limit < 0:
            return
        retained_names = {Path(path).name for path in (latest_checkpoint, best_checkpoint) if path}
        checkpoints = [path for path in list_checkpoints(self.path) if list_checkpoint_files(path)]
        checkpoints.sort(key=lambda path: (path.name not in retained_names, not is_checkpoint_complete(path)))
        for checkpoint in checkpoints[max(self.checkpoint_limit, len(retained_names)) :]:
            remove_checkpoint(checkpoint)

    def delete_earlier_checkpoints(self) -> None:
        """Delete the checkpoints of the runs that this one has replaced. Call it once the final model is saved."""
        self._move_earlier_checkpoints()
        replaced_directory = self.path / REPLACED_DIRECTORY
        for checkpoint in replaced_directory.glob("*/checkpoint-*"):
            remove_checkpoint(checkpoint)
        for directory in [*replaced_directory.glob("*"), replaced_directory]:
            with suppress(OSError):
                directory.rmdir()

    def _move_earlier_checkpoints(self) -> None:
        destination = self.path / REPLACED_DIRECTORY / uuid.uuid4().hex[:8]
        while self._earlier_checkpoints:
            checkpoint = self._earlier_checkpoints.pop()
            remove_checkpoint(checkpoint, destination / checkpoint.name)
