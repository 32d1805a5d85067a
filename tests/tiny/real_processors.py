"""Small random models with a published model's real tokenizer, chat template and image processor."""

import json
import shutil

from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Blip2Processor,
    BlipForQuestionAnswering,
    GPT2Tokenizer,
)

from tiny import common, qwen_vl

TEXT_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER_SIZES = TEXT_SIZES | {"initializer_range": 0.5, "num_key_value_heads": 2, "head_dim": 8}
VISION_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_float32_model(directory, config, processor, model_class=AutoModelForImageTextToText.from_config):
    config.dtype = config.text_config.dtype = config.vision_config.dtype = "float32"
    return common.save_model(directory, model_class(config), processor)


def build_chat_model(directory, source):
    """Build LLaVA-1.5 or SmolVLM, depending on the config in `source`."""
    config = AutoConfig.from_pretrained(source)
    config.text_config.update(DECODER_SIZES)
    config.vision_config.update(VISION_SIZES)
    return save_float32_model(directory, config, AutoProcessor.from_pretrained(source))


def build_qwen2_vl(directory, source):
    config = AutoConfig.from_pretrained(source)
    del config.quantization_config
    config.text_config.update(TEXT_SIZES | {"num_key_value_heads": 2, "layer_types": ["full_attention"]})
    config.text_config.rope_parameters["mrope_section"] = [2, 1, 1]
    config.vision_config.update({"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32})
    return save_float32_model(directory, config, AutoProcessor.from_pretrained(source))


def build_qwen_vl(directory, source):
    config = json.loads((source / "config.json").read_text())
    vision_config = qwen_vl.CONFIG["visual"] | {"image_start_id": config["visual"]["image_start_id"]}
    options = qwen_vl.build_model(
        directory, qwen_vl.CONFIG | {"vocab_size": config["vocab_size"], "visual": vision_config}
    )
    shutil.copyfile(source / "qwen.tiktoken", directory / "qwen.tiktoken")
    return options


def build_blip(directory, source):
    config = AutoConfig.from_pretrained(source)
    config.text_config.update(TEXT_SIZES | {"encoder_hidden_size": VISION_SIZES["hidden_size"]})
    config.vision_config.update(VISION_SIZES)
    return save_float32_model(directory, config, AutoProcessor.from_pretrained(source), BlipForQuestionAnswering)


def build_blip2(directory, source, tokenizer, text_config):
    processor = Blip2Processor(AutoImageProcessor.from_pretrained(source), tokenizer, num_query_tokens=32)
    config = AutoConfig.for_model(
        "blip-2",
        vision_config=VISION_SIZES,
        qformer_config=VISION_SIZES | {"vocab_size": 8},
        text_config=text_config | {"vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return save_float32_model(directory, config, processor)


def build_blip2_t5(directory, source, tokenizer_source):
    text_config = json.loads((source / "config.json").read_text())["text_config"]
    text_config |= {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 4}
    return build_blip2(directory, source, AutoTokenizer.from_pretrained(tokenizer_source), text_config)


def build_blip2_opt(directory, source, tokenizer_source):
    """`tokenizer_source` may be RoBERTa, whose vocabulary OPT shares."""
    special_tokens = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    tokenizer = GPT2Tokenizer.from_pretrained(tokenizer_source, add_bos_token=True, **special_tokens)
    (newline_id,) = tokenizer.encode("\n", add_special_tokens=False)
    text_config = TEXT_SIZES | {"model_type": "opt", "ffn_dim": 48, "eos_token_id": newline_id}
    return build_blip2(directory, source, tokenizer, text_config)
