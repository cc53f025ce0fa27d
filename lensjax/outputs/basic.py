"""The eleven basic output types, which map a net input to an output."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lensjax.outputs.clamping import clamp_to_values
from lensjax.outputs.modifying import integrate
from lensjax.outputs.output_type import UNIT_RANGE, OutputKind, OutputRange, register_built_in
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import (
    find_first_argmax,
    get_array_module,
    get_unit_indices,
    mask_lesioned_units,
)
from lensjax.utils.types import AnyArray

_SIGNED_RANGE = OutputRange(min_output=-1.0, max_output=1.0)


@register_built_in(OutputKind.BASIC, OutputRange())
def linear(state: GroupState, x: Array) -> Array:
    """Apply the identity function: `y = x`.

    Args:
        state: The group's state. The formula has no settings.
        x: The net input, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.linear(lj.GroupState(), jnp.array([-1.0, 2.0])).tolist()
        [-1.0, 2.0]
    """
    return x


@register_built_in(OutputKind.BASIC, UNIT_RANGE)
def logistic(state: GroupState, x: Array) -> Array:
    """Apply the logistic function: `y = 1 / (1 + exp(-gain * x))`.

    Args:
        state: The group's state, with `gain`.
        x: The net input, `[..., unit]`.

    Returns:
        The output in [0, 1], `[..., unit]`.

    Examples:
        >>> lj.logistic(lj.GroupState(gain=2.0), jnp.array([0.0, 1e4])).tolist()
        [0.5, 1.0]
    """
    return jax.lax.logistic(compute_logistic_logits(state, x))


def compute_logistic_logits(state: GroupState, x: Array) -> Array:
    return jnp.multiply(state.gain, x)


@register_built_in(OutputKind.BASIC, _SIGNED_RANGE)
def ternary(state: GroupState, x: Array) -> Array:
    """Apply two logistic steps, which give plateaus at -1, 0 and 1.

    `y = logistic(x - ternary_shift) - logistic(-x - ternary_shift)`

    Args:
        state: The group's state, with `gain` and `ternary_shift`.
        x: The net input, `[..., unit]`.

    Returns:
        The output in [-1, 1], `[..., unit]`.

    Examples:
        >>> lj.ternary(lj.GroupState(), jnp.array([-1e4, 1e4])).tolist()
        [-1.0, 1.0]
    """
    shift = state.ternary_shift
    return logistic.formula(state, x - shift) - logistic.formula(state, -x - shift)


@register_built_in(OutputKind.BASIC, _SIGNED_RANGE)
def tanh(state: GroupState, x: Array) -> Array:
    """Apply the hyperbolic tangent: `y = tanh(gain * x)`.

    Args:
        state: The group's state, with `gain`.
        x: The net input, `[..., unit]`.

    Returns:
        The output in [-1, 1], `[..., unit]`.

    Examples:
        >>> lj.tanh(lj.GroupState(), jnp.array([-1e4, 0.0, 1e4])).tolist()
        [-1.0, 0.0, 1.0]
    """
    return jnp.tanh(state.gain * x)


@register_built_in(OutputKind.BASIC, OutputRange(min_output=0.0))
def exponential(state: GroupState, x: Array) -> Array:
    """Apply the exponential function: `y = exp(x)`. It overflows above 88 in float32.

    Args:
        state: The group's state. The formula has no settings.
        x: The net input, `[..., unit]`.

    Returns:
        The nonnegative output, `[..., unit]`.

    Examples:
        >>> lj.exponential(lj.GroupState(), jnp.array([0.0, 100.0])).tolist()
        [1.0, inf]
    """
    return jnp.exp(x)


@register_built_in(OutputKind.BASIC, UNIT_RANGE)
def gaussian(state: GroupState, x: Array) -> Array:
    """Apply a Gaussian function: `y = exp(-(gain * x) ** 2)`.

    Args:
        state: The group's state, with `gain`.
        x: The net input, `[..., unit]`.

    Returns:
        The output in [0, 1], `[..., unit]`.

    Examples:
        >>> lj.gaussian(lj.GroupState(), jnp.array([0.0, 100.0])).tolist()
        [1.0, 0.0]
    """
    return jnp.exp(-jnp.square(state.gain * x))


@register_built_in(
    OutputKind.BASIC,
    lambda size: OutputRange(min_output=0.0, max_output=1.0, init_output=1 / size),
    is_elementwise=False,
)
def soft_max(state: GroupState, x: Array) -> Array:
    """Apply the softmax function without overflow: `y = exp(x) / sum(exp(x))`.

    Args:
        state: The group's state. The sum omits lesioned units, and `gain` is ignored.
        x: The net input, `[..., unit]`.

    Returns:
        The output, `[..., unit]`, which sums to 1 over the units.

    Examples:
        >>> lj.soft_max(lj.GroupState(), jnp.array([1e4, 1e4])).tolist()
        [0.5, 0.5]
    """
    return jax.nn.softmax(x, where=state.alive)


@register_built_in(OutputKind.BASIC, UNIT_RANGE, needs=("num_columns",), is_elementwise=False)
def kohonen(state: GroupState, x: Array) -> Array:
    """Activate the neighborhood of the best matching unit, which has the minimum input.

    `y = 1 - x / max(x)` within a squared grid distance of `neighborhood`, and 0 elsewhere.

    The backward pass ignores the cotangent. It returns 1 within the neighborhood and 0 elsewhere,
    which moves the neighbors' weights toward the input pattern.

    Args:
        state: The group's state, with `num_columns`, `neighborhood` and `periodic_boundary`.
        x: The net input, `[..., unit]`, with the grid in row-major order.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> state = lj.GroupState(num_columns=2, neighborhood=1)
        >>> lj.kohonen(state, jnp.array([1.0, 2.0, 4.0, 3.0])).tolist()
        [0.75, 0.5, 0.0, 0.0]
    """
    detached_x = jax.lax.stop_gradient(x)
    best_index = find_first_argmax(mask_lesioned_units(state.alive, -detached_x, -jnp.inf))
    unit_indices = get_unit_indices(x[(slice(1),) * (x.ndim - 1)])
    distances = compute_grid_distances(
        unit_indices, best_index, x.shape[-1], state.num_columns or 1, state.periodic_boundary
    )
    is_neighbor = distances <= jnp.asarray(state.neighborhood, jnp.float32)
    max_input = mask_lesioned_units(state.alive, x, -jnp.inf).max(-1, keepdims=True)
    y = jnp.where(is_neighbor, 1 - x / jnp.where(max_input == 0, jnp.inf, max_input), 0)
    return _attach_neighborhood_derivative(x, y, is_neighbor)


def compute_grid_distances(
    indices_a: ArrayLike, indices_b: ArrayLike, size: int, num_columns: int, periodic_boundary: bool
) -> AnyArray:
    """Compute the squared Euclidean distances between units on a row-major grid.

    Args:
        indices_a: Unit indices, of any shape.
        indices_b: Unit indices that broadcast with `indices_a`.
        size: The number of units in the grid.
        num_columns: The width of the grid. It must divide `size`.
        periodic_boundary: Whether both axes wrap around.

    Returns:
        `row_offset ** 2 + column_offset ** 2` in float32, with the broadcast shape of the indices.
        It is a NumPy array unless an index is traced.

    Examples:
        >>> compute_grid_distances(np.arange(6), 0, 6, 3, periodic_boundary=False).tolist()
        [0.0, 1.0, 4.0, 1.0, 2.0, 5.0]
    """
    if size % num_columns:
        raise ValueError(f"`num_columns` ({num_columns}) must divide the group's {size} units.")
    xp = get_array_module(indices_a, indices_b)
    coordinates_a = xp.divmod(xp.asarray(indices_a, xp.int32), num_columns)
    coordinates_b = xp.divmod(xp.asarray(indices_b, xp.int32), num_columns)
    grid_shape = (size // num_columns, num_columns)
    distances = xp.zeros((), xp.float32)
    for coordinate_a, coordinate_b, extent in zip(
        coordinates_a, coordinates_b, grid_shape, strict=True
    ):
        offset = xp.abs(coordinate_a.astype(xp.float32) - coordinate_b.astype(xp.float32))
        if periodic_boundary:
            offset = xp.minimum(offset, extent - offset)
        distances = distances + xp.square(offset)
    return distances


@jax.custom_vjp
def _attach_neighborhood_derivative(x: Array, y: Array, is_neighbor: Array) -> Array:
    """Return `y`. The cotangent of `x` is `is_neighbor`, regardless of the cotangent of `y`."""
    return y


_attach_neighborhood_derivative.defvjp(
    lambda x, y, is_neighbor: (y, is_neighbor),
    lambda is_neighbor, cotangent: (is_neighbor.astype(cotangent.dtype), None, None),
)


@register_built_in(OutputKind.BASIC, UNIT_RANGE, has_memory=True)
def out_boltz(state: GroupState, x: Array) -> Array:
    """Update the units of a Boltzmann machine.

    `y` is `external_input` where that is present. Otherwise it is `target` where that is present
    in the grace period. Otherwise `y = previous + dt * (logistic(x) - previous)`.

    Args:
        state: The group's state, with `external_input`, `target`, `in_grace_period`, `previous`,
            `dt` and `gain`.
        x: The net input, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> state = lj.GroupState(target=[1.0, jnp.nan], in_grace_period=True)
        >>> lj.out_boltz(state, jnp.zeros(2)).tolist()
        [1.0, 0.5]
    """
    y = integrate(state, logistic.formula(state, x))
    y = clamp_to_values(y, jnp.where(state.in_grace_period, jnp.asarray(state.target), jnp.nan))
    return clamp_to_values(y, state.external_input)


@register_built_in(OutputKind.BASIC, OutputRange(), needs=("source",))
def out_copy(state: GroupState, x: Array) -> Array:
    """Copy another group's values: `y = source`, with NaN replaced by 0.

    No derivative is propagated to `source` or `x`.

    Args:
        state: The group's state, with `source`.
        x: The net input, `[..., unit]`. Only its shape and dtype are used.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.out_copy(lj.GroupState(source=jnp.array([jnp.nan, 2.0])), jnp.ones(2)).tolist()
        [0.0, 2.0]
    """
    return jax.lax.stop_gradient(clamp_to_values(jnp.zeros_like(x), state.source))


@register_built_in(OutputKind.BASIC, OutputRange(min_output=-0.2, max_output=1.0), has_memory=True)
def interact_integr(state: GroupState, x: Array) -> Array:
    """Apply the interactive-activation update, clipped to `[0, max_output]`.

    `y = previous + dt * (x * distance - (previous - init_output))`, where `distance` is
    `max_output - previous` if `x > 0`, and otherwise `previous - min_output`.

    Args:
        state: The group's state, with `previous`, `dt` and the three range fields.
        x: The net input, `[..., unit]`.

    Returns:
        The output in `[0, max_output]`, `[..., unit]`.

    Examples:
        >>> lj.interact_integr(lj.GroupState(dt=0.5), jnp.array([-1.0, 1.0])).tolist()
        [0.0, 0.5]
    """
    previous, init_output = jnp.asarray(state.previous), jnp.asarray(state.init_output)
    min_output, max_output = jnp.asarray(state.min_output), jnp.asarray(state.max_output)
    distance_to_bound = jnp.where(x > 0, max_output - previous, previous - min_output)
    y = integrate(state, init_output + x * distance_to_bound)
    return jnp.where(y < 0, 0, jnp.where(y > max_output, max_output, y))
