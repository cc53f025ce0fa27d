"""The loop over compiled chunks, with tests, callbacks, checkpoints, progress and interrupts."""

import copy
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from tqdm import tqdm

from lensjax.engine.distributed import broadcast_from_primary
from lensjax.engine.polarity_tracking import get_bounded_sizes
from lensjax.engine.recording import SCORE_NAMES
from lensjax.optimizers import LensOptimizer
from lensjax.training.checkpoints import Checkpoint
from lensjax.training.chunk import Progress, Status
from lensjax.training.config import TrainConfig
from lensjax.training.digests import hash_train_config
from lensjax.training.fingerprints import are_close
from lensjax.training.history import append_updates
from lensjax.training.optimizer_probe import SHORT_PROBE_LENGTH, OptimizerProbe
from lensjax.training.optimizer_stages import get_stage_names
from lensjax.training.periodic_tests import PeriodicTests
from lensjax.training.run import Run, ScoreSeries, StopReason
from lensjax.training.traced_schedules import validate_traced_schedules
from lensjax.training.trainer import Trainer
from lensjax.training.version1_digests import hash_version1_config
from lensjax.utils.arrays import get_default_float
from lensjax.utils.signals import DeferredSignals

type Callback = Callable[[Run], object]

_TARGET_CHUNK_SECONDS = 0.5
# Separates the keys of periodic tests from those of members, whose seeds are below this.
_TEST_KEY_OFFSET = 2**31


class Hooks(NamedTuple):
    """What happens between chunks. Tests and the callback run every `interval` updates."""

    tests: PeriodicTests
    callback: Callback | None
    interval: int
    checkpoint: Checkpoint | None
    show_progress: bool | None
    signals: DeferredSignals


class _LoopState(NamedTuple):
    """It is replaced in one assignment, so an interrupt never sees a partial update."""

    progress: Progress
    history: ScoreSeries
    tests: ScoreSeries
    is_callback_pending: bool

    @property
    def length(self) -> int:
        return np.shape(self.history["error"])[-1]


class HostLoop:
    def __init__(self, run: Run, config: TrainConfig, hooks: Hooks, mesh: Mesh | None) -> None:
        self._config, self._hooks, self._mesh = config, hooks, mesh
        self._architecture = architecture = run.model.architecture
        digest = hash_train_config(config, architecture)
        self._run = _migrate_config_digest(run, config, digest)
        self._trainer = Trainer(self._run, config, digest, mesh)
        self._polarity_groups = list(
            get_bounded_sizes(architecture) if config.polarity_point else ()
        )
        self._chunk_size = 1

    def run_until(self, end: int, start: int) -> Run:
        """Train until the history has length `end`. The progress bar counts from `start`."""
        self._state = self._build_initial_state(end)
        try:
            reason = self._run_chunks(end, start)
            run = self._build_run(self._state, reason)
            checkpoint, is_pending = self._hooks.checkpoint, self._state.is_callback_pending
            if checkpoint and not checkpoint.is_current(run, is_pending):
                checkpoint.save(run, is_pending)
        except BaseException as error:
            run = self._build_run(self._state, StopReason.INTERRUPTED)
            is_saved = self._save_after_error(run, error)
            if not (is_saved and isinstance(error, KeyboardInterrupt)):
                raise _attach_run(error, run)  # noqa: B904
        else:
            if not self._has_signal():
                return run
            run = self._build_run(self._state, StopReason.INTERRUPTED)
        if not np.any(run.reason == StopReason.INTERRUPTED.value):
            # Every member had stopped, so no reason would report the interrupt.
            raise _attach_run(KeyboardInterrupt(), run)
        return run

    def _build_initial_state(self, end: int) -> _LoopState:
        run, checkpoint = self._run, self._hooks.checkpoint
        progress = self._trainer.get_initial_progress(
            retry_diverged=end > run.length, has_callback=self._hooks.callback is not None
        )
        if run.optimizer_fingerprint is not None:
            fingerprint = self._probe_stopped_optimizer(progress)
            if fingerprint is not None and not are_close(fingerprint, run.optimizer_fingerprint):
                is_restarted = progress.status == Status.CRITERION
                progress = progress._replace(
                    status=np.where(is_restarted, np.int32(Status.RUNNING), progress.status),
                    criterion_count=np.where(is_restarted, 0, progress.criterion_count),
                )
        history = run.history
        if "error" not in history:
            shape = *np.shape(run.model.seed), 0, len(SCORE_NAMES) + len(self._polarity_groups)
            history = append_updates(
                {}, np.empty(shape, get_default_float()), self._polarity_groups
            )
        is_pending = checkpoint is not None and checkpoint.is_callback_pending
        return _LoopState(progress, history, run.tests, is_pending)

    def _run_chunks(self, end: int, start: int) -> StopReason:
        hooks, checkpoint = self._hooks, self._hooks.checkpoint
        # The callback may have stopped a saved run permanently, or only because time ran out.
        if self._run_pending_callback():
            return StopReason.CALLBACK
        # A member that diverged is likely to diverge again, which needs no write access.
        is_running = self._state.progress.status == Status.RUNNING
        can_advance = np.any(is_running & (self._run.reason != StopReason.DIVERGED.value))
        if checkpoint and can_advance and self._state.length < end:
            # This takes the lock, and an unwritable path fails before any training.
            checkpoint.save(self._build_run(self._state))
        has_periodic_hooks = hooks.tests.sets or hooks.callback is not None
        with tqdm(
            total=end - start,
            initial=self._state.length - start,
            unit="update",
            disable=not _should_show_progress(hooks.show_progress),
        ) as bar:
            while self._is_running(end):
                if self._has_signal():
                    return StopReason.INTERRUPTED
                length = self._state.length
                next_hook = length + hooks.interval - length % hooks.interval
                limit = min(end, next_hook) if has_periodic_hooks else end
                state = self._run_chunk(limit - length, bar)
                self._state = self._run_test(state) if state.length == next_hook else state
                if self._run_pending_callback():
                    return StopReason.CALLBACK
                if checkpoint and self._state.length > length and checkpoint.is_due():
                    checkpoint.save(self._build_run(self._state))
        return StopReason.UPDATES

    def _is_running(self, end: int) -> bool:
        return self._state.length < end and Status.RUNNING in self._state.progress.status

    def _has_signal(self) -> bool:
        """Return whether any process has received a signal."""
        has_signal = bool(self._hooks.signals.received)
        if self._mesh is None or not self._mesh.is_multi_process:
            return has_signal
        return bool(np.any(multihost_utils.process_allgather(np.int32(has_signal))))

    def _run_chunk(self, max_updates: int, bar: tqdm) -> _LoopState:
        """Run one chunk, and size the next one from its duration."""
        state, update_count = self._state, min(self._chunk_size, max_updates)
        start_time, opt_state = time.perf_counter(), state.progress.state.opt_state
        validate_traced_schedules(self._config.optimizer, opt_state, update_count)
        progress, metrics = self._trainer.advance(state.progress, update_count)
        chunk_size = update_count * _TARGET_CHUNK_SECONDS / (time.perf_counter() - start_time)
        chunk_size = np.clip(chunk_size, 1, self._trainer.max_chunk_updates)
        self._chunk_size = int(broadcast_from_primary(int(chunk_size), self._mesh))
        if metrics.size and not bar.disable:
            last_errors = metrics[:, -1, SCORE_NAMES.index("error")]
            bar.set_postfix(error=f"{np.nanmean(last_errors):.5g}", refresh=False)
            bar.update(metrics.shape[1])
        metrics = metrics[0] if self._run.model.members is None else metrics
        history = append_updates(state.history, metrics, self._polarity_groups)
        return state._replace(progress=progress, history=history)

    def _run_test(self, state: _LoopState) -> _LoopState:
        """Evaluate any test set, and mark any callback as due."""
        key, tests = self._config.key, state.tests
        if self._hooks.tests.sets:
            key = None if key is None else jax.random.fold_in(key, _TEST_KEY_OFFSET + state.length)
            tests = self._hooks.tests.run(self._build_run(state), key, self._mesh)
        return state._replace(tests=tests, is_callback_pending=self._hooks.callback is not None)

    def _run_pending_callback(self) -> bool:
        """Return whether to stop. Only a Boolean counts, because a callback may return anything."""
        if not self._state.is_callback_pending:
            return False
        callback = self._hooks.callback
        value = None if callback is None else callback(self._build_run(self._state))
        flags, progress = _parse_stop_flags(value, self._run.model.members), self._state.progress
        is_per_member = self._run.model.members is not None and flags.ndim > 0
        should_stop = bool(broadcast_from_primary(not is_per_member and flags.all(), self._mesh))
        if is_per_member:
            is_stopped = (broadcast_from_primary(flags, self._mesh) > 0) & (
                progress.status == Status.RUNNING
            )
            status = np.where(is_stopped, np.int32(Status.CALLBACK), progress.status)
            progress = progress._replace(status=status)
        self._state = self._state._replace(progress=progress, is_callback_pending=should_stop)
        return should_stop

    def _save_after_error(self, run: Run, error: BaseException) -> bool:
        """Return whether no write failed. The other processes may not have had the error."""
        checkpoint = self._hooks.checkpoint
        try:
            if checkpoint and run.length > self._run.length:
                checkpoint.write(run, self._state.is_callback_pending)
        except Exception as write_error:
            error.add_note(f"The checkpoint could not be written: {write_error}")
            return False
        return True

    def _build_run(self, state: _LoopState, reason: StopReason = StopReason.UPDATES) -> Run:
        run = self._trainer.build_run(state.progress, reason, state.history, state.tests)
        stage_names = self._run.stage_names
        if state.length > self._run.length:
            stage_names = get_stage_names(self._config.optimizer, self._architecture)
        return copy.replace(
            run,
            batch_size=self._config.requested_batch_size,
            order=str(self._config.order),
            stage_names=stage_names,
            optimizer_fingerprint=self._probe_stopped_optimizer(state.progress),
        )

    def _probe_stopped_optimizer(self, progress: Progress) -> np.ndarray | None:
        """Return the next steps of an optax optimizer, if a member is at its criterion."""
        optimizer, is_stopped = self._config.optimizer, progress.status == Status.CRITERION
        if isinstance(optimizer, LensOptimizer) or not is_stopped.any():
            return None
        state, member_index = progress.state.opt_state, int(is_stopped.argmax())
        probe = OptimizerProbe(optimizer, self._architecture, state, member_index)
        return probe.measure_updates(SHORT_PROBE_LENGTH)


def _parse_stop_flags(value: object, member_count: int | None) -> np.ndarray:
    """Return a callback's Booleans, or false if it returned anything else."""
    items = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(x, bool) or getattr(x, "dtype", None) == np.dtype(bool) for x in items):
        return np.asarray(False)
    flags = np.asarray(value)
    if member_count is not None and flags.shape not in ((), (member_count,)):
        raise ValueError(
            f"`callback` must return one Boolean, or one for each of the {member_count} members, "
            f"got shape {flags.shape}."
        )
    return flags


def _migrate_config_digest(run: Run, config: TrainConfig, digest: str) -> Run:
    """Keep the members of a version 1 run stopped, if they stopped under this `config`."""
    is_stopped = np.any(run.reason == StopReason.CRITERION.value)
    may_be_version1 = is_stopped and not run.stage_names and run.config_digest not in ("", digest)
    if may_be_version1 and run.config_digest == hash_version1_config(
        config, run.model.architecture
    ):
        return copy.replace(run, config_digest=digest)
    return run


def _attach_run(error: BaseException, run: Run) -> BaseException:
    vars(error)["run"] = run
    error.add_note(f"The run up to update {run.length} is in this exception's .run.")
    return error


def _should_show_progress(show_progress: bool | None) -> bool:
    if show_progress is not None:
        return show_progress
    return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
