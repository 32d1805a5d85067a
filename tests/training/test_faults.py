"""Signals, kills and disk errors lose no completed work."""

import errno
import json
import os
import resource
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers import TrainerCallback

import runs
import tiny
from hf_debias import DebiasTrainer, UserError, VQAModel
from hf_debias.cli import main
from hf_debias.data import convert_to_table, get_column
from hf_debias.features import cache as feature_cache
from hf_debias.outputs.atomic import write_text
from hf_debias.serialization.checkpoint_files import is_checkpoint_complete

CHECKPOINT_SETTINGS = {"method": "augi", "save_strategy": "steps", "save_steps": 2}


class SimulatedKill(BaseException):
    pass


@pytest.fixture(scope="module")
def uninterrupted_weights(tmp_path_factory):
    return runs.get_trained_weights(
        runs.train_model("llava", tmp_path_factory.mktemp("uninterrupted"), **CHECKPOINT_SETTINGS).model
    )


def resume_training(directory):
    trainer = runs.create_trainer("llava", directory, **CHECKPOINT_SETTINGS)
    trainer.train(True)
    return runs.get_trained_weights(trainer.model)


@pytest.mark.parametrize(
    ("signal_number", "exception_type"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_signal_saves_checkpoint_of_interrupted_step(signal_number, exception_type, uninterrupted_weights, tmp_path):
    class SignalCallback(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                os.kill(os.getpid(), signal_number)

    handler = signal.getsignal(signal_number)
    with pytest.raises(exception_type):
        runs.train_model("llava", tmp_path, callbacks=[SignalCallback()], **CHECKPOINT_SETTINGS)
    assert signal.getsignal(signal_number) == handler
    assert json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["global_step"] == 3
    runs.assert_close(resume_training(tmp_path), uninterrupted_weights)


@pytest.mark.parametrize("method_name", ["save_model", "write_optimizer_state", "write_rng_state"])
def test_resume_recovers_from_kill_during_checkpoint_write(method_name, uninterrupted_weights, tmp_path, monkeypatch):
    write = getattr(DebiasTrainer, method_name)

    def write_truncated(trainer, directory, **options):
        write(trainer, directory, **options)
        if trainer.state.global_step == 4:
            for file in Path(directory).iterdir():
                os.truncate(file, file.stat().st_size // 2)
            raise SimulatedKill

    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(DebiasTrainer, method_name, write_truncated)
        runs.train_model("llava", tmp_path, **CHECKPOINT_SETTINGS)
    runs.assert_close(resume_training(tmp_path), uninterrupted_weights)


@pytest.mark.parametrize("file_name", ["run.json", "adapter_model.safetensors", "optimizer.pt"])
def test_train_reports_full_disk_and_keeps_earlier_checkpoint(file_name, uninterrupted_weights, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FullDiskCallback(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                max_file_bytes = (tmp_path / "checkpoint-2" / file_name).stat().st_size - 100
                resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))

    try:
        with pytest.raises(UserError, match="checkpoint-4 failed.*disk may be full"):
            runs.train_model(
                "llava", tmp_path, callbacks=[FullDiskCallback()], save_total_limit=1, **CHECKPOINT_SETTINGS
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert is_checkpoint_complete(tmp_path / "checkpoint-2")
    runs.assert_close(resume_training(tmp_path), uninterrupted_weights)


def test_resume_recovers_from_truncated_final_model(uninterrupted_weights, tmp_path):
    runs.train_model("llava", tmp_path, **CHECKPOINT_SETTINGS)
    os.truncate(tmp_path / "adapter_model.safetensors", 100)
    resume_training(tmp_path)
    runs.assert_close(
        runs.get_trained_weights(runs.create_trainer({"model_name_or_path": tmp_path}, tmp_path / "continued").model),
        {name: value for name, value in uninterrupted_weights.items() if name.startswith("backbone.")},
    )


@pytest.fixture
def caching_model(tmp_path, monkeypatch):
    options, dataset = tiny.get_model_options("smolvlm"), runs.get_scenes()["train"]  # stored in the session's cache
    monkeypatch.setenv("HF_DEBIAS_CACHE", str(tmp_path / "cache"))
    return runs.create_trainer(options, tmp_path / "run", dataset, cache_features=True).model


def test_feature_cache_recomputes_truncated_entries(caching_model, tmp_path):
    answers = caching_model.predict_dataset(runs.get_scenes()["test"])
    sizes = {file: file.stat().st_size for file in (tmp_path / "cache").rglob("*.safetensors")}
    for file, retained_bytes in zip(sizes, (0, 50, -1), strict=True):
        file.write_bytes(file.read_bytes()[:retained_bytes])
    runs.assert_same_answers(caching_model.predict_dataset(runs.get_scenes()["test"]), answers)
    assert {file: file.stat().st_size for file in sizes} == sizes


def test_feature_cache_stops_writing_without_error_when_disk_is_full(caching_model, tmp_path, monkeypatch, caplog):
    def raise_disk_full(_tensors):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(feature_cache, "save", raise_disk_full)
    assert len(caching_model.predict_dataset(runs.get_scenes()["test"])) == 30
    assert caplog.text.count("No space left on device") == 1
    assert not [path for path in (tmp_path / "cache" / "features").rglob("*") if path.is_file()]


def test_feature_cache_supports_two_concurrent_writers(caching_model, tmp_path, monkeypatch):
    table, second_model = (
        runs.get_scenes()["test"],
        runs.create_trainer("smolvlm", tmp_path / "other", cache_features=True).model,
    )
    barrier, rename, renamed_paths = threading.Barrier(2, timeout=60), Path.replace, []

    def rename_after_barrier(temporary_path, path):
        if path.is_relative_to(tmp_path / "cache" / "features"):
            barrier.wait()
            renamed_paths.append(path)
        return rename(temporary_path, path)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(Path, "replace", rename_after_barrier)
        first, second = pool.map(lambda model: model.predict_dataset(table), [caching_model, second_model])
    entries = list((tmp_path / "cache" / "features").rglob("*.*"))
    assert [path.suffix for path in entries] == [".safetensors"] * 3
    assert sorted(renamed_paths) == sorted(entries * 2)
    runs.assert_same_answers(second, first)
    runs.assert_same_answers(caching_model.predict_dataset(table), first)
    assert caching_model.backbone.image_encoder.statistics.image_count == 3


def test_feature_cache_misses_when_image_file_changes(caching_model, tmp_path):
    first, second, _ = dict.fromkeys(get_column(runs.get_scenes()["test"], "image"))

    def predict_image(image):
        return caching_model.predict_dataset(convert_to_table([{"image": str(image), "question": "Is there a star?"}]))[
            0
        ]

    for original in (first, second):
        shutil.copy(original, tmp_path / "photo.png")
        assert predict_image(tmp_path / "photo.png") == predict_image(original)
    assert predict_image(first) != predict_image(second)


@pytest.mark.parametrize("is_retrained", [False, True])
def test_predict_command_resumes_after_kill_unless_model_changed(is_retrained, tmp_path, monkeypatch):
    runs.train_model("llava", tmp_path / "run", max_steps=1)
    data, output = runs.write_jsonl(runs.get_scenes()["test"], tmp_path / "data.jsonl"), tmp_path / "answers.json"
    flags = {"model_name_or_path": tmp_path / "run", "dataset": data, "output": output, "share_images": False}
    command = ["predict", *runs.format_flags(flags | {"max_batch_tokens": 1}), "--details"]
    answer_micro_batches, batches = VQAModel.answer_micro_batches, []

    def raise_on_eleventh_call(model, rows):
        batches.append(rows)
        if len(batches) == 11:
            raise SimulatedKill
        return answer_micro_batches(model, rows)

    with monkeypatch.context() as patch:
        patch.setattr(VQAModel, "answer_micro_batches", raise_on_eleventh_call)
        with pytest.raises(SimulatedKill):
            main(command)
        partial_predictions_path = tmp_path / "answers.json.partial"
        os.truncate(partial_predictions_path, partial_predictions_path.stat().st_size - 5)
        if is_retrained:
            runs.train_model("llava", tmp_path / "run", max_steps=1, learning_rate=0.1, overwrite_output_dir=True)
            del batches[11:]  # training checks its outputs
        main(command)
    assert len(batches) - 11 == (30 if is_retrained else 21)
    assert not partial_predictions_path.exists()
    expected = VQAModel.from_pretrained(tmp_path / "run").predict_dataset(runs.get_scenes()["test"])
    runs.assert_same_answers(json.loads(output.read_text()), expected)


def test_write_text_keeps_earlier_file_when_write_fails(tmp_path):
    path, limits = write_text(tmp_path / "scores.json", "earlier"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError):
            write_text(path, "later" * 100_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"scores.json": "earlier"}


def test_write_text_writes_through_symlink_and_pipe(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_text(tmp_path / "link", "text")
    assert (tmp_path / "target").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(tmp_path / "pipe", "text")
        assert reader.read() == "text"
