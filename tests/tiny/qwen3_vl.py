from transformers import Qwen3VLConfig, Qwen3VLProcessor, Qwen3VLVideoProcessor

from tiny.qwen2_vl import VISION_CONFIG, build_qwen


def build_model(directory):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
    vision_config = VISION_CONFIG | sizes | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    # Three layers, so that both deepstack levels affect the text tokens.
    text_config = {"head_dim": 8, "num_hidden_layers": 3}
    return build_qwen(directory, Qwen3VLConfig, Qwen3VLProcessor, Qwen3VLVideoProcessor(), vision_config, **text_config)
