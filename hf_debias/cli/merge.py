"""Merge an adapter into its base model, as a stand-alone model for transformers or a server such as vLLM."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from hf_debias.backbones.merging import is_mergeable, save_merged
from hf_debias.cli.arguments.data import add_data_arguments, load_splits, select_split
from hf_debias.cli.arguments.model import add_model_arguments, get_image_requirements, load_model
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.support.output_files import list_input_paths
from hf_debias.data.validation import validate_table
from hf_debias.errors import UserError
from hf_debias.model import VQAModel
from hf_debias.outputs.atomic import explain_write_errors
from hf_debias.outputs.directories import DirectoryLayout, OutputDirectory
from hf_debias.training.sampling.dataset import sample_by_image

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias merge`.

    Args:
        argv: The arguments after the command's name.
    """
    parser = CommandParser(prog="hf-debias merge", description=__doc__)
    parser.add_argument("--output_dir", type=Path, required=True, help="A new or empty directory.")
    parser.add_argument(
        "--max_questions",
        type=int,
        default=100,
        help="How many questions of --dataset verify the merged model. Default: %(default)s.",
    )
    add_model_arguments(parser, required=True)
    add_data_arguments(parser, required=False)
    parser.set_defaults(dataset="scenes")
    args = parser.parse_args(argv)
    if args.max_questions < 1:
        raise UserError(f"--max_questions is {args.max_questions}. Use 1 or more.")
    output = OutputDirectory(args.output_dir, DirectoryLayout((), ("config.json",)), list_input_paths(args))
    with output.claim():
        if not output.is_empty():
            raise UserError(f"{args.output_dir} is not empty. Choose a new --output_dir.")
        _merge_adapter(args, output)


def _merge_adapter(args: argparse.Namespace, output: OutputDirectory) -> None:
    table = sample_by_image(select_split(load_splits(args), args.split, "test"), args.max_questions)
    table = validate_table(table, skip_invalid=args.skip_invalid, need_answers=False, **get_image_requirements(args))

    model = load_model(args)
    if not (model.directory and model.backbone.pretrained and is_mergeable(model.backbone)):
        raise UserError(
            f"{args.model_name_or_path} is not an adapter for a model that transformers loads, so it cannot be "
            "merged. VQAModel.from_pretrained loads it without merging."
        )
    adapter_predictions, dtype = model.predict_dataset(table), model.backbone.pretrained.dtype
    with output.stage() as staging_directory:
        with explain_write_errors(args.output_dir):
            save_merged(model.backbone, staging_directory)
            model.write_trained_questions(staging_directory)
        del model
        merged_predictions = VQAModel.from_pretrained(
            staging_directory, device=args.device, dtype=dtype
        ).predict_dataset(table)
    match_count = sum(
        expected["answer"] == actual["answer"]
        for expected, actual in zip(adapter_predictions, merged_predictions, strict=True)
    )
    logger.info(f"Wrote {args.output_dir}. It gives the adapter's answer to {match_count} of {len(table)} questions.")
