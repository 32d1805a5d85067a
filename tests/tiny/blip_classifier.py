from tiny import blip


def build_model(directory):
    return blip.build_model(directory) | {"as_classifier": True, "hidden_size": 32}
