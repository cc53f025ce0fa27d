"""Loops that can end early and remain efficient under `jax.vmap`.

`equinox.internal` has equivalents of `reduce_max_unbatched` and `scan_while`. They are not public,
and would add a dependency.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.utils.types import PyTree


@jax.custom_batching.custom_vmap
def reduce_max_unbatched(values: Array) -> Array:
    """Return the maximum of `values` over all axes, including `vmap` axes.

    The result is unbatched, so `while_loop` does not select over its carry on each iteration.
    The loop's body must therefore leave finished elements unchanged.
    """
    return values.max()


@reduce_max_unbatched.def_vmap
def _reduce_max_batched(axis_size: int, is_batched: object, values: Array) -> tuple[Array, bool]:
    return reduce_max_unbatched(values), False


def scan_while[Carry, Output](
    step_fn: Callable[[Array, Carry], tuple[Carry, Output]],
    carry: Carry,
    length: int,
    is_active_fn: Callable[[Array, Carry], Array],
) -> tuple[Carry, Output]:
    """Scan `step_fn(index, carry)` over `range(length)` while any of `is_active_fn` is true.

    Returns the final carry and the stacked outputs, with zeros for iterations that did not run.
    """
    first_index = jnp.int32(0)
    if length == 1:
        carry, output = step_fn(first_index, carry)
        return carry, jax.tree.map(lambda leaf: leaf[None], output)
    step_fn = jax.jit(step_fn, inline=True)  # eval_shape and while_loop then share one trace.
    outputs = allocate_zeros(jax.eval_shape(step_fn, first_index, carry)[1], length)

    def should_continue(loop_state: tuple[Array, Carry, Output]) -> Array:
        index, carry, _ = loop_state
        return (index < length) & reduce_max_unbatched(is_active_fn(index, carry))

    def run_iteration(loop_state: tuple[Array, Carry, Output]) -> tuple[Array, Carry, Output]:
        index, carry, outputs = loop_state
        carry, output = step_fn(index, carry)
        return index + 1, carry, write_index(outputs, index, output)

    _, carry, outputs = jax.lax.while_loop(
        should_continue, run_iteration, (first_index, carry, outputs)
    )
    return carry, outputs


def allocate_zeros(tree: PyTree, *leading_shape: int) -> PyTree:
    """Return zeros with the dtype of each leaf, and its shape after `leading_shape`."""
    return jax.tree.map(lambda leaf: jnp.zeros((*leading_shape, *leaf.shape), leaf.dtype), tree)


def concatenate_trees[T](*trees: T) -> T:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def read_index[T](buffers: T, index: Array) -> T:
    """Return `buffer[index]` for each leaf."""
    return jax.tree.map(
        lambda buffer: jax.lax.dynamic_index_in_dim(
            buffer, index, keepdims=False, allow_negative_indices=False
        ),
        buffers,
    )


def write_index[T](buffers: T, index: Array, values: T) -> T:
    """Return `buffer.at[index].set(value)` for each leaf."""
    return jax.tree.map(
        lambda buffer, value: jax.lax.dynamic_update_index_in_dim(
            buffer, value, index, 0, allow_negative_indices=False
        ),
        buffers,
        values,
    )


def select_rows[T](condition: Array, on_true: T, on_false: T) -> T:
    """Apply `jnp.where` to each leaf. `condition` has the leading axes of the leaves."""

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        if true_leaf is false_leaf:
            return false_leaf
        trailing_axes = range(condition.ndim, true_leaf.ndim)
        return jnp.where(jnp.expand_dims(condition, trailing_axes), true_leaf, false_leaf)

    return jax.tree.map(select_leaf, on_true, on_false)
