"""The public `train` function."""

import contextlib
import os
from collections.abc import Mapping

import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from lensjax.examples.example_set import Examples
from lensjax.network.model import Model
from lensjax.optimizers import Schedule
from lensjax.training.checkpoints import Checkpoint
from lensjax.training.config import (
    FROM_RUN,
    build_train_config,
    validate_flag,
    validate_nonnegative,
)
from lensjax.training.host_loop import Callback, Hooks, HostLoop
from lensjax.training.periodic_tests import Metric, build_periodic_tests
from lensjax.training.run import Run, StopReason
from lensjax.utils.signals import DeferredSignals
from lensjax.utils.types import FilePath
from lensjax.utils.validation import validate_count, warn_user


def train(
    model: Model | Run,
    examples: Examples,
    optimizer: optax.GradientTransformation | None = None,
    *,
    updates: int,
    batch_size: int | FROM_RUN | None = FROM_RUN,
    order: str | ArrayLike | FROM_RUN = FROM_RUN,
    key: Array | None = None,
    schedules: Mapping[str, Schedule] | None = None,
    criterion: float = 0.0,
    stop_at_criterion: bool = True,
    min_crit_batches: int = 1,
    polarity: str | bool | None = None,
    test: Examples | Mapping[str, Examples] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    callback: Callback | None = None,
    every: int | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_seconds: float = 30.0,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Run:
    """Train a model or an ensemble, or continue a run.

    Args:
        model: A model, an ensemble, or a run to continue.
        examples: The training set.
        optimizer: A LENS optimizer or any optax transformation. The default is
            `dougs_momentum()`, but a continued run requires the argument.
        updates: How many weight updates to make.
        batch_size: The number of examples in an update. None is the whole set. By default, a
            run keeps its last value, and a model uses the whole set.
        order: "ORDERED", "PERMUTED", "RANDOMIZED" or "PROBABILISTIC". By default, a run keeps its
            last value, and a model uses "ORDERED". An array gives the example indices of this call,
            as `[index]`, `[update, example]` or `[member, update, example]`.
        key: A PRNG key for noise and random orders. A run stores it.
        schedules: Functions of the run's update count, by setting, such as "gain" or
            "map.neighborhood".
        criterion: Stop after a batch whose error is below this.
        stop_at_criterion: Whether to stop after a batch in which every example is correct.
        min_crit_batches: How many batches in succession must meet either criterion. With 0,
            training never stops at one.
        polarity: When to track polarity: after each "example" or "event", on every "tick", or
            None.
        test: A set, or a dict of sets by name, that is evaluated into `run.tests` every `every`
            updates. With `metrics`, the default is the training set.
        metrics: Functions `(result, examples) -> scalar` by name, which are added to each test.
            `result` is one model's, with the outputs and targets of the OUTPUT groups.
        callback: Called with the run every `every` updates. Returning True stops training, and a
            Boolean for each member stops those members.
        every: The interval of tests and callbacks. The default is a tenth of `updates`.
        checkpoint: A file to save the run to. Repeating the call resumes from it. It is also
            written after an exception, SIGINT or SIGTERM.
        checkpoint_seconds: The time between checkpoints.
        mesh: The devices over which to distribute an ensemble.
        progress: Whether to show a progress bar. By default, only terminals and notebooks do.

    Returns:
        A `Run`, whose `history` holds each score as `[update]`, or `[member, update]`.

    Examples:
        >>> network = lj.Network([lj.Group("output", 1, "OUTPUT LINEAR")], rand_range=0)
        >>> examples = lj.Examples.from_arrays(targets={"output": [[2]]})
        >>> run = lj.train(network.init(jax.random.key(0)), examples, lj.steepest(0.25), updates=3)
        >>> run.history["error"].tolist()
        [4.0, 1.0, 0.25]
    """
    run = model if isinstance(model, Run) else Run(model)
    config = build_train_config(
        run,
        examples,
        optimizer,
        updates=validate_count("`updates`", updates, minimum=0),
        batch_size=batch_size,
        order=order,
        key=key,
        schedules=schedules,
        criterion=criterion,
        stop_at_criterion=stop_at_criterion,
        min_crit_batches=min_crit_batches,
        polarity=polarity,
    )
    tests = build_periodic_tests(run, examples, test, metrics)
    start = run.length
    end = start + int(updates)
    every = max(updates // 10, 1) if every is None else validate_count("`every`", every)
    checkpoint_seconds = validate_nonnegative("checkpoint_seconds", checkpoint_seconds)
    progress = None if progress is None else validate_flag("progress", progress)
    _validate_argument_types(callback, checkpoint, mesh)
    initial_metrics = tests.probe_metrics(run.model, config.key, mesh)
    with contextlib.ExitStack() as stack:
        checkpoint_file = None
        if checkpoint is not None:
            checkpoint_file = Checkpoint(
                checkpoint, checkpoint_seconds, run, config, tests, initial_metrics, mesh
            )
            run = checkpoint_file.load(end)
        signals = stack.enter_context(DeferredSignals(include_termination=checkpoint is not None))
        if checkpoint_file:
            stack.callback(checkpoint_file.close)
        hooks = Hooks(tests, callback, every, checkpoint_file, progress, signals)
        run = HostLoop(run, config, hooks, mesh).run_until(end, start)
    _warn_if_stopped_early(run)
    return run


def _validate_argument_types(callback: object, checkpoint: object, mesh: object) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"`callback` must be a function of the run, got {callback!r}.")
    if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint == "":
        raise TypeError(f"`checkpoint` must be the path of a file, got {checkpoint!r}.")
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"`mesh` must be a Mesh from jax.make_mesh, got {mesh!r}.")


def _warn_if_stopped_early(run: Run) -> None:
    if np.any(run.reason == StopReason.INTERRUPTED.value):
        warn_user(f"Interrupted. The run holds its first {run.length} updates.")
    if len(diverged := np.flatnonzero(run.reason == StopReason.DIVERGED.value)):
        subject = "The run" if run.model.members is None else f"Members {diverged.tolist()}"
        warn_user(
            f"{subject} diverged: the error or the weights stopped being finite. The last finite "
            "weights are kept. Try a lower learning rate."
        )
