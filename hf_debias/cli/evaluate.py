"""Score a predictions file or a model, and test whether the answers depend on the image."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from hf_debias.cli.arguments.data import add_data_arguments
from hf_debias.cli.arguments.model import MODEL_GROUP, add_model_arguments, load_model
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.arguments.scoring import (
    PREDICTIONS_GROUP,
    add_prediction_arguments,
    add_scoring_arguments,
    claim_outputs,
)
from hf_debias.cli.support.evaluator import Evaluator
from hf_debias.cli.support.output_files import PREDICTIONS_SIGNATURE
from hf_debias.cli.support.printing import log_output_paths, print_results
from hf_debias.config_fields import BOOLEAN_ARGUMENT
from hf_debias.data import get_column
from hf_debias.data.schema import has_answers
from hf_debias.data.validation import validate_table
from hf_debias.errors import UserError
from hf_debias.evaluation import compare_runs, summarize, write_run_report, write_scores
from hf_debias.evaluation.report.tables import build_scores_table, explain_missing_metrics
from hf_debias.evaluation.scores_file import read_run
from hf_debias.evaluation.scoring.prediction_files import read_predictions
from hf_debias.evaluation.scoring.predictions import write_submission
from hf_debias.outputs.files import OutputFile

logger = logging.getLogger(__name__)


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = CommandParser(prog="hf-debias evaluate", description=__doc__)
    parser.add_argument("--predictions", type=Path, help="A file of question_id and answer, instead of a model.")
    add_prediction_arguments(parser)
    parser.add_argument("--baseline", type=Path, help="The scores file of an SFT run, which the verdict compares with.")
    parser.add_argument("--submission", type=Path, help="Also write this file for the VQA server. Needs no answers.")
    parser.add_argument(
        "--grounding", default=True, help="Answer again with mismatched images (default).", **BOOLEAN_ARGUMENT
    )
    add_scoring_arguments(parser, "The scores file to write, which `hf-debias compare` reads.")
    add_data_arguments(parser)
    add_model_arguments(parser)
    args = parser.parse_args(argv)
    if bool(args.predictions) == bool(args.model_name_or_path):
        raise UserError("Pass either --predictions or --model_name_or_path.")
    if args.predictions:
        parser.check_unset(args, parser.list_group_options(MODEL_GROUP), "with --predictions")
    else:
        parser.check_unset(args, parser.list_group_options(PREDICTIONS_GROUP), "without --predictions")
    return args


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias evaluate`.

    Args:
        argv: The arguments after the command's name.
    """
    args = _parse_arguments(argv)
    with claim_outputs(args, [args.predictions, args.baseline], [OutputFile(args.submission, PREDICTIONS_SIGNATURE)]):
        _run_evaluation(args)


def _run_evaluation(args: argparse.Namespace) -> None:
    predictions = []
    if args.predictions:
        predictions = read_predictions(args.predictions, args.prediction_column, args.predictions_encoding)
    baseline = read_run(args.baseline) if args.baseline else None
    if args.baseline and not baseline:
        raise UserError(f"--baseline {args.baseline} is not a scores file. Write one with `evaluate --output`.")
    evaluator = Evaluator(args)
    if not has_answers(evaluator.table) and not args.submission:
        raise UserError(
            "These questions have no answers to score against. Name their column with --answer_column, choose "
            "another --split, or write a file for the VQA server with --submission."
        )
    model = load_model(args) if args.model_name_or_path else None

    if args.submission:
        # The server requires every question, so none is skipped or excluded.
        table = validate_table(evaluator.table, need_answers=False, need_images=bool(model and model.needs_images))
        answers = model.predict_dataset(table) if model else predictions
        write_submission(args.submission, answers, get_column(table, "question_id"))
        log_output_paths(args.submission)
        if not has_answers(evaluator.table):
            logger.info("These questions have no answers, so there are no scores and no report")
            return

    run = (
        evaluator.score_model(model, args.grounding)
        if model
        else evaluator.score_predictions(predictions, args.predictions.stem)
    )
    scores = summarize(run, args.resamples, args.seed)
    try:
        if baseline:
            baseline_name = f"the baseline ({baseline.info.name})"
            comparison = compare_runs(
                {baseline_name: baseline, run.info.name: run}, baseline_name, args.resamples, args.seed
            )
            scores["verdict"] += f" {comparison['verdict']}"
            scores["difference_from_baseline"] = comparison["runs"][run.info.name]["differences"]
    finally:  # Save the model's answers even if the baseline is rejected.
        if args.output:
            write_scores(args.output, run, scores)
    if args.report:
        write_run_report(args.report, run, scores)
    print_results([build_scores_table(scores)], scores["verdict"], explain_missing_metrics(scores))
    log_output_paths(args.output, args.report)
