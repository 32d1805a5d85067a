from transformers import ViTConfig, ViTImageProcessor, ViTModel

from tiny import common


def build_model(directory):
    ViTModel(ViTConfig(**common.VISION_CONFIG | {"image_size": 48})).save_pretrained(directory)
    ViTImageProcessor(size={"height": 48, "width": 48}).save_pretrained(directory)
    return {
        "model_name_or_path": "updn",
        "feature_model": str(directory),
        "word_embeddings": "random",
        "hidden_size": 32,
    }
