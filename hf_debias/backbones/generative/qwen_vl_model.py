"""The original Qwen-VL checkpoint as a transformers model: Qwen2, and a vision encoder with the checkpoint's names."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, Qwen2Config, Qwen2ForCausalLM
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter, WeightRenaming

from hf_debias.errors import UserError, format_option

IMAGE_TOKEN_COUNT = 256  # also the size of both tables of positions
RESAMPLER_HEAD_SIZE = 128
NORM_EPSILON = 1e-6


def load_config(name: str, **hub_keywords: Any) -> Qwen2Config:
    """Convert a checkpoint's config.

    Args:
        name: A Hub id or a directory.
        hub_keywords: `revision`, `token` and `cache_dir`.

    Returns:
        The config of the equivalent Qwen2, with the vision encoder's as `visual`.
    """
    original, _ = PreTrainedConfig.get_config_dict(name, **hub_keywords)
    if "visual" not in original:
        raise UserError(f"{name} is a Qwen model for text alone. Use Qwen/Qwen-VL-Chat.")
    if "quantization_config" in original:
        raise UserError(f"{name} holds GPTQ weights. Use Qwen/Qwen-VL-Chat with {format_option('load_in_4bit')}.")
    return Qwen2Config(
        vocab_size=original["vocab_size"],
        hidden_size=original["hidden_size"],
        intermediate_size=original["intermediate_size"] // 2,  # the original counts both input projections
        num_hidden_layers=original["num_hidden_layers"],
        num_attention_heads=original["num_attention_heads"],
        num_key_value_heads=original["num_attention_heads"],
        rms_norm_eps=original["layer_norm_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": original["rotary_emb_base"]},
        # Beyond this length the original rescales its attention and positions, and Qwen2 does not.
        max_position_embeddings=original["seq_length"],
        tie_word_embeddings=False,
        visual=original["visual"],
        image_token_id=original["visual"]["image_start_id"] + 2,
    )


def _create_layer_norm(hidden_size: int) -> nn.LayerNorm:
    return nn.LayerNorm(hidden_size, NORM_EPSILON)


def _interpolate_positions(positions: Tensor, grid_size: int) -> Tensor:
    """A square table of positions, resampled to `grid_size` x `grid_size`."""
    source_size = round(len(positions) ** 0.5)
    table = positions.float().T.unflatten(1, (source_size, source_size))[None]
    return (
        functional.interpolate(table, size=(grid_size, grid_size), mode="bicubic")[0].flatten(1).T.to(positions.dtype)
    )


class VisionBlock(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, hidden_size: int, head_count: int, intermediate_size: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.ln_1, self.ln_2 = _create_layer_norm(hidden_size), _create_layer_norm(hidden_size)
        self.attn = nn.ModuleDict(
            {"in_proj": nn.Linear(hidden_size, 3 * hidden_size), "out_proj": nn.Linear(hidden_size, hidden_size)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(hidden_size, intermediate_size), "c_proj": nn.Linear(intermediate_size, hidden_size)}
        )

    def forward(self, patches: Tensor) -> Tensor:
        # Each head's query, key and value are adjacent, unlike those of the language model.
        projections = self.attn["in_proj"](self.ln_1(patches)).unflatten(-1, (self.head_count, 3, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*projections.unbind(3))
        patches = patches + self.attn["out_proj"](attended.transpose(1, 2).flatten(2))
        return patches + self.mlp["c_proj"](functional.gelu(self.mlp["c_fc"](self.ln_2(patches))))


class Resampler(nn.Module):
    """Learned queries that pool the patches into a fixed number of tokens."""

    def __init__(self, patch_hidden_size: int, hidden_size: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(IMAGE_TOKEN_COUNT, hidden_size))
        self.pos_embed = nn.Parameter(torch.empty(IMAGE_TOKEN_COUNT, hidden_size))
        self.kv_proj = nn.Linear(patch_hidden_size, hidden_size, bias=False)
        self.ln_q, self.ln_kv = _create_layer_norm(hidden_size), _create_layer_norm(hidden_size)
        self.attn = nn.MultiheadAttention(hidden_size, max(hidden_size // RESAMPLER_HEAD_SIZE, 1), batch_first=True)

    def forward(self, patches: Tensor, grid_size: int) -> Tensor:
        values = self.ln_kv(self.kv_proj(patches))
        queries = (self.ln_q(self.query) + self.pos_embed).expand(len(patches), -1, -1)
        return self.attn(
            queries, values + _interpolate_positions(self.pos_embed, grid_size), values, need_weights=False
        )[0]


class VisionEncoder(nn.Module):
    """The vision transformer and the resampler."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden_size, patch_size, output_size = config["width"], config["patch_size"], config["output_dim"]
        self.conv1 = nn.Conv2d(3, hidden_size, patch_size, patch_size, bias=False)
        self.positional_embedding = nn.Parameter(torch.empty(IMAGE_TOKEN_COUNT, hidden_size))
        self.ln_pre = _create_layer_norm(hidden_size)
        blocks = [
            VisionBlock(hidden_size, config["heads"], int(hidden_size * config["mlp_ratio"]))
            for _ in range(config["layers"])
        ]
        self.transformer = nn.ModuleDict({"resblocks": nn.Sequential(*blocks)})
        self.attn_pool = Resampler(hidden_size, output_size)
        self.ln_post = _create_layer_norm(output_size)
        self.proj = nn.Parameter(torch.empty(output_size, output_size))

    def forward(self, pixel_values: Tensor) -> Tensor:
        grid = self.conv1(pixel_values)
        grid_size = grid.shape[-1]
        patches = self.ln_pre(grid.flatten(2).mT + _interpolate_positions(self.positional_embedding, grid_size))
        return self.ln_post(self.attn_pool(self.transformer["resblocks"](patches), grid_size)) @ self.proj


class OriginalQwenVL(Qwen2ForCausalLM):
    """Qwen2 with the vision encoder as `visual`."""

    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(config)
        self.visual = VisionEncoder(config.visual)
        self.post_init()


# The vision encoder has modules called ln_1 and c_proj too, so the rules for a layer name the layer.
_LAYER_MODULE_NAMES = {
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.c_proj": "mlp.down_proj",
    "attn.c_attn": "self_attn.c_attn",
}
register_checkpoint_conversion_mapping(
    OriginalQwenVL.__name__,
    [
        WeightRenaming(r"^transformer\.visual\.", "visual."),
        WeightRenaming(r"^transformer\.wte\.", "model.embed_tokens."),
        WeightRenaming(r"^transformer\.ln_f\.", "model.norm."),
        *(
            WeightRenaming(rf"^transformer\.h\.(\d+)\.{old}\.", rf"model.layers.\1.{new}.")
            for old, new in _LAYER_MODULE_NAMES.items()
        ),
        *(
            WeightConverter(f"c_attn.{part}", [f"{name}_proj.{part}" for name in "qkv"], [Chunk(dim=0)])
            for part in ("weight", "bias")
        ),
    ],
    overwrite=True,
)
