"""The duration of one weight update in `lj.train` for each workload, compared with LENS."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import jax

import lensjax as lj
from benchmarks import lens
from benchmarks.measurement import (
    SUPPORTS_PINNING,
    TrainFn,
    get_peak_mebibytes,
    measure_seconds,
    measure_update_seconds,
    run_in_subprocess,
)
from benchmarks.tables import print_header, print_row
from benchmarks.workloads import WORKLOADS, Workload
from tests.conformance.descriptions import build_optimizer


class TrainingMeasurement(NamedTuple):
    update_seconds: float  # For one seed.
    first_update_seconds: float  # Includes compilation.
    peak_mebibytes: float


def build_train_fn(workload: Workload, **train_options: object) -> TrainFn:
    """Return a function that trains from the initial weights on every call."""
    model, optimizer = workload.build_model(), build_optimizer(workload.description)
    key = jax.random.key(1)
    train_options |= {"batch_size": workload.batch_size, "key": key, "progress": False}

    def run_updates(update_count: int) -> int:
        run = lj.train(model, workload.examples, optimizer, updates=update_count, **train_options)
        return run.length

    return run_updates


def measure_lensjax(workload_name: str) -> TrainingMeasurement:
    workload = WORKLOADS[workload_name].build_workload()
    train_fn = build_train_fn(workload)
    first_update_seconds = measure_seconds(lambda: train_fn(1))
    return TrainingMeasurement(
        update_seconds=measure_update_seconds(train_fn) / (workload.seed_count or 1),
        first_update_seconds=first_update_seconds,
        peak_mebibytes=get_peak_mebibytes(),
    )


def measure_lens(lens_commands: Sequence[str], workload_name: str) -> float:
    return lens.measure_update_seconds(lens_commands, WORKLOADS[workload_name].build_workload())


def run_benchmark(
    lens_commands: Sequence[str], workload_names: Sequence[str], *, include_pinned: bool = True
) -> None:
    """Print a row for each workload. `include_pinned` adds the columns for one core."""
    include_pinned = include_pinned and SUPPORTS_PINNING
    pinned_columns = ["on one core"] if include_pinned else []
    header = ["workload", "µs per update", *pinned_columns, "first update, s", "peak MiB"]
    if lens_commands:
        header += ["LENS, µs", "times LENS", *pinned_columns, "target"]
    print_header(header)
    speedup_rows = []  # For each workload with a target: on all cores, then on one if pinned.
    for name in workload_names:
        try:
            measurement = run_in_subprocess(measure_lensjax, name)
        except FileNotFoundError as error:
            print_row([name, f"skipped: {error}"])
            continue
        durations = [measurement.update_seconds]
        if include_pinned:
            durations.append(run_in_subprocess(measure_lensjax, name, pinned=True).update_seconds)
        row = [
            name,
            *map(_format_microseconds, durations),
            f"{measurement.first_update_seconds:.1f}",
            f"{measurement.peak_mebibytes:.0f}",
        ]
        if lens_commands:
            lens_seconds = run_in_subprocess(measure_lens, lens_commands, name)
            speedups = [lens_seconds / duration for duration in durations]
            target_speedup = WORKLOADS[name].target_speedup
            row.append(_format_microseconds(lens_seconds))
            row += [*(f"{speedup:.1f}" for speedup in speedups), str(target_speedup or "-")]
            if target_speedup:
                speedup_rows.append(speedups)
        print_row(row)
    if speedup_rows:
        means = (
            f"{statistics.geometric_mean(column):.1f}" for column in zip(*speedup_rows, strict=True)
        )
        print(f"\nGeometric mean of {len(speedup_rows)} with targets: {'; one core '.join(means)}")


def _format_microseconds(seconds: float) -> str:
    """Format a duration in microseconds, with three significant digits."""
    return f"{float(f'{seconds * 1e6:.3g}'):,g}"
