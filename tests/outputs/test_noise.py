"""The four noise kinds in the forward and backward passes, and the independence of samples."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj

SAMPLE_COUNT = 40_000
CUMULATIVE_DISTRIBUTIONS = {
    "gaussian": np.vectorize(lambda sample: (1 + math.erf(sample / math.sqrt(2))) / 2),
    "uniform": lambda sample: (sample + 1) / 2,
}


@pytest.mark.parametrize("distribution", CUMULATIVE_DISTRIBUTIONS)
@pytest.mark.parametrize("operation", ["additive", "multiplicative"])
def test_noise_has_expected_distribution_and_affects_only_one_pass(operation, distribution):
    state = lj.GroupState(
        key=jax.random.key(1), noise=f"{operation}_{distribution}", noise_range=0.2
    )
    x, cotangent = np.full(SAMPLE_COUNT, 3.0, np.float32), np.full(SAMPLE_COUNT, -2.0, np.float32)

    def compute_ks_statistic(noisy_values, original_values):
        noisy_values = np.asarray(noisy_values)
        samples = (
            np.sort(
                noisy_values - original_values
                if operation == "additive"
                else noisy_values / original_values - 1
            )
            / 0.2
        )
        return np.abs(
            CUMULATIVE_DISTRIBUTIONS[distribution](samples) - np.arange(SAMPLE_COUNT) / SAMPLE_COUNT
        ).max()

    critical_value = 1.95 / math.sqrt(SAMPLE_COUNT)  # Kolmogorov-Smirnov test, p = 0.001.
    y, vjp_fn = jax.vjp(lambda x: lj.out_noise(state, x), x)
    assert compute_ks_statistic(y, x) < critical_value
    assert_array_equal(vjp_fn(cotangent)[0], cotangent)

    y, vjp_fn = jax.vjp(lambda x: lj.out_deriv_noise(state, x), x)
    assert_array_equal(y, x)
    assert compute_ks_statistic(vjp_fn(cotangent)[0], cotangent) < critical_value


def test_noise_range_is_differentiable():
    state, x = lj.GroupState(key=jax.random.key(0)), jnp.zeros(5)
    gradient = jax.grad(lambda scale: lj.out_noise(state.replace(noise_range=scale), x).sum())(0.3)
    assert_allclose(gradient, lj.out_noise(state.replace(noise_range=1), x).sum(), rtol=1e-6)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_samples_differ_across_units_examples_and_ticks_and_are_reproducible(make_key):
    activation, xs = lj.pipeline("OUT_NOISE"), jnp.zeros((3, 4, 2, 5))
    state = activation.init((2, 5), key=make_key(0))
    scan_examples = jax.jit(jax.vmap(lambda state, xs: activation.scan(state, xs)[1]))
    ys = scan_examples(state.split(3), xs)
    assert len(np.unique(ys)) == ys.size
    assert_array_equal(scan_examples(state.split(3), xs), ys)


def test_two_noise_stages_are_independent():
    activation = lj.pipeline("OUT_NOISE OUT_NOISE")
    y = activation(
        activation.init(SAMPLE_COUNT, key=jax.random.key(0), noise_range=1), jnp.zeros(SAMPLE_COUNT)
    )
    assert np.var(y) == pytest.approx(2, rel=0.03)


def test_derivative_noise_differs_across_ticks_and_examples():
    activation, xs = lj.pipeline("OUT_DERIV_NOISE"), jnp.zeros((3, 4, 5))
    states = activation.init(5, key=jax.random.key(0)).split(3)
    derivatives = jax.grad(lambda xs: jax.vmap(activation.scan)(states, xs)[1].sum())(xs)
    assert len(np.unique(derivatives)) == xs.size


def test_bfloat16_noise_has_zero_mean_and_untruncated_tails():
    state = lj.GroupState(key=jax.random.key(0), noise_range=1)
    y = np.asarray(lj.out_noise(state, jnp.zeros(1_000_000, jnp.bfloat16)), float)
    assert abs(y.mean()) < 0.004
    assert y.max() > 4 and y.min() < -4
