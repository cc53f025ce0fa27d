"""The tick at which recorded outputs stop changing."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lensjax.metrics.validation import validate_threshold, validate_values


def compute_settling_time(tick_outputs: ArrayLike, threshold: ArrayLike) -> Array:
    """Find the first tick from which no unit changes by more than `threshold` on any tick.

    The change on tick `t` is `abs(tick_outputs[t] - tick_outputs[t - 1])`, so the earliest result
    is 1. Trailing ticks on which every unit is NaN are after the example's end, and are ignored.
    Any other NaN counts as a change.

    Args:
        tick_outputs: One group's outputs from `evaluate(at="tick")`, `[..., tick, unit]`.
        threshold: The largest change of a settled unit, a non-negative scalar.

    Returns:
        int32 indices on the tick axis, `[...]`. An example that does not settle gives its number
        of ticks, which is `result.example_ticks` and exceeds the index of its last tick.

    Examples:
        >>> tick_outputs = np.array([[0.0, 0.8, 0.85, 0.85], [0.0, 1.0, 0.0, 1.0]])[..., None]
        >>> lj.metrics.compute_settling_time(tick_outputs, threshold=0.1).tolist()
        [2, 4]
    """
    tick_outputs = validate_values("tick_outputs", tick_outputs, "tick", "unit")
    return _find_settling_tick(tick_outputs, validate_threshold(threshold, minimum=0))


@jax.jit
def _find_settling_tick(tick_outputs: Array, threshold: Array) -> Array:
    is_recorded = ~jnp.isnan(tick_outputs).all(-1)
    ticks = jax.lax.broadcasted_iota(jnp.int32, is_recorded.shape, is_recorded.ndim - 1)
    tick_counts = jnp.where(is_recorded, ticks + 1, 0).max(-1, keepdims=True)
    # Tick 0 has no predecessor, so its change is NaN.
    changes = jnp.abs(jnp.diff(tick_outputs, axis=-2, prepend=jnp.nan))
    is_changing = ~(changes <= threshold).all(-1) & (ticks < tick_counts)
    return jnp.where(is_changing, ticks + 1, 0).max(-1)
