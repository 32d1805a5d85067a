"""Oversized inputs either load or raise an error that names the limit, under memory and CPU time limits."""

import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest

import runs
from hf_debias.data import convert_to_table, get_column, load_vqa
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.readers import workbooks, worksheets
from hf_debias.errors import UserError
from hf_debias.evaluation import evaluate_vqa

# One process runs all commands, because the imports take longer than the commands.
RESOURCE_LIMITED_SCRIPT = """
import contextlib, io, json, resource, sys
import psutil
import hf_debias.cli.audit, hf_debias.cli.compare, hf_debias.cli.evaluate
from hf_debias.cli import main

with contextlib.redirect_stdout(io.StringIO()):
    main(["audit", "--dataset", "small.csv"])  # Starts the thread pools, which reserve address space.
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
outputs = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as output, contextlib.redirect_stdout(output):
        try:
            main(command.split())
            print("succeeded")
        except (SystemExit, MemoryError, RecursionError) as error:
            print(type(error).__name__, error)
    outputs[command] = output.getvalue()
print(json.dumps(outputs))
"""
TWO_ROWS_LOADED_PATTERN = "(?s)train 2\n.*succeeded"
EXPECTED_OUTPUTS = {
    "audit --dataset far_corner.xlsx": TWO_ROWS_LOADED_PATTERN,
    "audit --dataset far_column.xlsx": TWO_ROWS_LOADED_PATTERN,
    "audit --dataset merged_block.xlsx": TWO_ROWS_LOADED_PATTERN,
    "audit --dataset merged_column.xlsx": TWO_ROWS_LOADED_PATTERN,
    "audit --dataset hyperlink.xlsx": TWO_ROWS_LOADED_PATTERN,
    "audit --dataset far_row.xlsx": "(?s)train 3\n.*succeeded",
    "audit --dataset bomb.xlsx": "bomb.xlsx has 40 MB .* limit is 32 MB",
    "audit --dataset nested_2000.jsonl": "line 2: .*limit of 100 levels",
    "audit --dataset nested_1000000.jsonl": "line 2: .*limit of 100 levels",
    "audit --dataset nested.csv": "row 2: 'answers' .*limit of 100 levels",
    "audit --dataset python_list.csv": "row 2: 'answers' .*limit of 1,000,000 characters",
    "audit --dataset distinct_keys.jsonl": "20,001 columns.*limit of 50,000,000",
    "audit --dataset short_rows.csv": "20,001 columns.*limit of 50,000,000",
    "audit --dataset many_splits.csv": "5,000 different splits, and the limit is 100",
    "audit --dataset long_question.jsonl": "limit of 10,000 characters, such as question id 1 with 50,000,000",
    "audit --dataset long_answers.jsonl": "limit of 10,000 characters, such as question id 1 with 20,000",
    "audit --dataset long_question_type.jsonl": "line 2: 'question_type' has 20,000 characters.*limit is 10,000",
    "audit --dataset long_answers.jsonl --skip_invalid": "(?s)1 of 2 rows .*skipped.*succeeded",
    "audit --dataset recurring_long_questions.csv": "succeeded",
    "evaluate --dataset small.csv --predictions p.json --train_dataset long_answers.jsonl": "limit of 10,000",
    "evaluate --dataset small.csv --predictions p.json --train_dataset long_answers.jsonl --skip_invalid": "succeeded",
    "evaluate --dataset small.csv --predictions long_prediction.json": "question 0 .*limit is 1,000,000",
    "evaluate --dataset small.csv --predictions nested_detail.csv": "succeeded",
    "evaluate --dataset small.csv --predictions nested_1000000.jsonl": "limit of 100 levels",
    "compare nested.json p.json --dataset small.csv": "limit of 100 levels",
}


def write_workbook(path, cells=None, trailing_xml=""):
    """Write a workbook with `trailing_xml` after its cells. openpyxl would expand the ranges in that XML."""
    workbook = openpyxl.Workbook()
    for row in (["image", "question", "answer"], ["a.png", "Is it?", "yes"], [None, "Is it red?", "no"]):
        workbook.active.append(row)
    for coordinate, value in (cells or {}).items():
        workbook.active[coordinate] = value
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"</sheetData>", f"</sheetData>{trailing_xml}".encode()))
    return path


def format_merge(reference):
    return f'<mergeCells><mergeCell ref="{reference}"/></mergeCells>'


def format_nested_list(depth):
    return "[" * depth + "1" + "]" * depth


@pytest.fixture(scope="module")
def command_outputs(tmp_path_factory, write_file):
    directory = tmp_path_factory.mktemp("oversized")
    for name, coordinate in {"corner": "XFD1048576", "column": "XFD2", "row": "B1048576"}.items():
        write_workbook(directory / f"far_{name}.xlsx", {coordinate: "x"})
    for name, xml in {
        "merged_block": format_merge("E1:Z1048576"),
        "merged_column": format_merge("A2:A1048576"),
        "hyperlink": '<hyperlinks><hyperlink ref="E1:XFD1048576" location="A1"/></hyperlinks>',
        "bomb": "<a/>" * 10_000_000,
    }.items():
        write_workbook(directory / f"{name}.xlsx", trailing_xml=xml)
    row = {"question": "Is it?", "answers": "yes"}
    files = {
        "small.csv": [row],
        "p.json": {"0": "yes"},
        "long_prediction.json": {"0": "a " * 1_000_000},
        "nested.json": format_nested_list(1_000_000),
        "nested.csv": [row | {"answers": format_nested_list(1_000_000)}],
        "nested_detail.csv": [{"question_id": 0, "answer": "yes", "top_answers": format_nested_list(1_000_000)}],
        "python_list.csv": [row | {"answers": "[" + "1," * 3_000_000 + "'a']"}],
        "distinct_keys.jsonl": [{"question": "Q", f"key{index}": 1} for index in range(20_000)],
        "short_rows.csv": ",".join(["question", *map(str, range(20_000))]) + "\nQ" * 20_000,
        "many_splits.csv": [row | {"split": index} for index in range(5000)],
        "long_question.jsonl": [row, row | {"question": "a " * 24_999_999 + "ab"}],
        "long_answers.jsonl": [row, row | {"answers": ["yes", "a" * 20_000]}],
        "long_question_type.jsonl": [row, row | {"question_type": "a" * 20_000}],
        "recurring_long_questions.csv": [row | {"question": f"{index}{'猫' * 9000}"} for index in range(10)] * 2,
    }
    for depth in (2000, 1_000_000):
        files[f"nested_{depth}.jsonl"] = f'{json.dumps(row)}\n{{"question": "Q", "image": {format_nested_list(depth)}}}'
    for name, content in files.items():
        write_file(directory / name, content)
    return json.loads(runs.run_python("-c", RESOURCE_LIMITED_SCRIPT, *EXPECTED_OUTPUTS, cwd=directory).stdout)


def test_commands_succeed_or_name_limit_under_resource_limits(command_outputs, subtests):
    for command, expected in EXPECTED_OUTPUTS.items():
        with subtests.test(command):
            assert re.search(expected, command_outputs[command]), command_outputs[command][-1000:]


def test_workbook_fills_merged_cells_and_drops_hidden_values_when_range_is_huge():
    table = load_vqa(write_workbook("q.xlsx", {"A3": "hidden.png"}, format_merge("A2:A1048576")))["train"]
    assert get_column(table, "image_id") == ["a.png", "a.png"]
    table = load_vqa(write_workbook("q.xlsx", trailing_xml=format_merge("B3:C3")))["train"]
    assert get_column(table, "answers") == [["yes"], []]


def test_workbook_error_names_row_number_when_rows_are_skipped():
    with pytest.raises(UserError, match="row 900000: 'answer' contains the formula error"):
        load_vqa(write_workbook("q.xlsx", {"B900000": "Q", "C900000": "#N/A"}))


@pytest.mark.parametrize(("module", "limit"), [(worksheets, "MAX_MERGED_CELLS"), (workbooks, "MAX_SHEET_CHARACTERS")])
def test_workbook_is_refused_when_expansion_exceeds_limit(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(UserError, match="q.xlsx, sheet 'Sheet'.* limit (of|is) 1"):
        load_vqa(write_workbook("q.xlsx", trailing_xml=format_merge("A2:A3")))


def test_json_reader_accepts_nesting_up_to_limit(write_file):
    template = '{{"question": "Q", "unused": {}}}'
    assert len(load_vqa(write_file("q.jsonl", template.format(format_nested_list(99))))["train"]) == 1
    with pytest.raises(UserError, match="100 levels"):
        load_vqa(write_file("q.jsonl", template.format(format_nested_list(100))))


def test_convert_to_table_names_cell_when_python_list_is_deeply_nested():
    with pytest.raises(UserError, match="row 1: 'image' is nested deeper"):
        convert_to_table([{"question": "Q", "image": json.loads(format_nested_list(2000))}])


def test_evaluate_vqa_limits_characters_not_bytes():
    assert evaluate_vqa([{"question": "é" * 10_000, "answer": "yes"}], {0: "yes"})["accuracy"] == 100
    with pytest.raises(UserError, match="limit of 10,000 characters"):
        evaluate_vqa([{"question": "é" * 10_001, "answer": "yes"}], {0: "yes"})


def test_answer_prior_stays_small_and_exact_when_long_questions_recur():
    rows = [{"question": "word " * 1500 + answer, "answer": answer} for answer in ("yes", "no")] * 2
    prior = AnswerPrior.fit(table := convert_to_table(rows))
    assert list(map(prior.get_majority_answer, prior.get_types(table))) == ["yes", "no"] * 2
    prior.save("prior.json")
    assert Path("prior.json").stat().st_size < 100_000
