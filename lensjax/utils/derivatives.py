"""Operations that redefine a first derivative.

`jax.lax.stop_gradient` also hides a dependency from every outer derivative, which makes a second
derivative, or a gradient through training, silently wrong. An outer derivative sees the true
function in the operations here.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.utils.types import PyTree


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply_straight_through(
    function: Callable[[Array, PyTree], Array], x: Array, settings: PyTree
) -> Array:
    """Return `function(x, settings)`, with a derivative of 1 by `x`. Others are true."""
    return function(x, settings)


@apply_straight_through.defjvp
def _apply_straight_through_jvp(
    function: Callable[[Array, PyTree], Array],
    primals: tuple[Array, PyTree],
    tangents: tuple[Array, PyTree],
) -> tuple[Array, Array]:
    (x, settings), (x_tangent, settings_tangent) = primals, tangents
    y, y_tangent = jax.jvp(functools.partial(function, x), (settings,), (settings_tangent,))
    return y, y_tangent + x_tangent


def clip_straight_through(x: Array, minimum: PyTree, maximum: PyTree) -> Array:
    """Clip `x` to the bounds, either of which may be None, with a derivative of 1 by `x`."""
    return apply_straight_through(lambda x, bounds: jnp.clip(x, *bounds), x, (minimum, maximum))


@jax.custom_jvp
def stop_first_derivative(x: Array) -> Array:
    """Return `x`, which the innermost derivative treats as a constant."""
    return x


stop_first_derivative.defjvp(lambda primals, tangents: (primals[0], jnp.zeros_like(primals[0])))


@jax.custom_jvp
def substitute_value(value: Array, expression: Array) -> Array:
    """Return `value` with the derivative of `expression` added. XLA never computes the latter."""
    return value


substitute_value.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


def forbid_second_derivative[T](tree: T, message: str) -> T:
    """Return `tree`. Differentiating a derivative through it raises `ValueError(message)`."""
    leaves, structure = jax.tree.flatten(tree)
    floats = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)}
    guarded = _allow_one_derivative(message, floats)
    return jax.tree.unflatten(structure, [guarded.get(i, x) for i, x in enumerate(leaves)])


def _raise_on_derivative(message: str, primals: PyTree, tangents: PyTree) -> NoReturn:
    raise ValueError(message)


_allow_no_derivative = jax.custom_jvp(lambda message, tree: tree, nondiff_argnums=(0,))
_allow_no_derivative.defjvp(_raise_on_derivative, symbolic_zeros=True)
_allow_one_derivative = jax.custom_jvp(lambda message, tree: tree, nondiff_argnums=(0,))
_allow_one_derivative.defjvp(
    lambda message, primals, tangents: (_allow_no_derivative(message, *primals), *tangents),
    symbolic_zeros=True,
)
