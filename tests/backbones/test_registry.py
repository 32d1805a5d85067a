"""Families that are added from outside the package."""

import json
import re
import shutil

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText, LlavaConfig, LlavaForConditionalGeneration

import runs
import tiny
from hf_debias import CausalLMBackbone, PretrainedSpec, UserError, VQAModel, register_backbone
from hf_debias.backbones import registry

DOCUMENTED_EXAMPLE = re.findall(r"```python\n(.*?)```", (runs.ROOT / "docs" / "extending.md").read_text(), re.S)[1]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered_classes", {})


def assert_reloads(trainer, directory):
    table = runs.get_scenes()["test"]
    runs.assert_same_answers(
        VQAModel.from_pretrained(directory).predict_dataset(table), trainer.model.predict_dataset(table)
    )


def test_documented_classifier_trains_and_reloads_only_when_registered(tmp_path):
    exec(DOCUMENTED_EXAMPLE, {})
    trainer = runs.train_model(
        tiny.get_model_options("updn") | {"model_name_or_path": "mean_pool"}, tmp_path, method="augi"
    )
    assert json.loads((tmp_path / "hf_debias.json").read_text())["family"] == "mean_pool"
    assert_reloads(trainer, tmp_path)
    registry._registered_classes.clear()
    with pytest.raises(UserError, match="'mean_pool' are not supported.*register_backbone"):
        VQAModel.from_pretrained(tmp_path)


def test_registered_causal_lm_trains_and_reloads(tmp_path):
    class ExternalConfig(LlavaConfig):
        model_type = "external_vlm"

    class ExternalModel(LlavaForConditionalGeneration):
        config_class = ExternalConfig

    class ExternalBackbone(CausalLMBackbone):
        spec = PretrainedSpec(
            display_name="Custom", vision_modules=("model.vision_tower", "model.multi_modal_projector")
        )

        def configure_images(self):
            config = self.pretrained.config.vision_config
            return (config.image_size // config.patch_size) ** 2

    AutoConfig.register("external_vlm", ExternalConfig, exist_ok=True)
    AutoModelForImageTextToText.register(ExternalConfig, ExternalModel, exist_ok=True)
    base = shutil.copytree(tiny.get_model_options("llava")["model_name_or_path"], tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"model_type": "external_vlm"}))
    ExternalModel.from_pretrained(base).save_pretrained(base)

    register_backbone("external_vlm", ExternalBackbone)
    trainer = runs.train_model({"model_name_or_path": str(base)}, tmp_path / "run", method="augi", learning_rate=0.01)
    assert type(trainer.model.backbone) is ExternalBackbone
    assert "A LoRA adapter for a Custom model" in (tmp_path / "run" / "README.md").read_text()
    assert_reloads(trainer, tmp_path / "run")


@pytest.mark.parametrize(
    ("family", "backbone_class", "message"), [("llava", CausalLMBackbone, "built-in"), ("other", dict, "subclass")]
)
def test_register_backbone_rejects_invalid_arguments(family, backbone_class, message):
    with pytest.raises(UserError, match=message):
        register_backbone(family, backbone_class)


@pytest.mark.parametrize("family", registry._CLASS_PATHS)
def test_built_in_family_is_at_most_two_levels_below_backbone(family):
    class_names = [base.__name__ for base in registry.get_backbone_class(family).__mro__]
    assert class_names.index("Backbone") <= 2
