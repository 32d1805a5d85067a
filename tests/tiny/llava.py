from transformers import CLIPImageProcessor, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

from tiny import common

CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | upper }}: {% for part in turn.content %}"
    "{{ '<image>\\n' if part.type == 'image' else part.text ~ ' ' }}{% endfor %}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)


def build_model(directory):
    special_tokens = ["<s>", "</s>", "<pad>", "<image>"]
    tokenizer = common.create_bpe_tokenizer(special_tokens, "<s>", adds_bos=True, eos_token="</s>", pad_token="<pad>")
    image_processor = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = LlavaProcessor(
        image_processor,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )
    config = LlavaConfig(
        vision_config=common.VISION_CONFIG | {"model_type": "clip_vision_model"},
        text_config=common.create_text_config(tokenizer) | {"model_type": "llama"},
        image_token_index=special_tokens.index("<image>"),
        image_seq_length=16,
    )
    return common.save_model(directory, LlavaForConditionalGeneration(config), processor)
