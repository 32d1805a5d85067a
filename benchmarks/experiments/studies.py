"""The studies, each a list of experiments.

Within an experiment, all methods have the same data, steps and learning rate, and their default method settings.
"""

from dataclasses import dataclass, field
from typing import Any

from experiments.small_lxmert import SMALL_LXMERT
from experiments.trials import UNTUNED, Trial

Variants = dict[str, dict[str, Any]]  # the label of a result row -> its overrides of the experiment's settings

SMOLVLM, BLIP = "HuggingFaceTB/SmolVLM-256M-Instruct", "Salesforce/blip-vqa-base"
CPU_SETTINGS = {"bf16": True, "dtype": "bfloat16", "validation_fraction": 0, "save_steps": 20}
DEMO_SETTINGS = CPU_SETTINGS | {"num_train_epochs": 2}  # those of `hf-debias demo`
ONE_EPOCH_SETTINGS = CPU_SETTINGS | {"num_train_epochs": 1}
CLASSIFIER_SETTINGS = {"hidden_size": 128}


@dataclass
class Experiment:
    """A comparison of `variants` on one task and model. It produces one result table.

    Attributes:
        baselines: The labels of the variants that each variant is compared with.
        grounding_seed_count: How many seeds are also scored with mismatched images, which doubles the cost of scoring.
    """

    task: str
    model: str
    variants: Variants
    settings: dict[str, Any] = field(default_factory=dict)
    seed_count: int = 1
    baselines: tuple[str, ...] = ("sft", "logit_adjust")
    grounding_seed_count: int = 3

    def create_trials(self) -> list[Trial]:
        return [
            Trial(self.task, self.model, label, self.settings | overrides, seed, seed < self.grounding_seed_count)
            for seed in range(self.seed_count)
            for label, overrides in self.variants.items()
            if not (label == UNTUNED and seed)
        ]


def create_method_variants(*methods: str) -> Variants:
    return {method: {} if method == UNTUNED else {"method": method} for method in methods}


def create_setting_variants(method: str, *overrides: dict[str, Any]) -> Variants:
    """Return a variant of `method` for each of `overrides`, labeled with the equivalent flags."""
    variants = {}
    for settings in overrides:
        flags = "".join(f" --{name} {str(value).lower()}" for name, value in settings.items())
        variants[method + flags] = {"method": method, **settings}
    return variants


def create_updn_experiment(task: str, variants: Variants, **fields: Any) -> Experiment:
    return Experiment(task, "updn", variants, CLASSIFIER_SETTINGS, seed_count=3, **fields)


MAIN_METHODS = create_method_variants("sft", "logit_adjust", "augi", "bayesvqa")
CORE_METHODS = create_method_variants("sft", "augi", "bayesvqa")
BASELINE_METHODS = create_method_variants("cfvqa", "pwvqa", "rubi", "lmh", "lpf", "rmlvqa")
UNTUNED_VARIANT = create_method_variants(UNTUNED)
AUGI_ABLATIONS = create_setting_variants(
    "augi",
    {},
    {"uncertainty": "margin"},
    {"uncertainty": "ensemble"},
    {"joint_gate": 0.5},
    {"fit_gates": False},
    {"vision_gate": 1.0},
    {"curriculum": True},
    {"curriculum": True, "curriculum_within_answers": False},
    {"curriculum": True, "curriculum_difficulty": "random"},
    {"fusion": "sum"},
    {"as_printed": True},
)
BAYESVQA_ABLATIONS = create_setting_variants(
    "bayesvqa",
    {},
    *({component: False} for component in ("epv", "eps", "elr", "ecl", "cross_modal", "answer_gate")),
    {"contrastive": True},
    {"base_loss": "plain"},
    {"as_printed": True},
)
STRENGTH_SETTINGS = [{"debias_strength": strength} for strength in (0.25, 0.5)] + [{}]
STRENGTH_VARIANTS = (
    create_method_variants("sft")
    | create_setting_variants("augi", *STRENGTH_SETTINGS)
    | create_setting_variants("bayesvqa", *STRENGTH_SETTINGS[1:])
)
LONG_TRAINING_VARIANTS = {
    label: settings
    for method in MAIN_METHODS | BASELINE_METHODS
    for label, settings in create_setting_variants(method, {"num_train_epochs": 60}).items()
}
IMAGE_SHARING_VARIANTS = create_setting_variants("augi", {}, {"share_images": False})

STUDIES: dict[str, list[Experiment]] = {
    "scenes-smolvlm": [
        Experiment(
            "scenes", SMOLVLM, MAIN_METHODS | UNTUNED_VARIANT, DEMO_SETTINGS, seed_count=3, grounding_seed_count=1
        )
    ],
    "scenes-blip": [Experiment("scenes", BLIP, MAIN_METHODS | UNTUNED_VARIANT, DEMO_SETTINGS)],
    "unshared": [Experiment("scenes", SMOLVLM, IMAGE_SHARING_VARIANTS, DEMO_SETTINGS, baselines=("augi",))],
    "vqa-rad-blip": [Experiment("vqa-rad", BLIP, CORE_METHODS | UNTUNED_VARIANT, ONE_EPOCH_SETTINGS)],
    "vqa-rad-smolvlm": [Experiment("vqa-rad", SMOLVLM, CORE_METHODS | UNTUNED_VARIANT, ONE_EPOCH_SETTINGS)],
    "fashion": [
        create_updn_experiment("fashion", MAIN_METHODS),
        Experiment("fashion", "san", MAIN_METHODS, CLASSIFIER_SETTINGS),
        Experiment("fashion", "smrl", MAIN_METHODS, CLASSIFIER_SETTINGS),
        Experiment(
            "fashion", SMALL_LXMERT, MAIN_METHODS, CLASSIFIER_SETTINGS | {"learning_rate": 2e-3, "num_train_epochs": 15}
        ),
    ],
    "baselines": [create_updn_experiment("fashion", create_method_variants("sft", "logit_adjust") | BASELINE_METHODS)],
    "longer": [create_updn_experiment("fashion", LONG_TRAINING_VARIANTS, baselines=tuple(LONG_TRAINING_VARIANTS)[:2])],
    "shortcut": [
        create_updn_experiment("fashion-shortcut", CORE_METHODS | create_setting_variants("augi", {"vision_gate": 1.0}))
    ],
    "no-skew": [
        create_updn_experiment("fashion-even", CORE_METHODS),
        Experiment("scenes-even", BLIP, CORE_METHODS, DEMO_SETTINGS, grounding_seed_count=0),
    ],
    "same-skew": [create_updn_experiment("fashion-same-skew", STRENGTH_VARIANTS)],
    "ablations": [
        create_updn_experiment("fashion", AUGI_ABLATIONS, baselines=("augi",)),
        create_updn_experiment("fashion", BAYESVQA_ABLATIONS, baselines=("bayesvqa",)),
    ],
}
