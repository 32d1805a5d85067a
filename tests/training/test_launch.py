import json
import logging
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from torch.distributed.checkpoint import FileSystemReader

import runs
import tiny
from hf_debias import VQAModel
from hf_debias.errors import UserError
from hf_debias.features.image_encoder import EncodingStatistics
from hf_debias.training.runtime_estimate import TIMED_STEPS, RuntimeEstimateCallback

CONFIGS = {
    "single_gpu": ("NO", 1),
    "2xa6000": ("MULTI_GPU", 2),
    "2_cpu_processes": ("MULTI_GPU", 2),
    "fsdp2": ("FSDP", 2),
    "deepspeed_zero2": ("DEEPSPEED", 2),
    "multi_node": ("MULTI_GPU", 16),
}


def test_accelerate_parses_every_launch_config():
    configs = {path.stem: load_config_from_file(str(path)) for path in (runs.ROOT / "accelerate_configs").iterdir()}
    assert {name: (config.distributed_type.value, config.num_processes) for name, config in configs.items()} == CONFIGS


def test_trainer_raises_when_accelerate_disables_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(UserError, match="FSDP needs GPUs"):
        runs.create_trainer("llava", tmp_path)


def load_trained_weights(directory):
    state = VQAModel.from_pretrained(directory, device="cpu").state_dict()
    return {name: value for name, value in state.items() if "lora_" in name or name.startswith("objective.")}


def assert_checkpoint_has_only_trained_weights(checkpoint):
    names = FileSystemReader(checkpoint / "pytorch_model_fsdp_0").read_metadata().state_dict_metadata
    assert any("lora_B" in name for name in names)
    assert not any("base_layer" in name for name in names)
    assert not (checkpoint / "pytorch_model_fsdp.bin").exists()
    assert load_trained_weights(checkpoint)


@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fsdp2_gives_same_weights_as_one_process(bf16, tmp_path):
    common_settings = tiny.get_model_options("llava") | runs.COMPARABLE | runs.TWO_PROCESS_RUN | {"bf16": bf16}
    common_settings |= {
        "optim": "adamw_torch_fused",
        "adam_epsilon": 1.0,
    }  # FSDP cannot resume an optimizer with no state
    jobs = {
        "augi": common_settings | {"method": "augi", "curriculum": True},
        "bayesvqa": common_settings | {"method": "bayesvqa"},
    }
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    worker = Path(__file__).with_name("sharded_worker.py")
    runs.launch_two_processes("--mixed_precision", "bf16" if bf16 else "no", worker, tmp_path, config="fsdp2")

    for name, settings in jobs.items():
        assert json.loads((tmp_path / f"{name}.json").read_text()) == [2, ["FSDPLlamaDecoderLayer", "FSDPVQAModel"]]
        sharded_weights = load_trained_weights(tmp_path / name)
        for variant in ("resumed", "signaled", "exported"):
            runs.assert_close(load_trained_weights(tmp_path / f"{name}-{variant}"), sharded_weights)
        runs.assert_close(
            load_trained_weights(tmp_path / f"{name}-best"), load_trained_weights(tmp_path / name / "checkpoint-4")
        )
        assert_checkpoint_has_only_trained_weights(tmp_path / name / "checkpoint-4")
        if not bf16:
            runs.train_model(settings, tmp_path / "single-process" / name, None, runs.get_scenes()["test"])
            runs.assert_close(sharded_weights, load_trained_weights(tmp_path / "single-process" / name))
        assert all(value.isfinite().all() for value in sharded_weights.values())
        assert any(value.any() for key, value in sharded_weights.items() if "lora_B" in key)


def test_runtime_estimate_counts_cached_image_once(tmp_path):
    image_encoder = runs.create_trainer("smolvlm", tmp_path, cache_features=True).model.backbone.image_encoder
    # A step takes 1 s, and encodes two images of 1 MB in 2 s each.
    statistics = EncodingStatistics(2 * TIMED_STEPS, 4.0 * TIMED_STEPS, 2_000_000 * TIMED_STEPS)
    callback = RuntimeEstimateCallback(image_encoder, image_count=statistics.image_count + 100)
    assert callback.format_estimate(5.0 * TIMED_STEPS, statistics, remaining_steps=1000, world_size=1) == (
        "About 0:20:00 of training remains, excluding validation. Cached image features will take up to 0.11 GB."
    )
    image_encoder.loader.cache.budget_bytes = 0
    assert callback.format_estimate(5.0 * TIMED_STEPS, statistics, 1000, 1).startswith("About 1:23:20")


def test_train_logs_runtime_estimate_once(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hf_debias"):
        runs.train_model("smolvlm", tmp_path, cache_features=True, per_device_train_batch_size=3, num_train_epochs=1)
    assert "Running one process on cpu." in caplog.text
    assert caplog.text.count("of training remains") == 1
