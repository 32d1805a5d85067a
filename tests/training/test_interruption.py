import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

import runs
import stalls
import tiny
from hf_debias.serialization.checkpoint_files import is_checkpoint_complete
from hf_debias.training.checkpointing import interruption

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("task", "step", "settings"),
    [
        ("loss", 0, {}),
        ("backward", 3, {}),
        ("answer", 4, {}),
        ("eval_loss", 2, {}),
        ("answer", 6, {"eval_strategy": "epoch", "max_steps": 7}),
        ("uncertainty", 3, {"curriculum": True, "curriculum_warmup": 0.5, "curriculum_stages": 2}),
        pytest.param("answer", 6, {}, marks=pytest.mark.slow),
        pytest.param(
            "pathways",
            6,
            {"backbone": "updn", "method_settings": {"fit_gates": True}, "save_strategy": "no"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_train_saves_last_completed_step_when_signal_arrives_in_long_task(task, step, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(interruption, "ABORT_DELAY_SECONDS", 0.01)
    settings, data = stalls.SETTINGS | settings, (runs.get_scenes()["train"], runs.get_scenes()["test"])
    backbone = settings.pop("backbone", "llava")
    settings |= tiny.get_model_options(backbone) | ({"lora_dropout": 0.3} if backbone == "llava" else {})
    expected = runs.train_model(settings, tmp_path / "uninterrupted", *data)

    names = stalls.train_until_stopped(settings, tmp_path / "run", stalls.StallCallback(task, step), *data)
    assert names[-1] == f"checkpoint-{step}"
    state = json.loads((tmp_path / "run" / names[-1] / "trainer_state.json").read_text())
    assert task not in ("answer", "eval_loss") or not any(
        row["step"] == step and "eval_n" in row for row in state["log_history"]
    )

    resumed = runs.train_model(settings, tmp_path / "run", *data, resume_from_checkpoint="true")
    assert_equal(runs.get_trained_weights(resumed.model), runs.get_trained_weights(expected.model))
    assert resumed.history == expected.history
    assert resumed.state.best_global_step == expected.state.best_global_step


def test_loader_workers_keep_running_when_another_process_signals_them(tmp_path):
    existing_processes = set(multiprocessing.active_children())

    class SignalWorkers(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                (worker,) = set(multiprocessing.active_children()) - existing_processes
                subprocess.run(["sh", "-c", f"kill -INT {worker.pid}; kill -TERM {worker.pid}"], check=True)

    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    trainer = runs.train_model("updn", tmp_path, callbacks=[SignalWorkers()], **workers, **stalls.SETTINGS)
    assert trainer.state.global_step == 6


def signal_launcher(directory, process_count, signal_number, *worker_arguments):
    """Signal the launcher during the run's fourth step, and return the run's settings."""
    settings = tiny.get_model_options("updn") | stalls.SETTINGS
    (directory / "settings.json").write_text(json.dumps(settings))
    config = runs.ROOT / "accelerate_configs" / ("2_cpu_processes.yaml" if process_count == 2 else "single_gpu.yaml")
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config, "--mixed_precision", "no"]
    command += ["--main_process_port", str(runs.find_free_port()), Path(__file__).with_name("interrupted_worker.py")]
    environment = os.environ | {"PYTHONPATH": runs.PYTHON_PATH, "GLOO_SOCKET_IFNAME": "lo"}
    log_path, deadline = directory / "launcher.log", time.monotonic() + 1500
    with log_path.open("w") as log:
        command += [directory, *worker_arguments]
        launcher = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        while len(list(directory.glob("stalled-*"))) < process_count:
            assert launcher.poll() is None and time.monotonic() < deadline, log_path.read_text()[-12000:]
            time.sleep(0.1)
    finally:
        if launcher.poll() is None:  # a terminal sends Ctrl-C to the entire process group
            (os.killpg if signal_number == signal.SIGINT else os.kill)(launcher.pid, signal_number)
    assert launcher.wait() == 128 + signal_number
    assert is_checkpoint_complete(directory / "signaled" / "checkpoint-3"), log_path.read_text()[-12000:]
    return settings


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_launcher_leaves_checkpoint_when_step_exceeds_its_timeout(signal_number, tmp_path):
    settings = signal_launcher(tmp_path, 1, signal_number)
    resumed = runs.train_model(settings, tmp_path / "signaled", resume_from_checkpoint="true")
    assert_equal(
        runs.get_trained_weights(resumed.model),
        runs.get_trained_weights(runs.train_model(settings, tmp_path / "uninterrupted").model),
    )


@pytest.fixture(scope="module")
def two_process_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("launch")
    signal_launcher(directory, 2, signal.SIGTERM, "--all")
    return directory


def test_two_processes_save_same_step_and_resume_exactly_when_signaled(two_process_directory):
    assert (two_process_directory / "signaled" / "checkpoint-3" / "rng_state_1.pth").exists()
    for rank in range(2):
        expected = load_file(two_process_directory / f"uninterrupted-{rank}.safetensors")
        for task in ("loss", "answer"):
            assert_equal(load_file(two_process_directory / f"{task}-{rank}.safetensors"), expected)


def test_two_processes_ignore_ddp_timeout_and_propagate_error_when_checking_data(two_process_directory):
    assert (two_process_directory / "error-0.txt").read_text() == "Row 7 has no image."
    assert (two_process_directory / "error-1.txt").read_text() == "Process 0 failed: Row 7 has no image."


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_two_processes_save_checkpoint_when_signaled_with_default_start_method(signal_number, tmp_path):
    signal_launcher(tmp_path, 2, signal_number)
