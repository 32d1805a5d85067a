"""The options that configure a backbone. Each field with a help text is also a flag."""

from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any

from hf_debias.config_fields import ValueRange, check_choices, create_boolean_field, create_field
from hf_debias.errors import UserError, format_option


@dataclass(frozen=True)
class ModelOptions:
    """How a model is loaded and run. An option left at `None` takes the saved model's value, or its family's."""

    model_revision: str | None = create_field(None, "The Hub revision of the model.")
    base_model: str | None = create_field(None, "The base model of an adapter, in place of the one that it records.")
    dtype: str | None = create_field(
        None, "The frozen weights' dtype. Default: bfloat16 on a GPU.", choices=["float32", "bfloat16", "float16"]
    )
    load_in_4bit: bool | None = create_boolean_field(None, "Quantize the language model to NF4.")
    prompt: str | None = create_field(
        None, "The user's turn, with {question} in it. Default: the family's short-answer one."
    )
    system_prompt: str | None = create_field(
        None, "The system message of a chat model. Default: its template's; for LLaVA-1.5, the one it was trained with."
    )
    max_new_tokens: int | None = create_field(
        None, "The longest answer to generate. Default: from the training answers.", ValueRange(1)
    )
    image_splitting: bool | None = create_boolean_field(
        None, "SmolVLM: tile the image, at up to 17 times the cost. Default: no."
    )
    pad_to_square: bool | None = create_boolean_field(
        None, "LLaVA: pad the image instead of cropping its center. Default for 1.5."
    )
    max_pixels: int | None = create_field(
        None, "Qwen2-VL and later: scale larger images down to this area. Default: 409600, or 640 x 640.", ValueRange(1)
    )
    picture_label: str | None = create_field(
        None, "The original Qwen-VL: the text before the image. Default: 'Picture 1:'."
    )
    share_images: bool = create_boolean_field(True, "Run all the questions of an image on one copy of its tokens.")
    max_batch_tokens: int = create_field(
        2048, "The token budget of one forward pass. Lower it to save memory.", ValueRange(1)
    )
    cache_features: bool | None = create_boolean_field(
        None, "Keep the frozen vision model's output on disk. Default: if it has 15 percent or more of the parameters."
    )
    feature_cache_gb: float = create_field(20.0, "The disk budget of all cached features together.", ValueRange(0))
    feature_model: str | None = create_field(
        None, "The model that extracts regions. Default: facebook/dinov2-small; for LXMERT, facebook/detr-resnet-50."
    )
    features: str | None = create_field(None, "A directory from `hf-debias features`, which replaces the image files.")


@dataclass(frozen=True)
class BackboneOptions(ModelOptions):
    """`ModelOptions`, and the options of the trainable weights.

    Attributes:
        default_dtype: The dtype that a training run's precision implies, if `dtype` is not given.
        hub_keywords: `token` and `cache_dir`, for each download.
    """

    lora_r: int = create_field(16, "LoRA's rank.", ValueRange(1))
    lora_alpha: int | None = create_field(None, "LoRA's scale. Default: twice the rank.", ValueRange(1))
    lora_dropout: float = create_field(0.0, "Dropout on LoRA's input.", ValueRange(0, 1))
    disable_dropout: bool = create_boolean_field(False, "Turn off all dropout in the model.")
    as_classifier: bool = create_boolean_field(
        False, "BLIP and BLIP-2: choose among the training answers instead of generating."
    )
    train_visual_projection: bool | None = create_boolean_field(
        None, "LXMERT: train the layer that reads the regions. Default: unless they are its own bottom-up features."
    )
    max_answers: int = create_field(
        3000, "Classifiers: how many of the most frequent training answers become classes.", ValueRange(2)
    )
    hidden_size: int = create_field(1024, "Classifiers: the width of their new layers.", ValueRange(1))
    word_embeddings: str = create_field(
        "sentence-transformers/all-MiniLM-L6-v2",
        "Classifiers trained from scratch: the text model whose embeddings initialize their words, or 'random'.",
    )
    default_dtype: str | None = None
    hub_keywords: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def get_flag_fields(cls) -> list[Field[Any]]:
        """Return the fields that a user sets by name."""
        return [option for option in fields(cls) if "help" in option.metadata]

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], hub_keywords: Mapping[str, Any]) -> BackboneOptions:
        """Validate the keyword arguments of `VQAModel.from_pretrained`.

        Args:
            keywords: Values of `ModelOptions` fields.
            hub_keywords: `token` and `cache_dir`.

        Returns:
            The options.
        """
        valid_names = [option.name for option in fields(ModelOptions)]
        if unknown_names := sorted(keywords.keys() - valid_names):
            raise UserError(
                f"Unknown model option {', '.join(unknown_names)}. The options are {', '.join(valid_names)}."
            )
        if keywords.get("dtype"):
            keywords = {**keywords, "dtype": str(keywords["dtype"]).removeprefix("torch.")}
        options = cls(**keywords, hub_keywords=dict(hub_keywords))
        check_choices(options)
        return options

    def with_defaults(self, defaults: Mapping[str, Any]) -> BackboneOptions:
        """Return a copy in which `defaults` replace the options that are `None`."""
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        values = ((option, getattr(self, option.name)) for option in self.get_flag_fields())
        return {option.name: value for option, value in values if value != option.default}

    def check_applicable(self, applicable_names: Collection[str], model_description: str) -> None:
        """Check that no option would be ignored.

        Args:
            applicable_names: The options that have an effect.
            model_description: Names the model in the error message.

        Raises:
            UserError: If another option is set. Switching off a feature that the model lacks is not an error.
        """
        for name, value in self.get_explicit_values().items():
            if name not in applicable_names and value is not False:
                raise UserError(f"{format_option(name)} does not apply to {model_description}. Omit it.")

    def check_matches(self, actual_values: Mapping[str, Any], source: str) -> None:
        """Check the options whose values are fixed by `source`.

        Args:
            actual_values: The values in effect, by option name.
            source: Names what fixed them in the error message.

        Raises:
            UserError: If one of these options is set to another value.
        """
        for name, value in self.get_explicit_values().items():
            if actual_values.get(name, value) != value:
                raise UserError(
                    f"{format_option(name, value)} would be ignored, because {source} has "
                    f"{name}={actual_values[name]}. Omit it."
                )
