"""The settings that must be equal in a checkpoint and in the run that resumes it."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import get_scheduler
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from hf_debias.backbones.pretrained import is_same_weight_sample
from hf_debias.data.examples import VQAExample
from hf_debias.errors import UserError, format_option
from hf_debias.model import VQAModel
from hf_debias.processing.collator import GenerativeCollator
from hf_debias.serialization.checkpoint_files import DATA_KEY, RUN_FILE
from hf_debias.serialization.manifest import Manifest
from hf_debias.serialization.migration import VALUES_BEFORE_SETTING_EXISTED
from hf_debias.serialization.model_files import ADAPTER_CONFIG, MANIFEST, TRAINER_STATE_FILE
from hf_debias.serialization.weights import read_saved_json
from hf_debias.training.config import DebiasConfig
from hf_debias.training.sampling.curriculum import CurriculumSettings

ANSWER_IDS_KEY = "answer_token_ids"
_SCHEDULER_SETTINGS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_TRAINING_SETTINGS = (
    *("seed", "data_seed", "learning_rate", "optim", "optim_args", "optim_target_modules", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", *_SCHEDULER_SETTINGS),
    *("bf16", "fp16", "disable_dropout", "share_images", "metric_for_best_model"),
)
_LORA_SETTINGS = ("target_modules", "modules_to_save", "use_dora", "use_rslora", "rank_pattern", "alpha_pattern")


def get_resume_settings(
    model: VQAModel, args: DebiasConfig, questions: Sequence[VQAExample], step_count: int
) -> dict[str, Any]:
    """Return the settings that determine a run's weights, as a checkpoint's `run.json` records them.

    Args:
        model: The model in training.
        args: The completed config.
        questions: The training questions, with their labels.
        step_count: The run's length. Only a curriculum depends on it; any other run may be extended.

    Returns:
        JSON-compatible values by name.
    """
    backbone = model.backbone
    labels = [(question.question_type, sorted(question.answer_scores.items())) for question in questions]
    settings = {
        "method": model.method,
        "questions_per_step": args.train_batch_size * args.world_size,
        "base_model": Path(backbone.base_model[0]).name if backbone.base_model else None,
        "labels": _compute_digest(labels),
        **{name: getattr(args, name) for name in _TRAINING_SETTINGS},
        **backbone.get_hyperparameters(),
        **asdict(model.objective.settings),
        "curriculum": args.curriculum,
        "pixel_scale": backbone.pixel_scale,
    }
    if args.curriculum:
        settings |= {option.name: getattr(args, option.name) for option in fields(CurriculumSettings)}
        settings["steps"] = step_count
    if backbone.pretrained:
        settings |= {name: getattr(backbone.model.active_peft_config, name) for name in _LORA_SETTINGS}
        settings["dtype"] = str(backbone.pretrained.dtype).removeprefix("torch.")
    if isinstance(backbone.collator, GenerativeCollator):
        prompt = backbone.collator.prompt
        settings[ANSWER_IDS_KEY] = _compute_digest(prompt.encode_answers(_list_answers(questions)))
        settings["questions_containing_prompt"] = sum(
            prompt.format_question(question.text) != prompt.before + question.text + prompt.after
            for question in questions
        )
    return _to_json(settings)


def check_same_run(
    checkpoint: Path, settings: dict[str, Any], model: VQAModel, args: DebiasConfig, questions: Sequence[VQAExample]
) -> dict[str, Any]:
    """Raise `UserError`, naming every difference, unless a checkpoint was trained with `settings`.

    Args:
        checkpoint: The checkpoint to resume from.
        settings: The result of `get_resume_settings`.
        model: The model in training.
        args: The completed config.
        questions: The training questions, with their labels.

    Returns:
        The content of the checkpoint's `run.json`, with the settings that older versions omitted.
    """
    if not (checkpoint / RUN_FILE).exists():
        raise UserError(f"{checkpoint} was not written by hf_debias, so it cannot be resumed.")
    saved_settings = VALUES_BEFORE_SETTING_EXISTED | read_saved_json(checkpoint / RUN_FILE)
    assumed_settings: dict[str, Any] = {}
    if "labels" not in saved_settings:
        saved_settings = _recover_settings(checkpoint, model, questions) | saved_settings
        assumed_settings = _assume_default_settings(checkpoint, model, args, len(questions), saved_settings)
        saved_settings |= assumed_settings

    changed_names = [name for name, value in settings.items() if saved_settings.get(name, value) != value]
    if ANSWER_IDS_KEY in changed_names and DATA_KEY not in changed_names and "labels" not in saved_settings:
        raise UserError(
            f"{checkpoint} was trained on other token ids than those that follow this model's prompt, so it cannot "
            f"be resumed. Train again from the base model, in another {format_option('output_dir')} or with "
            f"{format_option('overwrite_output_dir', True)}."
        )
    differences = [f"{name} was {saved_settings[name]}, is {settings[name]}" for name in changed_names]
    saved_sample = Manifest.load(checkpoint / MANIFEST).backbone.get("base_sample")
    sample = model.backbone.pretrained.weight_sample if model.backbone.pretrained else []
    if saved_sample and not is_same_weight_sample(sample, saved_sample):
        differences.append("the base model had other weights")
    if not differences:
        return saved_settings
    message = (
        f"{checkpoint} belongs to another run: {'; '.join(differences)}. "
        f"Restore those settings, or choose another {format_option('output_dir')}."
    )
    if unrecorded_settings := {name: settings[name] for name in changed_names if name in assumed_settings}:
        message += (
            f" The checkpoint does not record {', '.join(unrecorded_settings)}, so the default is assumed. "
            f"If its run did use your values, add {json.dumps(unrecorded_settings)[1:-1]} to {checkpoint / RUN_FILE}."
        )
    raise UserError(message)


def _recover_settings(checkpoint: Path, model: VQAModel, questions: Sequence[VQAExample]) -> dict[str, Any]:
    """Return the settings that an older `run.json` omits, but that the checkpoint's other files determine."""
    settings = {}
    if isinstance(model.backbone.collator, GenerativeCollator):
        answer_ids = model.backbone.collator.prompt.encode_answers_without_context(_list_answers(questions))
        settings[ANSWER_IDS_KEY] = _compute_digest(answer_ids)
    if (checkpoint / ADAPTER_CONFIG).exists():
        adapter_config = read_saved_json(checkpoint / ADAPTER_CONFIG)
        settings |= {name: adapter_config[name] for name in _LORA_SETTINGS if name in adapter_config}
    if (checkpoint / OPTIMIZER_NAME).exists():
        group = torch.load(checkpoint / OPTIMIZER_NAME, map_location="cpu")["param_groups"][0]
        settings["weight_decay"] = group.get("weight_decay", 0.0)
        if len(group.get("betas", ())) == 2 and "eps" in group:
            settings |= {"adam_beta1": group["betas"][0], "adam_beta2": group["betas"][1], "adam_epsilon": group["eps"]}
    return settings


def _assume_default_settings(
    checkpoint: Path, model: VQAModel, args: DebiasConfig, question_count: int, saved_settings: dict[str, Any]
) -> dict[str, Any]:
    """Return the defaults of the settings that an older checkpoint does not record anywhere."""
    defaults = {option.name: option.default for option in fields(DebiasConfig)}
    defaults["max_grad_norm"] = model.backbone.get_training_defaults(question_count).max_grad_norm
    # The precision's default depends on the machine that trained.
    names = set(_TRAINING_SETTINGS) - saved_settings.keys() - {"bf16", "fp16"}
    if _reproduces_learning_rate(checkpoint, args):
        names -= set(_SCHEDULER_SETTINGS)
    return _to_json({name: defaults[name] for name in names})


def _reproduces_learning_rate(checkpoint: Path, args: DebiasConfig) -> bool:
    """Return whether the scheduler of `args` gives the learning rate that the checkpoint had at its step."""
    if not (checkpoint / SCHEDULER_NAME).exists():
        return False
    state, scheduler_state = read_saved_json(checkpoint / TRAINER_STATE_FILE), torch.load(checkpoint / SCHEDULER_NAME)
    step, step_count = state["global_step"], state["max_steps"]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    warmup_steps = args.get_warmup_steps(step_count)
    scheduler = get_scheduler(args.lr_scheduler_type, optimizer, warmup_steps, step_count, args.lr_scheduler_kwargs)
    if not hasattr(scheduler, "lr_lambdas") or "base_lrs" not in scheduler_state:
        return False
    factor = scheduler.lr_lambdas[0](step)
    # Most schedulers agree at the end of the warm-up and at the end of the run, where the factor is 1 or 0.
    return 0 < factor < 1 and math.isclose(scheduler_state["base_lrs"][0] * factor, scheduler_state["_last_lr"][0])


def _list_answers(questions: Sequence[VQAExample]) -> list[str]:
    return sorted({question.answer or "" for question in questions})


def _compute_digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _to_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(
        json.dumps(settings, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    )
