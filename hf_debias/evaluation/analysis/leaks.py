"""Detects images, groups and questions that occur in more than one split."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

from datasets import Dataset

from hf_debias.data.images.identity import index_images_by_identity
from hf_debias.data.images.paths import NO_IMAGE_ID_PREFIX
from hf_debias.data.schema import get_column, get_optional_column
from hf_debias.data.text import split_words


def find_leaks(splits: Mapping[str, Dataset]) -> list[dict[str, Any]]:
    """Compare every pair of splits.

    Images are equal if their bytes are, regardless of file name. Questions are equal if their words and image are.

    Args:
        splits: The tables by split name.

    Returns:
        One record per pair, with the images, groups and questions of the later split that are also in the earlier one.
    """
    image_keys = _compute_image_keys(splits) if len(splits) > 1 else {}
    leaks = []
    for source_split, target_split in combinations(splits, 2):
        source_table, target_table = splits[source_split], splits[target_split]
        source_keys, target_keys = image_keys[source_split], image_keys[target_split]
        shared_keys = set(source_keys).intersection(target_keys) - {""}
        shared_indices = [index for index, key in enumerate(target_keys) if key in shared_keys]
        source_pairs = set(_get_image_question_pairs(source_table, source_keys, shared_keys).values())
        target_pairs = _get_image_question_pairs(target_table, target_keys, shared_keys)
        image_ids, question_ids = get_column(target_table, "image_id"), get_column(target_table, "question_id")
        groups = set(get_optional_column(source_table, "group")) & set(get_optional_column(target_table, "group"))
        leaks.append(
            {
                "from": source_split,
                "to": target_split,
                "images": len(set(target_keys)),
                "questions": len(target_table),
                "shared_images": list({target_keys[index]: image_ids[index] for index in shared_indices}.values()),
                "questions_on_shared_images": len(shared_indices),
                "repeated_questions": [
                    question_ids[index] for index, pair in target_pairs.items() if pair in source_pairs
                ],
                "shared_groups": sorted(filter(None, groups)),
            }
        )
    return leaks


def _compute_image_keys(splits: Mapping[str, Dataset]) -> dict[str, list[str]]:
    """Return a key per row that identifies its image across `splits`, or "" if the row has no image."""
    image_indices = iter(index_images_by_identity(*splits.values()).tolist())
    return {
        name: [
            "" if not image_id or image_id.startswith(NO_IMAGE_ID_PREFIX) else str(index)
            for image_id, index in zip(get_column(table, "image_id"), image_indices, strict=False)
        ]
        for name, table in splits.items()
    }


def _get_image_question_pairs(
    table: Dataset, image_keys: list[str], selected_keys: set[str]
) -> dict[int, tuple[str, str]]:
    """Return the image key and normalized question, by row index, of the rows whose image is in `selected_keys`."""
    rows = enumerate(zip(image_keys, get_column(table, "question"), strict=True))
    return {index: (key, " ".join(split_words(question))) for index, (key, question) in rows if key in selected_keys}
