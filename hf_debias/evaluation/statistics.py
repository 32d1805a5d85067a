"""Weighted means and their cluster bootstrap. Every metric is such a mean, so one bootstrap serves them all."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hf_debias.errors import UserError, format_option
from hf_debias.evaluation.percentages import round_percentage

DEFAULT_RESAMPLES = 1000
MIN_RESAMPLES = 100
# A confidence interval from fewer clusters is unreliable.
MIN_CLUSTERS = 5
# More clusters are randomly pooled into this many blocks, which is much faster and changes CI widths by about 1%.
MAX_BLOCKS = 4096


@dataclass(frozen=True)
class WeightedMean:
    """A weighted mean over questions.

    Attributes:
        values: One value per question.
        weights: One weight per question; 0 excludes the question.
    """

    values: np.ndarray
    weights: np.ndarray

    @property
    def fraction(self) -> float:
        """The mean, on the scale of `values`."""
        return float(self.values @ self.weights / self.weights.sum())

    @property
    def percentage(self) -> float | None:
        """The mean as a rounded percentage, or None if every weight is 0."""
        return convert_to_percentage(self.fraction) if self.weights.any() else None


def convert_to_percentage(fraction: float) -> float:
    """Convert a fraction to a percentage.

    Args:
        fraction: A value on the scale of 0 to 1.

    Returns:
        The percentage, rounded by `round_percentage` to at least two decimals.
    """
    return round_percentage(100 * float(fraction), 2)


def factorize_labels[Label: Hashable](labels: Sequence[Label]) -> tuple[np.ndarray, list[Label]]:
    """Encode labels as integers, in order of first appearance.

    Args:
        labels: Hashable values, which may be tuples. None gets the last code.

    Returns:
        The code of each element of `labels`, and the distinct labels indexed by code.
    """
    codes, distinct_labels = pd.factorize(np.fromiter(labels, object, len(labels)))
    if (is_none := codes < 0).any():  # `use_na_sentinel=False` is slower, and turns None into NaN
        return np.where(is_none, len(distinct_labels), codes), np.append(distinct_labels, [None]).tolist()
    return codes, distinct_labels.tolist()


def compute_percentage_by_label(values: np.ndarray, labels: Sequence[str]) -> dict[str, float]:
    """Average `values` within each label.

    Args:
        values: One value from 0 to 1 per question.
        labels: One label per question.

    Returns:
        The mean of each label as a percentage, most frequent label first.
    """
    codes, distinct_labels = factorize_labels(labels)
    label_counts, value_sums = np.bincount(codes), np.bincount(codes, values)
    return {
        distinct_labels[code]: convert_to_percentage(value_sums[code] / label_counts[code])
        for code in np.argsort(-label_counts, kind="stable")
    }


def compute_balancing_weights(type_codes: np.ndarray, answer_codes: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    """Give equal total weight to each question type, and to each answer within a type.

    Args:
        type_codes: The integer code of each question's type.
        answer_codes: The integer code of each question's main answer.
        is_included: A mask of the questions to weight.

    Returns:
        One weight per question. It is 0 for excluded questions, and for types with one distinct answer.
    """
    weights = np.zeros(len(type_codes))
    if is_included.any():
        answer_count = answer_codes.max() + 1
        pair_codes, pair_indices, pair_sizes = np.unique(
            (type_codes * answer_count + answer_codes)[is_included], return_inverse=True, return_counts=True
        )
        pair_types = pair_codes // answer_count
        answers_per_type = np.bincount(pair_types)[pair_types]
        weights[is_included] = np.where(answers_per_type > 1, 1 / (answers_per_type * pair_sizes), 0)[pair_indices]
    return weights


def check_resamples(resamples: int) -> None:
    """Validate the size of the bootstrap.

    Args:
        resamples: The number of bootstrap samples.

    Raises:
        UserError: If `resamples` is neither 0 nor at least `MIN_RESAMPLES`.
    """
    if resamples and resamples < MIN_RESAMPLES:
        raise UserError(
            f"{format_option('resamples', resamples)} is too small. "
            f"Pass {MIN_RESAMPLES} or more, or 0 to skip the confidence intervals."
        )


def bootstrap_means[Key: Hashable](
    means: Mapping[Key, WeightedMean], cluster_indices: np.ndarray, resamples: int, seed: int = 0
) -> dict[Key, np.ndarray]:
    """Evaluate every mean on the same bootstrap samples of clusters (images or groups).

    A sample includes each cluster with probability 1/2. This has the variance of sampling with replacement, and the
    confidence interval of a difference excludes zero exactly when a sign-flip test rejects. Sampling with replacement
    gives too many false positives if a few rare answers carry much of the weight, as in balanced accuracy.

    The weights are the same in every sample. Rebalancing a sample would drop the answers that it lacks, which are the
    rare and difficult ones, and shift the interval away from the point estimate.

    Args:
        means: The metrics to resample.
        cluster_indices: The cluster of each question.
        resamples: The number of samples; 0 returns an empty dict.
        seed: The random seed.

    Returns:
        Each mean's value per sample, which is NaN if the sample has no weight. Means with nonzero weight in fewer than
        `MIN_CLUSTERS` clusters are omitted.
    """
    check_resamples(resamples)
    if not resamples:
        return {}
    generator = np.random.default_rng(seed)
    cluster_count = cluster_indices.max() + 1
    block_count = min(cluster_count, MAX_BLOCKS)
    block_indices = generator.permutation(cluster_count)[cluster_indices] % block_count
    block_weights = {key: np.bincount(block_indices, mean.weights) for key, mean in means.items()}
    keys = [key for key, weights in block_weights.items() if np.count_nonzero(weights) >= MIN_CLUSTERS]
    if not keys:
        return {}
    block_sums = [np.bincount(block_indices, means[key].values * means[key].weights) for key in keys]
    block_totals = np.stack(block_sums + [block_weights[key] for key in keys])
    sample_masks = (generator.integers(2, size=block_count) for _ in range(resamples))
    sample_sums, sample_weights = np.split(np.stack([block_totals @ mask for mask in sample_masks], axis=1), 2)
    return dict(zip(keys, sample_sums / np.where(sample_weights > 0, sample_weights, np.nan), strict=True))


def compute_confidence_interval(bootstrap_samples: np.ndarray | None) -> list[float] | None:
    """Compute a 95% percentile interval.

    Args:
        bootstrap_samples: One metric's values from `bootstrap_means`, if it has any.

    Returns:
        The lower and upper bound as percentages, or None if `bootstrap_samples` is None.
    """
    if bootstrap_samples is None:
        return None
    return [convert_to_percentage(bound) for bound in np.nanquantile(bootstrap_samples, [0.025, 0.975])]


def compute_correlation(x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray) -> float | None:
    """Compute Pearson's correlation coefficient.

    Args:
        x: The first series.
        y: The second series, of the same length.

    Returns:
        The coefficient, or None for fewer than three points or a constant series.
    """
    if len(x) < 3 or np.ptp(x) < 1e-9 or np.ptp(y) < 1e-9:
        return None
    return round(float(np.corrcoef(x, y)[0, 1]), 3)
