"""`hf_debias.json`, which describes a saved model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from hf_debias.errors import UserError
from hf_debias.serialization.migration import VALUES_BEFORE_SETTING_EXISTED
from hf_debias.serialization.model_files import MANIFEST
from hf_debias.serialization.records import check_keys, deserialize_record, serialize_record, store_as
from hf_debias.serialization.weights import read_saved_json

FORMAT_VERSION = 1


class BackboneRecord(TypedDict, total=False):
    """What a backbone needs, besides its weights and vocabularies, to be loaded. The names are the stored keys."""

    options: dict[str, Any]
    base_sample: list[float]
    branches: list[str]
    hidden_size: int
    vocabulary_options: dict[str, Any]
    word_width: int
    feature_model: str | None
    feature_fingerprint: str
    features: str
    feature_probe: str | None


@dataclass(frozen=True)
class Manifest:
    """The content of `hf_debias.json`.

    Attributes:
        package_version: The version of hf_debias that saved the model.
        family: The backbone's name in the registry.
        method: The training method: a built-in name, or a user's `file.py:Class`.
        inference_method: The built-in method that computes the answers.
        settings: The method's settings, by flag name.
        pixel_scale: How deep images map to 8 bits.
        unreachable_answer_fraction: The fraction of training questions whose answer the model cannot output.
    """

    format_version: int = store_as("format_version")
    package_version: str = store_as("version")
    family: str = store_as("family")
    method: str = store_as("method")
    inference_method: str = store_as("answers_as")
    settings: dict[str, Any] = store_as("settings")
    backbone: BackboneRecord = store_as("backbone")
    pixel_scale: dict[str, list[float]] = store_as("pixel_scale", default_factory=dict)
    unreachable_answer_fraction: float | None = store_as("unreachable_answer_fraction", default=None)

    @classmethod
    def load(cls, path: Path) -> Manifest:
        """Read and check a manifest.

        Args:
            path: The file.

        Returns:
            The manifest.

        Raises:
            UserError: If the file is corrupt, has a newer format, or has an unknown or a missing key.
        """
        values = read_saved_json(path)
        if values.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{path} was saved by a newer hf_debias ({values['version']}). Upgrade to load it.")
        manifest = deserialize_record(cls, values, path)
        check_keys(manifest.backbone, BackboneRecord.__optional_keys__, path)
        return manifest

    def get_settings(self, names: Sequence[str], source: str) -> dict[str, Any]:
        """Get the settings of the inference method, so that none falls back to its current default.

        Args:
            names: The names of that method's settings.
            source: The file, for error messages.

        Returns:
            The value of each of `names`.

        Raises:
            UserError: If a setting is missing or unknown.
        """
        values = {name: value for name, value in VALUES_BEFORE_SETTING_EXISTED.items() if name in names} | self.settings
        # A user-defined method has additional settings, which only its training reads.
        check_keys(values, names if self.method == self.inference_method else values, source, names)
        return {name: values[name] for name in names}

    def save(self, directory: Path) -> None:
        """Write the manifest.

        Args:
            directory: The model's directory.
        """
        (directory / MANIFEST).write_text(json.dumps(serialize_record(self), indent=2, default=str))
