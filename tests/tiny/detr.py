"""A tiny object detector, for use as `feature_model`."""

from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor, ResNetConfig

from tiny import common


def build_model(directory):
    resnet_config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = DetrConfig(
        backbone_config=resnet_config,
        d_model=16,
        num_queries=8,
        init_std=0.5,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
    )
    processor = DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 64})
    return common.save_model(directory, DetrForObjectDetection(config), processor)
