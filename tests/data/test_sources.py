"""Directories, splits, column names, conversations, datasets with embedded images, and the table cache."""

import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest

from hf_debias.cli.arguments.data import select_split
from hf_debias.data import convert_to_table, get_column, load_vqa
from hf_debias.data.images.decoding import get_image_store_directory
from hf_debias.data.loading import local_files, table_cache
from hf_debias.data.validation import validate_table
from hf_debias.errors import UserError

ROW = {"image": "a.png", "question": "Q", "answer": "A"}


def test_load_vqa_reads_image_directory_with_metadata_file(write_file, write_image):
    for directory in ("train", "val"):
        write_image(f"data/{directory}/a.png")
        write_file(f"data/{directory}/metadata.csv", [{"file_name": "a.png", "question": "Q", "answer": "A"}])
    splits = load_vqa("data")
    assert {name: validate_table(table)[0]["image_id"] for name, table in splits.items()} == {
        "train": "train/a.png",
        "validation": "val/a.png",
    }


def test_load_vqa_concatenates_shards_and_raises_on_numbered_versions(write_file):
    for shard_index in range(2):
        write_file(f"shards/train-0000{shard_index}-of-00002.parquet", [ROW])
        write_file(f"versions/labels{shard_index}.csv", [ROW])
    assert get_column(load_vqa("shards")["train"], "question_id") == [0, 1]
    with pytest.raises(UserError, match="several files.*labels0.csv"):
        load_vqa("versions")


def test_load_vqa_resolves_image_paths_against_file_or_image_dir(write_file, write_image):
    default_image, image_dir_image = write_image("data/img/a.png"), write_image("other/img/a.png")
    path = write_file("data/q.csv", [ROW | {"image": "img\\a.png"}])
    assert default_image.samefile(load_vqa(path)["train"][0]["image"])
    assert image_dir_image.samefile(load_vqa(path, image_dir="other")["train"][0]["image"])


def test_load_vqa_resolves_parent_paths_from_symlinked_directory(write_file, write_image):
    image = write_image("disk/images/a.png")
    write_file("disk/labels/q.csv", [ROW | {"image": "../images/a.png"}])
    Path("link").symlink_to("disk/labels")
    assert image.samefile(load_vqa("link/q.csv")["train"][0]["image"])


def test_load_vqa_maps_custom_column_names(write_file):
    path = write_file(
        "q.csv", [{"Photo": "a.png", "question": "unused", "Prompt": "Q", "label": "A", "Patient ID": "007"}]
    )
    column_names = {"image": "photo", "question": "prompt", "answer": "label", "group": "patient_id"}
    row = load_vqa(path, columns=column_names)["train"][0]
    assert (row["image_id"], row["question"], row["answers"], row["group"]) == ("a.png", "Q", ["A"], "007")
    with pytest.raises(UserError, match="no column 'ward'.*columns=.'group'"):
        load_vqa(path, columns={"group": "ward"})


def test_load_vqa_uses_split_column_and_excludes_test_rows_from_train(write_file, caplog):
    split_labels = ["Train", "training", "train.", "ｔｒａｉｎ", "val", "TEST ", "trian"]
    splits = load_vqa(write_file("q.csv", [ROW | {"split": label} for label in split_labels]))
    assert splits.num_rows == {"train": 4, "validation": 1, "test": 1, "trian": 1}
    assert "'trian' form separate splits" in caplog.text
    assert select_split(splits, None, "test") is splits["test"]
    with pytest.raises(UserError, match="never trained on"):
        select_split(splits, "test", "train")
    write_file("data/train.csv", [ROW | {"split": "train"}, ROW | {"split": "test"}])
    assert load_vqa("data").num_rows == {"train": 1, "test": 1}


def test_load_vqa_joins_annotations_by_id_regardless_of_order(write_file):
    write_file(
        "questions.json",
        {"questions": [{"question_id": question_id, "image_id": 9, "question": "Q"} for question_id in (1, 2)]},
    )
    annotations = [{"question_id": question_id, "answers": [{"answer": f"A{question_id}"}]} for question_id in (2, 1)]
    write_file("annotations.json", {"annotations": annotations})
    assert get_column(load_vqa("questions.json")["train"], "answers") == [["A1"], ["A2"]]
    write_file("annotations.json", {"annotations": annotations[:1]})
    with pytest.raises(UserError, match="do not match"):
        load_vqa("questions.json")


def build_conversation(*texts):
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
    return {"id": "c", "image": "a.png", "conversations": turns}


@pytest.mark.parametrize("text", ["<image>\nIs it red?", "Is it red?\n<image>", "Is it <image> red?", "Is it red?"])
def test_load_vqa_removes_image_marker_at_any_position(write_file, text):
    row = load_vqa(write_file("q.json", [build_conversation(text, "Yes")]))["train"][0]
    assert (row["question"], row["answers"]) == ("Is it red?", ["Yes"])


def test_load_vqa_keeps_image_marker_outside_conversations(write_file):
    assert (
        load_vqa(write_file("q.csv", [ROW | {"question": "Is <image> a tag?"}]))["train"][0]["question"][3:10]
        == "<image>"
    )


def test_load_vqa_reads_multiple_turns_only_with_independent_turns(write_file):
    path = write_file("q.json", [build_conversation("<image>\nQ", "A", "R", "B")])
    with pytest.raises(UserError, match="record 1.*`independent_turns=True`"):
        load_vqa(path)
    table = load_vqa(path, independent_turns=True, columns={"question_id": "id"})["train"]
    assert [(row["question_id"], row["question"], row["answers"]) for row in table] == [
        ("c-0", "Q", ["A"]),
        ("c-1", "R", ["B"]),
    ]


@pytest.fixture
def embedded_dataset(write_image):
    """A Hub-style dataset: one embedded image per row, two of them equal, and `ClassLabel` answers."""
    images = [{"bytes": write_image("a.png", red_level).read_bytes(), "path": "image.png"} for red_level in (0, 0, 99)]
    answer = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features({"photo": datasets.Image(), "question": datasets.Value("string"), "answer": answer})
    return datasets.Dataset.from_dict({"photo": images, "question": list("QRS"), "answer": [1, 0, 1]}, features)


@pytest.mark.parametrize("source", ["memory", "q.parquet", "saved", "owner/name"])
def test_load_vqa_stores_equal_embedded_images_once(embedded_dataset, source, monkeypatch):
    embedded_dataset.to_parquet("q.parquet")
    embedded_dataset.save_to_disk("saved")
    hub_datasets = {("owner/name", None): datasets.DatasetDict(train=datasets.load_from_disk("saved"))}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name_and_config: hub_datasets[name_and_config])
    for _ in ("first", "after the store was cleared"):
        table = validate_table(load_vqa(embedded_dataset if source == "memory" else source)["train"])
        first_path, second_path, third_path = get_column(table, "image")
        assert first_path == second_path != third_path
        assert get_column(table, "answers") == [["yes"], ["no"], ["yes"]]
        assert len(list(get_image_store_directory().glob("*/*"))) == 2
        shutil.rmtree(get_image_store_directory())


def test_convert_to_table_reads_answers_stored_as_dict_of_lists():
    references = {"answer": ["red", "pink"], "answer_id": [1, 2]}
    assert convert_to_table(datasets.Dataset.from_list([{"question": "Q", "answers": references}]))[0]["answers"] == [
        "red",
        "pink",
    ]


def test_convert_to_table_reads_data_frame_with_missing_values():
    table = convert_to_table(pd.DataFrame({"image": ["a.png"] * 2, "question": ["Q", "R"], "answer": [2, None]}))
    assert get_column(table, "answers") == [["2"], []]
    assert convert_to_table(table) is table


def test_load_vqa_lists_valid_sources_when_source_is_unknown():
    with pytest.raises(UserError, match="vqacp2 does not exist.*vqa-cp-v2"):
        load_vqa("vqacp2")


def test_load_vqa_reuses_cached_table_until_file_or_options_change(write_file, monkeypatch):
    monkeypatch.setattr(table_cache, "MIN_BYTES_TO_CACHE", 0)
    read_calls, read_csv = [], local_files.read_csv
    monkeypatch.setattr(local_files, "read_csv", lambda *args: read_calls.append(args) or read_csv(*args))
    path = write_file("q.csv", [ROW | {"other": "C"}])
    assert load_vqa(path)["train"].to_list() == load_vqa(path)["train"].to_list()
    assert len(read_calls) == 1
    assert load_vqa(path, columns={"answer": "other"})["train"][0]["answers"] == ["C"]
    assert load_vqa(write_file(path, [ROW | {"answer": "B", "other": "C"}]))["train"][0]["answers"] == ["B"]
