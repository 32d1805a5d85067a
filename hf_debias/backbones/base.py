"""The base class of all backbones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from hf_debias.backbones.options import BackboneOptions
from hf_debias.backbones.pretrained import PretrainedComponent, PretrainedSpec
from hf_debias.backbones.training_defaults import TrainingDefaults, get_lora_training_defaults
from hf_debias.data.examples import Answer, VQAExample
from hf_debias.data.images.decoding import MAX_ASPECT_RATIO
from hf_debias.data.images.pixel_scale import PixelScale
from hf_debias.errors import UserError, format_option
from hf_debias.features.image_encoder import ImageEncoder
from hf_debias.features.region_provider import RegionProvider
from hf_debias.pathways import BackboneType, Layout, Needs, Pathways
from hf_debias.processing.collator import Collator, GenerativeCollator
from hf_debias.processing.vocabularies import ClassifierVocabularies
from hf_debias.serialization.local_paths import resolve_if_local
from hf_debias.serialization.manifest import BackboneRecord
from hf_debias.serialization.state_keys import ModuleWithStateKeys

Scorer = Callable[[Pathways], Tensor]
AnswersAndMetrics = tuple[list[Answer], dict[str, Tensor]]

_COMMON_OPTIONS = ("share_images", "max_batch_tokens", "cache_features", "feature_cache_gb", "disable_dropout")
_PRETRAINED_OPTIONS = ("model_revision", "dtype", "lora_r", "lora_alpha", "lora_dropout")
_REGION_OPTIONS = ("feature_model", "features")


@dataclass(frozen=True)
class BackboneComponents:
    """What a backbone is built from.

    Attributes:
        family: The backbone's name in the registry.
        options: The user's options, with the saved model's values and the family's defaults filled in.
        device: Where the model runs.
        pretrained: The loaded transformers model, if the class has a `spec`.
        regions: The source of region features, if the class has a `default_feature_model`.
    """

    family: str
    options: BackboneOptions
    device: torch.device
    pretrained: PretrainedComponent | None
    regions: RegionProvider | None


class Backbone[Batch](ModuleWithStateKeys, ABC):
    """Turns the batches of its `collator` into `Pathways` or answers, and saves the weights that it trains.

    Args:
        components: The loaded components.

    Attributes:
        spec: How to load and adapt the transformers model; `None` for a model that is trained from scratch.
        default_feature_model: The model that extracts regions; `None` if the family does not read regions.
        saved_option_names: The options that a saved model records.
        training_option_names: The family's other options, which only affect how a new model is built.
        benefits_from_image_sharing: Whether batching questions by image reduces computation.
        max_aspect_ratio: The limit of the image processor.
        collator: Builds the batches. A classifier has one once its vocabularies are fitted or loaded.
        image_encoder: Runs the frozen vision model; `None` if all features are imported.
        vocabularies: A classifier's answers and words.
        vocabulary_options: The options that `vocabularies` and the word embeddings were initialized with.
    """

    kind: ClassVar[BackboneType]
    spec: ClassVar[PretrainedSpec | None] = None
    default_feature_model: ClassVar[str | None] = None
    saved_option_names: ClassVar[tuple[str, ...]] = ()
    training_option_names: ClassVar[tuple[str, ...]] = ()
    benefits_from_image_sharing: ClassVar[bool] = True
    max_aspect_ratio: ClassVar[int] = MAX_ASPECT_RATIO
    collator: Collator[Batch]
    vocabularies: ClassifierVocabularies | None = None

    def __init__(self, components: BackboneComponents) -> None:
        super().__init__()
        self.family, self.options = components.family, components.options
        self.pretrained, self.regions = components.pretrained, components.regions
        self.image_encoder: ImageEncoder | None = self.regions.extractor if self.regions else None
        self.vocabulary_options: dict[str, Any] = {}
        if self.pretrained:
            self.model = self.pretrained.model  # registers its weights

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """The sizes of the `Pathways` that `forward` returns."""

    @abstractmethod
    def forward(self, batch: Batch) -> Pathways:
        """Compute the branches that a batch was collated for.

        Args:
            batch: A labeled batch from `collator`.

        Returns:
            The pathways.
        """

    @abstractmethod
    def generate_answers(self, batch: Batch, scorer: Scorer) -> AnswersAndMetrics:
        """Answer the questions of a batch.

        Args:
            batch: A batch without labels.
            scorer: The objective's `scores`.

        Returns:
            The answers, and the per-question values that `scorer` logged.
        """

    # Options.

    @classmethod
    def get_spec(cls, family: str) -> PretrainedSpec | None:
        """Get the specification of the pretrained model. A class that serves several families overrides this.

        Args:
            family: The name in the registry.

        Returns:
            By default, `spec`.
        """
        return cls.spec

    @classmethod
    def list_option_names(cls, family: str) -> set[str]:
        """List the options that have an effect on a new model.

        Args:
            family: The name in the registry.

        Returns:
            Their names.
        """
        names = {*_COMMON_OPTIONS, *cls.saved_option_names, *cls.training_option_names}
        return names.union(
            _PRETRAINED_OPTIONS if cls.get_spec(family) else (), _REGION_OPTIONS if cls.default_feature_model else ()
        )

    @classmethod
    def get_default_options(cls, processor: Any, is_base_model: bool) -> dict[str, Any]:
        """Get the values of the options that neither the user nor a saved model sets.

        Args:
            processor: The pretrained model's processor.
            is_base_model: False for an adapter or a merged model.

        Returns:
            Values by option name.
        """
        return {}

    def get_saved_options(self) -> dict[str, Any]:
        """Return the values of `saved_option_names` that are in effect."""
        values = {name: getattr(self.options, name) for name in self.saved_option_names}
        if isinstance(self.collator, GenerativeCollator):
            values["max_new_tokens"] = self.collator.max_new_tokens
        return values

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return what determines the trained model. The model card lists it, and a resumed run must match it."""
        values = (self.pretrained.get_lora_settings() if self.pretrained else {}) | self.get_saved_options()
        if self.vocabularies:
            values |= {"hidden_size": self.options.hidden_size, "answers": len(self.vocabularies.answers)}
        if self.regions:
            values |= self.regions.get_hyperparameters()
        return values | ({"pixel_scale": self.pixel_scale} if self.pixel_scale else {})

    # Training.

    def prepare_training(self, examples: Sequence[VQAExample], peft_config: Any = None) -> None:
        """Add the trainable weights, and fit what depends on the training data.

        Args:
            examples: The training examples.
            peft_config: A `LoraConfig`, in place of the `lora_*` options.
        """
        if self.pretrained:
            self.model = self.pretrained.attach_adapter(self.options, peft_config)
        elif peft_config is not None:
            raise UserError(f"{self.display_name} trains all its weights. Omit `peft_config`.")
        options = replace(self.options, word_embeddings=resolve_if_local(self.options.word_embeddings))
        if self.vocabularies:
            # Earlier releases recorded no options, but the number of classes is a lower bound on `max_answers`.
            minimum = {"max_answers": max(options.max_answers, len(self.vocabularies.answers))}
            options.check_matches(minimum | self.vocabulary_options, "the trained classifier")
        else:
            names = {"max_answers", "word_embeddings"}.intersection(self.training_option_names)
            self.vocabulary_options = {name: getattr(options, name) for name in sorted(names)}
        if self.kind == "generator":
            assert isinstance(self.collator, GenerativeCollator)
            self.collator.fit_answers(examples, self.options.max_new_tokens)

    def add_branches(self, needs: Needs) -> None:
        """Build the heads of the unimodal branches, if the family has separate heads.

        Args:
            needs: The branches that the objective reads.
        """

    def get_training_defaults(self, question_count: int) -> TrainingDefaults:
        """Get the default optimizer settings.

        Args:
            question_count: The size of the training set.

        Returns:
            The settings.
        """
        return get_lora_training_defaults(question_count)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.pretrained.get_vision_modules() if self.pretrained else ():
            module.eval()
        return self

    def activation_checkpointing_enable(self, **settings: Any) -> None:
        """Enable activation checkpointing, with the `settings` of the transformers method of this name."""
        if not (self.pretrained and self.pretrained.spec.supports_activation_checkpointing):
            raise UserError(
                f"{self.display_name} does not support {format_option('activation_checkpointing')}. Omit it."
            )
        self.pretrained.enable_activation_checkpointing(**settings)

    def get_shardable_layer_names(self) -> list[str]:
        """Return the names of the layer classes that FSDP may shard. Every rank must run each equally often."""
        return []

    # Saving and loading.

    def save(self, directory: Path, state: Mapping[str, Tensor] | None = None) -> BackboneRecord:
        """Write the trained weights.

        Args:
            directory: The model's directory.
            state: The gathered state dict, if the weights are sharded.

        Returns:
            The backbone's part of the manifest.
        """
        record: BackboneRecord = self.regions.create_record() if self.regions else {}
        if self.pretrained:
            self.pretrained.save_adapter(directory, state)
            record |= {"options": self.get_saved_options(), "base_sample": self.pretrained.weight_sample}
        if self.vocabularies:
            self.vocabularies.save(directory)
            record |= {"hidden_size": self.options.hidden_size, "vocabulary_options": self.vocabulary_options}
        return record

    def restore_layers(self, directory: Path, record: BackboneRecord) -> None:
        """Create the layers that `prepare_training` added to a saved model, other than its adapter.

        Args:
            directory: The model's directory.
            record: What `save` returned.
        """

    def load_weights(self, directory: Path) -> None:
        """Replace the trained weights.

        Args:
            directory: A directory that `save` wrote.
        """
        if self.pretrained:
            self.pretrained.load_adapter_weights(directory)

    # Properties.

    @property
    def display_name(self) -> str:
        """The family's name in messages and model cards."""
        return self.pretrained.spec.display_name if self.pretrained else type(self).__name__.removesuffix("Backbone")

    @property
    def base_model(self) -> tuple[str, str | None] | None:
        """The name and the revision of the pretrained model that the saved weights adapt."""
        return (self.pretrained.name, self.pretrained.revision) if self.pretrained else None

    @property
    def is_fine_tuned(self) -> bool:
        """False for a published base model."""
        return self.pretrained.is_fine_tuned if self.pretrained else True

    @property
    def needs_images(self) -> bool:
        """False if stored features replace the image files."""
        return not (self.regions and self.regions.store)

    @property
    def pixel_scale(self) -> PixelScale:
        """How deep images map to 8 bits. It is empty if the model was fitted on no such image."""
        return self.image_encoder.loader.pixel_scale if self.image_encoder else {}

    @property
    def shares_images(self) -> bool:
        """Whether an image's questions run together."""
        return self.benefits_from_image_sharing and self.options.share_images

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    def get_usage_example(self, repository: str) -> str | None:
        """Get code that runs the model with transformers and PEFT alone.

        Args:
            repository: The model's Hub id.

        Returns:
            The code; `None` if they cannot load the model.
        """
        if not (self.pretrained and self.pretrained.spec.usage_example):
            return None
        assert isinstance(self.collator, GenerativeCollator)
        text = self.collator.prompt.format_question("What color is the banana?")
        limit = self.collator.max_answer_length
        return self.pretrained.spec.usage_example.format(repository=repository, text=text, max_new_tokens=limit)
