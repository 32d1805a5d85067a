"""Selects example questions for the report, with thumbnails and each model's predictions."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, zip_longest
from pathlib import Path

import numpy as np

from hf_debias.data.images.decoding import load_image
from hf_debias.errors import UserError
from hf_debias.evaluation.report.charts import PALETTE
from hf_debias.evaluation.scoring.runs import Run

MAX_EXAMPLES = 12
MAX_TOP_ANSWERS = 3
THUMBNAIL_SIZE = 320


@dataclass
class ModelPrediction:
    """One model's prediction for an example.

    Attributes:
        name: The run's name.
        color: The run's CSS color.
        answer: The predicted answer.
        score: Its score, from 0 to 1.
        confidence: Its probability, if available.
        alternative_answers: The next most probable answers, with their probabilities.
        mismatched_answer: The answer with a mismatched image, if available.
        attended_box: The left, top, right and bottom of the most attended region, as fractions of the image size.
    """

    name: str
    color: str
    answer: str
    score: float
    confidence: float | None
    alternative_answers: list[tuple[str, float]]
    mismatched_answer: str | None
    attended_box: list[float] | None


@dataclass
class Example:
    """One question in the report.

    Attributes:
        question_id: The id.
        question: The question text.
        reference: The main answer.
        majority_answer: The most frequent training answer of the question's type, if there is a prior.
        image_url: A data URL of the thumbnail, if the image is readable.
        predictions: One prediction per run.
    """

    question_id: str
    question: str
    reference: str
    majority_answer: str | None
    image_url: str | None
    predictions: list[ModelPrediction]


def select_examples(runs: Mapping[str, Run]) -> list[Example]:
    """Sample questions, stratified by outcome.

    Args:
        runs: Aligned runs by name.

    Returns:
        At most `MAX_EXAMPLES` examples, each from a different cluster.
    """
    evaluation_set = next(iter(runs.values())).evaluation_set
    prior = evaluation_set.prior
    examples: list[Example] = []
    selected_clusters = set()
    for index in _iterate_stratified_indices(runs):
        if len(examples) == MAX_EXAMPLES:
            break
        if evaluation_set.cluster_indices[index] in selected_clusters:
            continue
        selected_clusters.add(evaluation_set.cluster_indices[index])
        examples.append(
            Example(
                evaluation_set.question_ids[index],
                evaluation_set.questions[index],
                evaluation_set.answers[index],
                next(iter(prior.train_answer_counts[prior.question_types[index]])) if prior else None,
                _encode_thumbnail(evaluation_set.images[index]),
                [_get_prediction(name, color, run, index) for (name, run), color in zip(runs.items(), cycle(PALETTE))],
            )
        )
    return examples


def _iterate_stratified_indices(runs: Mapping[str, Run]) -> Iterator[int]:
    """Yield row indices round-robin over outcomes, so that each model is shown both correct and incorrect."""
    evaluation_set = next(iter(runs.values())).evaluation_set
    indices_by_outcome = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(evaluation_set)).tolist():
        is_correct = tuple(run.scores[index] > 0.5 for run in runs.values())
        follows_prior = bool(evaluation_set.prior and evaluation_set.prior.follows_prior[index])
        indices_by_outcome[len(set(is_correct)) == 1, follows_prior, is_correct].append(index)
    for indices in zip_longest(*(indices_by_outcome[outcome] for outcome in sorted(indices_by_outcome))):
        yield from (index for index in indices if index is not None)


def _get_prediction(name: str, color: str, run: Run, row_index: int) -> ModelPrediction:
    details = {key: values[row_index] for key, values in run.details.items()}
    alternative_answers = (details.get("top_answers") or [])[1:MAX_TOP_ANSWERS]
    return ModelPrediction(
        name,
        color,
        run.answers[row_index],
        run.scores[row_index],
        details.get("confidence"),
        [(answer, probability) for answer, probability in alternative_answers if probability >= 0.005],
        run.mismatched_answers[row_index] if run.mismatched_answers else None,
        np.clip(details["attended_box"], 0, 1).tolist() if details.get("attended_box") else None,
    )


def _encode_thumbnail(path: str | None) -> str | None:
    try:
        image = load_image(path) if path and Path(path).is_file() else None
    except UserError:  # predictions can be scored without readable images
        image = None
    if image is None:
        return None
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
