"""What a saved model records of its training: the questions, and the answers that it cannot output."""

import json

import pytest

import runs
from hf_debias import VQAModel
from hf_debias.cli import main


def evaluate_model(model_directory, rows, tmp_path):
    data, output = tmp_path / "evaluation.jsonl", tmp_path / "scores.json"
    data.write_text(
        "".join(json.dumps({key: row[key] for key in ("image", "question", "answers")}) + "\n" for row in rows)
    )
    flags = {"model_name_or_path": model_directory, "dataset": data, "output": output, "grounding": False}
    main(["evaluate", *runs.format_flags(flags)])
    return json.loads(output.read_text())


def test_evaluate_excludes_questions_of_every_ancestor_model(tmp_path):
    rows = runs.get_scenes()["train"].to_list()
    first_rows, second_rows, third_rows = rows[:6], rows[6:10], rows[10:13]
    first = runs.train_model("llava", tmp_path / "first", first_rows, max_steps=1, save_strategy="steps")
    first.model.save_pretrained(tmp_path / "copy")
    runs.train_model({"model_name_or_path": str(tmp_path / "first")}, tmp_path / "second", second_rows, max_steps=1)
    loaded = VQAModel.from_pretrained(tmp_path / "first")
    runs.train_model({"model_name_or_path": loaded}, tmp_path / "from_loaded", second_rows, max_steps=1)
    data = runs.write_jsonl(runs.get_scenes()["test"].select([0]), tmp_path / "data.jsonl")
    main(["merge", f"--model_name_or_path={tmp_path}/second", f"--dataset={data}", f"--output_dir={tmp_path}/merged"])
    runs.train_model({"model_name_or_path": str(tmp_path / "merged")}, tmp_path / "third", third_rows, max_steps=1)

    expected = {"first/checkpoint-1": 6, "copy": 6, "second": 10, "from_loaded": 10, "merged": 10, "third": 13}
    for name, question_count in expected.items():
        scores = evaluate_model(tmp_path / name, rows, tmp_path)
        assert (scores["trained_questions_left_out"], scores["n"]) == (question_count, len(rows) - question_count), name


@pytest.mark.parametrize(
    ("backbone", "settings", "rare_answers"),
    [
        ("updn", {"max_answers": 2}, ["red", "blue"]),
        ("blip", {}, ["café", "猫"]),
        ("llava", {"max_new_tokens": 2}, ["a long answer", "another long one"]),
    ],
)
def test_unreachable_fraction_appears_in_log_card_and_scores(
    backbone, settings, rare_answers, tmp_path, caplog, capsys
):
    def replace_answers(split, answers):
        return [row | {"answers": [answer]} for row, answer in zip(runs.get_scenes()[split], answers, strict=False)]

    runs.train_model(backbone, tmp_path / "run", replace_answers("train", ["yes", "no"] * 3 + rare_answers), **settings)
    assert "cannot output the answer to 25.0% of the training questions" in caplog.text
    assert "25.0% of the training questions" in (tmp_path / "run" / "README.md").read_text()
    scores = evaluate_model(tmp_path / "run", replace_answers("test", ["Yes", "no", *rare_answers]), tmp_path)
    assert (scores["unreachable_training_answers"], scores["unreachable_answers"]) == (25, 50)
    assert "cannot output the answer to 50.0% of these questions" in " ".join(capsys.readouterr().out.split())
