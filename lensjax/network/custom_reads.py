"""Which settings a group's custom output types read, found by tracing them."""

import copy
import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from lensjax.network.architecture import GroupSpec
from lensjax.outputs.output_type import OutputType
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import get_default_float, use_standard_promotion
from lensjax.utils.types import PyTree

_STATE_SETTINGS = (
    *("gain", "ternary_shift", "clamp_strength", "dt_scale"),
    *("noise_range", "neighborhood", "init_output"),
)


@functools.lru_cache(maxsize=256)
def find_custom_reads(group: GroupSpec) -> frozenset[str]:
    """Return the settings that are an operand of any operation in the group's custom types."""
    stages = [stage for stage in group.output_types if not stage.is_built_in]
    if not stages:
        return frozenset()
    names = [*_STATE_SETTINGS, *(name for stage in stages for name in stage.settings)]
    names += ["min_output"] * group.has_min + ["max_output"] * group.has_max
    values = dict.fromkeys(names, jax.ShapeDtypeStruct((), get_default_float()))
    with use_standard_promotion():
        jaxpr = jax.make_jaxpr(functools.partial(_apply_stages, group, stages))(values).jaxpr
    return frozenset(itertools.compress(sorted(values), _find_used_inputs(jaxpr)))


def _find_used_inputs(jaxpr: Jaxpr) -> list[bool]:
    """A jitted function, such as a built-in type, receives the whole state but may not use it."""
    operand_ids = set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        is_used = [True] * len(equation.invars)
        if equation.primitive.name == "jit":
            is_used = _find_used_inputs(equation.params["jaxpr"].jaxpr)
        operand_ids.update(map(id, itertools.compress(equation.invars, is_used)))
    return [id(variable) in operand_ids for variable in jaxpr.invars]


def _apply_stages(
    group: GroupSpec, stages: list[OutputType], values: dict[str, PyTree]
) -> list[Array]:
    x, fields = jnp.zeros(group.size, get_default_float()), dict(values)
    extras = {
        name: fields.pop(name) for stage in stages for name in stage.settings if name in fields
    }
    fields["dt"] = fields.pop("dt_scale")
    state = GroupState(
        extras=extras,
        source=x,
        key=jax.random.key(0),
        noise=group.noise,
        num_columns=group.num_columns,
        periodic_boundary=group.periodic_boundary,
    )
    return [stage.apply(copy.replace(state, **fields), x) for stage in stages]
