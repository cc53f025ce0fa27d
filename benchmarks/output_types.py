"""Every output type and polarity, compared with direct implementations in JAX and NumPy.

"backward" computes both the output and the derivative, as training does.
"""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import lensjax as lj
from benchmarks.formulas import (
    COST_FORMULA,
    MAP_COLUMN_COUNT,
    OUTPUT_FORMULAS,
    RNG,
    Formula,
    compute_polarity,
)
from benchmarks.measurement import REPEAT_COUNT
from lensjax.utils.types import AnyArray, PyTree

SHAPES = ((1024, 256), (65536, 256), (1, 32))  # The last measures the overhead of a call.
SCALAR_SETTINGS = {
    "gain": 1.5,
    "ternary_shift": 1,
    "dt": 0.25,
    "clamp_strength": 0.25,
    "min_output": -0.25,
    "max_output": 1,
    "init_output": 1,
    "neighborhood": 4,
    "noise_range": 0.125,
}
POLARITY_CASE_NAME = "polarity.update"

type Arrays = Mapping[str, AnyArray]


class Direction(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Case(NamedTuple):
    """Three implementations of one computation, with their arguments bound."""

    name: str
    direction: Direction
    lensjax_fn: Callable[[], PyTree]
    jax_fn: Callable[[], PyTree]
    numpy_fn: Callable[[], PyTree]


def generate_data(shape: tuple[int, int]) -> Arrays:
    """Return the inputs `x`, the cotangents `dy`, and every setting that a formula reads."""

    def sample_uniform(low: float, high: float) -> np.ndarray:
        # Few significant bits, so that no implementation rounds across a bound or a tie.
        return (RNG.integers(low * 64, high * 64, shape) / 64 + 1 / 128).astype(np.float32)

    return {name: np.float32(value) for name, value in SCALAR_SETTINGS.items()} | {
        "x": sample_uniform(-0.5, 1.5),
        "dy": sample_uniform(-1, 1),
        "previous": sample_uniform(0.25, 0.75),
        "source": sample_uniform(0, 1),
        "external_input": np.where(sample_uniform(0, 1) < 0.5, np.nan, sample_uniform(0, 1)),
        "key": jax.random.key(0),
    }


def select_settings(formula: Formula, data: Arrays) -> Arrays:
    return {name: data[name] for name in formula.setting_names.split()}


def apply_formula(
    xp: ModuleType, formula: Formula, settings: Arrays, x: AnyArray, dy: AnyArray | None = None
) -> list[AnyArray]:
    state = SimpleNamespace(**settings)
    y = formula.forward_fn(xp, state, x)
    return [y] if dy is None else [y, formula.backward_fn(xp, state, x, y, dy)]


def compute_value_and_vjp(
    function: Callable[[PyTree, Array], Array], state: PyTree, x: Array, dy: Array
) -> list[Array]:
    y, vjp_fn = jax.vjp(lambda x: function(state, x), x)
    return [y, *vjp_fn(dy)]


def compute_logistic_cost(bounds: Arrays, y: Array) -> Array:
    return lj.polarity.logistic_cost(y, **bounds)


def accumulate_polarity(
    xp: ModuleType, bounds: Arrays, totals: tuple[AnyArray, AnyArray], y: AnyArray
) -> tuple[AnyArray, AnyArray]:
    polarity_sum, count = totals
    return polarity_sum + compute_polarity(xp, SimpleNamespace(**bounds), y).sum(), count + y.size


def generate_cases(host_data: Arrays) -> Iterator[Case]:
    device_data = jax.device_put(host_data)
    for name, formula in (OUTPUT_FORMULAS | {"logistic_cost": COST_FORMULA}).items():
        device_settings = select_settings(formula, device_data)
        host_settings = select_settings(formula, host_data)
        if name in OUTPUT_FORMULAS:
            forward_fn = lj.pipeline(name)
            state = jax.device_put(lj.GroupState(num_columns=MAP_COLUMN_COUNT, **device_settings))
        else:
            forward_fn, state = compute_logistic_cost, device_settings
        backward_fn = jax.jit(functools.partial(compute_value_and_vjp, forward_fn))
        jax_fn = jax.jit(functools.partial(apply_formula, jnp, formula))
        for direction, lensjax_fn, argument_names in (
            (Direction.FORWARD, forward_fn, ["x"]),
            (Direction.BACKWARD, backward_fn, ["x", "dy"]),
        ):
            device_arguments = [device_data[argument] for argument in argument_names]
            host_arguments = [host_data[argument] for argument in argument_names]
            yield Case(
                name,
                direction,
                lensjax_fn=functools.partial(lensjax_fn, state, *device_arguments),
                jax_fn=functools.partial(jax_fn, device_settings, *device_arguments),
                numpy_fn=functools.partial(
                    apply_formula, np, formula, host_settings, *host_arguments
                ),
            )
    yield build_polarity_case(host_data, device_data)


def build_polarity_case(host_data: Arrays, device_data: Arrays) -> Case:
    device_bounds = select_settings(COST_FORMULA, device_data)
    host_bounds = select_settings(COST_FORMULA, host_data)
    unit_count = host_data["x"].shape[1]
    statistics = jax.device_put(lj.polarity.init({"hidden": (*host_bounds.values(), unit_count)}))
    jax_fn = jax.jit(functools.partial(accumulate_polarity, jnp))
    return Case(
        POLARITY_CASE_NAME,
        Direction.FORWARD,
        lensjax_fn=functools.partial(lj.polarity.update, statistics, {"hidden": device_data["x"]}),
        jax_fn=functools.partial(jax_fn, device_bounds, (jnp.zeros(()),) * 2, device_data["x"]),
        numpy_fn=functools.partial(accumulate_polarity, np, host_bounds, (0, 0), host_data["x"]),
    )


def assert_results_match(name: str, data: Arrays, actual: PyTree, expected: PyTree) -> None:
    if name == POLARITY_CASE_NAME:
        polarity_sum, count = expected
        actual, expected = lj.polarity.report(actual)["hidden"], polarity_sum / count
    leaf_pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for leaves, noiseless_values in zip(leaf_pairs, (data["x"], data["dy"]), strict=False):
        tolerance = 1e-4
        if "NOISE" in name:
            # The samples differ, so compare the RMS of the noise, within five standard errors.
            leaves = [np.sqrt(np.square(leaf - noiseless_values).mean()) for leaf in leaves]
            tolerance = 5 / math.sqrt(noiseless_values.size)
        np.testing.assert_allclose(*leaves, rtol=tolerance, atol=1e-6, err_msg=name)


def wait_for_result(result: PyTree) -> None:
    """Block on `result`. `jax.block_until_ready` would add a cost that grows with the pytree."""
    if isinstance(result, lj.polarity.Polarity):
        result = result.accumulators[0].total
    for array in result if isinstance(result, list | tuple) else [result]:
        if isinstance(array, jax.Array):
            array.block_until_ready()


def measure_interleaved(
    functions: Sequence[Callable[[], PyTree]], min_sample_seconds: float = 0.02
) -> list[float]:
    """Return each function's minimum duration. Interleaving spreads system load over all."""
    min_seconds = [math.inf] * len(functions)
    for _ in range(REPEAT_COUNT):
        for function_index, function in enumerate(functions):
            start_time, call_count = time.perf_counter(), 0
            while not call_count or time.perf_counter() - start_time < min_sample_seconds:
                result = function()
                wait_for_result(result)
                call_count += 1
            seconds = (time.perf_counter() - start_time) / call_count
            min_seconds[function_index] = min(min_seconds[function_index], seconds)
    return min_seconds


def run_benchmark() -> None:
    for shape in SHAPES:
        data, ratios = generate_data(shape), defaultdict(list)
        print(f"\n{shape[0]:,} x {shape[1]}: microseconds per call, then time relative to JAX")
        print("(lower is better) and speed relative to NumPy (higher is better)")
        print(f"{'':26}{'lensjax':>11}{'JAX':>11}{'NumPy':>11}{'time':>8}{'speed':>8}")
        for case in generate_cases(data):
            actual = case.lensjax_fn()
            for baseline_fn in (case.jax_fn, case.numpy_fn):
                assert_results_match(case.name, data, actual, baseline_fn())
            durations = measure_interleaved([case.lensjax_fn, case.jax_fn, case.numpy_fn])
            lensjax_seconds, jax_seconds, numpy_seconds = durations
            time_ratio, speedup = lensjax_seconds / jax_seconds, numpy_seconds / lensjax_seconds
            cells = "".join(f"{1e6 * seconds:11.1f}" for seconds in durations)
            row = f"{case.name:17}{case.direction:9}{cells}{time_ratio:8.2f}{speedup:8.2f}"
            print(row, flush=True)
            if case.name in OUTPUT_FORMULAS:
                ratios[case.direction].append((time_ratio, speedup))
        for direction, ratio_pairs in ratios.items():
            time_ratio, speedup = np.exp(np.log(ratio_pairs).mean(0))
            label = f"Geometric mean of the types, {direction}"
            print(f"{label:59}{time_ratio:8.2f}{speedup:8.2f}")
