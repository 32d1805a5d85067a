"""Configs and tokenizers that the tiny models share."""

import re
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import BertTokenizer, PreTrainedTokenizerFast

CORPUS = [
    "What color is the circle square triangle star hexagon? Is there a? How many objects shapes are there?",
    "USER: ASSISTANT: User: Assistant: Answer the question using a single word or phrase. Give a very brief answer.",
    " red green blue yes no 1 2 3",  # the other colors take several tokens
]
# `initializer_range` exceeds the default of 0.02, so that a wrong mask or position id changes the logits.
TEXT_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.2,
}


def create_bpe_tokenizer(special_tokens, bos_token=None, adds_bos=False, **token_options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False)
    )
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            f"{bos_token} $A", special_tokens=[(bos_token, backend.token_to_id(bos_token))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos_token, **token_options)


def create_word_piece_tokenizer():
    characters = string.ascii_lowercase + string.digits
    tokens = {*re.findall(r"\w+", " ".join(CORPUS).lower()), *characters, *string.punctuation}
    subwords = [f"##{character}" for character in characters]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(tokens), *subwords]
    return BertTokenizer(vocab={token: index for index, token in enumerate(vocabulary)})


def create_text_config(tokenizer):
    token_ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    return TEXT_CONFIG | token_ids | {"vocab_size": len(tokenizer)}


def save_model(directory, model, processor):
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return {"model_name_or_path": str(directory)}
