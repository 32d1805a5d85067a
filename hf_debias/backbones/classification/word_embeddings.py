"""The initial word embeddings of a classifier that is trained from scratch."""

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from hf_debias.processing.vocabularies import SPECIAL_ID_COUNT, WordVocabulary

RANDOM_EMBEDDING_SIZE = 300


def initialize_word_embeddings(vocabulary: WordVocabulary, name: str) -> Tensor:
    """Initialize each word as the mean of its subword embeddings in a text model, or randomly if it has none.

    Args:
        vocabulary: The words.
        name: The text model's Hub id or directory, or "random".

    Returns:
        [len(vocabulary), size] the embeddings. Those of the special ids are 0.
    """
    if name == "random":
        embeddings = torch.randn(len(vocabulary), RANDOM_EMBEDDING_SIZE)
    else:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModel.from_pretrained(name, dtype=torch.float32)
        weight = model.get_input_embeddings().weight.detach()
        weight = (weight - weight.mean(0)) / weight.std()
        embeddings = torch.randn(len(vocabulary), weight.shape[1])
        sequences = tokenizer(vocabulary.words, add_special_tokens=False).input_ids
        for word, token_ids in zip(vocabulary.words, sequences, strict=True):
            if token_ids and tokenizer.unk_token_id not in token_ids:
                embeddings[vocabulary.word_ids[word]] = weight[token_ids].mean(0)
    embeddings[:SPECIAL_ID_COUNT] = 0
    return embeddings
