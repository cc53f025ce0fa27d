"""The output costs, which penalize outputs near `peak`, and the two criteria."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from lensjax import polarity
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import find_first_argmax, get_unit_indices

_BOUND_MARGIN = 1e-6


def _compute_linear_cost(state: GroupState, y: Array, peak: Array) -> Array:
    if state.min_output is None or state.max_output is None:
        return y * jnp.sign(y)  # Unlike abs, this has a derivative of 0 at 0.
    above_peak = jnp.where(y == peak, 1, (state.max_output - y) / (state.max_output - peak))
    return jnp.where(y < peak, (y - state.min_output) / (peak - state.min_output), above_peak)


def _compute_quadratic_cost(state: GroupState, y: Array, peak: Array) -> Array:
    return jnp.square(_compute_linear_cost(state, y, peak))


def _compute_cosine_cost(state: GroupState, y: Array, peak: Array) -> Array:
    return 1 - jnp.cos(jnp.pi * _compute_linear_cost(state, y, peak))


def _compute_conv_quad_cost(state: GroupState, y: Array, peak: Array) -> Array:
    minimum = jnp.minimum(2 * peak - 1, 0)
    return (y * (2 * peak - y) - minimum) / (peak**2 - minimum)


def _compute_logistic_cost(state: GroupState, y: Array, peak: Array) -> Array:
    return _compute_entropy_cost(y, peak)


@jax.custom_jvp
def _compute_entropy_cost(y: Array, peak: Array) -> Array:
    log_likelihood = jnp.log(1 - peak) + jnp.clip(y, 0, 1) * jnp.log(peak / (1 - peak))
    entropy = polarity.logistic_cost(y) * math.log(2)
    return 1 - (entropy + log_likelihood) / jnp.log(jnp.minimum(peak, 1 - peak))


@_compute_entropy_cost.defjvp
def _compute_entropy_cost_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """As in LENS, the derivative is taken just inside the range, so it is finite at a bound."""
    y, peak = primals
    inner_y = jnp.clip(y, _BOUND_MARGIN, 1 - _BOUND_MARGIN)
    _, tangent = jax.jvp(_compute_entropy_cost.fun, (inner_y, peak), tangents)
    return _compute_entropy_cost(y, peak), tangent


COSTS: dict[str, Callable[[GroupState, Array, Array], Array]] = {
    "LINEAR_COST": _compute_linear_cost,
    "QUADRATIC_COST": _compute_quadratic_cost,
    "CONV_QUAD_COST": _compute_conv_quad_cost,
    "LOGISTIC_COST": _compute_logistic_cost,
    "COSINE_COST": _compute_cosine_cost,
}
UNIT_RANGE_COSTS = ("CONV_QUAD_COST", "LOGISTIC_COST", "COSINE_COST")
# The factor between a cost as LENS trains it and as LENS reports it, where that is not 1.
COST_TRAINING_FACTORS = {"COSINE_COST": 0.5}


def _find_standard_violations(y: Array, target: Array, criterion: Array) -> Array:
    return ~(jnp.abs(y - target) < criterion) & ~jnp.isnan(target)


def _find_max_violations(y: Array, target: Array, criterion: Array) -> Array:
    is_absent = jnp.isnan(target)
    output_argmax = find_first_argmax(jnp.where(is_absent, -jnp.inf, y))
    target_argmax = find_first_argmax(jnp.where(is_absent, -jnp.inf, target))
    violations = _find_standard_violations(y, target, criterion)
    violations |= (output_argmax != target_argmax) & ~is_absent
    return violations & (get_unit_indices(y) == target_argmax)


# Each function marks the units that violate their group's criterion.
CRITERIA = {"STANDARD_CRIT": _find_standard_violations, "MAX_CRIT": _find_max_violations}
