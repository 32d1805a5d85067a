"""The flags that select a command's data."""

import argparse
import logging
from dataclasses import fields
from typing import Literal

from datasets import Dataset, DatasetDict

from hf_debias.config_fields import BOOLEAN_ARGUMENT
from hf_debias.data import ColumnNames, load_vqa
from hf_debias.data.benchmarks import BENCHMARKS
from hf_debias.data.images.paths import has_no_image_references, list_image_ids
from hf_debias.data.splitting.clusters import get_group_ids
from hf_debias.data.splitting.split_names import is_test_split, normalize_split_name
from hf_debias.errors import UserError

logger = logging.getLogger(__name__)

DATA_GROUP = "data"
_COLUMN_HELP = {
    "group": "The column, such as a patient id, whose rows stay together in splits and in the bootstrap.",
    "split": "The column whose values are train, validation or test.",
}


def add_data_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Add `--dataset` and the flags that control how it is read.

    Args:
        parser: The command's parser.
        required: Whether `--dataset` is required.
    """
    group = parser.add_argument_group(DATA_GROUP)
    group.add_argument(
        "--dataset", required=required, help=f"A file, a directory, a Hub id, or one of: {', '.join(BENCHMARKS)}."
    )
    group.add_argument("--data_dir", help="The directory of a benchmark's files. Missing files are downloaded.")
    group.add_argument("--image_dir", help="The base directory of relative image paths. Default: the data file's.")
    group.add_argument(
        "--split", help="The split to use. Default: train for training, and otherwise test if it exists."
    )
    for field in fields(ColumnNames):
        help_text = _COLUMN_HELP.get(field.name, f"The column of the {field.name.replace('_', ' ')}.")
        group.add_argument(f"--{field.name}_column", metavar="NAME", help=help_text)
    group.add_argument("--dataset_config", help="The configuration of a Hub data set that has several.")
    group.add_argument("--sheet", help="The worksheet to read, if several contain questions.")
    group.add_argument("--encoding", help="The encoding of a text file that is not UTF-8, such as cp1252 or utf-16.")
    group.add_argument(
        "--independent_turns",
        default=False,
        help="Read each turn of a conversation as an independent question.",
        **BOOLEAN_ARGUMENT,
    )
    group.add_argument(
        "--skip_invalid", default=False, help="Drop and count invalid rows instead of exiting.", **BOOLEAN_ARGUMENT
    )


def load_splits(args: argparse.Namespace, source: str | None = None) -> DatasetDict:
    """Load a data set with the data flags, and log its size.

    Args:
        args: The parsed flags.
        source: The data set to load instead of `--dataset`.

    Returns:
        Its splits.
    """
    column_names = ColumnNames(**{field.name: getattr(args, f"{field.name}_column") for field in fields(ColumnNames)})
    splits = load_vqa(
        source or args.dataset,
        data_dir=args.data_dir,
        image_dir=args.image_dir,
        columns=column_names,
        independent_turns=args.independent_turns,
        encoding=args.encoding,
        sheet=args.sheet,
        config_name=args.dataset_config,
    )
    summary = ", ".join(f"{name} {len(table):,}" for name, table in splits.items())
    logger.info("Questions in %s: %s", source or args.dataset, summary)
    return splits


def select_split(splits: DatasetDict, requested_split: str | None, purpose: Literal["train", "test"]) -> Dataset:
    """Select a split, and log its size. Raise `UserError` if it is missing, or is a test split for training.

    Args:
        splits: The data set's splits.
        requested_split: The value of `--split`.
        purpose: Determines the default: `train`, or else the first of the test, validation and train splits.

    Returns:
        The split's table.
    """
    preferred_names = (
        ["train"] if purpose == "train" else ["test", *filter(is_test_split, splits), "validation", "train", *splits]
    )
    if requested_split and requested_split not in splits:
        requested_split = normalize_split_name(requested_split) or requested_split
    name = requested_split or next((name for name in preferred_names if name in splits), "train")
    if name not in splits:
        raise UserError(f"The data has no {name!r} split. It has: {', '.join(splits)}. Choose one with --split.")
    if purpose == "train" and is_test_split(name):
        raise UserError(f"Test rows are never trained on. Omit --split {name}, or label those rows as train.")
    table = splits[name]
    summary = f"{len(table):,} questions on {len(list_image_ids(table)):,} images"
    if has_no_image_references(table):
        summary = f"{len(table):,} questions, with no image column (name it with --image_column)"
    if "group" in table.column_names:  # A column named `group` takes effect without a flag, so report it.
        summary += f", in {len(set(filter(None, get_group_ids(table)))):,} groups that are kept together"
    # A file without split labels loads as one `train` split, whatever its purpose.
    logger.info("Using %s: %s", "the entire data set" if list(splits) == ["train"] else f"the {name} split", summary)
    return table
