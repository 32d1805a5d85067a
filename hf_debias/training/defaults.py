"""Fills in the config values that depend on the model and on the size of the data."""

import copy
import logging
import math

from transformers.trainer_utils import IntervalStrategy

from hf_debias.model import INFERENCE_BATCH_SIZES, VQAModel
from hf_debias.training.config import DebiasConfig
from hf_debias.training.distributed.deepspeed_config import build_deepspeed_plugin

logger = logging.getLogger(__name__)
MAX_STEPS_BETWEEN_CHECKPOINTS = 500


def complete_config(
    user_args: DebiasConfig, model: VQAModel, question_count: int, has_validation: bool
) -> tuple[DebiasConfig, int]:
    """Create the config that `Trainer` receives.

    The number of micro-batches varies between steps, so to `Trainer` a step is one batch, with no accumulation.

    Args:
        user_args: The user's config, which is not modified.
        model: The model to train.
        question_count: The number of training questions.
        has_validation: Whether the run has a validation split.

    Returns:
        The completed copy, and the maximum number of questions in a micro-batch.
    """
    args, defaults = copy.copy(user_args), model.backbone.get_training_defaults(question_count)
    if args.n_gpu > 1:
        logger.warning("Training on one GPU. To use all GPUs, start the run with `accelerate launch`.")
        args._n_gpu = 1
    accumulation = args.gradient_accumulation_steps
    micro_batch_size = args.per_device_train_batch_size or math.ceil(
        defaults.questions_per_step / (accumulation * args.world_size)
    )
    args.per_device_train_batch_size, args.gradient_accumulation_steps = micro_batch_size * accumulation, 1

    steps_per_epoch = math.ceil(question_count / (micro_batch_size * accumulation * args.world_size))
    interval = min(steps_per_epoch, MAX_STEPS_BETWEEN_CHECKPOINTS)
    if not has_validation:
        args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
    if args.eval_strategy == "no" or args.save_strategy == "no":
        args.load_best_model_at_end = False
    default_values = {
        "learning_rate": defaults.learning_rate,
        # In one epoch, a curriculum's last stage would have too few steps to cover every question.
        "num_train_epochs": max(defaults.epochs, 2) if args.curriculum else defaults.epochs,
        "optim": defaults.optim,
        "max_grad_norm": defaults.max_grad_norm,
        "eval_steps": interval,
        "save_steps": interval,
        "per_device_eval_batch_size": INFERENCE_BATCH_SIZES[model.backbone.kind],
        "load_best_model_at_end": model.objective.supports_checkpoint_selection,
    }
    args.__dict__.update({name: value for name, value in default_values.items() if getattr(args, name) is None})
    if args.user_deepspeed_config is not None:
        build_deepspeed_plugin(args)
    return args, micro_batch_size
