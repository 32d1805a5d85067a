from tiny import blip2_opt


def build_model(directory):
    return blip2_opt.build_model(directory) | {"as_classifier": True, "hidden_size": 32}
