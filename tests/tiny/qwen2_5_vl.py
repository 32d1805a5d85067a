from transformers import Qwen2_5_VLConfig, Qwen2_5_VLProcessor, Qwen2VLVideoProcessor

from tiny.qwen2_vl import VISION_CONFIG, build_qwen


def build_model(directory):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
    vision_config = VISION_CONFIG | sizes | {"window_size": 32, "fullatt_block_indexes": [1]}
    return build_qwen(directory, Qwen2_5_VLConfig, Qwen2_5_VLProcessor, Qwen2VLVideoProcessor(), vision_config)
