"""Several seeds, crossed with sweeps of settings, as one model with a member axis."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from jax import Array

from lensjax.network.architecture import Architecture
from lensjax.network.members import select_member
from lensjax.network.model import Model, replace_settings, validate_distinct_members
from lensjax.network.network import Network, build_setting_usage, init_model
from lensjax.network.setting_schema import INIT_SETTINGS, validate_setting_value
from lensjax.network.setting_usage import SettingUsage
from lensjax.network.setting_validation import (
    assign_setting,
    validate_mutable,
    validate_setting_constraints,
)
from lensjax.network.settings import Settings
from lensjax.training.run import Run, get_model
from lensjax.training.schedules import Schedules, ScheduleTarget, parse_sweep_path
from lensjax.utils.arrays import get_array_module, to_default_float, to_host
from lensjax.utils.random_streams import Stream, derive_member_key
from lensjax.utils.types import AnyArray
from lensjax.utils.validation import is_traced, validate_count, validate_key

type Condition = dict[str, AnyArray]
"""One value for each path of a sweep."""


def ensemble(
    network: Network | Model | Run,
    key: Array,
    seeds: int | Iterable[int] = 1,
    sweep: Mapping[str, Iterable[float]] | None = None,
) -> Model:
    """Build one member for each seed and each combination of swept values.

    Members with the same seed share their random draws, so conditions can be compared in pairs.

    Args:
        network: A network to initialize, or a model or an ensemble to copy. A run stands for its
            model, without the history and the optimizer state.
        key: A PRNG key. A member's initial draws depend only on this and on its seed. Copies draw
            nothing from it.
        seeds: A count, or a list of distinct non-negative integers. The copies of an ensemble's
            member with the seed `s` get the seeds `s * (max(seeds) + 1) + seeds`.
        sweep: Lists of distinct values, by setting of the network ("gain"), of a group or
            projection ("hidden.gain"), or of the optimizer ("learning_rate", or "optimizer.b1" for
            an injected optax hyperparameter). A setting that nothing would read is rejected.

    Returns:
        A `Model` whose arrays have a leading member axis, along which the copied member varies
        slowest, then the seed, then each swept value.

    Examples:
        >>> network = lj.Network([lj.Group("output", 1, "OUTPUT")])
        >>> models = lj.ensemble(network, jax.random.key(0), seeds=2, sweep={"gain": [1, 2]})
        >>> models.seed.tolist(), models.swept["gain"].tolist()
        ([0, 0, 1, 1], [1.0, 2.0, 1.0, 2.0])
        >>> lj.ensemble(models, jax.random.key(0), seeds=2).seed.tolist()
        [0, 1, 0, 1, 2, 3, 2, 3]
    """
    if not isinstance(network, Network | Model | Run):
        raise TypeError(
            f"`network` must be a Network, a Model or a Run, got a {type(network).__name__}."
        )
    key, seed_values = validate_key(key), _parse_seeds(seeds)
    levels = {path: _parse_levels(path, values) for path, values in (sweep or {}).items()}
    conditions = [dict(zip(levels, x, strict=True)) for x in itertools.product(*levels.values())]
    if isinstance(network, Network):
        members = _init_members(network, key, seed_values, conditions)
    else:
        members = _copy_members(get_model(network), seed_values, conditions)
    return jax.device_put(stack_trees(members))


def stack_models(models: Iterable[Model | Run]) -> Model:
    """Combine single models of one architecture into an ensemble.

    Args:
        models: The models. Their weights, wiring, lesions, settings and update counts may differ.
            A run stands for its model.

    Returns:
        A `Model` whose arrays have a leading member axis, with the seeds 0, 1, and so on.

    Examples:
        >>> network = lj.Network([lj.Group("output", 2, "OUTPUT")])
        >>> models = lj.stack_models(network.init(jax.random.key(seed)) for seed in (4, 7, 9))
        >>> models.seed.tolist(), models.weights["bias->output"].shape
        ([0, 1, 2], (3, 1, 2))
    """
    if not isinstance(models, Iterable):
        raise TypeError(f"`models` must be a list of models, got a {type(models).__name__}.")
    single_models = list(map(get_model, models))
    _validate_stackable(single_models)
    sizes = single_models[0].group_sizes
    all_alive = {
        name: np.ones(sizes[name], bool) for model in single_models for name in model.alive
    }
    members = [
        model.replace(alive=all_alive | model.alive, seed=np.int32(index), swept={}, settings=None)
        for index, model in enumerate(single_models)
    ]
    settings = _stack_settings([model.settings for model in single_models])
    return jax.device_put(stack_trees(members).replace(settings=settings))


def stack_trees[T](trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: get_array_module(leaves).stack(leaves), *trees)


def split_members(model: Model) -> list[Model]:
    """Return each member with its `swept` labels. A single model is its only member."""
    if np.ndim(model.seed) > 1:
        raise ValueError(f"`model` must have at most one member axis, got {np.shape(model.seed)}.")
    if model.members is None:
        return [model]
    return [select_member(model, model.members, index) for index in range(model.members)]


def _init_members(
    network: Network, key: Array, seeds: np.ndarray, conditions: Sequence[Condition]
) -> list[Model]:
    condition_settings = [_apply_condition(network, condition) for condition in conditions]
    usage = build_setting_usage(network, stack_trees(condition_settings))
    _validate_sweep_effects(usage, list(conditions[0]))
    return [
        init_model(network, settings, derive_member_key(key, Stream.INIT, seed)).replace(
            seed=seed, swept=condition
        )
        for seed in seeds
        for condition, settings in zip(conditions, condition_settings, strict=True)
    ]


def _copy_members(model: Model, seeds: np.ndarray, conditions: Sequence[Condition]) -> list[Model]:
    architecture, paths, members = model.architecture, list(conditions[0]), []
    model = jax.tree.map(to_host, model)
    validate_distinct_members(model)
    _validate_copy_sweep(model, paths)
    stride = 0 if model.members is None else int(seeds.max()) + 1
    if not is_traced(model.seed) and (int(model.seed.max()) + 1) * stride > min(Stream):
        raise ValueError(
            f"A copy's seed would exceed {min(Stream):d}, because `seeds` reaches {seeds.max()} "
            f"and the ensemble's seeds reach {model.seed.max()}. Use smaller seeds."
        )
    targets = [(x.name, x.scope) for path in paths for x in parse_sweep_path(architecture, path)]
    for source in split_members(model):
        variants = [
            replace_settings(source, _apply_condition(source, x), targets).replace(
                swept=source.swept | x
            )
            for x in conditions
        ]
        members += [x.replace(seed=source.seed * stride + seed) for seed in seeds for x in variants]
    settings = stack_trees([member.settings for member in members])
    _validate_sweep_effects(SettingUsage(architecture, settings), paths)
    return members


def validate_untrained_sweep(model: Model, schedules: Schedules) -> None:
    """Reject a sweep that a later `set`, `freeze` or schedule has left without effect."""
    architecture, settings = model.architecture, jax.tree.map(to_host, model.settings)
    for name, scope, is_hyperparameter in schedules:
        if not is_hyperparameter:
            settings = settings.put(architecture, name, scope, to_default_float(1))
    initial_names = {
        *INIT_SETTINGS,
        *(name for name, _ in architecture.trainable_settings.values()),
    }
    initial_names |= {"gain"} if model.params["gains"] else set()
    paths = [path for path in model.swept if path.rpartition(".")[2] not in initial_names]
    for path in paths:
        _validate_sweep_effects(SettingUsage(architecture, settings), [path])


def _validate_copy_sweep(model: Model, paths: Sequence[str]) -> None:
    parse_path = functools.partial(parse_sweep_path, model.architecture)
    swept_paths = {target: path for path in model.swept for target in parse_path(path)}
    for path in paths:
        for target in parse_path(path):
            validate_mutable(model.architecture, target.name, target.scope)
            if target in swept_paths:
                raise ValueError(
                    f"`sweep[{path!r}]` would replace the ensemble's sweep of "
                    f"{swept_paths[target]!r}. Remove it, or copy one member."
                )


def _validate_stackable(models: Sequence[Model]) -> None:
    if not models:
        raise ValueError("`models` must hold at least one model, got none.")
    architecture = models[0].architecture
    for index, model in enumerate(models):
        if model.members is not None:
            raise ValueError(
                f"`models[{index}]` must be one model, got an ensemble of {model.members}. List "
                "its members with `.member(index)`."
            )
        if model.architecture != architecture:
            raise ValueError(
                f"`models[{index}]` has another architecture than `models[0]`: "
                f"{_describe_difference(model.architecture, architecture)}. Build all from one "
                "network, or convert them with lj.transfer_state."
            )
    unit_gains = {frozenset(key for key in x.settings.arrays if key[0] == "gain") for x in models}
    if architecture.type.has_phases and len(unit_gains) > 1:
        raise ValueError(
            "A `gain` for each unit disables annealing, so all or none of `models` must have one."
        )


def _describe_difference(actual: Architecture, expected: Architecture) -> str:
    for attribute, kind in (("groups_by_name", "group"), ("projections_by_key", "projection")):
        parts, expected_parts = getattr(actual, attribute), getattr(expected, attribute)
        for name in parts | expected_parts:
            if parts.get(name) != expected_parts.get(name):
                return f"the {kind} {name!r} differs"
    for field in dataclasses.fields(actual):
        value, expected_value = getattr(actual, field.name), getattr(expected, field.name)
        if value != expected_value and not isinstance(value, tuple):
            return f"`{field.name}` is {value}, not {expected_value}"
    return "the order of the groups or projections differs"


def _stack_settings(all_settings: Sequence[Settings]) -> Settings:
    """A value that differs among members counts as changed, because no network declares it."""
    inherited = {
        key: np.full(values.shape, math.nan, values.dtype)
        for settings in all_settings
        for key, values in settings.arrays.items()
    }
    stacked = stack_trees([Settings(x.table, inherited | x.arrays) for x in all_settings])
    flags, xp = stack_trees([x.get_change_flags() for x in all_settings]), get_array_module(stacked)

    def find_differences(values: AnyArray) -> AnyArray:
        first = xp.broadcast_to(values[:1], values.shape)
        return xp.any((values != first) & ~(xp.isnan(values) & xp.isnan(first)), 0, keepdims=True)

    for name, values in stacked.table.items():
        flags[name] = flags[name] | find_differences(values)
    for (name, scope_index), values in stacked.arrays.items():
        is_scope = np.arange(flags[name].shape[-1])[None] == scope_index
        flags[name] = flags[name] | (is_scope & find_differences(values).any())
    return stacked.replace_change_flags(flags)


def _parse_seeds(seeds: int | Iterable[int]) -> np.ndarray:
    values = seeds if isinstance(seeds, Iterable) else range(validate_count("`seeds`", seeds))
    values = [validate_count("A seed", np.asarray(seed).item(), minimum=0) for seed in values]
    if not values or len(set(values)) < len(values) or max(values) >= min(Stream):
        raise ValueError(
            f"`seeds` must be a count or a list of distinct integers below {min(Stream):d}, got "
            f"{values}."
        )
    return np.array(values, np.int32)


def _parse_levels(path: str, values: Iterable[float]) -> AnyArray:
    values = list(values) if isinstance(values, Iterable) else values
    levels = validate_setting_value(path.rpartition(".")[2], values)
    if levels.ndim != 1 or not len(levels):
        raise ValueError(f"`sweep[{path!r}]` must be a list of numbers, got {values}.")
    if not is_traced(levels) and len(np.unique(levels)) < len(levels):
        raise ValueError(
            f"`sweep[{path!r}]` must not repeat a value, got {values}: members with the same seed "
            "would be identical. For repetitions, increase `seeds`."
        )
    return levels


def _apply_condition(network: Network | Model, condition: Condition) -> Settings:
    architecture, settings = network.architecture, network.settings
    for path, value in condition.items():
        for name, scope, is_hyperparameter in parse_sweep_path(architecture, path):
            if not is_hyperparameter:
                settings = assign_setting(architecture, settings, name, scope, value)
    validate_setting_constraints(architecture, settings)
    return settings


def _validate_sweep_effects(usage: SettingUsage, paths: Sequence[str]) -> None:
    """Reject a path that cannot affect any condition. The settings of `usage` include them all."""
    later_targets: set[ScheduleTarget] = set()
    for path in reversed(paths):
        targets = set(parse_sweep_path(usage.architecture, path)) - later_targets
        later_targets |= targets
        if not targets:
            reason: str | None = "a later entry of `sweep` replaces its values"
        elif (target := next(iter(targets))).is_hyperparameter:
            reason = usage.explain_unused_hyperparameter(target.name)
        else:
            reason = usage.explain_no_effect(target.name, [scope for _, scope, _ in targets])
        if reason:
            raise ValueError(
                f"`sweep[{path!r}]` has no effect, so its members would be identical: {reason}. "
                "Otherwise, remove it from `sweep`."
            )
