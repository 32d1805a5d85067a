from tiny import updn


def build_model(directory):
    return updn.build_model(directory) | {"model_name_or_path": "smrl"}
