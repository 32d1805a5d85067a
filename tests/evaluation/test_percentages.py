import pytest

from hf_debias.evaluation import audit_dataset, evaluate_vqa
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.report import write_audit_report
from hf_debias.evaluation.report.tables import build_scores_table


@pytest.mark.parametrize(
    ("percentage", "decimals", "expected"),
    [
        (99.5, 0, "99.5"),
        (0.4, 0, "0.4"),
        (99.96, 1, "99.96"),
        (99.999, 1, ">99.99"),
        (0.001, 0, "<0.01"),
        (100 - 1e-12, 0, "100"),
        (-1e-12, 1, "0.0"),
        (87.46, 1, "87.5"),
    ],
)
def test_format_percentage_shows_0_and_100_only_when_exact(percentage, decimals, expected):
    assert format_percentage(percentage, decimals) == expected


def test_accuracy_stays_below_100_when_one_of_many_answers_is_wrong():
    predictions = dict.fromkeys(range(25_000), "yes") | {0: "no"}
    scores = evaluate_vqa([{"question": "Q", "answer": "yes", "image_id": "a"}] * 25_000, predictions)
    assert scores["accuracy"] == 99.996
    assert build_scores_table(scores).rows[0][:2] == ["Accuracy", ">99.99"]
    assert scores["verdict"].startswith("Accuracy is >99.99,")


def test_audit_report_shows_no_100_percent_when_one_row_differs(tmp_path):
    rows = [{"question": "Is it?", "answer": "no" if index else "yes"} for index in range(400)]
    audit = audit_dataset({"train": [*rows, {"question": "Why?", "answer": "rust"}]})
    assert "with 99.8% of train" in audit["verdict"]
    assert ">99.8%</span>" in write_audit_report(tmp_path / "audit.html", audit, "data").read_text()
