"""Jobs that tests run in subprocesses: `python -m tests.training.subprocess_jobs job arguments`."""

import math
import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax

import lensjax as lj

FILE_SIZE_LIMIT = 5000
TIMEOUT_SECONDS = 600


def run_jobs(*commands, device_count=1):
    """Run each command concurrently in a subprocess, and return the exit codes."""
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    environment |= {"JAX_NUM_CPU_DEVICES": str(device_count)}
    with ExitStack() as stack:
        processes = []
        for command in commands:
            arguments = [sys.executable, "-m", "tests.training.subprocess_jobs", *map(str, command)]
            process = subprocess.Popen(arguments, cwd=Path(__file__).parents[2], env=environment)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [process.wait(timeout=TIMEOUT_SECONDS) for process in processes]


def kill_current_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(path, kill_update, kill_phase):
    """Receive SIGKILL at `kill_update`, while "training" or while "writing" the checkpoint."""
    from tests.training.example_networks import train_stateful_network

    def trigger_kill(run):
        if run.updates != int(kill_update):
            return
        if kill_phase == "training":
            kill_current_process()
        # Disable writes to the compilation cache, so that only the checkpoint exceeds the limit.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
        # The kernel truncates the next write at the limit, and sends SIGXFSZ.
        signal.signal(signal.SIGXFSZ, kill_current_process)
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_SIZE_LIMIT, FILE_SIZE_LIMIT))

    train_stateful_network(checkpoint=path, checkpoint_seconds=0, callback=trigger_kill, every=1)


def train_until_terminated(path):
    from tests.training.example_networks import train_one_weight

    def send_sigterm(run):
        if run.updates == 30:
            os.kill(os.getpid(), signal.SIGTERM)

    train_one_weight(updates=100, checkpoint=path, callback=send_sigterm, every=10)


def train_on_mesh(output_directory, port=None, process_index=0):
    """Train on all devices, stop and resume halfway, and save this process's results."""
    jax.config.update("jax_platforms", "cpu")
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(process_index),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    # This import creates a key, which initializes JAX's backend, so it must follow `initialize`.
    from tests.training.example_networks import KEY, TEST_SET, train_sweep

    def stop_halfway(run):
        return jax.process_index() == 0 and run.length == 5

    assert jax.device_count() > 1
    mesh = jax.make_mesh((jax.device_count(),), ("any name",))
    checkpoint_path = f"{output_directory}/checkpoint"
    options = {"mesh": mesh, "checkpoint": checkpoint_path, "test": TEST_SET, "every": 5}
    assert train_sweep(callback=stop_halfway, **options).length == 5
    runs = train_sweep(checkpoint_seconds=0, **options)
    lj.save(f"{output_directory}/runs{process_index}.npz", runs)
    with jax.set_mesh(mesh):
        dataset = lj.evaluate(runs.model, TEST_SET, key=KEY, mesh=mesh).to_xarray()
    dataset.error.to_pandas().to_csv(f"{output_directory}/errors{process_index}.csv")


if __name__ == "__main__":
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_disable_most_optimizations", True)
    jobs = {
        job.__name__: job for job in (train_until_killed, train_until_terminated, train_on_mesh)
    }
    jobs[sys.argv[1]](*sys.argv[2:])
