"""UACL, the uncertainty-aware curriculum of the AUGI paper's section 3.4."""

import logging
import math
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hf_debias.config_fields import ValueRange, create_boolean_field, create_field
from hf_debias.errors import UserError, format_option
from hf_debias.training.sampling.schedule import GroupedBatchSampler, Indices, Schedule

logger = logging.getLogger(__name__)
Difficulty = NDArray[np.float64]
# Scores with a smaller relative difference are tied, so that rounding errors do not decide a question's stage.
DIFFICULTY_RESOLUTION = 1e-4


@dataclass
class CurriculumSettings:
    """The curriculum's fields of `DebiasConfig`. Each field's help text describes it."""

    curriculum: bool = create_boolean_field(False, "Train from easy questions to hard ones (UACL).")
    curriculum_warmup: float = create_field(
        0.1, "The fraction of steps before difficulty is scored.", ValueRange(0, 0.9)
    )
    curriculum_stages: int = create_field(4, "K, the number of stages.", ValueRange(1))
    curriculum_start: float = create_field(
        0.2, "The fraction of questions from which the stages grow.", ValueRange(0, 1)
    )
    curriculum_exponent: float = create_field(2.0, "p, the pacing exponent of Eq. 11.", ValueRange(1e-3))
    curriculum_difficulty: str = create_field(
        "uncertainty",
        "The difficulty measure: the model's uncertainty, the answer's rarity for its type, or a random value.",
        ["uncertainty", "prior", "random"],
    )
    curriculum_within_answers: bool = create_boolean_field(
        True, "Rank uncertainty among questions of one type and answer, so that no stage is more skewed than the data."
    )
    curriculum_unit: str | None = create_field(
        None,
        "The unit that is assigned to a stage. Default: image if images are shared, otherwise question.",
        ["question", "image"],
    )


def _quantize_difficulty(difficulty: Difficulty) -> NDArray[np.floating]:
    return np.round(difficulty / (DIFFICULTY_RESOLUTION * np.abs(difficulty).max() or 1))


def rank_within_groups(difficulty: Difficulty, groups: Indices) -> Difficulty:
    """Convert difficulties to ranks within each group. A group of one gets its rank among all questions.

    Args:
        difficulty: The score of each question.
        groups: The group index of each question.

    Returns:
        The ranks, scaled to [0, 1).
    """
    tie_breakers = np.random.default_rng(0).permutation(len(groups))
    overall_ranks = np.lexsort([tie_breakers, _quantize_difficulty(difficulty)]).argsort() / len(groups)
    sizes = np.bincount(groups)
    group_ranks = np.lexsort([overall_ranks, groups]).argsort() - (sizes.cumsum() - sizes)[groups]
    return (group_ranks + overall_ranks) / sizes[groups]


def compute_pacing_thresholds(low: float, high: float, stage_count: int, exponent: float) -> NDArray[np.float64]:
    """Evaluate the pacing function of Eq. 11.

    Args:
        low: The value at k = 0.
        high: The value at k = K.
        stage_count: K.
        exponent: p.

    Returns:
        The thresholds for k = 1..K.
    """
    return low + (high - low) * (np.arange(1, stage_count + 1) / stage_count) ** exponent


def select_stage_pools(
    difficulty: Difficulty, unit_indices: Indices, settings: CurriculumSettings, by_value: bool
) -> list[Indices]:
    """Select the questions of each stage, as in Eq. 10.

    Args:
        difficulty: The score of each question.
        unit_indices: Questions with an equal index get their mean score.
        settings: The number of stages and their pacing.
        by_value: Whether thresholds are difficulty values, as in the paper, instead of percentiles.

    Returns:
        The sorted question indices of each stage.
    """
    difficulty = (np.bincount(unit_indices, difficulty) / np.bincount(unit_indices).clip(min=1))[unit_indices]
    pacing_parameters = settings.curriculum_stages, settings.curriculum_exponent
    tie_breakers = np.random.default_rng(0).permutation(len(unit_indices))[unit_indices]
    ascending_indices = np.lexsort([tie_breakers, _quantize_difficulty(difficulty)])
    if by_value:
        thresholds = compute_pacing_thresholds(
            np.quantile(difficulty, settings.curriculum_start), difficulty.max(), *pacing_parameters
        )
        sizes = (difficulty <= thresholds[:, None]).sum(1)
    else:
        sizes = np.round(
            len(unit_indices) * compute_pacing_thresholds(settings.curriculum_start, 1.0, *pacing_parameters)
        ).astype(int)
    sizes[-1] = len(unit_indices)
    return [np.sort(ascending_indices[: max(size, 1)]) for size in sizes]


def allocate_stage_steps(sizes: list[int], step_count: int, steps_per_epoch: int) -> list[int]:
    """Divide steps in proportion to the stages' sizes, but give the last stage an epoch if there are enough steps.

    Args:
        sizes: The question count of each stage.
        step_count: The number of steps after the warm-up.
        steps_per_epoch: The length of an epoch over all questions.

    Returns:
        The step count of each stage.
    """
    early_stage_count = len(sizes) - 1
    last_length = round(step_count * sizes[-1] / sum(sizes))
    if step_count - early_stage_count >= steps_per_epoch:
        last_length = max(last_length, steps_per_epoch)
    extra_steps = step_count - min(max(last_length, 1), step_count - early_stage_count) - early_stage_count
    ends = np.round(extra_steps * np.cumsum([0, *sizes[:-1]]) / max(sum(sizes[:-1]), 1)).astype(int)
    lengths = (1 + np.diff(ends)).tolist()
    return [*lengths, step_count - sum(lengths)]


class Curriculum(Schedule):
    """A warm-up on all questions, followed by the stages that `plan_stages` adds.

    Args:
        sampler: Shuffles the questions.
        length: The number of steps, including the warm-up.
        settings: The warm-up, the stages and their pacing.
        unit_indices: Questions with an equal index get their mean difficulty.
        by_value: Whether thresholds are difficulty values instead of percentiles.
    """

    def __init__(
        self,
        sampler: GroupedBatchSampler,
        length: int,
        settings: CurriculumSettings,
        unit_indices: Indices,
        by_value: bool,
    ) -> None:
        if length < settings.curriculum_stages:
            raise UserError(
                f"The run has {length} steps, too few for {settings.curriculum_stages} stages. "
                f"Train for longer, or lower {format_option('curriculum_stages')}."
            )
        warmup_steps = min(math.ceil(settings.curriculum_warmup * length), length - settings.curriculum_stages)
        super().__init__(sampler, warmup_steps)
        self.length, self.settings, self.unit_indices, self.by_value = length, settings, unit_indices, by_value
        self.stage_starts = [warmup_steps]
        self.difficulty: Difficulty | None = None

    def plan_stages(self, difficulty: Difficulty) -> None:
        """Append the steps of all stages to `steps`.

        Args:
            difficulty: The score of each question.
        """
        self.difficulty = difficulty
        pools = select_stage_pools(difficulty, self.unit_indices, self.settings, self.by_value)
        steps_per_epoch = self.sampler.steps_per_epoch
        lengths = allocate_stage_steps([len(pool) for pool in pools], self.length - len(self.steps), steps_per_epoch)
        for stage, (pool, length) in enumerate(zip(pools, lengths, strict=True), start=1):
            logger.info(f"Curriculum stage {stage}: {length} steps on {len(pool):,} questions.")
            self.steps += self.sampler.sample_steps(pool, length, stream=stage)
            self.stage_starts.append(len(self.steps))
        if lengths[-1] < steps_per_epoch:
            logger.warning("The run is too short for the last stage to cover every question. Two epochs are enough.")

    def get_stage(self, step: int) -> int:
        return bisect_right(self.stage_starts, step)
