from pathlib import Path

import numpy as np
import pytest

from hf_debias.errors import UserError
from hf_debias.evaluation import RunInfo, compare_runs, score_run
from hf_debias.evaluation.analysis.seeds import get_distinct_names, group_by_seed
from hf_debias.evaluation.report.text_table import TextTable

ROWS = [
    {"question_id": index, "question": "Is it?", "answers": ["ab"[index % 2]] * 4, "image_id": index}
    for index in range(200)
]


def create_run(correct_count, rows=ROWS, protocol="plain", **info):
    """Score a run that is correct for the question ids below `correct_count`."""
    predictions = [{**row, "answer": row["answers"][0] if row["question_id"] < correct_count else "x"} for row in rows]
    return score_run(rows, predictions, protocol=protocol, info=RunInfo(**info))


def test_compare_runs_detects_paired_difference_when_intervals_overlap():
    comparison = compare_runs({"new": create_run(110, ROWS[::-1]), "old": create_run(100, method="sft")})
    new_accuracy, old_accuracy = (comparison["runs"][name]["scores"]["accuracy"] for name in ("new", "old"))
    change = comparison["runs"]["new"]["differences"]["accuracy"]
    assert new_accuracy["interval"][0] < old_accuracy["interval"][1]
    assert 0 < change["interval"][0] < change["difference"] == 5 < change["interval"][1]
    assert comparison["verdict"].startswith("new beats old")
    assert "debias_strength" not in comparison["verdict"]


def test_compare_runs_widens_interval_with_seed_variance():
    low_variance_result, high_variance_result = (
        compare_runs({"old": create_run(100), "new": list(map(create_run, correct_counts))})["runs"]["new"]
        for correct_counts in ([110, 110, 110], [70, 110, 150])
    )
    assert high_variance_result["scores"]["accuracy"]["per_seed"] == [35, 55, 75]
    assert (high_variance_result["scores"]["accuracy"]["mean"], high_variance_result["scores"]["accuracy"]["std"]) == (
        55,
        20,
    )
    widths = [
        np.ptp(result["differences"]["accuracy"]["interval"]) for result in (low_variance_result, high_variance_result)
    ]
    assert widths[1] > 3 * widths[0]


def test_compare_runs_warns_when_debiasing_lowers_accuracy():
    verdict = compare_runs({"augi": create_run(80, method="augi"), "sft": create_run(100, method="sft")})["verdict"]
    assert "augi lowered plain accuracy: -10.0 points" in verdict
    assert "`debias_strength`" in verdict


@pytest.mark.parametrize(
    ("run_options", "message"),
    [
        ({"rows": ROWS[1:]}, "different questions: 200 and 199"),
        ({"rows": [row | {"answers": ["c"]} for row in ROWS]}, "the ids match"),
        ({"rows": [row | {"question": "Was it?"} for row in ROWS]}, "the ids match"),
        ({"protocol": "official"}, "different protocols"),
    ],
)
def test_compare_runs_raises_on_different_questions_or_protocols(run_options, message):
    with pytest.raises(UserError, match=message):
        compare_runs({"one": create_run(100), "other": create_run(100, **run_options)})


@pytest.mark.parametrize(
    ("files", "methods", "seeds", "expected"),
    [
        ("a/sft/s.json a/augi/s.json", "xy", [0, 0], {"sft": 1, "augi": 1}),
        ("sft-seed0.json sft-seed1.json lmh_s0.json", [None] * 3, [None] * 3, {"sft": 2, "lmh_s0": 1}),
        ("x/seed0/s.json x/seed1/s.json", "xx", [0, 1], {"x": 2}),
        ("run1.json run2.json", "xx", [0, 1], {"run": 2}),
        ("run1.json run2.json", "xy", [0, 1], {"run1": 1, "run2": 1}),
        ("rank8.json rank16.json", "xx", [0, 0], {"rank8": 1, "rank16": 1}),
        ("v1.json v2.json", [None] * 2, [None] * 2, {"v1": 1, "v2": 1}),
    ],
)
def test_group_by_seed_groups_only_runs_that_differ_in_seed(files, methods, seeds, expected):
    names = get_distinct_names(list(map(Path, files.split())))
    runs = [
        create_run(1, ROWS[:2], name=name, method=method, seed=seed)
        for name, method, seed in zip(names, methods, seeds, strict=True)
    ]
    assert {name: len(group) for name, group in group_by_seed(runs).items()} == expected


def test_text_table_escapes_cells_in_every_format():
    table = TextTable("T", ["Run", "Score"], [["[a_b]|<i>&\\x{50%}\x1b\n", "1 ± 2"]])
    assert r"| \[a\_b\]\|\<i\>\&\\x{50%}   | 1 ± 2 |" in table.format_markdown()
    expected = r"{[}a\_b{]}\textbar{}\textless{}i\textgreater{}\&\textbackslash{}x\{50\%\}   & 1 $\pm$ 2 \\"
    assert expected in table.format_latex()
    assert "\x1b" not in table.format_terminal()
    assert len(table.format_terminal().splitlines()) == 4
