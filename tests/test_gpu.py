"""Run by `make test-gpu`. The other tests compare code paths on a CPU; these compare GPU results with CPU results."""

import json

import pytest
import torch

import runs
import tiny
from hf_debias import VQAModel
from hf_debias.cli import main

pytestmark = pytest.mark.gpu

GPU = "cuda"
GPU_SETTINGS = {"use_cpu": False, "bf16": None}
CASES = [*runs.list_cases(quick=True), *(case for case in runs.list_cases(False, ["bayesvqa"]) if not case[2])]
# In bf16 only SFT is compared: rounding flips the comparisons in the other losses, which changes their gradients.
GRADIENT_CASES = [(*case[:2], False) for case in CASES if not case[2]] + [
    (name, "sft", True) for name in tiny.BACKBONES
]


def predict_first_token_confidences(backbone, directory, **options):
    """Return first-token confidences. With random weights, rounding makes longer answers diverge."""
    options |= {"max_new_tokens": 1} if backbone in tiny.GENERATORS else {}
    model = VQAModel.from_pretrained(directory, **options)
    return [row["confidence"] for row in model.predict_dataset(runs.get_scenes()["test"])]


def compute_loss_and_gradient(trainer):
    model = trainer.model.eval()
    batch = trainer.collator(
        model.create_planner().group_by_image(trainer.train_examples), model.objective.needs, step=3, progress=0.9
    )
    with torch.autocast(model.backbone.device.type, enabled=trainer.args.bf16, dtype=torch.bfloat16):
        loss = sum(term.mean() for term in model(batch)[0].values())
    gradients = torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()


@pytest.mark.parametrize(("backbone", "method", "bf16"), GRADIENT_CASES)
def test_gpu_gradient_with_shared_images_matches_cpu_gradient_without_sharing(backbone, method, bf16, tmp_path):
    tolerance = 0.1 if bf16 else 0.005
    cpu_trainer = runs.create_trainer(backbone, tmp_path, method=method, share_images=False)
    trainable_weights = runs.get_trained_weights(runs.randomize_lora_weights(cpu_trainer.model))
    expected_loss, expected_gradient = compute_loss_and_gradient(cpu_trainer)

    gpu_trainer = runs.create_trainer(backbone, tmp_path, method=method, use_cpu=False, bf16=bf16)
    gpu_trainer.model.load_state_dict(trainable_weights, strict=False)
    loss, gradient = compute_loss_and_gradient(gpu_trainer)
    assert gpu_trainer.model.backbone.device.type == GPU
    assert loss == pytest.approx(expected_loss, rel=tolerance / 5)
    assert (gradient - expected_gradient).norm() / expected_gradient.norm() < tolerance


@pytest.mark.parametrize(("backbone", "method", "curriculum"), CASES)
def test_default_run_uses_bf16_resumes_and_loads_on_gpu_and_cpu(backbone, method, curriculum, tmp_path):
    settings = GPU_SETTINGS | {"method": method, "curriculum": curriculum, "validation": runs.get_scenes()["test"]}
    settings |= {"save_strategy": "steps", "save_steps": 3, "load_best_model_at_end": False}
    uninterrupted_trainer = runs.train_model(backbone, tmp_path / "uninterrupted", **settings)
    assert uninterrupted_trainer.args.bf16 and uninterrupted_trainer.model.backbone.device.type == GPU
    assert all(weight.isfinite().all() for weight in runs.get_trained_weights(uninterrupted_trainer.model).values())

    resumed_trainer = runs.create_trainer(backbone, tmp_path / "resumed", **settings)
    resumed_trainer.train(tmp_path / "uninterrupted" / "checkpoint-3")
    torch.testing.assert_close(
        runs.get_trained_weights(resumed_trainer.model),
        runs.get_trained_weights(uninterrupted_trainer.model),
        rtol=0,
        atol=1e-4,
    )

    gpu_confidences, cpu_confidences = (
        predict_first_token_confidences(backbone, tmp_path / "uninterrupted", device=device) for device in (GPU, "cpu")
    )
    assert gpu_confidences == pytest.approx(cpu_confidences, rel=0.3)


@pytest.mark.parametrize("backbone", tiny.PRETRAINED)
@pytest.mark.parametrize(
    "settings",
    [{"dataloader_num_workers": 2}, {"fp16": True}, {"load_in_4bit": True}],
    ids=["workers", "fp16", "nf4"],
)
def test_training_loss_decreases(backbone, settings, tmp_path):
    settings = GPU_SETTINGS | settings | {"learning_rate": 0.01, "num_train_epochs": 4, "logging_steps": 6}
    trainer = runs.train_model(
        backbone, tmp_path, validation=runs.get_scenes()["test"], disable_dropout=True, **settings
    )
    first_loss, second_loss = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert second_loss < first_loss
    assert predict_first_token_confidences(backbone, tmp_path) == pytest.approx(
        predict_first_token_confidences(backbone, tmp_path, dtype="float32"), rel=0.3
    )


@pytest.mark.parametrize("config", ["single_gpu", "2xa6000", "fsdp2"])
def test_24gb_recipe_trains_adapter_that_predicts_and_merges(config, tmp_path):
    dataset_path = runs.write_jsonl(runs.get_scenes()["train"], tmp_path / "data.jsonl")
    launcher_arguments = ["--config_file", runs.ROOT / "accelerate_configs" / f"{config}.yaml", "--num_processes", 1]
    launcher_arguments += ["--main_process_port", runs.find_free_port(), runs.ROOT / "recipes" / "llava_augi_24gb.py"]
    flags = runs.format_flags(
        tiny.get_model_options("llava") | {"dataset": dataset_path, "output_dir": tmp_path / "run"}
    )
    result = runs.run_python("-m", "accelerate.commands.launch", *launcher_arguments, *flags)
    assert f"Running one process on {GPU}{' with FSDP' * (config == 'fsdp2')}." in result.stderr

    model_flags = [f"--model_name_or_path={tmp_path}/run", f"--dataset={dataset_path}"]
    main(["predict", *model_flags, f"--output={tmp_path}/answers.json"])
    assert len(json.loads((tmp_path / "answers.json").read_text())) == 21
    main(["merge", *model_flags, f"--output_dir={tmp_path}/merged"])
    assert predict_first_token_confidences("llava", tmp_path / "merged") == pytest.approx(
        predict_first_token_confidences("llava", tmp_path / "run"), rel=0.3
    )
