"""The flags of every command that loads a model for inference."""

import argparse
import logging
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

from datasets import Dataset

from hf_debias.backbones.options import BackboneOptions, ModelOptions
from hf_debias.config_fields import BOOLEAN_ARGUMENT
from hf_debias.data import get_column
from hf_debias.data.images.pixel_scale import PixelScale
from hf_debias.data.images.records import fit_scale_on_records, inspect_images

if TYPE_CHECKING:
    from hf_debias.model import VQAModel

logger = logging.getLogger(__name__)
MODEL_GROUP = "model"


def add_model_arguments(parser: argparse.ArgumentParser, required: bool = False) -> None:
    """Add `--model_name_or_path`, `--device` and the fields of `ModelOptions`.

    Args:
        parser: The command's parser.
        required: Whether `--model_name_or_path` is required.
    """
    # Not HfArgumentParser, whose import would slow the commands that may need no model.
    group = parser.add_argument_group(MODEL_GROUP)
    group.add_argument(
        "--model_name_or_path", required=required, help="A trained or untuned model: a directory or a Hub id."
    )
    group.add_argument("--device", help="Such as cpu or cuda:1. Default: the accelerator, if there is one.")
    for option in fields(ModelOptions):
        value_type: Any = (get_args(option.type) or [option.type])[0]
        keywords = BOOLEAN_ARGUMENT if value_type is bool else {"type": value_type}
        group.add_argument(f"--{option.name}", default=option.default, **{**option.metadata, **keywords})


def _get_model_options(args: argparse.Namespace) -> dict[str, Any]:
    return {option.name: getattr(args, option.name) for option in fields(ModelOptions)}


def get_image_requirements(args: argparse.Namespace) -> dict[str, Any]:
    """Get the model's requirements for images, without loading its weights.

    Args:
        args: The parsed flags.

    Returns:
        The `need_images` and `max_aspect_ratio` keywords of `validate_table`.
    """
    from hf_debias.backbones.source import ModelSource

    source = ModelSource.identify(args.model_name_or_path, BackboneOptions(**_get_model_options(args)))
    return {"need_images": source.needs_images, "max_aspect_ratio": source.backbone_class.max_aspect_ratio}


def fit_untuned_pixel_scale(model: VQAModel, table: Dataset, train_table: Dataset | None) -> None:
    """Fit one pixel scale for all images of more than 8 bits per sample, as training would.

    Args:
        model: A fine-tuned model keeps its training scale.
        table: The questions to answer.
        train_table: The training split, whose images set the scale. Without one, those of `table` do.
    """

    def fit_scale(rows: Dataset) -> PixelScale:
        paths = set(filter(None, get_column(rows, "image")))
        return fit_scale_on_records(inspect_images(paths), paths)

    if not model.backbone.is_fine_tuned and model.backbone.image_encoder and (pixel_scale := fit_scale(table)):
        model.backbone.image_encoder.loader.pixel_scale = pixel_scale | (
            {} if train_table is None else fit_scale(train_table)
        )
        logger.info("Converting high-bit-depth images to 8 bits with the scale %s.", model.backbone.pixel_scale)


def load_model(args: argparse.Namespace) -> VQAModel:
    """Load `--model_name_or_path` with the model flags.

    Args:
        args: The parsed flags.

    Returns:
        The model.
    """
    from hf_debias.model import VQAModel

    return VQAModel.from_pretrained(args.model_name_or_path, device=args.device, **_get_model_options(args))
