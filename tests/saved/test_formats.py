"""The saved files of every format version still load, and reproduce their recorded answers."""

import json
import shutil
from pathlib import Path

import pytest

import runs
from hf_debias import VQAModel, load_vqa
from hf_debias.cli import main
from hf_debias.serialization.manifest import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def recorded_runs(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "saved"))
    return json.loads(Path("expected.json").read_text())


def predict_answers(directory, **options):
    return VQAModel.from_pretrained(directory, **options).predict_dataset(load_vqa("questions.json")["train"])


@pytest.mark.parametrize("model_name", ["generator", "pretrained-classifier", "small-classifier"])
def test_saved_model_reproduces_recorded_answers(model_name, recorded_runs):
    runs.assert_same_answers(predict_answers(model_name), recorded_runs[model_name]["answers"])


def test_train_resumes_from_saved_checkpoint(recorded_runs):
    flags = [*recorded_runs["generator"]["flags"], "--output_dir=resumed"]
    with pytest.raises(SystemExit, match="offset_prior was blind"):
        main(["train", *flags, "--resume_from_checkpoint=generator/checkpoint-1"])
    with pytest.raises(SystemExit, match="another run: reweighting was 0.0, is 0.5. Restore"):
        main(["train", *flags, "--offset_prior=blind", "--resume_from_checkpoint=generator/checkpoint-1"])
    flags += ["--offset_prior=blind", "--reweighting=0"]  # the changelog's upgrade step
    main(["train", *flags, "--resume_from_checkpoint=generator/checkpoint-1"])
    assert not Path("resumed/checkpoint-1").exists()
    runs.assert_same_answers(predict_answers("resumed"), recorded_runs["generator"]["answers"])


def test_saved_feature_store_replaces_image_files(recorded_runs):
    for image_path in Path().glob("*.png"):
        image_path.unlink()
    answers = predict_answers("small-classifier", features="regions")
    runs.assert_same_answers(answers, recorded_runs["small-classifier"]["answers"])
