"""The accuracy tables of the AUGI and BayesVQA papers, for the methods that hf_debias implements.

They require the benchmarks' data and GPUs.
"""

from typing import Any

from experiments.studies import Experiment, Variants, create_method_variants, create_setting_variants
from experiments.trials import UNTUNED

# The settings that the papers state. All others are the library's defaults.
SMALL_MODEL_SETTINGS = {"per_device_train_batch_size": 512}
LXMERT_SETTINGS = {"per_device_train_batch_size": 32, "num_train_epochs": 4}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "updn": ("updn", SMALL_MODEL_SETTINGS),
    "san": ("san", SMALL_MODEL_SETTINGS),
    "smrl": ("smrl", {}),
    "lxmert": ("unc-nlp/lxmert-base-uncased", LXMERT_SETTINGS),
    "blip_classifier": ("Salesforce/blip-vqa-base", {"as_classifier": True}),
    "blip2_t5_classifier": ("Salesforce/blip2-flan-t5-xl", {"as_classifier": True}),
    "llava": ("llava-hf/llava-1.5-7b-hf", {}),
    "qwen_vl": ("Qwen/Qwen-VL-Chat", {}),
}
UACL = {"curriculum": True}
BEST_AUGI_SETTINGS = UACL | {"uncertainty": "ensemble"}
BEST_AUGI_VARIANT = create_setting_variants("augi", BEST_AUGI_SETTINGS)
MAIN_VARIANTS = create_method_variants("sft", "bayesvqa") | BEST_AUGI_VARIANT
AUGI_CURRICULUM_VARIANTS = create_setting_variants("augi", {}, UACL)
UNCERTAINTY_SETTINGS = [
    {"uncertainty": name} | curriculum for curriculum in ({}, UACL) for name in ("margin", "entropy", "ensemble")
]
SENSITIVITY_VALUES = {
    "gate_regulariser": (0.005, 0.01, 0.1, 0.5),
    "curriculum_exponent": (0.5, 1, 3, 4),
    "ensemble_heads": (3, 8, 10),
}
SENSITIVITY_SETTINGS = [
    BEST_AUGI_SETTINGS | {name: value} for name, values in SENSITIVITY_VALUES.items() for value in values
]
BAYESVQA_ABLATION_SETTINGS = [
    {component: False for component in ("epv", "eps", "elr", "ecl") if component not in enabled_components}
    for enabled_components in (["epv"], ["epv", "eps"], ["elr"], ["epv", "ecl"])
]


def create_experiment(task: str, family: str, variants: Variants) -> Experiment:
    model, settings = MODELS[family]
    return Experiment(task, model, variants, settings, baselines=("sft",), grounding_seed_count=0)


def create_v2_experiments(families: list[str], variants: Variants) -> list[Experiment]:
    """Return an experiment for each of `families` on VQA-CP v2, and one on VQA v2."""
    return [create_experiment(task, family, variants) for task in ("vqa-cp-v2", "vqa-v2") for family in families]


PAPER_EXPERIMENTS = [
    # AUGI's Tables 1 and 4, and BayesVQA's Tables 1 to 3.
    *create_v2_experiments(
        ["updn"], MAIN_VARIANTS | create_method_variants("logit_adjust", "lmh", "rmlvqa", "cfvqa", "pwvqa")
    ),
    *create_v2_experiments(["san", "smrl", "lxmert"], MAIN_VARIANTS),
    *create_v2_experiments(
        ["blip_classifier", "blip2_t5_classifier"], create_method_variants("sft", "pwvqa") | BEST_AUGI_VARIANT
    ),
    create_experiment("vqa-cp-v1", "updn", create_method_variants("sft", "lmh", "bayesvqa")),
    create_experiment("vqa-ce", "updn", create_method_variants("sft", "rmlvqa", "bayesvqa")),
    # AUGI's Tables 2 and 3, and BayesVQA's Table 4.
    create_experiment(
        "vqa-cp-v2",
        "updn",
        create_method_variants("sft")
        | create_setting_variants("augi", *UNCERTAINTY_SETTINGS, *SENSITIVITY_SETTINGS)
        | create_setting_variants("bayesvqa", *BAYESVQA_ABLATION_SETTINGS),
    ),
    # AUGI's Tables 6 and 7.
    *create_v2_experiments(
        ["llava", "qwen_vl"],
        create_method_variants(UNTUNED) | create_setting_variants("sft", {}, UACL) | AUGI_CURRICULUM_VARIANTS,
    ),
    *(
        create_experiment(
            "vqa-vs", family, create_method_variants("sft", "lmh", "cfvqa", "lpf") | AUGI_CURRICULUM_VARIANTS
        )
        for family in ("updn", "lxmert")
    ),
]
