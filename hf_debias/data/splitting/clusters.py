"""Clusters: sets of questions that must be in the same split, and be resampled together."""

from datasets import Dataset

from hf_debias.data.images.identity import find_components, identify_images, index_references
from hf_debias.data.schema import get_optional_column
from hf_debias.data.text import fold_text


def get_group_ids(table: Dataset) -> list[str]:
    """Normalize the `group` column, so that "p01" and "P01" cannot be assigned to different splits.

    Args:
        table: A question table.

    Returns:
        Each row's normalized `group`, or "" if it has none.
    """
    groups = get_optional_column(table, "group")
    normalized_groups = {group: fold_text(group or "") for group in set(groups)}
    return [normalized_groups[group] for group in groups]


def compute_cluster_ids(table: Dataset) -> list[str]:
    """Cluster the rows that are connected by a shared image, `image_id` or `group`.

    Different files with the same `image_id` may be crops or views of one subject, so they are in the same cluster.

    Args:
        table: A question table.

    Returns:
        For each row, the smallest `image_id` in its cluster, which is independent of file locations.
    """
    reference_indices, references = index_references(table)
    ids = [image_id for _, image_id in references]
    edges: list[tuple[str, int | str]] = list(zip(ids, identify_images(references).tolist(), strict=True))
    if "group" in table.column_names:
        pairs = set(zip(reference_indices.tolist(), get_group_ids(table), strict=True))
        edges += [(ids[index], group) for index, group in pairs if group]
    cluster_by_image_id = find_components(edges)
    cluster_ids = [cluster_by_image_id.get(image_id, image_id) for image_id in ids]
    return [cluster_ids[index] for index in reference_indices.tolist()]
