"""CSV, TSV, JSON, JSON Lines, xlsx and Parquet files, both well-formed and irregular."""

import csv
import datetime
import io
import json
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hf_debias.data import get_column, load_vqa
from hf_debias.errors import UserError

DETERMINISTIC_SETTINGS = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
EDGE_CASE_TEXTS = [
    "None",
    "NA",
    "null",
    "nan",
    "007",
    "1e5",
    "1,5",
    "TRUE",
    "[1, 2]",
    '"a" b',
    "a;b|c\td",
    "two\nlines",
    "#",
]
TEXT = st.sampled_from(EDGE_CASE_TEXTS) | st.text("ab ,;|\t\n\"'\\é猫ก\u2028", min_size=1, max_size=12).map(
    lambda text: f"x{text}y"
)
RECORDS = st.lists(
    st.fixed_dictionaries({"image": st.sampled_from(["a.png", "my b.png"]), "question": TEXT, "answer": TEXT}),
    min_size=1,
    max_size=5,
)


def load_records(path, **options):
    table = load_vqa(path, **options)["train"]
    return [{"image": row["image_id"], "question": row["question"], "answer": row["answers"][0]} for row in table]


def load_column(path, name, **options):
    return get_column(load_vqa(path, **options)["train"], name)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "xlsx", "parquet"])
@DETERMINISTIC_SETTINGS
@given(records=RECORDS)
def test_load_vqa_preserves_text_in_every_format(write_file, suffix, records):
    assert load_records(write_file(f"q.{suffix}", records)) == records


@DETERMINISTIC_SETTINGS
@given(
    records=RECORDS,
    delimiter=st.sampled_from(",;\t|"),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
    format_header=st.sampled_from([str, str.upper, " {} ".format]),
    title_rows=st.sampled_from([[], [["Inspection questions, March"], []], [["Exported", "by", "QA", "team"]]]),
    blank_rows=st.sampled_from([[], [[]], [["", "", ""]]]),
    trailing_cells=st.sampled_from([[], [""]]),
)
def test_load_vqa_reads_csv_regardless_of_dialect_and_extra_rows(
    write_file,
    records,
    delimiter,
    line_terminator,
    quoting,
    byte_order_mark,
    format_header,
    title_rows,
    blank_rows,
    trailing_cells,
):
    grid = [*title_rows, list(map(format_header, records[0]))]
    for record in records:
        grid += [[*map(record.get, records[0]), *trailing_cells], *blank_rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_terminator, quoting=quoting).writerows(grid)
    assert load_records(write_file("q.csv", byte_order_mark + text.getvalue())) == records


@DETERMINISTIC_SETTINGS
@given(
    records=RECORDS,
    record_separator=st.sampled_from(["\n", "\r\n", "\n\n", "\n{}\n", "\n\ufeff"]),
    key_formatters=st.lists(st.sampled_from([str, str.title, "{} ".format]), min_size=5, max_size=5),
)
def test_load_vqa_reads_json_lines_regardless_of_separators_and_key_spelling(
    write_file, records, record_separator, key_formatters
):
    respelled_records = [
        {format_key(name): text for name, text in record.items()}
        for record, format_key in zip(records, key_formatters, strict=False)
    ]
    assert (
        load_records(
            write_file(
                "q.jsonl", "\ufeff" + record_separator.join(map(json.dumps, respelled_records)) + record_separator
            )
        )
        == records
    )


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@DETERMINISTIC_SETTINGS
@given(data=st.data())
def test_load_vqa_succeeds_or_names_file_when_file_is_corrupt(write_file, suffix, data):
    content = write_file(
        f"q.{suffix}", [{"image": "a.png", "question": "Is it, or not?", "answer": "né"}] * 2
    ).read_bytes()
    start = data.draw(st.integers(0, len(content)))
    inserted_bytes = data.draw(st.sampled_from([b"", b'"', b",", b"\n", b"\xff", b"\0", b"[", b"}"]))
    try:
        load_vqa(
            write_file(
                f"q.{suffix}", content[:start] + inserted_bytes + content[start + data.draw(st.integers(0, 30)) :]
            )
        )
    except UserError as error:
        assert f"q.{suffix}" in str(error)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "xlsx"])
def test_load_vqa_converts_numeric_and_boolean_answers_to_text(write_file, suffix):
    path = write_file(
        f"q.{suffix}", [{"question": "Q", "answer": answer} for answer in (0, 2.0, 0.1 + 0.2, True, False)]
    )
    assert load_column(path, "answers") == [["0"], ["2"], ["0.3"], ["yes"], ["no"]]


def test_load_vqa_adds_no_digits_to_float32_answers():
    answers = pa.array([0.1, 2, None], pa.float32())
    pq.write_table(pa.table({"question": ["Q"] * 3, "answer": answers}), "q.parquet")
    assert load_column("q.parquet", "answers") == [["0.1"], ["2"], []]


@pytest.mark.parametrize(
    ("suffix", "raw_ids", "expected"),
    [
        ("jsonl", ["0", 1], [0, 1]),
        ("jsonl", ["0", "1"], ["0", "1"]),
        ("jsonl", [7, "a"], ["7", "a"]),
        ("csv", ["1.0", "2.0"], [1, 2]),
        ("csv", ["1.0", "1.1"], ["1.0", "1.1"]),
        ("csv", ["007", "7"], ["007", "7"]),
    ],
)
def test_load_vqa_converts_ids_to_integers_only_when_lossless(write_file, suffix, raw_ids, expected):
    assert (
        load_column(
            write_file(f"q.{suffix}", [{"qid": question_id, "question": "Q"} for question_id in raw_ids]), "question_id"
        )
        == expected
    )


@pytest.mark.parametrize(
    ("header", "raw_value"),
    [
        ("answers", '["red", "dark red"]'),
        ("answers", "['red' 'dark red']"),
        ("answers", "[{'answer': 'red'}, {'answer': 'dark red'}]"),
        ("answer", "['red', 'dark red']"),
    ],
)
def test_load_vqa_parses_serialized_answer_list(write_file, header, raw_value):
    assert load_column(write_file("q.csv", [{"question": "Q", header: raw_value}]), "answers") == [["red", "dark red"]]


@pytest.mark.parametrize(
    "content",
    [
        {"info": {"year": 2024}, "data": [{"question": "Q", "answer": "A"}]},
        {"17": {"question": "Q", "answer": "A"}},
        {"question": {"0": "Q"}, "answer": {"0": "A"}},
        {"question": "Q", "answers": [{"answer": "A"}]},
        {"train": [{"question": "Q", "answer": "A"}], "test": [{"question": "R", "answer": "B"}]},
    ],
)
def test_load_vqa_reads_common_json_layouts(write_file, content):
    assert load_column(write_file("q.json", content), "answers") == [["A"]]


def test_load_vqa_normalizes_text_to_nfc(write_file):
    assert load_column(write_file("q.csv", [{"question": unicodedata.normalize("NFD", "Café?")}]), "question") == [
        "Café?"
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_load_vqa_requires_encoding_for_non_utf8_file(write_file, encoding):
    path = write_file("q.csv", "question\nCafé?\n".encode(encoding))
    with pytest.raises(UserError, match=f"q.csv, line .*`encoding=.*{encoding}"):
        load_vqa(path)
    assert load_column(path, "question", encoding=encoding) == ["Café?"]


def test_load_vqa_ignores_oversized_cell_in_unused_column(write_file):
    assert load_column(write_file("q.csv", [{"question": "Q", "report": "x" * 200_000}]), "question") == ["Q"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "question,answer\nQ,a\nRed, or blue?,red\n", "row 3: has more cells"),
        ("q.csv", "question,answer,note\nQ,a,\nRed, or blue?,red,\n", "row 3: has more cells"),
        ("q.csv", 'question,answer\nQ,a\n"Open,b\nR,c\n', "row 3: not valid CSV"),
        ("q.csv", "question,answer,Answer\nQ,a,b\n", "row 1: several columns"),
        ("q.csv", "prompt,answer\nQ,a\n", "no column 'question'.*prompt, answer.*columns=.'question'"),
        ("q.csv", "question,answer\n", "no questions"),
        ("q.csv", "question,split\nQ,train\nR,\n", "row 3: 'split' is empty"),
        ("q.csv", "question,answers\nQ,[red\n", "row 2: 'answers' starts with .* not a valid list"),
        ("q.jsonl", '{"question": "Q"}\n{"question": "R",}\n', "line 2, column .*not valid JSON"),
        ("q.jsonl", '{"question": "Q"}\n{"question": "R", "question": "S"}', "line 2: 'question' appears twice"),
        ("q.jsonl", '{"question": "Q"}\n\n{"question": {"en": "R"}}', "line 3: 'question' contains a dict"),
        ("q.jsonl", "", "no questions"),
        ("q.json", '["Q"]', "record 1: expected an object"),
        ("q.xlsx", "question,answer", "not a readable workbook"),
        ("q.parquet", "question,answer", "not a readable Parquet"),
        ("q.xls", "", "Save it as one of"),
    ],
)
def test_load_vqa_names_file_row_and_cause_when_input_is_invalid(write_file, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_vqa(write_file(name, content))


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for title, grid in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in grid:
            sheet.append(row)
    return workbook


def test_load_vqa_reads_displayed_values_of_worksheet():
    workbook = build_workbook(
        Q=[["Survey"], [], ["Image", "Question", "Answer"], ["a.png", "Code?", 7], [None, "Share?", 0.5]]
    )
    workbook["Q"]["C4"].number_format, workbook["Q"]["C5"].number_format = "000", "0%"
    workbook["Q"].merge_cells("A4:A5")
    workbook.save("q.xlsx")
    assert [(row["image"], row["answer"]) for row in load_records("q.xlsx")] == [("a.png", "007"), ("a.png", "50%")]


@pytest.mark.parametrize(("value", "cause"), [(datetime.datetime(2024, 1, 2), "a date"), ("#N/A", "the formula error")])
def test_load_vqa_raises_on_excel_date_or_error_cell(value, cause):
    workbook = build_workbook(Q=[["question", "answer"], ["How much?", value]])
    workbook["Q"]["B2"].number_format = "d-mmm"
    workbook.save("q.xlsx")
    with pytest.raises(UserError, match=f"sheet 'Q', row 2: 'answer' contains {cause}"):
        load_vqa("q.xlsx")


def test_load_vqa_reads_worksheets_as_splits_or_requires_sheet():
    first_grid, second_grid = [["question"], ["Q"]], [["question"], ["R"], ["S"]]
    build_workbook(Train=first_grid, Test=second_grid).save("splits.xlsx")
    assert load_vqa("splits.xlsx").num_rows == {"train": 1, "test": 2}
    build_workbook(March=first_grid, April=second_grid).save("months.xlsx")
    with pytest.raises(UserError, match="March, April.*`sheet`"):
        load_vqa("months.xlsx")
    assert load_column("months.xlsx", "question", sheet="April") == ["R", "S"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("actual_encoding", "passed_encoding", "message"),
    [
        ("utf-8-sig", "cp1252", "UTF-8 byte-order mark"),
        ("utf-8-sig", "utf-16", "UTF-8 byte-order mark"),
        ("utf-16", "latin-1", "UTF-16 byte-order mark"),
        ("utf-32", "utf-16", "UTF-32 byte-order mark"),
        ("utf-8", "cp1252", "valid UTF-8"),
    ],
)
def test_load_vqa_names_conflict_when_encoding_contradicts_file(
    write_file, suffix, actual_encoding, passed_encoding, message
):
    text = write_file(f"q.{suffix}", [{"question": "Café?"}]).read_text(encoding="utf-8")
    path = write_file(f"q.{suffix}", text.encode(actual_encoding))
    suggested_encoding = actual_encoding.removesuffix("-sig")
    pattern = f"{message}, which conflicts with `encoding='{passed_encoding}'`.*`encoding='{suggested_encoding}'`"
    with pytest.raises(UserError, match=pattern):
        load_vqa(path, encoding=passed_encoding)
    assert load_column(path, "question", encoding=suggested_encoding) == ["Café?"]
