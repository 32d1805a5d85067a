import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_debias.errors import UserError
from hf_debias.evaluation import score_run, soft_scores, summarize
from hf_debias.evaluation.scoring.official import normalize_submission_answer
from hf_debias.evaluation.scoring.protocols import AnswerScorer, ScoringProtocol

score_directly = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "scoring_speed.py"))["score_directly"]
FRAGMENTS = ["Two", "2", "the", "a", "dont", "yes", "Yes", "1,0", ".", "-", ",", " ", "\n", "?"]
ANSWERS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=3).map("".join)


def score_answer(references, answer, *protocol):
    return AnswerScorer([references], ScoringProtocol(*protocol)).score_answers([answer])[0]


def test_official_protocol_matches_official_evaluator_scores(outside_data):
    questions, annotations, predictions, expected = (
        json.loads((outside_data / "vqa_accuracy" / f"{name}.json").read_bytes())
        for name in ("questions", "annotations", "predictions", "expected_official")
    )
    rows = [question | annotation for question, annotation in zip(questions, annotations, strict=True)]
    run = score_run(rows, predictions[::-1], protocol="official")
    actual = {
        str(question_id): round(100 * score, 2)
        for question_id, score in zip(run.evaluation_set.question_ids, run.scores, strict=True)
    }
    assert len(actual) == 2000
    assert actual == expected["perQuestion"]
    scores = summarize(run, resamples=0)
    assert scores["accuracy"] == expected["overall"]
    assert scores["per_answer_type"] == expected["perAnswerType"]
    assert scores["per_question_type"] == expected["perQuestionType"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.lists(ANSWERS, min_size=1, max_size=3), ANSWERS), min_size=1, max_size=6))
def test_answer_scorer_matches_reference_loop(questions):
    references = [(candidates * 10)[:10] for candidates, _ in questions] * 2
    answers = [answer for _, answer in questions] + [candidates[-1] for candidates, _ in questions]
    expected = list(map(score_directly, references, answers, strict=True))
    assert AnswerScorer(references, ScoringProtocol("official")).score_answers(answers) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("T-shirt", "t shirt"),
        ("1,000-2,000", "10002000"),
        ("3.", "3"),
        (".5", ".5"),
        ("None", "0"),
        ("the two dogs", "2 dogs"),
        ("dont", "don't"),
        ("im", "im"),
        ("somebody'd", "somebodyd"),
        ("." * 33, "."),
    ],
)
def test_normalize_submission_answer_matches_official_evaluator(text, expected):
    assert normalize_submission_answer(text) == expected


def test_official_protocol_matches_unanimous_references_verbatim_without_normalization():
    assert score_answer(["yes"] * 10, "Yes", "official") == 0
    assert score_answer(["yes"] * 9 + ["no"], "Yes", "official") == 1
    assert score_answer(["yes"] * 10, "Yes", "official", True) == 1


@pytest.mark.parametrize(
    ("match_count", "official", "vqa_vs"), [(1, 0.3, 1 / 3), (2, 0.6, 2 / 3), (3, 0.9, 1), (4, 1, 1)]
)
def test_protocols_give_partial_credit_by_match_count(match_count, official, vqa_vs):
    references = ["cat"] * match_count + ["dog"] * (10 - match_count)
    actual = [score_answer(references, "cat", name) for name in ("plain", "official", "vqa-ce", "vqa-vs")]
    assert actual == pytest.approx([official, official, official, vqa_vs])
    assert soft_scores([answer.upper() for answer in references]) == pytest.approx({"cat": official, "dog": 1})


@pytest.mark.parametrize(
    ("references", "answer", "expected"),
    [
        (["Left  lung"], " left lung.", 1),
        (["café"], "CAFE\u0301", 1),
        (["-5"], "5", 0),
        (["A"], "", 0),
        (["grade A"], "grade", 0),
        (["cat", "dog", "dog"], "cat", 1),
    ],
)
def test_plain_protocol_ignores_only_case_spacing_and_unicode_form(references, answer, expected):
    assert score_answer(references, answer) == expected


@pytest.mark.parametrize(
    ("references", "protocol", "message"),
    [(["yes"], "official", "`protocol='plain'`"), ([], "plain", "no reference"), (["yes"], "strict", "choose from")],
)
def test_answer_scorer_raises_on_invalid_references_or_protocol(references, protocol, message):
    with pytest.raises(UserError, match=message):
        score_answer(references, "yes", protocol)


def test_vqa_vs_protocol_averages_subsets_without_weights(evaluate_answers):
    subsets = [["QT", "KW"], ["QT"], ["QT"], ["QT"], []]
    scores = evaluate_answers([["a"] * 3 + ["b"] * 7] * 5, "accca", {"subsets": subsets}, protocol="vqa-vs")
    assert (scores["accuracy"], scores["per_subset"], scores["ood_mean"]) == (40, {"KW": 100, "QT": 25}, 62.5)


def test_vqa_accuracy_loads_in_evaluate_library():
    import evaluate

    from hf_debias.evaluation import metric

    loaded_metric = evaluate.load(metric.__file__, keep_in_memory=True)
    loaded_metric.add_batch(predictions=["Yes", "two"], references=[["yes"] * 10, ["2"] * 2 + ["3"] * 8])
    actual = loaded_metric.compute(protocol="official", answer_types=["yes/no", "number"])
    assert actual == {"accuracy": 30, "per_answer_type": {"yes/no": 0, "number": 60}}
    single_reference_result = metric.VQAAccuracy(keep_in_memory=True).compute(
        predictions=["Yes.", "5"], references=["yes", "-5"]
    )
    assert single_reference_result == {"accuracy": 50}
