"""Compilation counts and peak memory. No test measures time."""

import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect

KEY = jax.random.key(0)
SUBPROCESS_TIMEOUT_SECONDS = 300
SCRIPT_PREFIX = r"""
import re
from pathlib import Path
import jax, numpy as np, lensjax as lj

key = jax.random.key(0)

def print_peak_mib():
    # Unlike ru_maxrss, VmHWM does not inherit the peak of the parent process.
    print(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024)
"""
requires_procfs = pytest.mark.skipif(sys.platform != "linux", reason="VmHWM requires Linux.")


def build_examples(example_count, event_counts=(1,)):
    """Return examples whose numbers of events cycle through `event_counts`."""
    rng = np.random.default_rng(example_count)
    inputs = [rng.integers(0, 2, (count, 2)) for count in np.resize(event_counts, example_count)]
    return lj.Examples.from_arrays({"in": inputs}, {"out": [rows[:, :1] for rows in inputs]})


def measure_peaks_mib(code):
    """Run `code` in a new process, and return the values of its print_peak_mib() calls."""
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT_PREFIX + textwrap.dedent(code)],
        cwd=Path(lj.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=SUBPROCESS_TIMEOUT_SECONDS,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return [int(line) for line in process.stdout.split()]


ENTRY_POINTS = {
    "train": lambda *arguments: lj.train(*arguments, updates=1, batch_size=10),
    "train on whole set": lambda *arguments: lj.train(*arguments, updates=1),
    "train in permuted order": lambda *arguments: lj.train(
        *arguments, updates=1, batch_size=10, order="PERMUTED", key=KEY
    ),
    "evaluate": lj.evaluate,
    "evaluate with recording": lambda *arguments: lj.evaluate(*arguments, record="out"),
}


@pytest.mark.parametrize(
    ("entry_point", "event_counts"),
    [*((name, (1,)) for name in ENTRY_POINTS), ("train", (1, 3, 2)), ("evaluate", (1, 3, 2))],
    ids=str,
)
@pytest.mark.slow
def test_sets_of_similar_size_share_compilations(compilations, entry_point, event_counts):
    groups = [Group("in", 2, "INPUT"), Group("out", 1, "OUTPUT")]
    model = lj.Network(groups, [connect("in", "out")], intervals=3).init(KEY)
    process_examples = ENTRY_POINTS[entry_point]
    process_examples(model, build_examples(60, event_counts))  # Compiles what all sizes share.
    compilations.clear()
    for example_count in range(61, 111):
        process_examples(model, build_examples(example_count, event_counts))
        assert len(compilations) <= 4, f"{example_count=}"


@pytest.mark.parametrize("network_type", ["STANDARD", "CONTINUOUS"])
def test_gradient_memory_does_not_grow_with_batch(network_type):
    hidden_size, example_counts = 2100, (2_000, 20_000)
    groups = [Group("in", 2, "INPUT"), Group("hidden", hidden_size), Group("out", 1, "OUTPUT")]
    projections = [connect("in", "hidden"), connect("hidden", "out")]
    ticks_per_interval = 3 if network_type == "CONTINUOUS" else 1
    network = lj.Network(
        groups, projections, type=network_type, ticks_per_interval=ticks_per_interval
    )
    model = network.init(KEY)

    def measure_temporary_bytes(example_count):
        values = np.zeros((example_count, 2))
        examples = lj.Examples.from_arrays({"in": values}, {"out": values[:, :1]})
        gradient = jax.grad(lambda params, batch: lj.loss(model.replace(params=params), batch))
        compiled = jax.jit(gradient).lower(model.params, examples).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    small_bytes, large_bytes = map(measure_temporary_bytes, example_counts)
    # The bound admits a few indices for each example, but not 1% of its hidden outputs.
    assert large_bytes - small_bytes < np.ptp(example_counts) * hidden_size * 4 / 100


@requires_procfs
@pytest.mark.slow
def test_two_one_hot_output_groups_use_at_most_twice_the_memory_of_one():
    code = """
        example_count = 8000
        for group_count in (1, 2):
            names, size = [f"out{index}" for index in range(group_count)], 2000 // group_count
            network = lj.Network(
                [lj.Group("in", 1, "INPUT"), *(lj.Group(name, size, "OUTPUT") for name in names)],
                [lj.connect("in", names)],
                type="CONTINUOUS",
                intervals=4,
            )
            indices = np.random.default_rng(0).integers(0, size, (example_count, 4))
            targets = dict.fromkeys(names, lj.OneHot(indices, size))
            examples = lj.Examples.from_arrays({"in": np.ones((example_count, 4, 1))}, targets)
            lj.train(network.init(key), examples, updates=1)
            print_peak_mib()
    """
    one_group_peak, two_group_peak = measure_peaks_mib(code)
    assert two_group_peak <= 2 * one_group_peak


@requires_procfs
@pytest.mark.slow
def test_one_update_computes_only_its_own_order_indices():
    """One update needs 32 indices for each member; 32,768 for each take over 500 MiB."""
    code = """
        network = lj.Network([lj.Group("out", 1, "OUTPUT")])
        models = lj.ensemble(network, key, seeds=500)
        examples = lj.Examples.from_arrays(targets={"out": np.ones((100, 1))})
        for order in ("ORDERED", "PERMUTED"):
            lj.train(models, examples, updates=1, batch_size=32, order=order, key=key)
            print_peak_mib()
    """
    ordered_peak, permuted_peak = measure_peaks_mib(code)
    assert permuted_peak - ordered_peak < 250


def test_whole_sets_of_similar_size_share_a_program_when_state_is_carried(compilations):
    groups = [Group("in", 2, "INPUT"), Group("out", 1, "OUTPUT OUT_INTEGR -RESET_ON_EXAMPLE")]
    model = lj.Network(groups, [connect("in", "out")], dt_scale=0.5).init(KEY)
    lj.train(model, build_examples(19), updates=1)
    compilations.clear()
    run = lj.train(model, build_examples(21), updates=1)
    assert not compilations
    expected = lj.evaluate(model, build_examples(21)).error
    np.testing.assert_allclose(run.history["error"][0], expected, rtol=1e-5)
