import torch
from transformers import Blip2Config, Blip2ForConditionalGeneration, Blip2Processor, BlipImageProcessor

from tiny import common

QUERY_TOKEN_COUNT = 4


def build_model(directory):
    tokenizer = common.create_bpe_tokenizer(
        ["<pad>", "</s>", "<image>"], "</s>", adds_bos=True, eos_token="</s>", pad_token="<pad>"
    )
    text_config = common.create_text_config(tokenizer) | {
        "model_type": "opt",
        "ffn_dim": 48,
        "init_std": 0.2,
        "max_position_embeddings": 128,
        "eos_token_id": tokenizer.encode("\n")[-1],  # as in the published model, a newline ends an answer
    }
    return build_blip2(directory, tokenizer, text_config)


def build_blip2(directory, tokenizer, text_config):
    config = Blip2Config(
        vision_config=common.VISION_CONFIG,
        qformer_config=common.VISION_CONFIG | {"vocab_size": 8},
        text_config=text_config,
        num_query_tokens=QUERY_TOKEN_COUNT,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = Blip2ForConditionalGeneration(config)
    for weight in (model.query_tokens, model.language_projection.weight):
        torch.nn.init.normal_(weight, std=0.5)
    processor = Blip2Processor(BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer, QUERY_TOKEN_COUNT)
    return common.save_model(directory, model, processor)
