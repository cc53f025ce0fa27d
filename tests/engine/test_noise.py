"""Every unit, stage, tick and example samples independent noise."""

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group
from tests.engine.assertions import KEY, assert_close, compute_traced_loss_and_gradient

EXAMPLE_COUNT, TICK_COUNT = 2000, 3


def add_gaussian_noise(state, x):
    return x + jax.random.normal(state.key, x.shape)


@pytest.fixture(scope="module")
def noisy_model_and_examples():
    groups = [
        # Both noise stages have index 1 in their pipelines, but must receive different keys.
        Group("a", 2, "IN_INTEGR IN_NOISE LINEAR OUT_NOISE", noise_range=1),
        Group("b", 2, "LINEAR OUT_NOISE OUT_NOISE", noise_range=2),
        Group("custom", 2, add_gaussian_noise),
        Group("scaled", 2, "INPUT OUT_NOISE", noise="multiplicative_uniform", noise_range=0.5),
        Group("deriv_noise", 2, "LINEAR OUT_DERIV_NOISE", noise_range=3),
        Group("inner", 200, "IN_DERIV_NOISE", noise_range=0.5),
    ]
    model = lj.Network(groups, type="SRBPTT", intervals=TICK_COUNT, rand_range=0).init(KEY)
    max_times = np.where(np.arange(EXAMPLE_COUNT + 1) < EXAMPLE_COUNT, TICK_COUNT, 1)
    examples = lj.Examples.from_arrays({"scaled": np.full((EXAMPLE_COUNT + 1, 2), 4)})
    return model, examples.with_timing(max=max_times)


def record_noise(model, examples, key=KEY):
    record = {
        "outputs": ["a", "b", "custom", "scaled", "deriv_noise"],
        "inputs": "a",
        "input_derivs": "deriv_noise",
    }
    result = lj.evaluate(model, examples, record=record, at="tick", polarity=None, key=key)
    return jax.device_get(result)


def test_samples_are_independent_with_configured_deviation(noisy_model_and_examples):
    result = record_noise(*noisy_model_and_examples)
    samples_and_deviations = [
        (result.inputs["a"], 1),
        (result.outputs["a"] - result.inputs["a"], 1),
        (result.outputs["b"], 2 * np.sqrt(2)),
        (result.outputs["custom"], 1),
        (result.outputs["scaled"] - 4, 2 / np.sqrt(3)),
        (result.input_derivs["deriv_noise"], 3),
    ]
    samples = np.hstack(
        [
            (values / deviation)[:EXAMPLE_COUNT].reshape(EXAMPLE_COUNT, -1)
            for values, deviation in samples_and_deviations
        ]
    )
    # Raw second moments detect a nonzero mean, a wrong deviation and a shared sample.
    moments = samples.T @ samples / EXAMPLE_COUNT
    np.testing.assert_allclose(moments, np.eye(len(moments)), atol=5 / np.sqrt(EXAMPLE_COUNT))
    assert len(np.unique(samples, axis=0)) == EXAMPLE_COUNT
    assert np.nanmax(np.abs(result.outputs["scaled"] - 4)) <= 2
    assert not np.any(result.outputs["deriv_noise"][:EXAMPLE_COUNT])


def test_samples_depend_only_on_key(noisy_model_and_examples):
    result, same_key_result, other_key_result = (
        record_noise(*noisy_model_and_examples, jax.random.key(seed)) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(result.outputs["a"], same_key_result.outputs["a"])
    assert np.mean(result.outputs["a"] == other_key_result.outputs["a"]) < 0.001


def test_derivative_noise_enters_gradient_once_per_executed_tick(noisy_model_and_examples):
    derivatives = record_noise(*noisy_model_and_examples).input_derivs["deriv_noise"].astype(float)
    assert np.isnan(derivatives[-1, 1:]).all()
    grads = compute_traced_loss_and_gradient(*noisy_model_and_examples)[1]["weights"]
    assert_close(grads["bias->deriv_noise"][0], np.nansum(derivatives, (0, 1)))
    expected_deviation = 0.5 * np.sqrt(EXAMPLE_COUNT * TICK_COUNT + 1)
    assert np.std(np.asarray(grads["bias->inner"])) == pytest.approx(expected_deviation, rel=0.2)


def test_custom_type_with_optional_key_receives_key_in_network():
    def add_optional_noise(state, x):
        return x if state.key is None else add_gaussian_noise(state, x)

    groups = [Group("in", 1, "INPUT"), Group("hidden", 1000, "LINEAR", add_optional_noise)]
    model = lj.Network(groups, rand_range=0).init(KEY)
    examples = lj.Examples.from_arrays({"in": [[0]]})

    def compute_outputs(key):
        return np.asarray(lj.evaluate(model, examples, record="hidden", key=key).outputs["hidden"])

    assert compute_outputs(KEY).std() == pytest.approx(1, rel=0.1)
    np.testing.assert_array_equal(compute_outputs(KEY), compute_outputs(KEY))
    assert not np.array_equal(compute_outputs(KEY), compute_outputs(jax.random.key(1)))
    assert not compute_outputs(None).any()


def test_custom_type_with_optional_key_receives_key_in_loss_and_train():
    def add_one_if_key(state, x):
        return x if state.key is None else x + 1

    model = lj.Network([Group("out", 1, "OUTPUT LINEAR", add_one_if_key)], rand_range=0).init(KEY)
    examples = lj.Examples.from_arrays(targets={"out": [[3]]})
    assert lj.loss(model, examples, key=KEY) == 4
    assert lj.train(model, examples, updates=1, key=KEY).history["error"].tolist() == [4]
