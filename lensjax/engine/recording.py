"""A microbatch's scores, and its signals on every tick or at the ends of events or examples."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.batch_context import BatchContext, get_outputs
from lensjax.engine.losses import get_error_weights, sum_errors
from lensjax.engine.plan import Channel, ExecutionPlan, needs_ticks
from lensjax.engine.tick import get_signals
from lensjax.engine.unroll import UnrollOutput
from lensjax.utils.types import RecordPoint, Signal

INITIAL_TICK, NO_TICK = -1, -2


class Scores(NamedTuple):
    """The four scores that LENS reports."""

    error: Array
    cost: Array
    correct: Array
    ticks: Array


SCORE_NAMES = Scores._fields


class Recording(NamedTuple):
    """Arrays with the leading axes `[example, point]`, where a point is a tick or an event.

    Attributes:
        events: The event of each point, `INITIAL_TICK`, or `NO_TICK` if it was not reached.
        signals: By signal and group, with NaN where a point was not reached.
    """

    events: Array
    in_grace_period: Array
    signals: dict[Signal, dict[str, Array]]


class Samples(NamedTuple):
    """Like a `Recording`, but by channel, and with arbitrary values at unreached points."""

    events: Array
    in_grace_period: Array
    values: dict[Channel, Array]


def compute_scores(plan: ExecutionPlan, context: BatchContext, output: UnrollOutput) -> Scores:
    """Return each example's scores."""
    architecture, ticks = plan.architecture, output.tick_counts
    return Scores(
        error=sum_errors(context, output.loss_terms) / architecture.ticks_per_interval,
        cost=output.loss_terms.cost / architecture.ticks_per_interval,
        correct=output.is_correct,
        ticks=ticks + jnp.sign(ticks) if architecture.type.has_initial_tick else ticks,
    )


def compute_group_errors(
    plan: ExecutionPlan, context: BatchContext, output: UnrollOutput
) -> dict[str, Array]:
    """Return each example's reported error, by group."""
    scale = get_error_weights(context)[:, None] / plan.architecture.ticks_per_interval
    unit_errors = {index: errors * scale for index, errors in output.loss_terms.errors.items()}
    return {name: errors.sum(-1) for name, errors in plan.split_by_group(unit_errors).items()}


def build_recording(
    plan: ExecutionPlan, context: BatchContext, output: UnrollOutput, point: RecordPoint
) -> Recording:
    samples = sample_channels(plan, context, output, plan.recorded_channels, point)
    if point is RecordPoint.TICK and plan.architecture.type.has_initial_tick:
        samples = _prepend_initial_tick(plan, context, samples)
    signals: dict[Signal, dict[str, Array]] = {signal: {} for signal in Signal}
    for signal, name in plan.record_spec.signals:
        index = plan.block_indices[name]
        values = samples.values[Channel(signal, index)][..., plan.blocks[index].slices[name]]
        signals[signal][name] = jnp.where(samples.events[..., None] == NO_TICK, jnp.nan, values)
    return Recording(samples.events, samples.in_grace_period, signals)


def sample_channels(
    plan: ExecutionPlan,
    context: BatchContext,
    output: UnrollOutput,
    channels: Sequence[Channel],
    point: RecordPoint,
) -> Samples:
    records = output.records
    ticks = {c: records.signals[c].swapaxes(0, 1) for c in channels if needs_ticks(c, point)}
    if point is RecordPoint.TICK:
        events = jnp.where(records.is_active, records.event, NO_TICK)
        return Samples(events.T, records.in_grace_period.T, ticks)
    if point is RecordPoint.EXAMPLE:
        tick_indices, events = output.tick_counts[:, None] - 1, output.last_event[:, None]
    else:
        tick_indices = _find_event_ends(output, context.batch.max_ticks.shape)
        events = jax.lax.broadcasted_iota(jnp.int32, tick_indices.shape, 1)
    final_outputs = get_outputs(plan, context, output.final_states, output.last_event)
    values = {
        channel: jnp.take_along_axis(ticks[channel], tick_indices[..., None], 1)
        if channel in ticks
        else final_outputs[channel.block_index][:, None]
        for channel in channels
    }
    in_grace_period = jnp.take_along_axis(records.in_grace_period.T, tick_indices, 1)
    return Samples(jnp.where(tick_indices < 0, NO_TICK, events), in_grace_period, values)


def _find_event_ends(output: UnrollOutput, shape: tuple[int, ...]) -> Array:
    """Return the last tick of each `[example, event]`, or -1 if the event did not run."""
    (example_count, event_count), records = shape, output.records
    examples = jnp.arange(example_count, dtype=jnp.int32)[None]
    events = jnp.where(records.is_active & records.ends_event, records.event, event_count)
    tick_indices = jax.lax.broadcasted_iota(jnp.int32, events.shape, 0)
    return jnp.full(shape, -1, jnp.int32).at[examples, events].set(tick_indices, mode="drop")


def _prepend_initial_tick(plan: ExecutionPlan, context: BatchContext, samples: Samples) -> Samples:
    """Add the initial state, with the first event's patterns. Inputs and derivatives are 0."""
    event = jnp.full_like(context.batch.event_counts, INITIAL_TICK)
    signals = get_signals(plan, context, context.initial_states, event)

    def get_initial_values(channel: Channel) -> Array:
        if channel.signal is Signal.INPUTS or channel.signal.is_derivative:
            return jnp.zeros_like(samples.values[channel][:, 0])
        return signals.get(channel)

    values = {channel: get_initial_values(channel) for channel in samples.values}
    initial = Samples(event, jnp.zeros(event.shape, bool), values)
    return jax.tree.map(lambda x, xs: jnp.concatenate([x[:, None], xs], 1), initial, samples)
