"""The optimizer state with which a call of `train` starts: initialized, restored and swept."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lensjax.engine.ensemble_layout import add_member_axis
from lensjax.network.model import Model
from lensjax.network.setting_schema import OPTIMIZER_SETTINGS
from lensjax.network.settings import SettingsResolver
from lensjax.optimizers import LensOptimizer, LensOptimizerState
from lensjax.training.optimizer_stages import flatten_with_paths, match_state_paths
from lensjax.training.run import Run
from lensjax.training.schedules import Schedules, parse_sweep_path
from lensjax.training.update_rules import find_lens_optimized_keys
from lensjax.utils.arrays import (
    cast_float_leaves,
    get_array_module,
    to_host,
    use_standard_promotion,
)
from lensjax.utils.types import AnyArray, PyTree
from lensjax.utils.validation import format_unknown_name, is_key, is_traced, warn_user


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SavedOptaxState:
    """An optax state as a file holds it, by pytree path, until `train` receives the optimizer."""

    leaves: dict[str, np.ndarray]


class RestoredState(NamedTuple):
    """`state` has a member axis. Unless `is_same_algorithm`, some or all of it was initialized."""

    state: PyTree
    is_same_algorithm: bool


def prepare_optimizer_state(
    run: Run, optimizer: optax.GradientTransformation, schedules: Schedules
) -> PyTree:
    """Return the state with which `run` continues, after validating the settings against it."""
    state, is_same_algorithm = restore_optimizer_state(run, optimizer)
    model = run.model
    _reject_ignored_settings(model, schedules, find_lens_optimized_keys(state))
    _reject_ignored_sweeps(model, optimizer)
    if not is_same_algorithm:
        warn_user(
            "`optimizer` has another algorithm than the one that last trained this run, so its "
            "state, such as momentum, is initialized. To do that without this warning, pass "
            "run.replace(opt_state=None)."
        )
    return state


def init_member_state(optimizer: optax.GradientTransformation, model: Model) -> PyTree:
    """Return the initial state for one model, which may be a traced member of an ensemble."""
    with use_standard_promotion():
        state = optimizer.init(_get_initial_params(model))
    return prepare_member_state(optimizer, model, state)


def prepare_member_state(
    optimizer: optax.GradientTransformation, model: Model, state: PyTree
) -> PyTree:
    """Return `state` with the member's swept values, after validating its concrete settings."""
    if not isinstance(optimizer, LensOptimizer) and not is_traced(model.settings):
        _reject_ignored_settings(model, {}, find_lens_optimized_keys(state))
    _reject_ignored_sweeps(model, optimizer)
    return _apply_sweep(model, state)


def has_ignored_settings(model: Model, state: PyTree) -> AnyArray:
    """Like `_reject_ignored_settings`, for one model whose settings may be traced."""
    resolver = SettingsResolver(model.architecture, model.settings)
    keys = model.weights.keys() - find_lens_optimized_keys(state)
    flags = [~jnp.isnan(resolver.get(n, k)).all() for n in OPTIMIZER_SETTINGS for k in sorted(keys)]
    return jnp.array(flags, bool).any()


def restore_optimizer_state(run: Run, optimizer: optax.GradientTransformation) -> RestoredState:
    model = jax.tree.map(to_host, run.model)
    weights, previous_leaves = _get_initial_params(model), flatten_optimizer_state(run.opt_state)
    if model.members is None:
        weights, previous_leaves = add_member_axis((weights, previous_leaves))
    initial_state = _init_state(optimizer, cast_float_leaves(weights), model.members or 1)
    leaves = flatten_optimizer_state(initial_state)
    source_paths, is_same_algorithm = match_state_paths(
        optimizer, model.architecture, leaves, previous_leaves, run.stage_names
    )
    values = {path: previous_leaves[source] for path, source in source_paths.items()}
    is_continued = is_same_algorithm and run.opt_state is not None
    for path in leaves.keys() - values.keys():
        # A LENS optimizer's schedules, and those that a kept algorithm gains, use the run's count.
        if path.endswith(".updates") or (is_continued and path.endswith(".count")):
            values[path] = np.atleast_1d(run.updates)
    state = _replace_leaves(initial_state, leaves, values)
    if isinstance(optimizer, LensOptimizer) and isinstance(run.opt_state, LensOptimizerState):
        # A stopped member keeps the scheduled values that it stopped with.
        scheduled = {name: previous_leaves[f".{name}"] for name in optimizer.schedules}
        state = state._replace(**cast_float_leaves(scheduled))
    return RestoredState(_apply_sweep(model, state), is_same_algorithm or run.opt_state is None)


def flatten_optimizer_state(state: PyTree) -> dict[str, np.ndarray]:
    """Return a state's arrays by their saved paths."""
    if isinstance(state, SavedOptaxState):
        return state.leaves
    return {
        path: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for path, leaf in flatten_with_paths(state).items()
    }


def _get_initial_params(model: Model) -> dict[str, AnyArray]:
    xp = get_array_module(model.weights, model.links)
    weights = {key: xp.where(model.links[key], w, 0) for key, w in model.weights.items()}
    return weights | model.params.get("settings", {})


def _reject_ignored_sweeps(model: Model, optimizer: optax.GradientTransformation) -> None:
    for path in model.swept:
        name = path.rpartition(".")[2]
        if isinstance(optimizer, LensOptimizer) and not optimizer.algorithm.reads(name):
            raise ValueError(
                f"The ensemble sweeps `{path}`, which has no effect on lj.{optimizer.algorithm}. "
                "Use an optimizer that reads it, or remove it from `sweep`."
            )


def _apply_sweep(model: Model, state: PyTree) -> PyTree:
    """Return `state` with the hyperparameters that the ensemble sweeps."""
    for path, values in model.swept.items():
        for target in parse_sweep_path(model.architecture, path):
            if target.is_hyperparameter:
                state = _set_hyperparameter(state, target.name, values)
    return state


def _init_state(
    optimizer: optax.GradientTransformation, weights: dict[str, AnyArray], member_count: int
) -> PyTree:
    if isinstance(optimizer, LensOptimizer):  # NumPy suffices, which saves a compilation.
        state = optimizer.init({key: matrices[0] for key, matrices in weights.items()})
        return jax.tree.map(lambda x: np.broadcast_to(x, (member_count, *x.shape)), state)
    with use_standard_promotion():
        return jax.tree.map(to_host, jax.vmap(optimizer.init, axis_size=member_count)(weights))


def _replace_leaves(
    initial_state: PyTree, paths: Iterable[str], values: Mapping[str, np.ndarray]
) -> PyTree:
    """Return `initial_state` with `values` by path, except for its LENS hyperparameters."""

    def replace_leaf(path: str, leaf: AnyArray) -> AnyArray:
        if path not in values:
            return leaf
        if is_key(leaf):
            key_data = jnp.asarray(values[path])
            return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(leaf))
        return np.asarray(values[path], leaf.dtype)

    def is_lens_state(node: PyTree) -> bool:
        return isinstance(node, LensOptimizerState)

    def merge_nodes(initial: PyTree, restored: PyTree) -> PyTree:
        if not is_lens_state(initial):
            return restored
        return initial._replace(
            update_count=restored.update_count,
            last_step=restored.last_step,
            link_rates=restored.link_rates,
        )

    leaves, structure = jax.tree.flatten(initial_state)
    restored_state = jax.tree.unflatten(structure, map(replace_leaf, paths, leaves, strict=True))
    return jax.tree.map(merge_nodes, initial_state, restored_state, is_leaf=is_lens_state)


def _set_hyperparameter(state: PyTree, name: str, values: AnyArray) -> PyTree:
    for _, current_value in optax.tree.get_all_with_path(state, name):
        # For a scheduled value, a LENS optimizer stores NaN, and optax the schedule's state.
        is_array = isinstance(current_value, np.ndarray | np.generic | jax.Array)
        if not is_array or (not is_traced(current_value) and np.isnan(current_value).any()):
            raise ValueError(f"{name} is swept by the ensemble, so it cannot have a schedule.")
    try:
        return optax.tree.set(state, **{name: values})
    except KeyError:
        scalar_names = {
            jax.tree_util.keystr(path[-1:], simple=True)
            for path, leaf in jax.tree.leaves_with_path(state)
            if np.ndim(leaf) == np.ndim(values)
        }
        raise ValueError(
            "The ensemble sweeps a hyperparameter that is not in the optimizer's state. "
            f"{format_unknown_name('hyperparameter', name, sorted(scalar_names))} An optax "
            "optimizer stores them there when it is wrapped in optax.inject_hyperparams."
        ) from None


def _reject_ignored_settings(model: Model, schedules: Schedules, lens_keys: set[str]) -> None:
    """Reject a learning rate, momentum or decay of a projection that is not in `lens_keys`."""
    architecture, settings = model.architecture, model.settings
    other_projections = (p for p in architecture.projections if p.key not in lens_keys)
    ignoring_scopes = {scope for p in other_projections for scope in (p.key, p.target)}
    overrides = settings.get_array_scopes(architecture) + [(t.name, t.scope) for t in schedules]
    for name in OPTIMIZER_SETTINGS:
        scope_indices = np.flatnonzero(~np.isnan(np.atleast_2d(settings.table[name])).all(0))
        overrides += [(name, architecture.scopes[index]) for index in scope_indices]
    for name, scope in overrides:
        if name in OPTIMIZER_SETTINGS and scope in ignoring_scopes:
            raise ValueError(
                f"{scope!r} has its own {name}, which this optimizer would ignore. Use a LENS "
                f"optimizer such as lj.momentum, or clear it with set({scope!r}, {name}=None)."
            )
