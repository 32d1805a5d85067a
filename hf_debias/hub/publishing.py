"""Selects and filters the files that leave this machine when a model is pushed."""

import json
import logging
import pickle
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers.trainer import TRAINER_STATE_NAME

from hf_debias.backbones.base import Backbone
from hf_debias.errors import format_option
from hf_debias.hub.rare_entries import MIN_CLUSTER_COUNT, find_rare_entries, withhold_rare_entries
from hf_debias.serialization import checkpoint_files, model_files
from hf_debias.serialization.local_paths import anonymize_path, is_local_path, replace_local_paths
from hf_debias.serialization.model_files import ADAPTER_CONFIG, MANIFEST

logger = logging.getLogger(__name__)

# These are derived from the training questions and answers, except for the card, which each push renders again.
_PRIVATE_FILES = (
    model_files.HISTORY_FILE,
    model_files.PRIOR_FILE,
    model_files.TRAINED_QUESTIONS_FILE,
    model_files.RESULTS_FILE,
    model_files.CARD_FILE,
)
_SHARD_INDEX_FILE = ".metadata"  # of torch.distributed.checkpoint
_PATH_KEY = re.compile(r"(^|_)(file|path|dir)$")


def is_hub_id(name: str) -> bool:
    """Check whether `name` has the form of a Hub repository's id.

    Args:
        name: Any text.

    Returns:
        Whether the Hub accepts it as an id. No request is sent.
    """
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def get_public_base_model(backbone: Backbone[Any], hub_base_model: str | None) -> tuple[str | None, str | None]:
    """Get the base model that an upload refers to.

    Args:
        backbone: The backbone to upload.
        hub_base_model: The user's name for the base model.

    Returns:
        Its Hub id and revision. The id is `None` where there is no base model, or only a local one.
    """
    name, revision = backbone.base_model or (None, None)
    if name is not None and hub_base_model and hub_base_model != name and is_hub_id(hub_base_model):
        return hub_base_model, None
    return (name, revision) if name and is_hub_id(name) else (None, None)


def count_withheld_entries(backbone: Backbone[Any], include_rare_entries: bool = False) -> dict[str, int]:
    """Count the vocabulary entries that an upload omits.

    Args:
        backbone: The backbone to upload.
        include_rare_entries: Whether the user requested the complete vocabularies.

    Returns:
        The count for each of `words` and `answers` where it is above 0.
    """
    if include_rare_entries or not backbone.vocabularies:
        return {}
    return {name: len(entries) for name, entries in find_rare_entries(backbone.vocabularies).items() if entries}


def log_upload_limits(backbone: Backbone[Any], hub_base_model: str | None, include_rare_entries: bool = False) -> None:
    """Tell the user how the uploaded model differs from the local one.

    Args:
        backbone: The backbone to upload.
        hub_base_model: The user's name for the base model.
        include_rare_entries: Whether the user requested the complete vocabularies.
    """
    if backbone.base_model and not get_public_base_model(backbone, hub_base_model)[0]:
        logger.warning(
            f"Others cannot find the local base model. Give its Hub id with {format_option('hub_base_model')}."
        )
    if withheld_counts := count_withheld_entries(backbone, include_rare_entries):
        assert backbone.vocabularies is not None
        vocabularies = backbone.vocabularies.get_entries()
        descriptions = [f"{count:,} of {len(vocabularies[name]):,} {name}" for name, count in withheld_counts.items()]
        logger.warning(
            f"Withheld from the upload: {' and '.join(descriptions)}, which are not known to occur with at least "
            f"{MIN_CLUSTER_COUNT} training images or groups. The local model is complete. "
            f"{format_option('hub_include_rare_entries', True)} uploads them."
        )


def collect_public_files(
    backbone: Backbone[Any], directory: Path, hub_base_model: str | None = None, include_rare_entries: bool = False
) -> dict[str, bytes]:
    """Read a saved model or a checkpoint into memory, without local paths and rare vocabulary entries.

    Args:
        backbone: The backbone of the saved model.
        directory: What `save_pretrained` or a checkpoint wrote. It is not modified.
        hub_base_model: The Hub id to record for the base model.
        include_rare_entries: Whether to keep a classifier's complete vocabularies.

    Returns:
        The content of each file to upload, by its relative path. The model card is not among them.
    """
    withheld_counts = count_withheld_entries(backbone, include_rare_entries)
    paths = {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}
    if (directory / checkpoint_files.RUN_FILE).exists():  # the user may have put files into a checkpoint
        owned_names = checkpoint_files.list_checkpoint_files(directory)
        paths = {name: path for name, path in paths.items() if name.partition("/")[0] in owned_names}
    files = {
        name: _remove_local_details(name, path.read_bytes(), backbone, hub_base_model)
        for name, path in paths.items()
        # Optimizer state and sharded weights have a row for each withheld word.
        if path.name not in _PRIVATE_FILES
        and not ("words" in withheld_counts and checkpoint_files.is_training_state(name))
    }
    if withheld_counts:
        assert backbone.vocabularies is not None
        files |= withhold_rare_entries(backbone.vocabularies, files)
    return files


def _remove_local_details(name: str, content: bytes, backbone: Backbone[Any], hub_base_model: str | None) -> bytes:
    if PurePosixPath(name).name == _SHARD_INDEX_FILE:  # `storage_meta` holds the checkpoint's path
        return pickle.dumps(replace(pickle.loads(content), storage_meta=None))
    if name not in (MANIFEST, checkpoint_files.RUN_FILE, TRAINER_STATE_NAME) and not name.endswith("config.json"):
        return content
    values = json.loads(content)
    if name == ADAPTER_CONFIG:
        base_id, revision = get_public_base_model(backbone, hub_base_model)
        local_base = values["base_model_name_or_path"]
        values = _drop_path_keys(values)
        values |= {
            "base_model_name_or_path": base_id or (local_base and anonymize_path(local_base)),
            "revision": revision,
        }
    elif name == MANIFEST:
        values = replace_local_paths(values, anonymize_path)
        values["backbone"].pop("feature_probe", None)  # the hash of an image id, which a search over ids inverts
    elif name == checkpoint_files.RUN_FILE:
        # A resumed run does not compare the settings that are absent. `base_model` is a local directory's name.
        public_values = replace_local_paths(values, lambda _: "")
        values = {key: value for key, value in values.items() if value == public_values[key]}
        if backbone.base_model and not is_hub_id(backbone.base_model[0]):
            values.pop("base_model", None)
    elif name == TRAINER_STATE_NAME:
        values["best_model_checkpoint"] = None
    else:
        values = _drop_path_keys(values)
    return json.dumps(values, indent=2).encode()


def _drop_path_keys(config: Any) -> Any:
    """Remove keys such as `vocab_file` from a config. Loading resolves them again."""
    if not isinstance(config, dict):
        return config
    return {
        key: _drop_path_keys(value)
        for key, value in config.items()
        if not (_PATH_KEY.search(key) and isinstance(value, str) and is_local_path(value))
    }
