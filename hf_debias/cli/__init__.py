"""The `hf-debias` command. Each subcommand is a module with a `main(argv)`, imported only when it is run."""

import argparse
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from hf_debias import __version__
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.support.terminal import escape_control_characters, escape_terminal_output
from hf_debias.errors import UserError, use_flag_names

COMMANDS = {
    "demo": "train and compare two models on a generated data set",
    "audit": "find the shortcuts in a data set, or measure a model's reliance on the question",
    "split": "create a changed-prior or a stratified split",
    "features": "store region features for the classifiers, from files or from images",
    "train": "fine-tune a model",
    "predict": "answer a data set's questions",
    "evaluate": "score predictions or a model",
    "compare": "compare runs, with paired confidence intervals",
    "merge": "merge an adapter into a stand-alone model",
}


@contextmanager
def command_context() -> Iterator[None]:
    """Enable the package's log, escape control characters, and exit on `UserError` or `OSError` with no traceback."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    logger = logging.getLogger("hf_debias")
    logger.setLevel(logging.INFO)
    for name in ("bitsandbytes.backends.cpu.ops", "kernels"):  # They warn about unused kernels on import.
        logging.getLogger(name).setLevel(logging.ERROR)
    with escape_terminal_output(), use_flag_names():
        handler = logging.StreamHandler()
        logger.addHandler(handler)
        try:
            with logging_redirect_tqdm([logger]):  # Prints each message above the progress bars.
                yield
        except (UserError, OSError) as error:
            sys.exit(escape_control_characters(f"error: {error}"))  # Python prints it after the streams are restored.
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            logger.removeHandler(handler)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command.

    Args:
        argv: The command and its arguments. Default: `sys.argv[1:]`.
    """
    parser = CommandParser(
        prog="hf-debias",
        description="Fine-tune visual question answering models to answer from the image.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{description}" for name, description in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command", choices=COMMANDS, metavar="command", help="One of the commands below. Each accepts --help."
    )
    argv = sys.argv[1:] if argv is None else list(argv)
    command = parser.parse_args(argv[:1]).command
    with command_context():
        import_module(f"{__name__}.{command}").main(argv[1:])
