"""Schedules. They are evaluated on the host, so that changing one compiles nothing."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np
import optax

from lensjax.network.architecture import Architecture, Scope
from lensjax.network.model import Model
from lensjax.network.setting_schema import validate_setting_value
from lensjax.network.setting_usage import SettingUsage
from lensjax.network.setting_validation import validate_assignable, validate_mutable
from lensjax.network.settings import parse_setting_path
from lensjax.optimizers import DEFAULT_HYPERPARAMETERS, LensOptimizer, Schedule
from lensjax.utils.arrays import get_default_float, use_standard_promotion
from lensjax.utils.types import PyTree

_MIN_VECTOR_LENGTH = 2**10


class ScheduleTarget(NamedTuple):
    """A setting in a scope, or a hyperparameter of the optimizer. Sweeps have the same targets."""

    name: str
    scope: Scope = None
    is_hyperparameter: bool = False


type Schedules = dict[ScheduleTarget, Schedule]


def parse_sweep_path(architecture: Architecture, path: str) -> list[ScheduleTarget]:
    """Parse a setting's path, a LENS hyperparameter's name, or "optimizer.<name>"."""
    if path in DEFAULT_HYPERPARAMETERS or path.startswith("optimizer."):
        return [ScheduleTarget(path.removeprefix("optimizer."), is_hyperparameter=True)]
    name, scopes = parse_setting_path(architecture, path)
    return [ScheduleTarget(name, scope) for scope in scopes]


def collect_schedules(
    model: Model, optimizer: optax.GradientTransformation, setting_schedules: Mapping[str, Schedule]
) -> Schedules:
    """Return the schedules of a LENS optimizer and of the settings, after validating them."""
    architecture, schedules = model.architecture, {}
    for name, schedule in (
        optimizer.schedules.items() if isinstance(optimizer, LensOptimizer) else ()
    ):
        schedules[ScheduleTarget(name, is_hyperparameter=True)] = schedule
    for path, schedule in setting_schedules.items():
        name, scopes = parse_setting_path(architecture, path)
        if not callable(schedule):
            raise ValueError(
                f"`schedules[{path!r}]` must be a function of the update count, got {schedule!r}."
            )
        if name == "frozen":
            raise ValueError("`frozen` cannot be scheduled. Use lj.freeze between calls.")
        trained = architecture.trainable_settings.values()
        if any(name == setting and {None, group} & {*scopes} for setting, group in trained):
            raise ValueError(f"{path} is trainable, so it cannot have a schedule.")
        for scope in scopes:
            validate_mutable(architecture, name, scope)
            validate_assignable(architecture, model.settings, name, scope)
            schedules[ScheduleTarget(name, scope)] = schedule
        SettingUsage(architecture, model.settings).warn_if_unused(name, scopes)
    for path in model.swept:
        if schedules.keys() & parse_sweep_path(architecture, path):
            raise ValueError(f"{path} is swept by the ensemble, so it cannot have a schedule.")
    return schedules


def evaluate_schedules(schedules: Schedules, update_counts: np.ndarray) -> np.ndarray:
    """Return each schedule's value at `update_counts`, along a new last axis."""
    values = np.empty((*update_counts.shape, len(schedules)), get_default_float())
    for column, (target, schedule) in enumerate(schedules.items()):
        # Python integers define the value: in int32, `2 ** -n` is 0 and `n**2` overflows.
        evaluate = evaluate_each if find_user_functions(schedule) else evaluate_vectorized
        column_values = evaluate(schedule, update_counts.ravel().astype(np.int32))
        if column_values.size != update_counts.size:
            raise ValueError(f"The schedule of `{target.name}` must return a scalar.")
        column_values = np.asarray(validate_setting_value(target.name, column_values))
        values[..., column] = column_values.reshape(update_counts.shape)
    return values


def evaluate_each(schedule: Schedule, counts: np.ndarray) -> np.ndarray:
    """Call `schedule` with each distinct count as a Python integer."""
    unique_counts, inverse = np.unique(counts, return_inverse=True)
    with use_standard_promotion():
        return np.array([schedule(count) for count in unique_counts.tolist()])[inverse]


def evaluate_vectorized(schedule: Schedule, counts: np.ndarray) -> np.ndarray:
    """Call `schedule` once, with int32 counts. Padding to a power of 2 limits compilations."""
    padded_length = max(1 << (len(counts) - 1).bit_length(), _MIN_VECTOR_LENGTH)
    with use_standard_promotion():
        values = jax.vmap(schedule)(np.pad(counts, (0, padded_length - len(counts))))
    return np.asarray(values)[: len(counts)]


def find_user_functions(root: object) -> list[Callable[..., PyTree]]:
    """Return the callables that `root` is or closes over, other than optax's and lensjax's."""
    functions, pending, visited = [], [root], {}
    while pending:
        for value in jax.tree.leaves(pending.pop()):
            if not callable(value) or id(value) in visited:
                continue
            visited[id(value)] = value
            if str(getattr(value, "__module__", "")).split(".")[0] not in ("optax", "lensjax"):
                functions.append(value)
            elif inspect.isfunction(value):
                for cell in value.__closure__ or ():
                    with contextlib.suppress(ValueError):  # The variable is unbound.
                        pending.append(cell.cell_contents)
            elif not inspect.isclass(value):
                pending.append(vars(value.__self__ if inspect.ismethod(value) else value))
    return functions
