"""The model card. It names no path, and quotes none of the user's questions."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from hf_debias import __version__
from hf_debias.backbones.base import Backbone
from hf_debias.evaluation.percentages import format_percentage, round_percentage
from hf_debias.hub.card_text import QuotedModelCard, collapse_to_line, escape_markdown
from hf_debias.hub.publishing import get_public_base_model
from hf_debias.hub.rare_entries import MIN_CLUSTER_COUNT
from hf_debias.hub.repository import is_public_dataset
from hf_debias.objectives import METHODS, Objective
from hf_debias.objectives.augi import PAPER as AUGI_PAPER
from hf_debias.serialization.local_paths import replace_local_paths

TEMPLATE = Path(__file__).with_name("model_card.md.jinja")
METRIC_NAMES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy_with_prior": "Accuracy with the training prior",
    "accuracy_against_prior": "Accuracy against the training prior",
}


def get_default_dataset_name(source: str, data_dir: str | None, push_to_hub: bool) -> str | None:
    """Get the card's name for data that the user did not name.

    Args:
        source: The value of `--dataset`, which `load_vqa` has accepted.
        data_dir: The value of `--data_dir`, in which `source` may be a relative path.
        push_to_hub: Whether the card will be uploaded.

    Returns:
        A benchmark's name or a Hub id. `None` for local files, and in an upload for a private Hub data set.
    """
    if any((Path(root).expanduser() / source).exists() for root in (".", data_dir) if root):
        return None
    is_hub_dataset = "/" in source  # `load_vqa` accepts no other name that has a slash and is not a path
    return None if is_hub_dataset and push_to_hub and not is_public_dataset(source) else source


def _build_dataset_type(dataset_name: str) -> str:
    """Convert a name to the form of a Hub id, which the Hub requires of `dataset.type`."""
    if re.fullmatch(r"([\w-]+/)?[\w.-]+", dataset_name, re.ASCII):
        return dataset_name
    return "-".join(re.findall(r"\w+", dataset_name, re.ASCII)) or "private"


@dataclass(frozen=True)
class CardDetails:
    """What a card reports besides the model itself.

    Attributes:
        method: The training method's name.
        hub_base_model: The user's name for the base model.
        dataset_name: The user's name for the training data.
        run_settings: The training run's settings and counts.
        scores: By split, all measured on the model's current weights.
        unreachable_answer_fraction: The fraction of training questions whose answer the model cannot output.
    """

    method: str
    hub_base_model: str | None = None
    dataset_name: str | None = None
    run_settings: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    unreachable_answer_fraction: float | None = None


def build_model_card(
    backbone: Backbone[Any],
    objective: Objective,
    repository: str,
    details: CardDetails,
    withheld_counts: dict[str, int] | None = None,
) -> ModelCard:
    """Render a model's card.

    Args:
        backbone: The model's backbone.
        objective: Its objective.
        repository: The Hub id in the usage examples.
        details: What is known of its training.
        withheld_counts: By vocabulary, the number of entries that the files next to this card omit.

    Returns:
        The card.
    """
    base_id, revision = get_public_base_model(backbone, details.hub_base_model)
    dataset_name = collapse_to_line(details.dataset_name or "")
    dataset = dataset_name or "a private data set"
    settings = details.run_settings | backbone.get_hyperparameters() | asdict(objective.settings)
    results = [
        EvalResult(
            task_type="visual-question-answering",
            dataset_type=_build_dataset_type(dataset_name),
            dataset_name=dataset,
            dataset_split=collapse_to_line(split) or None,
            metric_type=metric,
            metric_name=name,
            metric_value=round_percentage(metrics[metric], 2),
        )
        for split, metrics in details.scores.items()
        for metric, name in METRIC_NAMES.items()
        if metrics.get(metric) is not None
    ]
    usage_example = backbone.get_usage_example(repository)
    data = ModelCardData(
        base_model=base_id,
        library_name="peft" if usage_example else "hf_debias",
        pipeline_tag="visual-question-answering",
        tags=["hf_debias", "debiasing", details.method if details.method in METHODS else "custom-method"],
        model_name=collapse_to_line(repository.rpartition("/")[2]) or "model",
        # The Hub attributes these to the uploaded files, and they were measured with the complete vocabularies.
        eval_results=None if withheld_counts else results or None,
    )
    papers = [objective.paper, AUGI_PAPER if details.run_settings.get("curriculum") else None]
    return QuotedModelCard.from_template(
        data,
        template_path=str(TEMPLATE),
        escape_markdown=escape_markdown,
        repository=repository,
        repository_literal=json.dumps(repository),
        method=details.method,
        family=backbone.display_name,
        has_base_model=backbone.base_model is not None,
        base_model_name=collapse_to_line(details.hub_base_model or ""),
        revision=revision,
        dataset=dataset,
        usage_example=usage_example,
        scores=details.scores,
        format_percentage=format_percentage,
        score_names=METRIC_NAMES,
        withheld_counts=withheld_counts,
        min_cluster_count=MIN_CLUSTER_COUNT,
        unreachable_answer_fraction=details.unreachable_answer_fraction,
        calibrated=objective.requires_calibration,
        # As JSON in a code block, where a prompt's own Markdown or HTML stays text.
        settings=json.dumps(
            replace_local_paths(settings, lambda _: "a local path"), indent=2, ensure_ascii=False, default=str
        ),
        pretraining_data=backbone.pretrained and backbone.pretrained.spec.pretraining_data,
        papers=list(dict.fromkeys(filter(None, papers))),
        version=__version__,
    )
