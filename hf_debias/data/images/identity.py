"""Image identity: whether two rows show the same image.

A row refers to its image by a source (a path, an in-memory image or `None`) and an `image_id`. Two rows that both
have a file show the same image if the files' bytes are equal, regardless of their ids. If either has no file,
an equal `image_id` or path is sufficient.

Equal references therefore always show the same image, so batching, which may miss a duplicate but must never merge
two images, compares references and reads no file. Splits, leaks, caches and stores compare identities.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from hf_debias.data.files import compute_file_digest, get_file_stats, map_files_with_cache
from hf_debias.data.schema import get_arrow_column

type ImageReference = tuple[str | int, str]


def get_image_reference(image: Any, image_id: str) -> ImageReference:
    """Build a hashable key that is equal only for rows with the same image.

    Args:
        image: A path, `None`, or an in-memory image, which must outlive the key.
        image_id: The row's `image_id`.

    Returns:
        The path or object id, and `image_id`.
    """
    return (image if isinstance(image, str) else "" if image is None else id(image)), image_id


def get_content_digest(image: Any) -> str:
    """Hash an image file.

    Args:
        image: A path, or any other image source.

    Returns:
        The file's digest, or "" if `image` is not the path of an existing file.
    """
    return compute_file_digest(image) if isinstance(image, str) and Path(image).is_file() else ""


def is_same_image(first_digest: str, first_id: str, second_digest: str, second_id: str) -> bool:
    """Compare two images by digest and id. Hashes of these values also work, if both are derived alike.

    Args:
        first_digest: The first image's `get_content_digest`.
        first_id: Its `image_id`.
        second_digest: The second image's `get_content_digest`.
        second_id: Its `image_id`.

    Returns:
        Whether the digests are equal or, if either is "", whether the ids are.
    """
    return first_digest == second_digest if first_digest and second_digest else first_id == second_id


def index_references(*tables: Dataset) -> tuple[np.ndarray, list[tuple[str, str]]]:
    """Index the distinct references in order of first appearance, which is independent of file locations.

    Args:
        *tables: The tables, whose rows are concatenated.

    Returns:
        Each row's index, and the path (or "") and `image_id` at each index.
    """
    # A vectorized `get_image_reference`, several times faster than calling it for each row.
    paths, ids = (
        pa.chunked_array([chunk for table in tables for chunk in get_arrow_column(table, name).chunks], pa.string())
        .fill_null("")
        .combine_chunks()
        .dictionary_encode()
        for name in ("image", "image_id")
    )
    id_count = max(len(ids.dictionary), 1)
    pairs = pa.array(paths.indices.to_numpy().astype(np.int64) * id_count + ids.indices.to_numpy()).dictionary_encode()
    path_indices, id_indices = np.divmod(pairs.dictionary.to_numpy(), id_count)
    distinct_columns = paths.dictionary.take(path_indices).to_pylist(), ids.dictionary.take(id_indices).to_pylist()
    return pairs.indices.to_numpy().astype(np.int64), list(zip(*distinct_columns, strict=True))


def identify_images(references: list[tuple[str, str]]) -> np.ndarray:
    """Group references by the image that they show.

    Args:
        references: Pairs of a path (or "") and an `image_id`.

    Returns:
        For each reference, its image's index in order of first appearance.
    """
    stats = get_file_stats(path for path, _ in references if path)
    # Only files of equal size can be equal, so most files of a large dataset are not read.
    size_counts = Counter(size for size, _ in stats.values())
    candidates = {path: stat for path, stat in stats.items() if size_counts[stat[0]] > 1}
    digests = map_files_with_cache(candidates, compute_file_digest, "Comparing images")
    ids_without_file = {image_id for path, image_id in references if path not in stats}
    edges: list[tuple[int, Hashable]] = []
    for index, (path, image_id) in enumerate(references):
        if path:
            edges.append((index, digests.get(path, path)))
        if image_id in ids_without_file:
            edges.append((index, (image_id,)))
    roots = find_components(edges)
    return np.unique([roots.get(index, index) for index in range(len(references))], return_inverse=True)[1]


def index_images_by_identity(*tables: Dataset) -> np.ndarray:
    """Group rows by the image that they show.

    Args:
        *tables: The tables, whose rows are concatenated.

    Returns:
        For each row, its image's index in order of first appearance.
    """
    reference_indices, references = index_references(*tables)
    return identify_images(references)[reference_indices]


def find_ambiguous_id(references: Iterable[tuple[str, str]]) -> tuple[str, str, str] | None:
    """Look for an `image_id` that is not a valid key, because it has two paths whose images may differ.

    Args:
        references: Pairs of a path (or "") and an `image_id`.

    Returns:
        The first such id with two of its paths, or `None`.
    """
    first_path_by_id: dict[str, str] = {}
    for path, image_id in references:
        first_path = first_path_by_id.setdefault(image_id, path) if path else path
        # The `image_id` is under test, so the paths are used as the fallback ids.
        if first_path != path and not is_same_image(
            get_content_digest(first_path), first_path, get_content_digest(path), path
        ):
            return image_id, first_path, path
    return None


def find_components[Member: (str, int)](edges: Iterable[tuple[Member, Hashable]]) -> dict[Member, Member]:
    """Find connected components by union-find.

    Args:
        edges: (member, key) pairs. Members with an equal key are connected.

    Returns:
        For each member that is connected to another, the smallest member of its component.
    """
    parents: dict[Member, Member] = {}
    first_member_by_key: dict[Hashable, Member] = {}

    def find_root(member: Member) -> Member:
        while parents.setdefault(member, member) != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member

    for member, key in edges:
        if (first_member := first_member_by_key.setdefault(key, member)) != member:
            smaller_root, larger_root = sorted((find_root(member), find_root(first_member)))
            parents[larger_root] = smaller_root
    return {member: find_root(member) for member in list(parents)}
