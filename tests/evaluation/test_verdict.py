from hf_debias.data import convert_to_table
from hf_debias.evaluation import compare_runs, evaluate_vqa, question_keys, score_run


def test_verdict_is_inconclusive_when_grounded_model_scores_below_chance(evaluation_data):
    def predict_only_shape(table):
        return [
            row if "shape" in row["question_id"] else row | {"answer": "yes"}
            for row in evaluation_data.predict_from_image(table)
        ]

    # One of the three types is answered correctly, and the other two score below chance.
    rows = list(evaluation_data.test)
    extra_rows = [row | {"question_id": f"{index}", "question_type": "hue"} for index, row in enumerate(rows[::2])]
    scores = evaluate_vqa(convert_to_table(rows + extra_rows), predict_only_shape)
    assert scores["intervals"]["grounding_gain"][0] > 0
    assert scores["balanced_accuracy"] < scores["chance_balanced_accuracy"]
    assert scores["uses_image"] is None
    assert scores["verdict"].startswith("The image helps the model, but too little")


def test_verdict_counts_trained_questions_repeated_under_another_id(evaluation_data):
    train_rows = [
        row | {"question_id": f"old {index}"} for index, row in enumerate(evaluation_data.test.select(range(6)))
    ]
    train_rows[0]["question"], train_rows[1]["image"] = "Something else?", evaluation_data.train[0]["image"]
    for options in ({"train_dataset": train_rows}, {"trained_questions": question_keys(train_rows)}):
        scores = evaluate_vqa(
            evaluation_data.test, evaluation_data.predict_majority_answer(evaluation_data.test), **options
        )
        assert (scores["n"], scores["trained_questions_repeated"]) == (120, 4)
        assert "under another id, are scored: 4." in scores["verdict"]


def test_verdict_counts_empty_answers(evaluate_answers):
    assert "if they failed): 2." in evaluate_answers("abab", ["a", "", " ", "a"])["verdict"]
    assert "Empty" not in evaluate_answers("abab", "abaa")["verdict"]


def test_verdict_warns_about_verbose_answers(evaluate_answers):
    scores = evaluate_answers(["yes", "no", "no", "yes"], ["Yes, it is.", "No", "It is not.", "Yes, there is one."])
    assert (scores["accuracy"], scores["wordy_answers"]) == (25, 50)
    assert "ask for short answers" in scores["verdict"]


def test_comparison_verdict_names_runs_that_do_not_beat_blind_baseline(evaluation_data):
    predictors = {"sees": evaluation_data.predict_from_image, "follows": evaluation_data.predict_majority_answer}
    runs = {
        name: score_run(evaluation_data.test, predict, train_dataset=evaluation_data.train)
        for name, predict in predictors.items()
    }
    assert "in plain accuracy, no less than follows." in compare_runs(runs)["verdict"]
