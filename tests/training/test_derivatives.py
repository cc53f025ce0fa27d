"""Second and forward-mode derivatives of `loss` are correct, or raise an exception."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import lensjax as lj
from lensjax import Group, connect, copy_connect
from tests.engine.assertions import KEY, build_random_examples

STEP_SIZE = 1e-6


@pytest.mark.parametrize(
    "differentiate_twice",
    [jax.hessian, lambda function: jax.grad(jax.grad(function))],
    ids=["hessian", "grad of grad"],
)
@pytest.mark.parametrize("types", ["LOGISTIC CROSS_ENTROPY", "SOFT_MAX DIVERGENCE"])
def test_second_derivative_of_loss_equals_analytic_value(types, differentiate_twice):
    """With inputs (w, 0) and targets (1, 0), both losses are -log(sigmoid(w)) plus a constant."""
    model = lj.Network([Group("out", 2, "OUTPUT", types)]).init(KEY)
    examples = lj.Examples.from_arrays(targets={"out": [[1, 0]]})

    def compute_loss(weight):
        return lj.loss(model.replace(weights={"bias->out": jnp.array([[weight, 0.0]])}), examples)

    output = 1 / (1 + np.exp(-0.5))
    actual = jax.jit(differentiate_twice(compute_loss))(0.5)
    assert_allclose(actual, output * (1 - output), rtol=1e-4)


def build_network(
    hidden_types="", output_types="", hidden_size=3, hidden_settings=frozendict(), **options
):
    groups = [
        Group("in", 2, "INPUT"),
        Group("hidden", hidden_size, hidden_types, **hidden_settings),
        Group("out", 3, "OUTPUT", output_types),
    ]
    return lj.Network(groups, [connect("in", "hidden"), connect("hidden", "out")], **options)


def build_copy_network():
    groups = [
        Group("in", 2, "INPUT"),
        Group("hidden", 2),
        Group("input_copy", 2, "IN_COPY TANH -BIASED"),
        Group("output_copy", 2, "OUT_COPY -BIASED"),
        Group("target_copy", 2, "TARGET_COPY CROSS_ENTROPY"),
        Group("out", 2, "OUTPUT"),
    ]
    projections = [
        connect("in", "hidden"),
        connect(["hidden", "input_copy", "output_copy"], ["target_copy", "out"]),
        copy_connect("hidden", "input_copy", "inputs"),
        copy_connect("hidden", "output_copy", "outputs"),
        copy_connect("hidden", "target_copy", "outputs"),
    ]
    return lj.Network(groups, projections)


def build_flat_loss(network, event_counts=(1,) * 5):
    """Return the loss as a function of a parameter vector, a point, and two random directions."""
    model, examples = network.init(KEY), build_random_examples(network, event_counts)
    point, unravel = ravel_pytree(model.params)
    directions = np.random.default_rng(0).normal(size=(2, point.size)).astype(point.dtype)

    def compute_loss(vector):
        return lj.loss(model.replace(params=unravel(vector)), examples, key=KEY)

    return compute_loss, np.asarray(point), *directions


def differentiate_forward_over_reverse(compute_loss, point, direction, cotangent):
    return jax.jvp(jax.grad(compute_loss), (point,), (direction,))[1] @ cotangent


def differentiate_reverse_over_reverse(compute_loss, point, direction, cotangent):
    return jax.grad(lambda vector: jax.grad(compute_loss)(vector) @ cotangent)(point) @ direction


SECOND_DERIVATIVES = (differentiate_forward_over_reverse, differentiate_reverse_over_reverse)


def check_second_derivatives(network_factory, event_counts=(1,) * 5):
    """Compare with finite differences of the gradient, which LENS's rules define.

    Where a rule stops or passes through a derivative, the result is not the Hessian of the value.
    """
    with jax.enable_x64():
        compute_loss, point, direction, cotangent = build_flat_loss(network_factory(), event_counts)

        @jax.jit
        def differentiate(point):
            arguments = compute_loss, point, direction, cotangent
            second_derivatives = [function(*arguments) for function in SECOND_DERIVATIVES]
            return jax.grad(compute_loss)(point) @ cotangent, second_derivatives

        points = [point + step * direction for step in (0, STEP_SIZE, -STEP_SIZE)]
        (_, actual), (upper, _), (lower, _) = jax.device_get(list(map(differentiate, points)))
    assert_allclose(actual, (upper - lower) / (2 * STEP_SIZE), rtol=1e-6)


FEEDFORWARD_NETWORKS = {
    "radii": lambda: build_network(target_radius=0.1, zero_error_radius=0.2),
    "radii, SOFT_MAX": lambda: build_network("", "SOFT_MAX", target_radius=0.1),
    "radii, unfused": lambda: build_network("", "SUM_SQUARED COSINE DIVERGENCE", target_radius=0.1),
    "OUT_CROPPED": lambda: build_network("LINEAR OUT_CROPPED", hidden_settings={"min_output": 0}),
    "clamps": lambda: build_network(
        "INPUT DOT_PRODUCT TANH HARD_CLAMP", "INPUT SOFT_CLAMP LOGISTIC WEAK_CLAMP"
    ),
    "OUT_NOISE": lambda: build_network("IN_NOISE OUT_NOISE", noise="multiplicative_gaussian"),
    "OUT_WINNER": lambda: build_network("TANH OUT_WINNER ADAPTIVE_GAIN"),
    "costs": lambda: build_network(
        "LINEAR_COST QUADRATIC_COST CONV_QUAD_COST LOGISTIC_COST COSINE_COST",
        output_cost_strength=0.5,
        output_cost_peak=0.4,
    ),
    "DISTANCE": lambda: build_network("", "DISTANCE GAUSSIAN SUM_SQUARED", 12, gain=0.1),
    "PRODUCT": lambda: build_network("PRODUCT TANH"),
}


@pytest.mark.parametrize("name", FEEDFORWARD_NETWORKS)
@pytest.mark.slow
def test_second_derivatives_equal_finite_differences_of_gradient(name):
    check_second_derivatives(FEEDFORWARD_NETWORKS[name])


def test_second_derivatives_are_correct_across_microbatches():
    check_second_derivatives(lambda: build_network(hidden_size=2100, rand_range=0.05), [1] * 131)


@pytest.mark.parametrize(
    "network_factory",
    [
        build_copy_network,
        lambda: build_network("DISTANCE KOHONEN", num_columns=3, neighborhood=1),
        lambda: build_network("OUT_DERIV_NOISE IN_DERIV_NOISE", noise="multiplicative_gaussian"),
        lambda: build_network("OUT_INTEGR", dt_scale=0.5, lens_compatible=True),
    ],
    ids=["copies", "KOHONEN", "derivative noise", "lens_compatible"],
)
def test_second_derivatives_of_special_backward_rules_are_correct_or_rejected(
    network_factory,
):
    with contextlib.suppress(TypeError, ValueError):
        check_second_derivatives(network_factory)


@pytest.mark.parametrize("differentiate", SECOND_DERIVATIVES)
@pytest.mark.parametrize(
    ("hidden_types", "options", "event_counts"),
    [
        pytest.param("OUT_INTEGR", {}, [2, 1], id="STANDARD"),
        pytest.param("OUT_INTEGR", {"backprop_ticks": 2}, [2, 1], id="backprop_ticks"),
        pytest.param("OUT_INTEGR", {"type": "SRBPTT"}, [2, 1], id="SRBPTT"),
        pytest.param("", {"type": "CONTINUOUS"}, [2, 1], id="CONTINUOUS"),
        pytest.param("", {"type": "BOLTZMANN"}, [1, 1], id="BOLTZMANN"),
        pytest.param("OUT_INTEGR -RESET_ON_EXAMPLE", {}, [1, 1], id="carried"),
    ],
)
def test_second_derivatives_over_time_are_rejected(
    hidden_types, options, event_counts, differentiate
):
    network = build_network(hidden_types, intervals=4, **options)
    compute_loss, *arguments = build_flat_loss(network, event_counts)
    with pytest.raises(ValueError, match=r"[Ss]econd"):
        jax.jit(differentiate, static_argnums=0)(compute_loss, *arguments)


def check_jvp(network, event_counts=(1,) * 5):
    compute_loss, point, direction, _ = build_flat_loss(network, event_counts)

    @jax.jit
    def differentiate(point):
        _, tangent = jax.jvp(compute_loss, (point,), (direction,))
        return tangent, jax.grad(compute_loss)(point) @ direction

    assert_allclose(*differentiate(point), rtol=1e-4)


@pytest.mark.parametrize("name", ["radii", "radii, SOFT_MAX", "OUT_CROPPED", "DISTANCE"])
def test_jvp_of_feedforward_loss_equals_gradient(name):
    check_jvp(FEEDFORWARD_NETWORKS[name]())


@pytest.mark.parametrize("name", ["clamps", "OUT_WINNER"])
def test_jvp_through_reverse_mode_rules_equals_gradient_or_is_rejected(name):
    with contextlib.suppress(TypeError):
        check_jvp(FEEDFORWARD_NETWORKS[name]())


@pytest.mark.parametrize("network_type", ["STANDARD", "SRBPTT", "BOLTZMANN"])
def test_jvp_over_time_equals_gradient_or_is_rejected(network_type):
    network = build_network("OUT_INTEGR", type=network_type, intervals=6, dt_scale=0.5)
    with contextlib.suppress(TypeError, ValueError):
        check_jvp(network, [2, 1])


def test_gradient_through_training_equals_finite_difference():
    network = build_network()
    compute_loss, point, _, _ = build_flat_loss(network)

    @jax.jit
    @jax.value_and_grad
    def differentiate_final_loss(learning_rate):
        def apply_update(_, vector):
            return vector - learning_rate * jax.grad(compute_loss)(vector)

        return compute_loss(jax.lax.fori_loop(0, 10, apply_update, point))

    upper_loss, lower_loss = (differentiate_final_loss(rate)[0] for rate in (0.21, 0.19))
    assert_allclose(differentiate_final_loss(0.2)[1], (upper_loss - lower_loss) / 0.02, rtol=1e-2)
