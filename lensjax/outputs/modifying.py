"""The four deterministic modifying output types."""

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.outputs.output_type import UNIT_RANGE, OutputKind, register_built_in
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import (
    find_first_argmax,
    get_unit_indices,
    mask_lesioned_units,
)
from lensjax.utils.derivatives import clip_straight_through


def integrate(state: GroupState, x: Array) -> Array:
    """Compute one Euler step of a leaky integrator: `previous + dt * (x - previous)`.

    Args:
        state: A state that is aligned with `x`, with `previous` and `dt`.
        x: The value that the integrator converges to, `[..., unit]`.

    Returns:
        The integrator's next value, `[..., unit]`.

    Examples:
        >>> integrate(lj.GroupState(previous=jnp.zeros(2), dt=0.25), jnp.ones(2)).tolist()
        [0.25, 0.25]
    """
    previous = jnp.asarray(state.previous)
    return previous + state.dt * (x - previous)


@register_built_in(OutputKind.MODIFYING, has_memory=True)
def out_integr(state: GroupState, x: Array) -> Array:
    """Integrate the output over ticks: `y = previous + dt * (x - previous)`.

    Args:
        state: The group's state, with `previous` and `dt`.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.out_integr(lj.GroupState(previous=1.0, dt=0.25), jnp.zeros(2)).tolist()
        [0.75, 0.75]
    """
    return integrate(state, x)


@register_built_in(OutputKind.MODIFYING, UNIT_RANGE, is_elementwise=False)
def out_norm(state: GroupState, x: Array) -> Array:
    """Normalize the outputs: `y = x / sum(x)`, or `y = x` if the sum is 0.

    Args:
        state: The group's state. The sum omits lesioned units.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.out_norm(lj.GroupState(), jnp.array([1.0, 3.0])).tolist()
        [0.25, 0.75]
    """
    total = x.sum(-1, keepdims=True)
    return _divide_by_total(x, jnp.where(total == 0, 1, total))


@jax.custom_jvp
def _divide_by_total(x: Array, total: Array) -> Array:
    return x / total


@_divide_by_total.defjvp
def _divide_by_total_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # JAX's default rule squares the divisor, which underflows for `total` below 1e-19.
    (x, total), (x_tangent, total_tangent) = primals, tangents
    y = _divide_by_total(x, total)
    return y, (x_tangent - y * total_tangent) / total


@register_built_in(OutputKind.MODIFYING)
def out_cropped(state: GroupState, x: Array) -> Array:
    """Clip the outputs: `y = clip(x, min_output, max_output)`.

    The backward pass propagates the cotangent to `x` unchanged.

    Args:
        state: The group's state, with `min_output`, `max_output` or both.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.out_cropped(lj.GroupState(min_output=0), jnp.array([-2.0, 9.0])).tolist()
        [0.0, 9.0]
    """
    if state.min_output is None and state.max_output is None:
        raise ValueError(
            "OUT_CROPPED requires a bound, but `min_output` and `max_output` are None. "
            "Pass min_output=, max_output= or both."
        )
    return clip_straight_through(x, state.min_output, state.max_output)


@register_built_in(OutputKind.MODIFYING, needs=("min_output",), is_elementwise=False)
def out_winner(state: GroupState, x: Array) -> Array:
    """Apply winner-take-all: set every output except the first maximum to `min_output`.

    A maximum below `min_output` also becomes `min_output`. The backward pass propagates the
    cotangent to every unit of `x` unchanged.

    Args:
        state: The group's state, with `min_output`. Lesioned units are excluded from the maximum.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.out_winner(lj.GroupState(min_output=0), jnp.array([0.25, 0.5, 0.5])).tolist()
        [0.0, 0.5, 0.0]
    """
    min_output = jnp.broadcast_to(jnp.asarray(state.min_output), x.shape)
    candidates = mask_lesioned_units(state.alive, jax.lax.stop_gradient(x), -jnp.inf)
    is_winner = (get_unit_indices(x) == find_first_argmax(candidates)) & (x > min_output)
    return _keep_winner(x, is_winner | jnp.isnan(x), min_output)


@jax.custom_vjp
def _keep_winner(x: Array, is_selected: Array, min_output: Array) -> Array:
    """Return `x` where `is_selected`, else `min_output`. All of `x` receives the cotangent."""
    return jnp.where(is_selected, x, min_output)


_keep_winner.defvjp(
    lambda x, is_selected, min_output: (jnp.where(is_selected, x, min_output), is_selected),
    lambda is_selected, cotangent: (cotangent, None, jnp.where(is_selected, 0, cotangent)),
)
