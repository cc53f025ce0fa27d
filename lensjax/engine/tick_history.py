"""The last ticks of earlier examples, for a `backprop_ticks` that crosses example boundaries.

In a STANDARD network, an error is propagated into earlier examples through the groups that are not
reset. Those ticks are replayed with their stored activations and the current weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.block_state import BlockStates
from lensjax.engine.clock import TickInfo
from lensjax.engine.packed_batch import PackedBatch, get_event_patterns
from lensjax.engine.plan import BlockArrays, ExecutionPlan
from lensjax.examples.storage import Patterns
from lensjax.utils.arrays import get_default_float
from lensjax.utils.control_flow import allocate_zeros


class TickResiduals(NamedTuple):
    """What the backward pass needs to replay a tick.

    Attributes:
        states: The states before the tick.
        inputs: The net inputs of the blocks that have incoming links.
        outputs: The outputs of the blocks that send undelayed links.
    """

    info: TickInfo
    states: BlockStates
    inputs: BlockArrays
    outputs: BlockArrays


class TickHistory(NamedTuple):
    """The last `plan.history_length` ticks, oldest first, each with its example's data.

    Attributes:
        residuals: `info.is_active` is false for ticks before the start of training.
        key_data: The raw data of the example's key, or zeros if it has none.
    """

    residuals: TickResiduals
    external_inputs: BlockArrays
    targets: BlockArrays
    key_data: Array


def select_residuals(
    plan: ExecutionPlan,
    info: TickInfo,
    states: BlockStates,
    inputs: BlockArrays,
    outputs: BlockArrays,
) -> TickResiduals:
    def mask_inactive(values: Array) -> Array:
        # A tick after an example's end may overflow, and 0 times infinity is NaN.
        return jnp.where(info.is_active[:, None], values, 0)

    receivers = [index for index, block in plan.dynamic_blocks.items() if block.spec.link_input]
    senders = {block.source for block in plan.projection_blocks if not block.is_delayed}
    return TickResiduals(
        info=info,
        states=states,
        inputs={index: mask_inactive(inputs[index]) for index in receivers},
        outputs={index: mask_inactive(outputs[index]) for index in senders & states.keys()},
    )


def init_tick_history(plan: ExecutionPlan, states: BlockStates) -> TickHistory:
    """Return a history without active ticks. `states` gives the shapes for one example."""
    zeros = {i: jnp.zeros(state.output.shape, get_default_float()) for i, state in states.items()}
    event, is_active = jnp.zeros(1, jnp.int32), jnp.zeros(1, bool)
    info = TickInfo(jnp.int32(0), event, event, is_active, is_active)
    tick = TickHistory(
        residuals=select_residuals(plan, info, states, zeros, zeros),
        external_inputs={i: x for i, x in zeros.items() if plan.blocks[i].spec.has("INPUT")},
        targets={i: x for i, x in zeros.items() if plan.blocks[i].spec.has("OUTPUT")},
        key_data=jnp.zeros((1, 2), jnp.uint32),
    )
    return allocate_zeros(tick, plan.history_length)


def append_ticks(
    plan: ExecutionPlan,
    history: TickHistory,
    ticks: TickResiduals,
    batch: PackedBatch,
    keys: Array | None,
) -> TickHistory:
    """Return the history after the active `ticks` of one example."""

    def describe_tick(residuals: TickResiduals) -> TickHistory:
        def get_patterns(index: int, patterns: dict[int, Patterns]) -> Array:
            size = plan.blocks[index].size
            return get_event_patterns(patterns.get(index), size, residuals.info.event)

        return TickHistory(
            residuals=residuals,
            external_inputs={i: get_patterns(i, batch.inputs) for i in history.external_inputs},
            targets={i: get_patterns(i, batch.targets) for i in history.targets},
            key_data=jnp.zeros((1, 2), jnp.uint32) if keys is None else jax.random.key_data(keys),
        )

    tick_count = ticks.info.is_active.sum(dtype=jnp.int32)
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_slice_in_dim(
            jnp.concatenate([old, new]), tick_count, plan.history_length
        ),
        history,
        jax.vmap(describe_tick)(ticks),
    )
