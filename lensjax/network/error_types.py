"""The error functions, which compare a group's outputs with its targets."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import overload

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.utils.decorated_function import DecoratedFunction
from lensjax.utils.derivatives import stop_first_derivative

type ErrorFormula = Callable[[Array, Array], Array]

# As in LENS, an output that has rounded to the wrong bound gets a derivative of at most 1e8.
_MIN_DIVISOR = 1e-8
# These errors are defined only for targets from 0 to this value.
MAX_TARGETS = {"CROSS_ENTROPY": 1.0, "DIVERGENCE": math.inf}


@dataclass(frozen=True)
class ErrorType(DecoratedFunction):
    """A `(output, target) -> error` function, as `error_type` returns it."""

    formula: ErrorFormula
    name: str
    per_unit: bool = True

    def __call__(self, y: Array, target: Array) -> Array:
        """Return each unit's error, which is 0 where the target is NaN."""
        is_absent = jnp.isnan(target)
        if self.per_unit:
            errors = self.formula(jnp.where(is_absent, 0.5, y), jnp.where(is_absent, 0.5, target))
            self._validate_shape(errors, y.shape, "one error a unit, or declare per_unit=False")
            return jnp.where(is_absent, 0, errors)
        compute_errors = jnp.vectorize(self._compute_group_error, signature="(n),(n)->()")
        group_errors = compute_errors(jnp.where(is_absent, 0, y), jnp.where(is_absent, 0, target))
        mean_errors = jnp.where(is_absent.all(-1), 0, group_errors) / y.shape[-1]
        return jnp.broadcast_to(mean_errors[..., None], y.shape)

    def _compute_group_error(self, y: Array, target: Array) -> Array:
        error = self.formula(y, target)
        self._validate_shape(error, (), "one number for the group")
        return error

    def _validate_shape(self, error: Array, expected_shape: tuple[int, ...], remedy: str) -> None:
        if error.shape != expected_shape:
            raise ValueError(f"The error {self.name} gave shape {error.shape}: return {remedy}.")


@overload
def error_type(formula: ErrorFormula, /, *, per_unit: bool = True) -> ErrorType: ...
@overload
def error_type(*, per_unit: bool = True) -> Callable[[ErrorFormula], ErrorType]: ...
def error_type(
    formula: ErrorFormula | None = None, /, *, per_unit: bool = True
) -> ErrorType | Callable[[ErrorFormula], ErrorType]:
    """Declare a custom error function, which can be listed among a group's types.

    Args:
        formula: A function `(output, target) -> error`. Omit it to get a decorator.
        per_unit: If true, `formula` returns each unit's error, in the shape of `output`. If false,
            it takes one example's `[unit]` arrays, in which units without a target are 0, and
            returns a scalar.

    Returns:
        The error type. Calling it returns each unit's error, and 0 where the target is NaN.

    Examples:
        >>> @lj.error_type
        ... def absolute(output, target):
        ...     return jnp.abs(output - target)
        >>> absolute(jnp.array([0.25, 0.25]), jnp.array([1.0, jnp.nan])).tolist()
        [0.75, 0.0]
    """
    if formula is None:
        return functools.partial(error_type, per_unit=per_unit)
    return ErrorType(formula, formula.__name__, per_unit)


def adjust_target(y: Array, target: Array, target_radius: Array, zero_error_radius: Array) -> Array:
    """Return the target, moved toward the output by the two radii. It has no derivative."""
    difference = y - target
    is_within_radius = jnp.abs(difference) < jnp.maximum(zero_error_radius, target_radius)
    shifted_target = target + jnp.where(difference > 0, target_radius, -target_radius)
    return stop_first_derivative(jnp.where(is_within_radius, y, shifted_target))


def _compute_sum_squared(y: Array, target: Array) -> Array:
    return jnp.square(y - target)


def _compute_cross_entropy(y: Array, target: Array) -> Array:
    min_complement = float(jnp.finfo(y.dtype).eps) / 4
    return _compute_divergence(y, target) + _compute_log_ratio(1 - y, 1 - target, min_complement)


def _compute_divergence(y: Array, target: Array) -> Array:
    return _compute_log_ratio(y, target, 1e-37)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _compute_log_ratio(y: Array, target: Array, min_output: float) -> Array:
    """Return `target * log(target / y)`."""
    return jnp.where(target <= 0, 0, target * jnp.log(target / jnp.maximum(y, min_output)))


@_compute_log_ratio.defjvp
def _compute_log_ratio_jvp(
    min_output: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (y, target), (y_tangent, _) = primals, tangents
    slope = -target / jnp.maximum(y, _MIN_DIVISOR)
    return _compute_log_ratio(y, target, min_output), slope * y_tangent


def _compute_cosine_error(y: Array, target: Array) -> Array:
    squared_norms = jnp.square(y).sum(-1) * jnp.square(target).sum(-1)
    inverse_norms = jax.lax.rsqrt(jnp.where(squared_norms == 0, 1, squared_norms))
    return jnp.where(squared_norms == 0, 1, 1 - (y * target).sum(-1) * inverse_norms)


BUILT_IN_ERRORS = {
    error.name: error
    for error in (
        ErrorType(_compute_sum_squared, "SUM_SQUARED"),
        ErrorType(_compute_cross_entropy, "CROSS_ENTROPY"),
        ErrorType(_compute_divergence, "DIVERGENCE"),
        ErrorType(_compute_cosine_error, "COSINE", per_unit=False),
    )
}
