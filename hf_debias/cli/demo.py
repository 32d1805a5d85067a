"""Generate a small changed-prior data set, fine-tune a model with SFT and with AUGI, and compare the two."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hf_debias.cli.arguments.parser import CommandParser
from hf_debias.cli.support.memory_check import SMALL_MODEL
from hf_debias.cli.support.output_files import REPORT_SIGNATURE
from hf_debias.cli.support.printing import print_results
from hf_debias.data.benchmarks.synthetic_scenes import load_scenes
from hf_debias.evaluation import Run, RunInfo, compare_runs, score_run, write_comparison_report
from hf_debias.evaluation.report.tables import build_comparison_tables
from hf_debias.outputs.files import OutputFile, claim_output_files
from hf_debias.training.config import DebiasConfig
from hf_debias.training.trainer import DebiasTrainer

logger = logging.getLogger(__name__)
EPOCH_COUNT = 2


def _train_and_score(model_name: str, method: str, scenes: Any, output_directory: Path) -> Run:
    config = DebiasConfig(
        str(output_directory),
        method=method,
        num_train_epochs=EPOCH_COUNT,
        validation_fraction=0,
        save_strategy="no",
        logging_steps=0.25,
        overwrite_output_dir=True,
        hub_dataset_name="scenes",
    )
    trainer = DebiasTrainer(model_name, config, train_dataset=scenes["train"])
    trainer.train()
    predict = trainer.vqa_model.predict_dataset
    return score_run(scenes["test"], predict, prior=trainer.data.prior, info=RunInfo.from_directory(output_directory))


def main(argv: Sequence[str]) -> None:
    """Run `hf-debias demo`.

    Args:
        argv: The arguments after the command's name.
    """
    parser = CommandParser(prog="hf-debias demo", description=__doc__)
    parser.add_argument("--model_name_or_path", default=SMALL_MODEL, help="Default: %(default)s, a 0.5 GB download.")
    parser.add_argument("--output_dir", type=Path, default=Path("hf-debias-demo"), help="Default: %(default)s.")
    args = parser.parse_args(argv)
    with claim_output_files([OutputFile(args.output_dir / "report.html", REPORT_SIGNATURE)]):
        _run_demo(args)


def _run_demo(args: argparse.Namespace) -> None:
    scenes = load_scenes()
    logger.info(
        f"Generated {len(scenes['train'])} training questions, about 90% of them with the majority answer, and "
        f"{len(scenes['test'])} test questions whose answers are all equally frequent."
    )
    runs = {}
    for method, display_name in [("sft", "SFT"), ("augi", "AUGI")]:
        logger.info(f"\nFine-tuning {args.model_name_or_path} with {display_name}.")
        runs[method] = _train_and_score(args.model_name_or_path, method, scenes, args.output_dir / method)
    comparison = compare_runs(runs)
    report_path = write_comparison_report(args.output_dir / "report.html", runs, comparison)
    print()
    print_results(build_comparison_tables(comparison), comparison["verdict"])
    print(f"\nThe report: {report_path.resolve()}")
