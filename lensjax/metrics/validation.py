"""Validation of the arguments that the metrics share."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lensjax.utils.arrays import get_default_float
from lensjax.utils.numeric_validation import validate_numeric
from lensjax.utils.types import AnyArray


def validate_values(parameter: str, values: ArrayLike, *axis_names: str) -> Array:
    """Return `values` as a float array whose last axes are `axis_names`, none of them empty."""
    expected_shape = f"[..., {', '.join(axis_names)}]"
    try:
        array = jnp.asarray(values, get_default_float())
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`{parameter}` must be one group's values as a numeric {expected_shape} array, got a "
            f"{type(values).__name__}."
        ) from error
    if array.ndim < len(axis_names) or 0 in array.shape[-len(axis_names) :]:
        raise ValueError(
            f"`{parameter}` must be {expected_shape} with at least one "
            f"{' and one '.join(axis_names)}, got shape {array.shape}."
        )
    return array


def validate_threshold(threshold: ArrayLike, minimum: float = -jnp.inf) -> AnyArray:
    """Return `threshold` as a float scalar."""
    array = validate_numeric("threshold", threshold, minimum)
    if array.ndim:
        raise ValueError(
            f"`threshold` must be a scalar, got shape {array.shape}. To compare values, use "
            "`jax.vmap`."
        )
    return array
