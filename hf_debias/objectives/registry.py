"""Maps a method name, or a `file.py:Class` reference, to its objective class and settings."""

import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from hf_debias.config_fields import check_choices
from hf_debias.errors import UserError, format_option
from hf_debias.objectives.augi import ClassifierAUGI, FusedAUGI, GeneratorAUGI
from hf_debias.objectives.base import Objective, ObjectiveSettings
from hf_debias.objectives.baselines.cfvqa import CFVQA
from hf_debias.objectives.baselines.lmh import LMH
from hf_debias.objectives.baselines.logit_adjust import LogitAdjust
from hf_debias.objectives.baselines.lpf import LPF
from hf_debias.objectives.baselines.pwvqa import PWVQA
from hf_debias.objectives.baselines.rmlvqa import RMLVQA
from hf_debias.objectives.baselines.rubi import RUBi
from hf_debias.objectives.bayesvqa.objective import BayesVQA
from hf_debias.pathways import BackboneType

# A method uses the first of its classes that supports the backbone and the settings. All have the same `Settings`.
METHODS: dict[str, tuple[type[Objective], ...]] = {
    "sft": (Objective,),
    "augi": (GeneratorAUGI, FusedAUGI, ClassifierAUGI),
    "bayesvqa": (BayesVQA,),
    "cfvqa": (CFVQA,),
    "pwvqa": (PWVQA,),
    "logit_adjust": (LogitAdjust,),
    "rubi": (RUBi,),
    "lmh": (LMH,),
    "lpf": (LPF,),
    "rmlvqa": (RMLVQA,),
}
_METHOD_BY_CLASS = {variant: method for method, variants in METHODS.items() for variant in variants}


@cache
def _import_objective(path: Path, class_name: str) -> type[Objective]:
    spec = importlib.util.spec_from_file_location(f"hf_debias_user_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(
            f"{format_option('method')} refers to the Python file {path}, which does not exist. Check the path."
        )
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    objective_class = getattr(module, class_name, None)
    if not (isinstance(objective_class, type) and issubclass(objective_class, Objective)):
        raise UserError(f"{path} must define {class_name} as a subclass of hf_debias.Objective.")
    if not issubclass(objective_class.Settings, ObjectiveSettings):
        raise UserError(f"{class_name}.Settings must be a dataclass that extends Objective.Settings.")
    if objective_class.scores not in [variant.scores for variant in METHODS[get_inference_method(objective_class)]]:
        raise UserError(
            f"{class_name} overrides scores(), but loading a model does not import {path.name}, so the loaded model "
            "would predict different answers. Remove the override, and subclass a built-in method with the scores() "
            "that you need."
        )
    return objective_class


def _get_variants(method: str) -> tuple[type[Objective], ...]:
    if method in METHODS:
        return METHODS[method]
    path, _, class_name = method.rpartition(":")
    if not path.endswith(".py"):
        raise UserError(
            f"Unknown method {method!r}. Set {format_option('method')} to one of {', '.join(METHODS)}, "
            "or to file.py:Class for a custom objective."
        )
    return (_import_objective(Path(path).expanduser().resolve(), class_name),)


def get_settings_class(method: str) -> type:
    """Look up a method's settings class.

    Args:
        method: A key of `METHODS`, or `file.py:Class`.

    Returns:
        The `Settings` dataclass of the method's objective.
    """
    return _get_variants(method)[0].Settings


def get_objective_class(method: str, backbone_type: BackboneType, settings: Any) -> type[Objective]:
    """Select the class that implements a method for a backbone type. Raise `UserError` if there is none.

    Args:
        method: A key of `METHODS`, or `file.py:Class`.
        backbone_type: `generator` or `classifier`.
        settings: An instance of the method's settings class.

    Returns:
        The first of the method's classes that supports `backbone_type` and `settings`.
    """
    for variant in _get_variants(method):
        if variant.supports_backbone(backbone_type, settings):
            return variant
    supported_methods = [
        name
        for name, variants in METHODS.items()
        if any(backbone_type in variant.backbone_types for variant in variants)
    ]
    raise UserError(
        f"The method {method!r} does not support a {backbone_type} backbone. "
        f"Set {format_option('method')} to one of {', '.join(supported_methods)}."
    )


def create_settings(method: str, values: Mapping[str, Any]) -> Any:
    """Create and validate a method's settings. Raise `UserError` for an unknown name or an invalid value.

    Args:
        method: A key of `METHODS`, or `file.py:Class`.
        values: The settings by name. Omitted settings take their field's default.

    Returns:
        An instance of the method's settings class.
    """
    settings_class = get_settings_class(method)
    valid_names = [setting.name for setting in fields(settings_class)]
    if unknown_names := sorted(values.keys() - valid_names):
        raise UserError(
            f"The method {method!r} has no setting {', '.join(unknown_names)}. "
            f"Its settings are {', '.join(valid_names)}."
        )
    settings = settings_class(**values)
    check_choices(settings)
    return settings


def get_inference_method(objective_class: type[Objective]) -> str:
    """Find the built-in method that replaces an objective class when a saved model is loaded.

    Args:
        objective_class: A built-in or custom objective class.

    Returns:
        The name of the method of its nearest built-in base class, which computes the same `scores`.
    """
    return next(_METHOD_BY_CLASS[base] for base in objective_class.__mro__ if base in _METHOD_BY_CLASS)
