"""The two orders in which replayed ticks pass their derivatives back."""

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.block_state import BlockStates
from lensjax.engine.replay import TickGradients, TickReplay
from lensjax.engine.tick_history import TickResiduals
from lensjax.utils.control_flow import (
    allocate_zeros,
    concatenate_trees,
    read_index,
    reduce_max_unbatched,
    select_rows,
    write_index,
)


def run_full_bptt(replay: TickReplay, ticks: TickResiduals, cotangent: Array) -> TickGradients:
    """Loop from the last tick that ran back to the first."""

    @jax.jit(inline=True)  # eval_shape and while_loop then share one trace.
    def compute_vjp(tick: TickResiduals, states_cotangent: BlockStates) -> TickGradients:
        return replay.compute_vjp(tick, states_cotangent, cotangent)

    first_tick = read_index(ticks, jnp.int32(0))
    shapes = jax.eval_shape(compute_vjp, first_tick, replay.get_states(first_tick))
    buffers = allocate_zeros(shapes.perturbations, len(ticks.info.is_active))

    def run_iteration(loop: tuple[Array, TickGradients]) -> tuple[Array, TickGradients]:
        tick_index, total = loop
        gradients = compute_vjp(read_index(ticks, tick_index), total.states)
        return tick_index - 1, TickGradients(
            write_index(total.perturbations, tick_index, gradients.perturbations),
            gradients.states,
            jax.tree.map(jnp.add, total.context_leaves, gradients.context_leaves),
        )

    tick_count = reduce_max_unbatched(ticks.info.is_active.any(1).sum(dtype=jnp.int32))
    initial_loop = tick_count - 1, allocate_zeros(shapes)._replace(perturbations=buffers)
    _, gradients = jax.lax.while_loop(lambda loop: loop[0] >= 0, run_iteration, initial_loop)
    return gradients


def run_truncated_bptt(replay: TickReplay, ticks: TickResiduals, cotangent: Array) -> TickGradients:
    """Process all ticks in parallel, once for each tick that an error is propagated through.

    The ticks of the context's history, if it has one, precede those of the example.
    """
    plan, history, offset = replay.plan, replay.context.history, replay.plan.history_length
    all_ticks = ticks if history is None else concatenate_trees(history.residuals, ticks)
    zero_states, zero_objective = allocate_zeros((replay.get_states(all_ticks), cotangent))

    def compute_vjps(states_cotangents: BlockStates, objective_cotangent: Array) -> TickGradients:
        gradients = jax.vmap(replay.compute_vjp, (0, 0, None))(
            ticks, jax.tree.map(lambda x: x[offset:], states_cotangents), objective_cotangent
        )
        if history is None:
            return gradients
        history_cotangents = jax.tree.map(lambda x: x[:offset], states_cotangents)
        history_gradients = jax.vmap(replay.compute_vjp, (0, 0, None, 0))(
            history.residuals, history_cotangents, zero_objective, history
        )
        return concatenate_trees(history_gradients, gradients)

    def shift_back(state_gradients: BlockStates) -> BlockStates:
        """Turn the gradients of each tick's previous states into the previous tick's cotangents."""
        if history is not None:
            continues = all_ticks.info.tick_index > 0  # Other groups were reset before this tick.
            state_gradients = {
                index: state
                if plan.blocks[index].spec.has_carry
                else select_rows(continues, state, zero_states[index])
                for index, state in state_gradients.items()
            }
        shifted = jax.tree.map(lambda x: jnp.concatenate([x[1:], 0 * x[:1]]), state_gradients)
        return select_rows(all_ticks.info.is_active, shifted, zero_states) if history else shifted

    def propagate_one_tick(
        carry: tuple[TickGradients, BlockStates], _: None
    ) -> tuple[tuple[TickGradients, BlockStates], None]:
        total, state_gradients = carry
        gradients = compute_vjps(shift_back(state_gradients), zero_objective)
        if plan.architecture.generates_derivatives:
            # A tick generates its own derivatives only in the first pass.
            generated = compute_vjps(zero_states, zero_objective)
            gradients = jax.tree.map(jnp.subtract, gradients, generated)
        return (jax.tree.map(jnp.add, total, gradients), gradients.states), None

    total = compute_vjps(zero_states, cotangent)
    if history is not None:  # Its ticks made their first pass with their own example.
        total = jax.tree.map(lambda x: x.at[:offset].set(0), total)
    if pass_count := min(plan.architecture.backprop_ticks, offset + plan.tick_count) - 1:
        (total, _), _ = jax.lax.scan(propagate_one_tick, (total, total.states), length=pass_count)
    return TickGradients(
        total.perturbations,
        read_index(total.states, jnp.int32(offset)),
        jax.tree.map(lambda leaf: leaf.sum(0), total.context_leaves),
    )
