"""`scores_format_1.json` was written by a released version. Never record it again."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from hf_debias.errors import UserError
from hf_debias.evaluation import compare_runs, score_run, summarize, write_scores
from hf_debias.evaluation.scores_file import read_run

RELEASED_FILE = Path(__file__).with_name("scores_format_1.json")
RECORD_PATHS = ["run", "run/info", "run/sheet", "run/sheet/protocol", "run/sheet/prior"]
KEYS_ADDED_AFTER_RELEASE = {"run/info": {"unreachable_training_answer_fraction", "unreachable_answer_fraction"}}


def get_record(content, record_path):
    return reduce(getitem, record_path.split("/"), content)


def write_and_parse(path, run):
    write_scores(path, run, summarize(run))
    return json.loads(path.read_bytes())


@pytest.fixture
def released_content():
    return json.loads(RELEASED_FILE.read_bytes())


@pytest.fixture
def new_run(released_content):
    """A run of the current code that always answers "yes" to the released file's questions."""
    columns = [released_content["run"]["sheet"][key] for key in ("question_ids", "questions", "answers")]
    rows = [
        {"question_id": question_id, "question": question, "answers": [answer] * 4, "image_id": question_id}
        for question_id, question, answer in zip(*columns, strict=True)
    ]
    predictions = {row["question_id"]: "yes" for row in rows}
    train_rows = [{"question": "Is it?", "answer": "yes"}]
    return score_run(rows, predictions, train_dataset=train_rows, protocol="official", normalize_predictions=True)


def test_read_run_preserves_every_value_of_released_file(tmp_path, released_content):
    content = write_and_parse(tmp_path / "scores.json", read_run(RELEASED_FILE))
    for key in KEYS_ADDED_AFTER_RELEASE["run/info"]:
        assert content["run"]["info"].pop(key) is None
    assert content["run"] == released_content["run"]
    for key in ("accuracy", "balanced_accuracy", "grounding_gain", "blind_baselines", "intervals", "gate", "counts"):
        assert content[key] == released_content[key]


def test_compare_runs_accepts_released_file_and_new_run(new_run):
    comparison = compare_runs({"released": read_run(RELEASED_FILE), "new": new_run})
    assert comparison["runs"]["new"]["differences"]["accuracy"]["difference"] == round(100 * (6 - 10) / 11, 2)


def test_write_scores_uses_keys_of_released_file(tmp_path, released_content, new_run):
    content = write_and_parse(tmp_path / "scores.json", new_run)
    for record_path in RECORD_PATHS:
        expected_keys = {*get_record(released_content, record_path), *KEYS_ADDED_AFTER_RELEASE.get(record_path, ())}
        assert set(get_record(content, record_path)) == expected_keys


@pytest.mark.parametrize("record_path", RECORD_PATHS)
def test_read_run_raises_on_unknown_key(tmp_path, released_content, record_path):
    get_record(released_content, record_path)["renamed"] = 1
    (tmp_path / "scores.json").write_text(json.dumps(released_content))
    with pytest.raises(UserError, match=r"scores\.json has the unknown key 'renamed'"):
        read_run(tmp_path / "scores.json")


@pytest.mark.parametrize("value", [None, [], 1])
def test_read_run_raises_when_record_is_not_an_object(tmp_path, released_content, value):
    released_content["run"]["info"] = value
    (tmp_path / "scores.json").write_text(json.dumps(released_content))
    with pytest.raises(UserError, match="expected a JSON object"):
        read_run(tmp_path / "scores.json")
