"""An objective resolves its defaults into a copy of the settings."""

from dataclasses import asdict, dataclass

import pytest

from hf_debias import Objective
from hf_debias.objectives import METHODS, create_settings, get_objective_class
from hf_debias.objectives.baselines.cfvqa import CFVQA
from hf_debias.pathways import Layout

CLASSIFIER_LAYOUT = Layout("classifier", 6, 8, 8, 8)


@pytest.mark.parametrize("as_printed", [False, True])
@pytest.mark.parametrize(
    "objective_class", [objective_class for classes in METHODS.values() for objective_class in classes]
)
def test_objective_does_not_modify_caller_settings(objective_class, as_printed):
    settings = objective_class.Settings(as_printed=as_printed)
    objective = objective_class(settings, Layout(objective_class.backbone_types[0], 6, 8, 8, 8))
    assert settings == objective_class.Settings(as_printed=as_printed)
    assert objective.settings is not settings
    assert all(getattr(objective.settings, name) is not None for name in objective_class.setting_defaults)


@pytest.mark.parametrize(
    ("method", "backbone_type", "provided", "expected"),
    [
        ("augi", "generator", {}, {"regulariser": "offset", "debias_from": 0.2, "fusion": None}),
        ("augi", "generator", {"as_printed": True}, {"regulariser": "penalty", "debias_from": 0.0}),
        ("augi", "generator", {"debias_from": 0.0}, {"debias_from": 0.0, "debias_ramp": 0.2}),
        ("augi", "classifier", {}, {"fusion": None, "fit_gates": True, "plausibility": 0.01}),
        ("augi", "classifier", {"kl": "adaptive"}, {"fusion": "sum", "fit_gates": True, "plausibility": 0.01}),
        ("augi", "classifier", {"as_printed": True}, {"fusion": "linear", "fit_gates": False, "plausibility": 0.0}),
        ("pwvqa", "classifier", {}, {"fusion": "possible_worlds", "question_weight": 1.0}),
        ("pwvqa", "classifier", {"fusion": "harmonic"}, {"fusion": "harmonic"}),
        ("bayesvqa", "classifier", {"as_printed": True}, {"base_loss": "plain", "likelihood": "gaussian"}),
    ],
)
def test_objective_resolves_only_unset_settings(method, backbone_type, provided, expected, make_objective):
    resolved = asdict(make_objective(method, backbone_type, **provided).settings)
    assert {name: resolved[name] for name in expected} == expected


def test_settings_are_reusable_across_backbone_types():
    settings = create_settings("augi", {})
    question_weights = [
        get_objective_class("augi", layout.kind, settings)(settings, layout).settings.question_weight
        for layout in (Layout("generator", 6, 8, 8, 8), CLASSIFIER_LAYOUT)
    ]
    assert question_weights == [0.0, 1.0]


def test_custom_settings_run_post_init_once():
    class CustomObjective(Objective):
        @dataclass
        class Settings(Objective.Settings):
            discount: float = 50

            def __post_init__(self):
                self.discount /= 100

    assert CustomObjective(CustomObjective.Settings(), CLASSIFIER_LAYOUT).settings.discount == 0.5


def test_subclass_of_built_in_method_inherits_defaults(make_pathways):
    class CustomCFVQA(CFVQA):
        @dataclass
        class Settings(CFVQA.Settings):
            discount: float = 0.5

    objective = CustomCFVQA(CustomCFVQA.Settings(discount=0.8), CLASSIFIER_LAYOUT)
    assert (objective.settings.fusion, objective.settings.discount) == ("sum", 0.8)
    assert set(objective(make_pathways())) == {"answer", "kl", "question", "vision"}
