"""The settling time of recorded outputs."""

import jax
import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

import lensjax as lj
from lensjax.metrics import compute_settling_time


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([0, 0, 0, 0, 0], 1),
        ([0, 1, 1.25, 1.5, 1.5], 2),
        ([0, 0, 0, 1, 1], 4),
        ([0, 1, 0, 1, 0], 5),
        ([0, 1, 1, nan, nan], 2),
        ([0, 1, 0, nan, nan], 3),
        ([0, nan, 0, 0, 0], 3),
        ([np.inf] * 5, 5),
        ([0, nan, nan, nan, nan], 1),
        ([nan] * 5, 0),
    ],
)
def test_settling_time_edge_cases(outputs, expected):
    assert compute_settling_time(np.array(outputs)[:, None], 0.25) == expected


def test_every_unit_must_settle():
    tick_outputs = [[[0, 0], [0, 1], [0, 1]], [[0, 0], [0, 0], [0, nan]]]
    assert compute_settling_time(tick_outputs, 0).tolist() == [2, 3]


def test_integrator_settles_as_its_formula_predicts():
    """The output goes from 0 to 1, and changes by 2 ** -t on tick t."""
    network = lj.Network(
        [lj.Group("input", 1, "INPUT"), lj.Group("output", 1, "OUTPUT LINEAR", init_output=0)],
        type="CONTINUOUS",
        intervals=4,
        ticks_per_interval=2,
        rand_mean=1,
        rand_range=0,
    )
    model = network.init(jax.random.key(0))
    examples = lj.Examples.from_arrays({"input": [[0], [0]]}).with_timing(max=[4, 1], min=4)
    result = lj.evaluate(model, examples, record="output", at="tick")
    compute_times = jax.jit(jax.vmap(compute_settling_time, (None, 0)))
    times = compute_times(result.outputs["output"], np.array([0.3, 0.1, 0]))
    assert_array_equal(times, [[2, 2], [4, 3], result.example_ticks])


@pytest.mark.parametrize(
    ("tick_outputs", "threshold", "message"),
    [
        ([0, 1], 0.1, r"`tick_outputs` must be \[..., tick, unit\]"),
        ([[0]], -1, "`threshold` must be at least 0"),
        ([[0]], nan, "`threshold` must be finite"),
        ([[0]], [1, 2], "`threshold` must be a scalar"),
    ],
)
def test_invalid_arguments_are_rejected(tick_outputs, threshold, message):
    with pytest.raises(ValueError, match=message):
        compute_settling_time(tick_outputs, threshold)
