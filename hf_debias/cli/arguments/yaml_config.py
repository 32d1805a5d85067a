"""Converts a `--config` file to flags."""

import json
from pathlib import Path

import yaml

from hf_debias.errors import UserError

_NULL_TAG = "tag:yaml.org,2002:null"


def read_config_flags(path: Path) -> dict[str, list[str]]:
    """Read a YAML file of flags.

    The result is parsed as flags, because `ArgumentParser.set_defaults` would skip the checks of `choices`, the
    conversion of list elements and `required`. Scalars keep their text, so `no` stays a valid `eval_strategy`.

    Args:
        path: A file with one `name: value` entry per flag.

    Returns:
        The command-line arguments of each key; none for a null value.
    """
    try:
        loader = yaml.SafeLoader(path.read_bytes())
        if (root := loader.get_single_node()) is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must contain `name: value` entries, such as `learning_rate: 1e-4`.")
        entries = {_format_value(loader, key): value for key, value in root.value}
        return {name: _format_arguments(loader, name, value) for name, value in entries.items()}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def _format_arguments(loader: yaml.SafeLoader, name: str, node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [f"--{name}", *(_format_value(loader, element) for element in node.value)]
    return [] if node.tag == _NULL_TAG else [f"--{name}={_format_value(loader, node)}"]


def _format_value(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return node.value
    return json.dumps(loader.construct_object(node, deep=True), default=str)
