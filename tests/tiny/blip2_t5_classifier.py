from tiny import blip2_t5


def build_model(directory):
    return blip2_t5.build_model(directory) | {"as_classifier": True, "hidden_size": 32}
