"""Compare runs across seeds, with paired differences from a baseline and their 95% confidence intervals."""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hf_debias.cli.arguments.data import DATA_GROUP, add_data_arguments
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.arguments.scoring import (
    PREDICTIONS_GROUP,
    add_prediction_arguments,
    add_scoring_arguments,
    claim_outputs,
)
from hf_debias.cli.support.evaluator import Evaluator
from hf_debias.cli.support.output_files import LATEX_SIGNATURE, MARKDOWN_SIGNATURE
from hf_debias.cli.support.printing import log_output_paths, print_results
from hf_debias.errors import UserError
from hf_debias.evaluation import Run, compare_runs, write_comparison_report
from hf_debias.evaluation.analysis.seeds import get_distinct_names, group_by_seed
from hf_debias.evaluation.report.tables import build_comparison_tables
from hf_debias.evaluation.report.text_table import escape_markdown_text
from hf_debias.evaluation.scores_file import read_run
from hf_debias.evaluation.scoring.prediction_files import read_predictions
from hf_debias.outputs.atomic import write_text
from hf_debias.outputs.files import OutputFile

logger = logging.getLogger(__name__)


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser(prog="hf-debias compare", description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help="Scores files from `evaluate --output`; or, with --dataset, predictions."
    )
    parser.add_argument(
        "--names",
        nargs="+",
        help="A name for each file; files with the same name are seeds of one run. Default: from the paths, so that "
        "augi-seed0.json and augi-seed1.json are both augi.",
    )
    parser.add_argument("--baseline", help="The name of the reference run. Default: the sft run, or the first.")
    parser.add_argument("--markdown", type=Path, help="Write the tables to this Markdown file.")
    parser.add_argument("--latex", type=Path, help="Write the tables to this LaTeX file (it needs booktabs).")
    add_prediction_arguments(parser)
    add_scoring_arguments(parser, "Write the comparison to this JSON file.")
    add_data_arguments(parser, required=False)
    args = parser.parse_args(argv)
    if args.names and len(args.names) != len(args.files):
        raise UserError(f"There are {len(args.names)} --names for {len(args.files)} files. Pass one for each file.")
    if len({path.resolve() for path in args.files}) < len(args.files):
        raise UserError("A file is given twice, which would count one run as two seeds. Pass each file once.")
    if not args.dataset:
        names = parser.list_group_options(DATA_GROUP) + parser.list_group_options(PREDICTIONS_GROUP)
        parser.check_unset(args, [*names, "normalize_predictions", "keep_trained_questions"], "without --dataset")
    return args


def _read_runs(args: argparse.Namespace) -> list[Run]:
    evaluator = Evaluator(args) if args.dataset else None
    runs = []
    for path, name in zip(args.files, get_distinct_names(args.files), strict=True):
        if path.is_dir():
            raise UserError(
                f"{path} is a directory. Score it with `hf-debias evaluate --output`, and compare those files."
            )
        run = read_run(path)
        if run and (args.protocol or args.train_dataset):
            raise UserError(f"{path} is already scored. Pass --protocol and --train_dataset to `evaluate` instead.")
        if run is None:
            if evaluator is None:
                raise UserError(f"{path} is not a scores file. To compare predictions, pass their --dataset.")
            predictions = read_predictions(path, args.prediction_column, args.predictions_encoding)
            try:
                run = evaluator.score_predictions(predictions, name)
            except UserError as error:
                raise UserError(f"Scoring {path}: {error}") from None
        run.info.name = name
        runs.append(run)
    return runs


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias compare`.

    Args:
        argv: The arguments after the command's name.
    """
    args = _parse_arguments(argv)
    table_outputs = [OutputFile(args.markdown, MARKDOWN_SIGNATURE), OutputFile(args.latex, LATEX_SIGNATURE)]
    with claim_outputs(args, args.files, table_outputs):
        _run_comparison(args)


def _run_comparison(args: argparse.Namespace) -> None:
    runs = _read_runs(args)
    groups: dict[str, list[Run]] = defaultdict(list) if args.names else group_by_seed(runs)
    for name, run in zip(args.names or (), runs, strict=False):
        groups[name].append(run)
    for name, group in groups.items():
        if len(group) > 1:
            logger.info("Seeds of %s: %s", name, ", ".join(run.info.name for run in group))

    comparison = compare_runs(groups, args.baseline, args.resamples, args.seed)
    tables = build_comparison_tables(comparison)
    if args.output:
        write_text(args.output, json.dumps(comparison, indent=2, ensure_ascii=False))
    if args.markdown:
        sections = [escape_markdown_text(comparison["verdict"]), *(table.format_markdown() for table in tables)]
        write_text(args.markdown, "\n\n".join(sections) + "\n")
    if args.latex:
        write_text(args.latex, "\n\n".join(table.format_latex() for table in tables) + "\n")
    if args.report:
        write_comparison_report(args.report, groups, comparison)
    print_results(tables, comparison["verdict"])
    log_output_paths(args.output, args.markdown, args.latex, args.report)
