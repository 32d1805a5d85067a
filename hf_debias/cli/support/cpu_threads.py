"""Sets the number of threads for training on a CPU."""

import os

import psutil
import torch


def use_all_cores() -> None:
    """Divide the cores among the local processes if `accelerate launch` applied its default of one thread each.

    That default only suits a GPU. The launcher's environment and command line show whether the user requested it.
    """
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return
    launcher = psutil.Process(os.getppid())
    if "OMP_NUM_THREADS" not in launcher.environ() and "num_cpu_threads" not in "".join(launcher.cmdline()):
        process_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        torch.set_num_threads(max((os.process_cpu_count() or 1) // process_count, 1))
