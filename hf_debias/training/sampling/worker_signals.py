"""Keeps loader workers alive while the training process saves a checkpoint.

Launchers signal the entire process tree, and PyTorch raises in the training process when a child worker is killed.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hf_debias.training.checkpointing.interruption import SIGNALS

_CAN_IDENTIFY_SENDER = hasattr(signal, "sigwaitinfo")  # macOS and Windows do not report a signal's sender


@contextmanager
def block_signals_for_workers(start_method: str) -> Iterator[None]:
    """Block `SIGNALS` in this thread, so that workers started in the block inherit the mask before their imports.

    Args:
        start_method: The workers' start method. With "forkserver" nothing is blocked: the server would pass the mask
            to unrelated processes, and its workers are not children of this process.
    """
    if start_method == "forkserver" or not _CAN_IDENTIFY_SENDER:
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def ignore_launcher_signals(_worker_id: int) -> None:
    """A `worker_init_fn` after which only the training process can terminate the worker.

    Args:
        _worker_id: Unused.
    """
    if not _CAN_IDENTIFY_SENDER:
        return
    parent = multiprocessing.parent_process()
    assert parent

    def exit_on_parent_signal() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    threading.Thread(target=exit_on_parent_signal, daemon=True).start()
