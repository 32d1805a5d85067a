import shutil

import pytest

from hf_debias.data import get_column, load_vqa
from hf_debias.evaluation import audit_dataset, audit_model, score_run


def test_audit_dataset_flags_only_skewed_types_as_shortcuts(evaluation_data):
    audit = audit_dataset({"test": evaluation_data.test, "train": evaluation_data.train})
    shortcuts = {
        name: (statistics["top_answer"], statistics["gives_answer_away"])
        for name, statistics in audit["question_types"].items()
    }
    assert shortcuts == {"color": ("red", True), "shape": ("yes", True)}
    blind_accuracy = audit["blind_accuracy"]
    assert (
        blind_accuracy["train"]["follow_prior"]
        > 80
        > blind_accuracy["test"]["invert_prior"]
        > 50
        > blind_accuracy["test"]["follow_prior"]
    )
    assert not audit["leaks"][0]["shared_images"]

    uniform_rows = [
        {"question": "Is it?", "answer": ["yes", "no"][index % 2], "image_id": index} for index in range(100)
    ]
    assert audit_dataset({"train": uniform_rows})["verdict"].startswith("No question type")


def test_audit_dataset_scores_blind_baselines_on_held_out_images():
    rows = [
        {"question": f"Who is {index // 6}?", "answer": f"name {index // 6}", "image_id": index // 6}
        for index in range(60)
    ]
    assert audit_dataset({"train": rows})["blind_accuracy"]["train"]["follow_prior"] == 0


def test_audit_dataset_finds_prefix_shortcut_within_coarse_type():
    rows = [
        {
            "question": f"Is it {index % 2}?",
            "answer": ["yes", "no"][index % 2],
            "question_type": "closed",
            "image_id": index,
        }
        for index in range(40)
    ]
    audit = audit_dataset({"train": rows})
    blind_accuracy = audit["blind_accuracy"]["train"]
    assert blind_accuracy["follow_wording"] == 100 > 60 > blind_accuracy["follow_prior"]
    assert {name: statistics["top_answer"] for name, statistics in audit["wordings"].items()} == {
        "is it 0": "yes",
        "is it 1": "no",
    }


def test_audit_dataset_lists_small_types_last():
    type_answer_pairs = [("tiny", "yes")] * 7 + [("large", "yes"), ("large", "no")] * 20
    rows = [{"question": "Is it?", "question_type": name, "answer": answer} for name, answer in type_answer_pairs]
    type_metrics = audit_dataset({"train": rows})["question_types"]
    assert [(name, statistics["gives_answer_away"]) for name, statistics in type_metrics.items()] == [
        ("large", False),
        ("tiny", None),
    ]


def test_audit_dataset_matches_leaked_images_by_content(evaluation_data, tmp_path):
    first_image, second_image, third_image = get_column(evaluation_data.train, "image")[:6:2]
    copied_path = shutil.copy(first_image, tmp_path / "renamed.png")

    def build_split(*rows):
        names = ("question_id", "image", "image_id", "question", "group")
        return [dict(zip(names, row, strict=True), answer="yes") for row in rows]

    train = build_split((1, first_image, "a", "Is it red?", "ann"), (2, second_image, "b", "Is it?", "bob"))
    test = build_split(
        (3, str(copied_path), "c", "is it RED", "cy"),
        (4, str(copied_path), "c", "Is it?", "cy"),
        (5, third_image, "b", "Is it?", "bob"),
    )
    (leak,) = audit_dataset({"train": train, "test": test})["leaks"]
    assert (leak["shared_images"], leak["repeated_questions"], leak["shared_groups"]) == (["c"], [3], ["bob"])


def test_audit_dataset_reports_leaks_of_vqa_rad_cp(outside_data):
    splits = {name: load_vqa(outside_data / "vqa_rad_cp" / f"{name}.json")["train"] for name in ("train", "test")}
    assert "263 of 270 images and 129 of 1,185 questions are also in train" in audit_dataset(splits)["verdict"]


def test_audit_model_reports_question_reliance_per_type(evaluation_data):
    def predict_only_color_from_image(table):
        pairs = zip(
            evaluation_data.predict_from_image(table), evaluation_data.predict_majority_answer(table), strict=True
        )
        return [
            image_prediction if "color" in image_prediction["question_id"] else blind_prediction
            for image_prediction, blind_prediction in pairs
        ]

    type_metrics = audit_model(score_run(evaluation_data.test, predict_only_color_from_image))
    assert type_metrics["shape"]["same_answer"] == type_metrics["color"]["accuracy"] == 100
    assert type_metrics["color"]["same_answer"] == pytest.approx(type_metrics["color"]["mismatched_accuracy"])
    assert type_metrics["color"]["same_answer"] < 60
