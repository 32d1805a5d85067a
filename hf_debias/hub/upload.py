"""Combines a saved model's public files with its card."""

from pathlib import Path
from typing import Any

from hf_debias.backbones.base import Backbone
from hf_debias.hub.model_card import CardDetails, build_model_card
from hf_debias.hub.publishing import collect_public_files, count_withheld_entries
from hf_debias.objectives import Objective
from hf_debias.serialization.model_files import CARD_FILE


def build_upload(
    backbone: Backbone[Any],
    objective: Objective,
    directory: Path,
    repository: str,
    details: CardDetails,
    include_rare_entries: bool,
) -> dict[str, bytes]:
    """Build the content of a commit.

    Args:
        backbone: The model's backbone.
        objective: Its objective.
        directory: Where the model or its checkpoint was saved.
        repository: The Hub id that the card names.
        details: What the card reports of the training.
        include_rare_entries: Whether to keep a classifier's complete vocabularies.

    Returns:
        The content of each file, by its relative path.
    """
    files = collect_public_files(backbone, directory, details.hub_base_model, include_rare_entries)
    withheld_counts = count_withheld_entries(backbone, include_rare_entries)
    card = build_model_card(backbone, objective, repository, details, withheld_counts)
    return files | {CARD_FILE: str(card).encode()}
