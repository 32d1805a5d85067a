import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from PIL import Image

from hf_debias.cli import main
from hf_debias.data import get_column, load_vqa
from hf_debias.data.images.decoding import get_image_store_directory
from hf_debias.data.validation import validate_table


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    """Sixty images of thirty patients in q.jsonl. A third of the answers are "yes"."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DEBIAS_CACHE", str(tmp_path / "cache"))
    rows = []
    for index in range(60):
        Image.new("L", (4, 4), index).save(f"{index}.png")
        answer = "no" if index // 2 % 3 else "yes"
        rows.append({"image": f"{index}.png", "question": "Broken?", "answer": answer, "patient": index // 2})
    write_jsonl("q.jsonl", rows)
    return rows


def write_jsonl(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def run_split(flags="", dataset="q.jsonl"):
    main(f"split --dataset {dataset} --output_dir out {flags}".split())
    return load_vqa("out")


def test_split_writes_loadable_splits_and_prints_their_prior_shift(rows, capsys):
    splits = run_split("--group_column patient")
    assert splits.num_rows == {"train": 36, "validation": 6, "test": 18}
    for table in splits.values():
        for row in validate_table(table):
            source = rows[row["question_id"]]
            assert (row["answers"], row["group"]) == ([source["answer"]], str(source["patient"]))
            assert Path(row["image"]).samefile(source["image"])
    assert sum(len(set(get_column(table, "group"))) for table in splits.values()) == 30
    assert load_vqa("out", columns={"group": "patient"})["test"].to_list() == splits["test"].to_list()
    train, test = (get_column(splits[name], "answers").count(["no"]) / len(splits[name]) for name in ("train", "test"))
    assert train - test > 0.6
    output_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["test", "18", "18", f"{train - test:.2f}", f"{test:.1%}"] in output_rows


def test_split_stratifies_with_keep_priors():
    splits = run_split("--keep_priors")
    assert [get_column(table, "answers").count(["yes"]) for table in splits.values()] == [12, 2, 6]


def test_split_writes_same_files_in_another_process():
    flags = "--seed 3 --group_column patient"
    run_split(flags)
    command = f"-m hf_debias split --dataset q.jsonl --output_dir repeated {flags}".split()
    subprocess.run([sys.executable, *command], env=os.environ | {"PYTHONHASHSEED": "1"}, check=True)
    assert Path("repeated/test.jsonl").read_bytes() == Path("out/test.jsonl").read_bytes()


def test_split_assigns_copies_of_image_to_same_split():
    for index in range(30):
        shutil.copy(f"{index}.png", f"{index + 30}.png")
    assert (
        sum(
            len({question_id % 30 for question_id in get_column(table, "question_id")})
            for table in run_split().values()
        )
        == 30
    )


def test_split_replaces_all_earlier_files_only_with_overwrite():
    run_split()
    with pytest.raises(SystemExit, match="--overwrite"):
        run_split()
    assert run_split("--overwrite true --validation_fraction 0").num_rows == {"train": 42, "test": 18}


def test_split_pools_input_splits_with_distinct_ids(rows):
    write_jsonl("data/train.jsonl", rows[:40])
    write_jsonl("data/test.jsonl", rows[40:])
    ids = {
        question_id
        for table in run_split("--image_dir .", "data").values()
        for question_id in get_column(table, "question_id")
    }
    assert len(ids) == 60 and {"train-0", "test-0"} <= ids


def test_split_rejects_invalid_rows_without_skip_invalid():
    Path("7.png").unlink()
    with pytest.raises(SystemExit, match="7.png does not exist"):
        run_split()
    assert sum(run_split("--skip_invalid").num_rows.values()) == 59


def test_split_keeps_embedded_images_after_cache_is_deleted(rows):
    embedded_rows = [row | {"image": {"bytes": Path(row["image"]).read_bytes(), "path": None}} for row in rows]
    datasets.Dataset.from_list(embedded_rows).to_parquet("q.parquet")
    splits = run_split(dataset="q.parquet")
    shutil.rmtree(get_image_store_directory())
    assert sum(len(validate_table(table)) for table in splits.values()) == 60


def test_split_requires_image_column_and_keeps_images_disjoint(tmp_path):
    rows = [f"{row // 3}.jpg,Question {row % 3}?,{row % 2}" for row in range(60)]
    (tmp_path / "log.csv").write_text("\n".join(["Scan,Question,Answer", *rows]))
    command = ["split", f"--dataset={tmp_path / 'log.csv'}", f"--output_dir={tmp_path / 'splits'}"]
    with pytest.raises(SystemExit, match="no image column.*--image_column"):
        main(command)
    assert not (tmp_path / "splits").exists()
    (tmp_path / "log.csv").write_text("\n".join(["Photo,Question,Answer", *rows]))
    main(command)
    images = [set(get_column(table, "image_id")) for table in load_vqa(tmp_path / "splits").values()]
    assert sum(map(len, images)) == len(set().union(*images)) == 20


def test_split_keeps_half_and_prints_counts_when_answer_is_rare(capsys):
    answers = ["yes"] * 100 + ["no"] * 1900
    write_jsonl(
        "rare.jsonl",
        [{"image": f"{row}.jpg", "question": "Broken?", "answer": text} for row, text in enumerate(answers)],
    )
    counts = [
        (get_column(table, "answers").count(["yes"]), len(table)) for table in run_split(dataset="rare.jsonl").values()
    ]
    assert counts[0][0] >= 50 and counts[1][0] >= 5
    cells = [text for yes_count, row_count in counts for text in (str(yes_count), f"({yes_count / row_count:.1%})")]
    assert ["yes", *cells] in [line.split() for line in capsys.readouterr().out.splitlines()]
