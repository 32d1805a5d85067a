"""Trains with hf_debias's defaults, except for validation and checkpoints, which the baselines also omit."""

import argparse
import gc
import shutil
from pathlib import Path
from typing import Any

from harness.timing import ON_GPU, Measurement, read_clock, time_training
from harness.workloads import Row
from hf_debias import DebiasConfig, DebiasTrainer
from hf_debias.cache import get_cache_directory


def create_trainer(model_name: str, rows: list[Row], output_directory: Path, **settings: Any) -> DebiasTrainer:
    """Return a trainer for one epoch of AUGI on `rows`. `settings` override fields of its `DebiasConfig`."""
    defaults = {
        "method": "augi",
        "num_train_epochs": 1,
        "validation_fraction": 0,
        "save_strategy": "no",
        "overwrite_output_dir": True,
        "dataloader_num_workers": 4 if ON_GPU else 0,
        "dataloader_multiprocessing_context": "fork" if ON_GPU else None,  # as for the baselines
        "disable_tqdm": True,
    }
    gc.collect()
    return DebiasTrainer(model_name, DebiasConfig(str(output_directory), **defaults | settings), rows)


def clear_feature_cache() -> None:
    shutil.rmtree(get_cache_directory("features"), ignore_errors=True)


def add_offset_prior_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--offset_prior", choices=["counted", "blind"], help="AUGI's setting. blind adds the question-only branch."
    )


def time_cold_cache_training(
    model_name: str, rows: list[Row], output_directory: Path, offset_prior: str | None = None, **settings: Any
) -> Measurement:
    """Time a run that starts with an empty feature cache. `offset_prior` applies only to AUGI."""
    if offset_prior and settings.get("method", "augi") == "augi":
        settings["method_settings"] = {"offset_prior": offset_prior}
    clear_feature_cache()
    trainer = create_trainer(model_name, rows, output_directory, **settings)
    compute_difficulty, scoring_durations = trainer.predictor.compute_difficulty, []

    def compute_timed_difficulty(*arguments: Any) -> Any:
        start_time, difficulty = read_clock(), compute_difficulty(*arguments)
        scoring_durations.append(read_clock() - start_time)
        return difficulty

    trainer.predictor.compute_difficulty = compute_timed_difficulty
    measurement = time_training(trainer)
    measurement.scoring_seconds = sum(scoring_durations)
    return measurement
