"""One weight update, in the engine's layout."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine.block_settings import BlockSettings, pack_params, resolve_block_settings
from lensjax.engine.carry import Carry
from lensjax.engine.packed_batch import PackedBatch
from lensjax.engine.parameter_layout import PackedMatrices, PackedParams
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.polarity_tracking import compute_group_means
from lensjax.engine.recording import Scores
from lensjax.engine.runner import (
    MAX_PLAIN_SUM_LENGTH,
    derive_example_keys,
    run_microbatch,
    scan_microbatches,
)
from lensjax.network.model import (
    Model,
    find_trainable_gains,
    find_trainable_links,
    find_trainable_settings,
)
from lensjax.network.settings import SettingsResolver
from lensjax.optimizers import LinkSettings, apply_step
from lensjax.polarity import PolarityAccumulator
from lensjax.training.update_rules import PackedLinkSettings, UpdateRule
from lensjax.utils.arrays import add_compensated, cast_float_leaves, get_default_float
from lensjax.utils.control_flow import allocate_zeros
from lensjax.utils.types import AnyArray, PyTree

_MIN_GAIN = 1e-8


class UpdateState(NamedTuple):
    """What an update changes.

    Attributes:
        params: A model's `Params`, or `PackedParams` between `pack_state` and `unpack_state`.
        opt_state: The optimizer's state, in the same layout.
        polarity: One accumulator for all bounded groups, or None if polarity is not tracked.
    """

    params: PyTree
    opt_state: PyTree
    carry: Carry
    polarity: PolarityAccumulator | None
    update_count: AnyArray


class LinkMasks(NamedTuple):
    """Which links exist and which are trained, in the parameter layout."""

    exists: PackedMatrices
    is_trainable: PackedMatrices


class GainSettings(NamedTuple):
    learning_rate: AnyArray
    decay: AnyArray
    is_trainable: AnyArray


class UpdateSettings(NamedTuple):
    """The settings that an update reads."""

    blocks: BlockSettings
    links: PackedLinkSettings
    gains: dict[str, GainSettings]


class UpdateMetrics(NamedTuple):
    """The batch's values before the update.

    Attributes:
        values: The `Scores`, followed by each bounded group's polarity if that is tracked. They
            share one vector, so that a loop stores them with one operation.
    """

    objective: Array
    values: Array

    @property
    def scores(self) -> Scores:
        return Scores(*self.values[: len(Scores._fields)])


class _BatchTotals(NamedTuple):
    objective: Array
    scores: Array
    polarity_sums: Array | None
    grads: PackedParams


class _RunningSum(NamedTuple):
    carry: Carry
    totals: _BatchTotals
    compensations: _BatchTotals | None


def pack_link_masks(plan: ExecutionPlan, model: Model) -> LinkMasks:
    return LinkMasks(*map(plan.layout.pack_matrices, (model.links, find_trainable_links(model))))


def pack_state(
    plan: ExecutionPlan, rule: UpdateRule, masks: LinkMasks, state: UpdateState
) -> UpdateState:
    return state._replace(
        params=pack_params(plan, state.params, masks.exists),
        opt_state=rule.pack_state(plan.layout, state.opt_state),
    )


def unpack_state(plan: ExecutionPlan, rule: UpdateRule, state: UpdateState) -> UpdateState:
    return state._replace(
        params=plan.layout.unpack(state.params),
        opt_state=rule.unpack_state(plan.layout, state.opt_state),
    )


def resolve_update_settings(plan: ExecutionPlan, model: Model, masks: LinkMasks) -> UpdateSettings:
    architecture, layout = plan.architecture, plan.layout
    resolver = SettingsResolver(architecture, cast_float_leaves(model.settings))
    link_setting_names = [name for name in LinkSettings._fields if name != "trainable"]
    links = tuple(
        LinkSettings(
            **{name: resolver.gather(name, scope_indices) for name in link_setting_names},
            trainable=trainable,
        )
        for scope_indices, trainable in zip(
            layout.get_scope_indices(architecture),
            masks.is_trainable,
            strict=True,
        )
    )
    gains = {
        name: GainSettings(
            resolver.get("adaptive_gain_rate", name), resolver.get("gain_decay", name), is_trainable
        )
        for name, is_trainable in find_trainable_gains(model).items()
    }
    # A trainable setting has its group's rate and momentum, and neither decay nor bounds.
    masks_by_setting = find_trainable_settings(model)
    setting_links = {
        key: LinkSettings(
            learning_rate=resolver.get("learning_rate", group),
            momentum=resolver.get("momentum", group),
            weight_decay=0.0,
            trainable=masks_by_setting[key],
        )
        for key, (_, group) in architecture.trainable_settings.items()
    }
    blocks = resolve_block_settings(plan, model, masks.exists)
    return UpdateSettings(blocks, (links, setting_links), gains)


def apply_update[Microbatch](
    plan: ExecutionPlan,
    rule: UpdateRule,
    settings: UpdateSettings,
    state: UpdateState,
    microbatches: Microbatch,
    load_fn: Callable[[Microbatch], PackedBatch],
    noise_key: Array | None,
) -> tuple[UpdateState, UpdateMetrics]:
    """Sum the gradient over `microbatches`, and apply one step to a packed `state`.

    `microbatches` is a pytree with a leading microbatch axis. `load_fn` turns one into a batch.
    """
    carry, totals = _accumulate_batch(plan, settings, state, microbatches, load_fn, noise_key)
    optimized = state.params.optimized
    steps, opt_state = rule.compute_steps(
        plan.layout,
        totals.grads.optimized,
        state.opt_state,
        optimized,
        settings.links,
        totals.objective,
    )
    weights, trained_settings = jax.tree.map(apply_step, optimized, steps, settings.links)
    params = PackedParams(
        weights=weights,
        settings=trained_settings,
        gains=jax.tree.map(_update_gains, state.params.gains, totals.grads.gains, settings.gains),
    )
    polarity, values = state.polarity, totals.scores
    if polarity is not None and totals.polarity_sums is not None:
        polarity = polarity.add(totals.polarity_sums)
        group_means = compute_group_means(plan.architecture, totals.polarity_sums)
        values = jnp.concatenate([values, group_means])
    next_state = UpdateState(params, opt_state, carry, polarity, state.update_count + 1)
    return next_state, UpdateMetrics(totals.objective, values)


def derive_member_keys(key: Array, seed: AnyArray) -> tuple[Array, Array]:
    """Return one member's keys for the order of examples and for noise."""
    order_key, noise_key = jax.random.split(jax.random.fold_in(key, seed))
    return order_key, noise_key


def _accumulate_batch[Microbatch](
    plan: ExecutionPlan,
    settings: UpdateSettings,
    state: UpdateState,
    microbatches: Microbatch,
    load_fn: Callable[[Microbatch], PackedBatch],
    noise_key: Array | None,
) -> tuple[Carry, _BatchTotals]:
    @jax.jit(inline=True)  # eval_shape and the loop then share one trace.
    def differentiate(carry: Carry, inputs: tuple[Microbatch, Array]) -> tuple[Carry, _BatchTotals]:
        microbatch, positions = inputs
        batch = load_fn(microbatch)
        keys = derive_example_keys(plan, noise_key, state.update_count, positions)

        def compute_objective(params: PackedParams) -> tuple[Array, PyTree]:
            next_carry, output = run_microbatch(plan, params, settings.blocks, batch, keys, carry)
            return output.objective, (next_carry, output)

        grads, (next_carry, output) = jax.grad(compute_objective, has_aux=True)(state.params)
        scores = jnp.stack([values.astype(get_default_float()) for values in output.scores]).sum(1)
        return next_carry, _BatchTotals(output.objective, scores, output.polarity_sums, grads)

    def accumulate(
        running: _RunningSum, inputs: tuple[Microbatch, Array]
    ) -> tuple[_RunningSum, None]:
        carry, terms = differentiate(running.carry, inputs)
        if running.compensations is None:
            return _RunningSum(carry, jax.tree.map(jnp.add, running.totals, terms), None), None
        sums = jax.tree.map(add_compensated, running.totals, running.compensations, terms)
        return _RunningSum(carry, *jax.tree.transpose(jax.tree.structure(terms), None, sums)), None

    microbatch_count = len(jax.tree.leaves(microbatches)[0])
    positions = jnp.arange(microbatch_count * plan.microbatch_size, dtype=jnp.int32)
    inputs = microbatches, positions.reshape(microbatch_count, -1)
    first_inputs = jax.tree.map(lambda leaf: leaf[0], inputs)
    if microbatch_count == 1:
        return differentiate(state.carry, first_inputs)
    _, shapes = jax.eval_shape(differentiate, state.carry, first_inputs)
    zeros = allocate_zeros(shapes)
    compensations = zeros if microbatch_count > MAX_PLAIN_SUM_LENGTH else None
    running, _ = scan_microbatches(
        accumulate, _RunningSum(state.carry, zeros, compensations), inputs
    )
    return running.carry, running.totals


def _update_gains(gains: Array, gradient: Array, settings: GainSettings) -> Array:
    next_gains = gains - settings.learning_rate * gradient - settings.decay * gains
    return jnp.where(settings.is_trainable, jnp.maximum(next_gains, _MIN_GAIN), gains)
