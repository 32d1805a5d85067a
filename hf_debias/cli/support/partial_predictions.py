"""Appends each batch of answers to a file, so that an interrupted `predict` loses at most one batch."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hf_debias.data import get_column
from hf_debias.data.examples import create_examples
from hf_debias.data.images.decoding import DECODER_VERSION
from hf_debias.evaluation import question_keys
from hf_debias.features.image_encoder import compute_fingerprint
from hf_debias.model import VQAModel

logger = logging.getLogger(__name__)


def _read_partial_predictions(partial_path: Path, fingerprint: str) -> dict[int, dict[str, Any]]:
    """Return the answers by row index. Each line is a batch; skip truncated lines and other fingerprints."""
    answers: dict[int, dict[str, Any]] = {}
    for line in partial_path.read_bytes().splitlines() if partial_path.exists() else []:
        with suppress(ValueError):
            line_fingerprint, batch = json.loads(line)
            answers.update(batch if line_fingerprint == fingerprint else ())
    return answers


def predict_resumably(model: VQAModel, table: Any, partial_path: Path) -> list[dict[str, Any]]:
    """Predict the answers that an earlier run with the same weights, options and questions did not save.

    Args:
        model: The model.
        table: The questions.
        partial_path: The file to resume from and append to.

    Returns:
        The same as `model.predict_dataset(table)`.
    """
    decoding_settings = DECODER_VERSION, model.backbone.pixel_scale
    fingerprint = compute_fingerprint(
        [model], model.backbone.options, model.objective.settings, question_keys(table), decoding_settings
    )
    answers = _read_partial_predictions(partial_path, fingerprint)
    if answers:
        logger.info(f"Resuming after {len(answers):,} answers.")
    progress = tqdm(total=len(table), initial=len(answers), desc="Answering", unit="question", leave=False)
    with progress, partial_path.open("a", encoding="ascii") as file:
        for micro_batch in model.plan_micro_batches(create_examples(table)):
            if micro_batch[0][0].index not in answers:
                batch = [
                    (index, answer.to_dict()) for index, answer in model.answer_micro_batches([micro_batch]).items()
                ]
                print(f"\n{json.dumps([fingerprint, batch])}", end="", file=file, flush=True)
                answers.update(batch)
                progress.update(len(batch))
    return [
        {"question_id": question_id, **answers[index]}
        for index, question_id in enumerate(get_column(table, "question_id"))
    ]
