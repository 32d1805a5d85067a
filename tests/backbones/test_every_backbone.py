import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig
from PIL import Image

import runs
import tiny
from hf_debias import DebiasConfig, DebiasTrainer, UserError, VQAModel
from hf_debias.backbones import registry
from mock_hub import MockHubServer

# Independent of each `PretrainedSpec.vision_modules`. For LXMERT, it matches the layers that read only regions.
VISION_MODULE_PATTERN = re.compile(
    r"vision_(tower|model)|visual\.|projector|connector|qformer|language_projection|visn_|r_layers"
)
QUERY_LAYERS = ["q_proj", "query", "q", "qkv", "in_proj"]


def mark_slow_except(default_suite_backbones, backbones):
    return [pytest.param(name, marks=() if name in default_suite_backbones else pytest.mark.slow) for name in backbones]


parametrize_backbones = pytest.mark.parametrize("backbone", mark_slow_except(("llava", "blip", "updn"), tiny.BACKBONES))


@parametrize_backbones
def test_trainer_overfits_eight_image_dependent_questions(backbone, tmp_path):
    # Solid colors, since a tiny random vision encoder can barely distinguish small shapes.
    images = [Image.new("RGB", (48, 48), color) for color in ("red", "purple", "blue", "green")]
    answers = {"What color is it?": ["red", "red blue", "blue", "green"], "Is it big?": ["yes", "no", "no", "yes"]}
    rows = [
        {"image": image, "question": question, "answer": image_answers[index]}
        for question, image_answers in answers.items()
        for index, image in enumerate(images)
    ]
    settings = {"num_train_epochs": 70, "learning_rate": 0.01, "disable_dropout": True}
    settings |= {"lora_r": 8} if backbone in tiny.PRETRAINED else {}
    model = runs.train_model(backbone, tmp_path, rows, cache_features=True, **settings).model
    assert [row["answer"] for row in model.predict_dataset(rows)] == [row["answer"] for row in rows]


def test_from_pretrained_lists_supported_families_for_unsupported_model_type(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="'gpt2' are not supported.*llava.*qwen3_vl.*blip-2/t5.*lxmert.*smrl"):
        VQAModel.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "blip-2", "text_config": {"model_type": "llama"}}')
    with pytest.raises(UserError, match="'blip-2/llama' are not supported"):
        VQAModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("backbone", mark_slow_except({*tiny.PRETRAINED} - {*tiny.VARIANTS}, tiny.PRETRAINED))
@pytest.mark.parametrize("targets", [None, QUERY_LAYERS, "all-linear"], ids=["default", "names", "all-linear"])
def test_lora_excludes_vision_modules_and_all_its_weights_get_gradients(backbone, targets, tmp_path):
    options = dict(tiny.get_model_options(backbone))
    name, config = options.pop("model_name_or_path"), targets and LoraConfig(r=2, target_modules=targets)
    args = DebiasConfig(str(tmp_path), **runs.QUIET, **options)
    trainer = DebiasTrainer(name, args, runs.get_scenes()["train"], peft_config=config)
    losses, _ = trainer.model(trainer.collator([trainer.train_examples[:1]], trainer.model.objective.needs))
    sum(losses.values()).sum().backward()
    trainable_weights = {
        name: weight
        for name, weight in trainer.model.backbone.pretrained.base_model.named_parameters()
        if weight.requires_grad
    }
    assert trainable_weights
    assert [name for name in trainable_weights if "lora_" not in name or VISION_MODULE_PATTERN.search(name)] == []
    assert [name for name, weight in trainable_weights.items() if weight.grad is None] == []


@pytest.mark.parametrize("backbone", [name for name in tiny.PRETRAINED if name != "lxmert"])
def test_activation_checkpointing_preserves_gradients_and_saves_fewer_tensors(backbone, tmp_path):
    trainer = runs.create_trainer(backbone, tmp_path, method="bayesvqa", disable_dropout=True)
    model = runs.randomize_lora_weights(trainer.model).train()
    batch = trainer.collator(model.create_planner().group_by_image(trainer.train_examples[:6]), model.objective.needs)
    adapter_weights = [weight for weight in model.backbone.model.parameters() if weight.requires_grad]

    def compute_gradients_and_saved_count():
        saved_tensors = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved_tensors.append(1) or tensor, lambda tensor: tensor
        ):
            loss = sum(model(batch)[0].values()).sum()
        return torch.autograd.grad(loss, adapter_weights), len(saved_tensors)

    expected, baseline_saved_count = compute_gradients_and_saved_count()
    model.activation_checkpointing_enable()
    gradients, saved_count = compute_gradients_and_saved_count()
    runs.assert_close(gradients, expected)
    assert saved_count < baseline_saved_count


@pytest.mark.parametrize("backbone", mark_slow_except(("llava", "blip"), tiny.PRETRAINED))
def test_nf4_model_trains_validates_and_reloads(backbone, tmp_path):
    table = runs.get_scenes()["test"]
    settings = {"load_in_4bit": True, "learning_rate": 0.01, "logging_steps": 3, "disable_dropout": True}
    trainer = runs.train_model(backbone, tmp_path, validation=table, method="augi", **settings)
    quantized_names = [name for name, module in trainer.model.named_modules() if type(module).__name__ == "Linear4bit"]
    assert quantized_names
    assert [name for name in quantized_names if VISION_MODULE_PATTERN.search(name) and "x_layers" not in name] == []
    first_loss, second_loss = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert second_loss < first_loss
    runs.assert_same_answers(
        VQAModel.from_pretrained(tmp_path).predict_dataset(table), trainer.model.predict_dataset(table)
    )


@parametrize_backbones
def test_bfloat16_model_trains_and_approximates_float32_confidences(backbone, tmp_path):
    settings = {"max_new_tokens": 1} if backbone in tiny.GENERATORS else {}
    trainer = runs.train_model(backbone, tmp_path, method="bayesvqa", bf16=True, max_steps=2, **settings)
    assert all(
        weight.dtype == torch.float32 and weight.isfinite().all()
        for weight in runs.get_trained_weights(trainer.model).values()
    )

    def predict_confidences(dtype):
        model = VQAModel.from_pretrained(tmp_path, dtype=dtype)
        return [row["confidence"] for row in model.predict_dataset(trainer.data.train)]

    expected = pytest.approx(predict_confidences("float32"), rel=0.3)
    assert [row["confidence"] for row in trainer.model.predict_dataset(trainer.data.train)] == expected
    if backbone in tiny.PRETRAINED:
        assert predict_confidences("bfloat16") == expected
    else:  # a model that is trained from scratch has no frozen weights to cast
        with pytest.raises(UserError, match="dtype.* does not apply"):
            predict_confidences("bfloat16")


def test_adapter_and_loss_are_float32_with_float16_base_weights(tmp_path):
    trainer = runs.train_model("llava", tmp_path, method="augi", dtype="float16", max_steps=2)
    losses, _ = trainer.model(trainer.collator([trainer.train_examples[:1]], trainer.model.objective.needs))
    assert trainer.model.backbone.pretrained.dtype == torch.float16
    values = [*runs.get_trained_weights(trainer.model).values(), *losses.values()]
    assert all(value.dtype == torch.float32 and value.isfinite().all() for value in values)


@pytest.mark.parametrize("backbone", mark_slow_except(("qwen2_vl", "blip"), (*tiny.DECODERS, *tiny.BLIPS)))
def test_usage_example_prints_same_answer_as_predict(backbone, tmp_path, monkeypatch, capsys):
    question = "What color is the banana?"
    rows = [
        row | {"question": question, "answers": ["What color"]} for row in runs.get_scenes()["train"].select(range(8))
    ]
    model = runs.train_model(backbone, tmp_path / "run", rows, learning_rate=0.03, num_train_epochs=15).model
    shutil.copy(rows[0]["image"], tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(model.backbone.get_usage_example("run"), {})
    answer = model.predict("photo.jpg", question)
    assert answer and capsys.readouterr().out == f"{answer}\n"


PUSH_SCRIPT = """
import json, sys
import runs, tiny
from hf_debias import VQAModel
table, results = runs.get_scenes()["test"], []
for name in tiny.BACKBONES:
    trainer = runs.train_model(name, f"{sys.argv[1]}/{name}", method="bayesvqa", learning_rate=0.01, max_steps=3)
    trainer.args.hub_include_rare_entries = True
    trainer.push_to_hub()
    models = VQAModel.from_pretrained(f"me/{name}"), trainer.model
    results.append([model.predict_dataset(table) for model in models])
open(f"{sys.argv[1]}/results.json", "w").write(json.dumps(results))
"""


@pytest.mark.slow
def test_push_to_hub_round_trips_every_family(tmp_path):
    with MockHubServer() as hub:
        runs.run_python("-c", PUSH_SCRIPT, tmp_path, **hub.environment, HF_HOME=str(tmp_path / "home"))
    pushed_families = {json.loads(files["hf_debias.json"])["family"] for files in hub.files.values()}
    assert pushed_families == registry._CLASS_PATHS.keys()
    for loaded_answers, trained_answers in json.loads((tmp_path / "results.json").read_text()):
        runs.assert_same_answers(loaded_answers, trained_answers)
