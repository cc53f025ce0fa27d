"""The two phases of a deterministic Boltzmann machine, and its contrastive derivative."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.batch_context import BatchContext, get_outputs
from lensjax.engine.block_state import BlockStates
from lensjax.engine.clock import TickInfo
from lensjax.engine.losses import (
    LossTerms,
    compute_loss_terms,
    compute_objective,
    init_loss_terms,
    reduce_any_unit,
)
from lensjax.engine.net_input import NetInputParams, compute_link_sum
from lensjax.engine.packed_batch import select_event
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.tick import compute_tick, get_signals
from lensjax.engine.unroll import TickRecord, UnrollOutput, build_tick_record
from lensjax.outputs.clamping import clamp_to_values
from lensjax.utils.control_flow import allocate_zeros, reduce_max_unbatched, scan_while, select_rows
from lensjax.utils.derivatives import substitute_value


class _Trajectory(NamedTuple):
    states: BlockStates
    tick_counts: Array
    records: TickRecord

    def append(self, states: BlockStates, record: TickRecord) -> _Trajectory:
        """Add a tick to the active examples, each of which has its own tick count."""
        rows = jnp.where(record.is_active, self.tick_counts, len(self.records.is_active))
        columns = jnp.arange(len(rows), dtype=rows.dtype)
        return _Trajectory(
            select_rows(record.is_active, states, self.states),
            self.tick_counts + record.is_active.astype(jnp.int32),
            jax.tree.map(
                lambda buffer, values: buffer.at[rows, columns].set(values, mode="drop"),
                self.records,
                record,
            ),
        )


class _EventLoopState(NamedTuple):
    trajectory: _Trajectory
    loss_terms: LossTerms
    last_event: Array


class _PhaseEnds(NamedTuple):
    """The states at the end of both phases of one event."""

    info: TickInfo
    positive_states: BlockStates
    negative_states: BlockStates


def unroll_phases(
    plan: ExecutionPlan, params: NetInputParams, context: BatchContext
) -> tuple[Array, UnrollOutput]:
    """Return the objective, whose gradient is the contrast between the phases, and the output."""
    detached_params, context = jax.lax.stop_gradient((params, context))
    event_counts = context.batch.event_counts
    zeros = jnp.zeros_like(event_counts)
    info = _build_tick_info(zeros, zeros, zeros > 0, is_positive=False)
    signals = get_signals(plan, context, context.initial_states, zeros)
    records = allocate_zeros(build_tick_record(plan, info, zeros > 0, signals), plan.tick_count)
    trajectory = _Trajectory(context.initial_states, zeros, records)
    (trajectory, loss_terms, last_event), phase_ends = scan_while(
        functools.partial(_run_event, plan, detached_params, context),
        _EventLoopState(trajectory, init_loss_terms(plan, len(zeros)), zeros),
        context.batch.max_ticks.shape[1],
        lambda event_index, _: event_index < event_counts,
    )
    objective = compute_objective(plan, context, loss_terms)
    if plan.is_training:
        contrasts = jax.vmap(functools.partial(_compute_contrast, plan, params, context))(
            phase_ends
        )
        objective = substitute_value(objective, contrasts.sum())
    return objective, UnrollOutput(
        loss_terms=loss_terms,
        is_correct=zeros > 0,
        tick_counts=trajectory.tick_counts,
        last_event=last_event,
        final_states=trajectory.states,
        records=trajectory.records,
    )


def _build_tick_info(index: Array, event: Array, is_active: Array, is_positive: bool) -> TickInfo:
    return TickInfo(index, event, event, is_active, jnp.full_like(is_active, is_positive))


def _run_event(
    plan: ExecutionPlan,
    params: NetInputParams,
    context: BatchContext,
    event_index: Array,
    loop: _EventLoopState,
) -> tuple[_EventLoopState, _PhaseEnds]:
    trajectory, event = loop.trajectory, jnp.full_like(loop.last_event, event_index)
    is_active = (event < context.batch.event_counts) & (trajectory.tick_counts < plan.tick_count)
    last_event = jnp.where(is_active, event, loop.last_event)
    states = select_rows(is_active, _init_event(plan, context, event), trajectory.states)
    trajectory = trajectory._replace(states=states)
    if plan.is_training:
        trajectory = _run_phase(plan, params, context, trajectory, event, is_active, True)
    positive_states = trajectory.states

    is_active &= trajectory.tick_counts < plan.tick_count
    info = _build_tick_info(trajectory.tick_counts, event, is_active, is_positive=False)
    states = _init_negative_phase(plan, context, positive_states, event)
    is_last_tick = trajectory.tick_counts + 1 >= plan.tick_count
    record = build_tick_record(plan, info, is_last_tick, get_signals(plan, context, states, event))
    trajectory = trajectory.append(states, record)
    has_ticks_left = is_active & ~is_last_tick
    trajectory = _run_phase(plan, params, context, trajectory, event, has_ticks_left, False)

    signals = get_signals(plan, context, trajectory.states, event)
    loss_terms = loop.loss_terms.add(compute_loss_terms(plan, context, signals, is_active))
    phase_ends = _PhaseEnds(info, positive_states, trajectory.states)
    return _EventLoopState(trajectory, loss_terms, last_event), phase_ends


class _PhaseLoopState(NamedTuple):
    phase_ticks: Array
    is_active: Array
    trajectory: _Trajectory


def _run_phase(
    plan: ExecutionPlan,
    params: NetInputParams,
    context: BatchContext,
    trajectory: _Trajectory,
    event: Array,
    is_active: Array,
    is_positive: bool,
) -> _Trajectory:
    batch = context.batch
    min_ticks = select_event(batch.min_ticks, event)
    max_ticks = select_event(
        batch.grace_ticks if is_positive else batch.negative_phase_ticks, event
    )

    def run_tick(loop: _PhaseLoopState) -> _PhaseLoopState:
        trajectory, phase_ticks = loop.trajectory, loop.phase_ticks + 1
        info = _build_tick_info(trajectory.tick_counts, event, loop.is_active, is_positive)
        annealed_context = anneal_gains(plan, context, loop.phase_ticks)
        states, signals = compute_tick(plan, params, annealed_context, trajectory.states, info)
        has_changed = jnp.zeros_like(loop.is_active)
        for index, block in plan.dynamic_blocks.items():
            if block.spec.has("OUT_BOLTZ"):
                change = jnp.abs(states[index].output - trajectory.states[index].output)
                has_changed |= reduce_any_unit(change > context.settings.criteria[index])
        ends_phase = (phase_ticks >= min_ticks) & ((phase_ticks >= max_ticks) | ~has_changed)
        is_last_tick = trajectory.tick_counts + 1 >= plan.tick_count
        ends_event = is_last_tick if is_positive else is_last_tick | ends_phase
        trajectory = trajectory.append(states, build_tick_record(plan, info, ends_event, signals))
        return _PhaseLoopState(
            phase_ticks, loop.is_active & ~ends_phase & ~is_last_tick, trajectory
        )

    return jax.lax.while_loop(
        lambda loop: reduce_max_unbatched(loop.is_active),
        run_tick,
        _PhaseLoopState(jnp.int32(0), is_active, trajectory),
    ).trajectory


def anneal_gains(plan: ExecutionPlan, context: BatchContext, phase_ticks: Array) -> BatchContext:
    settings, network = context.settings, context.settings.network
    half_life = network.anneal_time * plan.architecture.ticks_per_interval
    decay = 0.5 ** (phase_ticks.astype(half_life.dtype) / half_life)
    gain = network.final_gain + (network.init_gain - network.final_gain) * decay
    states = list(settings.states)
    for index, is_annealed in settings.is_annealed.items():
        annealed_gain = jnp.where(is_annealed, gain, states[index].gain)
        states[index] = states[index].replace_unchecked(gain=annealed_gain)
    return context._replace(settings=settings._replace(states=tuple(states)))


def _init_event(plan: ExecutionPlan, context: BatchContext, event: Array) -> BlockStates:
    """Set each unit to its external input, else in training its target, else its initial output."""
    signals, states = get_signals(plan, context, context.initial_states, event), {}
    for index, state in context.initial_states.items():
        y = jnp.broadcast_to(context.settings.get_init_output(index), state.output.shape)
        if plan.is_training or plan.architecture.lens_compatible:
            y = clamp_to_values(y, signals.targets[index])
        y = context.mask_lesioned_units(index, clamp_to_values(y, signals.external_inputs[index]))
        states[index] = state._replace(output=y, output_memory=(y,) * len(state.output_memory))
    return states


def _init_negative_phase(
    plan: ExecutionPlan, context: BatchContext, states: BlockStates, event: Array
) -> BlockStates:
    """Move units without an external input toward their initial output, unless they are carried."""
    external_inputs, states = get_signals(plan, context, states, event).external_inputs, {**states}
    for index, block in plan.dynamic_blocks.items():
        if not block.spec.has_carry:
            settings, state = context.settings.states[index], states[index]
            strength = jnp.where(jnp.isnan(external_inputs[index]), settings.clamp_strength, 0)
            strength = context.mask_lesioned_units(index, strength)
            output, *memory = (
                y + strength * (context.settings.get_init_output(index) - y)
                for y in (state.output, *state.output_memory)
            )
            states[index] = state._replace(output=output, output_memory=tuple(memory))
    return states


def _compute_contrast(
    plan: ExecutionPlan, params: NetInputParams, context: BatchContext, ends: _PhaseEnds
) -> Array:
    """Its derivative by a link is the product of both units' outputs, negative minus positive."""
    total = jnp.zeros((), context.batch.frequency.dtype)
    for sign, states in ((1, ends.negative_states), (-1, ends.positive_states)):
        outputs = get_outputs(plan, context, states, ends.info.event)
        for index, block in plan.dynamic_blocks.items():
            if block.spec.link_input:
                link_sum = compute_link_sum(plan, params, index, outputs, outputs, ends.info)
                harmony = jnp.where(ends.info.is_active[:, None], link_sum * outputs[index], 0)
                total += sign * harmony.sum()
    return total
