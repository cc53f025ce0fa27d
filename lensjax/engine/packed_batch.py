"""A batch in the block layout of an `ExecutionPlan`, with its times in ticks."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.plan import ExecutionPlan
from lensjax.examples.batch import Batch
from lensjax.examples.storage import Patterns, to_dense
from lensjax.utils.arrays import cast_float_leaves, get_array_module, get_default_float
from lensjax.utils.types import AnyArray, PyTree


class PackedBatch(NamedTuple):
    """Patterns by block index as `[example, event, unit]`, and times as `[example, event]`."""

    inputs: dict[int, Patterns]
    targets: dict[int, Patterns]
    max_ticks: Array
    min_ticks: Array
    grace_ticks: Array
    negative_phase_ticks: Array
    event_counts: Array
    frequency: Array


def pack_batch(plan: ExecutionPlan, batch: Batch) -> PackedBatch:
    def pack_patterns(patterns: Mapping[str, Patterns]) -> dict[int, Patterns]:
        packed = {}
        for index, block in enumerate(plan.blocks):
            if patterns.keys() & block.slices.keys():
                parts = [
                    patterns.get(group.name, jnp.full((*max_time.shape, group.size), jnp.nan))
                    for group in block.groups
                ]
                parts = cast_float_leaves(parts)
                packed[index] = parts[0] if len(parts) == 1 else jnp.dstack([*map(to_dense, parts)])
        return packed

    max_time, min_time, grace_time = jnp.moveaxis(batch.times, -1, 0)
    to_ticks = functools.partial(
        convert_to_ticks, ticks_per_interval=plan.architecture.ticks_per_interval
    )
    return PackedBatch(
        inputs=pack_patterns(batch.input_patterns),
        targets=pack_patterns(batch.target_patterns),
        max_ticks=to_ticks(max_time),
        min_ticks=to_ticks(min_time),
        grace_ticks=to_ticks(grace_time),
        # The factor compensates for the rounding of both times.
        negative_phase_ticks=to_ticks(max_time * (1 - 2**-23) - grace_time),
        event_counts=batch.num_events,
        frequency=cast_float_leaves(batch.frequency),
    )


def convert_to_ticks[T: AnyArray](times: T, ticks_per_interval: int) -> T:
    """Return the first tick at which each time has elapsed, allowing for float32 rounding."""
    xp = get_array_module(times)
    return xp.ceil(xp.minimum(times * (ticks_per_interval * (1 - 2**-22)), 2**30)).astype("int32")


def select_event(per_event: PyTree, event: Array) -> PyTree:
    """Index each `[example, event, ...]` leaf at its example's event, clipped to the range."""

    def select_leaf(values: Array) -> Array:
        if values.shape[1] == 1:
            return values[:, 0]
        index = jnp.maximum(event, 0).reshape(-1, *[1] * (values.ndim - 1))
        return jnp.take_along_axis(values, index, 1, mode="clip")[:, 0]

    return jax.tree.map(select_leaf, per_event)


def get_event_patterns(patterns: Patterns | None, size: int, event: Array) -> Array:
    """Return a block's patterns on each example's event as `[example, unit]`, or NaN if None."""
    if patterns is None:
        return jnp.full((len(event), size), jnp.nan, get_default_float())
    return to_dense(select_event(patterns, event))
