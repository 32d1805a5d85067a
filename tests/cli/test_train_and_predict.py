import json

import pytest

import runs
import tiny
from hf_debias.cli import main
from hf_debias.cli.support import memory_check
from hf_debias.objectives import METHODS


@pytest.fixture
def dataset(tmp_path):
    return runs.write_jsonl(runs.get_scenes()["train"], tmp_path / "data.jsonl")


def get_error_message(*argv):
    with pytest.raises(SystemExit) as error:
        main([*map(str, argv)])
    return str(error.value.code)


@pytest.mark.parametrize("method", METHODS)
def test_evaluate_scores_predictions_of_trained_model(method, dataset, tmp_path):
    run_directory, predictions_path, scores_path = tmp_path / "run", tmp_path / "out" / "p.json", tmp_path / "s.json"
    settings = tiny.get_model_options("updn") | {
        "dataset": dataset,
        "method": method,
        "output_dir": run_directory,
        "num_train_epochs": 2,
    }
    main(["train", *runs.format_flags(settings), "--validation_fraction", "0"])
    results = json.loads((run_directory / "train_results.json").read_text())
    assert results["train_questions"] == 42 and results["train_runtime"] > 0

    main(["predict", f"--model_name_or_path={run_directory}", f"--dataset={dataset}", f"--output={predictions_path}"])
    predictions = json.loads(predictions_path.read_text())
    assert [list(row) for row in predictions] == [["question_id", "answer"]] * 21
    main(["evaluate", f"--dataset={dataset}", f"--predictions={predictions_path}", f"--output={scores_path}"])
    correct_count = sum(
        [row["answer"]] == example["answers"]
        for row, example in zip(predictions, runs.get_scenes()["train"], strict=True)
    )
    assert json.loads(scores_path.read_text())["accuracy"] == pytest.approx(100 * correct_count / 21, abs=0.01)


def test_train_uses_test_rows_only_for_do_predict(tmp_path):
    rows = [row | {"split": "train"} for row in runs.get_scenes()["train"]]
    rows += [row | {"split": "test", "answers": ["mauve"]} for row in runs.get_scenes()["test"]]
    (dataset := tmp_path / "data.json").write_text(json.dumps(rows))
    main(
        [
            "train",
            *runs.format_flags(tiny.get_model_options("updn") | {"dataset": dataset, "output_dir": tmp_path / "run"}),
            "--do_predict",
        ]
    )
    assert "mauve" not in (tmp_path / "run/answers.json").read_text()
    assert f"| test | {len(runs.get_scenes()['test'])} | 0.0 |" in (tmp_path / "run/README.md").read_text()


def test_train_checks_memory_with_parameter_count_from_config(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(memory_check, "get_total_memory", lambda device: 1e4)
    assert "needs at least" in get_error_message(
        "train", *runs.format_flags(tiny.get_model_options("llava")), "--dataset", dataset
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lpf_gamma", "2"], "Unknown flag for --method sft: --lpf_gamma. It requires --method lpf."),
        (["--method", "missing.py:Mine"], "missing.py, which does not exist"),
        (["--model_name_or_path", "no/such/directory"], "is not a directory"),
        (["--hub_base_model", "me/base"], "updn has no base model"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--curriculum", "--max_steps", "2"], "too few for 4 stages"),
        (["--load_in_4bit"], "--load_in_4bit does not apply to updn"),
    ],
)
def test_train_exits_with_message_on_invalid_input(flags, message, dataset, tmp_path):
    base_flags = runs.format_flags(
        tiny.get_model_options("updn") | {"dataset": dataset, "output_dir": tmp_path / "run"}
    )
    assert message in get_error_message("train", *base_flags, *flags)


def test_predict_rejects_dataset_as_output(dataset):
    expected = dataset.read_bytes()
    assert "an input" in get_error_message(
        "predict", *runs.format_flags(tiny.get_model_options("llava")), "--dataset", dataset, "--output", dataset
    )
    assert dataset.read_bytes() == expected
