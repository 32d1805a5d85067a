from transformers import Idefics3Config, Idefics3ForConditionalGeneration, Idefics3ImageProcessor, Idefics3Processor

from tiny import common

CHAT_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}:{{ ' ' if turn.content[0].type == 'text' }}"
    "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '<end_of_utterance>\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def build_model(directory):
    tile_tokens = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special_tokens = [
        "<|im_start|>",
        "<pad>",
        "<end_of_utterance>",
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
    ]
    tokenizer = common.create_bpe_tokenizer(
        special_tokens + tile_tokens, "<|im_start|>", eos_token="<end_of_utterance>", pad_token="<pad>"
    )
    image_processor = Idefics3ImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(image_processor, tokenizer, image_seq_len=4, chat_template=CHAT_TEMPLATE)
    config = Idefics3Config(
        vision_config=common.VISION_CONFIG,
        text_config=common.create_text_config(tokenizer) | {"model_type": "llama"},
        image_token_id=special_tokens.index("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    return common.save_model(directory, Idefics3ForConditionalGeneration(config), processor)
