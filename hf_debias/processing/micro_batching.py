"""Partitions examples into image groups and micro-batches, under a token budget."""

from collections.abc import Iterable, Sequence
from typing import Any

from hf_debias.data.examples import ImageGroup, VQAExample
from hf_debias.processing.collator import Collator

MicroBatch = list[ImageGroup]
# Beyond this much padding in a row, a separate micro-batch is cheaper. Starting one costs more on a GPU.
MAX_PADDING_ON_CPU, MAX_PADDING_ON_GPU = 48, 256
# However small the budget, a group has the capacity for enough questions to make sharing worthwhile.
MIN_GROUP_BUDGET_IN_IMAGES = 1.25


class MicroBatchPlanner:
    """Decides which examples run in one forward pass.

    Args:
        collator: Estimates the token counts.
        token_budget: The maximum number of tokens in a micro-batch, padding included.
        shares_images: Whether an image's questions go into one group.
        device_type: The type of the model's device.
    """

    def __init__(self, collator: Collator[Any], token_budget: int, shares_images: bool, device_type: str) -> None:
        self.collator, self.token_budget, self.shares_images = collator, token_budget, shares_images
        self.group_token_budget = max(token_budget, int(MIN_GROUP_BUDGET_IN_IMAGES * collator.image_token_count))
        self.max_padding = MAX_PADDING_ON_CPU if device_type == "cpu" else MAX_PADDING_ON_GPU

    def count_tokens(self, group: ImageGroup) -> int:
        """Return the estimated length of the row of `group`."""
        return self.collator.image_token_count + sum(map(self.collator.estimate_token_count, group))

    def group_by_image(self, examples: Iterable[VQAExample]) -> list[ImageGroup]:
        """Group examples.

        Args:
            examples: Any examples.

        Returns:
            One group for each image, or several where its questions exceed the budget.
        """
        if not self.shares_images:
            return [[example] for example in examples]
        groups: list[ImageGroup] = []
        open_groups: dict[object, tuple[list[VQAExample], int]] = {}
        for example in examples:
            example_token_count = self.collator.estimate_token_count(example)
            group, token_count = open_groups.get(example.image_key, ([], self.collator.image_token_count))
            if group and token_count + example_token_count > self.group_token_budget:
                group, token_count = [], self.collator.image_token_count
            if not group:
                groups.append(group)
            group.append(example)
            open_groups[example.image_key] = group, token_count + example_token_count
        return groups

    def create_micro_batches(self, groups: Sequence[ImageGroup], max_question_count: int) -> list[MicroBatch]:
        """Put groups of similar length together, since each row is padded to the longest.

        Args:
            groups: The result of `group_by_image`.
            max_question_count: The limit for a micro-batch of several groups.

        Returns:
            The micro-batches, longest rows first.
        """
        batches: list[MicroBatch] = []
        row_length = question_count = 0
        for token_count, group in sorted(
            zip(map(self.count_tokens, groups), groups, strict=True), key=lambda pair: -pair[0]
        ):
            fits_budget = bool(batches) and row_length * (len(batches[-1]) + 1) <= self.token_budget
            fits = fits_budget and question_count + len(group) <= max_question_count
            if not fits or row_length - token_count > self.max_padding:
                batches.append([])
                row_length, question_count = token_count, 0
            batches[-1].append(group)
            question_count += len(group)
        return batches

    def partition_groups(self, groups: Sequence[ImageGroup], world_size: int) -> list[list[ImageGroup]]:
        """Partition groups across ranks, balancing the token count of each rank.

        Args:
            groups: One optimizer step's groups. The largest are divided if there are fewer groups than ranks.
            world_size: The number of ranks.

        Returns:
            Each rank's groups.
        """
        groups = list(groups)
        while len(groups) < world_size and len(largest := max(groups, key=len)) > 1:
            groups = [group for group in groups if group is not largest] + [largest[::2], largest[1::2]]
        groups_by_rank: list[list[ImageGroup]] = [[] for _ in range(world_size)]
        token_counts = [0] * world_size
        for group in sorted(groups, key=self.count_tokens, reverse=True):
            rank = token_counts.index(min(token_counts))
            groups_by_rank[rank].append(group)
            token_counts[rank] += max(self.count_tokens(group), 1)
        return groups_by_rank
