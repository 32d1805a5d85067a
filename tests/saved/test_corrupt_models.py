import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

import runs
import tiny
from hf_debias import DebiasConfig, DebiasTrainer, UserError, VQAModel

FILES_BY_BACKBONE = {
    "llava": ["adapter_model.safetensors", "debias_heads.safetensors", "adapter_config.json", "hf_debias.json"],
    "lxmert": ["classifier.safetensors", "answers.json"],
    "updn": ["model.safetensors", "words.json"],
}
WEIGHT_CORRUPTIONS = {
    "missing": lambda weights: dict(list(weights.items())[1:]),
    "extra": lambda weights: weights | {"unexpected": torch.zeros(1)},
    "reshaped": lambda weights: weights | {min(weights): torch.zeros(7, 7, 7)},
}


@pytest.mark.parametrize("backbone", FILES_BY_BACKBONE)
def test_from_pretrained_names_truncated_or_mismatched_file(backbone, tmp_path):
    runs.train_model(backbone, tmp_path / "run", method="augi", max_steps=1)
    for name in FILES_BY_BACKBONE[backbone]:
        directory = shutil.copytree(tmp_path / "run", tmp_path / name)
        (directory / name).write_bytes((directory / name).read_bytes()[:-9])
        with pytest.raises(UserError, match=f"{name} is corrupt"):
            VQAModel.from_pretrained(directory)
        for corrupt_weights in WEIGHT_CORRUPTIONS.values() if name.endswith(".safetensors") else ():
            save_file(corrupt_weights(load_file(tmp_path / "run" / name)), directory / name)
            with pytest.raises(UserError, match=f"{name} does not match the model: 1 weights"):
                VQAModel.from_pretrained(directory)


def test_from_pretrained_raises_on_different_base_model(tmp_path):
    runs.train_model("llava", tmp_path, max_steps=1)
    with pytest.raises(UserError, match="trained on other weights"):
        VQAModel.from_pretrained(tmp_path, base_model=tiny.get_model_options("smolvlm")["model_name_or_path"])


@pytest.mark.parametrize("old_prefix", ["model.layers.", "language_model.model.layers."])
def test_from_pretrained_names_older_key_layout(old_prefix, tmp_path):
    runs.create_trainer("llava", tmp_path).model.save_pretrained(tmp_path)
    (tmp_path / "hf_debias.json").unlink()
    weights = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({key.replace("model.language_model.layers.", old_prefix): value for key, value in weights.items()}, path)
    with pytest.raises(UserError, match=f"older key layout: it adapts {old_prefix}0.*calls model.language_model"):
        VQAModel.from_pretrained(tmp_path)


def test_error_is_short_if_target_pattern_matches_container_modules(tmp_path):
    runs.create_trainer("llava", tmp_path).model.save_pretrained(tmp_path)
    config = LoraConfig.from_pretrained(tmp_path)
    config.target_modules = ".*language_model.*"
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="matches model.language_model, which is a container") as error:
        VQAModel.from_pretrained(tmp_path)
    assert len(str(error.value)) < 500

    args = DebiasConfig(str(tmp_path), **runs.QUIET)
    with pytest.raises(UserError, match="In peft_config, .* a container"):
        DebiasTrainer(
            tiny.get_model_options("llava")["model_name_or_path"], args, runs.get_scenes()["train"], peft_config=config
        )
