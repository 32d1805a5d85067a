import json
import logging
import sys

import pytest
from tqdm import tqdm

from hf_debias.cli import command_context, main

CONTROLS = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e"
ESCAPED = r"\x1b]0;title\x07\x1b[2J\x9b31m\u202e"


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {"question": f"Q{CONTROLS}", "question_type": f"T{CONTROLS}", "split": f"S{CONTROLS}", f"C{CONTROLS}": 1}
    rows = [labels | {"image": f"{index}.png", "answer": f"{index % 2}{CONTROLS}"} for index in range(20)]
    (tmp_path / f"{CONTROLS}.json").write_text(json.dumps(rows))


def assert_printable(text):
    assert text.replace("\n", "").isprintable(), ascii(text)


@pytest.mark.parametrize("command", [["audit"], ["split", "--output_dir", f"out{CONTROLS}"]])
def test_command_prints_no_control_characters_when_data_has_them(command, capsys):
    main([*command, "--dataset", f"{CONTROLS}.json"])
    output = capsys.readouterr()
    assert_printable(output.out + output.err)
    assert "title" in output.out and f"Questions in {ESCAPED}.json" in output.err


def test_error_message_is_escaped_when_it_lists_column_names():
    with pytest.raises(SystemExit) as error:
        main(["audit", "--dataset", f"{CONTROLS}.json", "--answer_column", "missing"])
    assert_printable(str(error.value))
    assert f"C{ESCAPED}" in str(error.value)


def test_usage_error_is_escaped_and_uncolored_when_color_is_forced(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with pytest.raises(SystemExit):
        main(["audit", "--dataset", "q.csv", CONTROLS])
    output = capsys.readouterr().err
    assert output.startswith("usage: ") and output.endswith(f"unrecognized arguments: {ESCAPED}\n")


def test_command_context_escapes_libraries_but_lets_progress_bars_redraw(capsys):
    with command_context():
        logging.StreamHandler().emit(logging.makeLogRecord({"msg": "a\rb\x1b[A"}))
        tqdm(desc=CONTROLS, position=1, file=sys.stderr, bar_format="{desc}", leave=False).close()
    assert capsys.readouterr().err.startswith(f"a\\rb\\x1b[A\n\n\r{ESCAPED}\x1b[A")
