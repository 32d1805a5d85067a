import base64
import json
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import runs
import tiny
from hf_debias import UserError, VQAModel
from hf_debias.cli import main
from hf_debias.data import convert_to_table, get_column
from hf_debias.data.examples import create_examples
from hf_debias.features.region_store import RegionStore
from tiny.region_files import create_random_regions, write_region_file

LAYOUTS = ("bottom-up", "lxmert", "hdf5")
IMAGE_IDS = range(40, 46)


def run_command(name, *flags, **settings):
    main([name, *map(str, flags), *runs.format_flags(settings)])


def get_error_message(*arguments, **settings):
    with pytest.raises(SystemExit) as error:
        run_command(*arguments, **settings)
    return str(error.value.code)


def import_features(directory, layout="bottom-up", image_ids=IMAGE_IDS, **settings):
    run_command(
        "features",
        files=write_region_file(directory, layout, create_random_regions(image_ids, **settings)),
        output=directory,
    )
    return directory


def get_feature_options(backbone, directory):
    flags = {name: value for name, value in tiny.get_model_options(backbone).items() if name != "feature_model"}
    return flags | {"features": directory, "validation_fraction": 0}


@pytest.fixture
def dataset_without_images(tmp_path):
    """Return a data set whose answers depend only on the features, and whose image files do not exist."""
    rows = [
        {
            "image": f"{image_id}.jpg",
            "image_id": image_id,
            "question": "What color is it?",
            "answer": ("red", "blue")[image_id % 2],
        }
        for image_id in IMAGE_IDS
    ]
    (path := tmp_path / "questions.json").write_text(json.dumps(rows))
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_features_imports_same_features_and_boxes_from_each_layout(layout, tmp_path):
    counts = (3,) if layout == "hdf5" else (3, 5)
    store = RegionStore(import_features(tmp_path / "store", layout, counts=counts))
    for image_id, (features, boxes) in create_random_regions(IMAGE_IDS, counts=counts).items():
        for image_reference in (
            str(image_id),
            f"COCO_train2014_{image_id:012}",
            f"val2014/COCO_val2014_{image_id:012}.jpg",
        ):
            runs.assert_close(
                store.get(image_reference), {"features": torch.tensor(features), "boxes": torch.tensor(boxes)}
            )
    assert store.get("46") is None


def test_features_imports_real_bottom_up_rows(outside_data, tmp_path):
    (file,) = (outside_data / "formats" / "bottom_up_tsv").iterdir()
    run_command("features", files=file, output=tmp_path)
    rows = [line.split("\t") for line in file.read_text().splitlines()]
    assert len(rows) == 10
    for image_id, width, height, _, boxes, features in rows:
        stored_entry = RegionStore(tmp_path).get(image_id)
        assert stored_entry["features"].shape == (36, 2048)
        assert stored_entry["features"].numpy().tobytes() == base64.b64decode(features)
        pixels = stored_entry["boxes"].numpy() * ([int(width), int(height)] * 2)
        assert pixels.ravel() == pytest.approx(np.frombuffer(base64.b64decode(boxes), np.float32), abs=1e-3)


@pytest.mark.parametrize("layout", ["bottom-up", "hdf5"])
def test_features_streams_input_file(layout, tmp_path):
    import_features(tmp_path / "warm", layout)
    file = write_region_file(tmp_path / "large", layout, create_random_regions(range(60), width=512, counts=(36,)))
    tracemalloc.start()
    run_command("features", files=file, output=tmp_path / "store")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < file.stat().st_size / 4


@pytest.mark.parametrize("backbone", [*tiny.FROM_SCRATCH, "lxmert"])
def test_classifier_trains_and_predicts_on_features_without_images(backbone, dataset_without_images, tmp_path):
    store, run_directory = import_features(tmp_path / "store", counts=(3, 5)), tmp_path / "run"
    settings = {"num_train_epochs": 50, "learning_rate": 0.01, "disable_dropout": True, "save_strategy": "no"}
    run_command(
        "train",
        **get_feature_options(backbone, store),
        **settings,
        dataset=dataset_without_images,
        output_dir=run_directory,
    )
    run_command(
        "predict", model_name_or_path=run_directory, dataset=dataset_without_images, output=tmp_path / "answers.json"
    )
    assert [row["answer"] for row in json.loads((tmp_path / "answers.json").read_text())] == ["red", "blue"] * 3
    run_command(
        "evaluate", model_name_or_path=run_directory, dataset=dataset_without_images, output=tmp_path / "scores.json"
    )
    assert json.loads((tmp_path / "scores.json").read_text())["accuracy"] == 100

    # Padding an image's regions to the batch's region count does not change its answer.
    model, rows = VQAModel.from_pretrained(run_directory), json.loads(dataset_without_images.read_text())
    runs.assert_same_answers([model.predict_dataset([row])[0] for row in rows], model.predict_dataset(rows))
    with pytest.raises(UserError, match="cannot encode a new image"):
        model.predict(Image.new("RGB", (32, 32)), "What color is it?")


@pytest.mark.parametrize("backbone", ["updn", "lxmert"])
def test_from_pretrained_rejects_features_other_than_training_features(backbone, dataset_without_images, tmp_path):
    run_directory = tmp_path / "run"
    settings = get_feature_options(backbone, import_features(tmp_path / "store"))
    run_command("train", **settings, dataset=dataset_without_images, output_dir=run_directory, max_steps=1)
    rows = json.loads(dataset_without_images.read_text())
    same_model = VQAModel.from_pretrained(run_directory, features=str(import_features(tmp_path / "same", "hdf5")))
    runs.assert_same_answers(
        same_model.predict_dataset(rows), VQAModel.from_pretrained(run_directory).predict_dataset(rows)
    )
    for other_options in (
        {"features": str(import_features(tmp_path / "other", seed=1))},
        {"features": str(import_features(tmp_path / "wider", width=30))},
        {"feature_model": tiny.get_model_options("detr")["model_name_or_path"]},
    ):
        with pytest.raises(UserError, match="trained on features from files"):
            VQAModel.from_pretrained(run_directory, **other_options)


def test_train_reports_count_of_images_without_features(dataset_without_images, tmp_path):
    settings = get_feature_options("updn", import_features(tmp_path / "store", image_ids=range(40, 44)))
    assert "no features for 2 of the images" in get_error_message(
        "train", **settings, dataset=dataset_without_images, output_dir=tmp_path / "o"
    )


@pytest.mark.parametrize(("width", "is_trained"), [(24, False), (30, True)])
def test_lxmert_trains_projection_unless_feature_size_matches_pretraining(
    width, is_trained, dataset_without_images, tmp_path
):
    settings = get_feature_options("lxmert", str(import_features(tmp_path / "store", width=width)))
    trainer = runs.create_trainer(settings, tmp_path / "run", json.loads(dataset_without_images.read_text()))
    assert any("projection" in name for name in runs.get_trained_weights(trainer.model)) == is_trained
    if is_trained:
        with pytest.raises(UserError, match="pretrained on region features of size 24"):
            runs.create_trainer(settings, tmp_path / "run", trainer.data.train, train_visual_projection=False)


@pytest.mark.parametrize("backbone", ["updn", "lxmert"])
def test_extracted_features_replace_images_and_match_predictions_on_images(backbone, tmp_path, caplog):
    rows = [row | {"image": shutil.copy(row["image"], tmp_path)} for row in runs.get_scenes()["train"]]
    (dataset := tmp_path / "data.json").write_text(json.dumps(rows))
    store, run_directory, detector = (
        tmp_path / "store",
        tmp_path / "run",
        tiny.get_model_options("detr")["model_name_or_path"],
    )
    for _ in range(2):
        run_command("features", dataset=dataset, feature_model=detector, output=store)
    assert "of 0 images" in caplog.messages[-1]
    for row in rows:
        Path(row["image"]).unlink(missing_ok=True)

    run_command(
        "train", **get_feature_options(backbone, store), dataset=dataset, output_dir=run_directory, num_train_epochs=2
    )
    feature_predictions = VQAModel.from_pretrained(run_directory, features=str(store)).predict_dataset(rows)
    model, table = VQAModel.from_pretrained(run_directory), runs.get_scenes()["train"]
    image_predictions = [
        model.predict(*pair).to_dict() for pair in zip(get_column(table, "image"), table["question"], strict=True)
    ]
    runs.assert_same_answers(image_predictions, feature_predictions)
    with pytest.raises(UserError, match="trained on the features of"):
        VQAModel.from_pretrained(run_directory, feature_model=tiny.get_model_options("updn")["feature_model"])


def test_features_extracts_again_when_image_file_changes(tmp_path):
    (dataset := tmp_path / "data.json").write_text('[{"image": "a.png", "image_id": "a", "question": "What is it?"}]')
    extracted_features = []
    for color in ("red", "green"):
        Image.new("RGB", (40, 30), color).save(tmp_path / "a.png")
        run_command(
            "features",
            dataset=dataset,
            feature_model=tiny.get_model_options("detr")["model_name_or_path"],
            output=tmp_path / "s",
        )
        extracted_features.append(RegionStore(tmp_path / "s").get("a")["features"][0].clone())
    assert not torch.allclose(*extracted_features)


def extract_features(rows, output_directory):
    (dataset := output_directory.with_suffix(".json")).write_text(json.dumps(rows))
    run_command(
        "features",
        dataset=dataset,
        feature_model=tiny.get_model_options("updn")["feature_model"],
        output=output_directory,
    )
    return RegionStore(output_directory)


def create_row(path, value, image_id, mode="L", **columns):
    Image.new(mode, (8, 8), value).save(path)
    return {"image": str(path), "image_id": image_id, "question": "What is it?", "answer": str(value), **columns}


def test_predict_dataset_reads_each_rows_features_without_image_paths(tmp_path):
    rows = [
        {"image_id": image_id, "question": "What color is it?", "answer": str(image_id % 2)} for image_id in IMAGE_IDS
    ]
    model = runs.create_trainer(
        get_feature_options("updn", str(import_features(tmp_path / "store"))), tmp_path / "run", rows
    ).model
    single_row_confidences = [model.predict_dataset([row])[0]["confidence"] for row in rows]
    assert len(set(single_row_confidences)) == len(rows)
    assert [row["confidence"] for row in model.predict_dataset(rows)] == pytest.approx(single_row_confidences, abs=1e-6)


@pytest.mark.parametrize("second_split", ["train", "test"])
def test_features_refuses_one_id_with_different_files(second_split, tmp_path):
    rows = [
        create_row(tmp_path / "a.png", 0, 7, split="train"),
        create_row(tmp_path / "b.png", 99, 7, split=second_split),
    ]
    with pytest.raises(SystemExit, match="image_id '7' names two images"):
        extract_features(rows, tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_features_keeps_entry_when_later_run_reuses_its_id(tmp_path):
    copies = [create_row(tmp_path / name, 0, 7) for name in ("a.png", "copy.png")]
    expected = extract_features(copies, tmp_path / "store").get("7")["features"].clone()
    with pytest.raises(SystemExit, match="an image other than .*b.png under image_id '7'"):
        extract_features([create_row(tmp_path / "b.png", 99, 7)], tmp_path / "store")
    assert torch.equal(extract_features(copies[1:], tmp_path / "store").get("7")["features"], expected)


def test_trainer_refuses_imported_id_with_different_files_in_two_splits(tmp_path):
    train = [create_row(tmp_path / f"{image_id}.png", image_id, image_id) for image_id in IMAGE_IDS]
    validation = [create_row(tmp_path / "other.png", 0, 40)]
    with pytest.raises(UserError, match="image_id '40' names two images"):
        runs.create_trainer(
            get_feature_options("updn", str(import_features(tmp_path / "store"))), tmp_path / "run", train, validation
        )


def test_features_refuses_repeated_imported_id_with_other_boxes(tmp_path):
    ((features, boxes),) = create_random_regions([40]).values()
    files = [
        write_region_file(tmp_path / f"f{factor}", "bottom-up", {40: (features, boxes / factor)}) for factor in (1, 2)
    ]
    assert "image_id '40' already has" in get_error_message("features", "--files", *files, output=tmp_path / "store")


def test_features_applies_saved_pixel_scale_in_later_runs_and_predict(tmp_path):
    rows = [create_row(tmp_path / f"{value}.png", value, value, "I;16") for value in (4000, 1100, 250)]
    extract_features(rows[:2], tmp_path / "store")
    store = extract_features([rows[2], create_row(tmp_path / "8-bit.png", 16, "8-bit")], tmp_path / "store")
    runs.assert_close(store.get("250")["features"], store.get("8-bit")["features"])
    runs.train_model(get_feature_options("updn", str(store.directory)), tmp_path / "run", rows, max_steps=1)
    assert VQAModel.from_pretrained(tmp_path / "run").backbone.pixel_scale == {"integer": [0, 4095]}


def test_features_replaces_only_deep_entries_of_older_decoder(tmp_path):
    rows = [create_row(tmp_path / "deep.png", 250, "deep", "I;16"), create_row(tmp_path / "plain.png", 9, "plain")]
    rows.append(create_row(tmp_path / "bright.png", 4000, "bright", "I;16"))
    store = extract_features(rows, tmp_path / "store")
    for image_id in ("deep", "plain"):
        entry = store.get(image_id)
        store.put(image_id, {"features": entry["features"] * 0, "boxes": entry["boxes"], "file": entry["file"]})
    metadata = json.loads((store.directory / "features.json").read_text())
    del metadata["pixel_scale"], metadata["decoder_version"]
    (store.directory / "features.json").write_text(json.dumps(metadata))

    backbone = runs.create_trainer(
        get_feature_options("updn", str(store.directory)), tmp_path / "run", rows
    ).model.backbone
    regions = backbone.regions.get_regions(backbone.regions.loader(create_examples(convert_to_table(rows))))
    store = extract_features(rows, tmp_path / "store")
    assert [bool(store.get(image_id)["features"].any()) for image_id in ("deep", "plain")] == [True, False]
    runs.assert_close(regions.features, torch.stack([store.get(row["image_id"])["features"] for row in rows]))


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:-50])


def write_index_with_objects(file):
    file.with_name("f_imgid2idx.json").unlink()
    file.with_name("f_imgid2idx.pkl").write_bytes(pickle.dumps({Path("40"): 0}))


@pytest.mark.parametrize(
    ("layout", "corrupt_file", "message"),
    [
        ("bottom-up", truncate_file, "line 6, is no row of region features"),
        ("bottom-up", lambda file: file.write_text(file.read_text().replace("\t", ",")), "1 tab-separated columns"),
        ("bottom-up", lambda file: file.write_text(file.read_text().replace("\t640", "\t64")), "outside the image"),
        ("lxmert", lambda file: file.write_text(""), "contains no features"),
        ("lxmert", Path.unlink, "does not exist"),
        ("hdf5", truncate_file, "download it again"),
        ("hdf5", lambda file: file.with_name("f_imgid2idx.json").unlink(), "pass --index"),
        ("hdf5", lambda file: file.with_name("f_imgid2idx.json").write_text('{"40": 0}'), "each of its 6 rows once"),
        ("hdf5", write_index_with_objects, "no plain map"),
    ],
)
def test_features_reports_cause_for_corrupt_file(layout, corrupt_file, message, tmp_path):
    corrupt_file(file := write_region_file(tmp_path / "f", layout, create_random_regions(IMAGE_IDS)))
    assert message in get_error_message("features", files=file, output=tmp_path / "store")


def test_features_reads_pickled_index(tmp_path):
    file = write_region_file(tmp_path / "f", "hdf5", create_random_regions(IMAGE_IDS))
    (index := tmp_path / "rows.pkl").write_bytes(
        pickle.dumps({image_id + 100: image_id - 40 for image_id in IMAGE_IDS}, protocol=2)
    )
    run_command("features", files=file, index=index, output=tmp_path / "store")
    assert "145" in RegionStore(tmp_path / "store")


def test_features_rejects_second_detector_in_same_directory(tmp_path):
    store = import_features(tmp_path / "store")
    import_features(store, "lxmert", range(50, 52))
    assert "40" in RegionStore(store) and "51" in RegionStore(store)
    for other_regions in (create_random_regions(IMAGE_IDS, seed=1), create_random_regions([60], width=30)):
        assert "into a separate directory" in get_error_message(
            "features", files=write_region_file(store, "bottom-up", other_regions), output=store
        )
    dataset = runs.write_jsonl(runs.get_scenes()["test"], tmp_path / "data.jsonl")
    detector = tiny.get_model_options("detr")["model_name_or_path"]
    assert "holds other features" in get_error_message(
        "features", dataset=dataset, feature_model=detector, output=store
    )
    assert "contains other files" in get_error_message("features", files=store.with_suffix(".tsv"), output=tmp_path)
