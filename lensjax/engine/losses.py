"""A tick's errors and costs, its criterion, and the objective that training minimizes."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.batch_context import BatchContext
from lensjax.engine.fused_losses import FUSED_LOSSES
from lensjax.engine.plan import BlockArrays, ExecutionPlan
from lensjax.engine.tick import TickSignals
from lensjax.network.costs import COST_TRAINING_FACTORS, COSTS, CRITERIA
from lensjax.network.error_types import MAX_TARGETS, adjust_target
from lensjax.utils.arrays import get_default_float
from lensjax.utils.derivatives import clip_straight_through
from lensjax.utils.types import NetworkType

# The LENS program looks the logistic function up in a table of this range.
_LENS_LOGIT_RANGE = (-16.0, 16.0)
_LENS_OUTPUT_RANGE = tuple(1 / (1 + math.exp(-logit)) for logit in _LENS_LOGIT_RANGE)


class LossTerms(NamedTuple):
    """Errors and costs, before the division by `ticks_per_interval`.

    Attributes:
        errors: `[example, unit]` for each block with an error type.
        cost: The reported output cost, `[example]`.
        penalty: The output cost that training minimizes, `[example]`.
    """

    errors: BlockArrays
    cost: Array
    penalty: Array

    def add(self, other: LossTerms) -> LossTerms:
        return jax.tree.map(jnp.add, self, other)


def init_loss_terms(plan: ExecutionPlan, example_count: int) -> LossTerms:
    errors = {
        index: jnp.zeros((example_count, block.size), get_default_float())
        for index, block in plan.dynamic_blocks.items()
        if block.spec.errors
    }
    zeros = jnp.zeros(example_count, get_default_float())
    return LossTerms(errors, zeros, zeros)


def compute_loss_terms(
    plan: ExecutionPlan,
    context: BatchContext,
    signals: TickSignals,
    is_scored: Array,
    output_perturbations: BlockArrays | None = None,
) -> LossTerms:
    """Return one tick's terms, with zeros for the examples where `is_scored` is false.

    `output_perturbations` are zeros that were added to `signals.outputs` to record derivatives.
    """
    errors, cost, penalty = init_loss_terms(plan, len(is_scored))
    for index, block in plan.dynamic_blocks.items():
        y = signals.outputs[index]
        if block.spec.errors:
            perturbation = (output_perturbations or {}).get(index)
            errors[index] = _compute_errors(plan, context, signals, index, is_scored, perturbation)
        for name in block.spec.costs:
            state, settings = context.settings.states[index], context.settings.losses[index]
            costs = COSTS[name](state, y, settings.output_cost_peak) * settings.output_cost_scale
            total = jnp.where(is_scored, context.mask_lesioned_units(index, costs).sum(-1), 0)
            cost, penalty = cost + total, penalty + total * COST_TRAINING_FACTORS.get(name, 1)
        if block.spec.generates_derivatives:
            # JAX skips the backward pass of a value that does not reach the objective.
            penalty += 0 * y[:, 0]
    return LossTerms(errors, cost, penalty)


def _compute_errors(
    plan: ExecutionPlan,
    context: BatchContext,
    signals: TickSignals,
    index: int,
    is_scored: Array,
    perturbation: Array | None,
) -> Array:
    spec, settings = plan.blocks[index].spec, context.settings.losses[index]
    x, y = signals.last_stage_inputs.get(index), signals.outputs[index]
    # Masking the target, and not the error, keeps an infinite slope out of the gradient.
    target = jnp.where(is_scored[:, None], signals.targets[index], jnp.nan)
    target = context.mask_lesioned_units(index, target, jnp.nan)
    adjusted_target = adjust_target(y, target, settings.target_radius, settings.zero_error_radius)
    terms = []
    for error_type in spec.errors:
        fused_loss = FUSED_LOSSES.get((spec.output_types[-1], error_type))
        is_clipped = plan.architecture.lens_compatible and error_type.name == "CROSS_ENTROPY"
        is_clipped &= spec.has("LOGISTIC")
        if fused_loss is None or x is None:
            bounded_y = clip_straight_through(y, *_LENS_OUTPUT_RANGE) if is_clipped else y
            terms.append(error_type(bounded_y, adjusted_target))
        else:
            logits = fused_loss.compute_logits(context.get_group_state(index), x)
            logits = clip_straight_through(logits, *_LENS_LOGIT_RANGE) if is_clipped else logits
            terms.append(fused_loss.compute_errors(logits, y, adjusted_target))
            if perturbation is not None:  # A fused loss has no derivative by the output.
                term = error_type(jax.lax.stop_gradient(y) + perturbation, adjusted_target)
                terms.append(term - jax.lax.stop_gradient(term))
        if error_type.name in MAX_TARGETS:  # A traced or copied target was not validated.
            is_invalid = (target < 0) | (target > MAX_TARGETS[error_type.name])
            terms.append(jnp.where(is_invalid, jnp.nan, 0))
    return sum(terms[1:], terms[0]) * settings.error_scale


def is_at_criterion(plan: ExecutionPlan, context: BatchContext, signals: TickSignals) -> Array:
    """Return, for each example, whether some group has a criterion and all such groups meet it."""
    violations = [
        reduce_any_unit(
            CRITERIA[block.spec.criterion](
                signals.outputs[index],
                context.mask_lesioned_units(index, signals.targets[index], jnp.nan),
                context.settings.criteria[index],
            )
        )
        for index, block in plan.dynamic_blocks.items()
        if block.spec.criterion
    ]
    if not violations:
        return jnp.zeros(context.batch.event_counts.shape, bool)
    return ~jnp.stack(violations).any(0)


def get_error_weights(context: BatchContext) -> Array:
    """Return the factor of each example's error."""
    return jnp.where(context.settings.network.pseudo_example_freq > 0, context.batch.frequency, 1)


def sum_errors(context: BatchContext, terms: LossTerms) -> Array:
    """Return each example's weighted error."""
    return sum(errors.sum(-1) for errors in terms.errors.values()) * get_error_weights(context)


def compute_objective(plan: ExecutionPlan, context: BatchContext, terms: LossTerms) -> Array:
    ticks_per_interval = plan.architecture.ticks_per_interval
    cost_strength = context.settings.network.output_cost_strength / ticks_per_interval
    total = (sum_errors(context, terms) + cost_strength * terms.penalty).sum()
    return total / ticks_per_interval if plan.architecture.type is NetworkType.CONTINUOUS else total


def reduce_any_unit(flags: Array) -> Array:
    """Return `flags.any(-1)`. XLA vectorizes a sum of floats, but not a reduction of Booleans."""
    return flags.astype(jnp.float32).sum(-1) > 0
