"""Every command checks its outputs first, and never replaces an input or a file that it did not write."""

import json
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import runs
from hf_debias import VQAModel
from hf_debias.cli import main
from hf_debias.outputs.files import OutputFile, claim_output_files

FILE_COMMANDS = {
    "predict": "predict --model_name_or_path classifier --dataset splits --details --output",
    "evaluate": "evaluate --predictions first.json --dataset splits --output",
    "report": "evaluate --predictions first.json --dataset splits --report",
    "submission": "evaluate --predictions first.json --dataset splits --submission",
    "audit": "audit --dataset splits --output",
    "compare": "compare first.json second.json --dataset splits --output",
    "markdown": "compare first.json second.json --dataset splits --markdown",
    "latex": "compare first.json second.json --dataset splits --latex",
}


def run_command(command):
    main(command.split())


def read_tree(directory="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    runs.write_jsonl(runs.get_scenes()["train"], directory / "data.jsonl")
    runs.train_model("updn", directory / "classifier", max_steps=1)
    runs.train_model("llava", directory / "generator", max_steps=1)
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "work"))
    run_command("split --dataset data.jsonl --output_dir splits")
    question_ids = [json.loads(line)["question_id"] for line in Path("splits/test.jsonl").read_text().splitlines()]
    for name, answer in {"first.json": "yes", "second.json": "no"}.items():
        Path(name).write_text(
            json.dumps([{"question_id": question_id, "answer": answer} for question_id in question_ids])
        )


@pytest.mark.parametrize("command", FILE_COMMANDS.values(), ids=FILE_COMMANDS)
def test_command_replaces_only_earlier_output_of_same_format(command):
    Path("notes.txt").write_text("user content")
    Path("link.json").symlink_to("splits/train.jsonl")
    files = read_tree()
    for target in ("notes.txt", "splits/test.jsonl", "link.json", "classifier/answers.json", "splits"):
        with pytest.raises(SystemExit, match="an input|not an earlier output"):
            run_command(f"{command} {target}")
    assert read_tree() == files

    run_command(f"{command} result")
    expected = Path("result").read_bytes()
    run_command(f"{command} result")
    assert Path("result").read_bytes() == expected
    assert set(read_tree()) - set(files) <= {"result", "result.html"}


@pytest.mark.parametrize("command", FILE_COMMANDS.values(), ids=FILE_COMMANDS)
def test_command_fails_before_reading_data_if_output_is_unwritable_or_locked(command, caplog):
    caplog.clear()
    with pytest.raises(SystemExit, match="data.jsonl/result cannot be written"):
        run_command(f"{command} data.jsonl/result")
    with claim_output_files([OutputFile(Path("result"), b"")]), pytest.raises(SystemExit, match="Another command"):
        run_command(f"{command} result")
    assert "Questions in" not in caplog.text


def test_evaluate_refuses_to_replace_its_predictions_with_submission():
    with pytest.raises(SystemExit, match="an input"):
        run_command(f"{FILE_COMMANDS['submission']} first.json")


def test_predict_keeps_foreign_file_with_partial_file_name():
    Path("result.partial").write_text("user content")
    with pytest.raises(SystemExit, match="result.partial exists"):
        run_command(f"{FILE_COMMANDS['predict']} result")


def test_split_refuses_to_replace_its_input_or_foreign_file():
    Path("user_files").mkdir()
    shutil.copy("data.jsonl", "user_files/validation.jsonl")
    files = read_tree()
    for dataset in ("splits", "splits/train.jsonl"):
        with pytest.raises(SystemExit, match="is an input"):
            run_command(f"split --dataset {dataset} --output_dir splits --overwrite")
    with pytest.raises(SystemExit, match="did not write.*validation.jsonl"):
        run_command("split --dataset data.jsonl --output_dir user_files --overwrite")
    assert read_tree() == files


def test_split_replaces_splits_that_have_no_record():
    Path("splits/.hf_debias_files.json").unlink()
    run_command("split --dataset data.jsonl --output_dir splits --overwrite --validation_fraction 0")
    assert sorted(path.name for path in Path("splits").glob("*.jsonl")) == ["test.jsonl", "train.jsonl"]


def test_split_keeps_earlier_splits_on_full_disk():
    command = "split --dataset data.jsonl --test_fraction 0.7 --seed 1 --output_dir"
    run_command(f"{command} expected")
    assert Path("expected/train.jsonl").stat().st_size < (limit := Path("expected/test.jsonl").stat().st_size - 1)
    files = read_tree()
    with limit_file_size(limit), pytest.raises(SystemExit, match="File too large"):
        run_command(f"{command} splits --overwrite")
    assert read_tree() == files


def test_merge_leaves_nothing_on_full_disk_and_succeeds_when_repeated():
    command, files = "merge --model_name_or_path generator --dataset splits --output_dir merged", read_tree()
    with limit_file_size(20_000), pytest.raises(SystemExit, match="disk may be full"):
        run_command(command)
    assert read_tree() == files
    run_command(command)
    assert VQAModel.from_pretrained("merged").method == "untuned"


def test_predict_refuses_name_that_its_model_would_load():
    with pytest.raises(SystemExit, match="an input"):
        run_command(f"{FILE_COMMANDS['predict']} classifier/config.json")


def test_command_keeps_permissions_of_replaced_output():
    run_command(f"{FILE_COMMANDS['submission']} result")
    Path("result").chmod(0o600)
    run_command(f"{FILE_COMMANDS['submission']} result")
    assert Path("result").stat().st_mode & 0o777 == 0o600


def test_split_refuses_to_replace_edited_split():
    shutil.copy("data.jsonl", "splits/test.jsonl")
    with pytest.raises(SystemExit, match="edited since: test.jsonl"):
        run_command("split --dataset data.jsonl --output_dir splits --overwrite")
