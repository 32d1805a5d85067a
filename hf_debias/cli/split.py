"""`hf-debias split`: create a changed-prior or a stratified split of any data set."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, DatasetDict

from hf_debias.cli.arguments.data import add_data_arguments, load_splits, select_split
from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.support.output_files import list_input_paths
from hf_debias.cli.support.split_summary import format_split_summary
from hf_debias.config_fields import BOOLEAN_ARGUMENT
from hf_debias.data.files import get_file_stats
from hf_debias.data.images.paths import has_no_image_references
from hf_debias.data.schema import concatenate_tables, get_arrow_column, get_column, has_answers, set_column
from hf_debias.data.splitting.export import SPLITS_LAYOUT, write_splits
from hf_debias.data.splitting.prior_shift import create_splits
from hf_debias.data.validation import validate_table
from hf_debias.errors import UserError
from hf_debias.outputs.directories import OutputDirectory

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias split`.

    Args:
        argv: The arguments after the command's name.
    """
    args = _create_parser().parse_args(argv)
    output = OutputDirectory(args.output_dir, SPLITS_LAYOUT, list_input_paths(args))
    with output.claim():
        if output.list_owned_files() and not args.overwrite:
            raise UserError(
                f"{args.output_dir} contains an earlier split. Choose another --output_dir, or pass --overwrite."
            )
        splits = _split_dataset(args)
        write_splits(splits, output, args.group_column)
    print(format_split_summary(splits))
    print(f"\nWrote {args.output_dir}. Use it with --dataset {args.output_dir}")


def _split_dataset(args: argparse.Namespace) -> DatasetDict:
    table = _pool_splits(load_splits(args), args.split, args.skip_invalid)
    if has_no_image_references(table) and not args.share_images:
        raise UserError(
            "The data has no image column, so an image's questions could be in several splits. Name the column with "
            "--image_column or --image_id_column, or accept that with --share_images."
        )
    return create_splits(
        table,
        test_fraction=args.test_fraction,
        validation_fraction=args.validation_fraction,
        seed=args.seed,
        keep_priors=args.keep_priors,
        share_images=args.share_images,
        drop_conflicts=args.drop_conflicts,
    )


def _create_parser() -> CommandParser:
    parser = CommandParser(
        prog="hf-debias split",
        description="Create train, validation and test files in which test's answer priors differ from train's. "
        "All the data's splits are pooled, unless --split names one.",
    )
    add_data_arguments(parser)
    parser.add_argument("--output_dir", type=Path, required=True, help="The directory for the three JSON Lines files.")
    parser.add_argument(
        "--test_fraction", type=float, default=0.3, help="The fraction of the questions for test. Default: 0.3."
    )
    parser.add_argument(
        "--validation_fraction",
        type=float,
        default=0.1,
        help="The fraction for validation, with train's priors. Default: 0.1.",
    )
    parser.add_argument("--seed", type=int, default=0, help="The same seed gives the same split. Default: 0.")
    parser.add_argument("--keep_priors", default=False, help="Create a stratified split instead.", **BOOLEAN_ARGUMENT)
    parser.add_argument(
        "--share_images",
        default=False,
        help="Allow an image's questions in different splits, as VQA-CP does.",
        **BOOLEAN_ARGUMENT,
    )
    parser.add_argument(
        "--drop_conflicts",
        default=False,
        help="Increase the prior shift by dropping the questions that reduce it.",
        **BOOLEAN_ARGUMENT,
    )
    parser.add_argument(
        "--overwrite", default=False, help="Replace an earlier split in --output_dir.", **BOOLEAN_ARGUMENT
    )
    return parser


def _pool_splits(splits: DatasetDict, requested_split: str | None, skip_invalid: bool) -> Dataset:
    if requested_split:
        tables = [select_split(splits, requested_split, "test")]
    else:
        labeled_names = [name for name, table in splits.items() if has_answers(table)] or list(splits)
        if unlabeled_names := [name for name in splits if name not in labeled_names]:
            logger.warning("Excluding the splits that have no answers: %s", ", ".join(unlabeled_names))
        tables = [splits[name] for name in labeled_names]
    # Text can be split without its images, but then copies of an image under other names are not detected.
    has_images = any(get_file_stats(set(filter(None, get_column(table, "image")))) for table in tables)
    if not has_images:
        logger.warning(
            "No image file was found, so images are identified by name only, and the new splits will have invalid "
            "image paths. Set --image_dir to the images' directory."
        )
    tables = [validate_table(table, skip_invalid=skip_invalid, need_images=has_images) for table in tables]
    question_ids = [str(question_id) for table in tables for question_id in get_column(table, "question_id")]
    if (
        len(set(question_ids)) < len(question_ids)
        or len({get_arrow_column(table, "question_id").type for table in tables}) > 1
    ):
        logger.warning("Question ids repeat, or differ in type, between the splits. Prefixing each with its split.")
        tables = [
            set_column(
                table,
                "question_id",
                pa.array([f"{name}-{question_id}" for question_id in get_column(table, "question_id")]),
            )
            for name, table in zip(labeled_names, tables, strict=True)
        ]
    return concatenate_tables(tables)
