"""Training when each event lasts one tick and no derivative crosses a tick, as in Elman networks.

Only the states need a loop, from which XLA removes whatever does not feed back. All ticks are then
scored and differentiated as one batch.
"""

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.batch_context import BatchContext
from lensjax.engine.block_state import BlockStates
from lensjax.engine.clock import advance_clock, get_tick_info, init_clock
from lensjax.engine.losses import LossTerms, compute_loss_terms, is_at_criterion
from lensjax.engine.net_input import NetInputParams
from lensjax.engine.packed_batch import select_event
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.tick import InterceptPoint, compute_tick
from lensjax.engine.unroll import TickRecord, UnrollOutput, build_tick_record
from lensjax.utils.control_flow import scan_while, select_rows


def unroll_in_parallel(
    plan: ExecutionPlan, params: NetInputParams, context: BatchContext
) -> UnrollOutput:
    batch = context.batch
    detached_params, detached_context = jax.lax.stop_gradient((params, context))

    def advance_states(tick_index: Array, states: BlockStates) -> tuple[BlockStates, BlockStates]:
        info = get_tick_info(batch, init_clock(batch, tick_index), tick_index)
        next_states, _ = compute_tick(plan, detached_params, detached_context, states, info)
        return select_rows(info.is_active, next_states, states), states

    def score_tick(
        tick_index: Array, states: BlockStates
    ) -> tuple[BlockStates, LossTerms, Array, TickRecord]:
        clock = init_clock(batch, tick_index)
        info = get_tick_info(batch, clock, tick_index)

        def mask_inactive(point: InterceptPoint, block_index: int, values: Array) -> Array:
            # A tick after an example's end may overflow, and 0 times infinity is NaN.
            is_input = point is InterceptPoint.INPUT
            return jnp.where(info.is_active[:, None], values, 0) if is_input else values

        states = select_rows(tick_index == 0, context.initial_states, states)
        states, signals = compute_tick(plan, params, context, states, info, mask_inactive)
        at_criterion = is_at_criterion(plan, context, signals)
        clock, ends_event = advance_clock(plan, batch, clock, info, at_criterion)
        loss_terms = compute_loss_terms(plan, context, signals, info.is_scored)
        record = build_tick_record(plan, info, ends_event, signals)
        return states, loss_terms, clock.is_correct, record

    _, states_before = scan_while(
        advance_states,
        detached_context.initial_states,
        plan.tick_count,
        lambda tick_index, _: tick_index < batch.event_counts,
    )
    tick_indices = jnp.arange(plan.tick_count, dtype=batch.event_counts.dtype)
    states_after, loss_terms, is_correct, records = jax.vmap(score_tick)(
        tick_indices, states_before
    )
    states_by_event = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), states_after)
    return UnrollOutput(
        loss_terms=jax.tree.map(lambda leaf: leaf.sum(0), loss_terms),
        is_correct=is_correct.all(0),
        tick_counts=batch.event_counts,
        last_event=batch.event_counts - 1,
        final_states=select_event(states_by_event, batch.event_counts - 1),
        records=records,
    )
