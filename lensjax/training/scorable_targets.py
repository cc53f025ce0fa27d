"""Detection of targets that the timing of the examples never lets the network score."""

import weakref
from collections.abc import Hashable

import numpy as np

from lensjax.engine.packed_batch import convert_to_ticks
from lensjax.examples.dataset_spec import DatasetSpec
from lensjax.examples.example_set import Examples
from lensjax.examples.storage import DenseRows, Rows
from lensjax.network.architecture import Architecture
from lensjax.network.model import Model
from lensjax.network.settings import SettingsResolver
from lensjax.utils.validation import is_traced, warn_user

_problems: weakref.WeakKeyDictionary[Examples, dict[Hashable, str | None]]
_problems = weakref.WeakKeyDictionary()


def validate_scorable_targets(
    model: Model, examples: Examples, is_training: bool, has_scheduled_criterion: bool = False
) -> None:
    """Raise `ValueError` if no target can be scored, or an event with targets cannot start.

    With `lens_compatible` this is a warning, because LENS ignores such targets.
    """
    architecture, name = (
        model.architecture,
        "train_group_crit" if is_training else "test_group_crit",
    )
    resolver = SettingsResolver(architecture, model.settings)
    strict_groups: tuple[str, ...] = ()
    is_concrete = not is_traced((model.settings.table[name], model.settings.arrays))
    if is_concrete and not has_scheduled_criterion:
        groups = (group.name for group in architecture.groups if group.criterion)
        strict_groups = tuple(g for g in groups if not np.asarray(resolver.get(name, g)).any())
    cache, key = _problems.setdefault(examples, {}), (architecture, is_training, strict_groups)
    if key not in cache:
        cache[key] = _describe_problem(
            architecture, examples.remove_padding(), is_training, strict_groups
        )
    if problem := cache[key]:
        _report_problem(architecture, problem)


def validate_grace_time(architecture: Architecture, spec: DatasetSpec) -> None:
    """The part of `validate_scorable_targets` that needs only the spec of a batch or traced set."""
    if not architecture.type.has_phases and spec.min_grace_time >= architecture.intervals:
        _report_problem(
            architecture,
            "No target can be scored: every event ends, or reaches the network's limit, within its "
            "grace time. Lower `grace`, or increase `max` and the Network's `intervals`.",
        )


def _report_problem(architecture: Architecture, problem: str) -> None:
    if not architecture.lens_compatible:
        raise ValueError(problem)
    warn_user(problem)


def _describe_problem(
    architecture: Architecture,
    examples: Examples,
    is_training: bool,
    strict_groups: tuple[str, ...],
) -> str | None:
    """`strict_groups` have a criterion of 0, which they meet only on an event without targets."""
    group_has_targets = {
        name: _find_present_events(rows) for name, rows in examples.targets.items()
    }
    has_targets = np.any([*group_has_targets.values(), np.zeros(len(examples.times), bool)], 0)
    ticks = convert_to_ticks(np.asarray(examples.times), architecture.ticks_per_interval)
    max_ticks, min_ticks, grace_ticks = ticks.astype(np.int64).T
    max_ticks, min_ticks = np.maximum(max_ticks, 1), np.maximum(min_ticks, 1)
    if architecture.type.has_phases:
        unscored_ticks = min_ticks if is_training else np.zeros_like(min_ticks)
        durations, has_scored_tick = unscored_ticks + 1 + min_ticks, np.True_
    else:
        can_end_early = np.full(len(ticks), any(group.criterion for group in architecture.groups))
        for name in group_has_targets.keys() & set(strict_groups):
            can_end_early &= ~group_has_targets[name]
        durations = np.where(can_end_early, np.minimum(min_ticks, max_ticks), max_ticks)
        unscored_ticks, has_scored_tick = grace_ticks, grace_ticks < max_ticks
    first_events = np.repeat(np.asarray(examples.starts)[:-1], examples.num_events)
    elapsed_ticks = np.cumsum(durations) - durations
    earliest_starts = elapsed_ticks - elapsed_ticks[first_events]
    limit = f"the network's limit of {architecture.max_ticks} ticks"
    for event in np.flatnonzero(has_targets & (earliest_starts >= architecture.max_ticks))[:1]:
        example = np.searchsorted(np.asarray(examples.starts), event, side="right") - 1
        return (
            f"Event {event - first_events[event]} of example {example} has targets, but can never "
            f"start: the events before it last at least {earliest_starts[event]} ticks, which "
            f"reaches {limit}. Increase the Network's `intervals`, or shorten the events."
        )
    is_scorable = has_scored_tick & (earliest_starts + unscored_ticks < architecture.max_ticks)
    if has_targets.any() and not np.any(has_targets & is_scorable):
        max_time, _, grace_time = np.asarray(examples.times)[np.argmax(has_targets)]
        return (
            f"No target can be scored: every event with targets ends, or reaches {limit}, within "
            f"its grace time. The first has `grace` {grace_time:g} and `max` {max_time:g}. Lower "
            "`grace`, or increase `max` and the Network's `intervals`."
        )
    return None


def _find_present_events(rows: Rows) -> np.ndarray:
    """Return whether each event has a value that is not NaN."""
    if isinstance(rows, DenseRows):
        return ~np.isnan(rows.to_array()).all(1)
    starts = np.asarray(rows.starts)
    present_counts = np.concatenate([[0], np.cumsum(~np.isnan(np.asarray(rows.values)))])
    uses_default = (np.diff(starts) < rows.size) & ~np.isnan(np.asarray(rows.default))
    return uses_default | (np.diff(present_counts[starts]) > 0)
