from transformers import (
    AutoModelForImageTextToText,
    Qwen2VLConfig,
    Qwen2VLImageProcessor,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
)

from tiny import common

CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' }}{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
VISION_CONFIG = {"depth": 2, "num_heads": 2, "patch_size": 8, "initializer_range": 0.2}


def build_model(directory):
    vision_config = VISION_CONFIG | {"embed_dim": 16, "hidden_size": 32}
    return build_qwen(directory, Qwen2VLConfig, Qwen2VLProcessor, Qwen2VLVideoProcessor(), vision_config)


def build_qwen(directory, config_class, processor_class, video_processor, vision_config, **text_config):
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *VISION_TOKENS.values()]
    tokenizer = common.create_bpe_tokenizer(special_tokens, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    image_processor = Qwen2VLImageProcessor(patch_size=8, min_pixels=16 * 16, max_pixels=64 * 64)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = config_class(
        text_config=common.create_text_config(tokenizer) | {"rope_parameters": rope} | text_config,
        vision_config=vision_config,
        **{name: special_tokens.index(token) for name, token in VISION_TOKENS.items()},
    )
    processor = processor_class(image_processor, tokenizer, video_processor, chat_template=CHAT_TEMPLATE)
    model = AutoModelForImageTextToText.from_config(config)
    model.generation_config.repetition_penalty = 5.0  # some published checkpoints set one
    return common.save_model(directory, model, processor)
