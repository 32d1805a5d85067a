"""Short training runs on tiny models, and the grid of cases that the equalities are tested on."""

import atexit
import gc
import itertools
import json
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image

import tiny
from hf_debias import DebiasConfig, DebiasTrainer
from hf_debias.data import get_column
from hf_debias.data.benchmarks.synthetic_scenes import load_scenes
from hf_debias.data.examples import VQAExample
from hf_debias.objectives import METHODS

ROOT = Path(__file__).parents[1]
# Subprocesses import this checkout, even where another copy of the package is installed.
PYTHON_PATH = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
# Adam would magnify the rounding in gradients that are nearly zero.
COMPARABLE = {"optim": "sgd", "learning_rate": 0.05, "disable_dropout": True}
QUIET = {"disable_tqdm": True, "use_cpu": True, "bf16": False}


@cache
def get_scenes():
    """About twenty training questions: three steps an epoch, the last one short."""
    splits = load_scenes(train_images=8, test_images=3)
    splits["train"] = splits["train"].select(range(21))
    return splits


def create_ragged_groups(directory):
    """Three images of different sizes, with different numbers of questions and answers of different lengths."""
    answers_by_size = {
        (64, 32): {"Is there a star?": "yes", "What color is the circle, or the square?": "dark purple", "How?": "2"},
        (32, 48): {"How many objects are there?": "3"},
        (150, 90): {"What color is the star?": "red blue", "What color is the hexagon?": "green"},
    }
    groups = []
    for (size, answers), image in zip(
        answers_by_size.items(), sorted(set(get_column(get_scenes()["train"], "image"))), strict=False
    ):
        Image.open(image).resize(size).save(path := str(directory / f"{len(groups)}.png"))
        groups.append([VQAExample(path, text, answer=answer) for text, answer in answers.items()])
    return groups


@cache
def freeze_imported_objects(module_count):
    """Every run begins with a full garbage collection, which would traverse all the libraries' objects.

    Libraries import lazily, so this runs again whenever `module_count` has changed.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules report their frozen objects as leaks


def create_trainer(backbone, directory, train=None, validation=None, callbacks=None, **settings):
    freeze_imported_objects(len(sys.modules))
    settings = {
        **QUIET,
        "per_device_train_batch_size": 8,
        "num_train_epochs": 2,
        "warmup_steps": 0,
        "validation_fraction": 0,
        "save_strategy": "no",
        **(backbone if isinstance(backbone, dict) else tiny.get_model_options(backbone)),
        **settings,
    }
    model = settings.pop("model_name_or_path")
    if isinstance(model, str) and (Path(model) / "config.json").exists():
        settings.setdefault("lora_r", 4)
    config = DebiasConfig(str(directory), **settings)
    return DebiasTrainer(
        model, config, get_scenes()["train"] if train is None else train, validation, callbacks=callbacks
    )


def train_model(*args, **settings):
    trainer = create_trainer(*args, **settings)
    trainer.train()
    return trainer


def get_trained_weights(model):
    """Return a copy of all tensors that training changes."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    weights |= dict(model.objective.named_buffers())
    return {name: value.detach().clone() for name, value in weights.items()}


def randomize_lora_weights(model):
    """A new adapter does nothing, which would hide half of its gradients."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)


def assert_same_answers(actual, expected):
    assert [row["answer"] for row in actual] == [row["answer"] for row in expected]
    assert [row["confidence"] for row in actual] == pytest.approx([row["confidence"] for row in expected], rel=2e-3)


def write_jsonl(table, path):
    names = ("image", "question", "answers")
    rows = zip(*(get_column(table, name) for name in names), strict=True)
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    return path


def format_flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def run_python(*arguments, cwd=None, exit_code=0, **environment):
    environment = os.environ | {"PYTHONPATH": PYTHON_PATH, "GLOO_SOCKET_IFNAME": "lo"} | environment
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True, timeout=1500
    )
    assert process.returncode == exit_code, process.stdout[-2000:] + process.stderr[-12000:]
    return process


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def launch_two_processes(*arguments, config="2_cpu_processes"):
    config, port = ROOT / "accelerate_configs" / f"{config}.yaml", find_free_port()
    return run_python(
        "-m", "accelerate.commands.launch", "--config_file", config, "--main_process_port", port, *arguments
    )


def is_method_supported(backbone, method):
    backbone_type = "generator" if backbone in tiny.GENERATORS else "classifier"
    return any(backbone_type in variant.backbone_types for variant in METHODS[method])


def is_quick(backbone, method, curriculum):
    """Every backbone with AUGI, every method on a generator and a classifier, and the curriculum on those two."""
    main_backbone, main_method = backbone in ("llava", "updn"), method == "augi" and backbone not in tiny.VARIANTS
    return main_backbone and main_method if curriculum else main_backbone or main_method


def list_cases(quick, methods=METHODS):
    cases = itertools.product(tiny.BACKBONES, methods, (False, True))
    return [case for case in cases if is_method_supported(*case[:2]) and is_quick(*case) == quick]


def list_case_groups(*, without=()):
    """The grid in a few parts, for tests that start a process: the quick cases, then the rest method by method."""
    methods = [method for method in METHODS if method not in without]
    slow_groups = [pytest.param(list_cases(False, [method]), id=method, marks=pytest.mark.slow) for method in methods]
    return [pytest.param(list_cases(True, methods), id="quick"), *slow_groups]


def list_case_parameters(*, with_curriculum=True, without=()):
    return [
        pytest.param(*case[: 2 + with_curriculum], marks=() if quick else pytest.mark.slow)
        for quick in (True, False)
        for case in list_cases(quick)
        if case[1] not in without and (with_curriculum or not case[2])
    ]


# These have a loss over the pairs in a batch, so it depends on how a step is partitioned.
PAIRWISE = ("rmlvqa",)
TWO_PROCESS_RUN = {"num_train_epochs": 2, "eval_steps": 6, "load_best_model_at_end": False}
