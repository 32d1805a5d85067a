"""Prints the commands' results."""

import logging
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from hf_debias.evaluation.report.text_table import TextTable, replace_control_characters

logger = logging.getLogger(__name__)


def print_results(tables: Iterable[TextTable], verdict: str, notes: Sequence[str] = ()) -> None:
    """Print tables, notes and a verdict to stdout.

    Args:
        tables: The tables of scores.
        verdict: The conclusion, which is printed last.
        notes: The reason for each metric that was not measured.
    """

    def wrap_text(text: str) -> str:
        return textwrap.fill(replace_control_characters(text), 110, break_on_hyphens=False)

    notes_text = "\n".join(map(wrap_text, ["Not measured:", *notes] if notes else []))
    sections = [*(table.format_terminal() for table in tables), notes_text, wrap_text(verdict)]
    print("\n\n".join(filter(None, sections)), flush=True)


def log_output_paths(*paths: Path | None) -> None:
    """Log the files that a command wrote.

    Args:
        *paths: The output paths; `None` for an output that was not requested.
    """
    for path in filter(None, paths):
        logger.info("Wrote %s", path)
