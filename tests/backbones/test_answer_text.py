"""A generator's label tokens must decode to the original answer text."""

import pytest
from transformers import AutoProcessor

import runs
import tiny
from hf_debias import Needs, UserError, VQAModel
from hf_debias.backbones.generative.causal_lm import CausalLMBackbone
from hf_debias.data.examples import VQAExample

PUNCTUATED_ANSWERS = [
    "x-ray",
    "3.5 cm",
    "-5",
    "10:30",
    "1,000",
    "1, 2",
    "head/neck",
    "5%",
    "left (upper)",
    "patient's",
    "$5",
]


def create_rows(answers):
    return [row | {"answers": [answer]} for row, answer in zip(runs.get_scenes()["train"], answers, strict=False)]


@pytest.mark.parametrize("family", tiny.GENERATORS)
def test_collator_labels_are_answer_tokens_and_one_stop_token(family, tmp_path):
    backbone = runs.create_trainer(family, tmp_path).model.backbone
    image = runs.get_scenes()["train"][0]["image"]
    group = [VQAExample(image, "What is it?", answer=answer) for answer in PUNCTUATED_ANSWERS]
    batch = backbone.collator([group], Needs(), with_labels=True)
    for index, answer in enumerate(PUNCTUATED_ANSWERS):
        is_answer_position = batch["labels"]["question_indices"] == index
        *token_ids, stop_token_id = batch["labels"]["token_ids"][is_answer_position].tolist()
        assert backbone.collator.prompt.decode(token_ids) == answer
        assert batch["labels"]["is_stop"][is_answer_position].tolist() == [False] * len(token_ids) + [True]
        assert stop_token_id in (
            backbone.get_stop_token_ids()
            if isinstance(backbone, CausalLMBackbone)
            else [backbone.collator.prompt.stop_token_id]
        )


def test_saved_blip_processor_preserves_punctuation_in_transformers(tmp_path):
    runs.train_model("blip", tmp_path, max_steps=1)
    original_encoding = AutoProcessor.from_pretrained(tiny.get_model_options("blip")["model_name_or_path"]).tokenizer(
        PUNCTUATED_ANSWERS
    )
    for processor in (AutoProcessor.from_pretrained(tmp_path), VQAModel.from_pretrained(tmp_path).processor):
        assert processor.tokenizer(PUNCTUATED_ANSWERS)["input_ids"] == original_encoding["input_ids"]
        assert processor.batch_decode(original_encoding["input_ids"], skip_special_tokens=True) == PUNCTUATED_ANSWERS


def test_trainer_warns_of_unencodable_answers_and_raises_if_they_are_the_majority(tmp_path, caplog):
    runs.create_trainer("blip", tmp_path, create_rows(["Yes.", "No", "café"]))
    assert "1 of 3 questions: 'café' decodes to 'cafe'" in caplog.text
    with pytest.raises(UserError, match="2 of 3 questions: '猫' decodes to ''"):
        runs.create_trainer("blip", tmp_path, create_rows(["猫", "猫", "yes"]))


@pytest.mark.parametrize("family", ["blip", "blip2_opt", "lxmert"])
@pytest.mark.parametrize("split", ["train", "validation"])
def test_trainer_raises_on_question_beyond_max_sequence_length(family, split, tmp_path):
    rows = create_rows(["yes", "no", "yes"])
    splits = {"train": rows, "validation": rows}
    splits[split] = [*rows[:2], rows[2] | {"question": "Long one: " + "is there a star? " * 200}]
    with pytest.raises(UserError, match="The question 'Long one: .*accepts at most"):
        runs.create_trainer(family, tmp_path, **splits)
