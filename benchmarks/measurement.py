"""Timers, and subprocesses that isolate each measurement's memory and compilation."""

import functools
import math
import multiprocessing
import os
import re
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

REPEAT_COUNT = 5
SUPPORTS_PINNING = hasattr(os, "sched_setaffinity")

type TrainFn = Callable[[int], int]
"""Trains for at most the requested number of updates, and returns the number performed."""


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the duration of `function()` in seconds, including device work, and its result."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start_time, result


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the duration of one call."""
    return time_call(function)[0]


def measure_min_seconds(function: Callable[[], object], repeat_count: int = REPEAT_COUNT) -> float:
    """Return the minimum duration of `repeat_count + 1` calls. The first may compile."""
    return min(measure_seconds(function) for _ in range(repeat_count + 1))


def measure_update_seconds(train_fn: TrainFn, call_seconds: float = 0.7) -> float:
    """Return the minimum duration of one update, over calls that last about `call_seconds`."""
    update_count = 1
    while (
        elapsed := measure_seconds(functools.partial(train_fn, update_count))
    ) < call_seconds / 4:
        update_count *= 3
    estimate, samples = elapsed / update_count, []
    for _ in range(REPEAT_COUNT):
        # Each call is sized from the minimum so far, because one stall can inflate the estimate.
        update_count = math.ceil(call_seconds / estimate)
        elapsed, completed_count = time_call(functools.partial(train_fn, update_count))
        samples.append(elapsed / completed_count)
        estimate = min(samples)
    return estimate


def get_peak_mebibytes() -> float:
    """Return the peak resident memory of this process."""
    if sys.platform == "linux":  # On Linux, getrusage includes the parent process's peak.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run_in_subprocess[T](function: Callable[..., T], *arguments: object, pinned: bool = False) -> T:
    """Return `function(*arguments)` from a new process, which runs on one core if `pinned`."""
    with ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_pin_to_one_core if pinned else None,
    ) as executor:
        return executor.submit(function, *arguments).result()


def _pin_to_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
