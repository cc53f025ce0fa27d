"""The vector-Jacobian product of one tick, from its stored residuals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.batch_context import BatchContext
from lensjax.engine.block_state import BlockStates, separate_last_memories
from lensjax.engine.losses import LossTerms, compute_loss_terms, compute_objective
from lensjax.engine.net_input import NetInputParams
from lensjax.engine.plan import Channel, ExecutionPlan
from lensjax.engine.tick import InterceptPoint, TickSignals, compute_tick
from lensjax.engine.tick_history import TickHistory, TickResiduals
from lensjax.utils.control_flow import allocate_zeros, read_index, select_rows
from lensjax.utils.derivatives import substitute_value
from lensjax.utils.types import Signal

type Perturbations = dict[tuple[InterceptPoint, int], Array]
"""Zeros that are added at intercept points, so that their cotangents are the derivatives there."""

type ContextLeaves = list[Array | None]
"""The leaves of a `BatchContext` that are differentiated, and None for the others."""


class TickGradients(NamedTuple):
    """`states` refers to the states before the tick."""

    perturbations: Perturbations
    states: BlockStates
    context_leaves: ContextLeaves


def get_perturbation_key(channel: Channel) -> tuple[InterceptPoint, int]:
    is_input = channel.signal is Signal.INPUT_DERIVS
    return InterceptPoint.INPUT if is_input else InterceptPoint.OUTPUT, channel.block_index


class OutputCotangents(NamedTuple):
    """The cotangents of a microbatch's outputs, with None for each that is known to be 0.

    Attributes:
        signals: By channel, with a leading tick axis.
        last_ticks: The index of each example's last tick, which produced `final_states`.
    """

    objective: Array | None
    loss_terms: LossTerms
    signals: dict[Channel, Array | None]
    final_states: BlockStates
    last_ticks: Array


class TickReplay(NamedTuple):
    """The values that all replayed ticks share.

    Attributes:
        channels: The derivatives to record.
        cotangents: If not None, a tick's scalar is the inner product of these with its outputs,
            and not its term of the objective.
    """

    plan: ExecutionPlan
    params: NetInputParams
    context: BatchContext
    context_leaves: ContextLeaves
    channels: tuple[Channel, ...]
    cotangents: OutputCotangents | None

    def get_states(self, tick: TickResiduals) -> BlockStates:
        """Return the states before `tick`, with the structure of their cotangents."""
        return separate_last_memories(self.plan, tick.states)

    def compute_vjp(
        self,
        tick: TickResiduals,
        states_cotangent: BlockStates,
        objective_cotangent: Array,
        history_tick: TickHistory | None = None,
    ) -> TickGradients:
        """`history_tick` provides the patterns and the key if `tick` is of an earlier example."""

        def replay(
            perturbations: Perturbations, states: BlockStates, context_leaves: ContextLeaves
        ) -> tuple[BlockStates, Array]:
            context = _merge_leaves(self.context, context_leaves)
            context = context if history_tick is None else _restore_example(context, history_tick)
            return self._replay(context, tick, perturbations, states)

        keys = [(InterceptPoint.LINK_SUM, index) for index in tick.inputs]
        keys += map(get_perturbation_key, self.channels)
        zeros = {(point, index): jnp.zeros_like(tick.states[index].output) for point, index in keys}
        _, replay_vjp = jax.vjp(replay, zeros, self.get_states(tick), self.context_leaves)
        return TickGradients(*replay_vjp((states_cotangent, objective_cotangent)))

    def _replay(
        self,
        context: BatchContext,
        tick: TickResiduals,
        perturbations: Perturbations,
        states: BlockStates,
    ) -> tuple[BlockStates, Array]:
        """Return the states after the tick, and its scalar."""

        def perturb(point: InterceptPoint, index: int, values: Array) -> Array:
            if point is InterceptPoint.INPUT and index in tick.inputs:
                values = substitute_value(tick.inputs[index], values)
            return (
                values + perturbations[point, index] if (point, index) in perturbations else values
            )

        plan, is_scored = self.plan, tick.info.is_scored
        states, signals = compute_tick(plan, self.params, context, states, tick.info, perturb)
        output_perturbations = {
            index: zeros
            for (point, index), zeros in perturbations.items()
            if point is InterceptPoint.OUTPUT
        }
        terms = compute_loss_terms(plan, context, signals, is_scored, output_perturbations)
        objective = compute_objective(plan, context, terms)
        if self.cotangents is None:
            return states, objective
        return states, _contract_outputs(self.cotangents, tick, objective, terms, signals, states)


def _contract_outputs(
    cotangents: OutputCotangents,
    tick: TickResiduals,
    objective: Array,
    loss_terms: LossTerms,
    signals: TickSignals,
    states: BlockStates,
) -> Array:
    def contract(cotangent: Array | None, values: Array) -> Array:
        return jnp.zeros_like(objective) if cotangent is None else (cotangent * values).sum()

    is_last_tick, final = cotangents.last_ticks == tick.info.tick_index, cotangents.final_states
    final_cotangents = select_rows(is_last_tick, final, allocate_zeros(final))
    states = {
        index: state._replace(output_memory=state.output_memory[: len(final[index].output_memory)])
        for index, state in states.items()
    }
    signal_cotangents = read_index(cotangents.signals, tick.info.tick_index)
    products = jax.tree.map(
        contract,
        (cotangents.objective, cotangents.loss_terms, signal_cotangents, final_cotangents),
        (
            objective,
            loss_terms,
            {channel: signals.get(channel) for channel in cotangents.signals},
            states,
        ),
        is_leaf=lambda node: node is None,
    )
    return jnp.stack(jax.tree.leaves(products)).sum()


def _merge_leaves(context: BatchContext, context_leaves: ContextLeaves) -> BatchContext:
    leaves, structure = jax.tree.flatten(context)
    leaves = [old if new is None else new for old, new in zip(leaves, context_leaves, strict=True)]
    return jax.tree.unflatten(structure, leaves)


def _restore_example(context: BatchContext, tick: TickHistory) -> BatchContext:
    """Return the context with one event, which holds the patterns of `tick`."""
    inputs, targets = jax.tree.map(lambda x: x[:, None], (tick.external_inputs, tick.targets))
    keys = None if context.keys is None else jax.random.wrap_key_data(tick.key_data)
    return context._replace(batch=context.batch._replace(inputs=inputs, targets=targets), keys=keys)
