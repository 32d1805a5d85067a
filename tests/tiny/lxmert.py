from transformers import LxmertConfig, LxmertModel

from tiny import common, updn

FEATURE_SIZE = 24


def build_model(directory):
    tokenizer = common.create_word_piece_tokenizer()
    config = LxmertConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=4,
        l_layers=1,
        r_layers=1,
        x_layers=2,
        visual_feat_dim=FEATURE_SIZE,
        initializer_range=0.2,
    )
    options = {"feature_model": updn.build_model(directory / "vision")["feature_model"], "hidden_size": 32}
    return common.save_model(directory, LxmertModel(config), tokenizer) | options
