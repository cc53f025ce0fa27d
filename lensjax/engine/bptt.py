"""Backpropagation through time, by replaying each tick.

Differentiating the forward loop would store every intermediate value, accumulate each weight's
gradient tick by tick, and prevent early ending. Instead, the loop stores only states and net
inputs. `jax.vjp` of the same `compute_tick` gives the derivatives of the link sums, and one matrix
product for each projection block turns those into weight gradients.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from lensjax.engine.backward_loops import run_full_bptt, run_truncated_bptt
from lensjax.engine.batch_context import BatchContext, get_constant_outputs, get_outputs
from lensjax.engine.block_state import separate_last_memories
from lensjax.engine.losses import compute_objective
from lensjax.engine.net_input import NetInputParams, compute_link_sum
from lensjax.engine.plan import Channel, ExecutionPlan
from lensjax.engine.replay import (
    ContextLeaves,
    OutputCotangents,
    Perturbations,
    TickGradients,
    TickReplay,
    get_perturbation_key,
)
from lensjax.engine.tick import InterceptPoint
from lensjax.engine.tick_history import TickResiduals, append_ticks
from lensjax.engine.unroll import UnrollOutput, unroll_events
from lensjax.utils.arrays import get_default_float
from lensjax.utils.control_flow import concatenate_trees
from lensjax.utils.types import NetworkType


class _Residuals(NamedTuple):
    params: NetInputParams
    context: BatchContext
    context_leaves: ContextLeaves
    ticks: TickResiduals


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def unroll_with_bptt(
    plan: ExecutionPlan, params: NetInputParams, context: BatchContext
) -> tuple[Array, UnrollOutput]:
    """Return the objective and the output."""
    store_residuals = bool(plan.derivative_channels or plan.history_length)
    objective, output, _ = _unroll(plan, params, context, store_residuals)
    return objective, output


def _unroll(
    plan: ExecutionPlan, params: NetInputParams, context: BatchContext, store_residuals: bool
) -> tuple[Array, UnrollOutput, TickResiduals | None]:
    output, ticks = unroll_events(plan, params, context, store_residuals)
    if ticks is not None and context.history is not None:
        history = append_ticks(plan, context.history, ticks, context.batch, context.keys)
        output = output._replace(history=history)
    if ticks is not None and plan.derivative_channels:
        residuals = _Residuals(params, context, [None] * len(jax.tree.leaves(context)), ticks)
        output = _add_derivative_records(plan, residuals, output)
    return compute_objective(plan, context, output.loss_terms), output, ticks


def _run_forward(
    plan: ExecutionPlan, marked_params: NetInputParams, marked_context: BatchContext
) -> tuple[tuple[Array, UnrollOutput], _Residuals]:
    params, context = jax.tree.map(lambda leaf: leaf.value, (marked_params, marked_context))
    # Usually only `params` is differentiated. Gains, other settings and patterns may be too.
    leaves = [leaf.value if leaf.perturbed else None for leaf in jax.tree.leaves(marked_context)]
    objective, output, ticks = _unroll(plan, params, context, store_residuals=True)
    assert ticks is not None
    return (objective, output), _Residuals(params, context, leaves, ticks)


def _run_backward(
    plan: ExecutionPlan, residuals: _Residuals, cotangents: tuple[Array, UnrollOutput]
) -> tuple[NetInputParams | None, BatchContext | None]:
    objective, output = jax.tree.map(
        lambda x: None if isinstance(x, SymbolicZero) else x, cotangents
    )
    context, signals = residuals.context, output.records.signals
    if any(signals[channel] is not None for channel in plan.derivative_channels):
        raise ValueError(
            "Recorded `input_derivs` and `output_derivs` cannot be differentiated. Wrap them in "
            "jax.lax.stop_gradient, or take a second derivative of lj.loss."
        )
    if jax.tree.leaves((output.loss_terms, signals, output.final_states)):
        output_cotangents = OutputCotangents(
            objective=objective,
            loss_terms=output.loss_terms,
            signals={channel: signals[channel] for channel in plan.tick_channels},
            final_states=output.final_states,
            last_ticks=residuals.ticks.info.is_active.sum(0, dtype=jnp.int32) - 1,
        )
        one = jnp.ones((), get_default_float())
        gradients = _backpropagate(plan, residuals, one, (), output_cotangents)
    elif objective is not None:
        gradients = _backpropagate(plan, residuals, objective, ())
    else:
        return None, None
    _, separation_vjp = jax.vjp(
        functools.partial(separate_last_memories, plan), context.initial_states
    )
    (states_gradient,) = separation_vjp(gradients.states)
    context_gradient = jax.tree.unflatten(jax.tree.structure(context), gradients.context_leaves)
    return (
        _compute_params_gradient(plan, residuals, gradients.perturbations),
        context_gradient._replace(initial_states=states_gradient),
    )


unroll_with_bptt.defvjp(_run_forward, _run_backward, symbolic_zeros=True)


def _compute_params_gradient(
    plan: ExecutionPlan, residuals: _Residuals, link_sum_gradients: Perturbations
) -> NetInputParams:
    context, ticks = residuals.context, residuals.ticks
    if context.history is not None:
        ticks = concatenate_trees(context.history.residuals, ticks)

    def compute_link_sums(params: NetInputParams, tick: TickResiduals) -> Perturbations:
        previous_outputs = get_outputs(plan, context, tick.states, tick.info.previous_event)
        for index in plan.blocks_without_history:
            is_first_tick = tick.info.tick_index == 0
            previous_outputs[index] = jnp.where(is_first_tick, 0, previous_outputs[index])
        current_outputs = tick.outputs | get_constant_outputs(plan, context, tick.info.event)
        return {
            (InterceptPoint.LINK_SUM, index): compute_link_sum(
                plan, params, index, previous_outputs, current_outputs, tick.info
            )
            for index in tick.inputs
        }

    _, link_sums_vjp = jax.vjp(
        lambda params: jax.vmap(compute_link_sums, (None, 0))(params, ticks), residuals.params
    )
    (gradient,) = link_sums_vjp(link_sum_gradients)
    return gradient


def _add_derivative_records(
    plan: ExecutionPlan, residuals: _Residuals, output: UnrollOutput
) -> UnrollOutput:
    """Record the objective's derivatives for the plan's `derivative_channels`."""
    cotangent = jnp.ones((), output.loss_terms.cost.dtype)
    gradients = _backpropagate(plan, residuals, cotangent, plan.derivative_channels)
    signals = output.records.signals | {
        channel: gradients.perturbations[get_perturbation_key(channel)][plan.history_length :]
        for channel in plan.derivative_channels
    }
    return output._replace(records=output.records._replace(signals=signals))


def _backpropagate(
    plan: ExecutionPlan,
    residuals: _Residuals,
    cotangent: Array,
    channels: tuple[Channel, ...],
    output_cotangents: OutputCotangents | None = None,
) -> TickGradients:
    """Return the perturbations' gradients for each tick, and the other gradients in total."""
    architecture = plan.architecture
    replay = TickReplay(
        plan,
        residuals.params,
        residuals.context,
        residuals.context_leaves,
        channels,
        output_cotangents,
    )
    if architecture.type.truncates_derivatives:
        return run_truncated_bptt(replay, residuals.ticks, cotangent)
    if architecture.type is not NetworkType.CONTINUOUS or not architecture.generates_derivatives:
        return run_full_bptt(replay, residuals.ticks, cotangent)
    # The objective is divided by ticks_per_interval. This divides the generated derivatives too.
    gradients = run_full_bptt(replay, residuals.ticks, cotangent * architecture.ticks_per_interval)
    return jax.tree.map(lambda leaf: leaf / architecture.ticks_per_interval, gradients)
