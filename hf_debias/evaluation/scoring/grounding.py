"""Permutes images across questions to measure the grounding gain."""

import numpy as np
from datasets import Dataset

from hf_debias.data.images.identity import index_images_by_identity
from hf_debias.data.schema import create_table, get_column
from hf_debias.data.splitting.clusters import compute_cluster_ids
from hf_debias.evaluation.statistics import factorize_labels


def mismatch_images(table: Dataset, seed: int = 0) -> Dataset | None:
    """Replace every image with a different image of the same table.

    Questions that share an image also share its replacement, so a model still encodes each image once. The replacement
    is from another group, such as another patient, unless one group has more than half of the images.

    Args:
        table: The questions.
        seed: The random seed of the permutation.

    Returns:
        A copy of `table` with `image` and `image_id` permuted, or None if it has only one image.
    """
    image_indices = index_images_by_identity(table)
    first_row_indices = np.unique(image_indices, return_index=True)[1]
    if len(first_row_indices) < 2:
        return None
    cluster_indices = factorize_labels(compute_cluster_ids(table))[0][first_row_indices]
    generator = np.random.default_rng(seed)
    # Sort the images by shuffled cluster, then shift them cyclically by the size of the largest cluster.
    image_order = np.argsort(generator.permutation(cluster_indices.max() + 1)[cluster_indices], kind="stable")
    shift = min(int(np.bincount(cluster_indices).max()), len(image_order) // 2)
    replacement_indices = np.empty_like(image_order)
    replacement_indices[image_order] = np.roll(image_order, shift)

    source_row_indices = first_row_indices[replacement_indices[image_indices]].tolist()
    columns = {name: get_column(table, name) for name in table.column_names}
    permuted_columns = {name: [columns[name][index] for index in source_row_indices] for name in ("image", "image_id")}
    return create_table(columns | permuted_columns)
