"""The flags that `evaluate`, `audit` and `compare` share."""

import argparse
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from hf_debias.cli.support.output_files import REPORT_SIGNATURE, SCORES_SIGNATURE, list_input_paths
from hf_debias.config_fields import BOOLEAN_ARGUMENT
from hf_debias.data.benchmarks import BENCHMARKS
from hf_debias.errors import UserError
from hf_debias.evaluation.scoring.protocols import PROTOCOLS, ScoringProtocol
from hf_debias.evaluation.statistics import DEFAULT_RESAMPLES, check_resamples
from hf_debias.outputs.atomic import is_stream
from hf_debias.outputs.files import OutputFile, claim_output_files

PREDICTIONS_GROUP = "predictions files (JSON, JSON Lines or CSV)"


def add_prediction_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that control how a predictions file is read.

    Args:
        parser: The command's parser.
    """
    group = parser.add_argument_group(PREDICTIONS_GROUP)
    group.add_argument("--prediction_column", metavar="NAME", help="The key or column of the model's answers.")
    group.add_argument(
        "--predictions_encoding", metavar="NAME", help="For a file that is not UTF-8, such as cp1252 or utf-16."
    )


def add_scoring_arguments(parser: argparse.ArgumentParser, output_help: str) -> None:
    """Add `--output`, `--report` and the scoring flags.

    Args:
        parser: The command's parser.
        output_help: The help text of `--output`.
    """
    parser.add_argument("--output", type=Path, help=output_help)
    parser.add_argument("--report", type=Path, help="The HTML page to write. Default: --output, ending in .html.")
    group = parser.add_argument_group("scoring")
    group.add_argument(
        "--train_dataset",
        help="The training data, for its prior. Default: the prior saved with the model, or --dataset's train split.",
    )
    group.add_argument("--protocol", choices=PROTOCOLS, help="Default: that of a named benchmark, and otherwise plain.")
    group.add_argument(
        "--normalize_predictions",
        help="Normalize answers as for a VQA server submission. Default: only if a benchmark sets the protocol.",
        **BOOLEAN_ARGUMENT,
    )
    group.add_argument(
        "--keep_trained_questions", help="Also score the questions that were trained on.", **BOOLEAN_ARGUMENT
    )
    group.add_argument(
        "--resamples", type=int, default=DEFAULT_RESAMPLES, help="The number of bootstrap resamples; 0 for none."
    )
    group.add_argument("--seed", type=int, default=0, help="Seeds the bootstrap and the mismatching of images.")


def claim_outputs(
    args: argparse.Namespace, input_files: Iterable[Path | None] = (), extra_outputs: Iterable[OutputFile] = ()
) -> AbstractContextManager[None]:
    """Check the scoring flags, set the report's default path, and lock the outputs before any work is done.

    Args:
        args: The parsed flags.
        input_files: The command's inputs besides the data and the model.
        extra_outputs: Its outputs besides `--output` and `--report`.

    Returns:
        A context manager that holds the locks.
    """
    check_resamples(args.resamples)
    if args.seed < 0:
        raise UserError(f"--seed is {args.seed}. Use 0 or more.")
    if args.output and not args.output.is_dir() and not is_stream(args.output):
        args.report = args.report or args.output.with_suffix(".html")
    outputs = [OutputFile(args.output, SCORES_SIGNATURE), OutputFile(args.report, REPORT_SIGNATURE), *extra_outputs]
    return claim_output_files(outputs, [*list_input_paths(args), *filter(None, input_files)])


def resolve_protocol(args: argparse.Namespace) -> ScoringProtocol:
    """Resolve `--protocol` and `--normalize_predictions`.

    Args:
        args: The parsed flags.

    Returns:
        The requested protocol, or else the named benchmark's, or else `plain`.
    """
    name = args.protocol or (BENCHMARKS[args.dataset].protocol if args.dataset in BENCHMARKS else "plain")
    normalizes_by_default = not args.protocol and name != "plain"
    return ScoringProtocol(
        name, normalizes_by_default if args.normalize_predictions is None else args.normalize_predictions
    )
