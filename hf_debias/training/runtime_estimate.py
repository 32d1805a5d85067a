"""Logs the estimated duration and disk usage of a run after its first steps."""

import logging
import time
from datetime import timedelta
from typing import Any

from transformers import TrainerCallback

from hf_debias.features.image_encoder import EncodingStatistics, ImageEncoder

logger = logging.getLogger(__name__)
WARM_UP_STEPS = 1
TIMED_STEPS = 4


class RuntimeEstimateCallback(TrainerCallback):
    """Accounts for a cached image being encoded only once, without which the progress bar overestimates severalfold.

    Args:
        image_encoder: The backbone's frozen image encoder, or `None`.
        image_count: The number of distinct training images.
    """

    def __init__(self, image_encoder: ImageEncoder | None, image_count: int) -> None:
        self.image_encoder, self.image_count = image_encoder, image_count

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.first_step = state.global_step + WARM_UP_STEPS

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.first_step:
            self.start_time, self.statistics = time.perf_counter(), EncodingStatistics()
            if self.image_encoder:
                self.image_encoder.statistics = self.statistics
        elif state.global_step == self.first_step + TIMED_STEPS and state.is_world_process_zero:
            seconds, remaining_steps = time.perf_counter() - self.start_time, state.max_steps - state.global_step
            logger.info(self.format_estimate(seconds, self.statistics, remaining_steps, args.world_size))

    def format_estimate(
        self, seconds: float, statistics: EncodingStatistics, remaining_steps: int, world_size: int
    ) -> str:
        """Extrapolate from the timed steps.

        Args:
            seconds: The duration of `TIMED_STEPS` steps.
            statistics: The cache misses in those steps.
            remaining_steps: The number of steps that follow.
            world_size: The number of processes.

        Returns:
            The log message.
        """
        remaining_seconds, disk_message = (seconds - statistics.seconds) * remaining_steps / TIMED_STEPS, ""
        if self.image_encoder and (cache := self.image_encoder.loader.cache) and statistics.image_count:
            total_bytes = self.image_count * statistics.byte_count / statistics.image_count
            cached_fraction = min(cache.budget_bytes / total_bytes, 1)
            lookup_count = statistics.image_count * remaining_steps / TIMED_STEPS
            new_image_count = min(max(self.image_count / world_size - statistics.image_count, 0), lookup_count)
            miss_count = cached_fraction * new_image_count + (1 - cached_fraction) * lookup_count
            remaining_seconds += miss_count * statistics.seconds / statistics.image_count
            disk_message = f" Cached image features will take up to {cached_fraction * total_bytes / 1e9:.2g} GB."
        duration = timedelta(seconds=round(remaining_seconds))
        return f"About {duration} of training remains, excluding validation.{disk_message}"
