"""Pipelines: composition, ranges, state across ticks, custom types and compilation."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj
from tests.outputs.reference import NAN, X, compute_sigmoid, estimate_gradient, replace_nan


@lj.output_type(min_output=0.0, settings={"elbow": 1.0})
def softplus(state, x):
    return jax.nn.softplus(state.gain * x - state.extras["elbow"])


def accumulate_input(state, x):
    return state.previous + x


def test_names_functions_and_pipelines_are_equivalent():
    activation = lj.pipeline(lj.logistic, lj.out_noise, lj.out_cropped)
    assert activation == lj.pipeline("Logistic out_noise\nOUT_CROPPED")
    assert activation == lj.pipeline(lj.pipeline("LOGISTIC", lj.out_noise), ["out_cropped"])
    assert activation != lj.pipeline("LOGISTIC OUT_CROPPED OUT_NOISE")


def test_stages_run_in_order_with_range_of_first_stage():
    activation, state = (
        lj.pipeline("TANH ELMAN_CLAMP OUT_CROPPED"),
        lj.GroupState(gain=2, source=X / 4),
    )
    assert_allclose(activation(state, X), np.clip(np.tanh(2 * X) + X / 4, -1, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ("LINEAR", (None, None, 0)),
        ("LOGISTIC", (0, 1, 0.5)),
        ("TERNARY", (-1, 1, 0)),
        ("TANH", (-1, 1, 0)),
        ("EXPONENTIAL", (0, None, 0)),
        ("GAUSSIAN", (0, 1, 0.5)),
        ("SOFT_MAX", (0, 1, 0.25)),
        ("KOHONEN", (0, 1, 0.5)),
        ("OUT_BOLTZ", (0, 1, 0.5)),
        ("OUT_COPY", (None, None, 0)),
        ("INTERACT_INTEGR", (np.float32(-0.2), 1, 0)),
        ("LINEAR HARD_CLAMP", (0, 1, 0.5)),
        ("WEAK_CLAMP", (0, 1, 0.5)),
        ("TANH HARD_CLAMP WEAK_CLAMP", (-1, 1, 0)),
        ("EXPONENTIAL HARD_CLAMP", (0, None, 0)),
        ("TANH BIAS_CLAMP", (0, 1, 1)),
        ("EXPONENTIAL OUT_NORM", (0, 1, 0.5)),
        ("TANH OUT_INTEGR OUT_NOISE OUT_DERIV_NOISE OUT_CROPPED OUT_WINNER", (-1, 1, 0)),
        (softplus, (0, None, 0)),
        (lj.output_type(accumulate_input, min_output=2, max_output=6), (2, 6, 4)),
    ],
)
def test_types_define_default_range(types, expected):
    state = lj.pipeline(types).init(4, key=jax.random.key(0), num_columns=2)
    assert (state.min_output, state.max_output, state.init_output) == expected


def test_explicit_range_and_init_output_override_defaults():
    activation = lj.pipeline("LOGISTIC OUT_INTEGR OUT_CROPPED")
    state = activation.init(2, max_output=0.6, init_output=0.25, dt=0.5)
    assert_allclose(activation(state, [-1e4, 1e4]), [0.125, 0.6])


def simulate_integrators(xs, external_inputs, dt):
    """Simulate LOGISTIC OUT_INTEGR HARD_CLAMP OUT_INTEGR OUT_NORM, which has two memories."""
    first_memory = second_memory = 0.5
    for x, external_input in zip(xs, external_inputs, strict=True):
        first_memory = first_memory + dt * (compute_sigmoid(x) - first_memory)
        clamped_output = replace_nan(external_input, first_memory)
        second_memory = second_memory + dt * (clamped_output - second_memory)
        yield second_memory / second_memory.sum(-1, keepdims=True)


def test_scan_and_step_store_one_memory_per_integrator():
    activation = lj.pipeline("LOGISTIC OUT_INTEGR HARD_CLAMP OUT_INTEGR OUT_NORM")
    xs = np.stack([X, -X], 1)
    external_inputs = np.where(X > 1, 0.25, NAN)
    state = activation.init((2, 6), dt=0.25)
    expected = list(simulate_integrators(xs, external_inputs, 0.25))

    final_state, ys = activation.scan(state, xs, external_input=external_inputs)
    assert_allclose(ys, expected, rtol=1e-6)
    assert final_state.external_input is None
    for x, external_input, y in zip(xs, external_inputs, expected, strict=True):
        state, actual = activation.step(state.replace(external_input=external_input), x)
        assert_allclose(actual, y, rtol=1e-6)
    assert_allclose(final_state.previous, state.previous, rtol=1e-6)


def test_derivatives_propagate_through_time():
    activation = lj.pipeline("LOGISTIC OUT_INTEGR HARD_CLAMP OUT_INTEGR OUT_NORM")
    external_inputs = np.where(X > 1, 0.25, NAN)

    def compute_final_output(xs, dt):
        _, ys = activation.scan(activation.init(6, dt=dt), xs, external_input=external_inputs)
        return ys[-1, 0]

    xs_gradient, dt_gradient = jax.jit(jax.grad(compute_final_output, (0, 1)))(X, 0.25)
    assert_allclose(
        xs_gradient,
        estimate_gradient(lambda xs: [*simulate_integrators(xs, external_inputs, 0.25)][-1][0], X),
        atol=1e-8,
    )
    assert_allclose(
        dt_gradient,
        estimate_gradient(lambda dt: [*simulate_integrators(X, external_inputs, dt)][-1][0], 0.25),
        atol=1e-7,
    )


def test_grad_accepts_whole_group_state():
    activation, x = lj.pipeline("LOGISTIC"), np.float32([0.5, 2.0])
    gradient = jax.grad(lambda state: activation(state, x).sum())(activation.init(2))
    y = compute_sigmoid(x)
    assert_allclose(gradient.gain, np.sum(x * y * (1 - y)), rtol=1e-5)


def test_grad_accepts_group_state_after_step_in_grace_period():
    activation, x = lj.pipeline("OUT_BOLTZ"), np.float32([0.5, 2.0])
    state, _ = activation.step(activation.init(2, target=[1, NAN], in_grace_period=True), x)
    gradient = jax.grad(lambda state: activation(state, x).sum())(state)
    y = compute_sigmoid(x[1])
    assert_allclose(gradient.gain, x[1] * y * (1 - y), rtol=1e-5)


def test_call_does_not_advance_state_and_consecutive_scans_match_steps():
    activation = lj.pipeline("LINEAR OUT_NOISE OUT_INTEGR")
    state = activation.init(6, key=jax.random.key(0), dt=0.5)
    first_output, xs = activation(state, X[0]), jnp.asarray(X)
    _, step_outputs = jax.lax.scan(activation.step, state, jnp.concatenate([xs, xs]))
    intermediate_state, first_scan_outputs = activation.scan(state, xs)
    assert_allclose(first_output, step_outputs[0], atol=1e-6)
    assert_allclose(
        np.concatenate([first_scan_outputs, activation.scan(intermediate_state, xs)[1]]),
        step_outputs,
        atol=1e-6,
    )


def test_float32_state_is_valid_carry_for_bfloat16_inputs():
    activation = lj.pipeline("LINEAR OUT_INTEGR")
    _, ys = jax.lax.scan(
        activation.step, activation.init(1, dt=0.5), jnp.ones((2, 1), jnp.bfloat16)
    )
    assert ys.dtype == jnp.bfloat16
    assert ys.tolist() == [[0.5], [0.75]]


def test_scan_accepts_per_tick_targets_and_grace_period():
    activation = lj.pipeline("OUT_BOLTZ")
    per_tick_fields = {"target": [[1.0], [0.0], [1.0]], "in_grace_period": [True, False, False]}
    _, ys = activation.scan(activation.init(1, dt=0.5), jnp.zeros((3, 1)), **per_tick_fields)
    assert ys.ravel().tolist() == [1, 0.75, 0.625]


def test_each_stage_has_separate_source_and_source_cotangent():
    activation = lj.pipeline("OUT_COPY ELMAN_CLAMP OUT_INTEGR ELMAN_CLAMP")
    state = activation.init(6, dt=0.25)
    ys, vjp_fn = jax.vjp(
        lambda *sources: activation.scan(state, X[:1], source=sources)[1], X[:1], X[1:2], X[2:]
    )
    assert_array_equal(ys[0], (X[0] + X[1]) / 4 + X[2])
    assert [np.unique(cotangent).item() for cotangent in vjp_fn(jnp.ones((1, 6)))] == [0, 0.25, 1]


def test_nested_list_is_single_source():
    activation, source, x = lj.pipeline("ELMAN_CLAMP"), [[1.0, 2.0], [3.0, 4.0]], jnp.zeros((2, 2))
    assert activation(lj.GroupState(source=source), x).tolist() == source
    assert activation.scan(lj.GroupState(), x, source=source)[1].tolist() == source


def test_leading_axes_match_vmap():
    activation = lj.pipeline("SOFT_MAX WEAK_CLAMP OUT_NORM OUT_WINNER")
    state, xs = activation.init(6, external_input=X[0] / 8), jnp.asarray([X, -X])
    mapped_outputs = jax.vmap(activation)(state.split(6), xs.reshape(6, 6))
    assert_allclose(activation(state, xs), mapped_outputs.reshape(xs.shape), rtol=1e-6)


def test_custom_type_supports_settings_gradients_and_subsequent_stages():
    activation = lj.pipeline(softplus, "OUT_INTEGR")
    state = activation.init(6, gain=2, elbow=0.5, dt=0.5)
    assert_allclose(softplus(lj.GroupState(), X), np.log1p(np.exp(X - 1)), rtol=1e-6)
    assert_allclose(activation(state, X), np.log1p(np.exp(2 * X - 0.5)) / 2, rtol=1e-6)
    actual = jax.grad(lambda elbow: activation(state.replace(elbow=elbow), X).sum())(0.5)
    assert_allclose(actual, -compute_sigmoid(2 * X - 0.5).sum() / 2, rtol=1e-6)


def test_undecorated_function_has_memory_and_can_call_built_in_types():
    activation = lj.pipeline(lambda state, x: lj.tanh(state, x), accumulate_input, "ELMAN_CLAMP")
    _, ys = activation.scan(activation.init(6, source=1.0), X)
    assert_allclose(ys, np.tanh(X).cumsum(0) + 1, atol=1e-6)


def test_undecorated_function_reads_undeclared_extras():
    activation = lj.pipeline(lambda state, x: x + state.extras["shift"])
    assert_array_equal(activation(activation.init(6, extras={"shift": 2}), X), X + 2)


def test_custom_type_receives_key_and_source():
    def add_jitter(state, x):
        return state.source + jax.random.uniform(state.key, x.shape)

    activation = lj.pipeline(add_jitter, "ELMAN_CLAMP")
    _, ys = activation.scan(activation.init(6, key=jax.random.key(0), source=(10.0, 20.0)), X)
    assert len(np.unique(ys)) == X.size
    assert np.all((ys >= 30) & (ys <= 31))
    with pytest.raises(ValueError, match="add_jitter requires `key`"):
        activation.init(6)


def test_custom_type_receives_optional_source():
    activation = lj.pipeline(lambda state, x: x if state.source is None else x * state.source)
    assert_array_equal(activation(activation.init(6, source=2.0), X), 2 * X)
    assert_array_equal(activation.scan(activation.init(6), X, source=X)[1], X * X)


def test_fixed_size_custom_type_declares_needs():
    @lj.output_type(needs="source")
    def scale_source(state, x):
        return jnp.arange(6.0) * state.source

    activation = lj.pipeline(scale_source, "ELMAN_CLAMP")
    assert_array_equal(
        activation(activation.init(6, source=(X[0], X[1])), X[2]), np.arange(6) * X[0] + X[1]
    )


def test_pipelines_and_states_can_be_pickled():
    activation = lj.pipeline(softplus, accumulate_input, "OUT_INTEGR")
    state = activation.init(6, elbow=2, dt=0.5)
    restored_activation, restored_state = pickle.loads(pickle.dumps((activation, state)))
    assert restored_activation == activation
    assert_array_equal(restored_activation(restored_state, X), activation(state, X))


def test_state_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        lj.GroupState().gain = 2


@pytest.mark.parametrize("method", ["__call__", "step", "scan"])
def test_equal_pipelines_and_new_setting_values_do_not_recompile(method, compilations):
    x = jnp.ones((2, 7))
    values = [2, 3.0, np.float64(4), np.int32(5), jnp.asarray(6), jnp.asarray(7.0), jnp.float32(8)]
    settings = ["gain", "dt", "noise_range", "max_output", "init_output", "clamp_strength", "elbow"]
    key = jax.random.key(0)

    def call_method(value, type_specs):
        activation = lj.pipeline(softplus, accumulate_input, type_specs)
        state = activation.init(7, key=key, **dict.fromkeys(settings, value))
        getattr(activation, method)(state, x)
        getattr(activation, method)(state.replace(gain=value), x)

    call_method(1, "OUT_NOISE OUT_INTEGR WEAK_CLAMP OUT_CROPPED")
    assert compilations
    compilations.clear()
    for value in values:
        call_method(value, [lj.out_noise, "out_integr weak_clamp", lj.out_cropped])
    assert compilations == []


def test_single_type_and_step_each_compile_once(compilations):
    activation, x = lj.pipeline("LOGISTIC OUT_NOISE OUT_INTEGR"), jnp.ones(9)
    state = activation.init(9, key=jax.random.key(0))
    compilations.clear()
    for gain in 1, 2.0, np.float32(3):
        lj.logistic(lj.GroupState(gain=gain), x)
        state, _ = activation.step(state, x)
    assert len(compilations) == 2
