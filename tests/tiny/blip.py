from transformers import BlipConfig, BlipForQuestionAnswering, BlipImageProcessor, BlipProcessor

from tiny import common


def build_model(directory):
    tokenizer = common.create_word_piece_tokenizer()
    text_config = common.TEXT_CONFIG | {
        "vocab_size": len(tokenizer) + 1,
        "bos_token_id": len(tokenizer),  # as in the published model, this id is not in the tokenizer
        "sep_token_id": tokenizer.sep_token_id,
        "max_position_embeddings": 96,
    }
    vision_config = common.VISION_CONFIG | {"hidden_size": text_config["hidden_size"]}
    config = BlipConfig(text_config=text_config, vision_config=vision_config, initializer_range=0.2)
    processor = BlipProcessor(BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer)
    return common.save_model(directory, BlipForQuestionAnswering(config), processor)
