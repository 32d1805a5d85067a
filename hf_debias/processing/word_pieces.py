"""Corrects the spacing of BERT's decoder, which outputs "x - ray" and "3. 5"."""

import copy
from typing import Any

from tokenizers import Regex, decoders
from transformers import PreTrainedTokenizerFast

_SPURIOUS_SPACE_PATTERN = "|".join(
    [
        r" (?=[-/'_%)\]:;])",
        r"(?<=[-/'_(\[~$#]) ",
        r"(?<=\d\.|\d :) (?=\d)",
        r"(?<=\d,) (?=\d{3}\b)",
    ]
)


def add_punctuation_decoder(tokenizer: Any) -> PreTrainedTokenizerFast:
    """Add a rule that removes the spaces around punctuation. It is saved with the tokenizer.

    Args:
        tokenizer: A WordPiece tokenizer, which is not modified.

    Returns:
        A tokenizer with the same tokens.
    """
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.decoder = decoders.Sequence(
        [decoders.WordPiece(), decoders.Fuse(), decoders.Replace(Regex(_SPURIOUS_SPACE_PATTERN), "")]
    )
    # This is the generic class, because BERT's class rebuilds its decoder when it loads.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=tokenizer.model_input_names,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )
