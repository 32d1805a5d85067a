"""`hf-debias train`, which is also the entry point of the recipes."""

import argparse
import logging
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from hf_debias.backbones.source import ModelSource
from hf_debias.cli import command_context
from hf_debias.cli.arguments.data import load_splits, select_split
from hf_debias.cli.arguments.train import parse_train_arguments
from hf_debias.cli.support.cpu_threads import use_all_cores
from hf_debias.cli.support.memory_check import PARAMETER_COUNTS, check_model_fits
from hf_debias.cli.support.model_identification import identify_model
from hf_debias.cli.support.output_files import list_input_paths
from hf_debias.data.validation import validate_table
from hf_debias.errors import UserError
from hf_debias.hub.model_card import get_default_dataset_name
from hf_debias.training.checkpointing.run_directory import RunDirectory
from hf_debias.training.config import DebiasConfig
from hf_debias.training.distributed.launch import run_main_process_first
from hf_debias.training.hub_trainer import check_push_target
from hf_debias.training.trainer import DebiasTrainer

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias train`.

    Args:
        argv: The arguments after the command's name.
    """
    _run_command(argv, {}, ["hf-debias", "train"])


def run_recipe(**defaults: Any) -> None:
    """Run `hf-debias train` on `sys.argv`, with other defaults.

    Args:
        **defaults: Values by flag name. Those that do not apply to a model or method that the user selects with a
            flag are dropped.
    """
    with command_context():
        _run_command(sys.argv[1:], defaults, ["accelerate", "launch", sys.argv[0]])


def _run_command(argv: Sequence[str], defaults: Mapping[str, Any], program: Sequence[str]) -> None:
    config, args = parse_train_arguments(argv, defaults, shlex.join(program))
    if config.local_process_index:
        logging.getLogger("hf_debias").setLevel(logging.ERROR)
    if args.prepare_only:
        _prepare_run(identify_model(config, args), args)
    else:
        _train_model(_check_run(config, args, [*program, *argv]), config, args)


def _check_run(config: DebiasConfig, args: argparse.Namespace, command: Sequence[str]) -> ModelSource:
    """Run the checks that need no weights or data, and return the identified model."""
    if args.model_name_or_path in PARAMETER_COUNTS:  # Checked before the first network access.
        check_model_fits(args.model_name_or_path, args.dataset, config, command)
        source = identify_model(config, args)
    else:
        source = identify_model(config, args)
        check_model_fits(source, args.dataset, config, command)
    is_classifier = source.backbone_class.kind == "classifier"
    if config.should_save:
        with RunDirectory(config, is_classifier, list_input_paths(args)).claim_for_run(config.resume_from_checkpoint):
            check_push_target(config)
    return source


def _train_model(source: ModelSource, config: DebiasConfig, args: argparse.Namespace) -> None:
    if config.device.type == "cpu":
        use_all_cores()
    with run_main_process_first(config, local=True):
        splits = load_splits(args)
    if config.do_predict and "test" not in splits:
        raise UserError(f"--do_predict scores the test split, but {args.dataset} has none. Omit it.")
    if not config.hub_dataset_name:
        config.hub_dataset_name = get_default_dataset_name(args.dataset, args.data_dir, config.push_to_hub)

    train_table = select_split(splits, args.split, "train")
    uses_validation_split = config.validation_fraction is None and args.split != "validation"
    validation_table = splits.get("validation") if uses_validation_split else None
    trainer = DebiasTrainer(source, config, train_dataset=train_table, eval_dataset=validation_table)
    method_hint = ", which is standard fine-tuning. `--method augi` debiases" if config.method == "sft" else ""
    logger.info(f"The method is {config.method}{method_hint}.")
    trainer.train()
    logger.info(f"Saved the model in {config.output_dir}.")
    if config.do_predict:
        test_table = validate_table(
            splits["test"],
            skip_invalid=args.skip_invalid,
            need_images=trainer.vqa_model.needs_images,
            max_aspect_ratio=trainer.vqa_model.max_aspect_ratio,
        )
        trainer.evaluate(test_table, metric_key_prefix="test")
        trainer.create_model_card()
    if config.push_to_hub:
        trainer.push_to_hub()
        logger.info(f"Pushed the model to the Hub as {trainer.hub_model_id}.")
    test_dataset = shlex.quote(args.dataset) if "test" in splits else "TEST_DATA"
    logger.info(
        "To test whether the model uses the image:\n"
        f"  hf-debias evaluate --model_name_or_path {shlex.quote(config.output_dir)} --dataset {test_dataset}"
    )


def _prepare_run(source: ModelSource, args: argparse.Namespace) -> None:
    """Download and validate the data and the model, for `--prepare_only`."""
    splits = load_splits(args)
    tables = {"train": select_split(splits, args.split, "train")}
    tables |= {name: splits[name] for name in ("validation", "test") if name in splits}
    for name, table in tables.items():
        valid_table = validate_table(
            table,
            skip_invalid=args.skip_invalid,
            need_answers=name != "test",
            need_images=source.needs_images,
            max_aspect_ratio=source.backbone_class.max_aspect_ratio,
        )
        logger.info(f"{name}: {len(valid_table):,} questions are valid.")
    source.download()
    logger.info("The model and the data are ready, also for a run with HF_HUB_OFFLINE=1.")
