"""The original Qwen-VL compared with reference implementations, and the Qwen families with their published files."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, Qwen2Config, Qwen2ForCausalLM
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

import runs
import tiny
from hf_debias import Needs, UserError, VQAModel
from hf_debias.backbones.generative.qwen_vl import load_processor
from hf_debias.backbones.generative.qwen_vl_model import OriginalQwenVL, load_config
from runs import assert_close
from tiny import qwen_vl

PROMPT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
    "Picture 1:<img>{image_tokens}</img>\n{question}<|im_end|>\n<|im_start|>assistant\n"
)


def compute_reference_features(weights, image, vision_config):
    """Encode `image` from `weights` with the original checkpoint's keys, one attention head at a time."""
    weights = {name.removeprefix("transformer.visual."): value for name, value in weights.items()}
    image_size, grid_size = vision_config["image_size"], vision_config["image_size"] // vision_config["patch_size"]

    def apply_linear(name, states):
        return functional.linear(states, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def apply_layer_norm(name, states):
        return functional.layer_norm(
            states, states.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], 1e-6
        )

    def interpolate_positions(name):
        positions = weights[name].reshape(1, 16, 16, -1).permute(0, 3, 1, 2)
        positions = functional.interpolate(positions, (grid_size, grid_size), mode="bicubic", align_corners=False)
        return positions.permute(0, 2, 3, 1).reshape(grid_size**2, -1)

    def compute_attention(query, key, value):
        return (query @ key.T / math.sqrt(key.shape[1])).softmax(-1) @ value

    pixels = np.array(Image.open(image).convert("RGB").resize((image_size, image_size), Image.Resampling.BICUBIC)) / 255
    pixels = torch.tensor((pixels - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD).float().permute(2, 0, 1)
    states = functional.conv2d(pixels, weights["conv1.weight"], stride=vision_config["patch_size"]).flatten(1).T
    states = apply_layer_norm("ln_pre", states + interpolate_positions("positional_embedding"))
    for block in (f"transformer.resblocks.{index}" for index in range(vision_config["layers"])):
        qkv = apply_linear(f"{block}.attn.in_proj", apply_layer_norm(f"{block}.ln_1", states))
        heads = [compute_attention(*head.chunk(3, -1)) for head in qkv.chunk(vision_config["heads"], -1)]
        states = states + apply_linear(f"{block}.attn.out_proj", torch.cat(heads, -1))
        mlp_states = apply_linear(f"{block}.mlp.c_fc", apply_layer_norm(f"{block}.ln_2", states))
        states = states + apply_linear(f"{block}.mlp.c_proj", functional.gelu(mlp_states))

    states = apply_layer_norm("attn_pool.ln_kv", apply_linear("attn_pool.kv_proj", states))
    query = apply_layer_norm("attn_pool.ln_q", weights["attn_pool.query"]) + weights["attn_pool.pos_embed"]
    projections = (weights[f"attn_pool.attn.in_proj_{suffix}"].chunk(3) for suffix in ("weight", "bias"))
    key = states + interpolate_positions("attn_pool.pos_embed")
    qkv = map(functional.linear, (query, key, states), *projections, strict=True)
    heads = [compute_attention(*head) for head in zip(*(tensor.split(128, -1) for tensor in qkv), strict=True)]
    return apply_layer_norm("ln_post", apply_linear("attn_pool.attn.out_proj", torch.cat(heads, -1))) @ weights["proj"]


def convert_to_qwen2(weights, config):
    state = {
        "lm_head.weight": weights["lm_head.weight"],
        "model.embed_tokens.weight": weights["transformer.wte.weight"],
        "model.norm.weight": weights["transformer.ln_f.weight"],
    }
    module_names = {"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm", "attn.c_proj": "self_attn.o_proj"}
    module_names |= {"mlp.w1": "mlp.up_proj", "mlp.w2": "mlp.gate_proj", "mlp.c_proj": "mlp.down_proj"}
    for index in range(config["num_hidden_layers"]):
        old_prefix, new_prefix = f"transformer.h.{index}", f"model.layers.{index}"
        state |= {
            f"{new_prefix}.{new_name}.weight": weights[f"{old_prefix}.{name}.weight"]
            for name, new_name in module_names.items()
        }
        for suffix in ("weight", "bias"):
            chunks = zip("qkv", weights[f"{old_prefix}.attn.c_attn.{suffix}"].chunk(3), strict=True)
            state |= {f"{new_prefix}.self_attn.{name}_proj.{suffix}": chunk for name, chunk in chunks}
    shared_sizes = {
        name: config[name] for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    }
    sizes = {
        "intermediate_size": config["intermediate_size"] // 2,
        "num_key_value_heads": shared_sizes["num_attention_heads"],
    }
    model = Qwen2ForCausalLM(Qwen2Config(**shared_sizes, **sizes)).eval()
    model.load_state_dict(state)
    return model


def test_original_qwen_vl_matches_qwen2_with_reference_vision_encoder(tmp_path):
    torch.manual_seed(0)
    # A hidden size of 256 gives the resampler two attention heads.
    config = qwen_vl.CONFIG | {"hidden_size": 256, "visual": qwen_vl.CONFIG["visual"] | {"output_dim": 256}}
    directory = Path(qwen_vl.build_model(tmp_path / "model", config)["model_name_or_path"])
    backbone = VQAModel.from_pretrained(directory, prompt="{question}").backbone
    groups = runs.create_ragged_groups(tmp_path)
    weights, tokenizer = torch.load(directory / "pytorch_model.bin"), backbone.pretrained.processor.tokenizer
    batch, qwen2, expected = backbone.collator(groups, Needs(), with_labels=True), convert_to_qwen2(weights, config), []
    for group, image in zip(groups, backbone.image_encoder.encode(batch["images"], backbone.device), strict=True):
        expected_features = compute_reference_features(weights, group[0].image, config["visual"])
        torch.testing.assert_close(image["features"], expected_features, rtol=1e-3, atol=2e-3)
        for example in group:
            prompt = tokenizer.encode(PROMPT.format(image_tokens="<imgpad>" * 256, question=example.text))
            embeddings = qwen2.model.embed_tokens(torch.tensor(prompt + tokenizer.encode(example.answer))).detach()
            start = prompt.index(config["visual"]["image_start_id"]) + 1
            embeddings[start : start + 256] = image["features"]
            expected.append(qwen2(inputs_embeds=embeddings[None]).logits[0, len(prompt) - 1 :])
    torch.testing.assert_close(backbone(batch).joint.logits, torch.cat(expected), rtol=1e-3, atol=2e-3)


def test_original_qwen_vl_loads_every_weight_of_published_index_at_full_size(outside_data):
    directory = outside_data / "model_files" / "qwen-vl-chat"
    weight_index = json.loads((directory / "pytorch_model.bin.index.json").read_text())
    shapes = qwen_vl.get_weight_shapes(json.loads((directory / "config.json").read_text()))
    state = {
        name: torch.empty(shapes[name], dtype=torch.bfloat16, device="meta") for name in weight_index["weight_map"]
    }
    config = load_config(str(directory))
    model, loading_info = OriginalQwenVL.from_pretrained(
        None, config=config, state_dict=state, device_map="meta", use_kernels=False, output_loading_info=True
    )
    assert not any(loading_info.values()), loading_info
    assert 2 * model.num_parameters() == weight_index["metadata"]["total_size"]


def test_converted_tokenizer_matches_qwen2_ids_and_published_control_tokens(outside_data):
    tokenizer = load_processor(str(outside_data / "model_files" / "qwen-vl-chat")).tokenizer
    control_token_ids = {
        "<|endoftext|>": 151643,
        "<|im_end|>": 151645,
        "<ref>": 151851,
        "<img>": 151857,
        "<imgpad>": 151859,
    }
    assert tokenizer.encode("".join(control_token_ids)) == list(control_token_ids.values())
    qwen2_tokenizer = AutoProcessor.from_pretrained(outside_data / "model_files" / "qwen2-vl").tokenizer
    for text in ("What's on bus 12345?\n  Two cafe\u0301s", "这是什么颜色？", "T2-weighted 🍌"):
        assert tokenizer.encode(text) == qwen2_tokenizer.encode(text)


@pytest.mark.parametrize(
    ("config_update", "message"), [({"visual": None}, "for text alone"), ({"quantization_config": {"bits": 4}}, "GPTQ")]
)
def test_from_pretrained_raises_on_text_only_or_gptq_qwen_checkpoint(config_update, message, tmp_path):
    shutil.copytree(tiny.get_model_options("qwen_vl")["model_name_or_path"], tmp_path, dirs_exist_ok=True)
    config = {name: value for name, value in (qwen_vl.CONFIG | config_update).items() if value is not None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        VQAModel.from_pretrained(tmp_path)


def test_picture_label_is_saved_with_adapter(tmp_path):
    runs.create_trainer("qwen_vl", tmp_path, picture_label="Picture 1: ").model.save_pretrained(tmp_path)
    assert "Picture 1: <img>" in VQAModel.from_pretrained(tmp_path).backbone.collator.prompt.answer_context


def test_qwen2_vl_default_max_pixels_applies_to_published_processor_and_saved_adapter(outside_data, tmp_path):
    base_directory = shutil.copytree(
        outside_data / "model_files" / "qwen2-vl", tmp_path / "base", copy_function=shutil.copyfile
    )
    base_directory.chmod(0o755)
    tiny_config = AutoConfig.from_pretrained(tiny.get_model_options("qwen2_vl")["model_name_or_path"])
    published_config = AutoConfig.from_pretrained(base_directory)
    tiny_config.text_config.vocab_size, tiny_config.vision_config.patch_size = (
        published_config.text_config.vocab_size,
        14,
    )
    tiny_config.update({name: getattr(published_config, name) for name in tiny.qwen2_vl.VISION_TOKENS})
    AutoModelForImageTextToText.from_config(tiny_config).save_pretrained(base_directory)
    model = runs.create_trainer({"model_name_or_path": str(base_directory)}, tmp_path / "run").model
    model.save_pretrained(tmp_path / "run")

    photo, turn = Image.new("RGB", (1600, 1200)), [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    processor = AutoProcessor.from_pretrained(tmp_path / "run")
    prompt = processor.apply_chat_template([{"role": "user", "content": turn}], add_generation_prompt=True)
    expected_inputs = processor(text=prompt, images=[photo], return_tensors="pt")
    inputs = model.backbone.image_encoder.loader.preprocess(photo)
    assert 0.9 * 640**2 < len(inputs["span"]) * 28**2 <= 640**2
    assert_close(inputs["pixel_values"], expected_inputs["pixel_values"])
    assert (
        model.backbone.collator.prompt.encode_multimodal_prompts(["What is it?"], inputs["span"].tolist())
        == expected_inputs["input_ids"].tolist()
    )
