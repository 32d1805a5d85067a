"""A run whose processes are killed at random times resumes to the weights of an uninterrupted run."""

import multiprocessing
import random
import signal
from multiprocessing.connection import wait

import pytest
from safetensors.torch import load_file

import killed_worker
import runs
import tiny
from hf_debias.serialization.checkpoint_files import is_checkpoint_complete, list_checkpoints

pytestmark = pytest.mark.slow
KILL_COUNT = 20
MAX_DELAY_SECONDS = 0.08  # about three steps and a checkpoint


def run_processes(output_directory, process_count, signaled_rank=None, signal_arguments=None):
    """Run once and return the exit codes. Like a launcher, kill all processes when one is killed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hf_debias.training.trainer"])
    group_environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(runs.find_free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    workers = []
    for rank in range(process_count):
        environment = group_environment | {"WORLD_SIZE": str(process_count), "RANK": str(rank), "LOCAL_RANK": str(rank)}
        arguments = (
            tiny.get_model_options("llava"),
            output_directory,
            environment if process_count > 1 else {},
            signal_arguments if rank == signaled_rank else None,
        )
        workers.append(context.Process(target=killed_worker.train_model, args=arguments))
        workers[-1].start()
    if signal_arguments and signal_arguments[0] == signal.SIGKILL:
        wait([workers[signaled_rank].sentinel], timeout=300)
        for worker in workers:
            worker.kill()
    for worker in workers:
        worker.join(300)
    return [worker.exitcode for worker in workers]


def assert_resume_equals_uninterrupted(output_directory, process_count):
    saved_weights = []
    for directory in (output_directory, output_directory.with_name("uninterrupted")):
        assert run_processes(directory, process_count) == [0] * process_count
        saved_weights.append(
            load_file(directory / "adapter_model.safetensors") | load_file(directory / "debias_heads.safetensors")
        )
    runs.assert_close(*saved_weights)


@pytest.mark.parametrize("process_count", [1, 2])
def test_resume_gives_uninterrupted_weights_after_twenty_random_kills(process_count, tmp_path):
    rng = random.Random(process_count)
    for step in sorted(rng.sample(range(30), KILL_COUNT)):
        signaled_rank, signal_arguments = (
            rng.randrange(process_count),
            (signal.SIGKILL, step, rng.uniform(0, MAX_DELAY_SECONDS)),
        )
        assert (
            run_processes(tmp_path / "run", process_count, signaled_rank, signal_arguments)[signaled_rank]
            == -signal.SIGKILL
        )
    assert_resume_equals_uninterrupted(tmp_path / "run", process_count)


def test_sigterm_to_one_of_two_processes_stops_both_with_checkpoint(tmp_path):
    assert run_processes(tmp_path / "run", 2, 1, (signal.SIGTERM, 10, 0)) == [128 + signal.SIGTERM] * 2
    latest_checkpoint = list_checkpoints(tmp_path / "run")[0]
    assert (
        is_checkpoint_complete(latest_checkpoint) and 10 < int(latest_checkpoint.name.removeprefix("checkpoint-")) < 60
    )
    assert_resume_equals_uninterrupted(tmp_path / "run", 2)
