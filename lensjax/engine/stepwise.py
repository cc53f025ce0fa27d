"""One tick at a time, on states that the caller holds by group."""

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.batch_context import BatchContext, build_batch_context, get_outputs
from lensjax.engine.block_settings import BlockSettings
from lensjax.engine.block_state import (
    BlockState,
    BlockStates,
    init_block_state,
    separate_last_memories,
)
from lensjax.engine.boltzmann import anneal_gains
from lensjax.engine.carry import Carry
from lensjax.engine.clock import TickInfo
from lensjax.engine.net_input import precompute_net_inputs
from lensjax.engine.packed_batch import PackedBatch
from lensjax.engine.parameter_layout import PackedParams
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.tick import compute_tick, get_signals
from lensjax.network.architecture import BIAS
from lensjax.outputs.clamping import clamp_to_values
from lensjax.utils.arrays import mask_lesioned_units

type GroupStates = dict[str, BlockState]
"""The state of each group except the bias, after `separate_last_memories`."""


def init_group_states(
    plan: ExecutionPlan, settings: BlockSettings, example_count: int
) -> GroupStates:
    states = {}
    for index in range(len(plan.blocks)):
        state = init_block_state(plan, settings, index, example_count)
        output = mask_lesioned_units(settings.states[index].alive, state.output)
        states[index] = state._replace(output=output)
    return _split_states(plan, separate_last_memories(plan, states))


def get_group_states(
    plan: ExecutionPlan, context: BatchContext, states: BlockStates, event: Array
) -> GroupStates:
    """Return the states of any plan by group. A constant group's state is its output."""
    outputs = get_outputs(plan, context, states, event)
    constant_states = {
        index: init_block_state(plan, context.settings, index, len(event))._replace(
            output=outputs[index]
        )
        for index in context.constant_outputs
    }
    return _split_states(plan, separate_last_memories(plan, states) | constant_states)


def restore_carry(initial: Carry, group_states: GroupStates) -> Carry:
    """Return `initial` with the states of its groups taken from `group_states`."""

    def restore(name: str, initial_state: BlockState) -> BlockState:
        memory = group_states[name].output_memory[: len(initial_state.output_memory)]
        return group_states[name]._replace(output_memory=memory)

    return initial._replace(states={name: restore(name, x) for name, x in initial.states.items()})


def advance_group_states(
    plan: ExecutionPlan,
    params: PackedParams,
    settings: BlockSettings,
    batch: PackedBatch,
    keys: Array | None,
    group_states: GroupStates,
    tick_index: Array,
) -> GroupStates:
    """Run one tick of a plan from `build_stepwise_plan` on the only event of `batch`."""
    context = build_batch_context(plan, settings, params, batch, keys, Carry(group_states, None))
    states, event = context.initial_states, jnp.zeros_like(batch.event_counts)
    if plan.architecture.type.has_phases:  # An event starts with the inputs clamped, as its tick 0.
        external_inputs = get_signals(plan, context, states, event).external_inputs
        for index, state in states.items():
            values = jnp.where(tick_index == 0, external_inputs[index], jnp.nan)
            output = context.mask_lesioned_units(index, clamp_to_values(state.output, values))
            states[index] = state._replace(output=output)
        context, tick_index = anneal_gains(plan, context, tick_index), tick_index + 1
    previous_event = event - (tick_index == 0).astype(event.dtype)
    info = TickInfo(
        tick_index, event, previous_event, is_active=event == 0, in_grace_period=event < 0
    )
    weights = tuple(
        jnp.where(tick_index == 0, jax.lax.stop_gradient(matrix), matrix)
        if block.is_delayed and block.source in plan.blocks_without_history
        else matrix
        for block, matrix in zip(plan.projection_blocks, params.weights, strict=True)
    )
    net_input_params = precompute_net_inputs(plan, context, weights)
    states, _ = compute_tick(plan, net_input_params, context, states, info)
    return _split_states(plan, states)


def _split_states(plan: ExecutionPlan, states: BlockStates) -> GroupStates:
    return {
        name: jax.tree.map(lambda leaf, units=units: leaf[:, units], state)
        for index, state in states.items()
        for name, units in plan.blocks[index].slices.items()
        if name != BIAS
    }
