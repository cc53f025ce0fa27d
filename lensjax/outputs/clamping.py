"""The four clamping output types, which set or shift an output with external values."""

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.outputs.output_type import UNIT_RANGE, OutputKind, OutputRange, register_built_in
from lensjax.outputs.state import GroupState


@jax.custom_vjp
def clamp_to_values(x: Array, values: Array) -> Array:
    """Select `values` where they are not NaN, and `x` elsewhere.

    The cotangent of each unit is propagated only to the selected argument.

    Args:
        x: The unclamped values, `[..., unit]`.
        values: The clamped values, with the shape of `x`. NaN marks an absent value.

    Returns:
        An array with the shape of `x`.

    Examples:
        >>> clamp_to_values(jnp.zeros(2), jnp.array([1.0, jnp.nan])).tolist()
        [1.0, 0.0]
    """
    return jnp.where(jnp.isnan(values), x, values)


clamp_to_values.defvjp(
    lambda x, values: (clamp_to_values.fun(x, values), jnp.isnan(values)),
    lambda is_absent, cotangent: (
        jnp.where(is_absent, cotangent, 0),
        jnp.where(is_absent, 0, cotangent),
    ),
)


@jax.custom_vjp
def _add_source(x: Array, source: Array) -> Array:
    return x + source


_add_source.defvjp(
    lambda x, source: (x + source, None), lambda _, cotangent: (cotangent, cotangent)
)


@register_built_in(OutputKind.CLAMPING, UNIT_RANGE)
def hard_clamp(state: GroupState, x: Array) -> Array:
    """Replace `x` with the external input where that is present.

    Clamped units propagate no derivative to `x`.

    Args:
        state: The group's state, with `external_input`.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> state = lj.GroupState(external_input=jnp.array([1.0, jnp.nan, 0.0]))
        >>> lj.hard_clamp(state, jnp.full(3, 0.5)).tolist()
        [1.0, 0.5, 0.0]
    """
    return clamp_to_values(x, state.external_input)


@register_built_in(
    OutputKind.CLAMPING, OutputRange(min_output=0.0, max_output=1.0, init_output=1.0)
)
def bias_clamp(state: GroupState, x: Array) -> Array:
    """Output a constant: `y = init_output`.

    Args:
        state: The group's state, with `init_output`, whose default is 1.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.bias_clamp(lj.GroupState(), jnp.zeros(2)).tolist()
        [1.0, 1.0]
    """
    return clamp_to_values(x, jnp.broadcast_to(jnp.asarray(state.init_output), x.shape))


@register_built_in(OutputKind.CLAMPING, needs=("source",))
def elman_clamp(state: GroupState, x: Array) -> Array:
    """Add another group's values: `y = x + source`. The derivative is propagated to both.

    Args:
        state: The group's state, with `source`.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.elman_clamp(lj.GroupState(source=jnp.array([1.0, 2.0])), jnp.ones(2)).tolist()
        [2.0, 3.0]
    """
    return _add_source(x, state.source)


@register_built_in(OutputKind.CLAMPING, UNIT_RANGE)
def weak_clamp(state: GroupState, x: Array) -> Array:
    """Interpolate between `x` and the external input where that is present.

    `y = x + clamp_strength * (external_input - x)`

    Args:
        state: The group's state, with `external_input` and `clamp_strength`.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> lj.weak_clamp(lj.GroupState(external_input=[1.0, jnp.nan]), jnp.zeros(2)).tolist()
        [0.5, 0.0]
    """
    return x + state.clamp_strength * (clamp_to_values(x, state.external_input) - x)
