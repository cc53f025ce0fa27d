"""A chunk of consecutive weight updates: the compiled part of `train`."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.engine.packed_batch import PackedBatch, pack_batch
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.runner import list_indices, split_microbatches
from lensjax.examples.example_set import Examples
from lensjax.network.model import Model
from lensjax.training.schedules import ScheduleTarget
from lensjax.training.update import (
    LinkMasks,
    UpdateMetrics,
    UpdateSettings,
    UpdateState,
    apply_update,
    derive_member_keys,
    resolve_update_settings,
)
from lensjax.training.update_rules import UpdateRule
from lensjax.utils.control_flow import read_index, scan_while, select_rows
from lensjax.utils.types import AnyArray


class Status(IntEnum):
    """A member's status in compiled code."""

    RUNNING = 0
    CRITERION = 1
    DIVERGED = 2
    CALLBACK = 3


class Progress(NamedTuple):
    """A member's packed state, its `Status`, and its count of successive batches at criterion."""

    state: UpdateState
    status: AnyArray
    criterion_count: AnyArray


class ChunkConfig(NamedTuple):
    """What a chunk is compiled for, besides the plan.

    Attributes:
        row_count: The batch size, including any blank examples that pad a full batch.
        max_updates: The length of the buffers for example indices, schedules and metrics.
        cache_full_batch: Whether to load the batch once, because every update uses the same.
    """

    rule: UpdateRule
    row_count: int
    max_updates: int
    cache_full_batch: bool
    schedule_targets: tuple[ScheduleTarget, ...]


class SharedInputs(NamedTuple):
    examples: Examples
    key: Array | None
    criterion: AnyArray
    stop_at_criterion: AnyArray
    min_crit_batches: AnyArray
    batch_size: AnyArray


class MemberInputs(NamedTuple):
    """One member's inputs.

    Attributes:
        model: Without its `params` and `links`, which `progress` and `link_masks` hold packed.
        update_limit: How many updates to make at most.
        indices: `[update, microbatch, example]`, or None to present every example once an update.
        scheduled_values: `[update, schedule]`, or None.
    """

    model: Model
    link_masks: LinkMasks
    progress: Progress
    update_limit: AnyArray
    indices: AnyArray | None
    scheduled_values: AnyArray | None


class ChunkOutput(NamedTuple):
    """`metrics` is `UpdateMetrics.values` by update. `is_finite` refers to the final parameters."""

    progress: Progress
    metrics: AnyArray
    is_finite: AnyArray


def run_chunk(
    plan: ExecutionPlan, config: ChunkConfig, shared: SharedInputs, member: MemberInputs
) -> ChunkOutput:
    """Make updates until `update_limit`, the criterion or divergence."""
    model, noise_key = member.model, None
    if shared.key is not None:
        _, noise_key = derive_member_keys(shared.key, model.seed)
    unscheduled_settings = resolve_update_settings(plan, model, member.link_masks)

    def load_batch(indices: AnyArray) -> PackedBatch:
        return pack_batch(plan, shared.examples.batch(indices))

    all_indices = split_microbatches(
        list_indices(shared.batch_size, config.row_count), plan.microbatch_size
    )
    cached_batches = jax.vmap(load_batch)(all_indices) if config.cache_full_batch else None

    def is_running(update_index: Array, progress: Progress) -> Array:
        return (update_index < member.update_limit) & (progress.status == np.int32(Status.RUNNING))

    def run_update(update_index: Array, progress: Progress) -> tuple[Progress, Array]:
        state, settings = progress.state, unscheduled_settings
        scheduled_state = state
        if member.scheduled_values is not None:
            values = read_index(member.scheduled_values, update_index)
            scheduled_model, scheduled_state = _apply_schedules(config, model, state, values)
            if scheduled_model is not model:
                settings = resolve_update_settings(plan, scheduled_model, member.link_masks)
        arguments = plan, config.rule, settings, scheduled_state
        if cached_batches is not None:
            next_state, metrics = apply_update(*arguments, cached_batches, lambda x: x, noise_key)
        else:
            indices = member.indices
            indices = all_indices if indices is None else read_index(indices, update_index)
            next_state, metrics = apply_update(*arguments, indices, load_batch, noise_key)
        status, count = _check_criteria(plan, shared, settings, progress.criterion_count, metrics)
        is_active = is_running(update_index, progress)
        is_applied = is_active & (status != np.int32(Status.DIVERGED))
        status, count = select_rows(
            is_active, (status, count), (progress.status, progress.criterion_count)
        )
        return Progress(select_rows(is_applied, next_state, state), status, count), metrics.values

    progress, metrics = scan_while(run_update, member.progress, config.max_updates, is_running)
    is_finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(progress.state.params)]
    return ChunkOutput(progress, metrics, jnp.array(is_finite, bool).all())


def _apply_schedules(
    config: ChunkConfig, model: Model, state: UpdateState, values: AnyArray
) -> tuple[Model, UpdateState]:
    for target, value in zip(config.schedule_targets, values, strict=True):
        if target.is_hyperparameter:
            state = state._replace(opt_state=state.opt_state._replace(**{target.name: value}))
        else:
            settings = model.settings.put(model.architecture, target.name, target.scope, value)
            model = model.replace(settings=settings)
    return model, state


def _check_criteria(
    plan: ExecutionPlan,
    shared: SharedInputs,
    settings: UpdateSettings,
    criterion_count: AnyArray,
    metrics: UpdateMetrics,
) -> tuple[AnyArray, AnyArray]:
    """Return the status and the criterion count after a batch."""
    scores, blocks = metrics.scores, plan.dynamic_blocks.items()
    # With a group criterion of 0, only a batch without targets is correct, and must not stop a run.
    has_criteria = [jnp.any(settings.blocks.criteria[i] > 0) for i, b in blocks if b.spec.criterion]
    is_all_correct = (scores.correct == shared.batch_size.astype(scores.correct.dtype)) & jnp.array(
        has_criteria, bool
    ).any()
    is_below_criterion = (scores.error < shared.criterion) & (shared.criterion > 0)
    at_criterion = is_below_criterion | (is_all_correct & shared.stop_at_criterion)
    is_finite = jnp.isfinite(metrics.objective) & jnp.isfinite(scores.error)
    count = jnp.where(at_criterion, criterion_count + 1, 0)
    is_done = (count >= shared.min_crit_batches) & (shared.min_crit_batches > 0)
    status = jnp.where(is_done, np.int32(Status.CRITERION), np.int32(Status.RUNNING))
    return jnp.where(is_finite, status, np.int32(Status.DIVERGED)), count
