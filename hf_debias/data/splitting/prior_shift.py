"""Train, validation and test splits whose answer priors either differ or match.

VQA-CP (Agrawal et al., 2018) groups questions by type and answer, and assigns entire groups to train or test so that
the test answers also occur in train. Here that assignment only sets a target count for each group. Entire clusters are
then assigned to approximate the targets, so that no image has to be in two splits.
"""

import logging
import math
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from datasets import Dataset, DatasetDict

from hf_debias.data.priors.answer_prior import AnswerPrior
from hf_debias.data.priors.answers import get_main_answers
from hf_debias.data.schema import select_rows
from hf_debias.data.splitting.clusters import compute_cluster_ids, get_group_ids
from hf_debias.errors import UserError, format_option

logger = logging.getLogger(__name__)

# Each group keeps this fraction in the opposite split. Assigning entire groups, as VQA-CP does, would leave a question
# that has two answers with only one of them in train.
MINORITY_FRACTION = 0.1
# An answer with at most this fraction of its question type is rare, and train keeps at least half of its questions.
# For a more frequent answer, the minimum equals that of an answer with this fraction.
RARE_ANSWER_FRACTION = 0.125
# A group below this size that is within one cluster counts as a single example, possibly with paraphrases.
MIN_PROTECTED_SIZE = 5
# The train minimums are relaxed if they would leave a split with less than this fraction of its requested size.
MIN_SPLIT_FILL_FRACTION = 0.8
# The number of times that the remaining clusters are ranked while such a split is filled.
FILL_ROUNDS = 50
# The weight of the split size relative to the group targets, for each pass. A high weight in the first passes would
# block moves that only reduce the cost in pairs.
SIZE_WEIGHTS = (1, 1, 2, 4, 8, 16, 32, 64)
# A group has an individual target if a proportional split would put this many of its questions in the smaller split.
MIN_TARGET = 2

AnswerGroup = tuple[str, str]  # A question type and an answer.


@dataclass(frozen=True)
class PriorShift:
    """The difference between one question type's answer distributions in train and in another split.

    Attributes:
        question_type: The question type.
        question_count: The number of its questions in the compared split.
        distance: The total variation distance: 0 for equal distributions, 1 for disjoint ones.
        train_majority_answer: The type's most frequent answer in train.
        train_frequency: That answer's relative frequency in train.
        split_frequency: Its relative frequency in the compared split.
    """

    question_type: str
    question_count: int
    distance: float
    train_majority_answer: str
    train_frequency: float
    split_frequency: float


def create_splits(
    table: Dataset,
    *,
    test_fraction: float = 0.3,
    validation_fraction: float = 0.1,
    seed: int = 0,
    keep_priors: bool = False,
    share_images: bool = False,
    drop_conflicts: bool = False,
) -> DatasetDict:
    """Split a table so that the answer priors of test differ from those of train, or match them.

    The validation split always has the priors of train. Train keeps at least half of each rare answer's questions.

    Args:
        table: The labeled questions.
        test_fraction: The fraction of the questions for test.
        validation_fraction: The fraction for validation, or 0 for no validation split.
        seed: The random seed.
        keep_priors: Give test the priors of train.
        share_images: Allow one image's questions in different splits. A `group` is never divided.
        drop_conflicts: Drop the questions that exceed their answer's target count in the split that their image was
            assigned to. This increases the prior shift.

    Returns:
        The non-empty splits among "train", "validation" and "test".
    """
    if not (test_fraction > 0 and validation_fraction >= 0 and test_fraction + validation_fraction < 1):
        raise UserError(
            f"{format_option('test_fraction', test_fraction)} must be above 0, "
            f"{format_option('validation_fraction', validation_fraction)} at least 0, and their sum below 1."
        )
    if keep_priors and drop_conflicts:
        raise UserError(
            f"{format_option('drop_conflicts')} increases the prior shift, so it cannot be combined with "
            f"{format_option('keep_priors')}. Pass only one of them."
        )
    rng = random.Random(seed)
    groups = list(zip(AnswerPrior.fit(table).get_types(table), get_main_answers(table), strict=True))
    cluster_ids: Sequence[Hashable] = (
        [group or row_index for row_index, group in enumerate(get_group_ids(table))]
        if share_images
        else compute_cluster_ids(table)
    )
    split_count = 3 if validation_fraction else 2
    if len(set(cluster_ids)) < split_count:
        raise UserError(
            f"{split_count} splits require at least {split_count} distinct images or groups, but the data has "
            f"{len(set(cluster_ids))}."
        )

    group_sizes = Counter(groups)
    minimums = Counter[AnswerGroup]() if keep_priors else _compute_train_minimums(groups, cluster_ids)
    relative_validation_fraction = validation_fraction / (1 - test_fraction)
    # The validation split is taken from the rows that are not in test.
    reserved_counts = Counter(
        {group: int(row_count / (1 - relative_validation_fraction)) for group, row_count in minimums.items()}
    )
    targets = (
        _compute_proportional_targets(group_sizes, test_fraction)
        if keep_priors
        else _compute_shifted_targets(group_sizes, reserved_counts, test_fraction, rng)
    )
    train_rows, test_rows = _assign_clusters(
        range(len(table)), groups, cluster_ids, targets, reserved_counts, rng, min_remaining_clusters=split_count - 1
    )
    if drop_conflicts:
        test_rows = _drop_excess_rows(test_rows, groups, targets, rng)
        train_rows = _drop_excess_rows(
            train_rows,
            groups,
            {group: max(group_sizes[group] - targets[group], reserved_counts[group]) for group in group_sizes},
            rng,
        )
        logger.info("Dropped %d questions that reduced the prior shift.", len(table) - len(train_rows + test_rows))
    rows_by_split = {"train": train_rows, "validation": [], "test": test_rows}
    if validation_fraction:
        targets = _compute_proportional_targets(
            Counter(groups[row_index] for row_index in train_rows), relative_validation_fraction
        )
        rows_by_split["train"], rows_by_split["validation"] = _assign_clusters(
            train_rows, groups, cluster_ids, targets, minimums, rng, min_remaining_clusters=1
        )
    _report_shortfalls(group_sizes, minimums, Counter(groups[row_index] for row_index in rows_by_split["train"]))
    return DatasetDict(
        {name: select_rows(table, row_indices) for name, row_indices in rows_by_split.items() if row_indices}
    )


def compute_prior_shifts(prior: AnswerPrior, table: Dataset) -> list[PriorShift]:
    """Compare the answer distributions of a split with the training prior.

    Args:
        prior: The prior fitted on train.
        table: The split to compare.

    Returns:
        One entry for each question type in `table`, by descending question count.
    """
    counts_by_type: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for question_type, answer in zip(prior.get_types(table), get_main_answers(table), strict=True):
        counts_by_type[question_type][answer] += 1
    shifts = []
    for question_type, answer_counts in counts_by_type.items():
        train_distribution, majority_answer = (
            prior.get_distribution(question_type),
            prior.get_majority_answer(question_type),
        )
        total_count = answer_counts.total()
        overlap = sum(
            min(row_count / total_count, train_distribution.get(answer, 0.0))
            for answer, row_count in answer_counts.items()
        )
        shifts.append(
            PriorShift(
                question_type,
                total_count,
                max(0.0, 1 - overlap),
                majority_answer,
                train_distribution[majority_answer],
                answer_counts[majority_answer] / total_count,
            )
        )
    return sorted(shifts, key=lambda shift: (-shift.question_count, shift.question_type))


def _compute_train_minimums(groups: Sequence[AnswerGroup], cluster_ids: Sequence[Hashable]) -> Counter[AnswerGroup]:
    """Return the minimum number of questions that train must keep for each group."""
    type_sizes = Counter(question_type for question_type, _ in groups)
    cluster_counts = Counter(group for group, _ in set(zip(groups, cluster_ids, strict=True)))
    group_sizes = Counter(groups)
    singletons = {
        group for group, size in group_sizes.items() if cluster_counts[group] == 1 and size < MIN_PROTECTED_SIZE
    }
    singleton_counts = Counter(group[0] for group in groups if group in singletons)
    # A type with many single examples is open-ended. Keeping them all in train would leave test only frequent answers.
    open_types = {
        name for name, row_count in singleton_counts.items() if row_count > RARE_ANSWER_FRACTION * type_sizes[name]
    }
    return Counter(
        {
            group: math.ceil(min(size, RARE_ANSWER_FRACTION * type_sizes[group[0]]) / 2)
            for group, size in group_sizes.items()
            if not (group in singletons and group[0] in open_types)
        }
    )


def _report_shortfalls(
    sizes: Counter[AnswerGroup], minimums: Counter[AnswerGroup], train_counts: Counter[AnswerGroup]
) -> None:
    if shortfalls := minimums - train_counts:
        ((group, _),) = shortfalls.most_common(1)
        logger.warning(
            f"With the requested fractions, {len(shortfalls):,} answers are below their minimum count in train: for "
            f"example, it keeps {train_counts[group]:,} of the {sizes[group]:,} {group[0][:40]!r} questions with the "
            f"answer {group[1][:40]!r}. Lower {format_option('test_fraction')} or "
            f"{format_option('validation_fraction')} to keep more."
        )


def _compute_proportional_targets(sizes: Mapping[AnswerGroup, int], fraction: float) -> dict[AnswerGroup, float]:
    return {group: fraction * size for group, size in sizes.items()}


def _compute_shifted_targets(
    sizes: Mapping[AnswerGroup, int], reserved_counts: Counter[AnswerGroup], fraction: float, rng: random.Random
) -> dict[AnswerGroup, float]:
    """Return each group's target question count in test. Each question type contributes `fraction` of its questions."""
    groups_by_type = defaultdict(list)
    for group in sorted(sizes):
        groups_by_type[group[0]].append(group)
    targets = _compute_proportional_targets(sizes, fraction * MINORITY_FRACTION)
    covered_answers: set[str] = set()  # Answers that are guaranteed to occur in train.
    for groups in groups_by_type.values():
        rng.shuffle(groups)
        # The majority answer is last, so it remains the majority in train and test receives the other answers.
        groups.sort(key=max(groups, key=sizes.__getitem__).__eq__)
        remaining_count = fraction * (1 - MINORITY_FRACTION) * sum(map(sizes.__getitem__, groups))
        for group in groups:
            retained_count = max(
                MINORITY_FRACTION * (1 - fraction) * sizes[group],
                reserved_counts[group],
                0 if group[1] in covered_answers else 1,
            )
            assigned_count = max(0.0, min(remaining_count, sizes[group] - retained_count - targets[group]))
            targets[group] += assigned_count
            remaining_count -= assigned_count
            if sizes[group] - targets[group] >= 1:
                covered_answers.add(group[1])
        # If few answers recur, the covered answers are not sufficient to fill test.
        capacities = {group: sizes[group] - targets[group] for group in groups}
        fill_fraction = remaining_count / sum(capacities.values())
        targets.update({group: targets[group] + fill_fraction * capacity for group, capacity in capacities.items()})
    return targets


def _assign_clusters(
    row_indices: Sequence[int],
    groups: Sequence[AnswerGroup],
    cluster_ids: Sequence[Hashable],
    targets: Mapping[AnswerGroup, float],
    minimums: Counter[AnswerGroup],
    rng: random.Random,
    min_remaining_clusters: int,
) -> tuple[list[int], list[int]]:
    """Select entire clusters to approximate `targets`, and return the unselected and the selected row indices.

    Moves one cluster at a time while that lowers the sum of (selected - target)² / size over the groups and the total.
    At least `minimums` rows of each group remain unselected, unless the selection cannot be filled otherwise.
    """
    surplus = Counter(groups[row_index] for row_index in row_indices)
    pool_by_group, pool_sizes, pool_targets = _pool_rare_groups(surplus, targets)
    surplus.subtract(minimums)
    pool_counts: defaultdict[Hashable, Counter[int]] = defaultdict(Counter)
    protected_counts: defaultdict[Hashable, Counter[AnswerGroup]] = defaultdict(Counter)
    for row_index in row_indices:
        pool_counts[cluster_ids[row_index]][pool_by_group[groups[row_index]]] += 1
        if groups[row_index] in minimums:
            protected_counts[cluster_ids[row_index]][groups[row_index]] += 1
    pool_weights = [1 / size for size in pool_sizes]
    excess = [-target for target in pool_targets]
    total_excess = sum(excess)
    cluster_order = list(pool_counts)
    selected_clusters: set[Hashable] = set()

    def move_cluster(cluster_id: Hashable, sign: int) -> None:
        nonlocal total_excess
        (selected_clusters.add if sign > 0 else selected_clusters.remove)(cluster_id)
        for pool_index, row_count in pool_counts[cluster_id].items():
            excess[pool_index] += sign * row_count
            total_excess += sign * row_count
        for group, row_count in protected_counts[cluster_id].items():
            surplus[group] -= sign * row_count

    def compute_shortfall(cluster_id: Hashable) -> float:
        """Sum the fractions by which selecting `cluster_id` would leave its groups below their minimums."""
        counts = protected_counts[cluster_id].items()
        return sum(
            (row_count - surplus[group]) / minimums[group] for group, row_count in counts if row_count > surplus[group]
        )

    def has_capacity(cluster_id: Hashable) -> bool:
        return (
            total_excess + pool_counts[cluster_id].total() / 2 < 0
            and len(cluster_order) - len(selected_clusters) > min_remaining_clusters
        )

    def compute_move_cost(cluster_id: Hashable, sign: int, size_weight: float) -> float:
        size = pool_counts[cluster_id].total()
        pool_cost = sum(
            pool_weights[pool_index] * row_count * (2 * sign * excess[pool_index] + row_count)
            for pool_index, row_count in pool_counts[cluster_id].items()
        )
        return pool_cost + size_weight / len(row_indices) * size * (2 * sign * total_excess + size)

    rng.shuffle(cluster_order)
    for cluster_id in cluster_order:
        if has_capacity(cluster_id) and not compute_shortfall(cluster_id):
            move_cluster(cluster_id, +1)
    for size_weight in SIZE_WEIGHTS:
        rng.shuffle(cluster_order)
        for cluster_id in cluster_order:
            sign = -1 if cluster_id in selected_clusters else +1
            is_allowed = 0 < len(selected_clusters) + sign <= len(cluster_order) - min_remaining_clusters
            if (
                is_allowed
                and compute_move_cost(cluster_id, sign, size_weight) < 0
                and (sign < 0 or not compute_shortfall(cluster_id))
            ):
                move_cluster(cluster_id, sign)
    max_deficit = (1 - MIN_SPLIT_FILL_FRACTION) * sum(pool_targets)
    while minimums and -total_excess > max_deficit:
        candidates = [
            cluster_id
            for cluster_id in cluster_order
            if cluster_id not in selected_clusters and has_capacity(cluster_id)
        ]
        if not candidates:
            break
        for cluster_id in sorted(candidates, key=compute_shortfall)[: math.ceil(len(cluster_order) / FILL_ROUNDS)]:
            if -total_excess > max_deficit and has_capacity(cluster_id):
                move_cluster(cluster_id, +1)
    if not selected_clusters and len(cluster_order) > min_remaining_clusters:
        move_cluster(
            min(
                cluster_order,
                key=lambda cluster_id: (
                    compute_shortfall(cluster_id),
                    compute_move_cost(cluster_id, +1, SIZE_WEIGHTS[-1]),
                ),
            ),
            +1,
        )
    return [row_index for row_index in row_indices if cluster_ids[row_index] not in selected_clusters], [
        row_index for row_index in row_indices if cluster_ids[row_index] in selected_clusters
    ]


def _pool_rare_groups(
    sizes: Mapping[AnswerGroup, int], targets: Mapping[AnswerGroup, float]
) -> tuple[dict[AnswerGroup, int], list[int], list[float]]:
    """Return each group's pool index, and each pool's size and target.

    The target of a single rare answer would round to 0, which would put all rare answers in train. Rare groups whose
    targets deviate in the same direction are therefore pooled, per question type if that pool is large enough.
    """
    fraction = sum(targets.values()) / sum(sizes.values())
    min_pool_size = MIN_TARGET / min(fraction, 1 - fraction)
    is_overrepresented = {group: targets[group] > 1.01 * fraction * size for group, size in sizes.items()}
    rare_counts: Counter[tuple[str, bool]] = Counter()
    for group, size in sizes.items():
        rare_counts[group[0], is_overrepresented[group]] += size if size < min_pool_size else 0
    pool_indices: dict[Hashable, int] = {}
    pool_by_group = {}
    for group, size in sizes.items():
        type_key = group[0], is_overrepresented[group]
        pool_key = (
            group
            if size >= min_pool_size
            else type_key
            if rare_counts[type_key] >= min_pool_size
            else is_overrepresented[group]
        )
        pool_by_group[group] = pool_indices.setdefault(pool_key, len(pool_indices))
    pool_sizes, pool_targets = [0] * len(pool_indices), [0.0] * len(pool_indices)
    for group, pool_index in pool_by_group.items():
        pool_sizes[pool_index] += sizes[group]
        pool_targets[pool_index] += targets[group]
    return pool_by_group, pool_sizes, pool_targets


def _drop_excess_rows(
    row_indices: list[int], groups: Sequence[AnswerGroup], targets: Mapping[AnswerGroup, float], rng: random.Random
) -> list[int]:
    """Randomly drop the rows by which each group exceeds its target. Each group keeps at least one row."""
    remaining_capacity = {group: max(1, round(target)) for group, target in targets.items()}
    retained_rows = []
    for row_index in rng.sample(row_indices, len(row_indices)):
        remaining_capacity[groups[row_index]] -= 1
        if remaining_capacity[groups[row_index]] >= 0:
            retained_rows.append(row_index)
    return sorted(retained_rows)
