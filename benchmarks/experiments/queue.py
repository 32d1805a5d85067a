"""Runs an experiment's trials. File locks divide them among the processes that have the same output directory."""

import argparse
from typing import Any

from filelock import FileLock, Timeout

from experiments.results import compute_results
from experiments.studies import Experiment
from experiments.tasks import load_task
from hf_debias.evaluation import Run

NON_BLOCKING, BLOCKING = 0, -1  # values of FileLock's `timeout`


def run_experiment(experiment: Experiment, args: argparse.Namespace) -> dict[str, Any]:
    """Train and score the trials that are not cached in `args.output_dir`, and return the results of all."""
    with FileLock(args.output_dir / f"{experiment.task}.lock"):
        task = load_task(experiment.task, args)
    trials, runs = experiment.create_trials(), dict[int, Run]()
    for timeout in (NON_BLOCKING, BLOCKING):  # first the trials that no other process has locked
        for index in sorted(set(range(len(trials))) - runs.keys()):
            trial = trials[index]
            try:
                with FileLock(f"{trial.get_directory(args.output_dir)}.lock", timeout=timeout):
                    trial.train_model(task, args.output_dir)
                    runs[index] = trial.score_model(task, args.output_dir, args.split)
            except Timeout:
                continue
    return compute_results(experiment, [(trial, runs[index]) for index, trial in enumerate(trials)])
