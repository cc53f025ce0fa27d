"""The forward and backward passes of the 21 output types, against reference formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj
from lensjax.outputs.basic import compute_grid_distances
from lensjax.outputs.output_type import BUILT_IN_TYPES
from tests.outputs import reference
from tests.outputs.reference import ALL_SETTINGS, COTANGENT, FORMULAS, NAN, SETTINGS, X

parametrize_types = pytest.mark.parametrize("name", FORMULAS)


def make_state(**overrides):
    return lj.GroupState(key=jax.random.key(0), **ALL_SETTINGS | overrides)


def compute_value_and_vjp(name, x, settings, **constant_fields):
    """Return the output, and the cotangents of `x` and `settings`."""

    def apply_type(x, settings):
        return getattr(lj, name)(make_state(**settings, **constant_fields), x)

    y, vjp_fn = jax.vjp(apply_type, x, settings)
    return y, *vjp_fn(jnp.broadcast_to(jnp.asarray(COTANGENT, y.dtype), y.shape))


def test_reference_formulas_cover_all_21_types():
    assert {name.upper() for name in FORMULAS} == set(BUILT_IN_TYPES)
    assert len(BUILT_IN_TYPES) == 21


@parametrize_types
def test_output_and_cotangents_match_reference(name):
    settings = {setting: value for setting, value in SETTINGS.items() if setting != "noise_range"}
    with jax.enable_x64():
        y, x_cotangent, setting_cotangents = jax.jit(compute_value_and_vjp, static_argnums=0)(
            name, X, settings
        )
    assert_allclose(y, reference.compute_output(name), rtol=1e-13, atol=1e-15)
    assert_allclose(x_cotangent, reference.compute_input_cotangent(name), rtol=1e-6, atol=1e-6)
    for setting, actual in setting_cotangents.items():
        assert_allclose(
            actual, reference.compute_setting_cotangent(name, setting), atol=1e-7, err_msg=setting
        )


@pytest.mark.slow
def test_second_derivatives_equal_finite_differences_of_gradient():
    """A passed-through derivative makes the Jacobian of the gradient differ from the Hessian."""
    direction = np.cos(np.arange(X.size)).reshape(X.shape)

    def compute_gradients(x):
        def compute_loss(x, name):
            return jnp.sin(getattr(lj, name)(make_state(noise_range=0.1), x)).sum()

        return {name: jax.grad(compute_loss)(x, name) for name in FORMULAS}

    with jax.enable_x64():
        differentiate = jax.jit(lambda x: jax.jvp(compute_gradients, (x,), (direction,)))
        results = [differentiate(X + step * direction) for step in (0, 1e-6, -1e-6)]
        (_, actual), (upper, _), (lower, _) = jax.device_get(results)
    for name in FORMULAS:
        expected = (upper[name] - lower[name]) / 2e-6
        assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
def test_low_precision_dtypes_match_reference(dtype):
    compiled_fn = jax.jit(lambda x: {name: compute_value_and_vjp(name, x, {}) for name in FORMULAS})
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    for name, (y, x_cotangent, _) in compiled_fn(jnp.asarray(X, dtype)).items():
        for actual, expected in (
            (y, reference.compute_output(name)),
            (x_cotangent, reference.compute_input_cotangent(name)),
        ):
            scale = max(1, np.abs(expected).max())
            assert_allclose(
                np.asarray(actual, float), expected, atol=tolerance * scale, err_msg=name
            )


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_input_dtype_is_preserved_with_float64_settings(dtype):
    with jax.enable_x64():
        x = jax.ShapeDtypeStruct(X.shape, dtype)
        results = jax.eval_shape(
            lambda x: {name: compute_value_and_vjp(name, x, {}) for name in FORMULAS}, x
        )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {dtype}


def test_integer_list_is_converted_to_floats():
    y = lj.linear(lj.GroupState(), [1, 2])
    assert y.dtype == jnp.float32
    assert y.tolist() == [1, 2]


@parametrize_types
def test_results_are_finite_for_extreme_inputs_and_absent_patterns(name):
    magnitudes = np.array([0, 1e-30, 1e-3, 1, 20, 80, 104, 1e4])
    values = np.concatenate([-magnitudes, magnitudes])
    random_rows = np.random.default_rng(0).choice(values, (200, 6))
    x = np.concatenate([np.tile(values[:, None], 6), random_rows]).astype(np.float32)
    x = np.minimum(x, 80) if name == "exponential" else x
    compiled_fn = jax.jit(compute_value_and_vjp, static_argnums=0)
    absent_patterns = dict.fromkeys(["external_input", "target"], np.full(6, NAN))
    for settings in SETTINGS, SETTINGS | absent_patterns:
        assert all(
            np.isfinite(leaf).all() for leaf in jax.tree.leaves(compiled_fn(name, x, settings))
        )


TRANSFORMS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "grad": lambda function: jax.grad(lambda x: (function(x) @ jnp.asarray(COTANGENT)).sum()),
    "scan": lambda function: lambda xs: jax.lax.scan(lambda _, x: (None, function(x)), None, xs)[1],
}
# Each order lists the innermost transformation first.
TRANSFORM_ORDERS = [
    ("jit", "vmap", "grad", "scan"),
    ("jit", "vmap", "scan", "grad"),
    ("vmap", "grad", "jit", "scan"),
    ("grad", "scan", "vmap", "jit"),
    ("scan", "jit", "grad", "vmap"),
    ("scan", "grad", "vmap", "jit"),
]


def test_transform_orders_cover_every_adjacent_pair():
    assert all(sorted(order) == sorted(TRANSFORMS) for order in TRANSFORM_ORDERS)
    adjacent_pairs = {pair for order in TRANSFORM_ORDERS for pair in itertools.pairwise(order)}
    assert adjacent_pairs == set(itertools.permutations(TRANSFORMS, 2))


@pytest.mark.parametrize("order", TRANSFORM_ORDERS, ids="-".join)
@pytest.mark.slow
def test_nested_transformations_match_reference(order):
    # Distinct weights prevent the errors of two types from canceling.
    weights = {name: 1 + index / 8 for index, name in enumerate(FORMULAS)}
    state = make_state()

    def sum_outputs(x):
        return sum(weight * getattr(lj, name)(state, x) for name, weight in weights.items())

    function = sum_outputs
    for transform in order:
        function = TRANSFORMS[transform](function)
    backward_weights = weights | {"kohonen": 1}
    expected = sum(
        weight * reference.compute_input_cotangent(name)
        for name, weight in backward_weights.items()
    )
    actual = function(jnp.asarray([X, X[::-1]]))
    assert_allclose(actual, [expected, expected[::-1]], rtol=1e-5, atol=1e-5)


def test_forward_mode_supports_exactly_the_documented_types():
    def supports_jvp(name):
        x = jnp.asarray(X)
        try:
            jax.eval_shape(lambda: jax.jacfwd(lambda x: getattr(lj, name)(make_state(), x))(x))
        except TypeError:
            return False
        return True

    assert set(filter(supports_jvp, FORMULAS)) == {
        *("linear", "logistic", "ternary", "tanh", "exponential", "gaussian", "soft_max"),
        *("out_copy", "interact_integr", "out_integr", "out_norm", "out_noise", "out_cropped"),
    }


def test_lesioned_units_output_zero_and_are_excluded_from_reductions():
    alive = np.array([True, False, True, True, False, True])
    x = jnp.asarray(np.where(alive, X, NAN))
    compiled_fn = jax.jit(
        lambda x: {name: compute_value_and_vjp(name, x, {}, alive=alive) for name in FORMULAS}
    )
    results = jax.device_get(compiled_fn(x))
    for name, (y, x_cotangent, _) in results.items():
        assert not y[:, ~alive].any() and not x_cotangent[:, ~alive].any(), name
        assert np.isfinite(y).all() and np.isfinite(x_cotangent).all(), name
    for name in "soft_max", "out_norm", "out_winner":
        assert_allclose(
            results[name][0][:, alive], reference.compute_output(name, X[:, alive]), rtol=1e-6
        )


def test_lesioned_unit_is_never_selected_as_winner():
    state = lj.GroupState(alive=[0, 1, 1], min_output=-9, num_columns=3, neighborhood=0)
    assert lj.out_winner(state, [5.0, -2.0, -1.0]).tolist() == [0, -9, -1]
    assert lj.kohonen(state, [0.0, 4.0, 1.0]).tolist() == [0, 0, 0.75]


def test_defaults_match_lens():
    state, x = lj.GroupState(external_input=[1.0, NAN]), np.array([0.25, 4.0])
    assert_allclose(lj.logistic(state, x), reference.compute_sigmoid(x), rtol=1e-6)
    expected = reference.compute_sigmoid(x - 5) - reference.compute_sigmoid(-x - 5)
    assert_allclose(lj.ternary(state, x), expected, atol=1e-7)
    assert lj.weak_clamp(state, x).tolist() == [0.625, 4]
    assert lj.out_integr(state, x).tolist() == [0.25, 4]
    assert lj.bias_clamp(state, x).tolist() == [1, 1]
    assert (state.neighborhood, state.noise_range) == (4, np.float32(0.1))


@pytest.mark.parametrize("name", ["hard_clamp", "weak_clamp"])
def test_clamp_without_external_input_is_identity(name):
    assert_array_equal(getattr(lj, name)(lj.GroupState(), X), X)


def test_boltzmann_units_ignore_targets_after_grace_period():
    y = lj.out_boltz(make_state(in_grace_period=False), X)
    assert_allclose(y, reference.compute_output("out_boltz", in_grace_period=False), rtol=1e-6)


def test_out_copy_replaces_nan_with_zero():
    assert lj.out_copy(lj.GroupState(source=[NAN, 2.0]), jnp.ones(2)).tolist() == [0, 2]


def test_out_norm_is_identity_for_zero_sum():
    x = jnp.array([1.0, -1.0, 2.0, -2.0, 0.0, 0.0])
    y, x_cotangent, _ = compute_value_and_vjp("out_norm", x, {})
    assert_array_equal(y, x)
    assert_array_equal(x_cotangent, COTANGENT)


def test_out_cropped_accepts_single_bound():
    assert lj.out_cropped(lj.GroupState(min_output=0), [-2.0, 9.0]).tolist() == [0, 9]
    assert lj.out_cropped(lj.GroupState(max_output=0), [-2.0, 9.0]).tolist() == [-2, 0]


def test_out_winner_selects_first_maximum_above_min_output():
    x = [[1.0, 3.0, 3.0], [-2.0, -1.0, -3.0], [1.0, NAN, 0.0]]
    y = lj.out_winner(lj.GroupState(min_output=0.5), x)
    assert y[:2].tolist() == [[0.5, 3, 0.5], [0.5, 0.5, 0.5]]
    assert np.isnan(y[2, 1])


def test_bfloat16_distinguishes_unit_indices_above_256():
    x = jnp.zeros(1000, jnp.bfloat16).at[777].set(1)
    state = lj.GroupState(min_output=0, num_columns=1000, neighborhood=0)
    assert np.flatnonzero(lj.out_winner(state, x)).tolist() == [777]
    assert np.flatnonzero(lj.kohonen(state, 1 - x)).tolist() == [777]


@pytest.mark.parametrize(
    ("periodic_boundary", "grid_pattern"),
    [(False, "###.. ##... #.... ....."), (True, "##### ##..# #.... ##..#")],
)
def test_kohonen_neighborhood_is_squared_distance_from_first_minimum(
    periodic_boundary, grid_pattern
):
    state = lj.GroupState(num_columns=5, periodic_boundary=periodic_boundary)
    is_neighbor = [symbol == "#" for symbol in grid_pattern.replace(" ", "")]
    # If every input is 0, unit 0 is the best match and its neighbors output 1.
    y, vjp_fn = jax.vjp(lambda x: lj.kohonen(state, x), jnp.zeros(20))
    assert_array_equal(y, is_neighbor)
    assert_array_equal(vjp_fn(jnp.zeros(20))[0], is_neighbor)


@pytest.mark.parametrize(
    ("periodic_boundary", "expected"), [(False, [0, 16, 9, 25, 4]), (True, [0, 1, 1, 2, 4])]
)
def test_grid_distances_accept_host_and_traced_indices(periodic_boundary, expected, compilations):
    indices_a, indices_b = np.array([0, 4, 15, 0, 7]), np.array([0, 0, 0, 19, 17])
    distances = compute_grid_distances(indices_a, indices_b, 20, 5, periodic_boundary)
    assert isinstance(distances, np.ndarray)
    assert distances.tolist() == expected
    assert compilations == []
    compiled_fn = jax.jit(compute_grid_distances, static_argnums=(2, 3, 4))
    assert compiled_fn(indices_a, indices_b, 20, 5, periodic_boundary).tolist() == expected
