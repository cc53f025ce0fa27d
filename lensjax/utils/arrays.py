"""Array helpers that the formulas and the engine share."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lensjax.utils.types import AnyArray, PyTree
from lensjax.utils.validation import is_key, is_traced


def get_default_float() -> np.dtype:
    """Return float32, or float64 if JAX's 64-bit mode is enabled."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def to_float_array(x: ArrayLike) -> Array:
    """Convert `x` to a JAX array. A floating-point dtype is preserved."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(get_default_float())


def to_default_float(value: object) -> AnyArray:
    """Convert `2`, `2.0` and arrays to one dtype, so that `jax.jit` compiles once for all."""
    if isinstance(value, jax.Array):
        is_converted = value.dtype == get_default_float() and not jax.typeof(value).weak_type
        if is_converted or is_key(value):
            return value
        if isinstance(value, jax.core.Tracer):
            return jax.lax.convert_element_type(value, get_default_float())
    if np.ma.is_masked(value):
        raise ValueError("Got a masked array, whose mask would be ignored. Fill it with `.filled`.")
    return np.array(value, get_default_float())


def cast_float_leaves[T](tree: T) -> T:
    """Cast the floating-point leaves to the default float.

    Patterns are stored in float32, and a model may predate a switch to 64-bit mode.
    """

    def cast_leaf(leaf: Array) -> Array:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(get_default_float()) if is_float else leaf

    return jax.tree.map(cast_leaf, tree)


def upcast_to_float32(x: Array) -> Array:
    """Return `x` in at least float32, because half precision degrades sums and random draws."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def to_host(leaf: AnyArray) -> AnyArray:
    """Return a NumPy view of a concrete array, which can be indexed without a compilation."""
    return leaf if is_key(leaf) else get_array_module(leaf).asarray(leaf)


def get_array_module(*trees: PyTree) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy, which compiles nothing."""
    return jnp if is_traced(trees) else np


def get_unit_indices(x: Array) -> Array:
    """Return each unit's index, in the shape of `x`."""
    return jax.lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)


def find_first_argmax(x: Array) -> Array:
    """Return `[..., 1]`. Comparing with `x.max()` would fail if XLA rounded `x` in two ways."""
    return jnp.argmax(x, -1, keepdims=True).astype(jnp.int32)


def mask_lesioned_units(alive: ArrayLike | None, values: Array, fill_value: float = 0) -> Array:
    """Replace the values of units where `alive` is false. None means that all are alive."""
    return values if alive is None else jnp.where(alive, values, fill_value)


def add_compensated(
    total: AnyArray, compensation: AnyArray, values: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the next total and compensation of a Kahan sum, whose value is their difference."""
    corrected_values = values - compensation
    next_total = total + corrected_values
    return next_total, (next_total - total) - corrected_values


def compute_slices[K](sizes: Mapping[K, int]) -> dict[K, slice]:
    """Return the slice that each part occupies when the parts are concatenated in order."""
    ends = zip(sizes.items(), itertools.accumulate(sizes.values()), strict=True)
    return {name: slice(end - size, end) for (name, size), end in ends}


@contextlib.contextmanager
def use_standard_promotion() -> Iterator[None]:
    """Allow the implicit dtype and rank promotion that optax and users' schedules rely on."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
