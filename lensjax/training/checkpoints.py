"""Checkpoints: saving a run periodically, and resuming it only for the call that started it."""

import copy
import functools
import time
from pathlib import Path
from typing import NoReturn, cast

import numpy as np
from jax.sharding import Mesh

from lensjax.engine.distributed import broadcast_from_primary, is_primary_process
from lensjax.optimizers import LensOptimizer
from lensjax.training.archive import Archive, read_archive, write_archive
from lensjax.training.config import TrainConfig
from lensjax.training.digests import CallDescription, describe_call, hash_train_config, hash_values
from lensjax.training.explicit_order import ExplicitOrder
from lensjax.training.fingerprints import Fingerprints, are_close
from lensjax.training.function_probe import find_changed_function
from lensjax.training.optimizer_probe import OptimizerProbe
from lensjax.training.optimizer_stages import get_stage_names
from lensjax.training.optimizer_state import restore_optimizer_state
from lensjax.training.periodic_tests import PeriodicTests
from lensjax.training.run import Run, StopReason
from lensjax.training.schedules import evaluate_schedules
from lensjax.training.serialization import deserialize, serialize
from lensjax.training.version1_digests import convert_to_version1, hash_version1_schedules
from lensjax.utils.exclusive_file import ConcurrentWriteError, ExclusiveFile
from lensjax.utils.series import extend_series
from lensjax.utils.types import FilePath

_NEW_RUN_REMEDY = "To start a new run, give another path or delete the file."
# A run without updates is probed for this many, which suffices to show a momentum.
_INITIAL_PROBE_LENGTH = 2


class Checkpoint:
    """The checkpoint file of one call of `train`, which starts from `initial_run`.

    `initial_metrics`, the values of the user metrics for `initial_run`, identify those functions.

    Attributes:
        is_callback_pending: Whether the callback stopped the saved run or did not return for it.
    """

    def __init__(
        self,
        path: FilePath,
        interval_seconds: float,
        initial_run: Run,
        config: TrainConfig,
        tests: PeriodicTests,
        initial_metrics: np.ndarray,
        mesh: Mesh | None,
    ) -> None:
        self._path = Path(f"{str(Path(path)).removesuffix('.npz')}.npz")
        self._file = ExclusiveFile(self._path)
        self._interval_seconds, self._last_save_time = interval_seconds, time.monotonic()
        self._initial_run, self._config, self._mesh = initial_run, config, mesh
        self._initial_updates = np.atleast_1d(initial_run.updates)
        self._call = describe_call(initial_run, config, tests)
        self._initial_metrics = initial_metrics
        self._schedule_values = evaluate_schedules(config.schedules, np.arange(0)).T
        self._saved_progress: tuple[int, list[str]] | None = None
        self.is_callback_pending = False

    def load(self, max_length: int) -> Run:
        """Return the saved run, or the initial run if there is no file. This writes nothing."""
        path, exists = self._path, self._path.exists()
        if broadcast_from_primary(exists, self._mesh) != exists:
            raise ValueError(f"Every process must see {path}: put it on a shared disk.")
        if not exists:
            _reject_interrupted_run(self._initial_run, path)
            return self._initial_run
        archive = read_archive(path)
        run = self._decode_matching_run(archive)
        if run.length > max_length:
            raise ValueError(
                f"Checkpoint {path} contains {run.length} updates, more than the {max_length} "
                "that `updates` allows. Increase `updates`, or call `lj.load`."
            )
        self._saved_progress = _get_progress(run)
        if run.length == self._initial_run.length:
            return self._initial_run
        was_stopped = bool(np.any(run.reason == StopReason.CALLBACK.value))
        self.is_callback_pending = archive.header.get("callback_pending", was_stopped)
        return self._adopt_run(run)

    def is_due(self) -> bool:
        elapsed_seconds = time.monotonic() - self._last_save_time
        return bool(broadcast_from_primary(elapsed_seconds >= self._interval_seconds, self._mesh))

    def is_current(self, run: Run, is_callback_pending: bool) -> bool:
        """Return whether the file already holds `run`."""
        has_same_progress = self._saved_progress == _get_progress(run)
        return has_same_progress and self.is_callback_pending == is_callback_pending

    def save(self, run: Run, is_callback_pending: bool = False) -> None:
        """Write `run`. Every process of the mesh must call this."""
        # The broadcasts are barriers, so that no process finds a file that another just wrote.
        broadcast_from_primary(0, self._mesh)
        is_written = False
        try:
            self.write(run, is_callback_pending)
            is_written = True
        finally:
            is_written = bool(broadcast_from_primary(is_written, self._mesh))
        if not is_written:
            raise ValueError(f"Process 0 could not write the checkpoint {self._path}.")

    def write(self, run: Run, is_callback_pending: bool) -> None:
        """Like `save`, but without waiting for the other processes."""
        if is_primary_process(self._mesh):
            header, arrays = serialize(run)
            header |= {
                "call": self._call | self._describe_indices(run),
                "callback_pending": is_callback_pending,
            }
            archive = Archive(header, arrays | {"call": self._compute_fingerprints(run)})
            try:
                with self._file.open() as stream:
                    write_archive(stream, archive)
            except ConcurrentWriteError:
                raise ValueError(
                    f"`checkpoint` {self._path} is in use by another process or call. Wait until "
                    "that ends, or give another path."
                ) from None
        self._saved_progress, self.is_callback_pending = _get_progress(run), is_callback_pending
        self._last_save_time = time.monotonic()

    def close(self) -> None:
        self._file.close()

    def _decode_matching_run(self, archive: Archive) -> Run:
        """Return the saved run, if this call would have made the same updates."""
        initial_run, config = self._initial_run, self._config
        if not (saved_call := archive.header.get("call")):
            raise ValueError(
                f"{self._path} was written by lj.save, and is not a checkpoint. {_NEW_RUN_REMEDY}"
            )
        is_version1 = archive.header["version"] == 1
        call = convert_to_version1(self._call, initial_run, config) if is_version1 else self._call
        self._validate_call(saved_call, call)
        run = cast(Run, deserialize(self._path, archive, initial_run.model.architecture))
        if is_version1:
            digest = hash_version1_schedules(config.schedules, initial_run, run)
            self._validate_call(saved_call, {"schedule": digest})
            return run
        if name := find_changed_function(run.model, archive.arrays.get("functions", {})):
            self._reject_difference(f"formula of {name!r}")
        self._validate_call(saved_call, self._describe_indices(run))
        for key, fingerprint in self._compute_fingerprints(run).items():
            if not are_close(fingerprint, archive.arrays["call"][key]):
                self._reject_difference(key.partition("_")[0])
        return run

    def _adopt_run(self, run: Run) -> Run:
        """Label a matching run as this call's, whose functions may have other names."""
        config, architecture = self._config, run.model.architecture
        stage_names = get_stage_names(config.optimizer, architecture)
        if run.stage_names and run.stage_names.keys() != stage_names.keys():
            stage_names = run.stage_names
        run = copy.replace(
            run,
            batch_size=config.requested_batch_size,
            order=str(config.order),
            stage_names=stage_names,
            config_digest=hash_train_config(config, architecture),
            optimizer_fingerprint=None,
        )
        if not restore_optimizer_state(run, config.optimizer).is_same_algorithm:
            self._reject_difference("optimizer")
        return run

    def _describe_indices(self, run: Run) -> CallDescription:
        """Cover only the explicit indices that were presented, so that a run can be extended."""
        if not isinstance(order := self._config.order, ExplicitOrder):
            return {}
        batches = order.batches[:, : run.length - self._initial_run.length]
        return {"sequence of indices": hash_values(batches[0] if order.is_shared else batches)}

    def _compute_fingerprints(self, run: Run) -> Fingerprints:
        """Cover only the updates that were made, so that a run can be extended."""
        start, end = int(self._initial_updates.min()), int(np.max(run.updates))
        new_counts = np.arange(start + self._schedule_values.shape[1], end)
        new_values = evaluate_schedules(self._config.schedules, new_counts)
        self._schedule_values = extend_series(self._schedule_values, new_values.T)
        fingerprints = {"schedule": self._schedule_values[:, : end - start].T}
        if self._initial_metrics.size:
            fingerprints["metric"] = self._initial_metrics
        if not isinstance(self._config.optimizer, LensOptimizer):
            update_count = end - start or _INITIAL_PROBE_LENGTH
            fingerprints["optimizer_updates"] = self._probe.measure_updates(update_count)
            fingerprints["optimizer_links"] = self._probe.measure_links(update_count)
        return fingerprints

    @functools.cached_property
    def _probe(self) -> OptimizerProbe:
        run, optimizer = self._initial_run, self._config.optimizer
        state = restore_optimizer_state(run, optimizer).state
        member_index = int(self._initial_updates.argmin())
        return OptimizerProbe(optimizer, run.model.architecture, state, member_index)

    def _validate_call(self, saved_call: CallDescription, call: CallDescription) -> None:
        for part, value in call.items():
            if saved_call.get(part) != value:
                self._reject_difference(part.replace("optimiser", "optimizer"))

    def _reject_difference(self, part: str) -> NoReturn:
        raise ValueError(
            f"{self._path} is from a run with a different {part}. To continue that run, repeat "
            f"its first call, with as many updates or more. {_NEW_RUN_REMEDY}"
        )


def _get_progress(run: Run) -> tuple[int, list[str]]:
    return run.length, np.ravel(run.reason).tolist()


def _reject_interrupted_run(run: Run, path: Path) -> None:
    if np.any(run.reason == StopReason.INTERRUPTED.value):
        raise ValueError(
            f"`model` is a run that was interrupted at update {run.length}, so the new checkpoint "
            f"{path} would start from an unfinished call. Repeat that call to finish it. To start "
            'from this run deliberately, pass run.replace(reason="updates").'
        )
