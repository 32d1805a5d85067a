import json

import numpy as np
import pytest

from hf_debias.data import convert_to_table, get_column, load_vqa
from hf_debias.errors import UserError
from hf_debias.evaluation import RunInfo, evaluate_vqa, question_keys
from hf_debias.evaluation.analysis.diagnostics import compute_accuracy_gate_correlations
from hf_debias.evaluation.scoring.grounding import mismatch_images
from hf_debias.evaluation.statistics import WeightedMean, bootstrap_means, compute_confidence_interval


def test_evaluate_vqa_sets_uses_image_false_for_prior_inverting_predictor(evaluation_data):
    scores = evaluate_vqa(
        evaluation_data.test, evaluation_data.predict_minority_answer, train_dataset=evaluation_data.train
    )
    assert scores["accuracy"] > 55 > 25 > scores["blind_baselines"]["follow_prior"]["accuracy"]
    assert scores["balanced_accuracy"] == scores["chance_balanced_accuracy"] == round(100 * (1 / 2 + 1 / 3) / 2, 2)
    assert (scores["grounding_gain"], scores["uses_image"], scores["accuracy_with_prior"]) == (0, False, 0)
    assert scores["verdict"].startswith("The model does not use the image")


def test_evaluate_vqa_sets_uses_image_true_for_oracle_predictor(evaluation_data):
    scores = evaluate_vqa(evaluation_data.test, evaluation_data.predict_from_image, train_dataset=evaluation_data.train)
    assert (scores["balanced_accuracy"], scores["accuracy_against_prior"], scores["uses_image"]) == (100, 100, True)
    assert scores["intervals"]["grounding_gain"][0] > 30
    assert scores["verdict"].startswith("The model uses the image")


def test_evaluate_vqa_sets_uses_image_false_for_random_predictor(evaluation_data):
    rng = np.random.default_rng(0)

    def predict_randomly(table):
        return [
            rng.choice(pair)
            for pair in zip(
                evaluation_data.predict_majority_answer(table),
                evaluation_data.predict_minority_answer(table),
                strict=True,
            )
        ]

    scores = evaluate_vqa(evaluation_data.test, predict_randomly)
    assert scores["uses_image"] is False
    assert scores["verdict"].startswith("There is no evidence")


def test_evaluate_vqa_compares_with_chance_without_model(evaluation_data):
    blind_scores, oracle_scores = (
        evaluate_vqa(evaluation_data.test, predict(evaluation_data.test))
        for predict in (evaluation_data.predict_minority_answer, evaluation_data.predict_from_image)
    )
    assert "no sign of using the image" in blind_scores["verdict"]
    assert "beat chance, which a question's wording alone may do" in oracle_scores["verdict"]
    for name in ("grounding_gain", "accuracy_with_prior", "blind_baselines", "calibration_error"):
        assert oracle_scores[name] is None
        assert oracle_scores["reasons"][name]


def test_verdict_suggests_lower_strength_only_for_debiased_model(evaluation_data):
    verdicts = [
        evaluate_vqa(
            evaluation_data.test,
            evaluation_data.predict_minority_answer,
            train_dataset=evaluation_data.train,
            info=RunInfo(method=method),
        )["verdict"]
        for method in ("augi", "sft")
    ]
    assert ["`debias_strength`" in verdict for verdict in verdicts] == [True, False]


def test_evaluate_vqa_reproduces_constant_yes_score_on_vqa_rad_cp(outside_data):
    train, test = (load_vqa(outside_data / "vqa_rad_cp" / f"{name}.json")["train"] for name in ("train", "test"))
    predictions = [{"question_id": question_id, "answer": "yes"} for question_id in get_column(test, "question_id")]
    scores = evaluate_vqa(test, predictions, train_dataset=train)
    assert (scores["n"], scores["accuracy"]) == (1185, 77.72)
    assert scores["balanced_accuracy"] <= scores["chance_balanced_accuracy"]
    assert "inverts the training prior scores 78.2" in scores["verdict"]
    assert (scores["trained_questions_left_out"], scores["trained_questions_repeated"]) == (0, 129)


def test_balanced_accuracy_averages_answers_then_types_and_skips_single_answer_types(evaluate_answers):
    scores = evaluate_answers(
        "aaab" + "cde" + "ff", "aaxb" + "cxx" + "ff", {"question_type": list("1111" + "222" + "33")}
    )
    assert scores["balanced_accuracy"] == round(100 * ((2 / 3 + 1) / 2 + 1 / 3) / 2, 2)
    assert scores["per_question_type"] == {"1": 75, "2": 33.33, "3": 100}
    assert scores["counts"]["balanced_accuracy"] == 7


def test_evaluate_vqa_returns_none_and_reason_for_undefined_metrics(evaluate_answers):
    scores = evaluate_answers("aa", "ab")
    assert (scores["accuracy"], scores["balanced_accuracy"], scores["intervals"]["accuracy"]) == (50, None, None)
    assert "two different answers" in scores["reasons"]["balanced_accuracy"]
    assert "fewer than 5" in scores["reasons"]["intervals"]
    json.dumps(scores, allow_nan=False)


def test_evaluate_vqa_reports_precision_recall_and_confusion(evaluate_answers):
    answer_metrics = evaluate_answers(["no"] * 6 + ["yes"] * 2, ["No"] * 3 + ["yes"] * 2 + ["maybe"] + ["yes"] * 2)[
        "frequent_answers"
    ]
    assert [(row["precision"], row["recall"]) for row in answer_metrics.values()] == [(100, 50), (50, 100)]
    assert (answer_metrics["no"]["confusion"], answer_metrics["no"]["confusion_other"]) == ({"no": 3, "yes": 2}, 1)


def test_calibration_error_does_not_cancel_across_bins(evaluate_answers):
    details = {"confidence": [1.0] * 10 + [0.2] * 10, "truncated": [True] * 3 + [False] * 17}
    scores = evaluate_answers("a" * 20, "aaaaaaxxxx" * 2, details=details)
    assert (scores["calibration_error"], scores["truncated"]) == (40, 3)


def test_evaluate_vqa_scores_long_answers_by_token_f1(evaluate_answers):
    long_answer = "a large mass in the left upper lobe"
    scores = evaluate_answers(["yes", "no", long_answer], ["yes", "no", "Mass, left lobe, small"])
    assert (scores["long_answer_f1"], scores["short_answer_accuracy"], scores["balanced_accuracy"]) == (50, 100, 100)
    assert evaluate_answers([long_answer], ["mass"])["verdict"].startswith("Token F1 is 22.2")


@pytest.mark.parametrize("column_name", ["image_id", "group"])
def test_bootstrap_resamples_clusters_of_images_or_groups(evaluate_answers, column_name):
    predictions = "a" * 100 + "x" * 100
    independent_width, clustered_width = (
        np.ptp(evaluate_answers("a" * 200, predictions, columns)["intervals"]["accuracy"])
        for columns in ({}, {column_name: [index // 10 for index in range(200)]})
    )
    assert independent_width == pytest.approx(2 * 196 * (0.25 / 200) ** 0.5, rel=0.15)
    assert clustered_width == pytest.approx(2 * 196 * (0.25 / 20) ** 0.5, rel=0.15)


def test_confidence_interval_has_95_percent_coverage():
    rng, cluster_indices, coverage_count = np.random.default_rng(0), np.arange(400) // 4, 0
    for seed in range(200):
        is_correct = rng.random(400) < rng.beta(1.4, 0.6, 100)[cluster_indices]
        lower_bound, upper_bound = compute_confidence_interval(
            bootstrap_means({"": WeightedMean(is_correct, np.ones(400))}, cluster_indices, 200, seed)[""]
        )
        coverage_count += lower_bound <= 70 <= upper_bound
    assert 180 <= coverage_count <= 197


def test_bootstrap_preserves_interval_width_when_pooling_clusters():
    is_correct = np.repeat(np.arange(40_000) % 2, 2)
    lower_bound, upper_bound = compute_confidence_interval(
        bootstrap_means({"": WeightedMean(is_correct, np.ones(80_000))}, np.arange(80_000) // 2, 1000)[""]
    )
    assert upper_bound - lower_bound == pytest.approx(2 * 196 * (0.25 / 40_000) ** 0.5, rel=0.1)


def test_mismatch_images_takes_images_from_another_group():
    rows = [{"question": "Q?", "answer": "a", "image_id": row // 2, "group": row // 6} for row in range(24)]
    mismatched_ids = list(map(int, get_column(mismatch_images(convert_to_table(rows)), "image_id")))
    assert all(image // 3 != row["group"] for image, row in zip(mismatched_ids, rows, strict=True))
    assert mismatched_ids[::2] == mismatched_ids[1::2]
    assert sorted(mismatched_ids[::2]) == list(range(12))
    assert mismatch_images(convert_to_table(rows[:2])) is None


def test_evaluate_vqa_excludes_and_counts_trained_questions(evaluation_data):
    keys = question_keys(evaluation_data.test.select(range(10)))
    predictions = evaluation_data.predict_from_image(evaluation_data.test)
    for prediction_source in (predictions, predictions[10:], evaluation_data.predict_from_image):
        scores = evaluate_vqa(evaluation_data.test, prediction_source, trained_questions=keys)
        assert (scores["n"], scores["trained_questions_left_out"]) == (110, 10)
    assert (
        evaluate_vqa(evaluation_data.test, predictions, train_dataset=evaluation_data.test.select(range(10)))["n"]
        == 110
    )
    assert (
        evaluate_vqa(evaluation_data.test, predictions, trained_questions=keys, keep_trained_questions=True)["n"] == 120
    )


def test_verdict_warns_when_scoring_training_set(evaluation_data):
    scores = evaluate_vqa(
        evaluation_data.train, evaluation_data.predict_from_image, train_dataset=evaluation_data.train
    )
    assert "trained on 120 of these 120" in scores["verdict"]


def test_evaluate_vqa_matches_trained_questions_by_content_when_ids_are_row_indices(evaluation_data):
    def create_table_without_ids(images):
        return convert_to_table(
            [
                {"question": "Is it?", "answer": "yes", "image": path, "image_id": index}
                for index, path in enumerate(images)
            ]
        )

    first_image, second_image, third_image, fourth_image = get_column(evaluation_data.train, "image")[:8:2]
    test = create_table_without_ids([third_image, first_image, fourth_image])
    scores = evaluate_vqa(
        test,
        evaluation_data.predict_majority_answer(test),
        trained_questions=question_keys(create_table_without_ids([first_image, second_image])),
    )
    assert (scores["n"], scores["trained_questions_left_out"]) == (2, 1)


def test_evaluate_vqa_matches_trained_questions_by_id_without_image_files(evaluation_data):
    feature_rows = [row | {"image": None} for row in evaluation_data.test.select(range(6))]
    feature_rows[0]["image_id"], feature_rows[1]["question_id"] = "another image", "another question"
    scores = evaluate_vqa(
        evaluation_data.test, evaluation_data.predict_majority_answer, trained_questions=question_keys(feature_rows)
    )
    assert scores["trained_questions_left_out"] == 4


def test_evaluate_vqa_finds_no_trained_questions_without_images():
    train, test = ([{"question": "Is it?", "answer": "yes"}] * row_count for row_count in (2, 5))
    predictions = [{"question_id": index, "answer": "yes"} for index in range(5)]
    scores = evaluate_vqa(test, predictions, train_dataset=train)
    assert (scores["n"], scores["trained_questions_kept"], scores["trained_questions_repeated"]) == (5, 0, 0)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows[1:], "1 missing"),
        (lambda rows: rows + rows[:2], "2 repeated"),
        (lambda rows: [*rows, {"question_id": "new", "answer": "a"}], "1 predicted but not in"),
        (lambda rows: [rows[0] | {"answer": None}, *rows[1:]], "failed"),
        (lambda rows: [rows[0] | {"answer": float("nan")}, *rows[1:]], "failed"),
        (lambda rows: [rows[0] | {"answer": "", "error": "out of memory"}, *rows[1:]], "out of memory"),
        (lambda rows: [rows[0] | {"confidence": 80}, *rows[1:]], "from 0 to 1"),
        (lambda rows: [rows[0] | {"answer": "\ud83d"}, *rows[1:]], "unpaired UTF-16 surrogate"),
        (lambda rows: [row["answer"] for row in rows], "lacks question_id"),
    ],
)
def test_evaluate_vqa_raises_on_invalid_predictions(evaluation_data, corrupt, message):
    with pytest.raises(UserError, match=message):
        evaluate_vqa(evaluation_data.test, corrupt(evaluation_data.predict_majority_answer(evaluation_data.test)))


def test_accuracy_gate_correlations_omit_constant_or_short_series():
    history = [
        {"per_question_type": {"a": accuracy, "flat": 50}, "gate_per_question_type": {"a": gate, "flat": gate}}
        for accuracy, gate in [(10, 0.9), (20, 0.7), (30, 0.8)]
    ]
    assert compute_accuracy_gate_correlations(history) == {"a": -0.5}
    assert compute_accuracy_gate_correlations(history[:2]) == {}


def test_confidence_interval_includes_zero_when_few_answers_differ():
    def compute_lower_bound(win_count):
        return compute_confidence_interval(
            bootstrap_means({"": WeightedMean(np.arange(200) < win_count, np.ones(200))}, np.arange(200), 4000)[""]
        )[0]

    # A sample omits all 5 wins with probability 1/32, above the 2.5% quantile, and all 7 with probability 1/128.
    assert compute_lower_bound(5) == 0 < compute_lower_bound(7)
