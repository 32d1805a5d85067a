"""An LXMERT that is small enough to train on a CPU. It is not pretrained, so LoRA adapts all its linear layers."""

from pathlib import Path

import torch
from peft import LoraConfig
from transformers import AutoTokenizer, LxmertConfig, LxmertModel

SMALL_LXMERT = "small-lxmert"  # the value of `Trial.model`
HIDDEN_SIZE = 64
TOKENIZER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
LORA_TARGETS = r"encoder\.(layer|x_layers)\.\d+\.(?!visn_).*\.(query|key|value|dense)"


def prepare_small_lxmert(output_directory: Path, lora_rank: int) -> tuple[str, LoraConfig]:
    """Save the model under `output_directory` unless it is there, and return its path and its LoRA config."""
    model_directory = output_directory / SMALL_LXMERT
    if not (model_directory / "tokenizer.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER_NAME)
        sizes = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 2 * HIDDEN_SIZE, "num_attention_heads": 4}
        layer_counts = {"l_layers": 1, "r_layers": 1, "x_layers": 1}
        torch.manual_seed(0)
        config = LxmertConfig(vocab_size=len(tokenizer), initializer_range=HIDDEN_SIZE**-0.5, **sizes, **layer_counts)
        LxmertModel(config).save_pretrained(model_directory)
        tokenizer.save_pretrained(model_directory)
    return str(model_directory), LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules=LORA_TARGETS)
