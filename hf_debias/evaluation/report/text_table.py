"""Renders a table for a terminal, Markdown or LaTeX, without interpreting markup in its cells."""

import re
import sys
import unicodedata
from dataclasses import dataclass

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$]|(?<=www)\.|:(?=//)")
_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # After a row's closing `\\`, an unbraced bracket or asterisk would be parsed as its argument.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
)


def replace_control_characters(text: str) -> str:
    """Make text safe to print on one terminal line.

    Args:
        text: Arbitrary text.

    Returns:
        The text with control characters and line separators replaced by spaces.
    """
    return "".join(" " if unicodedata.category(character) in ("Cc", "Zl", "Zp") else character for character in text)


@dataclass
class TextTable:
    """A table of strings.

    Attributes:
        title: The text above the table.
        header: The column labels.
        rows: The cells of each row.
        note: The text below the table.
        text_column_count: The number of leading columns that are left-aligned. The others are right-aligned.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_column_count: int = 1

    def format_terminal(self) -> str:
        """Render the table for a terminal.

        Returns:
            Plain text with one line per row, regardless of the terminal's width.
        """
        # Imported here, because most importers of this package print no table.
        from rich.console import Console
        from rich.rule import Rule
        from rich.table import Table
        from rich.text import Text

        # `Text` cells are not parsed as markup, and no cell is wrapped or truncated on a console of unlimited width.
        header, *rows = [[Text(replace_control_characters(cell)) for cell in row] for row in [self.header, *self.rows]]
        table = Table(box=None, pad_edge=False)
        for index, heading in enumerate(header):
            table.add_column(heading, justify="left" if index < self.text_column_count else "right", no_wrap=True)
        table.add_row(*[Rule(characters="-")] * len(header))
        for row in rows:
            table.add_row(*row)
        rendered_lines = Console(width=sys.maxsize, force_terminal=False).render_lines(table, pad=False)
        lines = ["".join(segment.text for segment in line).rstrip() for line in rendered_lines]
        return "\n".join(filter(None, map(replace_control_characters, [self.title, *lines, self.note])))

    def format_markdown(self) -> str:
        """Render the table as Markdown.

        Returns:
            The title, a pipe table and the note.
        """
        lines = [list(map(escape_markdown_text, row)) for row in [self.header, *self.rows]]
        lines.insert(1, ["---" if index < self.text_column_count else "---:" for index in range(len(self.header))])
        body = "\n".join(f"| {' | '.join(row)} |" for row in lines)
        return "\n\n".join(
            filter(None, [f"**{escape_markdown_text(self.title)}**", body, escape_markdown_text(self.note)])
        )

    def format_latex(self) -> str:
        """Render the table as LaTeX.

        Returns:
            A `table` environment, which requires the booktabs package.
        """
        header, *rows = [" & ".join(map(_escape_latex_text, row)) + r" \\" for row in [self.header, *self.rows]]
        alignments = "l" * self.text_column_count + "r" * (len(self.header) - self.text_column_count)
        caption = _escape_latex_text(f"{self.title}. {self.note}".strip())
        start_lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{alignments}}}",
        ]
        end_lines = [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        return "\n".join([*start_lines, r"\toprule", header, r"\midrule", *rows, *end_lines])


def escape_markdown_text(text: str) -> str:
    """Escape text for Markdown.

    Args:
        text: Arbitrary text.

    Returns:
        One line that renders as `text`, without markup or automatic links.
    """
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", replace_control_characters(text))


def _escape_latex_text(text: str) -> str:
    return replace_control_characters(text).translate(_LATEX_ESCAPES)
