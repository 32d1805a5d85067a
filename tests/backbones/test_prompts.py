"""The `prompt` and `system_prompt` options, in the collator and in the saved chat template."""

import pytest
from transformers import AutoProcessor

import runs
import tiny
from hf_debias import VQAModel


def render_turn(processor, *texts):
    content = [{"type": "image"}, *({"type": "text", "text": text} for text in texts)]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen_vl", "blip2_opt", "blip2_t5"])
def test_default_instruction_appears_once_if_question_contains_it(family):
    backbone = VQAModel.from_pretrained(tiny.get_model_options(family)["model_name_or_path"]).backbone
    formatted = backbone.default_prompt.replace("{question}", "Is it red?")
    plain_ids, formatted_ids = backbone.collator.prompt.encode_text_prompts(["Is it red?", formatted])
    assert plain_ids == formatted_ids
    assert formatted in backbone.collator.prompt.tokenizer.decode(plain_ids)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Is it red?", "Look: Is it red?\nOne word."),
        ("Is it red? One word.\n", "Look: Is it red? One word.\n"),
        ("Look: Is it red?", "Look: Is it red?\nOne word."),
        ("One word. Or Look: two?", "Look: One word. Or Look: two?\nOne word."),
    ],
)
def test_saved_template_formats_question_like_prompt(question, expected):
    name = tiny.get_model_options("qwen2_vl")["model_name_or_path"]
    backbone = VQAModel.from_pretrained(name, prompt="Look: {question}\nOne word.").backbone
    assert backbone.collator.prompt.format_question(question) == expected
    assert render_turn(backbone.pretrained.processor, question) == render_turn(
        AutoProcessor.from_pretrained(name), expected
    )


def test_saved_template_adds_instruction_once_to_turn_with_several_texts():
    name = tiny.get_model_options("qwen2_vl")["model_name_or_path"]
    processor = VQAModel.from_pretrained(name, prompt="Look: {question}\nOne word.").processor
    assert "Look: A photo. Is it red?\nOne word.<|im_end|>" in render_turn(processor, "A photo. ", "Is it red?")


@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen2_vl", "qwen_vl"])
def test_system_prompt_is_saved_with_adapter_and_overridden_by_system_turn(family, tmp_path):
    system_prompt = 'You inspect "welds" {{ 1 }}.'
    runs.create_trainer(family, tmp_path, system_prompt=system_prompt).model.save_pretrained(tmp_path)
    backbone = VQAModel.from_pretrained(tmp_path).backbone
    text = backbone.collator.prompt.tokenizer.decode(backbone.collator.prompt.encode_text_prompts(["Is it red?"])[0])
    assert text.count(system_prompt) == text.lower().count("system") == 1

    turns = [{"role": role, "content": [{"type": "text", "text": "Hi"}]} for role in ("system", "user")]
    assert system_prompt not in backbone.pretrained.processor.apply_chat_template(turns)
