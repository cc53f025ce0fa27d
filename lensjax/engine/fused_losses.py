"""Errors computed from the input of the last output stage, so that saturated units still learn."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.network.error_types import BUILT_IN_ERRORS, ErrorType
from lensjax.outputs.basic import compute_logistic_logits, logistic, soft_max
from lensjax.outputs.output_type import OutputType
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import mask_lesioned_units


class FusedLoss(NamedTuple):
    """The error of an output type, from that stage's logits.

    Attributes:
        compute_logits: Takes the state and the stage's input.
        compute_errors: Takes the logits, the stage's output and the target. Its first derivative
            is by the logits alone, and the output provides the higher ones.
    """

    compute_logits: Callable[[GroupState, Array], Array]
    compute_errors: Callable[[Array, Array, Array], Array]


@jax.custom_jvp
def _compute_cross_entropy(logits: Array, y: Array, target: Array) -> Array:
    # The smaller of y and 1 - y may have rounded to 0. It is the larger times exp(-|logits|).
    scale = 1 / jnp.maximum(y, 1 - y)
    error = _compute_x_log_x(target, scale) + _compute_x_log_x(1 - target, scale)
    error += logits * jnp.where(logits > 0, 1 - target, -target)
    return jnp.where(jnp.isnan(target) | (target == y), 0, error)


@_compute_cross_entropy.defjvp
def _compute_cross_entropy_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    (_, y, target), (logits_tangent, _, _) = primals, tangents
    slope = jnp.where(jnp.isnan(target), 0, y - target)
    return _compute_cross_entropy(*primals), slope * logits_tangent


@jax.custom_jvp
def _compute_divergence(logits: Array, y: Array, target: Array) -> Array:
    shifted_logits = logits - logits.max(-1, keepdims=True)
    error = _compute_x_log_x(target, 1 / y.max(-1, keepdims=True)) - target * shifted_logits
    return jnp.where(target > 0, error, 0)


@_compute_divergence.defjvp
def _compute_divergence_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    (_, y, target), (logits_tangent, _, _) = primals, tangents
    log_output_tangent = logits_tangent - (y * logits_tangent).sum(-1, keepdims=True)
    return _compute_divergence(*primals), jnp.where(target > 0, -target, 0) * log_output_tangent


def _compute_x_log_x(x: Array, scale: Array) -> Array:
    """Return `x * log(x * scale)`, which is 0 at `x = 0`."""
    return jnp.where(x <= 0, 0, x * jnp.log(x * scale))


FUSED_LOSSES: dict[tuple[OutputType, ErrorType], FusedLoss] = {
    (logistic, BUILT_IN_ERRORS["CROSS_ENTROPY"]): FusedLoss(
        compute_logistic_logits, _compute_cross_entropy
    ),
    (soft_max, BUILT_IN_ERRORS["DIVERGENCE"]): FusedLoss(
        lambda state, x: mask_lesioned_units(state.alive, x, -jnp.inf), _compute_divergence
    ),
}
