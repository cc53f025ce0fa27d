"""The transfer of a model or a run to a network with other timing, groups or projections."""

import contextlib
import copy
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from lensjax.engine.block_state import BlockState
from lensjax.engine.polarity_tracking import pack_polarity, unpack_polarity
from lensjax.network.architecture import Architecture, Source
from lensjax.network.correspondence import match_scopes, merge_settings, remove_inherited_arrays
from lensjax.network.model import Model
from lensjax.network.network import Network, get_connections, init_model
from lensjax.network.settings import Settings, SettingsResolver
from lensjax.optimizers import LensOptimizerState, steepest
from lensjax.polarity import Polarity
from lensjax.training.ensembles import split_members, stack_trees
from lensjax.training.optimizer_state import SavedOptaxState
from lensjax.training.run import Run, get_model
from lensjax.training.schedules import parse_sweep_path
from lensjax.utils.random_streams import Stream, derive_member_key
from lensjax.utils.types import AnyArray, PyTree, Signal
from lensjax.utils.validation import is_traced, validate_key


def transfer_state[T: (Model, Run)](
    model_or_run: T, /, network: Network, key: Array | None = None
) -> T:
    """Move a model, an ensemble or a run to another network, by name.

    The groups and projections that both have keep their weights, wiring, gains, lesions and
    optimizer state. A setting keeps its value if it was changed on the model, by `set`, `freeze`,
    a sweep or a schedule, and otherwise takes the value in `network`. Update counts, the history,
    example positions, polarity and carried activity are kept too.

    Args:
        model_or_run: A model, an ensemble or a run.
        network: The new network, such as a result of `Network.replace`. A shared group must have
            the same size, and a shared projection the same pattern.
        key: A PRNG key, which is required if a new projection has random weights or wiring.

    Returns:
        A model, an ensemble or a run of `network`.

    Examples:
        >>> network = lj.Network([lj.Group("hidden", 3)], type="CONTINUOUS", ticks_per_interval=5)
        >>> model = lj.lesion_units(network.init(jax.random.key(0)), "hidden", units=[1])
        >>> model = lj.transfer_state(model, network.replace(ticks_per_interval=20))
        >>> model.architecture.ticks_per_interval, model.alive["hidden"].tolist()
        (20, [True, False, True])
    """
    if not isinstance(network, Network):
        raise TypeError(f"`network` must be a Network, got a {type(network).__name__}.")
    old_model = get_model(model_or_run)
    matches = match_scopes(old_model, network)
    model = _transfer_model(old_model, network, matches, None if key is None else validate_key(key))
    return _transfer_run(model_or_run, model, matches) if isinstance(model_or_run, Run) else model


def _transfer_model(
    model: Model, network: Network, matches: Mapping[str, str], key: Array | None
) -> Model:
    def transfer_member(member: Model) -> Model:
        settings = merge_settings(member, network, matches)
        if key is None:
            _reject_random_projections(network, settings, matches)
        member_key = jax.random.key(0) if key is None else key
        if model.members is not None:
            member_key = derive_member_key(member_key, Stream.INIT, member.seed)
        initial = init_model(network, settings, member_key)
        return copy.replace(
            initial,
            params=_merge_arrays(initial.params, member.params, matches),
            links=_merge_arrays(initial.links, member.links, matches),
            alive={name: mask for name, mask in member.alive.items() if name in matches},
            total_updates=member.total_updates,
            seed=member.seed,
            swept={path: member.swept[path] for path in swept_paths},
        )

    swept_paths = _list_valid_sweep_paths(model, network)
    members = list(map(transfer_member, split_members(model)))
    result = members[0] if model.members is None else stack_trees(members)
    return jax.device_put(result.replace(settings=remove_inherited_arrays(result.settings)))


def _merge_arrays(initial: PyTree, previous: PyTree, matches: Mapping[str, str]) -> PyTree:
    """Return the nested dict `initial`, with each array that `previous` also has."""
    merged = {}
    for name, values in initial.items():
        if isinstance(values, dict):
            merged[name] = _merge_arrays(values, previous.get(name, {}), matches)
            continue
        merged[name] = previous.get(_get_previous_name(name, matches), values)
        if merged[name].shape != values.shape:
            raise ValueError(
                f"The parameter {name!r} has shape {values.shape} in `network`, but "
                f"{merged[name].shape} in the model. Declare it with the same shape."
            )
    return merged


def _get_previous_name(name: str, matches: Mapping[str, str]) -> str | None:
    """A new projection may have the key of a removed one. Other names never change."""
    return matches.get(name) if "->" in name else name


def _reject_random_projections(
    network: Network, settings: Settings, matches: Mapping[str, str]
) -> None:
    resolver = SettingsResolver(network.architecture, settings)
    for name, connection in get_connections(network).items():
        if name in matches:
            continue
        declared_range = network.get("rand_range", name)
        rand_range = resolver.get("rand_range", name)
        has_range = np.any(declared_range if is_traced(rand_range) else rand_range)
        if connection.pattern.is_random or (connection.weights is None and has_range):
            raise ValueError(
                f"Projection {name!r} is new, and is initialized at random: give "
                "key=jax.random.key(0)."
            )


def _list_valid_sweep_paths(model: Model, network: Network) -> list[str]:
    """Omit the paths that name a removed group or projection."""
    paths = []
    for path in model.swept:
        with contextlib.suppress(ValueError):
            parse_sweep_path(network.architecture, path)
            paths.append(path)
    return paths


def _transfer_run(run: Run, model: Model, matches: Mapping[str, str]) -> Run:
    old, new = run.model, model
    return copy.replace(
        run,
        model=model,
        opt_state=_transfer_optimizer_state(run, model, matches),
        polarity=run.polarity and _transfer_polarity(run.polarity, model),
        carry=_select_valid_carry(run.carry, old.architecture, new.architecture),
        tick_history=run.tick_history if _has_same_blocks(old, new) else {},
        config_digest=run.config_digest if _are_equal(old, new) else "",
    )


def _transfer_optimizer_state(run: Run, model: Model, matches: Mapping[str, str]) -> PyTree:
    """An optax state lacks the new parameters, which the next `train` initializes."""
    old_names, state = _list_optimized_names(run.model), run.opt_state
    renames = {_get_previous_name(name, matches): name for name in _list_optimized_names(model)}
    if isinstance(state, SavedOptaxState):
        return SavedOptaxState(_rename_saved_leaves(state.leaves, old_names, renames))

    def is_parameter_dict(node: PyTree) -> bool:
        return isinstance(node, dict) and node.keys() <= old_names

    def rename_parameters(node: PyTree) -> PyTree:
        if not is_parameter_dict(node):
            return node
        return {renames[name]: values for name, values in node.items() if name in renames}

    state = jax.tree.map(rename_parameters, state, is_leaf=is_parameter_dict)
    if isinstance(state, LensOptimizerState):  # Weight files read it without a call of `train`.
        initial = steepest().init(model.weights)
        return state._replace(
            last_step=initial.last_step | state.last_step,
            link_rates=initial.link_rates | state.link_rates,
        )
    return state


def _list_optimized_names(model: Model) -> set[str]:
    params: PyTree = model.params
    return {name for kind, arrays in params.items() if kind != "gains" for name in arrays}


def _rename_saved_leaves(
    leaves: Mapping[str, np.ndarray], old_names: set[str], renames: Mapping[str | None, str]
) -> dict[str, np.ndarray]:
    renamed = {}
    for path, values in leaves.items():
        name = next((name for name in old_names if f"[{name!r}]" in path), None)
        if name is None:
            renamed[path] = values
        elif name in renames:
            renamed[path.replace(f"[{name!r}]", f"[{renames[name]!r}]")] = values
    return renamed


def _transfer_polarity(polarity: Polarity, model: Model) -> Polarity:
    empty = unpack_polarity(model, pack_polarity(model, None))
    previous = dict(zip(polarity.groups, polarity.accumulators, strict=True))
    return copy.replace(
        empty, accumulators=tuple(map(previous.get, empty.groups, empty.accumulators, strict=True))
    )


def _select_valid_carry(
    carry: Mapping[str, BlockState], old: Architecture, new: Architecture
) -> dict[str, BlockState]:
    """Keep the state of each group that stores the same values in both architectures."""

    def describe_state(architecture: Architecture, name: str) -> object:
        group = architecture.groups_by_name.get(name)
        if group is None or not group.has_carry:
            return None
        is_input_copied = any(Source(name, Signal.INPUTS) in g.sources for g in architecture.groups)
        memory_names = [stage.name for stage in group.stages if stage.has_memory]
        return memory_names, group.output_types[-1].has_memory, is_input_copied

    return {
        x: state for x, state in carry.items() if describe_state(old, x) == describe_state(new, x)
    }


def _has_same_blocks(old: Model, new: Model) -> bool:
    """Return whether a tick history, which is in the engine's layout, is valid for both."""

    def describe_blocks(model: Model) -> object:
        structure = copy.replace(model.architecture, intervals=1, ticks_per_interval=1)
        return structure, {scope for _, scope in model.settings.get_array_scopes(structure)}

    return describe_blocks(old) == describe_blocks(new)


def _are_equal(old: Model, new: Model) -> bool:
    """Members at criterion stay stopped if the transfer changes neither structure nor settings."""

    def are_arrays_equal(a: AnyArray, b: AnyArray) -> bool:
        return np.array_equal(a, b, equal_nan=True)

    if (
        old.architecture != new.architecture
        or old.settings.arrays.keys() != new.settings.arrays.keys()
    ):
        return False
    values = ((model.settings.table, model.settings.arrays) for model in (old, new))
    return jax.tree.all(jax.tree.map(are_arrays_equal, *values))
