import json
import os
from pathlib import Path

import pytest
import torch

import runs
import tiny
from hf_debias import DebiasConfig, UserError, VQAModel

ZERO_2 = {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}}
AUTO = ZERO_2 | {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "gradient_clipping": "auto"}
AUTO |= dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
EXPLICIT = ZERO_2 | {"train_batch_size": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
# A large epsilon keeps Adam from magnifying rounding errors.
SETTINGS = runs.COMPARABLE | {"method": "augi", "max_steps": 4, "optim": "adamw_torch", "adam_epsilon": 1.0}
SETTINGS |= {"eval_steps": 4, "load_best_model_at_end": False}


def load_weights(directory):
    return VQAModel.from_pretrained(directory, device="cpu").state_dict()


def launch_jobs(directory, jobs, *launch_arguments):
    (directory / "jobs.json").write_text(json.dumps(jobs))
    worker = Path(__file__).with_name("deepspeed_worker.py")
    runs.launch_two_processes(*launch_arguments, worker, directory, config="deepspeed_zero2")
    for name in jobs:
        expected = load_weights(directory / name)
        torch.testing.assert_close(load_weights(directory / f"{name}-resumed"), expected, rtol=0, atol=0)


def write_config(path, values):
    path.write_text(json.dumps(values))
    return str(path)


def test_zero2_equals_one_process_and_resumes_when_configured_by_accelerate_or_file(tmp_path):
    llava, updn = tiny.get_model_options("llava") | SETTINGS, tiny.get_model_options("updn") | SETTINGS
    explicit, auto = write_config(tmp_path / "a.json", EXPLICIT), write_config(tmp_path / "b.json", AUTO)
    jobs = {
        "accelerate": llava | {"per_device_train_batch_size": 1},
        "explicit": llava | {"deepspeed": explicit, "per_device_train_batch_size": None},
        "auto": updn | {"deepspeed": auto, "per_device_train_batch_size": None, "gradient_accumulation_steps": 2},
    }
    launch_jobs(tmp_path, jobs, "--mixed_precision", "no", "--gradient_accumulation_steps", 4)

    references = {
        "accelerate": llava,
        "explicit": llava | {"max_grad_norm": 0.1},
        "auto": updn | {"per_device_train_batch_size": None},
    }
    for name, settings in references.items():
        reference = runs.train_model(settings, tmp_path / "single-process" / name, None, runs.get_scenes()["test"])
        assert json.loads((tmp_path / f"{name}.json").read_text()) == [
            2,
            2,
            reference.run_metadata["questions_per_step"],
        ]
        runs.assert_close(load_weights(tmp_path / name), load_weights(tmp_path / "single-process" / name))

    checkpoint = tmp_path / "explicit-resumed" / "checkpoint-2"
    saved_weights = torch.load(checkpoint / "global_step2" / "mp_rank_00_model_states.pt", weights_only=False)["module"]
    assert any("lora_B" in name for name in saved_weights) and not any("base_layer" in name for name in saved_weights)
    with pytest.raises(UserError, match="was saved with DeepSpeed"):
        runs.create_trainer(references["explicit"], tmp_path / "unsharded").train(checkpoint)


@pytest.mark.slow
def test_deepspeed_resumes_exactly_with_bf16_other_stages_and_deepspeed_optimizer(tmp_path):
    llava = (
        tiny.get_model_options("llava")
        | SETTINGS
        | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    )
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "eps": "auto", "torch_adam": True}}
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    jobs = {
        "bf16": llava | {"deepspeed": ZERO_2 | {"bf16": {"enabled": True}}, "bf16": None},
        "stage0": llava | {"deepspeed": {"zero_optimization": {"stage": 0}}},
        "stage1": llava | {"deepspeed": {"zero_optimization": {"stage": 1}}},
        "optimizer": llava | {"deepspeed": AUTO | {"optimizer": optimizer, "scheduler": scheduler}, "optim": None},
    }
    launch_jobs(tmp_path, jobs, "--mixed_precision", "no")
    runs.train_model(llava, tmp_path / "single-process", gradient_accumulation_steps=4)
    for name in ("stage0", "stage1"):
        runs.assert_close(load_weights(tmp_path / name), load_weights(tmp_path / "single-process"))


@pytest.mark.slow
def test_train_command_uses_deepspeed_without_launcher(tmp_path):
    settings = tiny.get_model_options("llava") | {"deepspeed": write_config(tmp_path / "ds.json", AUTO), "max_steps": 2}
    settings |= {"dataset": runs.write_jsonl(runs.get_scenes()["train"], tmp_path / "data.jsonl")}
    result = runs.run_python(
        "-m", "hf_debias", "train", *runs.format_flags(settings), f"--output_dir={tmp_path / 'run'}"
    )
    assert "one process on cpu with DEEPSPEED" in result.stderr
    assert any(value.any() for name, value in load_weights(tmp_path / "run").items() if "lora_B" in name)


@pytest.mark.parametrize(
    ("values", "arguments", "message"),
    [
        (
            {"gradient_accumulation_steps": 4},
            {"gradient_accumulation_steps": 2},
            "with `gradient_accumulation_steps=2`",
        ),
        ({"train_micro_batch_size_per_gpu": 4}, {"per_device_train_batch_size": 2}, "batch_size=2`"),
        ({"train_batch_size": 6}, {"per_device_train_batch_size": 4}, "train_batch_size=6, which is not"),
        ({"train_batch_size": "8"}, {}, "must be a positive integer"),
        ({"gradient_clipping": 0.5}, {"max_grad_norm": 1.0}, "with `max_grad_norm=1.0`"),
        ({"bf16": {"enabled": True}}, {"bf16": False}, "with `bf16=False`"),
        ({"optimizer": {"type": "AdamW"}}, {"optim": "sgd"}, "Both `optim`"),
        ({"scheduler": {"type": "WarmupLR"}}, {"lr_scheduler_type": "cosine"}, "Both `lr_scheduler_type`"),
        ({"gradient_acumulation_steps": 4}, {}, "gradient_acumulation_steps would have no effect"),
        ({"zero_optimization": {"stage": 3}}, {}, "ZeRO stage 3"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, {}, "offload_param"),
    ],
)
def test_config_raises_user_error_when_deepspeed_value_conflicts_or_is_ignored(values, arguments, message, tmp_path):
    with pytest.raises(UserError, match=message):
        DebiasConfig(str(tmp_path), deepspeed=write_config(tmp_path / "ds.json", ZERO_2 | values), **arguments)
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_config_raises_user_error_when_deepspeed_file_is_missing_or_malformed(content, tmp_path):
    if content:
        (tmp_path / "ds.json").write_text(content)
    with pytest.raises(UserError, match="is not a file|is not valid"):
        DebiasConfig(str(tmp_path), deepspeed=str(tmp_path / "ds.json"))
