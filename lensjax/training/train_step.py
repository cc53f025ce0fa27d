"""The update that `train` makes, as a pure function of a pytree."""

import copy
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from lensjax.engine.block_settings import resolve_block_settings
from lensjax.engine.carry import Carry, init_carry
from lensjax.engine.compilation import compile_for_ensemble
from lensjax.engine.ensemble_layout import EnsembleLayout
from lensjax.engine.packed_batch import PackedBatch, pack_batch
from lensjax.engine.plan import ExecutionPlan, RecordSpec
from lensjax.engine.planner import build_execution_plan
from lensjax.engine.polarity_tracking import get_bounded_sizes, pack_polarity, unpack_polarity
from lensjax.engine.runner import split_microbatches
from lensjax.engine.stale_spec import poison_if_stale
from lensjax.examples.batch import Batch
from lensjax.examples.example_set import Examples
from lensjax.network.model import Model
from lensjax.optimizers import LensOptimizer
from lensjax.polarity import Polarity
from lensjax.training.config import validate_optimizer, validate_training_targets
from lensjax.training.evaluation import parse_polarity_point
from lensjax.training.optimizer_stages import get_stage_names
from lensjax.training.optimizer_state import (
    has_ignored_settings,
    init_member_state,
    prepare_member_state,
)
from lensjax.training.update import (
    UpdateMetrics,
    UpdateState,
    apply_update,
    derive_member_keys,
    pack_link_masks,
    pack_state,
    resolve_update_settings,
    unpack_state,
)
from lensjax.training.update_rules import OptaxUpdateRule, UpdateRule, build_update_rule
from lensjax.training.validation import validate_examples, validate_noise_key, validate_single_model
from lensjax.utils.arrays import cast_float_leaves
from lensjax.utils.types import AnyArray, PyTree, RecordPoint


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrainState:
    """Everything that `train_step` reads and changes, as a pytree. `init_train_state` builds one.

    Attributes:
        model: The current model.
        opt_state: The optimizer's state.
        update_count: How many updates this state has had.
        key: The PRNG key of the noise, or None if no group reads one.
        carry: The state of the groups that are not reset between examples.
        polarity: The statistics over all updates, or None if they are not tracked.
        polarity_point: When polarity is observed. It is static.
        stage_names: The algorithm of each part of `opt_state`, by pytree path. It is static.

    Examples:
        >>> model = lj.Network([lj.Group("output", 1, "OUTPUT")]).init(jax.random.key(0))
        >>> state = lj.init_train_state(model, lj.momentum())
        >>> float(state.replace(model=state.model.set(gain=2)).model.get("gain"))
        2.0
    """

    model: Model
    opt_state: PyTree
    update_count: AnyArray
    key: Array | None
    carry: Carry
    polarity: Polarity | None
    polarity_point: RecordPoint | None = jax.tree.static()
    stage_names: tuple[tuple[str, str], ...] = jax.tree.static()

    def replace(self, **changes: PyTree) -> TrainState:
        """Return a copy with some fields replaced.

        Args:
            **changes: New values of fields, such as a lesioned `model`.

        Returns:
            The new state.
        """
        return copy.replace(self, **changes)


def init_train_state(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    key: Array | None = None,
    polarity: str | bool | None = None,
) -> TrainState:
    """Return the state from which `train_step` starts. This works under `jit` and `vmap`.

    Args:
        model: One model. Map over an ensemble with `jax.vmap`.
        optimizer: A LENS optimizer or any optax transformation.
        key: A PRNG key, which is required if a group has noise. It gives the noise that the same
            key gives in `train`.
        polarity: When to track polarity: after each "example" or "event", on every "tick", or
            None.

    Returns:
        A `TrainState` that has had no updates.

    Examples:
        >>> model = lj.Network([lj.Group("output", 1, "OUTPUT")]).init(jax.random.key(0))
        >>> int(lj.init_train_state(model, lj.momentum()).update_count)
        0
    """
    model = cast_float_leaves(validate_single_model(model, "init_train_state"))
    point, carry = parse_polarity_point(polarity), Carry({}, None)
    if model.architecture.has_carry:
        plan = build_execution_plan(model, None, 1, RecordSpec(), is_training=True)
        carry = compile_for_ensemble(_init_carry, plan, EnsembleLayout())(None, model)
    return TrainState(
        model=model,
        opt_state=init_member_state(validate_optimizer(optimizer), model),
        update_count=np.zeros((), np.int32),
        key=validate_noise_key(model.architecture, key),
        carry=carry,
        polarity=unpack_polarity(model, pack_polarity(model, None)) if point else None,
        polarity_point=point,
        stage_names=_list_stages(optimizer, model),
    )


def train_step(
    state: TrainState, batch: Examples | Batch, optimizer: optax.GradientTransformation
) -> tuple[TrainState, dict[str, PyTree]]:
    """Make one weight update, as `train` does. This works under `jit`, `scan` and `vmap`.

    It respects frozen and absent links, per-link settings, bounds, adaptive gains and carried
    state. Unlike `train`, it never stops at a criterion or at divergence. For a feed-forward
    network, the result can be differentiated, for example by the learning rate.

    Args:
        state: The result of `init_train_state` or of the previous step.
        batch: The examples of this update: a `Batch`, or a whole set.
        optimizer: An optimizer with the same kind of state as the one that `state` was made with.

    Returns:
        The next state, and the batch's scores before the update: scalars under "error", "cost",
        "correct" and "ticks", and each group's mean under "polarity" if that is tracked.

    Examples:
        >>> network = lj.Network([lj.Group("output", 1, "OUTPUT LINEAR")], rand_range=0)
        >>> examples, optimizer = lj.Examples.from_arrays({}, {"output": [[2]]}), lj.steepest(0.25)
        >>> state = lj.init_train_state(network.init(jax.random.key(0)), optimizer)
        >>> step = lambda state, _: lj.train_step(state, examples, optimizer)
        >>> state, metrics = jax.lax.scan(step, state, length=3)
        >>> metrics["error"].tolist()
        [4.0, 1.0, 0.25]
    """
    if not isinstance(state, TrainState):
        raise TypeError(
            f"`state` must be a TrainState from lj.init_train_state, got a {type(state).__name__}."
        )
    model, opt_state = validate_single_model(state.model, "train_step"), state.opt_state
    validate_examples(model, batch, is_training=True, allow_batch=True)
    validate_training_targets(model, batch)
    if _list_stages(validate_optimizer(optimizer), model) != state.stage_names:
        raise ValueError(
            "`state` was made for another kind of optimizer. Give `optimizer` to "
            "lj.init_train_state."
        )
    if isinstance(optimizer, LensOptimizer):
        opt_state = optimizer.apply_hyperparameters(opt_state)
    opt_state = prepare_member_state(optimizer, model, opt_state)
    record_spec = RecordSpec(polarity_point=state.polarity_point)
    plan = build_execution_plan(model, batch, len(batch), record_spec, is_training=True)
    step = compile_for_ensemble(_step, plan, EnsembleLayout(), build_update_rule(optimizer))
    state, metrics = step(batch.strip_metadata(), state.replace(opt_state=opt_state))
    # Only these fields change. Keeping the others lets `scan` treat them as loop constants.
    model = copy.replace(model, params=state.model.params, total_updates=state.model.total_updates)
    return state.replace(model=model), metrics


def _list_stages(
    optimizer: optax.GradientTransformation, model: Model
) -> tuple[tuple[str, str], ...]:
    return tuple(get_stage_names(optimizer, model.architecture).items())


def _init_carry(plan: ExecutionPlan, shared: None, model: Model) -> Carry:
    return init_carry(plan, resolve_block_settings(plan, model, ()))


def _step(
    plan: ExecutionPlan, rule: UpdateRule, examples: Examples | Batch, state: TrainState
) -> tuple[TrainState, dict[str, PyTree]]:
    def load_batch(indices: AnyArray) -> PackedBatch:
        return pack_batch(plan, examples.batch(indices))

    model, masks = state.model, pack_link_masks(plan, state.model)
    settings = resolve_update_settings(plan, model, masks)
    settings = settings._replace(blocks=poison_if_stale(plan, settings.blocks, examples))
    update_state = UpdateState(
        params=model.params,
        opt_state=state.opt_state,
        carry=state.carry,
        polarity=None if state.polarity is None else pack_polarity(model, state.polarity),
        update_count=state.update_count,
    )
    indices = jnp.asarray(split_microbatches(np.arange(len(examples)), plan.microbatch_size))
    noise_key = None if state.key is None else derive_member_keys(state.key, model.seed)[1]
    update_state, metrics = apply_update(
        plan,
        rule,
        settings,
        pack_state(plan, rule, masks, update_state),
        indices,
        load_batch,
        noise_key,
    )
    params, opt_state, carry, polarity, update_count = unpack_state(plan, rule, update_state)
    if isinstance(rule, OptaxUpdateRule):  # Traced settings could not be validated.
        is_invalid = has_ignored_settings(model, opt_state)
        params = jax.tree.map(lambda values: jnp.where(is_invalid, jnp.nan, values), params)
    next_state = state.replace(
        model=copy.replace(model, params=params, total_updates=model.total_updates + 1),
        opt_state=opt_state,
        update_count=update_count,
        carry=carry,
        polarity=polarity and unpack_polarity(model, polarity),
    )
    return next_state, _name_metrics(plan, metrics)


def _name_metrics(plan: ExecutionPlan, metrics: UpdateMetrics) -> dict[str, PyTree]:
    named_metrics: dict[str, PyTree] = metrics.scores._asdict()
    if plan.record_spec.polarity_point:
        groups, means = get_bounded_sizes(plan.architecture), metrics.values[len(named_metrics) :]
        named_metrics["polarity"] = dict(zip(groups, means, strict=True))
    return named_metrics
