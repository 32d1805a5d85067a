"""An option either takes effect or is an error."""

from dataclasses import FrozenInstanceError

import pytest
from peft import LoraConfig
from transformers import AutoProcessor

import runs
import tiny
from hf_debias import DebiasConfig, DebiasTrainer, UserError, VQAModel
from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.registry import get_backbone_class
from hf_debias.errors import use_flag_names


@pytest.mark.parametrize(
    ("backbone", "name", "value"),
    [
        ("llava", "max_pixels", 1000),
        ("llava", "picture_label", "Photo:"),
        ("llava", "image_splitting", True),
        ("llava", "max_answers", 10),
        ("llava", "feature_model", "facebook/dinov2-small"),
        ("llava", "base_model", "llava-hf/llava-1.5-7b-hf"),
        ("smolvlm", "pad_to_square", True),
        ("blip", "system_prompt", "Be brief."),
        ("blip_classifier", "prompt", "Q: {question}"),
        ("lxmert", "word_embeddings", "random"),
        ("updn", "lora_r", 8),
        ("updn", "load_in_4bit", True),
        ("updn", "max_new_tokens", 5),
        ("updn", "dtype", "bfloat16"),
    ],
)
def test_trainer_rejects_option_of_another_backbone(backbone, name, value, tmp_path):
    with pytest.raises(UserError, match=f"`{name}` does not apply to"):
        runs.create_trainer(backbone, tmp_path, **{name: value})


def test_error_names_flag_within_command():
    with use_flag_names(), pytest.raises(UserError, match="^--max_pixels does not apply to LLaVA"):
        VQAModel.from_pretrained(tiny.get_model_options("llava")["model_name_or_path"], max_pixels=1000)


def test_every_option_applies_to_some_family():
    families = ("llava", "idefics3", "qwen", "qwen2_vl", "lxmert", "updn")
    applicable_names = set().union(*(get_backbone_class(family).list_option_names(family) for family in families))
    all_names = {option.name for option in BackboneOptions.get_flag_fields()}
    assert all_names - applicable_names == {"as_classifier", "base_model"}  # these depend on the source


def test_training_leaves_config_unchanged_and_options_frozen(tmp_path):
    config = DebiasConfig(str(tmp_path), **runs.QUIET)
    options = config.get_backbone_options()
    trainer = DebiasTrainer(tiny.get_model_options("smolvlm")["model_name_or_path"], config, runs.get_scenes()["train"])
    assert config.get_backbone_options() == options
    assert (options.prompt, trainer.model.backbone.options.prompt) == (None, "{question}\nGive a very brief answer.")
    with pytest.raises(FrozenInstanceError):
        trainer.model.backbone.options.prompt = "{question}"


@pytest.mark.parametrize(
    ("backbone", "options", "message"),
    [
        ("llava", {"lora_r": 8}, "`lora_r=8` would be ignored, because the model's adapter has lora_r=4"),
        ("updn", {"hidden_size": 64}, "`hidden_size=64` would be ignored, because the saved model has hidden_size=32"),
        ("updn", {"max_answers": 2}, "`max_answers=2` would be ignored, because the trained classifier"),
        ("updn", {"word_embeddings": "other/model"}, "the trained classifier has word_embeddings=random"),
    ],
)
def test_continued_training_rejects_option_that_saved_model_fixes(backbone, options, message, tmp_path):
    runs.create_trainer(backbone, tmp_path / "unused").model.save_pretrained(tmp_path / "saved")
    source = {"model_name_or_path": str(tmp_path / "saved")}
    runs.create_trainer(source, tmp_path / "run")
    with pytest.raises(UserError, match=message):
        runs.create_trainer(source, tmp_path / "run", **options)


def test_trainer_rejects_lora_option_that_contradicts_peft_config(tmp_path):
    name, config = tiny.get_model_options("llava")["model_name_or_path"], DebiasConfig(str(tmp_path), lora_r=8)
    with pytest.raises(UserError, match="`peft_config` has lora_r=2"):
        DebiasTrainer(name, config, runs.get_scenes()["train"], peft_config=LoraConfig(r=2))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_continued_training_accepts_options_of_first_run(is_loaded, tmp_path):
    options = tiny.get_model_options("san") | {"max_answers": 3, "dtype": "float32"}
    runs.create_trainer(options, tmp_path / "unused").model.save_pretrained(tmp_path / "saved")
    model = VQAModel.from_pretrained(tmp_path / "saved") if is_loaded else str(tmp_path / "saved")
    trainer = runs.create_trainer(options | {"model_name_or_path": model}, tmp_path / "run")
    assert len(trainer.model.backbone.vocabularies.answers) == 3


@pytest.mark.parametrize("is_loaded", [False, True])
def test_continued_training_accepts_only_processor_with_same_vocabulary(is_loaded, tmp_path):
    runs.create_trainer("llava", tmp_path / "unused").model.save_pretrained(tmp_path / "saved")
    model = VQAModel.from_pretrained(tmp_path / "saved") if is_loaded else str(tmp_path / "saved")
    processor = AutoProcessor.from_pretrained(tiny.get_model_options("llava")["model_name_or_path"])
    arguments = model, DebiasConfig(str(tmp_path / "run"), **runs.QUIET), runs.get_scenes()["train"]
    trainer = DebiasTrainer(*arguments, processing_class=processor)
    assert trainer.processing_class.chat_template == AutoProcessor.from_pretrained(tmp_path / "saved").chat_template
    processor.tokenizer.add_tokens(["<extra>"])
    with pytest.raises(UserError, match="different vocabulary"):
        DebiasTrainer(*arguments, processing_class=processor)
