"""A validation split held out from the training data."""

from collections import Counter

import xxhash
from datasets import Dataset

from hf_debias.data.schema import select_rows
from hf_debias.data.splitting.clusters import compute_cluster_ids
from hf_debias.errors import UserError, format_option


def split_validation_set(table: Dataset, fraction: float) -> tuple[Dataset, Dataset | None]:
    """Hold out entire clusters as a validation split.

    The selection depends only on the data, so runs with different seeds have the same validation questions.

    Args:
        table: The training data.
        fraction: The maximum fraction of the questions to hold out, in [0, 1).

    Returns:
        The remaining rows and the validation split, which is `None` if `fraction` is too small for any cluster.
    """
    if not 0 <= fraction < 1:
        raise UserError(f"{format_option('validation_fraction')} must be at least 0 and below 1, not {fraction}.")
    if fraction == 0:
        return table, None
    cluster_ids = compute_cluster_ids(table)
    cluster_sizes = Counter(cluster_ids)
    remaining_capacity = round(fraction * len(table))
    validation_clusters: set[str] = set()
    for cluster_id in sorted(cluster_sizes, key=lambda cluster_id: xxhash.xxh3_64_intdigest(cluster_id.encode())):
        if cluster_sizes[cluster_id] <= remaining_capacity and len(validation_clusters) + 1 < len(cluster_sizes):
            validation_clusters.add(cluster_id)
            remaining_capacity -= cluster_sizes[cluster_id]
    if not validation_clusters:
        return table, None
    return (
        select_rows(
            table,
            [row_index for row_index, cluster_id in enumerate(cluster_ids) if cluster_id not in validation_clusters],
        ),
        select_rows(
            table, [row_index for row_index, cluster_id in enumerate(cluster_ids) if cluster_id in validation_clusters]
        ),
    )
