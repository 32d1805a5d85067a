"""Training methods. Each is an `Objective` that computes named loss terms and answer scores from `Pathways`.

To add a built-in method, subclass `Objective` in a new module and list it in `registry.METHODS`.
"""

from hf_debias.objectives.base import Objective, ObjectiveSettings
from hf_debias.objectives.registry import (
    METHODS,
    create_settings,
    get_inference_method,
    get_objective_class,
    get_settings_class,
)

__all__ = [
    "METHODS",
    "Objective",
    "ObjectiveSettings",
    "create_settings",
    "get_inference_method",
    "get_objective_class",
    "get_settings_class",
]
