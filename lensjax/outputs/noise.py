"""The two modifying output types that add noise, to the output and to its derivative."""

import functools
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.outputs.output_type import OutputKind, register_built_in
from lensjax.outputs.state import GroupState, NoiseKind
from lensjax.utils.arrays import upcast_to_float32
from lensjax.utils.derivatives import apply_straight_through


@register_built_in(OutputKind.MODIFYING, needs=("key",), is_elementwise=False)
def out_noise(state: GroupState, x: Array) -> Array:
    """Apply additive noise, `y = x + r`, or multiplicative noise, `y = x * (1 + r)`.

    `r` is Gaussian with standard deviation `noise_range`, or uniform between `-noise_range` and
    `noise_range`. The backward pass propagates the cotangent to `x` unchanged.

    Args:
        state: The group's state, with `key`, `noise` and `noise_range`.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`.

    Examples:
        >>> state = lj.GroupState(key=jax.random.key(0), noise="additive_uniform", noise_range=0.2)
        >>> bool(jnp.abs(lj.out_noise(state, jnp.zeros(100))).max() <= 0.2)
        True
    """
    add_noise = functools.partial(_apply_noise, NoiseKind(state.noise))
    return apply_straight_through(add_noise, x, _sample_noise(state, x))


@register_built_in(OutputKind.MODIFYING, needs=("key",), is_elementwise=False)
def out_deriv_noise(state: GroupState, x: Array) -> Array:
    """Return `x`, and apply the noise of `out_noise` to the cotangent in the backward pass.

    Args:
        state: The group's state, with `key`, `noise` and `noise_range`.
        x: The preceding stage's output, `[..., unit]`.

    Returns:
        The output, `[..., unit]`, which equals `x`.

    Examples:
        >>> state = lj.GroupState(key=jax.random.key(0))
        >>> y, derivative = jax.value_and_grad(lambda x: lj.out_deriv_noise(state, x))(2.0)
        >>> float(y), bool(derivative != 1)
        (2.0, True)
    """
    return _apply_noise_to_cotangent(NoiseKind(state.noise), x, _sample_noise(state, x))


def _sample_noise(state: GroupState, x: Array) -> Array:
    """Sample `r`, with the shape and dtype of `x`."""
    key, dtype = cast(Array, state.key), upcast_to_float32(x).dtype
    if NoiseKind(state.noise).is_gaussian:
        samples = jax.random.normal(key, x.shape, dtype)
    else:
        samples = jax.random.uniform(key, x.shape, dtype, minval=-1, maxval=1)
    return jnp.asarray(state.noise_range) * jnp.asarray(samples, x.dtype)


def _apply_noise(kind: NoiseKind, values: Array, samples: Array) -> Array:
    return values + samples if kind.is_additive else values * (1 + samples)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_noise_to_cotangent(kind: NoiseKind, x: Array, samples: Array) -> Array:
    return x


_apply_noise_to_cotangent.defvjp(
    lambda kind, x, samples: (x, samples),
    lambda kind, samples, cotangent: (_apply_noise(kind, cotangent, samples), None),
)
