"""Validation of numeric settings and hyperparameters."""

import math

import numpy as np

from lensjax.utils.arrays import to_default_float
from lensjax.utils.types import AnyArray
from lensjax.utils.validation import is_traced


def validate_numeric(
    parameter: str,
    value: object,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    allowed_infinity: float = math.nan,
) -> AnyArray:
    """Return `value` as a float array that is finite and in range. A tracer is not checked."""
    if callable(value):
        raise ValueError(
            f"`{parameter}` must be a number, got a function. "
            "Pass a schedule to `lj.train(schedules=...)`."
        )
    if isinstance(value, str | None):
        raise ValueError(f"`{parameter}` must be a number, got {value!r}.")
    array = to_default_float(value)
    if is_traced(array):
        return array
    array = np.asarray(array)
    if (invalid := array[~np.isfinite(array) & (array != allowed_infinity)]).size:
        raise ValueError(f"`{parameter}` must be finite, got {invalid[0]:g}.")
    if (invalid := array[(array < minimum) | (array > maximum)]).size:
        valid_range = f"at least {minimum}" if maximum == math.inf else f"in [{minimum}, {maximum}]"
        raise ValueError(f"`{parameter}` must be {valid_range}, got {invalid[0]:g}.")
    return array
