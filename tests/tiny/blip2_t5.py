from tokenizers import processors

from tiny import common
from tiny.blip2_opt import build_blip2


def build_model(directory):
    tokenizer = common.create_bpe_tokenizer(["<pad>", "</s>", "<image>"], eos_token="</s>", pad_token="<pad>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    text_config = {
        "model_type": "t5",
        "vocab_size": len(tokenizer),
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "feed_forward_proj": "gated-gelu",
        "decoder_start_token_id": 0,
        "bos_token_id": 1,
    }
    return build_blip2(directory, tokenizer, text_config)
