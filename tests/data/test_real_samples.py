import pytest

from hf_debias.data import get_column, load_vqa
from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_answer_type, get_main_answers
from hf_debias.data.priors.question_types import QuestionTypes
from hf_debias.data.splitting.prior_shift import create_splits
from hf_debias.data.validation import validate_table

VQA_RAD_PATH = "vqa_rad/VQA_RAD Dataset Public"


def count_questions_and_images(splits):
    return {name: (len(table), len(set(get_column(table, "image_id")))) for name, table in splits.items()}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("vqa_rad", {"train": (1797, 313), "test": (451, 203)}),
        ("vqa_rad_cp", {"train": (2330, 307), "test": (1185, 270)}),
        ("vqa_v2_sample", {"train": (122, 82)}),
        ("vqa_v2_sample/annotations.json", {"train": (122, 82)}),
        ("formats/vqa_v2_official_layout", {"validation": (5, 2)}),
        ("formats/llava_conversations/single_images.json", {"train": (3, 2)}),
    ],
)
def test_load_vqa_returns_published_question_and_image_counts(outside_data, source, expected):
    assert count_questions_and_images(load_vqa(outside_data / source)) == expected


@pytest.mark.parametrize(("name", "train_count", "test_count"), [("vqa-rad", 1797, 451), ("vqa-rad-cp", 2330, 1185)])
def test_load_vqa_finds_radiology_benchmarks_and_images_in_data_dir(outside_data, name, train_count, test_count):
    splits = load_vqa(name, data_dir=outside_data)
    assert [len(validate_table(table)) for table in splits.values()] == [train_count, test_count]


def test_load_vqa_finds_coco_images_by_id(outside_data):
    table = validate_table(load_vqa(outside_data / "vqa_v2_sample")["train"])
    assert all(row["image"].endswith(f"{row['image_id']:0>12}.jpg") and len(row["answers"]) == 10 for row in table)


def test_load_vqa_reads_vqa_rad_json_and_xlsx_equally_except_one_apostrophe(outside_data):
    from_json, from_xlsx = (load_vqa(outside_data / f"{VQA_RAD_PATH}.{suffix}") for suffix in ("json", "xlsx"))
    assert from_json.column_names == from_xlsx.column_names
    differences = [
        (json_row["question_id"], name, json_row[name][20:25], xlsx_row[name][20:25])
        for split in from_json
        for json_row, xlsx_row in zip(from_json[split].to_list(), from_xlsx[split].to_list(), strict=True)
        for name in json_row
        if json_row[name] != xlsx_row[name]
    ]
    assert differences == [(2136, "question", "it\ufffds ", "it’s ")]


def test_derived_question_and_answer_types_match_vqa_annotations(outside_data):
    table = load_vqa(outside_data / "vqa_accuracy")["train"]
    assert len(table) == 2000
    assert QuestionTypes.from_vqa().get_types(get_column(table, "question")) == get_column(table, "question_type")
    type_pairs = zip(map(get_answer_type, get_main_answers(table)), get_column(table, "answer_type"), strict=True)
    assert sum(derived_type == annotated_type for derived_type, annotated_type in type_pairs) >= 0.98 * len(table)


def test_create_splits_lowers_blind_baseline_accuracy_on_vqa_rad(outside_data):
    def compute_blind_accuracy(splits):
        prior, test = AnswerPrior.fit(splits["train"]), splits["test"]
        predictions = map(prior.get_majority_answer, prior.get_types(test))
        return sum(
            prediction == answer for prediction, answer in zip(predictions, get_main_answers(test), strict=True)
        ) / len(test)

    table = load_vqa(outside_data / f"{VQA_RAD_PATH}.json")["train"]
    assert (
        compute_blind_accuracy(create_splits(table))
        < compute_blind_accuracy(create_splits(table, keep_priors=True)) - 0.1
    )
