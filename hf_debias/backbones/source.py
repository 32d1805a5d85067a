"""Identifies a model from its configuration files, and then loads its backbone."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from hf_debias.backbones.base import Backbone, BackboneComponents
from hf_debias.backbones.loading import ModelReference, load_adapted_model, load_base_model, resolve_base_model
from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.pretrained import MERGED_OPTIONS_KEY, PretrainedComponent, PretrainedSpec
from hf_debias.backbones.registry import CLASSIFIER_SUFFIX, get_backbone_class, get_family, list_from_scratch_families
from hf_debias.errors import UserError, format_option
from hf_debias.features.extractor import ExtractorOptions
from hf_debias.features.region_provider import RegionProvider
from hf_debias.features.region_store import RegionStore
from hf_debias.serialization.local_paths import resolve_anonymized_path
from hf_debias.serialization.manifest import BackboneRecord, Manifest
from hf_debias.serialization.model_files import ADAPTER_CONFIG, MANIFEST
from hf_debias.serialization.records import check_keys
from hf_debias.serialization.weights import read_saved_json

_UNUSED_FILE_PATTERNS = ["*/*", "*.h5", "*.msgpack", "*.ot", "*.onnx", "*.gguf"]
_PICKLE_PATTERNS = ["*.bin"]


@dataclass(frozen=True)
class ModelSource:
    """A model that has been identified but not loaded. Creating one rejects the options that do not apply to it.

    Attributes:
        origin: A Hub id, a directory, the name of a family that is trained from scratch, or a loaded model.
        options: The user's options.
        family: The backbone's name in the registry.
        manifest: What `VQAModel.save_pretrained` wrote; `None` for a base model or another tool's adapter.
        base_reference: The base model, if `origin` is an adapter.
    """

    origin: Any
    options: BackboneOptions
    family: str
    manifest: Manifest | None = None
    base_reference: ModelReference | None = None

    def __post_init__(self) -> None:
        if self.options.as_classifier and not self.family.endswith(CLASSIFIER_SUFFIX):
            raise UserError(
                f"{format_option('as_classifier')} takes a BLIP or BLIP-2 that has no adapter yet. Omit it."
            )
        names = self.backbone_class.list_option_names(self.family) | {"as_classifier"}
        description = self.spec.display_name if self.spec else self.family
        if self.options.dtype == "float32":  # the dtype of a model that has no other
            names.add("dtype")
        if self.base_reference:
            names.add("base_model")
        elif self.options.base_model:
            description = "a model that is not an adapter"
        if self.manifest:
            names.add("model_revision")
        self.options.check_applicable(names, description)

    @classmethod
    def identify(cls, origin: Any, options: BackboneOptions) -> ModelSource:
        """Find a model's family, downloading no weights.

        Args:
            origin: A Hub id, a directory, the name of a family that is trained from scratch, or a loaded model.
                A `ModelSource` is not identified again.
            options: The user's options.

        Returns:
            The source.
        """
        if isinstance(origin, cls):
            return replace(origin, options=options)
        if isinstance(origin, torch.nn.Module):
            config = getattr(origin, "config", None)
            values = config.to_dict() if isinstance(config, PreTrainedConfig) else {"model_type": type(origin).__name__}
            return cls(origin, options, get_family(values, options.as_classifier))
        name = os.path.expanduser(origin)  # noqa: PTH111 (Path would normalize a Hub id)
        if name in list_from_scratch_families() and not (Path(name) / MANIFEST).exists():
            return cls(name, options, name)
        manifest_path, adapter_path = (_find_file(name, filename, options) for filename in (MANIFEST, ADAPTER_CONFIG))
        manifest = Manifest.load(manifest_path) if manifest_path else None
        base_reference = resolve_base_model(read_saved_json(adapter_path), options) if adapter_path else None
        if manifest:
            return cls(name, options, manifest.family, manifest, base_reference)
        config = _read_config(base_reference or (name, options.model_revision), options)
        return cls(
            name, options, get_family(config, options.as_classifier and not base_reference), None, base_reference
        )

    @property
    def backbone_class(self) -> type[Backbone[Any]]:
        """The class of `family`."""
        return get_backbone_class(self.family)

    @property
    def spec(self) -> PretrainedSpec | None:
        """The specification of the pretrained model, if the family has one."""
        return self.backbone_class.get_spec(self.family)

    @property
    def record(self) -> BackboneRecord:
        """The backbone's part of the manifest; empty without a manifest."""
        return self.manifest.backbone if self.manifest else {}

    @property
    def is_saved(self) -> bool:
        """Whether `origin` has trained weights: an adapter, or a model that was trained from scratch."""
        return bool(self.manifest or self.base_reference)

    @property
    def needs_images(self) -> bool:
        """False if stored features replace the image files."""
        return not (self.options.features or "features" in self.record)

    @property
    def pretrained_reference(self) -> ModelReference:
        """The transformers model of a family that has a `spec`."""
        return self.base_reference or (self.origin, self.options.model_revision)

    def fetch_directory(self) -> Path:
        """Return the directory of a saved model, downloading it if it is on the Hub."""
        if Path(self.origin).is_dir():
            return Path(self.origin)
        revision, hub_keywords = self.options.model_revision, self.options.hub_keywords
        return Path(snapshot_download(self.origin, revision=revision, ignore_patterns=["*/*"], **hub_keywords))

    def list_pretrained_models(self) -> list[ModelReference]:
        """Return the pretrained models that loading and training read."""
        references = [self.pretrained_reference] if self.spec else []
        if self.backbone_class.default_feature_model and (feature_model := self._resolve_features()[1]):
            references.append((feature_model, None))
        reads_word_embeddings = "word_embeddings" in self.backbone_class.training_option_names and not self.is_saved
        if reads_word_embeddings and self.options.word_embeddings != "random":
            references.append((self.options.word_embeddings, None))
        return references

    def download(self) -> None:
        """Download all that loading and training need, so that they work offline."""
        if self.is_saved:
            self.fetch_directory()
        for name, revision in self.list_pretrained_models():
            if not Path(name).is_dir():
                keywords = {"revision": revision, **self.options.hub_keywords}
                directory = snapshot_download(
                    name, ignore_patterns=_UNUSED_FILE_PATTERNS + _PICKLE_PATTERNS, **keywords
                )
                if not any(Path(directory).glob("*.safetensors")):
                    snapshot_download(name, ignore_patterns=_UNUSED_FILE_PATTERNS, **keywords)

    def load(self, device: torch.device, processor: Any = None) -> Backbone[Any]:
        """Load the backbone.

        Args:
            device: Where to load it.
            processor: The processor to use instead of the model's.

        Returns:
            The backbone, with its trained weights if it has any.
        """
        if processor is not None and not self.spec:
            raise UserError(f"{self.family} has no processor. Omit `processing_class`.")
        options = self._add_recorded_options(self.options, self.record.get("options", {}))
        if "hidden_size" in self.record:
            options.check_matches({"hidden_size": self.record["hidden_size"]}, "the saved model")
            options = replace(options, hidden_size=self.record["hidden_size"])
        if pretrained := self._load_pretrained(options, device, processor):
            options = self._resolve_options(options, pretrained)
        regions = self._load_regions(device) if self.backbone_class.default_feature_model else None
        options = replace(options, hub_keywords={})  # a pickled model must not contain the token
        backbone = self.backbone_class(BackboneComponents(self.family, options, device, pretrained, regions))
        backbone.vocabulary_options = self.record.get("vocabulary_options", {})
        if self.is_saved:
            directory = self.fetch_directory()
            backbone.restore_layers(directory, self.record)
            backbone.load_weights(directory)
        if self.manifest and backbone.image_encoder:
            backbone.image_encoder.loader.pixel_scale = backbone.pixel_scale | self.manifest.pixel_scale
        return backbone

    def _add_recorded_options(self, options: BackboneOptions, recorded: dict[str, Any]) -> BackboneOptions:
        check_keys(
            recorded, self.backbone_class.saved_option_names, f"The record of the options of {self.origin!s:.200}"
        )
        return options.with_defaults(recorded)

    def _load_pretrained(
        self, options: BackboneOptions, device: torch.device, processor: Any
    ) -> PretrainedComponent | None:
        if not self.spec:
            return None
        if not self.is_saved:
            return load_base_model(self.spec, self.origin, options, device, processor)
        if not self.base_reference:
            raise UserError(f"{self.origin} has no {ADAPTER_CONFIG}. Copy the model again.")
        weight_sample = self.record.get("base_sample")
        return load_adapted_model(
            self.spec, self.fetch_directory(), self.base_reference, weight_sample, options, device, processor
        )

    def _resolve_options(self, options: BackboneOptions, pretrained: PretrainedComponent) -> BackboneOptions:
        is_quantized = bool(getattr(pretrained.base_model, "is_loaded_in_4bit", False))
        if isinstance(self.origin, torch.nn.Module):
            dtype_name = str(pretrained.dtype).removeprefix("torch.")
            options.check_matches({"load_in_4bit": is_quantized, "dtype": dtype_name}, "the loaded model")
        merged_options = {} if self.is_saved else getattr(pretrained.config, MERGED_OPTIONS_KEY, {})
        if self.backbone_class.kind == "generator":
            options = self._add_recorded_options(options, merged_options)
        defaults = self.backbone_class.get_default_options(pretrained.processor, not (self.is_saved or merged_options))
        return replace(options.with_defaults(defaults), load_in_4bit=is_quantized)

    def _resolve_features(self) -> tuple[str | None, str | None]:
        """Return the store's directory and the extractor's name: the user's, or the saved model's, or the default."""
        directory, feature_model = self.options.features, self.options.feature_model
        if not directory and not feature_model:
            if "features" in self.record:
                directory = resolve_anonymized_path(self.record["features"], "features")
            else:
                name = self.record.get("feature_model") or self.backbone_class.default_feature_model
                feature_model = resolve_anonymized_path(name or "", "feature_model")
        return directory, feature_model or RegionStore(directory or "").metadata.feature_model

    def _load_regions(self, device: torch.device) -> RegionProvider:
        cache_size_gb = None if self.options.cache_features is False else self.options.feature_cache_gb
        extractor_options = ExtractorOptions(device, cache_size_gb, self.options.hub_keywords)
        return RegionProvider(*self._resolve_features(), extractor_options, self.record)


def _find_file(name: str, filename: str, options: BackboneOptions) -> Path | None:
    try:
        path = cached_file(
            name,
            filename,
            revision=options.model_revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **options.hub_keywords,
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"'{name}' is not a directory, one of {', '.join(list_from_scratch_families())}, or an accessible Hub "
            f"model. Check the spelling, or log in with `hf auth login`.\n{error}"
        ) from error
    return Path(path) if path else None


def _read_config(reference: ModelReference, options: BackboneOptions) -> dict[str, Any]:
    config, _ = PreTrainedConfig.get_config_dict(reference[0], revision=reference[1], **options.hub_keywords)
    if "model_type" not in config:
        raise UserError(f"{reference[0]} contains no model: it has no {MANIFEST}, {ADAPTER_CONFIG} or config.json.")
    return config
