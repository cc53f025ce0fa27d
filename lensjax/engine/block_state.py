"""What a dynamic block keeps from one tick to the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lensjax.engine.block_settings import BlockSettings
from lensjax.engine.plan import ExecutionPlan
from lensjax.network.architecture import Architecture, GroupSpec, Source
from lensjax.outputs.modifying import out_integr
from lensjax.utils.arrays import get_default_float
from lensjax.utils.types import Signal


class BlockState(NamedTuple):
    """Each array is `[example, unit]`.

    Attributes:
        output_memory: One array for each output stage with a memory, except the last stage,
            whose memory is `output` unless `separate_last_memories` has added it.
        input_memory: One array for each input stage with a memory.
        input: The net input, which is kept only if another group copies it.
    """

    output: Array
    output_memory: tuple[Array, ...]
    input_memory: tuple[Array, ...]
    input: Array | None


type BlockStates = dict[int, BlockState]
"""The state of each dynamic block, by block index."""


def init_block_state(
    plan: ExecutionPlan, settings: BlockSettings, block_index: int, example_count: int
) -> BlockState:
    spec, shape = plan.blocks[block_index].spec, (example_count, plan.blocks[block_index].size)
    output = jnp.broadcast_to(settings.get_init_output(block_index), shape)
    zeros = jnp.zeros(shape, get_default_float())
    as_source = Source(spec.name, Signal.INPUTS)
    is_input_copied = any(as_source in group.sources for group in plan.architecture.groups)
    return BlockState(
        output=output,
        output_memory=tuple(output for stage in spec.output_types[:-1] if stage.has_memory),
        input_memory=tuple(zeros for stage in spec.input_pipeline.stages if stage.has_memory),
        input=zeros if is_input_copied else None,
    )


def has_separate_memory(architecture: Architecture, group: GroupSpec) -> bool:
    """Return whether a final OUT_INTEGR's memory and output have different derivatives."""
    return architecture.lens_compatible and group.output_types[-1] is out_integr


def separate_last_memories(plan: ExecutionPlan, states: BlockStates) -> BlockStates:
    """Append `output` to `output_memory` where `has_separate_memory` applies."""
    return {
        index: state._replace(output_memory=(*state.output_memory, state.output))
        if has_separate_memory(plan.architecture, plan.blocks[index].spec)
        else state
        for index, state in states.items()
    }
