"""The limit on text length, for tables that are analyzed without passing `validate_table`."""

import logging

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset

from hf_debias.data.schema import get_arrow_column, select_rows
from hf_debias.data.validation import MAX_TEXT_CHARACTERS
from hf_debias.errors import UserError, format_option

logger = logging.getLogger(__name__)


def check_text_lengths(table: Dataset, skip_invalid: bool | None = None) -> Dataset:
    """Reject questions and answers of more than `MAX_TEXT_CHARACTERS` characters.

    Args:
        table: The table to check. Rows without an image or an answer are accepted.
        skip_invalid: Drop and count the rows that exceed the limit, instead of raising `UserError`. `None`
            means that the caller has no such option, so the message does not suggest it.

    Returns:
        The rows that are within the limit.
    """
    questions, answers = get_arrow_column(table, "question"), get_arrow_column(table, "answers")
    references = pc.list_flatten(answers)
    # Byte lengths are stored, and bound the character counts.
    if all((pc.max(pc.binary_length(texts)).as_py() or 0) <= MAX_TEXT_CHARACTERS for texts in (questions, references)):
        return table
    lengths = np.asarray(pc.utf8_length(questions).fill_null(0)).copy()
    row_indices = np.asarray(pc.list_parent_indices(answers))
    np.maximum.at(lengths, row_indices, np.asarray(pc.utf8_length(references).fill_null(0)))
    invalid_rows = np.flatnonzero(lengths > MAX_TEXT_CHARACTERS).tolist()
    if not invalid_rows:
        return table
    message = (
        f"{len(invalid_rows):,} of {len(table):,} rows have a question or an answer over the limit of "
        f"{MAX_TEXT_CHARACTERS:,} characters, such as question id "
        f"{get_arrow_column(table, 'question_id')[invalid_rows[0]]} with {lengths[invalid_rows[0]]:,}."
    )
    if skip_invalid is None or len(invalid_rows) == len(table):
        raise UserError(f"{message} Shorten them.")
    if not skip_invalid:
        raise UserError(f"{message} Shorten them, or pass {format_option('skip_invalid', True)} to skip them.")
    logger.warning("%s They are skipped.", message)
    return select_rows(table, np.flatnonzero(lengths <= MAX_TEXT_CHARACTERS))
