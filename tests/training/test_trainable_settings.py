"""Custom settings that training changes."""

import jax
import numpy as np
import optax
import pytest

import lensjax as lj
from tests.training.example_networks import KEY, assert_trees_equal


@lj.output_type(settings={"slope": 1.0}, trainable=["slope"])
def scaled(state, x):
    return state.extras["slope"] * x


def build_network(**options):
    """The output is `slope * input`, and the error `(slope - 3)²` for each unit."""
    groups = [
        lj.Group("input", 2, "INPUT"),
        lj.Group("output", 2, ["OUTPUT SUM_SQUARED -BIASED", scaled]),
    ]
    return lj.Network(groups, [lj.connect("input", "output", "ONE_TO_ONE")], **options)


NETWORK = build_network()
EXAMPLES = lj.Examples.from_arrays({"input": [[1, 1]]}, {"output": [[3, 3]]})


@pytest.mark.parametrize("optimizer", [lj.steepest(0.125, weight_decay=0.1), optax.sgd(0.125)])
def test_setting_is_learned_saved_and_resumed(optimizer, tmp_path):
    options = {"checkpoint": tmp_path / "run.npz"}
    lj.train(NETWORK.init(KEY), EXAMPLES, optimizer, updates=1, **options)
    run = lj.train(NETWORK.init(KEY), EXAMPLES, optimizer, updates=2, **options)
    assert run.history["error"].tolist() == [8, 2]
    assert run.model.get("slope", "output") == run.model.params["settings"]["output.slope"] == 2.5
    assert_trees_equal(lj.load(options["checkpoint"], [scaled]).model, run.model)
    assert lj.evaluate(run, EXAMPLES).error == 0.5
    assert run.set(slope=3).model.get("slope", "output") == 3


def test_setting_can_be_swept_frozen_and_given_for_each_unit():
    models = lj.ensemble(NETWORK, KEY, sweep={"slope": [1, 2]})
    run = lj.train(models, EXAMPLES, lj.steepest(0.125), updates=1)
    assert run.model.get("slope", "output").tolist() == [2, 2.5]
    copies = lj.ensemble(run.model.member(0), KEY, sweep={"output.slope": [4, 5]})
    assert copies.get("slope", "output").tolist() == [4, 5]
    run = lj.transfer_state(run, NETWORK.replace(intervals=2))
    run = lj.train(run, EXAMPLES, lj.steepest(0.125), updates=1)
    assert run.model.get("slope", "output").tolist() == [2.5, 2.75]
    model = NETWORK.init(KEY).set("output", slope=[1, 2])
    run = lj.train(model, EXAMPLES, lj.steepest(0.25), updates=1)
    assert run.model.get("slope", "output").tolist() == [2, 2.5]
    run = lj.train(lj.freeze(model, "output"), EXAMPLES, lj.steepest(0.25), updates=1)
    assert run.model.get("slope", "output").tolist() == [1, 2]


def test_gradient_passes_through_ticks():
    model = build_network(type="SRBPTT", intervals=3).init(KEY)
    examples = EXAMPLES.with_timing(max=3)
    grads = jax.grad(lambda params: lj.loss(model.replace(params=params), examples))(model.params)
    np.testing.assert_allclose(grads["settings"]["output.slope"], 3 * 2 * 2 * (1 - 3))


def test_invalid_trainable_settings_are_rejected():
    with pytest.raises(ValueError, match="Did you mean 'slope'"):
        lj.output_type(settings={"slope": 1.0}, trainable=["slop"])
    with pytest.raises(ValueError, match="cannot have a schedule"):
        lj.train(NETWORK.init(KEY), EXAMPLES, updates=1, schedules={"slope": float})
    with pytest.raises(ValueError, match="no derivative for"):
        build_network(type="BOLTZMANN")
