"""An output directory is published atomically, and only files that hf_debias wrote are replaced."""

import itertools
import os
from pathlib import Path

import pytest

from hf_debias import UserError
from hf_debias.outputs.directories import DirectoryLayout, OutputDirectory

LAYOUT = DirectoryLayout(("entry", "part-*", "card.md"), entry_files=("entry",), editable_pattern="*.md")
OLD_FILES = {"entry": "old", "part-1": "old", "part-2": "old"}
NEW_FILES = {"entry": "new", "part-1": "new", "part-3": "new"}


class SimulatedKill(BaseException):
    pass


def write_output(path, files, replace_all=True):
    output = OutputDirectory(path, LAYOUT)
    with output.claim(), output.stage(replace_all) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).write_text(text)


def read_visible_files(path):
    return {file.name: file.read_text() for file in path.glob("[!.]*") if file.is_file()}


def test_stage_replaces_owned_files_and_keeps_user_files(tmp_path):
    write_output(tmp_path, OLD_FILES)
    (tmp_path / "notes.txt").write_text("user content")
    write_output(tmp_path, NEW_FILES)
    assert read_visible_files(tmp_path) == NEW_FILES | {"notes.txt": "user content"}
    write_output(tmp_path, {"part-4": "added"}, replace_all=False)
    assert read_visible_files(tmp_path) == NEW_FILES | {"notes.txt": "user content", "part-4": "added"}
    write_output(tmp_path, {"entry": "last"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".hf_debias_files.json", "entry", "notes.txt"]


@pytest.mark.parametrize("name", ["part-9", "PART-9", "card.md"])
def test_claim_raises_on_user_or_edited_file_with_reserved_name(name, tmp_path):
    write_output(tmp_path, OLD_FILES | {"card.md": "generated"})
    (tmp_path / name).write_text("user content")
    with pytest.raises(UserError, match=f"did not write, or that were edited since: {name}"):
        write_output(tmp_path, NEW_FILES)
    assert read_visible_files(tmp_path) == OLD_FILES | {"card.md": "generated", name: "user content"}


def test_stage_keeps_result_and_user_file_created_during_staging(tmp_path):
    output = OutputDirectory(tmp_path, LAYOUT)
    with pytest.raises(UserError, match="the result is in"), output.claim(), output.stage() as staging_directory:
        (staging_directory / "entry").write_text("result")
        (tmp_path / "entry").write_text("user content")
    (fallback_directory,) = tmp_path.glob("result-*")
    assert (read_visible_files(tmp_path), read_visible_files(fallback_directory)) == (
        {"entry": "user content"},
        {"entry": "result"},
    )


@pytest.mark.parametrize("name", ["", "new"])
def test_claim_raises_while_another_command_holds_directory(name, tmp_path):
    with OutputDirectory(tmp_path / name, LAYOUT).claim(), pytest.raises(UserError, match="Another command is writing"):
        write_output(tmp_path / name, NEW_FILES)
    assert not list(tmp_path.iterdir())


def test_stage_creates_new_directory_only_when_complete(tmp_path):
    output = OutputDirectory(tmp_path / "new", LAYOUT)
    with output.claim(), output.stage() as staging_directory:
        (staging_directory / "entry").write_text("new")
        assert not output.path.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    assert read_visible_files(output.path) == {"entry": "new"}


def test_stage_never_mixes_outputs_and_recovers_when_killed_at_any_operation(tmp_path, monkeypatch):
    def kill_after_limit(operation):
        def run_operation(*arguments, **keywords):
            if next(operation_counter) >= operation_limit:
                raise SimulatedKill
            return operation(*arguments, **keywords)

        return run_operation

    outcomes = []
    for operation_limit in range(20):
        operation_counter, path = itertools.count(), tmp_path / str(operation_limit)
        write_output(path, OLD_FILES)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, kill_after_limit(getattr(os, name)))
            patch.setattr("hf_debias.outputs.locking.FileLock", lambda *_, **__: NullLock())
            try:
                write_output(path, NEW_FILES)
            except SimulatedKill:
                outcomes.append("killed")
        files = read_visible_files(path)
        assert len(set(files.values())) <= 1
        assert "entry" not in files or files in (OLD_FILES, NEW_FILES)
        with OutputDirectory(path, LAYOUT).claim():
            assert read_visible_files(path) == (NEW_FILES if operation_limit else OLD_FILES)
    assert 8 < len(outcomes) < 20


class NullLock:
    """A no-op lock. The operating system releases a killed process's lock, which an exception cannot simulate."""

    def acquire(self):
        pass

    release = acquire


def test_claim_raises_on_input_behind_symbolic_link(tmp_path):
    write_output(tmp_path / "output", OLD_FILES)
    (tmp_path / "link").symlink_to("output")
    for input_path in (Path("link"), Path("link/part-1")):
        output = OutputDirectory(tmp_path / "output", LAYOUT, [tmp_path / input_path])
        with pytest.raises(UserError, match="is an input"), output.claim():
            pass
