"""The one definition of a tick: net inputs, outputs and targets, in the network's order."""

import functools
import operator
from collections.abc import Callable
from enum import IntEnum, StrEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.batch_context import BatchContext, get_constant_outputs, get_outputs
from lensjax.engine.block_state import BlockStates
from lensjax.engine.clock import TickInfo
from lensjax.engine.net_input import NetInputParams, compute_link_sum
from lensjax.engine.packed_batch import get_event_patterns
from lensjax.engine.plan import BlockArrays, Channel, ExecutionPlan
from lensjax.network.architecture import Source
from lensjax.network.type_resolution import has_basic_output
from lensjax.outputs.basic import out_boltz
from lensjax.outputs.pipeline import Pipeline, StageResults
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import get_default_float, mask_lesioned_units
from lensjax.utils.control_flow import select_rows
from lensjax.utils.types import Signal


class InterceptPoint(StrEnum):
    LINK_SUM = "link_sum"
    INPUT = "input"
    OUTPUT = "output"


type InterceptFn = Callable[[InterceptPoint, int, Array], Array]
"""Receives a point, a block index and the values there, and returns the values to use."""


class TickSignals(NamedTuple):
    """All that a tick computes. `last_stage_inputs` is what each last output stage received."""

    outputs: BlockArrays
    inputs: BlockArrays
    external_inputs: BlockArrays
    targets: BlockArrays
    last_stage_inputs: BlockArrays

    def get(self, channel: Channel) -> Array:
        signals = {
            Signal.OUTPUTS: self.outputs,
            Signal.INPUTS: self.inputs,
            Signal.EXTERNAL_INPUTS: self.external_inputs,
            Signal.TARGETS: self.targets,
        }
        return signals[channel.signal][channel.block_index]


def compute_tick(
    plan: ExecutionPlan,
    params: NetInputParams,
    context: BatchContext,
    states: BlockStates,
    info: TickInfo,
    intercept_fn: InterceptFn = lambda point, block_index, values: values,
) -> tuple[BlockStates, TickSignals]:
    """Return the states after one tick, and its signals."""
    tick = _Tick(plan, params, context, states, info, intercept_fn)
    steps = tick.update_input, tick.update_output, tick.update_target
    if plan.architecture.type.is_synchronous:
        for step in steps:
            for block_index in range(len(plan.blocks)):
                step(block_index)
    else:
        for block_index in range(len(plan.blocks)):
            for step in steps:
                step(block_index)
    return tick.states, tick.signals


def get_signals(
    plan: ExecutionPlan, context: BatchContext, states: BlockStates, event: Array
) -> TickSignals:
    """Return the signals of a network that is in `states` on `event`, without running a tick."""
    batch, sizes = context.batch, dict(enumerate(block.size for block in plan.blocks))
    zeros = {i: jnp.zeros((len(event), size), get_default_float()) for i, size in sizes.items()}
    return TickSignals(
        outputs=get_outputs(plan, context, states, event),
        inputs=zeros | {i: state.input for i, state in states.items() if state.input is not None},
        external_inputs={
            i: get_event_patterns(batch.inputs.get(i), size, event) for i, size in sizes.items()
        },
        targets={
            i: get_event_patterns(batch.targets.get(i), size, event) for i, size in sizes.items()
        },
        last_stage_inputs={},
    )


class _PipelineIndex(IntEnum):
    INPUT = 0
    OUTPUT = 1


class _Tick:
    """A tick in progress. A block's signals are those of the previous tick until it is updated."""

    def __init__(
        self,
        plan: ExecutionPlan,
        params: NetInputParams,
        context: BatchContext,
        states: BlockStates,
        info: TickInfo,
        intercept_fn: InterceptFn,
    ) -> None:
        self.plan, self.params, self.context = plan, params, context
        self.info, self.intercept_fn, self.states = info, intercept_fn, dict(states)
        self.previous_outputs = get_outputs(plan, context, states, info.previous_event)
        self.constant_outputs = get_constant_outputs(plan, context, info.event)
        signals = get_signals(plan, context, states, info.event)
        self.signals = signals._replace(outputs=dict(self.previous_outputs))

    def update_input(self, index: int) -> None:
        if index not in self.states:
            return
        spec, state = self.plan.blocks[index].spec, self.states[index]
        x = jnp.zeros_like(state.output)
        if spec.link_input:
            current_outputs = self.signals.outputs | self.constant_outputs
            x = compute_link_sum(
                self.plan, self.params, index, self.previous_outputs, current_outputs, self.info
            )
            x = self.intercept_fn(InterceptPoint.LINK_SUM, index, x)
        is_updated = self._find_unclamped_groups(index)
        group_state = self._build_group_state(
            index, _PipelineIndex.INPUT, state.input_memory, is_updated
        )
        memory, values = self._run_pipeline(spec.input_pipeline, group_state, x)
        x = self.intercept_fn(
            InterceptPoint.INPUT, index, mask_lesioned_units(is_updated, values[-1])
        )
        self.signals.inputs[index] = x = self.context.mask_lesioned_units(index, x)
        if spec.input_types[-1:] == ("IN_INTEGR",) and not self.plan.architecture.lens_compatible:
            memory = (*memory[:-1], x)  # The memory is the intercepted value.
        if is_updated is not None:
            memory = select_rows(is_updated, memory, state.input_memory)
        stored_input = None if state.input is None else x
        self.states[index] = state._replace(input_memory=memory, input=stored_input)

    def update_output(self, index: int) -> None:
        if index not in self.states:
            self.signals.outputs[index] = self.constant_outputs[index]
            return
        spec, state = self.plan.blocks[index].spec, self.states[index]
        memory = state.output_memory
        if len(memory) < sum(stage.has_memory for stage in spec.output_types):
            memory = (*memory, state.output)
        if spec.output_types[0] is out_boltz:  # It integrates from the group's final output.
            memory = (state.output, *memory[1:])
        x = self.signals.inputs[index]
        x = x if has_basic_output(spec.output_types) else jnp.zeros_like(x)
        group_state = self._build_group_state(index, _PipelineIndex.OUTPUT, memory)
        memory, values = self._run_pipeline(spec.output_pipeline, group_state, x)
        self.signals.last_stage_inputs[index] = values[-2]
        y = self.intercept_fn(InterceptPoint.OUTPUT, index, values[-1])
        self.signals.outputs[index] = y = self.context.mask_lesioned_units(index, y)
        memory = memory[: len(state.output_memory)]
        self.states[index] = state._replace(output=y, output_memory=memory)

    def update_target(self, index: int) -> None:
        for target in self._read_sources(self.plan.blocks[index].spec.target_sources):
            self.signals.targets[index] = jax.lax.stop_gradient(target)

    def _find_unclamped_groups(self, index: int) -> Array | None:
        """Return false for the units of a HARD_CLAMP group if all unlesioned ones are clamped.

        The input types of such a group do not run. None means that this cannot apply.
        """
        block = self.plan.blocks[index]
        if not (block.spec.input_types and block.spec.has("HARD_CLAMP")):
            return None
        external_input = self.context.mask_lesioned_units(
            index, self.signals.external_inputs[index]
        )
        is_absent = jnp.isnan(external_input)
        parts = (is_absent[:, units] for units in block.slices.values())
        return jnp.hstack([jnp.broadcast_to(x.any(1, keepdims=True), x.shape) for x in parts])

    def _read_sources(self, sources: tuple[Source, ...]) -> tuple[Array, ...]:
        indices = self.plan.block_indices
        return tuple(self.signals.get(Channel(s.signal, indices[s.group])) for s in sources)

    def _build_group_state(
        self,
        index: int,
        pipeline_index: _PipelineIndex,
        memory: tuple[Array, ...],
        is_updated: Array | None = None,
    ) -> GroupState:
        spec, info, context = self.plan.blocks[index].spec, self.info, self.context
        is_input = pipeline_index is _PipelineIndex.INPUT
        # SOFT_CLAMP reads the gain setting, and never a trained gain.
        state = context.settings.states[index] if is_input else context.get_group_state(index)
        # An example that has ended must generate no derivatives.
        masks = [
            state.alive,
            is_updated,
            info.is_active[:, None] if spec.generates_derivatives else None,
        ]
        masks = [mask for mask in masks if mask is not None]
        keys = None
        if spec.reads_key and context.keys is not None:
            groups = self.plan.architecture.groups
            stream = (info.tick_index * len(groups) + groups.index(spec)) * 2 + int(pipeline_index)
            streams = jnp.broadcast_to(stream, info.event.shape)
            keys = jax.vmap(jax.random.fold_in)(context.keys, streams)
        return state.replace_unchecked(
            external_input=self.signals.external_inputs[index],
            target=self.signals.targets[index],
            in_grace_period=info.in_grace_period[:, None],
            source=self._read_sources(spec.input_sources if is_input else spec.output_sources),
            previous=memory,
            alive=functools.reduce(operator.and_, masks) if masks else None,
            key=keys,
        )

    def _run_pipeline(self, pipeline: Pipeline, state: GroupState, x: Array) -> StageResults:
        """Random and custom types receive one example at a time, each with its own key."""
        run_stages = functools.partial(
            pipeline.run_stages, delay_integrators=self.plan.architecture.lens_compatible
        )
        if all(stage.is_built_in and "key" not in stage.needs for stage in pipeline.stages):
            return run_stages(state.replace_unchecked(key=None), x)
        state = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (len(x), *leaf.shape[1:])) if leaf.ndim else leaf,
            state,
        )
        state_axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, state)
        return jax.vmap(run_stages, (state_axes, 0))(state, x)
