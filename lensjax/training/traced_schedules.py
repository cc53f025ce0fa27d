"""Validation of the schedules inside an optax optimizer, which calls them with an int32 count."""

import functools

import numpy as np
import optax

from lensjax.optimizers import LensOptimizer, Schedule
from lensjax.training.optimizer_stages import flatten_with_paths
from lensjax.training.schedules import evaluate_each, evaluate_vectorized, find_user_functions
from lensjax.utils.integer_overflow import can_overflow
from lensjax.utils.types import PyTree


def validate_traced_schedules(
    optimizer: optax.GradientTransformation, state: PyTree, update_count: int
) -> None:
    """Reject a schedule whose int32 arithmetic is wrong in the next `update_count` updates."""
    if isinstance(optimizer, LensOptimizer):
        return
    for schedule in _find_overflowing_schedules(optimizer):
        leaves = flatten_with_paths(state).items()
        counters = [leaf for path, leaf in leaves if path.endswith((".count", ".updates"))]
        starts = np.unique(np.concatenate([[], *map(np.ravel, counters)]).astype(np.int32))
        counts = np.unique(starts[:, None] + np.arange(update_count, dtype=np.int32))
        expected, actual = evaluate_each(schedule, counts), evaluate_vectorized(schedule, counts)
        is_wrong = ~np.isclose(actual, expected, rtol=1e-3, atol=1e-7, equal_nan=True)
        if is_wrong.any():
            index = np.argmax(is_wrong)
            raise ValueError(
                f"A schedule in `optimizer` is {expected[index]:g} at update {counts[index]}, but "
                f"optax calls it with an int32 count, for which it is {actual[index]:g}. Use "
                "floating-point arithmetic, as in `2.0 ** -n` or `(1.0 * n) ** 2`."
            )


@functools.lru_cache(maxsize=32)
def _find_overflowing_schedules(optimizer: optax.GradientTransformation) -> list[Schedule]:
    return list(filter(can_overflow, find_user_functions(optimizer.update)))
