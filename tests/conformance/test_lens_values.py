"""Minimal networks that each isolate one rule, with values from the LENS 2.63 program."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj

KEY = jax.random.key(0)


@pytest.fixture
def parse_examples(tmp_path):
    def parse_text(text, network):
        path = tmp_path / "examples.ex"
        path.write_text(text)
        return lj.read_examples(path, network)

    return parse_text


def build_zero_weight_boltzmann_model(unit_count, **settings):
    network = lj.Network(
        [lj.Group("input", 1, "INPUT"), lj.Group("output", unit_count, "OUTPUT")],
        [lj.connect("input", "output")],
        type="BOLTZMANN",
        intervals=4,
        ticks_per_interval=5,
        rand_range=0,
        **settings,
    )
    return network.init(KEY)


def build_elman_model(context_types, weights, **settings):
    """`weights` holds input->hidden, context->hidden and hidden->output."""
    network = lj.Network(
        [
            lj.Group("input", 1, "INPUT"),
            lj.Group("context", 1, context_types),
            lj.Group("hidden", 1, "-BIASED -RESET_ON_EXAMPLE"),
            lj.Group("output", 1, "OUTPUT -BIASED"),
        ],
        [
            lj.connect("input", "hidden", weights=[[weights[0]]]),
            lj.connect("context", "hidden", weights=[[weights[1]]]),
            lj.connect("hidden", "output", weights=[[weights[2]]]),
            lj.elman_connect("hidden", "context"),
        ],
        **settings,
    )
    return network.init(KEY)


def get_elman_weights(model):
    names = ("input->hidden", "context->hidden", "hidden->output")
    return [model.weights[name].item() for name in names]


def test_lens_compatible_starts_boltzmann_test_at_targets(parse_examples):
    model = build_zero_weight_boltzmann_model(4, lens_compatible=True)
    examples = parse_examples("max: 3 grace: 1; I: 0 T: 1 0 0 1;", model)
    result = lj.evaluate(model, examples, record="output")
    # From LENS 2.63.
    assert_allclose(result.outputs["output"], [[0.7, 0.3, 0.3, 0.7]], atol=1e-5)
    assert_allclose(result.error, 0.28534, rtol=1e-4)


def test_lens_compatible_clips_reported_cross_entropy_but_not_its_derivative():
    """The products of gain and input are -40, 40 and -10."""
    network = lj.Network(
        [lj.Group("input", 3, "INPUT"), lj.Group("output", 1, "OUTPUT -BIASED", gain=2)],
        [lj.connect("input", "output", weights=[[-20], [20], [-5]])],
        lens_compatible=True,
    )
    model = network.init(KEY)
    examples = lj.Examples.from_arrays({"input": np.eye(3)}, {"output": [[1], [0], [1]]})
    run = lj.train(model, examples, lj.steepest(1.0), updates=1)
    # From LENS 2.63. The tolerance admits 16 for 15.94238, which is float32 rounding of 1 - y.
    expected_errors = [16, 15.94238, 10.00005]
    assert_allclose(lj.evaluate(model, examples).example_error, expected_errors, atol=0.06)
    assert_allclose(run.history["error"], [sum(expected_errors)], atol=0.06)
    assert_allclose(run.model.weights["input->output"], [[-18], [18], [-3.000091]], rtol=1e-5)


def test_boltzmann_test_outputs_do_not_depend_on_targets():
    targets = np.random.default_rng(0).integers(0, 2, (50, 8))
    examples = lj.Examples.from_arrays({"input": np.zeros((50, 1))}, {"output": targets})
    model = build_zero_weight_boltzmann_model(8)
    result = lj.evaluate(model, examples.with_timing(max=3, grace=1), record="output")
    assert_allclose(result.outputs["output"], 0.5, atol=1e-6)


def test_backprop_ticks_crosses_examples_within_batch(parse_examples):
    model = build_elman_model(
        "ELMAN -RESET_ON_EXAMPLE", [-1, -3, -3], intervals=3, backprop_ticks=3
    )
    examples = parse_examples("I: 1 T: -; I: 0 T: -; I: 0 T: 1;", model)
    run = lj.train(model, examples, lj.steepest(1.0), updates=1)
    # From LENS 2.63.
    assert_allclose(get_elman_weights(run.model), [-1.05037, -3.150437, -2.863652], atol=2e-5)


def test_backprop_ticks_crosses_batches(parse_examples):
    """The earlier tick contributes its stored outputs, and the derivative uses current weights."""
    model = build_elman_model("ELMAN", [1, 1, 1], intervals=2, backprop_ticks=2)
    examples = parse_examples("I: 1 T: 0; I: 0 T: 1;", model)
    run = lj.train(model, examples, lj.steepest(0.5), updates=2, batch_size=1)
    # From LENS 2.63.
    assert_allclose(get_elman_weights(run.model), [0.952492, 1.000022, 0.847024], atol=2e-5)


def test_fully_clamped_group_does_not_integrate_its_input(parse_examples):
    network = lj.Network(
        [lj.Group("visible", 1, "INPUT OUTPUT IN_INTEGR LOGISTIC HARD_CLAMP")],
        type="CONTINUOUS",
        intervals=3,
        ticks_per_interval=4,
    )
    model = network.init(KEY).replace(weights={"bias->visible": [[-3.0]]})
    text = "defI: - defT: -; 2 [0 max: 2 min: 2] I: 1 [1 max: 1 min: 1] T: 1;"
    result = lj.evaluate(model, parse_examples(text, network), record="visible", at="tick")
    # From LENS 2.63, for the unclamped ticks 9 to 12.
    expected_outputs = [0.3208213, 0.2120688, 0.1500288, 0.1139735]
    assert_allclose(np.asarray(result.outputs["visible"])[0, 9:, 0], expected_outputs, atol=2e-5)


def test_continuous_kohonen_derivative_is_divided_by_ticks_per_interval():
    network = lj.Network(
        [
            lj.Group("input", 1, "INPUT"),
            lj.Group("map", 2, "DISTANCE KOHONEN -BIASED", num_columns=2, neighborhood=0),
        ],
        [lj.connect("input", "map", weights=[[0.4, -1.0]])],
        type="CONTINUOUS",
        ticks_per_interval=5,
    )
    examples = lj.Examples.from_arrays({"input": [[1]]})
    run = lj.train(network.init(KEY), examples, lj.steepest(0.1), updates=1)
    # From LENS 2.63 with its integrators' and first tick's derivatives corrected.
    assert_allclose(run.model.weights["input->map"], [[0.5, -1.0]], atol=2e-5)


def test_continuous_derivative_noise_is_divided_by_ticks_per_interval(parse_examples):
    network = lj.Network(
        [lj.Group("input", 1, "INPUT"), lj.Group("output", 3000, "OUTPUT OUT_DERIV_NOISE")],
        [lj.connect("input", "output")],
        type="CONTINUOUS",
        intervals=2,
        ticks_per_interval=5,
        rand_range=0,
    )
    # Without targets, the noise is the entire derivative.
    examples = parse_examples("max: 2 min: 2 defT: -; I: 1;", network)
    run = lj.train(network.init(KEY), examples, lj.steepest(1.0), updates=1, key=KEY)
    # From LENS 2.63 with its integrators' and first tick's derivatives corrected.
    assert_allclose(np.asarray(run.model.weights["bias->output"]).std(), 0.0157, rtol=0.1)


@pytest.mark.parametrize("selection", ["*", "output"])
def test_freeze_stops_adaptive_gains(selection):
    network = lj.Network(
        [lj.Group("input", 1, "INPUT"), lj.Group("output", 1, "OUTPUT ADAPTIVE_GAIN")],
        [lj.connect("input", "output", weights=[[1.0]])],
        rand_range=0,
    )
    examples = lj.Examples.from_arrays({"input": [[1], [-1]]}, {"output": [[1], [0]]})
    frozen_model = lj.freeze(network.init(KEY), selection)
    frozen_run = lj.train(frozen_model, examples, updates=100)
    assert_array_equal(frozen_run.model.params["gains"]["output"], [1])
    thawed_run = lj.train(lj.thaw(frozen_model, selection), examples, updates=100)
    assert thawed_run.model.params["gains"]["output"].item() > 1


def test_soft_clamp_divides_by_gain_setting_and_not_by_adaptive_gain():
    network = lj.Network(
        [lj.Group("visible", 1, "INPUT OUTPUT SOFT_CLAMP ADAPTIVE_GAIN -BIASED")],
        [lj.connect("bias", "visible", weights=[[0.0]])],
        adaptive_gain_rate=0.01,
    )
    examples = lj.Examples.from_arrays({"visible": [[1]]}, {"visible": [[1]]})
    run = lj.train(network.init(KEY), examples, lj.steepest(0.0), updates=200)
    # From LENS 2.63.
    assert_allclose(run.model.params["gains"]["visible"], [1.450532], rtol=1e-4)
    assert_allclose(lj.evaluate(run, examples).error, 0.1849834, rtol=1e-4)


def test_logistic_cost_has_derivative_at_bounds():
    types = "LINEAR OUT_CROPPED LOGISTIC_COST"
    network = lj.Network(
        [lj.Group("input", 1, "INPUT"), lj.Group("hidden", 2, types, min_output=0, max_output=1)]
    )
    model = network.init(KEY).replace(weights={"bias->hidden": [[-1.0, 2.0]]})
    run = lj.train(model, lj.Examples.from_arrays({"input": [[1]]}), lj.steepest(1.0), updates=1)
    # From LENS 2.63. The tolerance covers the float32 rounding of 1 - 1e-6.
    assert_allclose(run.model.weights["bias->hidden"], [[-1.199316, 2.199125]], atol=5e-4)


def test_out_boltz_integrates_from_final_output(parse_examples):
    network = lj.Network(
        [lj.Group("input", 1, "INPUT"), lj.Group("hidden", 3, "OUT_BOLTZ OUT_NORM")],
        type="BOLTZMANN",
        intervals=2,
        ticks_per_interval=4,
    )
    model = network.init(KEY).replace(weights={"bias->hidden": [[-2.0, 1.0, 3.0]]})
    result = lj.evaluate(model, parse_examples("max: 1 min: 1; I: 0;", network), record="hidden")
    # From LENS 2.63.
    assert_allclose(result.outputs["hidden"], [[0.1126146, 0.3929471, 0.4944384]], atol=2e-5)
