"""The backbone class of each model family. Saved models record a family's name, so the names never change."""

from pkgutil import resolve_name
from typing import Any

from hf_debias.backbones.base import Backbone
from hf_debias.errors import UserError

CLASSIFIER_SUFFIX = "+classifier"  # of the family that `as_classifier` selects

# Classes are imported on first use. A pretrained family's name is the `model_type` of its transformers config,
# followed by that of its language model where the class depends on it.
_PRETRAINED_CLASS_PATHS = {
    "llava": "generative.llava:LlavaBackbone",
    "idefics3": "generative.smolvlm:SmolVLMBackbone",
    "qwen": "generative.qwen_vl:OriginalQwenVLBackbone",
    "qwen2_vl": "generative.qwen2_vl:Qwen2VLBackbone",
    "qwen2_5_vl": "generative.qwen2_vl:Qwen2VLBackbone",
    "qwen3_vl": "generative.qwen2_vl:Qwen2VLBackbone",
    "blip": "generative.blip:BlipBackbone",
    "blip-2/opt": "generative.blip2:Blip2OptBackbone",
    "blip-2/t5": "generative.blip2:Blip2T5Backbone",
    "lxmert": "classification.lxmert:LxmertBackbone",
    "blip+classifier": "classification.blip:BlipClassifierBackbone",
    "blip-2/opt+classifier": "classification.blip:BlipClassifierBackbone",
    "blip-2/t5+classifier": "classification.blip:BlipClassifierBackbone",
}
_FROM_SCRATCH_CLASS_PATHS = {
    "updn": "classification.updn:UpDnBackbone",
    "san": "classification.san:SanBackbone",
    "smrl": "classification.smrl:SmrlBackbone",
}
_CLASS_PATHS = _PRETRAINED_CLASS_PATHS | _FROM_SCRATCH_CLASS_PATHS
_registered_classes: dict[str, type[Backbone]] = {}


def register_backbone(family: str, backbone_class: type[Backbone]) -> None:
    """Add a model family. A program that loads a model of this family must register it first.

    Args:
        family: For a pretrained model, the `model_type` of its transformers config. For a model that is trained
            from scratch, the name to pass in place of a Hub id.
        backbone_class: A subclass of `Backbone`.

    Raises:
        UserError: If `family` is a built-in one, or `backbone_class` is not a backbone.
    """
    if family in _CLASS_PATHS:
        raise UserError(f"{family!r} is a built-in family. Register the class under another name.")
    if not (isinstance(backbone_class, type) and issubclass(backbone_class, Backbone)):
        raise UserError(f"backbone_class must be a subclass of Backbone, but it is {backbone_class!r:.200}.")
    _registered_classes[family] = backbone_class


def get_backbone_class(family: str) -> type[Backbone]:
    """Look up a family.

    Args:
        family: Its name.

    Returns:
        Its class.

    Raises:
        UserError: If the family is neither built in nor registered.
    """
    if family in _registered_classes:
        return _registered_classes[family]
    if family not in _CLASS_PATHS:
        families = [name for name in (*_CLASS_PATHS, *_registered_classes) if not name.endswith(CLASSIFIER_SUFFIX)]
        raise UserError(
            f"Models of type '{family}' are not supported. The supported ones are {', '.join(families)}. "
            "hf_debias.register_backbone adds another."
        )
    return resolve_name(f"{__package__}.{_CLASS_PATHS[family]}")


def list_from_scratch_families() -> list[str]:
    """Return the families that have no pretrained model, whose names stand in for a Hub id."""
    registered_families = [name for name, value in _registered_classes.items() if value.get_spec(name) is None]
    return [*_FROM_SCRATCH_CLASS_PATHS, *registered_families]


def get_family(config: dict[str, Any], as_classifier: bool = False) -> str:
    """Name the family of a pretrained model, whether or not it is supported.

    Args:
        config: The content of its `config.json`.
        as_classifier: Whether to select the family's classifier variant, if it has one.

    Returns:
        The family's name.
    """
    family, families = str(config["model_type"]), {*_CLASS_PATHS, *_registered_classes}
    if any(name.startswith(f"{family}/") for name in families):
        family += "/" + (config.get("text_config") or {}).get("model_type", "opt")
    return family + CLASSIFIER_SUFFIX if as_classifier and family + CLASSIFIER_SUFFIX in families else family
