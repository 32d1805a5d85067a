"""Dataclass fields that are also command-line flags, with the same validation in Python and on the command line."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from hf_debias.errors import UserError, format_option


@dataclass(frozen=True)
class ValueRange:
    """A closed numeric range that argparse accepts as `choices`. Iterating over it yields its description.

    Attributes:
        minimum: The smallest valid value.
        maximum: The largest valid value.
    """

    minimum: float
    maximum: float = math.inf

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, int | float) and self.minimum <= value <= self.maximum

    def __iter__(self) -> Iterator[str]:
        yield f"{self.minimum:g} or more" if self.maximum == math.inf else f"{self.minimum:g} to {self.maximum:g}"


def create_field(default: Any, help: str, choices: Any = None) -> Any:
    """Create a dataclass field that `HfArgumentParser` converts to a flag.

    Args:
        default: The default value.
        help: The flag's help text.
        choices: A list of the valid values, a `ValueRange`, or `None` to accept any value.

    Returns:
        The `dataclasses.Field`.
    """
    return field(default=default, metadata={"help": help} | ({"choices": choices} if choices else {}))


def create_boolean_field(default: bool | None, help: str) -> Any:
    """Create a boolean dataclass field whose flag takes `true`, `false` or no value.

    Args:
        default: The default value, or `None` if it is resolved later.
        help: The flag's help text.

    Returns:
        The `dataclasses.Field`.
    """
    # Unless the default is None, HfArgumentParser sets these itself and would copy ours to its `--no_` flags.
    optional_value_metadata = {"nargs": "?", "const": True} if default is None else {}
    return field(default=default, metadata={"help": help, **optional_value_metadata})


def parse_boolean(text: str) -> bool:
    """Parse the value of a boolean flag.

    Args:
        text: `true` or `false`, in any letter case. Other values raise `argparse.ArgumentTypeError`.

    Returns:
        The boolean value.
    """
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() == "true"


# Keywords for `add_argument`: a flag that takes `true`, `false` or no value, like those of `TrainingArguments`.
BOOLEAN_ARGUMENT: dict[str, Any] = {"type": parse_boolean, "nargs": "?", "const": True, "metavar": "BOOL"}


def check_choices(settings: Any) -> None:
    """Raise `UserError` if a string or numeric field has a value outside its `choices`.

    Args:
        settings: A dataclass instance.
    """
    for option in fields(settings):
        value, choices = getattr(settings, option.name), option.metadata.get("choices")
        if choices and value is not None and value not in choices and type(value) in (str, int, float):
            instruction = "use a value of" if isinstance(choices, ValueRange) else "choose from"
            valid_values = ", ".join(map(str, choices))
            raise UserError(f"{format_option(option.name, value)} is invalid; {instruction} {valid_values}.")
