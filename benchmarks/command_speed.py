"""Measure the startup time of each `hf-debias` command, as the time to print its help.

python benchmarks/command_speed.py
"""

import subprocess
import sys
import time

from hf_debias.cli import COMMANDS


def time_command(*arguments: str) -> float:
    """Return the wall-clock seconds of `hf-debias` with `arguments`."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "hf_debias", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    for arguments in [["--help"], *([command, "--help"] for command in COMMANDS)]:
        print(f"hf-debias {' '.join(arguments):18}{min(time_command(*arguments) for _ in range(2)):6.2f} s")
