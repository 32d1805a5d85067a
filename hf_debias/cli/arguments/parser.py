"""The argument parser of every command. All uses of argparse's private attributes are in this module."""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from difflib import get_close_matches
from typing import Any, NoReturn

from hf_debias.errors import UserError


def get_flag_name(argument: str) -> str | None:
    """Extract the name of a long flag.

    Args:
        argument: One element of `argv`.

    Returns:
        `name` for `--name` or `--name=value`, and `None` for a value.
    """
    flag = argument.partition("=")[0]
    return flag[2:] if flag.startswith("--") and " " not in flag else None


class CommandParser(argparse.ArgumentParser):
    """A parser that suggests a valid flag for an unknown one. `suggest_on_error` only covers values of `choices`."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(suggest_on_error=True, **keywords)

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        # argparse reports a missing required flag first, which would hide that the flag is misspelled.
        argv = list(sys.argv[1:] if args is None else args)
        if not {"-h", "--help"}.intersection(argv):
            for name in map(get_flag_name, argv[: argv.index("--")] if "--" in argv else argv):
                if name and not self.has_flag(name):
                    self.reject_unknown_flag(name)
        return super().parse_args(argv, namespace)

    def has_flag(self, name: str) -> bool:
        """Check whether a flag exists.

        Args:
            name: The flag without its dashes.

        Returns:
            Whether it is a flag, or an allowed abbreviation of one.
        """
        flags = self._option_string_actions
        return f"--{name}" in flags or (self.allow_abbrev and any(flag.startswith(f"--{name}") for flag in flags))

    def reject_unknown_flag(self, name: str) -> NoReturn:
        """Exit with an error that suggests a valid flag.

        Args:
            name: The unknown flag without its dashes.
        """
        self.error(f"unrecognized arguments: --{name}. {self.format_suggestion(name)}")

    def format_suggestion(self, name: str, prefix: str = "--") -> str:
        """Suggest a replacement for an unknown flag.

        Args:
            name: The unknown flag without its dashes.
            prefix: The text to show before each suggested name.

        Returns:
            A sentence with the most similar flags, or else one that refers to `--help`.
        """
        name = name.lower().replace("-", "_")
        valid_names = [flag[2:] for flag in self._list_flags()]
        # difflib scores a short name, such as `model` for `model_name_or_path`, below its cutoff.
        superstrings = [valid_name for valid_name in valid_names if f"_{name}_" in f"_{valid_name}_"]
        superstrings.sort(key=lambda valid_name: not valid_name.startswith(name))
        matches = superstrings[:3] or get_close_matches(name, valid_names, n=1)
        if not matches:
            return "--help lists all flags."
        return f"Did you mean {' or '.join(prefix + match for match in matches)}?"

    def list_group_options(self, title: str) -> list[str]:
        """List the options of an argument group.

        Args:
            title: The group's title.

        Returns:
            The `dest` of each of its flags.
        """
        return [action.dest for group in self._action_groups if group.title == title for action in group._group_actions]

    def list_provided_options(self, argv: Sequence[str]) -> set[str]:
        """List the options that a command line sets.

        Args:
            argv: Arguments in which no flag is abbreviated.

        Returns:
            The `dest` of each flag in `argv`.
        """
        actions = (self._option_string_actions.get(f"--{name}") for name in map(get_flag_name, argv) if name)
        return {action.dest for action in actions if action}

    def check_unset(self, args: argparse.Namespace, names: Iterable[str], condition: str) -> None:
        """Raise `UserError` if a flag that has no effect is set. Disabling an unused feature is not an error.

        Args:
            args: The parsed flags.
            names: The options that have no effect.
            condition: Completes the message, such as "without --dataset".
        """
        for name in names:
            if (value := getattr(args, name)) != self.get_default(name) and value is not False:
                raise UserError(f"--{name} has no effect {condition}. Omit it.")

    def format_sections(self, sections: Mapping[str, Sequence[str]], remainder_title: str) -> str:
        """Format the help with the flags in a custom order, and without their hyphenated aliases.

        Args:
            sections: The options of each section, by title. An option appears in the first section that has it.
            remainder_title: The title of the last section, which has all other flags.

        Returns:
            The help text.
        """
        actions = [copy(self._option_string_actions[flag]) for flag in self._list_flags()]
        for action in actions:
            action.option_strings = [flag for flag in action.option_strings if "-" not in flag[2:]]
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        for title, names in {**sections, remainder_title: [action.dest for action in actions]}.items():
            formatter.start_section(title)
            formatter.add_arguments(
                action for name in dict.fromkeys(names) for action in actions if action.dest == name
            )
            formatter.end_section()
            actions = [action for action in actions if action.dest not in names]
        return formatter.format_help()

    def _list_flags(self) -> list[str]:
        """Return one long flag per action, without the hyphenated aliases that `HfArgumentParser` adds."""
        flags = (
            next((flag for flag in action.option_strings if flag.startswith("--") and "-" not in flag[2:]), None)
            for action in self._actions
        )
        return list(filter(None, flags))
