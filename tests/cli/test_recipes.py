import json
import runpy
import shlex
import sys
from types import SimpleNamespace

import pytest

import runs
import tiny
from hf_debias.backbones import source
from hf_debias.cli import train
from hf_debias.cli.arguments.train import parse_train_arguments
from hf_debias.cli.support import cpu_threads, memory_check

RECIPES = sorted(path.name for path in (runs.ROOT / "recipes").glob("*.py"))
# A recipe's name starts with that of its tiny model, except for these.
BACKBONE_BY_RECIPE = {"blip2_augi.py": "blip2_t5", "llava_augi_24gb.py": "llava"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["recipe.py"])


@pytest.fixture
def trainers(monkeypatch):
    """Make `DebiasTrainer.train` record its trainer instead of training."""
    recorded_trainers = []
    monkeypatch.setattr(train.DebiasTrainer, "train", lambda trainer: recorded_trainers.append(trainer))
    return recorded_trainers


def format_model_flags(backbone, directory, **settings):
    dataset = runs.write_jsonl(runs.get_scenes()["train"], directory / "data.jsonl")
    return runs.format_flags(tiny.get_model_options(backbone) | {"dataset": dataset} | settings)


def run_recipe(name, *flags):
    sys.argv[1:] = flags
    runpy.run_path(str(runs.ROOT / "recipes" / name), run_name="__main__")


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_defaults_are_flags_of_its_method(recipe, monkeypatch):
    defaults = {}
    monkeypatch.setattr(train, "run_recipe", defaults.update)
    run_recipe(recipe)
    config, args = parse_train_arguments(runs.format_flags(defaults), {})
    assert parse_train_arguments([], defaults)[0].get_objective_settings() == config.get_objective_settings()
    assert (args.dataset, config.method) == (defaults["dataset"], defaults["method"])


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_creates_trainer_with_tiny_model_of_its_family(recipe, trainers, tmp_path, caplog):
    backbone = BACKBONE_BY_RECIPE.get(recipe, recipe.rpartition("_")[0])
    run_recipe(recipe, *format_model_flags(backbone, tmp_path))
    assert len(trainers) == 1 and "Ignoring the recipe's" not in caplog.text


@pytest.mark.parametrize(
    ("recipe", "backbone"), [("llava_augi.py", "smolvlm"), ("llava_augi.py", "updn"), ("llava_augi_24gb.py", "updn")]
)
def test_recipe_trains_model_of_another_family(recipe, backbone, tmp_path):
    run_recipe(recipe, *format_model_flags(backbone, tmp_path, max_steps=1, validation_fraction=0))
    assert json.loads((tmp_path / "llava-augi/hf_debias.json").read_text())["method"] == "augi"


def test_run_recipe_drops_inapplicable_default_but_rejects_same_flag(trainers, tmp_path):
    defaults = {"model_name_or_path": "me/qwen", "model_revision": "v1", "max_pixels": 999, "lora_r": 3}
    sys.argv[1:] = format_model_flags("llava", tmp_path)
    train.run_recipe(**defaults)
    assert [getattr(trainers[0].args, name) for name in ("model_revision", "max_pixels", "lora_r")] == [None, None, 3]
    sys.argv.append("--max_pixels=999")
    with pytest.raises(SystemExit, match="--max_pixels does not apply"):
        train.run_recipe(**defaults)


@pytest.mark.parametrize(("backbone", "expected"), [("blip", "classifier"), ("llava", "generator")])
def test_run_recipe_applies_as_classifier_only_to_family_with_classifier(backbone, expected, trainers, tmp_path):
    sys.argv[1:] = format_model_flags(backbone, tmp_path)
    train.run_recipe(model_name_or_path="me/blip", as_classifier=True)
    assert trainers[0].vqa_model.backbone.kind == expected


def test_recipe_identifies_model_once(trainers, tmp_path, monkeypatch):
    references, read_config = [], source._read_config
    monkeypatch.setattr(source, "_read_config", lambda *args: references.append(args[0]) or read_config(*args))
    run_recipe("llava_augi.py", *format_model_flags("llava", tmp_path))
    assert len(references) == 1


def test_recipe_suggests_valid_flag_for_unknown_flag():
    with pytest.raises(SystemExit, match=r"Did you mean --learning_rate\?"):
        run_recipe("llava_augi.py", "--learning_rte=1")


def test_recipe_help_shows_its_defaults_and_main_flags_first(capsys):
    with pytest.raises(SystemExit):
        run_recipe("llava_augi.py", "--help")
    help_text = " ".join(capsys.readouterr().out.split())
    assert "lora_r=16" in help_text and "main flags: --model_name_or_path" in help_text


def test_recipe_prefers_flags_to_config_file_to_defaults(tmp_path):
    dataset = runs.write_jsonl(runs.get_scenes()["train"], tmp_path / "data.jsonl")
    (config_path := tmp_path / "run.yaml").write_text(
        "\ufeffmethod: lpf\nlpf_gamma: 2\nlora_r: 3\nmax_steps: 5\n"
        f"learning_rate: 1e-3\nsave_strategy: no\ndataset: {dataset}\n"
    )
    settings = {"config": config_path, "max_steps": 2, "output_dir": tmp_path / "run"}
    run_recipe("llava_augi.py", *runs.format_flags(tiny.get_model_options("llava") | settings))
    assert json.loads((tmp_path / "run/hf_debias.json").read_text())["settings"]["lpf_gamma"] == 2
    assert json.loads((tmp_path / "run/adapter_config.json").read_text())["r"] == 3
    assert json.loads((tmp_path / "run/trainer_state.json").read_text())["global_step"] == 2
    assert not list(tmp_path.glob("run/checkpoint-*"))


def test_recipe_suggests_valid_command_when_model_exceeds_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(memory_check, "get_total_memory", lambda device: 16e9)
    with pytest.raises(SystemExit, match="needs at least 34 GB, and this machine has 16 GB and no GPU") as error:
        run_recipe("llava_augi.py", "--use_cpu", "--pad_to_square", "true", "--lora_r", "4", "--model_revision=v1")
    command = shlex.split(str(error.value.code).splitlines()[-1])
    assert command[:3] == ["accelerate", "launch", str(runs.ROOT / "recipes/llava_augi.py")]
    args = parse_train_arguments(command[3:], {})[1]
    assert (args.model_name_or_path, args.dataset) == (memory_check.SMALL_MODEL, "scenes")
    assert (args.pad_to_square, args.model_revision, args.lora_r) == (None, None, 4)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("environment", "flags", "expected"),
    [({}, [], [6]), ({"OMP_NUM_THREADS": "1"}, [], []), ({}, ["--num_cpu_threads_per_process=1"], [])],
)
def test_use_all_cores_overrides_only_default_of_launcher(environment, flags, expected, monkeypatch):
    for name, value in {"OMP_NUM_THREADS": "1", "ACCELERATE_MIXED_PRECISION": "no", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    launcher, thread_counts = SimpleNamespace(environ=lambda: environment, cmdline=lambda: flags), []
    monkeypatch.setattr(cpu_threads.psutil, "Process", lambda process_id: launcher)
    monkeypatch.setattr(cpu_threads.os, "process_cpu_count", lambda: 12)
    monkeypatch.setattr(cpu_threads.torch, "set_num_threads", thread_counts.append)
    cpu_threads.use_all_cores()
    assert thread_counts == expected
