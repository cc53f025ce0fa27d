"""Each example's position in time: its event, its grace period, and when the event ends."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lensjax.engine.packed_batch import PackedBatch, select_event
from lensjax.engine.plan import ExecutionPlan


class TickInfo(NamedTuple):
    """What a tick needs to know about time. All but `tick_index` are `[example]`.

    Attributes:
        tick_index: How many ticks precede this one in the example.
        previous_event: The event of the preceding tick, or -1.
        is_active: False once the example has ended.
    """

    tick_index: Array
    event: Array
    previous_event: Array
    is_active: Array
    in_grace_period: Array

    @property
    def is_scored(self) -> Array:
        return self.is_active & ~self.in_grace_period


class EventClock(NamedTuple):
    """The progress of each example, as `[example]`.

    Attributes:
        event_ticks: The ticks that have run in the current event.
        example_ticks: The ticks that have run in the example.
        is_correct: Whether the network was at criterion at the end of every event so far.
    """

    event: Array
    previous_event: Array
    event_ticks: Array
    example_ticks: Array
    is_correct: Array


def init_clock(batch: PackedBatch, event: Array | int = 0) -> EventClock:
    """Return the clock at the start of `event`, if each earlier event lasted one tick."""
    zeros = jnp.zeros_like(batch.event_counts)
    return EventClock(
        event=zeros + event,
        previous_event=zeros + event - 1,
        event_ticks=zeros,
        example_ticks=zeros + event,
        is_correct=batch.event_counts > 0,
    )


def get_tick_info(batch: PackedBatch, clock: EventClock, tick_index: Array) -> TickInfo:
    return TickInfo(
        tick_index=tick_index,
        event=clock.event,
        previous_event=clock.previous_event,
        is_active=clock.event < batch.event_counts,
        in_grace_period=clock.event_ticks < select_event(batch.grace_ticks, clock.event),
    )


def advance_clock(
    plan: ExecutionPlan, batch: PackedBatch, clock: EventClock, info: TickInfo, at_criterion: Array
) -> tuple[EventClock, Array]:
    """Return the clock after a tick, and whether that tick ended each example's event."""
    event_ticks = clock.event_ticks + 1
    ends_event = info.is_active & (
        (event_ticks >= select_event(batch.max_ticks, clock.event))
        | (at_criterion & (event_ticks >= select_event(batch.min_ticks, clock.event)))
        | (info.tick_index == plan.tick_count - 1)
    )
    next_event = clock.event + ends_event.astype(jnp.int32)
    if plan.architecture.group_crit_required:
        next_event = jnp.where(ends_event & ~at_criterion, batch.event_counts, next_event)
    next_clock = EventClock(
        event=next_event,
        previous_event=jnp.where(info.is_active, clock.event, clock.previous_event),
        event_ticks=jnp.where(ends_event, 0, event_ticks),
        example_ticks=clock.example_ticks + info.is_active.astype(jnp.int32),
        is_correct=clock.is_correct & (at_criterion | ~ends_event),
    )
    return next_clock, ends_event
