"""Validates predictions, aligns them with a table's questions, and writes submissions for the VQA server."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from hf_debias.data.readers.cells import CellError, parse_cell_text
from hf_debias.data.readers.columns import normalize_header
from hf_debias.errors import UserError, format_flag_or_text, format_option
from hf_debias.evaluation.scoring.official import normalize_submission_answer
from hf_debias.outputs.atomic import write_text

logger = logging.getLogger(__name__)

Prediction = Mapping[str, Any]
Predictor = Callable[[Any], Sequence[Prediction]]
ID_KEYS = ("question_id", "qid", "id")
PREDICTION_KEYS = ("prediction", "pred", "predicted", "predicted_answer", "pred_answer", "model_answer", "model_output")
# Depending on the script that wrote them, these keys hold the model's answer, the reference or the prompt.
_AMBIGUOUS_ANSWER_KEYS = ("answer", "text", "response", "output", "generated_text")
_FORMAT_HINT = 'Expected a list of {"question_id": ..., "answer": ...}, as `hf-debias predict` writes.'


def convert_to_records(predictions: Any, answer_key: str | None = None) -> list[Prediction]:
    """Convert predictions to validated records.

    Args:
        predictions: Records, a DataFrame, or a mapping from question id to answer.
        answer_key: The key of the model's answers. By default it is inferred.

    Returns:
        Records with `question_id`, `answer` and any further keys of `predictions`.

    Raises:
        UserError: If a prediction is malformed or failed, or the answer key is ambiguous.
    """
    if hasattr(predictions, "iloc"):
        predictions = predictions.astype(object).where(predictions.notna(), None).to_dict("records")
    elif isinstance(predictions, Mapping):
        is_single_record = any(normalize_header(str(key)) in map(normalize_header, ID_KEYS) for key in predictions)
        item_records = ({"question_id": key, answer_key or "answer": answer} for key, answer in predictions.items())
        predictions = [predictions] if is_single_record else item_records
    if isinstance(predictions, str) or not isinstance(predictions, Iterable):
        raise UserError(f"The predictions have the unsupported type {type(predictions).__name__}. {_FORMAT_HINT}")
    records = list(predictions)
    if not records:
        raise UserError(f"There are no predictions. {_FORMAT_HINT}")
    for record_number, record in enumerate(records, 1):
        if not isinstance(record, dict | Mapping):
            raise UserError(f"Prediction {record_number} lacks question_id or answer: {record!r:.100}. {_FORMAT_HINT}")

    keys = sorted(set().union(*records), key=str)
    id_key, answer_key = _select_id_key(keys), _select_answer_key(keys, answer_key)
    # The other candidate answer keys are removed, so that converting the result again selects the same answers.
    removed_keys = {id_key, answer_key, *_find_matching_keys(keys, [*PREDICTION_KEYS, *_AMBIGUOUS_ANSWER_KEYS])}
    if removed_keys != {"question_id", "answer"}:
        logger.info("Reading the question ids from %r and the model's answers from %r", id_key, answer_key)
        records = [
            {key: value for key, value in record.items() if key not in removed_keys}
            | {"question_id": record.get(id_key), "answer": record.get(answer_key)}
            for record in records
        ]
    return [_validate_record(record, record_number) for record_number, record in enumerate(records, 1)]


def _find_matching_keys(keys: Sequence[Any], names: Sequence[str]) -> list[str]:
    return [key for name in names for key in keys if normalize_header(str(key)) == normalize_header(name)]


def _select_id_key(keys: Sequence[Any]) -> str:
    if matches := _find_matching_keys(keys, ID_KEYS):
        return matches[0]
    raise UserError(f"The predictions have no question_id, only {_format_keys(keys)}. {_FORMAT_HINT}")


def _select_answer_key(keys: Sequence[Any], requested_key: str | None) -> str:
    """Prefer `PREDICTION_KEYS`: many scripts also store the reference as `answer`, which would score 100."""
    if requested_key:
        matches = _find_matching_keys(keys, [requested_key])
    else:
        matches = _find_matching_keys(keys, PREDICTION_KEYS) or _find_matching_keys(keys, _AMBIGUOUS_ANSWER_KEYS)
    if len(matches) == 1:
        return matches[0]
    if matches:
        cause = f"both {' and '.join(map(repr, matches))}"
    else:
        cause = f"no {requested_key or 'answer'!r}, only {_format_keys(keys)}"
    option = format_flag_or_text("prediction_column", "the key 'prediction', and remove the other candidate keys")
    raise UserError(f"The predictions have {cause}. Identify the model's answers with {option}.")


def _format_keys(keys: Sequence[Any]) -> str:
    return ", ".join(map(str, keys))[:200] or "empty records"


def align_predictions(
    predictions: Iterable[Prediction], question_ids: Sequence[Any], optional_ids: Collection[Any] = ()
) -> list[Prediction]:
    """Order predictions by question. Ids are compared as strings, so 7 matches "7".

    Args:
        predictions: Any input of `convert_to_records`.
        question_ids: The ids that require a prediction.
        optional_ids: The ids whose predictions are allowed and dropped.

    Returns:
        One record per element of `question_ids`, in that order.

    Raises:
        UserError: If an id is repeated, missing or unexpected, or a prediction failed.
    """
    records = convert_to_records(predictions)
    predicted_ids, expected_ids = [str(record["question_id"]) for record in records], list(map(str, question_ids))
    if predicted_ids == expected_ids:
        return records

    records_by_id = dict(zip(predicted_ids, records, strict=True))
    valid_ids = {*expected_ids, *map(str, optional_ids)}
    ids_by_error = {
        "repeated in the predictions": [key for key, frequency in Counter(predicted_ids).items() if frequency > 1],
        "missing from the predictions": [key for key in expected_ids if key not in records_by_id],
        "predicted but not in the dataset": [key for key in records_by_id if key not in valid_ids],
    }
    if errors := [f"{len(ids):,} {error} ({_format_first_ids(ids)})" for error, ids in ids_by_error.items() if ids]:
        raise UserError(
            f"The question ids do not match: {'; '.join(errors)}. Provide one prediction per question, generated on "
            f"the same {format_option('dataset')} and {format_flag_or_text('split', 'split')}."
        )
    return [records_by_id[key] for key in expected_ids]


def _format_first_ids(ids: Sequence[str]) -> str:
    return ", ".join(ids[:3]) + (", ..." if len(ids) > 3 else "")


def _validate_record(record: Prediction, record_number: int) -> Prediction:
    """Return `record` with an integer or string `question_id` and a string `answer`, or raise `UserError`."""
    question_id, answer, confidence = record.get("question_id"), record.get("answer"), record.get("confidence")
    if type(question_id) not in (int, str):
        if not (question_id := _convert_to_text(question_id)):
            raise UserError(f"Prediction {record_number} lacks question_id: {record!r:.100}. {_FORMAT_HINT}")
        record = {**record, "question_id": question_id}
    if confidence is not None and not (
        isinstance(confidence, float | int | Real) and 0 <= float(confidence) <= 1 + 1e-5
    ):
        raise UserError(
            f"The prediction for question {question_id} has `confidence={confidence!r}`. "
            "Provide a probability from 0 to 1, or omit the key."
        )
    if not record.get("error"):
        if isinstance(answer, str):
            return record
        if text := _convert_to_text(answer):
            return {**record, "answer": text}
    raise UserError(
        f"The prediction for question {question_id} failed or is not text: "
        f"{record.get('error') or answer!r:.100}. A failed prediction is not scored as incorrect: regenerate it."
    )


def _convert_to_text(value: Any) -> str:
    """Convert `value` like a dataset cell: 2.0 becomes "2" and True "yes". Return "" if it is not convertible."""
    try:
        return parse_cell_text(value)
    except CellError:
        return ""


def write_submission(path: str | os.PathLike[str], predictions: Iterable[Prediction], question_ids: Sequence) -> None:
    """Write a submission for the VQA server, with integer ids and normalized answers.

    Args:
        path: The output file.
        predictions: Any input of `convert_to_records`.
        question_ids: The ids of all questions of the split.

    Raises:
        UserError: If an id is not an integer, or the predictions do not match `question_ids`.
    """
    if invalid_ids := [str(question_id) for question_id in question_ids if not str(question_id).isdecimal()]:
        raise UserError(
            f"The VQA server requires integer question ids, but the dataset has {_format_first_ids(invalid_ids)}. "
            f"Omit {format_flag_or_text('submission', 'the call of `write_submission`')}."
        )
    records = [
        {"question_id": int(record["question_id"]), "answer": normalize_submission_answer(record["answer"])}
        for record in align_predictions(predictions, question_ids)
    ]
    write_text(path, json.dumps(records))
