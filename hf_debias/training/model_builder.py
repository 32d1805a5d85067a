"""Combines a backbone and an objective for training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from hf_debias.backbones.base import Backbone
from hf_debias.backbones.loading import check_same_vocabulary
from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.source import ModelSource
from hf_debias.data.examples import VQAExample, create_examples
from hf_debias.data.images.decoding import DECODER_VERSION
from hf_debias.data.images.identity import index_references
from hf_debias.data.images.pixel_scale import update_pixel_scale
from hf_debias.data.images.records import fit_scale_on_records, inspect_images
from hf_debias.errors import UserError
from hf_debias.model import VQAModel
from hf_debias.objectives import Objective, get_objective_class
from hf_debias.serialization.local_paths import resolve_if_local
from hf_debias.serialization.model_files import list_model_directories
from hf_debias.serialization.weights import read_trained_questions
from hf_debias.training.config import DebiasConfig
from hf_debias.training.sampling.dataset import TrainingData

# The options that a config may set on a `VQAModel`. All others take effect while a model loads.
_POST_LOAD_OPTIONS = (
    *("lora_r", "lora_alpha", "lora_dropout", "disable_dropout", "max_answers", "word_embeddings"),
    *("max_new_tokens", "share_images", "max_batch_tokens"),
)


class ModelBuilder:
    """Validates a model and a config when it is created, before `build` loads any weights.

    Args:
        model: A `VQAModel`, or anything that `ModelSource.identify` takes.
        args: The run's config.
    """

    def __init__(self, model: Any, args: DebiasConfig) -> None:
        self.args, self.options = args, args.get_backbone_options()
        self.source = model if isinstance(model, VQAModel) else ModelSource.identify(model, self.options)
        backbone_class = type(model.backbone) if isinstance(self.source, VQAModel) else self.source.backbone_class
        self.backbone_type, self.max_aspect_ratio = backbone_class.kind, backbone_class.max_aspect_ratio
        self.needs_images = self.source.needs_images
        self.objective_class = get_objective_class(args.method, self.backbone_type, args.get_objective_settings())

    def build(self, data: TrainingData, examples: Sequence[VQAExample], processor: Any, peft_config: Any) -> VQAModel:
        """Load the backbone, and add the trainable weights and the objective.

        Args:
            data: The run's data.
            examples: The labeled training examples.
            processor: The processor to use instead of a base model's, or `None`.
            peft_config: A `LoraConfig` to use instead of the `lora_*` options, or `None`.

        Returns:
            The model to train.
        """
        if isinstance(self.source, VQAModel):
            if processor is not None:
                check_same_vocabulary(processor, self.source.processor)
            backbone = self.source.backbone
            backbone.options = _merge_options(backbone, self.options)
        else:
            backbone = self.source.load(self.args.device, processor)
        if backbone.regions:
            validation_examples = [
                example for table in data.validation_sets.values() for example in create_examples(table)
            ]
            backbone.regions.loader.check_references([*examples, *validation_examples])
        _apply_pixel_scale(backbone, data)
        backbone.prepare_training(examples, peft_config)
        settings = self.args.get_objective_settings()
        objective = (self.objective_class if settings.debias_strength else Objective)(settings, backbone.layout)
        backbone.add_branches(objective.needs)
        # A user-defined method is recorded by its file's name, without the path.
        model = VQAModel(backbone, objective.to(backbone.device), Path(self.args.method).name)
        if isinstance(self.source, VQAModel):
            model.trained_questions = self.source.trained_questions
        else:
            model.trained_questions = read_trained_questions(self.list_input_directories(backbone))
        if self.options.disable_dropout:
            disable_dropout(model)
        return model

    def list_input_directories(self, backbone: Backbone[Any]) -> list[Path]:
        """List the local directories that a run must not overwrite.

        Args:
            backbone: The loaded backbone.

        Returns:
            The directories that it was loaded from.
        """
        origin = self.source.directory if isinstance(self.source, VQAModel) else self.source.origin
        names = [origin, backbone.base_model and backbone.base_model[0]]
        if regions := backbone.regions:
            names += [regions.store and regions.store.directory, regions.extractor and regions.extractor.name]
        return list_model_directories(names)


def disable_dropout(model: nn.Module) -> None:
    """Set every dropout probability to 0.

    Args:
        model: The module, which is modified in place.
    """
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("dropout", "attention_dropout"):  # probabilities that are passed to functions
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def _merge_options(backbone: Backbone[Any], options: BackboneOptions) -> BackboneOptions:
    """Return the options of a loaded `backbone`, updated with those of a config."""
    pretrained, regions = backbone.pretrained, backbone.regions
    current_values = vars(backbone.options) | backbone.get_saved_options()
    current_values |= {
        "as_classifier": backbone.kind == "classifier",
        "dtype": str(pretrained.dtype).removeprefix("torch.") if pretrained else "float32",
        "base_model": pretrained and pretrained.name,
        "features": regions and regions.store and str(regions.store.directory.resolve()),
        "feature_model": regions and regions.extractor and regions.extractor.name,
    }
    # A value that is in effect already needs no change. The model records a directory by its absolute path.
    changes = {
        name: value
        for name, value in options.get_explicit_values().items()
        if current_values[name] not in (value, resolve_if_local(str(value)))
    }
    BackboneOptions(**changes).check_applicable(backbone.list_option_names(backbone.family), backbone.display_name)
    if load_time_names := [name for name in changes if name not in _POST_LOAD_OPTIONS]:
        raise UserError(f"The model is already loaded, so pass {load_time_names[0]} to VQAModel.from_pretrained.")
    return replace(backbone.options, **changes)


def _apply_pixel_scale(backbone: Backbone[Any], data: TrainingData) -> None:
    if not backbone.image_encoder:
        return
    loader, store = backbone.image_encoder.loader, backbone.regions.store if backbone.regions else None
    if not store:
        loader.pixel_scale = update_pixel_scale(loader.pixel_scale, data.pixel_scale)
    elif not loader.pixel_scale:
        # The store has no scale, but the run extracts its missing or stale images, which may have a high bit depth.
        is_stale = store.metadata.decoder_version != DECODER_VERSION
        references = index_references(data.train)[1]
        paths = {path for path, image_id in references if path and (is_stale or image_id not in store)}
        loader.pixel_scale = fit_scale_on_records(inspect_images(paths), paths)
