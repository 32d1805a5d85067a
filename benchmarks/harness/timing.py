"""The timers, argument parser and result table of the speed benchmarks."""

import argparse
import gc
import logging
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import torch
import transformers

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
SPEED_COLUMNS = "Questions/s", "Slowest run", "Ratio", "Peak GB"


def read_clock() -> float:
    """Return `time.perf_counter()`, after waiting for pending GPU kernels."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Measurement:
    question_count: int
    seconds: float
    peak_memory_gb: float | None = None
    scoring_seconds: float = 0.0  # the part of `seconds` in which a curriculum scored difficulty

    @property
    def throughput(self) -> float:
        """Questions per second."""
        return self.question_count / self.seconds


class TimestampCallback(transformers.TrainerCallback):
    """Records when the training loop starts and ends."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start_time = read_clock()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.end_time = read_clock()


def time_training(trainer: Any, question_count: int | None = None) -> Measurement:
    """Time the training loop, which includes reading and encoding images but not loading or saving the model.

    Args:
        trainer: A `transformers.Trainer`.
        question_count: The number of questions that the run trains on. Default: what a `DebiasTrainer` reports.
    """
    timestamps = TimestampCallback()
    trainer.add_callback(timestamps)
    trainer.remove_callback(transformers.PrinterCallback)
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    metrics = trainer.train().metrics
    return Measurement(
        question_count or metrics["train_questions"],
        timestamps.end_time - timestamps.start_time,
        torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else None,
    )


def print_fastest_runs(measurements: dict[tuple[str, object], list[Measurement]]) -> None:
    """Print one row for each (trainer name, workload) key, from its fastest run, since other load only adds time."""
    fastest_runs = {key: max(runs, key=lambda run: run.throughput) for key, runs in measurements.items()}
    baseline_throughput = max(
        run.throughput for (name, _), run in fastest_runs.items() if not name.startswith("hf_debias")
    )
    for (name, workload), fastest_run in fastest_runs.items():
        min_throughput = min(run.throughput for run in measurements[name, workload])
        scoring_fraction = fastest_run.scoring_seconds / fastest_run.seconds
        label = f"{name} (scoring: {scoring_fraction:.0%})" if scoring_fraction else name
        speedup = fastest_run.throughput / baseline_throughput
        print_row(label, workload, fastest_run.throughput, min_throughput, speedup, fastest_run.peak_memory_gb)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


@contextmanager
def start_benchmark(*columns: str) -> Iterator[Path]:
    """Print the hardware and a table header of `columns`, and yield a temporary directory with an empty cache."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    logging.getLogger("hf_debias").setLevel(logging.ERROR)
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{platform.machine()}, {torch.get_num_threads()} threads"
    print(f"{hardware}, {DTYPE}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
    with TemporaryDirectory() as directory:
        os.environ["HF_DEBIAS_CACHE"] = f"{directory}/cache"
        yield Path(directory)


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else "" if cell is None else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
