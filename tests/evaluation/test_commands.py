import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from hf_debias.cli import main
from hf_debias.data import load_vqa
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.evaluation import question_keys
from hf_debias.serialization.weights import read_trained_questions


def run_command(command, **paths):
    main(command.split() + [f"--{flag}={path}" for flag, path in paths.items()])


def read_json(path):
    return json.loads(Path(path).read_bytes())


@pytest.fixture
def mock_model(monkeypatch):
    """Return a function that patches a command's `load_model` to return a mock with the prediction function."""

    def patch_load_model(command_name, predict, directory=None):
        model = SimpleNamespace(
            predict_dataset=predict,
            directory=directory,
            method="untuned",
            needs_images=True,
            max_aspect_ratio=500,
            backbone=SimpleNamespace(is_fine_tuned=bool(directory), image_encoder=None),
            trained_questions=read_trained_questions([directory] if directory else []),
            compute_unreachable_fraction=lambda answers: 0.0,
        )
        monkeypatch.setattr(f"hf_debias.cli.{command_name}.load_model", lambda args: model)

    return patch_load_model


def test_compare_writes_every_format_from_evaluate_outputs(evaluation_data, write_json, capsys):
    for name, predict in {
        "old": evaluation_data.predict_majority_answer,
        "new-seed0": evaluation_data.predict_from_image,
        "new-seed1": evaluation_data.predict_minority_answer,
    }.items():
        write_json("p.json", predict(evaluation_data.test))
        flags = f"--predictions p.json --output {name}/scores.json"
        run_command(f"evaluate {flags}", dataset=evaluation_data.test_file, train_dataset=evaluation_data.train_file)
    scores = [read_json(f"{name}/scores.json") for name in ("old", "new-seed0", "new-seed1")]
    assert (scores[0]["n"], scores[0]["accuracy_with_prior"], scores[0]["accuracy_against_prior"]) == (120, 100, 0)
    assert "no sign of using the image" in Path("old/scores.html").read_text(encoding="utf-8")

    files = "old/scores.json new-seed0/scores.json new-seed1/scores.json"
    run_command(f"compare {files} --output c.json --markdown c.md --latex c.tex")
    balanced_accuracy = read_json("c.json")["runs"]["new"]["scores"]["balanced_accuracy"]
    assert balanced_accuracy["per_seed"] == [run_scores["balanced_accuracy"] for run_scores in scores[1:]]
    assert "70.8 ± 41.2" in capsys.readouterr().out
    for name, expected in {"c.md": "| 70.8 ± 41.2 |", "c.tex": r"& 70.8 $\pm$ 41.2 &", "c.html": "70.8 ± 41.2"}.items():
        assert expected in Path(name).read_text(encoding="utf-8")


def test_compare_scores_prediction_files_with_dataset(evaluation_data, write_json):
    write_json("a.json", evaluation_data.predict_from_image(evaluation_data.test))
    write_json("b.json", evaluation_data.predict_majority_answer(evaluation_data.test))
    run_command(
        "compare a.json b.json --names sees blind --baseline blind --output c.json", dataset=evaluation_data.test_file
    )
    assert read_json("c.json")["verdict"].startswith("sees beats blind")


def test_evaluate_reads_prior_and_trained_questions_from_model_directory(evaluation_data, write_json, mock_model):
    write_json("run/hf_debias.json", {"method": "augi", "settings": {}})
    write_json("run/trained_questions.json", question_keys(evaluation_data.test.select(range(4))))
    AnswerPrior.fit(evaluation_data.train).save("run/answer_prior.json")
    mock_model("evaluate", evaluation_data.predict_from_image, Path("run"))
    run_command("evaluate --model_name_or_path run --output plain.json", dataset=evaluation_data.test_file)
    assert [read_json("plain.json")[name] for name in ("n", "accuracy_with_prior", "uses_image")] == [116, 100, True]

    mock_model("evaluate", evaluation_data.predict_minority_answer, Path("run"))
    run_command(
        "evaluate --model_name_or_path run --baseline plain.json --output s.json", dataset=evaluation_data.test_file
    )
    assert "lowered plain accuracy" in read_json("s.json")["verdict"]


def test_evaluate_uses_protocol_and_normalization_of_named_benchmark(write_json, monkeypatch):
    rows = [{"question_id": 5, "question": "Is it?", "answers": ["yes"] * 10, "image_id": 1, "subsets": ["hard"]}]
    monkeypatch.setattr("hf_debias.cli.support.evaluator.load_splits", lambda args: load_vqa(rows))
    write_json("p.json", [{"question_id": "5", "answer": "Yes!"}])
    run_command("evaluate --dataset vqa-ce --predictions p.json --output s.json")
    assert (read_json("s.json")["protocol"], read_json("s.json")["per_subset"]) == ("vqa-ce", {"hard": 100})
    run_command("evaluate --dataset vqa-ce --predictions p.json --output s.json --protocol official")
    assert read_json("s.json")["accuracy"] == 0


def test_evaluate_writes_submission_without_references(write_json):
    write_json("d.json", [{"question_id": 7, "question": "How many?", "image": "a.png"}])
    write_json("p.json", [{"question_id": "7", "answer": "Two.", "confidence": 0.5}])
    run_command("evaluate --dataset d.json --predictions p.json --submission upload.json")
    assert read_json("upload.json") == [{"question_id": 7, "answer": "2"}]


def test_evaluate_skips_only_invalid_rows_with_skip_invalid(evaluation_data, write_json):
    image = evaluation_data.test[0]["image"]
    rows = [(image, "yes"), ("gone.png", "yes"), (image, None), (image, "no")]
    write_json("d.json", [{"image": image, "question": "Is it?", "answer": answer} for image, answer in rows])
    flags = "evaluate --dataset d.json --predictions p.json --output s.json --skip_invalid"
    write_json("p.json", [{"question_id": row, "answer": "yes"} for row in (0, 2, 3)])
    run_command(flags)
    assert (read_json("s.json")["n"], read_json("s.json")["accuracy"]) == (2, 50)
    write_json("p.json", [{"question_id": 0, "answer": "yes"}])
    with pytest.raises(SystemExit, match="1 missing"):
        run_command(flags)


def test_audit_reports_grounding_for_external_model(evaluation_data, write_json, mock_model):
    mock_model("audit", evaluation_data.predict_majority_answer)
    flags = "--model_name_or_path someone/model --max_questions 40 --output a.json"
    run_command(f"audit {flags}", dataset=evaluation_data.test_file, train_dataset=evaluation_data.train_file)
    audit = read_json("a.json")
    assert (audit["model"]["n"], audit["splits"]["test"]["n"], audit["model"]["grounding_gain"]) == (40, 120, 0)
    assert "same answer to 100% of the questions" in Path("a.html").read_text(encoding="utf-8")


def test_evaluate_passes_prediction_flags_to_reader(write_json):
    write_json("d.json", [{"question": "Where?", "answer": "café", "image": "a.png"}])
    Path("p.csv").write_text("id,answer,mine\n0,bar,café\n", encoding="cp1252")
    run_command(
        "evaluate --dataset d.json --predictions p.csv --output s.json "
        "--prediction_column mine --predictions_encoding cp1252"
    )
    assert read_json("s.json")["accuracy"] == 100


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate", "either --predictions or"),
        ("evaluate --predictions absent.json", "absent.json"),
        ("evaluate --predictions cut.json", "cut.json, line 1.*not valid JSON"),
        ("evaluate --predictions object.json", "120 missing"),
        ("evaluate --predictions p.json --output p.json", "a separate file path"),
        ("evaluate --predictions p.json --resamples 3", "100 or more"),
        ("evaluate --predictions p.json --submission u.json", "integer question ids"),
        ("evaluate --predictions p.json --baseline object.json", "not a scores file"),
        ("compare p.json", "at least two"),
        ("compare p.json p.json", "given twice"),
        ("compare p.json object.json", "Write it again"),
        ("compare p.json cut.json --names one", "one for each"),
    ],
)
def test_commands_exit_with_message_on_invalid_input(evaluation_data, write_json, command, message):
    write_json("p.json", evaluation_data.predict_majority_answer(evaluation_data.test))
    write_json("object.json", {"accuracy": 50} if command.startswith("compare") else {"1": "yes"})
    Path("cut.json").write_text('[{"question_id": 1, ')
    with pytest.raises(SystemExit, match=message):
        run_command(command, dataset=evaluation_data.test_file)


def test_audit_excludes_trained_questions_from_sample_without_ids(evaluation_data, write_json, mock_model):
    def drop_ids(table):
        return [{name: row[name] for name in ("image", "question", "answers")} for row in table]

    write_json("test.json", drop_ids(evaluation_data.test))
    write_json("train.json", drop_ids(evaluation_data.test)[::-2])
    mock_model("audit", evaluation_data.predict_from_image)
    run_command(
        "audit --dataset test.json --train_dataset train.json --model_name_or_path m --max_questions 40 --output a.json"
    )
    assert [read_json("a.json")["model"][name] for name in ("n", "trained_questions_left_out")] == [20, 20]


def test_evaluate_warns_when_model_has_no_trained_questions(evaluation_data, write_json, mock_model, caplog):
    write_json("run/hf_debias.json", {"method": "sft", "settings": {}})
    mock_model("evaluate", evaluation_data.predict_from_image, Path("run"))
    run_command(
        "evaluate --model_name_or_path run", dataset=evaluation_data.test_file, train_dataset=evaluation_data.train_file
    )
    assert "no record" not in caplog.text
    run_command("evaluate --model_name_or_path run", dataset=evaluation_data.test_file)
    assert "no record of its training questions" in caplog.text


def test_audit_prints_tables_when_stdout_cannot_encode_text(write_json, monkeypatch):
    write_json("d.json", [{"question": "是吗?", "answer": "是", "image": "a.png"}])
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(output_buffer := io.BytesIO(), "cp1252"))
    run_command("audit --dataset d.json")
    assert b"too few to tell" in output_buffer.getvalue()
