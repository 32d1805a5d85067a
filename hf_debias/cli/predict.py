"""Answer a data set's questions, and write a JSON list of question_id and answer, in the VQA server's format."""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from hf_debias.cli.arguments.data import add_data_arguments, load_splits, select_split
from hf_debias.cli.arguments.model import (
    add_model_arguments,
    fit_untuned_pixel_scale,
    get_image_requirements,
    load_model,
)
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.support.output_files import PARTIAL_PREDICTIONS_SIGNATURE, PREDICTIONS_SIGNATURE, list_input_paths
from hf_debias.cli.support.partial_predictions import predict_resumably
from hf_debias.config_fields import BOOLEAN_ARGUMENT
from hf_debias.data.validation import validate_table
from hf_debias.outputs.atomic import is_stream, write_text
from hf_debias.outputs.files import OutputFile, claim_output_files

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias predict`.

    Args:
        argv: The arguments after the command's name.
    """
    parser = CommandParser(prog="hf-debias predict", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="The JSON file to write.")
    parser.add_argument("--details", help="Add each answer's confidence and other details.", **BOOLEAN_ARGUMENT)
    add_model_arguments(parser, required=True)
    add_data_arguments(parser)
    args = parser.parse_args(argv)
    # A pipe or a device gets no partial file, because its directory, such as /dev, is not an output directory.
    partial_path = Path(os.devnull) if is_stream(args.output) else args.output.with_name(f"{args.output.name}.partial")
    outputs = [OutputFile(args.output, PREDICTIONS_SIGNATURE), OutputFile(partial_path, PARTIAL_PREDICTIONS_SIGNATURE)]
    with claim_output_files(outputs, list_input_paths(args)):
        _write_predictions(args, partial_path)


def _write_predictions(args: argparse.Namespace, partial_path: Path) -> None:
    splits = load_splits(args)
    table = select_split(splits, args.split, "test")
    table = validate_table(table, skip_invalid=args.skip_invalid, need_answers=False, **get_image_requirements(args))
    model = load_model(args)
    fit_untuned_pixel_scale(model, table, splits.get("train"))
    predictions = predict_resumably(model, table, partial_path)
    if truncated_count := sum(prediction["truncated"] for prediction in predictions):
        logger.warning(f"{truncated_count:,} answers were truncated. Increase --max_new_tokens to complete them.")
    if not args.details:
        predictions = [{name: prediction[name] for name in ("question_id", "answer")} for prediction in predictions]
    write_text(args.output, json.dumps(predictions, ensure_ascii=False))
    if not is_stream(partial_path):
        partial_path.unlink()
    logger.info(f"Wrote {len(predictions):,} answers to {args.output}.")
