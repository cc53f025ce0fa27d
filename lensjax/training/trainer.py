"""The conversion between a `Run` and the arguments of a compiled chunk."""

import copy

import jax
import numpy as np
from jax.sharding import Mesh

from lensjax.engine.block_settings import resolve_block_settings
from lensjax.engine.carry import Carry, init_carry
from lensjax.engine.compilation import compile_for_ensemble
from lensjax.engine.ensemble_layout import (
    REPLICATED,
    add_member_axis,
    build_ensemble_layout,
    remove_member_axis,
)
from lensjax.engine.plan import ExecutionPlan, RecordSpec
from lensjax.engine.planner import build_execution_plan
from lensjax.engine.polarity_tracking import pack_polarity, unpack_polarity
from lensjax.engine.runner import BLANK_INDEX, split_microbatches
from lensjax.examples.padding import pad_examples, round_up_to_bucket
from lensjax.examples.sampling import Order
from lensjax.network.model import Model
from lensjax.training.batch_sampling import sample_batches
from lensjax.training.chunk import (
    ChunkConfig,
    ChunkOutput,
    MemberInputs,
    Progress,
    SharedInputs,
    Status,
    run_chunk,
)
from lensjax.training.config import TrainConfig
from lensjax.training.explicit_order import ExplicitOrder
from lensjax.training.optimizer_state import prepare_optimizer_state
from lensjax.training.run import Run, ScoreSeries, StopReason
from lensjax.training.saved_tick_history import flatten_tick_history, restore_tick_history
from lensjax.training.schedules import evaluate_schedules
from lensjax.training.update import (
    UpdateState,
    pack_link_masks,
    pack_state,
    unpack_state,
)
from lensjax.training.update_rules import build_update_rule
from lensjax.utils.arrays import cast_float_leaves, to_default_float, to_host

# Limits on one chunk: its updates, those of all members, and their example indices.
_MAX_UPDATES, _MAX_MEMBER_UPDATES, _MAX_INDICES = 2**14, 2**20, 2**21
_MAX_CACHED_BATCH_BYTES = 2**26
# A full batch is padded if that adds at most this many multiplications to a forward pass.
_NEGLIGIBLE_MULTIPLICATION_COUNT = 2**20
_STOP_REASONS = frozendict(
    {
        Status.CRITERION: StopReason.CRITERION,
        Status.DIVERGED: StopReason.DIVERGED,
        Status.CALLBACK: StopReason.CALLBACK,
    }
)


class Trainer:
    """Advances a run. Every array here has a member axis, of length 1 for a single model."""

    def __init__(
        self, run: Run, config: TrainConfig, config_digest: str, mesh: Mesh | None
    ) -> None:
        self._run, self._config, self._config_digest = run, config, config_digest
        self._models = self._add_member_axis(run.model)
        self._initial_updates = np.atleast_1d(run.updates).astype(np.int32)
        self._initial_position = np.atleast_1d(run.positions.get(config.examples.fingerprint, 0))
        record_spec = RecordSpec(polarity_point=config.polarity_point)
        self._chunk_config = _build_chunk_config(run.model, config)
        self._plan = build_execution_plan(
            run.model, config.examples, self._chunk_config.row_count, record_spec, is_training=True
        )
        self._link_masks = pack_link_masks(self._plan, self._models)
        member_count = run.model.members if mesh else len(self._models.seed)
        layout = build_ensemble_layout(self._plan, member_count, mesh, allow_threads=True)
        self._run_chunk = compile_for_ensemble(run_chunk, self._plan, layout, self._chunk_config)
        shared = SharedInputs(
            examples=pad_examples(config.examples),
            key=config.key,
            criterion=to_default_float(config.criterion),
            stop_at_criterion=np.array(config.stop_at_criterion),
            min_crit_batches=np.array(config.min_crit_batches, np.int32),
            batch_size=np.array(config.batch_size, np.int32),
        )
        self._shared = layout.distribute(shared, REPLICATED) if mesh else jax.device_put(shared)

    @property
    def max_chunk_updates(self) -> int:
        return self._chunk_config.max_updates

    def get_initial_progress(self, retry_diverged: bool, has_callback: bool) -> Progress:
        """A member that diverged is retried, because a schedule may have changed."""
        run, config, models = self._run, self._config, self._models
        polarity = cast_float_leaves(self._add_member_axis(run.polarity))
        state = UpdateState(
            params=cast_float_leaves(models.params),
            opt_state=prepare_optimizer_state(run, config.optimizer, config.schedules),
            carry=self._restore_carry(),
            polarity=pack_polarity(models, polarity) if config.polarity_point else None,
            update_count=self._initial_updates,
        )
        status = np.full(len(models.seed), Status.RUNNING, np.int32)
        reasons = np.broadcast_to(run.reason, status.shape)
        criterion_count = np.zeros_like(status)
        if run.config_digest == self._config_digest:
            status[reasons == StopReason.CRITERION.value] = Status.CRITERION
            if has_callback and run.is_stopped_by_callback is not None:
                status[run.is_stopped_by_callback] = Status.CALLBACK
            if run.criterion_counts is not None:
                criterion_count[:] = run.criterion_counts
        if not retry_diverged:
            status[reasons == StopReason.DIVERGED.value] = Status.DIVERGED
        packed_state = pack_state(self._plan, self._chunk_config.rule, self._link_masks, state)
        return Progress(packed_state, status, criterion_count)

    def advance(self, progress: Progress, update_count: int) -> tuple[Progress, np.ndarray]:
        """Make up to `update_count` updates, and return their `[member, update, metric]`."""
        limits = np.full(progress.status.shape, update_count, np.int32)
        output = self._call_chunk(progress, limits)
        if not output.is_finite.all():
            output = self._undo_overflow(progress, limits, output)
        counts = np.asarray(output.progress.state.update_count - progress.state.update_count)
        was_made = np.arange(counts.max()) < counts[:, None]
        metrics = np.where(was_made[..., None], output.metrics[:, : counts.max()], np.nan)
        return output.progress, metrics

    def build_run(
        self, progress: Progress, reason: StopReason, history: ScoreSeries, tests: ScoreSeries
    ) -> Run:
        """Return the run at `progress`. `reason` applies to the members that have not stopped."""
        state, config = (
            unpack_state(self._plan, self._chunk_config.rule, progress.state),
            self._config,
        )
        new_updates = state.update_count - self._initial_updates
        models = copy.replace(
            self._store_scheduled_settings(state),
            params=state.params,
            total_updates=self._models.total_updates + new_updates,
        )
        polarity = None if state.polarity is None else unpack_polarity(models, state.polarity)
        reasons = np.select(
            [progress.status == status for status in _STOP_REASONS],
            [stop_reason.value for stop_reason in _STOP_REASONS.values()],
            reason.value,
        )
        is_stopped_by_callback = np.asarray(progress.status == Status.CALLBACK)
        criterion_counts = np.reshape(progress.criterion_count, np.shape(self._run.model.seed))
        parts = models, state.opt_state, state.carry, polarity, self._get_position(state)
        is_ensemble = self._run.model.members is not None
        model, opt_state, carry, polarity, position = (
            parts if is_ensemble else remove_member_axis(parts)
        )
        return Run(
            model=copy.replace(model, params=jax.device_put(model.params)),
            history=history,
            tests=tests,
            reason=reasons if is_ensemble else str(reasons[0]),
            polarity=polarity or self._run.polarity,
            # A finished checkpoint must be returned unchanged, because another may start from it.
            opt_state=opt_state if new_updates.any() else self._run.opt_state,
            key=config.key,
            carry=carry.states,
            tick_history=flatten_tick_history(carry.history),
            positions=self._run.positions | {config.examples.fingerprint: position},
            config_digest=self._config_digest,
            criterion_counts=criterion_counts if config.min_crit_batches > 1 else None,
            is_stopped_by_callback=is_stopped_by_callback if is_stopped_by_callback.any() else None,
        )

    def _restore_carry(self) -> Carry:
        states, history = self._add_member_axis((self._run.carry, self._run.tick_history))
        names = {group.name for group in self._plan.architecture.groups if group.has_carry}
        if states.keys() == names and not self._plan.history_length:
            return Carry(cast_float_leaves(states), None)
        initial = jax.tree.map(to_host, _init_carries(self._plan, self._models))
        return Carry(
            initial.states | cast_float_leaves(states),
            restore_tick_history(initial.history, history),
        )

    def _undo_overflow(
        self, progress: Progress, limits: np.ndarray, output: ChunkOutput
    ) -> ChunkOutput:
        """Bisect for each member's last update with finite weights. Once infinite, they stay so."""
        was_finite, counts = (
            output.is_finite,
            output.progress.state.update_count - progress.state.update_count,
        )
        lower, upper = np.where(was_finite, limits, 0), np.where(was_finite, limits, counts)
        while np.any(upper - lower > 1):
            middle = (lower + upper) // 2
            is_finite = self._call_chunk(progress, middle).is_finite
            lower, upper = np.where(is_finite, middle, lower), np.where(is_finite, upper, middle)
        output = self._call_chunk(progress, lower)
        status = np.where(was_finite, output.progress.status, np.int32(Status.DIVERGED))
        return output._replace(progress=output.progress._replace(status=status))

    def _call_chunk(self, progress: Progress, limits: np.ndarray) -> ChunkOutput:
        state, scheduled_values = progress.state, None
        if self._config.schedules:
            # A schedule need not be defined after the last update.
            offsets = np.arange(self.max_chunk_updates)
            counts = state.update_count[:, None] + np.minimum(
                offsets, (limits - 1).clip(0)[:, None]
            )
            scheduled_values = evaluate_schedules(self._config.schedules, counts)
        members = MemberInputs(
            model=self._models.replace(params=None, links=None, swept={}),
            link_masks=self._link_masks,
            progress=progress,
            update_limit=limits,
            indices=self._sample_batches(state, int(limits.max())),
            scheduled_values=scheduled_values,
        )
        return self._run_chunk(self._shared, members)

    def _sample_batches(self, state: UpdateState, update_count: int) -> np.ndarray | None:
        """Return `[member, update, microbatch, example]`, or None for the full batch."""
        config, seeds = self._config, self._models.seed
        if _is_full_batch(self._models, config):
            return None
        if isinstance(config.order, ExplicitOrder):
            indices = config.order.get_batches(np.asarray(state.update_count), update_count)
        else:
            indices = sample_batches(
                config, config.order, seeds, self._get_position(state), update_count
            )
        padding = [(0, 0), (0, 0), (0, self._chunk_config.row_count - config.batch_size)]
        indices = np.pad(indices, padding, constant_values=BLANK_INDEX)
        batches = split_microbatches(indices, self._plan.microbatch_size)
        buffer = np.zeros((len(seeds), self.max_chunk_updates, *batches.shape[2:]), np.int32)
        buffer[:, :update_count] = batches
        return buffer

    def _get_position(self, state: UpdateState) -> np.ndarray:
        """Return how many examples of the set each member has been presented."""
        new_updates = np.asarray(state.update_count - self._initial_updates, np.int64)
        return self._initial_position + new_updates * self._config.batch_size

    def _store_scheduled_settings(self, state: UpdateState) -> Model:
        """Return the models with each scheduled setting at the value of their last update."""
        models, schedules = self._models, self._config.schedules
        was_updated, settings = state.update_count > self._initial_updates, models.settings
        if not schedules or not was_updated.any():
            return models
        last_values = evaluate_schedules(schedules, np.maximum(state.update_count - 1, 0))
        for (name, scope, is_hyperparameter), values in zip(schedules, last_values.T, strict=True):
            if not is_hyperparameter:
                previous = settings.table[name][:, models.architecture.scope_indices[scope]]
                values = np.where(was_updated, values, previous)
                settings = settings.put(models.architecture, name, scope, values)
        return models.replace(settings=settings)

    def _add_member_axis[T](self, tree: T) -> T:
        is_ensemble = self._run.model.members is not None
        return jax.tree.map(to_host, tree) if is_ensemble else add_member_axis(tree)


@jax.jit(static_argnums=0)
def _init_carries(plan: ExecutionPlan, models: Model) -> Carry:
    return jax.vmap(lambda model: init_carry(plan, resolve_block_settings(plan, model, ())))(models)


def _is_full_batch(model: Model, config: TrainConfig) -> bool:
    """Return whether each update presents every example once, in an order that does not matter."""
    covers_set = config.order is Order.ORDERED or config.order is Order.PERMUTED
    has_set_size = config.batch_size == len(config.examples)
    return covers_set and has_set_size and not model.architecture.has_carry


def _pad_full_batch(model: Model, config: TrainConfig) -> int:
    """Return a size that sets of similar size share, unless the blank examples cost too much."""
    row_count = round_up_to_bucket(config.batch_size)
    blank_count = row_count - config.batch_size
    link_count = sum(np.size(weights) for weights in model.weights.values())
    multiplication_count = blank_count * link_count * model.architecture.max_ticks
    is_negligible = multiplication_count <= _NEGLIGIBLE_MULTIPLICATION_COUNT
    return row_count if is_negligible else config.batch_size


def _build_chunk_config(model: Model, config: TrainConfig) -> ChunkConfig:
    examples, member_count = config.examples, model.members or 1
    is_full_batch, is_whole_set = _is_full_batch(model, config), config.batch_size == len(examples)
    row_count = _pad_full_batch(model, config) if is_whole_set else config.batch_size
    max_updates = min(_MAX_UPDATES, _MAX_MEMBER_UPDATES // member_count)
    if not is_full_batch:
        max_indices = min(_MAX_INDICES // member_count, 2 * _MAX_UPDATES)
        max_updates = min(max_updates, max_indices // row_count)
    padding_factor = len(examples) * examples.max_event_count / len(examples.times)
    is_small = examples.nbytes * padding_factor <= _MAX_CACHED_BATCH_BYTES
    return ChunkConfig(
        rule=build_update_rule(config.optimizer),
        row_count=row_count,
        max_updates=max(max_updates, 2),
        cache_full_batch=is_full_batch and is_small,
        schedule_targets=tuple(config.schedules),
    )
