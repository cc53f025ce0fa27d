"""The link sum of a block: the part of its net input that comes from its incoming links."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine import link_kernels
from lensjax.engine.batch_context import BatchContext, get_initial_output
from lensjax.engine.blocks import ProjectionBlock
from lensjax.engine.clock import TickInfo
from lensjax.engine.packed_batch import select_event
from lensjax.engine.parameter_layout import PackedMatrices
from lensjax.engine.plan import BlockArrays, ExecutionPlan, Strategy
from lensjax.examples.storage import Patterns
from lensjax.network.input_types import LINEAR_INPUTS, LinkInput
from lensjax.utils.arrays import get_default_float


class NetInputParams(NamedTuple):
    """The weights, and the sums from constant blocks, which are equal on every tick of an event.

    Attributes:
        weights: The matrix of each projection block.
        links: Which of those links exist.
        current_sums: By target block, `[example, event, unit]`, from undelayed links.
        delayed_sums: The same from delayed links, which apply one tick later.
        initial_sums: What the delayed links contribute on the first tick, `[1, unit]`.
    """

    weights: Sequence[Array]
    links: Sequence[Array]
    current_sums: dict[int, Array]
    delayed_sums: dict[int, Array]
    initial_sums: dict[int, Array]


def precompute_net_inputs(
    plan: ExecutionPlan, context: BatchContext, packed_weights: PackedMatrices
) -> NetInputParams:
    def add_term(sums: dict[int, Array], target: int, senders: Patterns, matrix: Array) -> None:
        if plan.strategy is Strategy.BPTT:
            term = link_kernels.compute_constant_dot_product(senders, matrix)
        else:
            term = link_kernels.compute_dot_product(senders, matrix)
        sums[target] = sums.get(target, 0) + term

    weights = [*map(jnp.asarray, plan.layout.split_pool(packed_weights))]
    links = [*map(jnp.asarray, plan.layout.split_pool(context.settings.links))]
    params = NetInputParams(weights, links, {}, {}, {})
    for block, matrix in zip(plan.projection_blocks, weights, strict=True):
        if _is_precomputed(plan, block):
            # Masking the weights, and not the outputs, keeps sparse patterns sparse.
            matrix = context.mask_lesioned_units(block.source, matrix.T).T
            sums = params.delayed_sums if block.is_delayed else params.current_sums
            add_term(sums, block.target, context.constant_outputs[block.source], matrix)
            if block.is_delayed:
                if block.source in plan.blocks_without_history:
                    matrix = jax.lax.stop_gradient(matrix)
                initial_output = get_initial_output(plan, context, block.source)
                add_term(params.initial_sums, block.target, initial_output, matrix)
    return params


def compute_link_sum(
    plan: ExecutionPlan,
    params: NetInputParams,
    block_index: int,
    previous_outputs: BlockArrays,
    current_outputs: BlockArrays,
    info: TickInfo,
) -> Array:
    """Return a block's link sum, `[example, unit]`. For PRODUCT it is a product."""
    link_input, terms = plan.blocks[block_index].spec.link_input, []
    if block_index in params.current_sums:
        terms.append(select_event(params.current_sums[block_index], info.event))
    if block_index in params.delayed_sums:
        delayed_sum = select_event(params.delayed_sums[block_index], info.previous_event)
        is_first_tick = info.previous_event[:, None] < 0
        terms.append(jnp.where(is_first_tick, params.initial_sums[block_index], delayed_sum))
    for block, weights, links in zip(
        plan.projection_blocks, params.weights, params.links, strict=True
    ):
        if block.target != block_index or _is_precomputed(plan, block):
            continue
        senders = (previous_outputs if block.is_delayed else current_outputs)[block.source]
        match link_input:
            case LinkInput.DISTANCE:
                terms.append(link_kernels.compute_distance(senders, weights, links))
            case LinkInput.PRODUCT:
                terms.append(link_kernels.compute_product(senders, weights, links))
            case _:
                terms.append(link_kernels.compute_dot_product(senders, weights))
    is_product = link_input is LinkInput.PRODUCT
    shape = len(info.event), plan.blocks[block_index].size
    total = jnp.full(shape, 1 if is_product else 0, get_default_float())
    for term in terms:
        total = total * term if is_product else total + term
    return total


def _is_precomputed(plan: ExecutionPlan, block: ProjectionBlock) -> bool:
    is_linear = plan.blocks[block.target].spec.link_input in LINEAR_INPUTS
    return is_linear and plan.blocks[block.source].is_constant
