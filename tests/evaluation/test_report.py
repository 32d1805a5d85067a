import re
from contextlib import nullcontext
from html.parser import HTMLParser

import pytest

from hf_debias.data import convert_to_table
from hf_debias.errors import use_flag_names
from hf_debias.evaluation import (
    RunInfo,
    audit_dataset,
    score_run,
    write_audit_report,
    write_comparison_report,
    write_run_report,
)

MARKUP = '<marquee x="1">" onload="{{ 7*7 }}</style></title>'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.text += re.sub(r"\s+", " ", data)

    def find_elements(self, name, value=None):
        return [element for element in self.elements if name in element and value in (None, element[name])]


def test_comparison_report_has_every_section_and_is_self_contained(evaluation_data, tmp_path):
    def predict_with_details(table):
        details = {"confidence": 0.7, "top_answers": [["x", 0.7], ["mauve", 0.2]], "attended_box": [0, 0.5, 0.25, 1]}
        return [
            row | details | {"gate": index % 2 / 2}
            for index, row in enumerate(evaluation_data.predict_from_image(table))
        ]

    history = [
        {"step": step, "curriculum_stage": step // 2, "accuracy": 20 * step, "balanced_accuracy": None}
        | {"per_question_type": {"color": 20 * step}, "gate_per_question_type": {"color": 1 - step / 5}}
        for step in (1, 2, 3)
    ]
    runs = {
        "plain": score_run(
            evaluation_data.test, evaluation_data.predict_majority_answer, train_dataset=evaluation_data.train
        ),
        "augi": score_run(
            evaluation_data.test, predict_with_details, info=RunInfo(history=history, validation_accuracy=90)
        ),
    }
    page = ParsedPage(write_comparison_report(tmp_path / "report.html", runs))
    for expected in [
        "augi beats plain",
        "Train",
        "plain: 100, 0",
        "augi: 100, 100",
        "augi: 90, 100",
        "Mean 0.25, standard deviation 0.25",
        "+1.00",
        "next: mauve (20%)",
    ]:
        assert expected in page.text
    assert len(page.find_elements("tag", "polyline")) == len(page.find_elements("class", "stage")) == 1
    assert "inset:50.0% 75.0% 0.0% 0.0%" in page.find_elements("class", "box")[0]["style"]
    assert [image["src"][:11] for image in page.find_elements("src")] == ["data:image/"] * 12
    assert not page.find_elements("href") + page.find_elements("tag", "script")


def test_reports_escape_markup_in_user_text(tmp_path):
    table = convert_to_table(
        [
            {
                "question": MARKUP,
                "answer": f"{MARKUP}{index % 2}",
                "image": f"gone{index}.png",
                "question_id": f"{MARKUP}{index}",
            }
            | {"question_type": MARKUP, "answer_type": MARKUP}
            for index in range(8)
        ]
    )
    predictions = [
        {"question_id": f"{MARKUP}{index}", "answer": MARKUP, "top_answers": ["in", "another", "shape"]}
        for index in range(8)
    ]
    run = score_run(table, predictions, train_dataset=table, info=RunInfo(MARKUP))
    for path in [
        write_run_report(tmp_path / "run.html", run),
        write_comparison_report(tmp_path / "comparison.html", {MARKUP: run, "other": run}),
        write_audit_report(tmp_path / "audit.html", audit_dataset({"train": table, MARKUP: table}), MARKUP),
    ]:
        page = ParsedPage(path)
        assert MARKUP in page.text
        assert not page.find_elements("tag", "marquee") + page.find_elements("onload")


@pytest.mark.parametrize(
    ("interface", "option"), [(use_flag_names, "--debias_strength"), (nullcontext, "debias_strength")]
)
def test_run_report_lists_warnings_and_formats_option_as_code(evaluation_data, tmp_path, interface, option):
    run = score_run(
        evaluation_data.test,
        evaluation_data.predict_minority_answer,
        train_dataset=evaluation_data.train,
        info=RunInfo(method="augi"),
    )
    with interface():
        page = write_run_report(tmp_path / "run.html", run).read_text(encoding="utf-8")
    assert re.search(r'class="verdict negative">\s*<strong>The model does not use the image[^<]*\.</strong>', page)
    assert re.search(rf"<li>If the skew [^<]*<code>{option}</code>\.</li>", page)
