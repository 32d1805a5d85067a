"""Encodes users' text for a model card, so that Markdown and YAML parsers read it as text."""

import re
from typing import Any

import regex
import yaml
from huggingface_hub import ModelCard, ModelCardData

_WHITESPACE_OR_CONTROL = regex.compile(r"[\s\p{Cc}\p{Cs}\p{Bidi_Control}]+")
# Inline markup, HTML, table cells, math, emoji codes and automatic links. An underscore inside a word is inert.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#:@{}]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)


def collapse_to_line(text: str) -> str:
    """Replace each run of whitespace and control characters with one space.

    Args:
        text: Any text.

    Returns:
        One stripped line, which can be empty.
    """
    return _WHITESPACE_OR_CONTROL.sub(" ", text).strip()


def escape_markdown(text: str) -> str:
    """Escape text for use inside a paragraph, a heading or a table cell.

    Args:
        text: Any text.

    Returns:
        One line, with a character reference for each character that could start markup.
    """
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", collapse_to_line(text))


class _Dumper(yaml.SafeDumper):
    """Also quotes strings such as `1e3` and `08`, which are text in PyYAML's YAML 1.1 and numbers in YAML 1.2."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\.?\d"), list("-+.0123456789"))


class _CardData(ModelCardData):
    def to_yaml(self, line_break: Any = None, original_order: list[str] | None = None) -> str:
        return yaml.dump(
            self.to_dict(), Dumper=_Dumper, allow_unicode=True, sort_keys=False, line_break=line_break
        ).strip()


class QuotedModelCard(ModelCard):
    """A `ModelCard` whose metadata has the same types in YAML 1.1 and YAML 1.2."""

    card_data_class = _CardData
