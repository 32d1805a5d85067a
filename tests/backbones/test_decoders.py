"""Decoder-only families, compared with transformers' public API on one question at a time."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
from peft import LoraConfig, PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import runs
import tiny
from hf_debias import DebiasConfig, DebiasTrainer, Needs, UserError, VQAModel
from hf_debias.data import get_column
from runs import assert_close

parametrize_decoders = pytest.mark.parametrize("family", tiny.DECODERS)


def create_reference_inputs(processor, text, image, answer=""):
    content = [{"type": "image"}] * bool(image) + [{"type": "text", "text": text}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    if answer:
        prompt += answer if prompt[-1].isspace() else f" {answer}"
    return processor(text=prompt, images=[Image.open(image).convert("RGB")] if image else None, return_tensors="pt")


def compute_reference_logits(model, processor, text, image, answer):
    """Return the logits that predict the tokens of `answer` and the stop token, and the ids of those tokens."""
    prompt_length = create_reference_inputs(processor, text, image)["input_ids"].shape[1]
    inputs = create_reference_inputs(processor, text, image, answer)
    token_ids = torch.tensor([*inputs["input_ids"][0, prompt_length:], processor.tokenizer.eos_token_id])
    return model(**inputs).logits[0, prompt_length - 1 :], token_ids


def generate_reference_answer(model, processor, text, image, max_new_tokens):
    inputs = create_reference_inputs(processor, text, image)
    token_ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, repetition_penalty=1.0)
    return processor.decode(token_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


@parametrize_decoders
def test_base_model_logits_match_transformers_for_mixed_image_sizes(family, tmp_path):
    directory = tiny.get_model_options(family)["model_name_or_path"]
    groups = runs.create_ragged_groups(tmp_path)
    backbone = VQAModel.from_pretrained(directory, prompt="{question}", image_splitting=family == "smolvlm").backbone
    pathways = backbone(backbone.collator(groups, Needs(), with_labels=True))
    reference_model, processor = (
        AutoModelForImageTextToText.from_pretrained(directory),
        AutoProcessor.from_pretrained(directory),
    )
    expected = [
        compute_reference_logits(reference_model, processor, example.text, example.image, example.answer)[0]
        for example in chain.from_iterable(groups)
    ]
    assert_close(pathways.joint.logits, torch.cat(expected))


@parametrize_decoders
def test_token_tree_logits_and_gradients_match_separate_transformers_forward_passes(family, tmp_path):
    trainer = runs.create_trainer(family, tmp_path)
    runs.randomize_lora_weights(trainer.model).save_pretrained(tmp_path)
    groups = trainer.model.create_planner().group_by_image(trainer.train_examples[:12])
    assert max(map(len, groups)) > 2
    pathways = trainer.model.train()(trainer.collator(groups, Needs(question=True, vision=True)), "pathways")
    pathways.cross_entropy(pathways.joint.logits).sum().backward()

    base_model = AutoModelForImageTextToText.from_pretrained(tiny.get_model_options(family)["model_name_or_path"])
    reference_model = PeftModel.from_pretrained(base_model, tmp_path, is_trainable=True)
    processor = AutoProcessor.from_pretrained(tmp_path)
    for index, example in enumerate(chain.from_iterable(groups)):
        is_answer_position = pathways.owner == index
        logits, token_ids = compute_reference_logits(
            reference_model, processor, example.text, example.image, example.answer
        )
        torch.nn.functional.cross_entropy(logits, token_ids).backward()
        assert_close(pathways.labels.classes[is_answer_position], token_ids)
        assert_close(pathways.joint.logits[is_answer_position], logits)
        assert_close(
            pathways.question.logits[is_answer_position],
            compute_reference_logits(reference_model, processor, example.text, None, example.answer)[0],
        )
        assert_close(
            pathways.vision.logits[is_answer_position],
            compute_reference_logits(reference_model, processor, "", example.image, example.answer)[0],
        )
    gradients, expected_gradients = (
        {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        for model in (trainer.model.backbone.model, reference_model)
    )
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in tiny.DECODERS],
        ("llava", {"pad_to_square": True, "prompt": 'Say "briefly", {{ 1 }}:\n{question}'}),
        ("smolvlm", {"image_splitting": True}),
    ],
)
def test_saved_adapter_gives_same_answers_in_transformers(family, settings, tmp_path):
    table = runs.get_scenes()["test"].select(range(6)).to_list()
    Image.open(table[0]["image"]).resize((300, 140)).save(tmp_path / "wide.png")
    table[0]["image"] = str(tmp_path / "wide.png")
    trainer = runs.train_model(family, tmp_path / "run", method="augi", learning_rate=0.01, **settings)
    reference_model = AutoModelForImageTextToText.from_pretrained(tmp_path / "run")
    processor, max_new_tokens = (
        AutoProcessor.from_pretrained(tmp_path / "run"),
        trainer.model.backbone.collator.max_new_tokens,
    )
    expected = [
        generate_reference_answer(reference_model, processor, row["question"], row["image"], max_new_tokens)
        for row in table
    ]
    assert len(set(expected)) > 1
    assert [row["answer"] for row in VQAModel.from_pretrained(tmp_path / "run").predict_dataset(table)] == expected


@parametrize_decoders
def test_collator_encodes_control_tokens_in_user_text_as_plain_text(family, tmp_path):
    trainer = runs.create_trainer(family, tmp_path)
    backbone, example = trainer.model.backbone, trainer.train_examples[0]
    stop_token = backbone.collator.prompt.tokenizer.eos_token
    baseline_batch = backbone.collator([[example]], Needs(), with_labels=True)
    example.text, example.answer = f"Is {trainer.model.processor.image_token} a {stop_token}?", f"a {stop_token} tag"
    batch = backbone.collator([[example]], Needs(), with_labels=True)
    for token_id in (backbone.collator.prompt.image_token_id, backbone.collator.prompt.tokenizer.eos_token_id):
        assert (batch["multimodal_inputs"]["input_ids"] == token_id).sum() == (
            baseline_batch["multimodal_inputs"]["input_ids"] == token_id
        ).sum()
    assert backbone.collator.prompt.decode(batch["labels"]["token_ids"].tolist()) == example.answer


def test_from_pretrained_raises_on_attention_implementation_that_ignores_mask():
    model = AutoModelForImageTextToText.from_pretrained(tiny.get_model_options("llava")["model_name_or_path"])
    model.model.language_model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(UserError, match="attn_implementation='sdpa'"):
        VQAModel.from_pretrained(model)


def test_trainer_raises_if_lora_pattern_matches_vision_encoder(tmp_path):
    args, config = DebiasConfig(str(tmp_path), **runs.QUIET), LoraConfig(target_modules=".*q_proj")
    with pytest.raises(UserError, match="vision modules stay frozen"):
        DebiasTrainer(
            tiny.get_model_options("llava")["model_name_or_path"], args, runs.get_scenes()["train"], peft_config=config
        )


def test_predict_gives_same_answers_if_image_group_exceeds_max_batch_tokens(tmp_path):
    model = runs.train_model("llava", tmp_path, learning_rate=0.01).model
    image = get_column(runs.get_scenes()["test"], "image")[0]
    questions = [f"Is there a shape number {index}?" for index in range(30)]
    single_row_answers = model.predict(image, questions)
    model.backbone.options = replace(model.backbone.options, max_batch_tokens=100)
    multi_row_answers = model.predict(image, questions)
    runs.assert_same_answers(
        *([answer.to_dict() for answer in answers] for answers in (multi_row_answers, single_row_answers))
    )
