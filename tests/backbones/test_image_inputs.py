"""End-to-end tests of high-bit-depth images, extreme aspect ratios and input limits."""

import json
import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import runs
import tiny
from hf_debias import UserError, VQAModel
from hf_debias.backbones.merging import save_merged
from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.source import ModelSource
from hf_debias.cli import main
from hf_debias.data.images import decoding
from hf_debias.features import image_encoder

QUESTION = "What color is it?"
GRAY_LEVEL_BY_12_BIT_VALUE = {250: 16, 1100: 68, 4000: 249}
PIXEL_SCALE_12_BIT = {"integer": [0, 4095]}


def create_row(path, image, answer="red"):
    image.save(path)
    return {"image": str(path), "question": QUESTION, "answer": answer}


@pytest.fixture
def rows_of_12_bit_images(tmp_path):
    return [
        create_row(tmp_path / f"{value}.png", Image.new("I;16", (32, 32), value), answer)
        for value, answer in zip(GRAY_LEVEL_BY_12_BIT_VALUE, ("red", "green", "blue"), strict=True)
    ]


@pytest.fixture
def untuned_model():
    return VQAModel.from_pretrained(
        tiny.get_model_options("llava")["model_name_or_path"], cache_features=True, max_new_tokens=2
    )


def assert_applies_12_bit_scale(model, rows_of_12_bit_images):
    *confidences, unscaled_confidence = (
        model.predict(Image.new("L", (32, 32), gray), QUESTION).confidence
        for gray in (*GRAY_LEVEL_BY_12_BIT_VALUE.values(), 250)
    )
    expected = pytest.approx(confidences, rel=2e-5, abs=0)
    assert [unscaled_confidence, *confidences[1:]] != expected
    assert [model.predict(row["image"], QUESTION).confidence for row in rows_of_12_bit_images] == expected
    assert [row["confidence"] for row in model.predict_dataset(rows_of_12_bit_images)] == expected


@pytest.mark.parametrize("backbone", ["llava", "updn"])
def test_pixel_scale_applies_after_training_reloading_and_merging(backbone, rows_of_12_bit_images, tmp_path):
    validation = [create_row(tmp_path / "validation.png", Image.new("I;16", (32, 32), 60_000))]
    trainer = runs.train_model(
        backbone, tmp_path / "run", rows_of_12_bit_images, validation, max_steps=1, cache_features=True
    )
    assert trainer.model.backbone.get_hyperparameters()["pixel_scale"] == PIXEL_SCALE_12_BIT
    assert_applies_12_bit_scale(trainer.model, rows_of_12_bit_images)
    assert_applies_12_bit_scale(reloaded := VQAModel.from_pretrained(tmp_path / "run"), rows_of_12_bit_images)
    if backbone == "llava":
        save_merged(reloaded.backbone, tmp_path / "merged")
        assert_applies_12_bit_scale(VQAModel.from_pretrained(tmp_path / "merged"), rows_of_12_bit_images)
        continued_trainer = runs.create_trainer(
            {"model_name_or_path": str(tmp_path / "run")}, tmp_path / "next", rows_of_12_bit_images[:1]
        )
        assert continued_trainer.model.backbone.pixel_scale == PIXEL_SCALE_12_BIT


def test_trainer_opens_each_8_bit_image_once_and_fits_no_scale(tmp_path, monkeypatch):
    rows = [create_row(tmp_path / f"{color}.png", Image.new("RGB", (8, 8), color), color) for color in ("red", "blue")]
    opened_paths, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened_paths.append(path) or open_image(path))
    assert "pixel_scale" not in runs.create_trainer("updn", tmp_path / "run", rows).model.backbone.get_hyperparameters()
    assert sorted(opened_paths) == sorted(row["image"] for row in rows)


def test_feature_cache_misses_after_pixel_scale_or_decoder_changes(untuned_model, rows_of_12_bit_images, monkeypatch):
    untuned_model.predict_dataset(rows_of_12_bit_images)
    untuned_model.fit_pixel_scale(rows_of_12_bit_images)
    assert_applies_12_bit_scale(untuned_model, rows_of_12_bit_images)
    encoder, path = untuned_model.backbone.image_encoder, rows_of_12_bit_images[0]["image"]
    assert "features" in encoder.loader(path)["tensors"]
    monkeypatch.setattr(image_encoder, "DECODER_VERSION", decoding.DECODER_VERSION + 1)
    assert "features" not in encoder.loader(path)["tensors"]


@pytest.mark.parametrize("backbone", ["llava", "smolvlm", "qwen2_vl", "qwen_vl", "blip", "blip2_opt", "updn", "detr"])
def test_image_encoder_encodes_every_shape_within_aspect_ratio_limit(backbone):
    options = dict(tiny.get_model_options("updn" if backbone == "detr" else backbone))
    if backbone == "detr":
        options["feature_model"] = tiny.get_model_options("detr")["model_name_or_path"]
    name, device = options.pop("model_name_or_path"), torch.device("cpu")
    loaded_backbone = ModelSource.identify(name, BackboneOptions(**options)).load(device)
    encoder, limit = loaded_backbone.image_encoder, loaded_backbone.max_aspect_ratio
    for size in [(1, 1), (3, 3), (1, limit), (limit, 1), (3 * limit, 3)]:
        (encoded,) = encoder.encode([encoder.loader(Image.new("RGB", size, "red"))], device)
        assert encoded["features"].isfinite().all()
    with pytest.raises(UserError, match=f"aspect ratio limit is {limit}"):
        encoder.loader(Image.new("RGB", (1, limit + 1)))


@pytest.mark.parametrize("command", ["prepare", "train", "predict", "evaluate"])
def test_command_names_or_skips_image_beyond_processor_limit(command, tmp_path, caplog):
    sizes = {"first.png": (32, 32), "strip.png": (2050, 9), "last.png": (40, 32)}
    rows = [create_row(tmp_path / name, Image.new("RGB", size)) for name, size in sizes.items()]
    (dataset := tmp_path / "questions.json").write_text(json.dumps(rows))
    train_arguments = ["train", *runs.format_flags({"output_dir": tmp_path / "run", "max_steps": 1, **runs.QUIET})]
    arguments = {"prepare": [*train_arguments, "--prepare_only"], "train": train_arguments}.get(
        command, [command, f"--output={tmp_path / 'output.json'}"]
    )
    arguments += runs.format_flags(tiny.get_model_options("qwen2_5_vl") | {"dataset": dataset, "max_new_tokens": 2})
    with pytest.raises(SystemExit, match=r"(?s)strip\.png is 2,050 x 9 pixels.*--skip_invalid"):
        main(arguments)
    main([*arguments, "--skip_invalid"])
    assert "Skipping 1 of 3 questions" in caplog.text


@contextmanager
def limit_added_memory(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("size", "question", "message"),
    [((1, 200_000), QUESTION, r"a\.png is 1 x 200,000 pixels"), ((8, 8), "Is it? " * 150_000, "limit is 10,000")],
    ids=["thin image", "long question"],
)
def test_predict_raises_on_oversized_input_within_memory_limit(untuned_model, size, question, message, tmp_path):
    path = Path(create_row(tmp_path / "a.png", Image.new("L", size))["image"])
    with limit_added_memory(500 << 20):
        with pytest.raises(UserError, match=message):
            untuned_model.predict(path, question)
        with pytest.raises(UserError, match=message):
            untuned_model.predict_dataset([{"image": path, "question": question}])


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_command_preserves_brightness_order_of_high_bit_depth_images_for_untuned_model(command, tmp_path, monkeypatch):
    for level in (250, 1100, 4000):
        Image.fromarray(np.full((8, 8), level, np.uint16)).save(tmp_path / f"{level}.png")
    (tmp_path / "data.csv").write_text("image,question,answer\n250.png,Dark?,yes\n1100.png,Dark?,no\n4000.png,Dark?,no")
    levels, load_image = set(), image_encoder.load_image

    def record_level(*arguments):
        levels.add((image := load_image(*arguments)).getpixel((0, 0))[0])
        return image

    monkeypatch.setattr(image_encoder, "load_image", record_level)
    options = tiny.get_model_options("llava") | {
        "dataset": tmp_path / "data.csv",
        "output": tmp_path / "output.json",
        "cache_features": False,
    }
    main([command, *runs.format_flags(options)])
    assert levels == {16, 68, 249}
