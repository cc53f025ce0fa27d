"""`lens_compatible` through each entry point, compared with the reference simulator."""

import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect
from tests.engine.assertions import (
    KEY,
    assert_close,
    assert_weights_close,
    build_random_examples,
    check_evaluation,
    check_gradient,
    simulate_training,
)
from tests.engine.reference import ReferenceSimulation


def build_continuous_network(lens_compatible=True):
    """Only USE_OUTPUT_HIST distinguishes `a` from `b`, and `h1` from `h2`."""
    groups = [
        Group("a", 2, "INPUT"),
        Group("b", 2, "INPUT USE_OUTPUT_HIST"),
        Group("h1", 2, "IN_INTEGR"),
        Group("h2", 2, "IN_INTEGR USE_OUTPUT_HIST"),
        Group("radial", 2, "DISTANCE GAUSSIAN", gain=0.3),
        Group("map", 3, "DISTANCE KOHONEN", num_columns=3, neighborhood=0),
        Group("out", 2, "OUTPUT"),
    ]
    projections = [
        connect(["a", "b"], ["h1", "h2", "radial", "map"]),
        connect(["h1", "h2"], "radial"),
        connect(["h1", "h2", "radial"], "out"),
    ]
    timing = {"intervals": 3, "ticks_per_interval": 3}
    return lj.Network(
        groups, projections, type="CONTINUOUS", lens_compatible=lens_compatible, **timing
    )


NETWORK = build_continuous_network()
EXAMPLES = build_random_examples(NETWORK, [2, 3, 1], times={"min": 1})


def test_outputs_are_unchanged_and_gradient_matches_reference():
    model, default_model = NETWORK.init(KEY), build_continuous_network(False).init(KEY)
    assert not default_model.architecture.lens_compatible
    check_evaluation(model, EXAMPLES, derivatives=True)
    simulation = check_gradient(model, EXAMPLES)
    default_simulation = ReferenceSimulation(default_model, EXAMPLES, training=True)
    assert_close(simulation.get_loss(), default_simulation.get_loss())
    for key in model.weights:
        gradients = (s.get_gradient("weights", key) for s in (simulation, default_simulation))
        assert key == "b->map" or not np.allclose(*gradients, rtol=1e-2), key


def test_saved_model_and_run_remain_lens_compatible(tmp_path):
    model, path = NETWORK.init(KEY), tmp_path / "saved.npz"
    lj.save(path, model)
    assert lj.load(path).architecture == model.architecture
    lj.save(path, lj.train(lj.load(path), EXAMPLES, lj.steepest(0.2), updates=1))
    run = lj.train(lj.load(path), EXAMPLES, lj.steepest(0.2), updates=1)
    assert_weights_close(run.model, simulate_training(model, EXAMPLES, 0.2, updates=2)[0])


def test_each_ensemble_member_is_lens_compatible():
    models = lj.ensemble(NETWORK, KEY, sweep={"dt_scale": [0.5, 1]})
    run = lj.train(models, EXAMPLES, lj.steepest(0.2), updates=2)
    for index in range(2):
        expected_model, errors = simulate_training(models.member(index), EXAMPLES, 0.2, updates=2)
        assert_weights_close(run.model.member(index), expected_model)
        assert_close(run.history["error"][index], errors)


@pytest.mark.parametrize(
    ("network_type", "lens_compatible", "expected"),
    [("CONTINUOUS", True, True), ("CONTINUOUS", False, False), ("SRBPTT", True, False)],
)
def test_history_flag_is_kept_only_where_it_has_effect(network_type, lens_compatible, expected):
    groups = [Group("hidden", 1, "USE_OUTPUT_HIST")]
    network = lj.Network(groups, type=network_type, lens_compatible=lens_compatible)
    assert network.group("hidden").has("USE_OUTPUT_HIST") == expected


@pytest.mark.parametrize("network_type", ["STANDARD", "CONTINUOUS"])
def test_cross_entropy_is_clipped_for_soft_targets_and_per_unit_gains(network_type):
    group = Group("out", 4, "OUTPUT -OUT_INTEGR", gain=[1, 2, 4, 0.5], error_scale=2)
    network = lj.Network(
        [Group("in", 1, "INPUT"), group], type=network_type, intervals=2, lens_compatible=True
    )
    model = network.init(KEY).replace(weights={"bias->out": [[20, -10, 3, -30]]})
    examples = build_random_examples(network, [2, 1], times={"min": 1})
    check_evaluation(model, examples)
    simulation = check_gradient(model, examples)
    run = lj.train(model, examples, updates=1)
    assert_close(run.history["error"], [simulation.get_loss()])
