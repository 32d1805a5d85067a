import numpy as np
import pandas as pd
import pytest

from hf_debias.errors import UserError, use_flag_names
from hf_debias.evaluation import evaluate_vqa
from hf_debias.evaluation.scoring.prediction_files import read_predictions
from hf_debias.evaluation.scoring.predictions import align_predictions

JSON_LINES = '{"question_id": 7, "answer": "yes"}\r\n{"question_id": 8, "answer": "2"}\r\n'


def write_and_read_predictions(directory, name, text, encoding="utf-8", **options):
    (directory / name).write_bytes(text.encode(encoding))
    return read_predictions(directory / name, **options)


def get_answers(records):
    return [record["answer"] for record in align_predictions(records, [7, 8])]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.json", JSON_LINES),
        ("llava.jsonl", '{"question_id": 7, "prompt": "Is it?", "text": "yes"}\n{"question_id": 8, "text": "2"}'),
        ("gqa.json", '[{"questionId": "8", "prediction": "2"}, {"questionId": "7", "prediction": "yes"}]'),
        ("by_id.json", '{"8": "2", "7": "yes"}'),
        ("records_by_id.json", '{"8": {"answer": "2"}, "7": {"answer": "yes"}}'),
        ("wrapped.json", '{"model": "m", "results": [{"qid": 7, "answer": "yes"}, {"qid": 8, "answer": "2"}]}'),
        ("pandas.json", '{"question_id": {"0": 7, "1": 8}, "answer": {"0": "yes", "1": 2}}'),
        ("typed.json", '[{"question_id": 7.0, "answer": true}, {"question_id": 8.0, "answer": 2.0}]'),
        ("reference.json", '[{"id": 7, "answer": "no", "pred": "yes"}, {"id": 8, "answer": "3", "pred": "2"}]'),
        ("pandas.csv", ",question_id,answer,error\n0,7.0,yes,False\n1,8.0,2,\n"),
        ("excel.csv", "My run\r\nID;Answer;Prediction\r\n7;question;yes\r\n\r\n8;3;2\r\n"),
    ],
)
def test_read_predictions_accepts_common_file_layouts(tmp_path, name, text):
    assert get_answers(write_and_read_predictions(tmp_path, name, text)) == ["yes", "2"]


def test_read_predictions_decodes_utf8_with_byte_order_mark(tmp_path):
    assert get_answers(write_and_read_predictions(tmp_path, "p.jsonl", JSON_LINES, "utf-8-sig")) == ["yes", "2"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_read_predictions_requires_encoding_for_other_unicode_forms(tmp_path, encoding):
    with use_flag_names(), pytest.raises(UserError, match=r"not UTF-8.*--predictions_encoding"):
        write_and_read_predictions(tmp_path, "p.jsonl", JSON_LINES, encoding)
    assert get_answers(read_predictions(tmp_path / "p.jsonl", encoding=encoding)) == ["yes", "2"]


def test_read_predictions_keeps_csv_answers_as_text_and_parses_details(tmp_path):
    records = write_and_read_predictions(
        tmp_path, "p.csv", "Question ID,Answer,Confidence,TRUNCATED\n007,None,0.5,TRUE\n"
    )
    assert records == [{"question_id": "007", "answer": "None", "confidence": 0.5, "truncated": True}]


def test_read_predictions_requires_answer_key_when_columns_are_ambiguous(tmp_path):
    text = "question_id,answer,response\n7,no,yes\n8,3,2\n"
    with use_flag_names(), pytest.raises(UserError, match=r"both 'answer' and 'response'.*--prediction_column"):
        write_and_read_predictions(tmp_path, "p.csv", text)
    assert get_answers(write_and_read_predictions(tmp_path, "p.csv", text, answer_key="response")) == ["yes", "2"]
    assert get_answers(write_and_read_predictions(tmp_path, "p.csv", text, answer_key="answer")) == ["no", "3"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "question_id,answer\n7,\n", "question 7 failed"),
        ("p.csv", "question_id,answer\n,yes\n", "lacks question_id"),
        ("p.csv", "question_id,answer\n7,left, upper\n", "more cells"),
        ("p.csv", "question_id,answer\n7,café\n", "--predictions_encoding"),
        ("p.csv", "question,answer\nIs it?,yes\n", "no question_id, only answer, question"),
        ("p.json", '[{"question_id": 7, "guess": "yes"}]', "no 'answer', only guess, question_id"),
        ("p.json", '[{"question_id": 7, "answer": ["yes", "no"]}]', "not text"),
        ("p.json", '[{"id": 7, "answer": "", "Error": "out of memory"}]', "out of memory"),
        ("p.json", "", "no predictions"),
    ],
)
def test_read_predictions_raises_on_invalid_file(tmp_path, name, text, message):
    with use_flag_names(), pytest.raises(UserError, match=message):
        write_and_read_predictions(tmp_path, name, text, "cp1252")


@pytest.mark.parametrize(
    "predictions",
    [
        {0: np.int64(2), 1: "no"},
        pd.DataFrame({"question_id": [0, 1], "answer": [2, "no"], "error": [np.nan, np.nan]}),
        [{"question_id": 0, "answer": "2", "prediction": "2"}, {"question_id": 1, "answer": "yes", "prediction": "no"}],
    ],
)
def test_evaluate_vqa_accepts_mapping_dataframe_and_records(predictions):
    rows = [{"question": "Q?", "answer": answer} for answer in ("2", "yes")]
    assert evaluate_vqa(rows, predictions)["accuracy"] == 50


def test_read_predictions_names_conflict_when_encoding_contradicts_byte_order_mark(tmp_path):
    (tmp_path / "p.csv").write_text("question_id,answer\n7,café\n", encoding="utf-8-sig")
    with (
        use_flag_names(),
        pytest.raises(
            UserError,
            match=r"byte-order mark, which conflicts with .*--predictions_encoding cp1252",
        ),
    ):
        read_predictions(tmp_path / "p.csv", encoding="cp1252")
