"""Reads and writes scores files: indented metrics, then one line of per-question results under the key `run`."""

import json
import os
from pathlib import Path
from typing import Any

from hf_debias.errors import UserError
from hf_debias.evaluation.scoring.evaluation_set import EvaluationSet, PriorStatistics
from hf_debias.evaluation.scoring.protocols import ScoringProtocol
from hf_debias.evaluation.scoring.run_info import RunInfo
from hf_debias.evaluation.scoring.runs import Run
from hf_debias.outputs.atomic import write_text
from hf_debias.serialization.records import deserialize_record, serialize_record

FORMAT_VERSION = 1

# The class of each nested record, by its parent's class and its stored key.
_NESTED_RECORD_CLASSES: dict[type, dict[str, type]] = {
    Run: {"sheet": EvaluationSet, "info": RunInfo},
    EvaluationSet: {"protocol": ScoringProtocol, "prior": PriorStatistics},
}
_NULLABLE_KEYS = {"prior"}


def write_scores(path: str | os.PathLike[str], run: Run, scores: dict[str, Any]) -> None:
    """Write a scores file, which `hf-debias compare` reads.

    Args:
        path: The output file.
        run: The result of `score_run`.
        scores: The result of `summarize(run)`.
    """
    # `json.dumps` has one `indent` for a whole document, and indenting `run` would add a line per list element.
    metrics_json = json.dumps(scores | {"format_version": FORMAT_VERSION}, indent=2, ensure_ascii=False)
    run_json = json.dumps(run, default=_convert_to_json_value, separators=(",", ":"), ensure_ascii=False)
    write_text(path, metrics_json.removesuffix("\n}") + f',\n  "run": {run_json}\n}}\n')


def read_run(path: str | os.PathLike[str]) -> Run | None:
    """Read the per-question results of a scores file.

    Args:
        path: A scores file, or any other file, such as one with predictions.

    Returns:
        The run, or None if `path` is not a scores file.

    Raises:
        UserError: If the format version is unsupported, or a record has an unknown or missing key.
    """
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError, RecursionError:
        return None
    if not isinstance(content, dict) or "accuracy" not in content:
        return None
    try:
        if content["format_version"] != FORMAT_VERSION:
            raise ValueError(f"format_version is {content['format_version']!r}, expected {FORMAT_VERSION}")
        return _deserialize_nested_record(Run, content["run"], path)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} has no per-question results in a format that this version reads ({error!r}). "
            "Write it again with `hf-debias evaluate --output`."
        ) from None


def _deserialize_nested_record[Record](record_class: type[Record], values: Any, path: object) -> Record:
    if not isinstance(values, dict):
        raise TypeError(f"expected a JSON object, got {values!r:.40}")
    nested_records: dict[str, Any] = {
        key: _deserialize_nested_record(nested_class, values[key], path)
        for key, nested_class in _NESTED_RECORD_CLASSES.get(record_class, {}).items()
        if key in values and not (values[key] is None and key in _NULLABLE_KEYS)
    }
    return deserialize_record(record_class, values | nested_records, path)


def _convert_to_json_value(value: Any) -> Any:
    """Convert a record, or a NumPy or torch scalar from a user's predictions."""
    return value.tolist() if hasattr(value, "tolist") else serialize_record(value)
