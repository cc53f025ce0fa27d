"""Time and memory at 1, 10 and 100 times the examples, ticks, units and seeds."""

import copy
from collections.abc import Callable

import numpy as np

from benchmarks.measurement import (
    get_peak_mebibytes,
    measure_seconds,
    measure_update_seconds,
    run_in_subprocess,
)
from benchmarks.tables import print_header, print_row
from benchmarks.training import build_train_fn
from benchmarks.workloads import Workload, build_elman, build_hub, load_published_workload

SCALE_FACTORS = (1, 10, 100)
SCALED_WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "examples (144)": lambda factor: build_hub(example_count=144 * factor),
    "ticks per interval (1)": lambda factor: build_hub(ticks_per_interval=factor),
    "hub units (16)": lambda factor: build_hub(hub_size=16 * factor),
    "seeds (1)": lambda factor: copy.replace(build_hub(), seed_count=factor),
}
LARGE_BATCH_SIZE = 100_000


def measure_scaled_workload(dimension: str, factor: int) -> str:
    train_fn = build_train_fn(SCALED_WORKLOADS[dimension](factor))
    train_fn(1)
    return f"{measure_update_seconds(train_fn) * 1e3:,.2f} ms, {get_peak_mebibytes():.0f} MiB"


def measure_large_batch(name: str) -> str:
    if name == "rogers":
        workload = load_published_workload(name)
        workload.examples = workload.examples[np.arange(LARGE_BATCH_SIZE) % len(workload.examples)]
    else:
        workload = build_elman(
            vocabulary_size=10_000,
            hidden_size=100,
            length_range=(5, 20),
            batch_size=None,
            example_count=LARGE_BATCH_SIZE,
        )
    seconds = measure_seconds(lambda: build_train_fn(workload)(1))
    return (
        f"{name}, one batch of {LARGE_BATCH_SIZE:,}: {seconds:.1f} s, "
        f"{get_peak_mebibytes():.0f} MiB"
    )


def run_benchmark() -> None:
    print_header(["one update of hub", *map(str, SCALE_FACTORS)])
    for dimension in SCALED_WORKLOADS:
        cells = [
            run_in_subprocess(measure_scaled_workload, dimension, factor)
            for factor in SCALE_FACTORS
        ]
        print_row([dimension, *cells])
    for name in ("rogers", "sentences over 10,000 words"):
        print(run_in_subprocess(measure_large_batch, name), flush=True)
