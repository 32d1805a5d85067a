"""The questions of each optimizer step. They depend on the seed, but not on the number of processes."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def align_groups_to_steps(sizes: list[int], questions_per_step: int) -> list[int]:
    """Reorder groups so that few span two steps, since such a group's image is processed in both.

    Args:
        sizes: The question count of each group.
        questions_per_step: The size of a step.

    Returns:
        The group indices in ascending order, except that a group moves forward if it exactly completes a step.
    """
    pending_by_size: dict[int, deque[int]] = defaultdict(deque)
    for group, size in enumerate(sizes):
        pending_by_size[size].append(group)
    order: list[int] = []
    capacity, mean_size = questions_per_step, sum(sizes) / len(sizes)
    for group, size in enumerate(sizes):
        while pending_by_size[size] and pending_by_size[size][0] == group:
            remainder = capacity - size
            # Reordering only near the end of a step keeps the largest groups from all moving to the epoch's start.
            keeps_order = (
                capacity == questions_per_step
                or remainder == 0
                or remainder > mean_size
                or (remainder > 0 and pending_by_size[remainder])
            )
            next_group = pending_by_size[size if keeps_order or not pending_by_size[capacity] else capacity].popleft()
            order.append(next_group)
            capacity = (capacity - sizes[next_group]) % questions_per_step or questions_per_step
    return order


class GroupedBatchSampler:
    """Shuffles questions, keeping those of one group adjacent.

    Args:
        groups: The group index of each question.
        questions_per_step: The size of a step, over all processes.
        seed: The seed of the shuffles.
    """

    def __init__(self, groups: Indices, questions_per_step: int, seed: int) -> None:
        self.groups, self.questions_per_step, self.seed = groups, questions_per_step, seed

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps that cover every question once."""
        return math.ceil(len(self.groups) / self.questions_per_step)

    def sample_steps(self, pool: Indices, step_count: int, stream: int = 0) -> list[Indices]:
        """Sample steps from epochs over `pool`, each shuffled separately. An epoch's last step may be short.

        Args:
            pool: The indices of the eligible questions.
            step_count: The number of steps.
            stream: The index of the random stream.

        Returns:
            The question indices of each step.
        """
        return list(islice(self._generate_steps(pool, stream), step_count))

    def _generate_steps(self, pool: Indices, stream: int) -> Iterator[Indices]:
        _, group_indices, sizes = np.unique(self.groups[pool], return_inverse=True, return_counts=True)
        for epoch in count():
            rng = np.random.default_rng([self.seed, stream, epoch])
            group_order = rng.permutation(len(sizes))
            if len(sizes) < len(pool):
                group_order = group_order[align_groups_to_steps(sizes[group_order].tolist(), self.questions_per_step)]
            order = pool[np.lexsort([rng.random(len(pool)), np.argsort(group_order)[group_indices]])]
            yield from np.split(order, range(self.questions_per_step, len(order), self.questions_per_step))


class Schedule:
    """The steps of a run without a curriculum: every question once per epoch.

    Args:
        sampler: Shuffles the questions.
        length: The number of steps.
    """

    def __init__(self, sampler: GroupedBatchSampler, length: int) -> None:
        self.sampler, self.length = sampler, length
        self.steps = sampler.sample_steps(np.arange(len(sampler.groups)), length)

    def get_stage(self, step: int) -> int | None:
        """Look up a step's curriculum stage.

        Args:
            step: The step's index.

        Returns:
            The stage, which is 0 during the warm-up; `None` without a curriculum.
        """
        return None
