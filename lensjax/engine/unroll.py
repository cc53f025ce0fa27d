"""The loop over ticks, in which each example advances through its own events."""

from typing import NamedTuple

import jax
from jax import Array

from lensjax.engine.batch_context import BatchContext
from lensjax.engine.block_state import BlockStates
from lensjax.engine.clock import EventClock, TickInfo, advance_clock, get_tick_info, init_clock
from lensjax.engine.losses import LossTerms, compute_loss_terms, init_loss_terms, is_at_criterion
from lensjax.engine.net_input import NetInputParams
from lensjax.engine.plan import Channel, ExecutionPlan
from lensjax.engine.tick import TickSignals, compute_tick
from lensjax.engine.tick_history import TickHistory, TickResiduals, select_residuals
from lensjax.utils.control_flow import reduce_max_unbatched, scan_while, select_rows


class TickRecord(NamedTuple):
    """What is stored of a tick for recording. `signals` holds the plan's `tick_channels`."""

    event: Array
    is_active: Array
    in_grace_period: Array
    ends_event: Array
    signals: dict[Channel, Array]


class UnrollOutput(NamedTuple):
    """The result of a microbatch. `records` has a leading tick axis, and the rest `[example]`."""

    loss_terms: LossTerms
    is_correct: Array
    tick_counts: Array
    last_event: Array
    final_states: BlockStates
    records: TickRecord
    history: TickHistory | None = None


class _LoopState(NamedTuple):
    clock: EventClock
    states: BlockStates
    loss_terms: LossTerms


def unroll_events(
    plan: ExecutionPlan, params: NetInputParams, context: BatchContext, store_residuals: bool
) -> tuple[UnrollOutput, TickResiduals | None]:
    """Run ticks until every example has ended."""
    batch = context.batch

    def run_tick(
        tick_index: Array, loop: _LoopState
    ) -> tuple[_LoopState, tuple[TickRecord, TickResiduals | None]]:
        info = get_tick_info(batch, loop.clock, tick_index)
        states, signals = compute_tick(plan, params, context, loop.states, info)

        def add_loss_terms(total: LossTerms) -> LossTerms:
            return total.add(compute_loss_terms(plan, context, signals, info.is_scored))

        if plan.tick_count == 1:
            loss_terms = add_loss_terms(loop.loss_terms)
        else:  # Errors need logarithms, so they are skipped while no example is scored.
            any_scored = reduce_max_unbatched(info.is_scored)
            loss_terms = jax.lax.cond(any_scored, add_loss_terms, lambda x: x, loop.loss_terms)
        at_criterion = is_at_criterion(plan, context, signals)
        clock, ends_event = advance_clock(plan, batch, loop.clock, info, at_criterion)
        residuals = None
        if store_residuals:
            residuals = select_residuals(plan, info, loop.states, signals.inputs, signals.outputs)
        loop = _LoopState(clock, select_rows(info.is_active, states, loop.states), loss_terms)
        return loop, (build_tick_record(plan, info, ends_event, signals), residuals)

    loss_terms = init_loss_terms(plan, len(batch.event_counts))
    (clock, states, loss_terms), (records, residuals) = scan_while(
        run_tick,
        _LoopState(init_clock(batch), context.initial_states, loss_terms),
        plan.tick_count,
        lambda _, loop: loop.clock.event < batch.event_counts,
    )
    output = UnrollOutput(
        loss_terms=loss_terms,
        is_correct=clock.is_correct,
        tick_counts=clock.example_ticks,
        last_event=clock.previous_event,
        final_states=states,
        records=records,
    )
    return output, residuals


def build_tick_record(
    plan: ExecutionPlan, info: TickInfo, ends_event: Array, signals: TickSignals
) -> TickRecord:
    values = {channel: signals.get(channel) for channel in plan.tick_channels}
    return TickRecord(info.event, info.is_active, info.in_grace_period, ends_event, values)
