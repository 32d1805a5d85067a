from hf_debias.evaluation.report.text_table import TextTable


def test_terminal_table_aligns_wide_characters_and_ignores_markup():
    table = TextTable("Title", ["[b]Run", "Score"], [["是吗", "1.0"], [":smile: [/]", "100.0"]], "Note")
    assert table.format_terminal().splitlines() == [
        "Title",
        "[b]Run       Score",
        "-----------  -----",
        "是吗           1.0",
        ":smile: [/]  100.0",
        "Note",
    ]


def test_terminal_table_keeps_long_cell_on_one_line_in_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    cell = "word " * 2000 + "end"
    assert TextTable("", ["Run", "Score"], [[cell, "1"]]).format_terminal().splitlines()[2:] == [f"{cell}      1"]
