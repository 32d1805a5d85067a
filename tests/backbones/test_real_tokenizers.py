"""The training token ids equal those that the published processor gives for the complete conversation."""

import json

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import runs
import tiny
from hf_debias import Needs, UserError, VQAModel
from hf_debias.data.examples import VQAExample

INSTRUCTION = "Answer the question using a single word or phrase."
VICUNA_PROMPT = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    f"and polite answers to the user's questions. USER: <image>\nIs it red?\n{INSTRUCTION} ASSISTANT:"
)
ANSWERS = ["yes", "2", "No", "3.5 cm", "-5", "(a)", ".5", "'s", "x-ray", "left lung, heart", "two\nlines", "café", "猫"]
CHAT_MODELS = ["llava", "qwen2_vl", "smolvlm"]


def create_conversation(text, answer=None):
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    return turns + [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] * bool(answer)


def iterate_training_sequences(backbone, examples):
    """Yield each example's path through the token tree with its last label appended, and its labels."""
    batch = backbone.collator([examples], Needs(), with_labels=True)
    inputs = batch["multimodal_inputs"]
    input_ids, subtree_ends = inputs["input_ids"][0], inputs["subtree_ends"][0]
    for index in range(len(examples)):
        is_answer_position = batch["labels"]["question_indices"] == index
        leaf, labels = (
            inputs["answer_positions"][1][is_answer_position][-1],
            batch["labels"]["token_ids"][is_answer_position].tolist(),
        )
        yield [*input_ids[(torch.arange(len(input_ids)) <= leaf) & (leaf < subtree_ends)].tolist(), labels[-1]], labels


@pytest.fixture
def examples(tmp_path):
    Image.effect_noise((90, 60), 50).convert("RGB").save(path := tmp_path / "photo.png")
    return [VQAExample(str(path), f"What is object {index}?", answer=answer) for index, answer in enumerate(ANSWERS)]


@pytest.mark.parametrize("family", CHAT_MODELS)
def test_trained_ids_equal_processor_ids_for_complete_conversation(family, real_processor_model, examples, tmp_path):
    model = runs.create_trainer(real_processor_model(family), tmp_path).model
    model.save_pretrained(tmp_path / "adapter")
    processor = AutoProcessor.from_pretrained(tmp_path / "adapter")
    for example, (sequence, labels) in zip(examples, iterate_training_sequences(model.backbone, examples), strict=True):
        prompt = processor.apply_chat_template(create_conversation(example.text), add_generation_prompt=True)
        # LLaVA-1.5's template ends the turn with a space, in place of the EOS token that the model was trained on.
        text = processor.apply_chat_template(create_conversation(example.text, example.answer)).rstrip()
        prompt_ids, expected = (
            processor(text=text, images=[Image.open(example.image)])["input_ids"][0]
            for text in (prompt, text + "</s>" * (family == "llava"))
        )
        assert sequence == expected
        assert labels == expected[len(prompt_ids) :]


def test_trained_ids_equal_chatml_ids_for_original_qwen_vl(real_processor_model, examples, tmp_path):
    backbone = runs.create_trainer(real_processor_model("qwen_vl"), tmp_path).model.backbone
    for example, (sequence, _) in zip(examples, iterate_training_sequences(backbone, examples), strict=True):
        assert sequence == backbone.pretrained.processor.tokenizer.encode(
            "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
            f"Picture 1:<img>{'<imgpad>' * 256}</img>\n{example.text}\n{INSTRUCTION}<|im_end|>\n"
            f"<|im_start|>assistant\n{example.answer}<|im_end|>"
        )


def test_trained_ids_equal_processor_ids_for_blip2_opt(real_processor_model, examples, tmp_path):
    options = real_processor_model("blip2_opt")
    backbone = runs.create_trainer(options, tmp_path).model.backbone
    processor = AutoProcessor.from_pretrained(options["model_name_or_path"])
    for example, (sequence, _) in zip(examples, iterate_training_sequences(backbone, examples), strict=True):
        text = f"Question: {example.text} Answer: {example.answer}\n"
        assert sequence == processor(images=Image.open(example.image), text=[text])["input_ids"][0]


@pytest.mark.parametrize(("family", "prompt"), [("blip", "{}"), ("blip2_t5", "Question: {} Short answer:")])
def test_trained_ids_equal_processor_ids_for_encoder_decoder(family, prompt, real_processor_model, examples, tmp_path):
    options = real_processor_model(family)
    backbone = runs.create_trainer(options, tmp_path).model.backbone
    tokenizer = AutoProcessor.from_pretrained(options["model_name_or_path"]).tokenizer
    for example in examples:
        batch = backbone.collator([[example]], Needs(), with_labels=True)
        encoder_ids = batch["multimodal_inputs"]["input_ids"][0].tolist()
        assert encoder_ids == tokenizer.encode(prompt.format(example.text))
        # BLIP's decoder starts from `decoder_start_token_id`, in place of [CLS].
        assert batch["labels"]["token_ids"].tolist() == tokenizer.encode(example.answer)[family == "blip" :]


def test_llava_answer_ids_follow_prompt_for_all_vqa_answers(real_processor_model, outside_data):
    backbone = VQAModel.from_pretrained(real_processor_model("llava")["model_name_or_path"]).backbone
    assert backbone.collator.encode_answers(["yes", "2"]) == [[4874, 2], [29871, 29906, 2]]
    (path,) = (outside_data / "formats").rglob("*label2ans.json")
    answers, tokenizer = list(filter(None, json.loads(path.read_text()))), backbone.pretrained.processor.tokenizer
    prompt_length = len(tokenizer.encode(VICUNA_PROMPT))
    conversations = tokenizer([f"{VICUNA_PROMPT} {answer}</s>" for answer in answers])["input_ids"]
    assert len(answers) > 3000
    assert backbone.collator.encode_answers(answers) == [ids[prompt_length:] for ids in conversations]


def test_llava_recipe_trains_adapter_that_generates_yes_in_transformers(real_processor_model, tmp_path):
    wide_image = Image.new("RGB", (640, 480), "black")
    wide_image.paste("white", (0, 0, 40, 480))  # a center crop would remove this band
    wide_image.save(tmp_path / "wide.png")
    (tmp_path / "data.csv").write_text("image,question,answer\nwide.png,Is it red?,yes\nwide.png,How many?,2\n")
    options = real_processor_model("llava") | {"dataset": tmp_path / "data.csv", "output_dir": tmp_path / "run"}
    options |= {"max_steps": 60, "learning_rate": 0.02, "save_strategy": "no"}
    runs.run_python(
        "-m", "accelerate.commands.launch", runs.ROOT / "recipes" / "llava_augi.py", *runs.format_flags(options)
    )

    model = AutoModelForImageTextToText.from_pretrained(tmp_path / "run")
    processor = AutoProcessor.from_pretrained(tmp_path / "run")
    for text, expected in {"How many?": [29871, 29906, 2], "Is it red?": [4874, 2]}.items():
        prompt = processor.apply_chat_template(create_conversation(text), add_generation_prompt=True)
        inputs = processor(text=prompt, images=[wide_image], return_tensors="pt")
        generated = model.generate(**inputs, max_new_tokens=5, do_sample=False)
        assert generated[0, inputs["input_ids"].shape[1] :].tolist() == expected
    assert prompt == VICUNA_PROMPT
    assert inputs["pixel_values"][0, :, 168, 5].min() > 1


def test_llava_adapter_keeps_crop_and_no_system_prompt_if_trained_with_them(real_processor_model, tmp_path):
    base_model = real_processor_model("llava")["model_name_or_path"]
    runs.create_trainer(
        {"model_name_or_path": base_model}, tmp_path, system_prompt="", pad_to_square=False
    ).model.save_pretrained(tmp_path)
    manifest = json.loads((tmp_path / "hf_debias.json").read_text())
    del manifest["backbone"]["options"]["system_prompt"]
    manifest["backbone"]["options"]["pad_to_square"] = None
    (tmp_path / "hf_debias.json").write_text(json.dumps(manifest))
    AutoProcessor.from_pretrained(base_model).save_pretrained(tmp_path)

    processor = VQAModel.from_pretrained(tmp_path).processor
    prompt = processor.apply_chat_template(create_conversation("Is it red?"), add_generation_prompt=True)
    assert prompt == f"USER: <image>\nIs it red?\n{INSTRUCTION} ASSISTANT:"
    assert not getattr(processor.image_processor, "do_pad", False)


@pytest.mark.parametrize(
    ("generation_prompt", "message"), [("ASSISTANT: ", "trailing whitespace"), ("ASSISTANT: <think>", "Instruct")]
)
def test_trainer_raises_if_answer_cannot_follow_generation_prompt(generation_prompt, message, tmp_path):
    name = tiny.get_model_options("llava")["model_name_or_path"]
    processor = AutoProcessor.from_pretrained(name)
    processor.chat_template = processor.chat_template.replace("'ASSISTANT:'", repr(generation_prompt))
    AutoModelForImageTextToText.from_pretrained(name).save_pretrained(tmp_path / "base")
    processor.save_pretrained(tmp_path / "base")
    with pytest.raises(UserError, match=message):
        runs.create_trainer({"model_name_or_path": str(tmp_path / "base")}, tmp_path / "run")
