"""Outputs that consist of multiple files in a directory that may also contain user files."""

import filecmp
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import xxhash

from hf_debias.errors import UserError
from hf_debias.outputs.atomic import sync_file
from hf_debias.outputs.files import is_same_file
from hf_debias.outputs.locking import lock_output

# Maps the name of each top-level file that hf_debias wrote to `_compute_edit_marker`.
RECORD_FILE = ".hf_debias_files.json"
WORK_DIRECTORY = ".hf_debias_work"


@dataclass(frozen=True)
class DirectoryLayout:
    """The files of one type of output directory.

    Attributes:
        reserved_patterns: Glob patterns of the names that the output would replace, or be confused with.
        entry_files: The files by which readers recognize the output. They are removed first and added last.
        recognize_files: Lists the files that hf_debias wrote in a directory that has no record of them.
        editable_pattern: Matches the files that users edit. Once edited, such a file is never replaced.
        payload_pattern: Matches the primary files, such as model weights, which the remaining files describe.
    """

    reserved_patterns: tuple[str, ...]
    entry_files: tuple[str, ...] = ()
    recognize_files: Callable[[Path], Iterable[str]] = lambda _directory: ()
    editable_pattern: str = ""
    payload_pattern: str = ""


def list_matching_names(directory: Path, patterns: Iterable[str]) -> set[str]:
    """List directory entries by case-insensitive glob patterns.

    Args:
        directory: A path, which need not exist.
        patterns: The glob patterns.

    Returns:
        The names that match at least one pattern.
    """
    patterns = [pattern.lower() for pattern in patterns]
    names = (path.name for path in directory.iterdir()) if directory.is_dir() else ()
    return {name for name in names if any(fnmatchcase(name.lower(), pattern) for pattern in patterns)}


class OutputDirectory:
    """A directory that a command writes. Only files that hf_debias wrote there are ever replaced or deleted.

    Args:
        path: The directory. If it does not exist, it is created atomically with its complete content.
        layout: The file names of this type of output.
        input_paths: The files and model directories that the command reads.
    """

    def __init__(self, path: str | Path, layout: DirectoryLayout, input_paths: Iterable[Path] = ()) -> None:
        self.path, self.layout, self.input_paths = Path(path), layout, list(input_paths)
        self._work_directory: Path | None = None

    def list_owned_files(self) -> set[str]:
        """List the files that may be replaced or deleted.

        Returns:
            The names of the top-level files that hf_debias wrote and the user has not edited.
        """
        try:
            record = json.loads((self.path / RECORD_FILE).read_bytes())
        except OSError, ValueError:
            return set(self.layout.recognize_files(self.path))
        paths = [path for path in self.path.iterdir() if path.name in record and path.is_file()]
        # Without an entry file the output was deleted, and only a digest proves that hf_debias wrote a file.
        is_current = self._is_publishing or any(path.name in self.layout.entry_files for path in paths)
        paths = [path for path in paths if is_current or record[path.name]]
        return {path.name for path in paths if record[path.name] == self._compute_edit_marker(path)}

    @property
    def _is_publishing(self) -> bool:
        return self._work_directory is not None and (self._work_directory / "complete").exists()

    def _compute_edit_marker(self, path: Path) -> str | None:
        is_editable = fnmatchcase(path.name, self.layout.editable_pattern)
        return xxhash.xxh3_64_hexdigest(path.read_bytes()) if is_editable else None

    def check_inputs(self, replaced_paths: Iterable[Path]) -> None:
        """Raise `UserError` if this directory or one of `replaced_paths` is in `input_paths`.

        Args:
            replaced_paths: The paths that the command would replace.
        """
        for path in (self.path, *replaced_paths):
            if any(is_same_file(path, input_path) for input_path in self.input_paths):
                raise UserError(
                    f"{path} is an input of this command, so it is never replaced. Choose another output directory."
                )

    def check_reserved_names(self, directory: Path, owned_names: set[str]) -> None:
        """Raise `UserError` if a user file matches the layout's `reserved_patterns`.

        Args:
            directory: The directory to check.
            owned_names: The names in `directory` that hf_debias wrote.
        """
        if user_file_names := sorted(list_matching_names(directory, self.layout.reserved_patterns) - owned_names):
            raise UserError(
                f"{directory} contains files that hf_debias did not write, or that were edited since: "
                f"{', '.join(user_file_names[:5])}. They are never replaced. Move them, or choose another "
                "output directory."
            )

    def is_empty(self) -> bool:
        """Test whether the directory is empty, ignoring `WORK_DIRECTORY`.

        Returns:
            `True` also if the directory does not exist.
        """
        return list_matching_names(self.path, ["*"]) <= {WORK_DIRECTORY}

    @property
    def is_claimed(self) -> bool:
        """Whether a `claim` block is active."""
        return self._work_directory is not None

    @contextmanager
    def claim(self, create: bool = False) -> Iterator[None]:
        """Check the directory and hold its lock.

        Args:
            create: Create the directory now, for an output that is usable while it grows.

        Raises:
            UserError: If it is an input, is locked or not writable, or has a user file with a reserved name.
        """
        self.check_inputs(())
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Pass a directory as the output path.")
        target = self.path.resolve()
        existed = target.exists()
        work_directory = (
            target / WORK_DIRECTORY if existed or create else target.with_name(f".{target.name}{WORK_DIRECTORY}")
        )
        try:
            with lock_output(self.path, work_directory / "lock"):
                self._work_directory = work_directory
                shutil.rmtree(work_directory / "staging", ignore_errors=True)
                if (work_directory / "complete").exists():  # A killed command had finished staging.
                    self._publish(work_directory / "complete")
                owned_names = self.list_owned_files()
                self.check_inputs(self.path / name for name in owned_names)
                self.check_reserved_names(self.path, owned_names)
                yield
        finally:
            self._work_directory = None
            with suppress(OSError):
                work_directory.rmdir()
                if not existed:
                    target.rmdir()  # fails unless nothing was written

    @contextmanager
    def stage(self, replace_all: bool = True) -> Iterator[Path]:
        """Stage files that replace the previous output when the block ends without an error.

        Args:
            replace_all: Also delete the previous output's files that were not staged again. They are always deleted if
                a file that matches `payload_pattern` changes.

        Yields:
            An empty staging directory.
        """
        assert self._work_directory is not None, "call claim() first"
        staging_directory = self._work_directory / "staging"
        staging_directory.mkdir()
        try:
            yield staging_directory
            owned_names = self.list_owned_files()
            for name in list_matching_names(staging_directory, [self.layout.payload_pattern]):
                replace_all |= name not in owned_names or not filecmp.cmp(
                    staging_directory / name, self.path / name, False
                )
            retained_paths = [] if replace_all else [self.path / name for name in owned_names]
            paths = [*retained_paths, *filter(Path.is_file, staging_directory.iterdir())]
            record = {path.name: self._compute_edit_marker(path) for path in paths}
            (staging_directory / RECORD_FILE).write_text(json.dumps(record, sort_keys=True))
            for name in _list_files(staging_directory):
                sync_file(staging_directory / name)
            self._check_collisions(staging_directory, owned_names)
            complete_directory = staging_directory.rename(staging_directory.with_name("complete"))
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        self._publish(complete_directory)

    def _check_collisions(self, staging_directory: Path, owned_names: set[str]) -> None:
        """If a user file now has a staged name, move the result to a subdirectory and raise `UserError`."""
        for name in _list_files(staging_directory) - owned_names - {RECORD_FILE}:
            existing_path = self.path / name
            if existing_path.exists() and not filecmp.cmp(existing_path, staging_directory / name, shallow=False):
                fallback_directory = Path(tempfile.mkdtemp(prefix="result-", dir=self.path))
                fallback_directory.rmdir()
                staging_directory.rename(fallback_directory)
                raise UserError(
                    f"{existing_path} was not written by hf_debias, so the result is in {fallback_directory} instead."
                )

    def _publish(self, complete_directory: Path) -> None:
        """Move the staged files into `path`. It only renames and deletes, so it can resume after SIGKILL."""
        if not self.path.exists():
            complete_directory.rename(self.path.resolve())
            return
        entry_files = self.layout.entry_files
        new_names = _list_files(complete_directory) - {RECORD_FILE}
        if (complete_directory / RECORD_FILE).exists():
            retained_names = json.loads((complete_directory / RECORD_FILE).read_bytes()).keys() - new_names
            # Delete all old files before moving any new one, so that readers never see a mixture.
            for name in sorted(self.list_owned_files() - retained_names, key=lambda name: name not in entry_files):
                (self.path / name).unlink()
            (complete_directory / RECORD_FILE).replace(self.path / RECORD_FILE)
        for name in sorted(new_names, key=lambda name: entry_files.index(name) if name in entry_files else -1):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (complete_directory / name).replace(self.path / name)
        shutil.rmtree(complete_directory)


def _list_files(directory: Path) -> set[str]:
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
