"""The optimizer settings that a run uses unless its config gives others."""

from dataclasses import dataclass

TARGET_STEPS_PER_EPOCH = 100
LARGE_DATASET_QUESTION_COUNT = 50_000


@dataclass(frozen=True)
class TrainingDefaults:
    """A backbone's defaults for the `TrainingArguments` fields that are `None`."""

    learning_rate: float
    optim: str
    max_grad_norm: float
    epochs: float
    questions_per_step: int


def choose_batch_size(question_count: int, minimum: int, maximum: int) -> int:
    """Choose the number of questions in an optimizer step.

    Args:
        question_count: The size of the training set.
        minimum: The lower bound.
        maximum: The upper bound.

    Returns:
        The largest power of two within the bounds that gives an epoch at least `TARGET_STEPS_PER_EPOCH` steps.
    """
    return min(maximum, max(minimum, 1 << max(question_count // TARGET_STEPS_PER_EPOCH, 1).bit_length() - 1))


def get_lora_training_defaults(question_count: int) -> TrainingDefaults:
    """Get the defaults for fine-tuning a pretrained model.

    Args:
        question_count: The size of the training set.

    Returns:
        The settings.
    """
    return TrainingDefaults(
        learning_rate=2e-4,
        optim="adamw_torch_fused",
        max_grad_norm=1.0,
        epochs=3 if question_count < LARGE_DATASET_QUESTION_COUNT else 1,
        questions_per_step=choose_batch_size(question_count, 16, 128),
    )
