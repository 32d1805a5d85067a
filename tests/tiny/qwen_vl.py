"""Qwen-VL in the original checkpoint format: its config, a .bin file with its keys, and a tiktoken vocabulary."""

import base64
import json

import torch

TOKENS = [bytes([byte]) for byte in range(256)] + [b"re", b"red", b"no", b"ye", b"yes", b"is", b" is"]
CONFIG = {
    "model_type": "qwen",
    "auto_map": {
        "AutoConfig": "configuration_qwen.QWenConfig",
        "AutoModelForCausalLM": "modeling_qwen.QWenLMHeadModel",
    },
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "layer_norm_epsilon": 1e-6,
    "rotary_emb_base": 10000,
    "seq_length": 2048,
    "visual": {
        "image_start_id": len(TOKENS) + 214,
        "image_size": 32,
        "patch_size": 8,
        "width": 16,
        "heads": 2,
        "layers": 2,
        "mlp_ratio": 1.5,
        "output_dim": 32,
    },
}


def get_weight_shapes(config):
    """Return the shape of each weight, by its key in the original checkpoint."""
    vision_config, hidden_size, intermediate_size = (
        config["visual"],
        config["hidden_size"],
        config["intermediate_size"] // 2,
    )
    vision_size, patch_size, mlp_size = (
        vision_config["width"],
        vision_config["patch_size"],
        int(vision_config["width"] * vision_config["mlp_ratio"]),
    )
    shapes = {"lm_head.weight": (config["vocab_size"], hidden_size)}

    def add_module(name, *shape, bias=False):
        shapes[f"transformer.{name}.weight"] = shape
        if bias:
            shapes[f"transformer.{name}.bias"] = shape[:1]

    add_module("wte", config["vocab_size"], hidden_size)
    add_module("ln_f", hidden_size)
    for layer in (f"h.{index}" for index in range(config["num_hidden_layers"])):
        add_module(f"{layer}.ln_1", hidden_size)
        add_module(f"{layer}.ln_2", hidden_size)
        add_module(f"{layer}.attn.c_attn", 3 * hidden_size, hidden_size, bias=True)
        add_module(f"{layer}.attn.c_proj", hidden_size, hidden_size)
        add_module(f"{layer}.mlp.w1", intermediate_size, hidden_size)
        add_module(f"{layer}.mlp.w2", intermediate_size, hidden_size)
        add_module(f"{layer}.mlp.c_proj", hidden_size, intermediate_size)
    add_module("visual.conv1", vision_size, 3, patch_size, patch_size)
    add_module("visual.ln_pre", vision_size, bias=True)
    for block in (f"visual.transformer.resblocks.{index}" for index in range(vision_config["layers"])):
        add_module(f"{block}.ln_1", vision_size, bias=True)
        add_module(f"{block}.ln_2", vision_size, bias=True)
        add_module(f"{block}.attn.in_proj", 3 * vision_size, vision_size, bias=True)
        add_module(f"{block}.attn.out_proj", vision_size, vision_size, bias=True)
        add_module(f"{block}.mlp.c_fc", mlp_size, vision_size, bias=True)
        add_module(f"{block}.mlp.c_proj", vision_size, mlp_size, bias=True)
    add_module("visual.attn_pool.kv_proj", hidden_size, vision_size)
    add_module("visual.attn_pool.attn.out_proj", hidden_size, hidden_size, bias=True)
    for norm in ("attn_pool.ln_q", "attn_pool.ln_kv", "ln_post"):
        add_module(f"visual.{norm}", hidden_size, bias=True)
    parameter_shapes = {
        "positional_embedding": (256, vision_size),
        "attn_pool.query": (256, hidden_size),
        "attn_pool.pos_embed": (256, hidden_size),
        "attn_pool.attn.in_proj_weight": (3 * hidden_size, hidden_size),
        "attn_pool.attn.in_proj_bias": (3 * hidden_size,),
        "proj": (hidden_size, hidden_size),
    }
    return shapes | {f"transformer.visual.{name}": shape for name, shape in parameter_shapes.items()}


def build_model(directory, config=CONFIG):
    directory.mkdir(parents=True)
    weights = {
        name: 0.2 * torch.randn(shape) + (".ln_" in name and name.endswith("weight"))
        for name, shape in get_weight_shapes(config).items()
    }
    torch.save(weights, directory / "pytorch_model.bin")
    (directory / "config.json").write_text(json.dumps(config))
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS))
    (directory / "qwen.tiktoken").write_bytes(b"".join(lines))
    return {"model_name_or_path": str(directory)}
