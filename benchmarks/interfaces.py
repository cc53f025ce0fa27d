"""Interfaces other than `train`: import, first calls, polarity, `evaluate` and lesion studies."""

import subprocess
import sys

import jax
import jax.numpy as jnp
from jax import Array

import lensjax as lj
from benchmarks.measurement import (
    get_peak_mebibytes,
    measure_min_seconds,
    measure_seconds,
    measure_update_seconds,
    run_in_subprocess,
)
from benchmarks.training import build_train_fn
from benchmarks.workloads import (
    GroupDescription,
    Workload,
    build_description,
    get_reference_directory,
    load_published_workload,
    sample_binary_patterns,
)
from lensjax.utils.types import NetworkType

PUBLISHED_MODEL_NAMES = ("rogers", "jackson", "pmsp-attractor", "pmsp-feedforward")


def measure_import() -> str:
    def measure_modules(modules: str) -> float:
        command = [sys.executable, "-c", f"import {modules}"]
        return measure_min_seconds(lambda: subprocess.run(command, check=True))

    return (
        f"import: {measure_modules('lensjax'):.2f} s, "
        f"and {measure_modules('jax, optax'):.2f} s for jax and optax alone"
    )


def measure_first_calls(network_type: NetworkType) -> str:
    """Time the first `init`, `train` and `evaluate` of a chain of 30 groups."""
    groups = {
        "input": GroupDescription(20, "INPUT"),
        **{f"h{index}": GroupDescription(10 + index) for index in range(28)},
        "output": GroupDescription(20, "OUTPUT"),
    }
    chains, intervals, ticks_per_interval = [" ".join(groups)], 1, 1
    if network_type is NetworkType.CONTINUOUS:
        chains.append(" ".join(name for name in reversed(groups) if name != "input"))
        intervals, ticks_per_interval = 10, 4
    description = build_description(
        groups, chains, network_type, intervals=intervals, ticks_per_interval=ticks_per_interval
    )
    patterns = sample_binary_patterns(50, 20)
    examples = lj.Examples.from_arrays({"input": patterns}, {"output": patterns})
    workload = Workload(description, examples.with_timing(max=intervals))
    init_seconds = measure_seconds(workload.build_model)
    train_seconds = measure_seconds(lambda: build_train_fn(workload)(1))
    evaluate_seconds = measure_seconds(
        lambda: lj.evaluate(workload.build_model(), workload.examples)
    )
    return (
        f"30 groups, {network_type}, first calls: init {init_seconds:.1f} s, "
        f"train {train_seconds:.1f} s, evaluate {evaluate_seconds:.1f} s"
    )


def measure_published_model(name: str) -> str:
    """Time `evaluate`, and the overhead of tracking polarity in `train`."""
    workload = load_published_workload(name)
    model, examples = workload.build_model(), workload.examples
    train_fns = build_train_fn(workload), build_train_fn(workload, polarity="example")
    for train_fn in train_fns:
        train_fn(1)
    # The measurements are interleaved, because the difference is smaller than the timing drift.
    samples = [[measure_update_seconds(train_fn, 0.5) for train_fn in train_fns] for _ in range(3)]
    baseline_seconds, polarity_seconds = map(min, zip(*samples, strict=True))
    evaluate_seconds = measure_min_seconds(lambda: lj.evaluate(model, examples), 20)
    recording_seconds = measure_min_seconds(
        lambda: lj.evaluate(model, examples, record="*", at="tick"), 20
    )
    return (
        f"{name}: tracking polarity {polarity_seconds / baseline_seconds - 1:+.0%}; "
        f"evaluate {evaluate_seconds * 1e3:.1f} ms, "
        f"and {recording_seconds * 1e3:.1f} ms recording every group on every tick"
    )


def measure_lesion_study() -> str:
    seed_count, level_count, lesion_count = 15, 10, 50
    workload, key = load_published_workload("rogers"), jax.random.key(0)
    weights_path = get_reference_directory() / "data" / workload.description["weights"]
    trained_model = lj.read_weights(weights_path, workload.build_model())
    models = lj.ensemble(workload.build_network(), key, seeds=seed_count)
    stacked_weights = {
        name: jnp.stack([matrix] * seed_count) for name, matrix in trained_model.weights.items()
    }
    models = lj.add_weight_noise(models.replace(weights=stacked_weights), "hidden", 0.01, key=key)

    def evaluate_level(proportion: Array) -> lj.Result:
        def evaluate_lesion(lesion_key: Array) -> lj.Result:
            lesioned_models = lj.lesion_links(models, "hidden", proportion, key=lesion_key)
            return lj.evaluate(lesioned_models, workload.examples)

        return jax.lax.map(evaluate_lesion, jax.random.split(key, lesion_count))

    seconds = measure_seconds(
        lambda: jax.lax.map(evaluate_level, jnp.linspace(0, 0.9, level_count))
    )
    return (
        f"rogers, {seed_count} seeds x {level_count} levels x {lesion_count} lesions: "
        f"{seconds:.1f} s, {get_peak_mebibytes():.0f} MiB"
    )


def run_benchmark() -> None:
    print(measure_import(), flush=True)
    for network_type in (NetworkType.STANDARD, NetworkType.CONTINUOUS):
        print(run_in_subprocess(measure_first_calls, network_type), flush=True)
    for name in PUBLISHED_MODEL_NAMES:
        print(run_in_subprocess(measure_published_model, name), flush=True)
    print(run_in_subprocess(measure_lesion_study))
