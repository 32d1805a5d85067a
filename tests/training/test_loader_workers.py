import io
import multiprocessing
import os
import pickle
import resource

import psutil
import pytest
import torch
from PIL import Image
from transformers import TrainerCallback, TrainingArguments

import runs
import tiny
from hf_debias import UserError
from hf_debias.data import convert_to_table
from hf_debias.training.sampling.loader import StepLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
FORKED_WORKER = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}


@pytest.mark.parametrize("backbone", ["llava", "qwen2_vl", "blip", "updn"])
def test_workers_change_no_weight_with_default_start_method(backbone, tmp_path, monkeypatch):
    def train_weights(name, worker_count):
        monkeypatch.setenv("HF_DEBIAS_CACHE", str(tmp_path / f"{name}-cache"))
        trainer = runs.train_model(
            options, tmp_path / name, dataset, method="augi", cache_features=True, dataloader_num_workers=worker_count
        )
        return runs.get_trained_weights(trainer.model)

    options, dataset = tiny.get_model_options(backbone), runs.get_scenes()["train"]  # stored in the session's cache
    multiprocessing.set_forkserver_preload(["hf_debias.training.trainer"])  # otherwise each worker imports it
    monkeypatch.setattr(os, "fork", None)
    runs.assert_close(train_weights("workers", 2), train_weights("main-process", 0))


@pytest.mark.parametrize("backbone", tiny.BACKBONES)
def test_step_dataset_pickles_without_model_or_config(backbone, tmp_path):
    class CheckingPickler(pickle.Pickler):
        def reducer_override(self, value):
            assert not isinstance(value, torch.nn.Module | torch.nn.Parameter | TrainingArguments), type(value)
            return NotImplemented

    trainer = runs.create_trainer(backbone, tmp_path, curriculum=True)
    CheckingPickler(file := io.BytesIO()).dump(trainer.get_train_dataloader().dataset)
    assert pickle.loads(file.getvalue())[0]["question_count"] == 8


def test_train_raises_user_error_when_workers_need_unpicklable_collator(tmp_path):
    trainer = runs.create_trainer(
        "updn", tmp_path, dataloader_num_workers=1, dataloader_multiprocessing_context="spawn"
    )
    trainer.data_collator = lambda groups, collate: collate(groups)
    with pytest.raises(UserError, match="start with spawn need a picklable `data_collator`"):
        trainer.train()


@pytest.mark.parametrize(("settings", "expected_count"), [({}, 1), ({"dataloader_persistent_workers": False}, 2)])
def test_workers_start_once_for_all_epochs_unless_persistence_is_off(settings, expected_count, tmp_path):
    existing_processes, workers = set(multiprocessing.active_children()), set()

    class RecordWorkers(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            workers.update(set(multiprocessing.active_children()) - existing_processes)

    runs.train_model("updn", tmp_path, callbacks=[RecordWorkers()], **FORKED_WORKER, **settings)
    assert len(workers) == expected_count
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("is_signaled", [True, False])
def test_loader_loads_step_itself_only_when_workers_fail_after_signal(is_signaled, tmp_path, monkeypatch):
    class FailedWorkers:
        def __next__(self):
            raise RuntimeError("DataLoader worker exited unexpectedly")

    monkeypatch.setattr(StepLoader, "_start", lambda loader, _steps: setattr(loader, "_iterator", FailedWorkers()))
    trainer = runs.create_trainer("updn", tmp_path)
    trainer.interruption.received_signal = is_signaled
    steps = iter(trainer.get_train_dataloader())
    if is_signaled:
        assert next(steps)["question_count"] == 8
    else:
        pytest.raises(RuntimeError, next, steps)


def test_workers_send_step_with_more_images_than_open_file_limit(tmp_path):
    rows = [
        {"image": Image.new("RGB", (16, 16), (red, 7, 7)), "question": "Is it dark?", "answer": answer}
        for red, answer in enumerate(["yes", "no"] * 100)
    ]
    trainer = runs.create_trainer(
        "updn", tmp_path, convert_to_table(rows), per_device_train_batch_size=200, **FORKED_WORKER
    )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        assert trainer.train().global_step == 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
