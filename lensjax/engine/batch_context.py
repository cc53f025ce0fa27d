"""The values that are the same on every tick of a microbatch."""

import copy
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lensjax.engine.block_settings import BlockSettings
from lensjax.engine.block_state import BlockStates, init_block_state
from lensjax.engine.carry import Carry
from lensjax.engine.packed_batch import PackedBatch, get_event_patterns
from lensjax.engine.parameter_layout import PackedParams
from lensjax.engine.plan import BlockArrays, ExecutionPlan
from lensjax.engine.tick_history import TickHistory
from lensjax.examples.storage import Patterns, SparsePatterns
from lensjax.network.architecture import BIAS
from lensjax.outputs.clamping import hard_clamp
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import get_default_float, mask_lesioned_units


class BatchContext(NamedTuple):
    """Everything that a tick reads, apart from the weights and the state.

    Attributes:
        gains: The trained gains of each ADAPTIVE_GAIN block, `[1, unit]`.
        constant_outputs: The outputs of each constant block, `[example, event, unit]`, before
            lesions are applied.
        keys: A PRNG key for each example, or None if no group can read one.
    """

    settings: BlockSettings
    gains: BlockArrays
    batch: PackedBatch
    constant_outputs: dict[int, Patterns]
    initial_states: BlockStates
    keys: Array | None
    history: TickHistory | None

    def get_group_state(self, block_index: int) -> GroupState:
        """Return a block's settings, with its trained gains if it has any."""
        state = self.settings.states[block_index]
        return state.replace_unchecked(gain=self.gains.get(block_index, state.gain))

    def mask_lesioned_units(self, block_index: int, values: Array, fill_value: float = 0) -> Array:
        return mask_lesioned_units(self.settings.states[block_index].alive, values, fill_value)


def build_batch_context(
    plan: ExecutionPlan,
    settings: BlockSettings,
    params: PackedParams,
    batch: PackedBatch,
    keys: Array | None,
    carry: Carry,
) -> BatchContext:
    constant_outputs: dict[int, Patterns] = {}
    initial_states = {}
    for index, (block, state) in enumerate(zip(plan.blocks, settings.states, strict=True)):
        if not block.is_constant:
            block_state = carry.states.get(block.spec.name) or init_block_state(
                plan, settings, index, len(batch.event_counts)
            )
            output = mask_lesioned_units(state.alive, block_state.output)
            initial_states[index] = block_state._replace(output=output)
        elif block.spec.name == BIAS:
            constant_outputs[index] = jnp.ones((1, 1, 1), get_default_float())
        else:
            constant_outputs[index] = _clamp_inputs(batch.inputs[index])
    states = list(settings.states)
    for key, (name, group) in plan.architecture.trainable_settings.items():
        index, values = plan.block_indices[group], jnp.asarray(params.settings[key])
        extras = states[index].extras | {name: values[None] if values.ndim else values}
        states[index] = states[index].replace_unchecked(extras=extras)
    settings = settings._replace(states=tuple(states))
    block_gains = {
        plan.block_indices[name]: jnp.asarray(values)[None] for name, values in params.gains.items()
    }
    return BatchContext(
        settings, block_gains, batch, constant_outputs, initial_states, keys, carry.history
    )


def get_initial_output(plan: ExecutionPlan, context: BatchContext, block_index: int) -> Array:
    """Return a constant block's output before the first event, `[1, unit]`."""
    init_output = context.settings.get_init_output(block_index)
    output = jnp.broadcast_to(init_output, (1, plan.blocks[block_index].size))
    return context.mask_lesioned_units(block_index, output)


def get_constant_outputs(plan: ExecutionPlan, context: BatchContext, event: Array) -> BlockArrays:
    """Return the constant blocks' outputs on each example's event. -1 precedes the first."""
    return {
        index: jnp.where(
            event[:, None] < 0,
            get_initial_output(plan, context, index),
            context.mask_lesioned_units(
                index, get_event_patterns(patterns, plan.blocks[index].size, event)
            ),
        )
        for index, patterns in context.constant_outputs.items()
    }


def get_outputs(
    plan: ExecutionPlan, context: BatchContext, states: BlockStates, event: Array
) -> BlockArrays:
    """Return every block's outputs when the network is in `states` on `event`."""
    dynamic_outputs = {index: state.output for index, state in states.items()}
    return get_constant_outputs(plan, context, event) | dynamic_outputs


def _clamp_inputs(inputs: Patterns) -> Patterns:
    """Apply HARD_CLAMP to all events at once. Sparse patterns stay sparse."""

    def clamp(values: Array) -> Array:
        clamp_state = GroupState(external_input=values, init_output=0.0)
        return hard_clamp.apply(clamp_state, jnp.zeros_like(values))

    if isinstance(inputs, SparsePatterns):
        return copy.replace(inputs, values=clamp(inputs.values), default=clamp(inputs.default))
    return clamp(inputs)
