"""LLaVA-1.5 and Qwen2-VL with random weights, at the 7B size or at a reduced size for CPUs. Nothing is downloaded.

The reduced size preserves the sequence lengths. Its vision encoder and output head account for about the same fraction
of the computation as at 7B. A larger fraction would favor hf_debias, which runs both less often.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from harness.workloads import ANSWER_WORDS, QUESTION_PREFIXES, WORDS

SIZES = ("reduced", "7b")
QWEN_MAX_PIXELS = 588 * 28 * 28
# Splits "USER" and "ASSISTANT" into as many tokens as LLaVA's tokenizer does, so a sample has about 610 tokens.
TOKEN_PATTERN = r" ?[A-Z]{2}| ?\w+|\W"
LLAVA_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | upper }}:{% for part in turn.content %}"
    "{{ ' <image> \\n' if part.type == 'image' else (' ' if turn.role == 'assistant' else '') ~ part.text }}"
    "{% endfor %}{{ '</s>' if turn.role == 'assistant' else ' ' }}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)
QWEN_TEMPLATE = (
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}"
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' }}{% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
PROMPT_TEXT = (
    "USER: ASSISTANT: ASSISTANT:ASSISTANT ?\nAnswer the question using a single word or phrase.\n"
    "system\nuser\nassistant\nYou are a helpful assistant"
)


def create_tokenizer(special_tokens: list[str], bos_token: str | None = None, **named_tokens: str) -> Any:
    """Return a word-level tokenizer for the prompts and the generated questions."""
    backend = Tokenizer(models.WordLevel(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(TOKEN_PATTERN), "isolated"), decoders.Fuse()
    texts = [PROMPT_TEXT, *QUESTION_PREFIXES, *ANSWER_WORDS, " " + " ".join(QUESTION_PREFIXES + WORDS)]
    trainer = trainers.WordLevelTrainer(special_tokens=[*special_tokens, "<unk>"], show_progress=False)
    backend.train_from_iterator(texts, trainer)
    if bos_token:
        backend.post_processor = processors.TemplateProcessing(
            f"{bos_token} $A", special_tokens=[(bos_token, special_tokens.index(bos_token))]
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos_token, **named_tokens)


def create_text_config(
    tokenizer: Any,
    hidden_size: int,
    intermediate_size: int,
    layer_count: int,
    head_count: int,
    key_value_head_count: int,
    vocab_size: int,
) -> dict[str, Any]:
    return {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": head_count,
        "num_key_value_heads": key_value_head_count,
        "vocab_size": vocab_size,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")},
    }


def configure_llava(size: str) -> tuple[Any, Any]:
    """Return the config and the processor for `size`."""
    special_tokens = ["<s>", "</s>", "<pad>", "<image>"]
    tokenizer = create_tokenizer(special_tokens, "<s>", eos_token="</s>", pad_token="<pad>")
    text_sizes = (1024, 2752, 3, 8, 8, 768) if size == "reduced" else (4096, 11008, 32, 32, 32, 32064)
    text_config = create_text_config(tokenizer, *text_sizes)
    vision_hidden_size, vision_layer_count = (192, 4) if size == "reduced" else (1024, 24)
    config = transformers.LlavaConfig(
        text_config=text_config | {"model_type": "llama", "max_position_embeddings": 4096},
        vision_config={
            "model_type": "clip_vision_model",
            "hidden_size": vision_hidden_size,
            "intermediate_size": 4 * vision_hidden_size,
            "num_hidden_layers": vision_layer_count,
            "num_attention_heads": vision_hidden_size // 64,
            "image_size": 336,
            "patch_size": 14,
        },
        image_token_index=special_tokens.index("<image>"),
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336}),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA_TEMPLATE,
    )
    return config, processor


def configure_qwen2_vl(size: str) -> tuple[Any, Any]:
    """Return the config and the processor for `size`. An image is upscaled to 588 tokens, close to LLaVA's 576."""
    vision_tokens = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    special_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *vision_tokens.values()]
    tokenizer = create_tokenizer(special_tokens, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    text_sizes = (1024, 2752, 3, 8, 2, 768) if size == "reduced" else (3584, 18944, 28, 28, 4, 152064)
    text_config = create_text_config(tokenizer, *text_sizes)
    embedding_size, layer_count, head_count = (128, 2, 2) if size == "reduced" else (1280, 32, 16)
    rope_parameters = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = transformers.Qwen2VLConfig(
        text_config=text_config | {"rope_parameters": rope_parameters},
        vision_config={
            "embed_dim": embedding_size,
            "depth": layer_count,
            "num_heads": head_count,
            "hidden_size": text_config["hidden_size"],
        },
        **{name: special_tokens.index(token) for name, token in vision_tokens.items()},
    )
    image_processor = transformers.Qwen2VLImageProcessor(min_pixels=580 * 28 * 28, max_pixels=QWEN_MAX_PIXELS)
    video_processor = transformers.Qwen2VLVideoProcessor()
    processor = transformers.Qwen2VLProcessor(image_processor, tokenizer, video_processor, chat_template=QWEN_TEMPLATE)
    return config, processor


FAMILIES = {"llava": configure_llava, "qwen2_vl": configure_qwen2_vl}
FAMILY_OPTIONS: dict[str, dict[str, Any]] = {"llava": {}, "qwen2_vl": {"max_pixels": QWEN_MAX_PIXELS}}


def save_random_model(directory: Path, family: str, size: str) -> str:
    """Save a model and its processor in `directory`, and return that as a `model_name_or_path`."""
    config, processor = FAMILIES[family](size)
    torch.manual_seed(0)
    with torch.device(torch.accelerator.current_accelerator(check_available=True) or "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)
