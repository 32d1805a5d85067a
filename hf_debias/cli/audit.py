"""Find a data set's shortcuts and leaks, and measure a model's reliance on the question."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from hf_debias.cli.arguments.data import add_data_arguments
from hf_debias.cli.arguments.model import MODEL_GROUP, add_model_arguments, load_model
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.arguments.scoring import add_scoring_arguments, claim_outputs
from hf_debias.cli.support.evaluator import Evaluator
from hf_debias.cli.support.printing import log_output_paths, print_results
from hf_debias.errors import UserError
from hf_debias.evaluation import audit_dataset, audit_model, summarize, write_audit_report
from hf_debias.evaluation.percentages import format_percentage
from hf_debias.evaluation.report.tables import build_audit_tables, build_question_reliance_table, build_scores_table
from hf_debias.outputs.atomic import write_text

MAX_TYPES_SHOWN = 12


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser(prog="hf-debias audit", description=__doc__)
    parser.add_argument(
        "--max_questions", type=int, default=2000, help="The approximate limit of questions for a model; 0 for all."
    )
    add_scoring_arguments(parser, "Write the results to this JSON file.")
    add_data_arguments(parser)
    add_model_arguments(parser)
    args = parser.parse_args(argv)
    if args.max_questions < 0:
        raise UserError(f"--max_questions is {args.max_questions}. Use a positive number, or 0 for all.")
    if not args.model_name_or_path:
        scoring_names = ["max_questions", "keep_trained_questions", "resamples", "seed"]
        parser.check_unset(args, parser.list_group_options(MODEL_GROUP) + scoring_names, "without --model_name_or_path")
    return args


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias audit`.

    Args:
        argv: The arguments after the command's name.
    """
    args = _parse_arguments(argv)
    with claim_outputs(args):
        _run_audit(args)


def _run_audit(args: argparse.Namespace) -> None:
    evaluator = Evaluator(args)
    splits = dict(evaluator.splits)
    if args.split:
        splits = {name: table for name, table in splits.items() if name in ("train", args.split)}
    if evaluator.train_table is not None:
        # A single file loads as one split named `train`. With `--train_dataset`, it is the test split.
        splits = {"test": evaluator.table} if list(splits) == ["train"] else splits
        splits["train"] = evaluator.train_table
    audit = audit_dataset(splits, evaluator.protocol, args.skip_invalid)
    tables, run = build_audit_tables(audit, MAX_TYPES_SHOWN), None

    if args.model_name_or_path:
        run = evaluator.score_model(load_model(args), max_questions=args.max_questions)
        model_scores = audit["model"] = summarize(run, args.resamples, args.seed) | {"leaning": audit_model(run)}
        percentage = format_percentage(model_scores["mismatched_images"]["same_answer"], 0)
        unchanged_answers = f"With another image, the model gives the same answer to {percentage}%"
        audit["verdict"] = f"{model_scores['verdict']} {unchanged_answers} of the questions. {audit['verdict']}"
        tables += [
            build_scores_table(model_scores),
            build_question_reliance_table(model_scores["leaning"], MAX_TYPES_SHOWN),
        ]

    if args.output:
        write_text(args.output, json.dumps(audit, indent=2, ensure_ascii=False))
    if args.report:
        write_audit_report(args.report, audit, Path(args.dataset).name, run)
    print_results(tables, audit["verdict"])
    log_output_paths(args.output, args.report)
