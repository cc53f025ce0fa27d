"""Detection of schedules whose int32 arithmetic can differ from that of Python's integers."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from lensjax.utils.arrays import use_standard_promotion

# With these, int32 and Python's integers can disagree long before the count itself overflows.
_OVERFLOWING_PRIMITIVES = ("mul", "pow", "integer_pow", "square", "shift_left")


def can_overflow(function: Callable[..., object]) -> bool:
    """Return whether `function` maps an int32 to a scalar through an integer product or power."""
    with contextlib.suppress(Exception), use_standard_promotion():  # It may be no schedule at all.
        traced = jax.make_jaxpr(function)(np.int32(0))
        is_scalar = [value.shape for value in traced.out_avals] == [()]
        return is_scalar and _has_integer_product(traced.jaxpr)
    return False


def _has_integer_product(jaxpr: Jaxpr) -> bool:
    return any(map(_has_integer_product, subjaxprs(jaxpr))) or any(
        equation.primitive.name in _OVERFLOWING_PRIMITIVES
        and jnp.issubdtype(jnp.result_type(equation.outvars[0].aval), jnp.signedinteger)
        for equation in jaxpr.eqns
    )
