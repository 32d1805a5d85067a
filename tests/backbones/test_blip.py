"""BLIP and BLIP-2, compared with transformers' public API on one question at a time."""

import json
import shutil
from itertools import chain

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, Blip2ForConditionalGeneration, BlipForQuestionAnswering

import runs
import tiny
from hf_debias import Needs, UserError, VQAModel
from hf_debias.data.examples import VQAExample
from runs import assert_close


def load_models(family, reference_class):
    directory = tiny.get_model_options(family)["model_name_or_path"]
    model = VQAModel.from_pretrained(directory, cache_features=False, max_new_tokens=5)
    return model, reference_class.from_pretrained(directory), AutoProcessor.from_pretrained(directory)


def copy_with_edited_config(family, directory, edit_config):
    shutil.copytree(tiny.get_model_options(family)["model_name_or_path"], directory)
    config = json.loads((directory / "config.json").read_text())
    edit_config(config)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def test_blip_batched_losses_and_answers_match_transformers(tmp_path):
    model, reference_model, processor = load_models("blip", BlipForQuestionAnswering)
    groups = runs.create_ragged_groups(tmp_path)
    pathways = model.backbone(model.backbone.collator(groups, Needs(), with_labels=True))
    losses, answers = [], []
    for example in chain.from_iterable(groups):
        inputs = processor(images=Image.open(example.image), text=example.text, return_tensors="pt")
        labels = processor.tokenizer(example.answer, return_tensors="pt")["input_ids"]
        labels[0, 0] = reference_model.decoder_start_token_id
        losses.append(reference_model(**inputs, labels=labels).loss)
        answers.append(
            model.backbone.collator.prompt.decode(reference_model.generate(**inputs, max_new_tokens=5)[0, 1:])
        )
    assert_close(pathways.cross_entropy(pathways.joint.logits), torch.stack(losses))
    assert model(model.backbone.collator(groups, Needs(), with_labels=False), "answer") == answers


def test_blip_encodes_and_projects_each_image_once(tmp_path):
    backbone = load_models("blip", BlipForQuestionAnswering)[0].backbone
    attention, input_sizes = backbone.pretrained.base_model.text_encoder.encoder.layer[0].crossattention.self, []
    for module in (backbone.pretrained.base_model.vision_model, attention.key, attention.value):
        module.register_forward_pre_hook(lambda _, inputs: input_sizes.append(len(inputs[0])))
    groups = runs.create_ragged_groups(tmp_path)
    backbone(backbone.collator(groups, Needs(question=True, vision=True), with_labels=True))
    assert input_sizes == [len(groups)] * 3


@pytest.mark.parametrize("family", tiny.BLIPS)
def test_question_branch_ignores_image_and_vision_branch_ignores_question(family, tmp_path):
    backbone = VQAModel.from_pretrained(tiny.get_model_options(family)["model_name_or_path"]).backbone
    (first, *_), (second,), _ = runs.create_ragged_groups(tmp_path)

    def compute_unimodal_logits(image, text):
        example = VQAExample(image, text, answer="red blue")
        pathways = backbone(backbone.collator([[example]], Needs(question=True, vision=True), with_labels=True))
        return pathways.question.logits, pathways.vision.logits

    baseline_logits = compute_unimodal_logits(first.image, first.text)
    assert list(map(torch.equal, baseline_logits, compute_unimodal_logits(second.image, first.text), strict=True)) == [
        True,
        False,
    ]
    assert_close(baseline_logits[1], compute_unimodal_logits(first.image, second.text)[1])
    assert not torch.allclose(baseline_logits[0], compute_unimodal_logits(first.image, second.text)[0], atol=1e-3)


@pytest.mark.parametrize("family", ["blip", "blip2_t5"])
def test_generate_answers_drops_finished_rows_without_changing_other_states(family):
    image, answers = Image.new("RGB", (32, 32)), {"Is it?": "no", "What color?": "red blue green", "How many?": "1 2"}
    model = VQAModel.from_pretrained(tiny.get_model_options(family)["model_name_or_path"])
    backbone, run_decoder, batch_sizes = model.backbone, model.backbone.run_decoder, []
    backbone.run_decoder = lambda input_ids, *args: batch_sizes.append(len(input_ids)) or run_decoder(input_ids, *args)

    def collect_decoder_states(questions):
        """Force the output tokens, since what a tiny model learns differs between CPUs."""
        remaining_token_ids = dict(
            zip(questions, backbone.collator.encode_answers([answers[text] for text in questions]), strict=True)
        )
        states = {text: [] for text in questions}

        def force_next_tokens(hidden_states):
            unfinished = [text for text in questions if remaining_token_ids[text]]
            for text, state in zip(unfinished, hidden_states, strict=True):
                states[text].append(state)
            token_ids = torch.tensor([remaining_token_ids[text].pop(0) for text in unfinished])
            return torch.nn.functional.one_hot(token_ids, backbone.layout.classes).float()

        backbone.pretrained.compute_logits = force_next_tokens
        assert model.predict(image, questions) == [answers[text] for text in questions]
        return states

    batched_states = collect_decoder_states(list(answers))
    assert set(batch_sizes) == {3, 2, 1}
    assert_close(batched_states, {text: collect_decoder_states([text])[text] for text in answers})


def test_blip2_opt_logits_match_transformers(tmp_path):
    model, reference_model, processor = load_models("blip2_opt", Blip2ForConditionalGeneration)
    groups, expected = runs.create_ragged_groups(tmp_path), []
    for example in chain.from_iterable(groups):
        prompt_inputs, full_inputs = (
            processor(Image.open(example.image), f"Question: {example.text} Answer:{suffix}", return_tensors="pt")
            for suffix in ("", f" {example.answer}")
        )
        expected.append(reference_model(**full_inputs).logits[0, prompt_inputs["input_ids"].shape[1] - 1 :])
    assert_close(
        model.backbone(model.backbone.collator(groups, Needs(), with_labels=True)).joint.logits, torch.cat(expected)
    )


@pytest.mark.parametrize("is_flan", [True, False], ids=["flan-t5", "t5"])
def test_blip2_t5_logits_match_transformers(is_flan, tmp_path):
    # T5 scales the decoder's last hidden state, and Flan-T5 does not.
    settings = {"tie_word_embeddings": not is_flan, "scale_decoder_outputs": not is_flan}
    directory = copy_with_edited_config(
        "blip2_t5", tmp_path / "model", lambda config: config["text_config"].update(settings)
    )
    backbone, processor = VQAModel.from_pretrained(directory).backbone, AutoProcessor.from_pretrained(directory)
    reference_model = Blip2ForConditionalGeneration.from_pretrained(directory)
    groups, expected = runs.create_ragged_groups(tmp_path), []
    assert reference_model.config.text_config.scale_decoder_outputs != is_flan
    for example in chain.from_iterable(groups):
        inputs = processor(Image.open(example.image), f"Question: {example.text} Short answer:", return_tensors="pt")
        labels = processor.tokenizer(example.answer, return_tensors="pt")["input_ids"]
        expected.append(reference_model(**inputs, labels=labels).logits[0])
    assert_close(backbone(backbone.collator(groups, Needs(), with_labels=True)).joint.logits, torch.cat(expected))


@pytest.mark.parametrize(
    ("family", "config_update", "message"),
    [
        ("blip", {"architectures": ["BlipForConditionalGeneration"]}, "does not support VQA.*blip-vqa-base"),
        ("blip2_opt", {"architectures": ["Blip2ForImageTextRetrieval"]}, "does not support VQA"),
        ("blip2_opt", {"image_token_index": None}, "latest revision"),
    ],
)
def test_model_raises_on_unsupported_checkpoint(family, config_update, message, tmp_path):
    directory = copy_with_edited_config(family, tmp_path / "model", lambda config: config.update(config_update))
    with pytest.raises(UserError, match=message):
        VQAModel.from_pretrained(directory).predict(Image.new("RGB", (32, 32)), "What is it?")


@pytest.mark.parametrize("family", ["blip", "blip2_opt"])
def test_predict_raises_on_question_beyond_max_sequence_length(family):
    model = VQAModel.from_pretrained(tiny.get_model_options(family)["model_name_or_path"])
    with pytest.raises(UserError, match="accepts at most"):
        model.predict(Image.new("RGB", (32, 32)), "Is there a star? " * 60)


def test_trainer_raises_on_as_classifier_for_non_blip_model(tmp_path):
    with pytest.raises(UserError, match="as_classifier.* takes a BLIP"):
        runs.create_trainer("llava", tmp_path, as_classifier=True)
