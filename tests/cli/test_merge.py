import json
import logging

import pytest
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import runs
from hf_debias import VQAModel
from hf_debias.cli import main


def train_and_merge(backbone, tmp_path, **settings):
    trainer = runs.create_trainer(backbone, tmp_path / "run", max_steps=1, **settings)
    runs.randomize_lora_weights(trainer.model)
    trainer.train()
    dataset = runs.write_jsonl(runs.get_scenes()["test"], tmp_path / "data.jsonl")
    main(["merge", f"--model_name_or_path={tmp_path}/run", f"--dataset={dataset}", f"--output_dir={tmp_path}/merged"])
    return trainer.model


@pytest.mark.parametrize("load_in_4bit", [False, True])
def test_merged_model_in_transformers_predicts_same_answer_as_adapter(load_in_4bit, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hf_debias"):
        adapter = train_and_merge("llava", tmp_path, prompt="Look. {question} One word.", load_in_4bit=load_in_4bit)
    assert "the adapter's answer to 30 of 30 questions" in caplog.text
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())

    processor = AutoProcessor.from_pretrained(tmp_path / "merged")
    transformers_model = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    row = runs.get_scenes()["test"][0]
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(row["image"])], return_tensors="pt")
    generated_ids = transformers_model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(generated_ids, skip_special_tokens=True).strip() == adapter.predict(
        row["image"], row["question"]
    )


@pytest.mark.parametrize(
    ("backbone", "settings"),
    [("smolvlm", {"image_splitting": True}), ("qwen2_vl", {"max_pixels": 1024}), ("blip", {}), ("blip2_t5", {})],
)
def test_merged_model_keeps_options_of_adapter(backbone, settings, tmp_path):
    adapter, test_table = train_and_merge(backbone, tmp_path, **settings), runs.get_scenes()["test"]
    merged = VQAModel.from_pretrained(tmp_path / "merged")
    runs.assert_same_answers(merged.predict_dataset(test_table), adapter.predict_dataset(test_table))


def test_merge_rejects_classifier_and_nonempty_directory(tmp_path):
    with pytest.raises(SystemExit, match="cannot be merged"):
        train_and_merge("updn", tmp_path)
    with pytest.raises(SystemExit, match="is not empty"):
        main(["merge", f"--model_name_or_path={tmp_path}/run", f"--output_dir={tmp_path}"])


def test_merged_generation_config_is_greedy_for_servers_that_ignore_do_sample(tmp_path):
    adapter = train_and_merge("qwen2_vl", tmp_path)  # Its base model has a repetition penalty.
    config = json.loads((tmp_path / "merged/generation_config.json").read_text())
    assert {name: value for name, value in config.items() if not name.endswith(("_token_id", "_version"))} == {
        "do_sample": False,
        "temperature": 0,
        "max_new_tokens": adapter.backbone.collator.max_answer_length,
    }
    AutoModelForImageTextToText.from_pretrained(tmp_path / "merged").save_pretrained(tmp_path / "saved_again")
