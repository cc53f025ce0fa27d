"""The input types: the ways to combine a unit's links, and stages that modify the result."""

from enum import StrEnum

import jax.numpy as jnp
from jax import Array

from lensjax.outputs.basic import out_copy
from lensjax.outputs.clamping import clamp_to_values
from lensjax.outputs.modifying import out_integr, out_norm
from lensjax.outputs.noise import out_deriv_noise, out_noise
from lensjax.outputs.output_type import Formula, OutputType
from lensjax.outputs.state import GroupState

# What SOFT_CLAMP adds in place of an infinite logit.
_MAX_CLAMP_INPUT = 1e8


class LinkInput(StrEnum):
    """How a unit combines its incoming links."""

    DOT_PRODUCT = "DOT_PRODUCT"
    IN_BOLTZ = "IN_BOLTZ"
    DISTANCE = "DISTANCE"
    PRODUCT = "PRODUCT"


LINEAR_INPUTS = (LinkInput.DOT_PRODUCT, LinkInput.IN_BOLTZ)
BASIC_INPUTS = (*LinkInput, "IN_COPY")


def _apply_soft_clamp(state: GroupState, x: Array) -> Array:
    external_input, init_output = jnp.asarray(state.external_input), jnp.asarray(state.init_output)
    is_absent = jnp.isnan(external_input)
    offset = jnp.where(is_absent, init_output, external_input) - init_output
    output = init_output + state.clamp_strength * offset
    is_in_range = (output > 0) & (output < 1)
    safe_output = jnp.where(is_in_range, output, 0.5)
    clamp_input = jnp.where(
        is_in_range,
        jnp.log(safe_output / (1 - safe_output)) / state.gain,
        jnp.where(output <= 0, -_MAX_CLAMP_INPUT, _MAX_CLAMP_INPUT),
    )
    return x + jnp.where(is_absent, 0, clamp_input)


def _apply_incr_clamp(state: GroupState, x: Array) -> Array:
    return x + state.clamp_strength * clamp_to_values(jnp.zeros_like(x), state.external_input)


def _build_stage(formula: Formula, name: str) -> OutputType:
    return OutputType(
        formula=formula, name=name, has_memory=False, is_elementwise=True, is_built_in=True
    )


INPUT_STAGES = {
    "IN_COPY": out_copy,
    "SOFT_CLAMP": _build_stage(_apply_soft_clamp, "SOFT_CLAMP"),
    "INCR_CLAMP": _build_stage(_apply_incr_clamp, "INCR_CLAMP"),
    "IN_INTEGR": out_integr,
    "IN_NORM": out_norm,
    "IN_NOISE": out_noise,
    "IN_DERIV_NOISE": out_deriv_noise,
}
