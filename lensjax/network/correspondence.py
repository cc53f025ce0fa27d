"""The parts that two architectures share, and the transfer of settings between them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from lensjax.network.architecture import Architecture, ProjectionSpec, Scope
from lensjax.network.model import Model
from lensjax.network.network import Network, get_connections
from lensjax.network.setting_validation import validate_setting_constraints
from lensjax.network.settings import Settings
from lensjax.utils.arrays import get_array_module, to_host
from lensjax.utils.validation import is_traced


def match_scopes(model: Model, network: Network) -> dict[str, str]:
    """Return the model's name or key of each of the network's groups and projections that it has.

    A resized group or a conflicting projection raises `ValueError`.
    """
    old, new, matches = model.architecture, network.architecture, {}
    for name, size in network.group_sizes.items():
        if name in old.groups_by_name:
            if (old_size := old.groups_by_name[name].size) != size:
                raise ValueError(
                    f"Group {name!r} has {size} units in `network`, but {old_size} in the model. "
                    "To initialize it, rename it. To add or remove units, use another group or "
                    "lj.lesion_units."
                )
            matches[name] = name
    for endpoints in dict.fromkeys((p.source, p.target) for p in new.projections):
        old_projections, new_projections = (
            [p for p in x.projections if (p.source, p.target) == endpoints] for x in (old, new)
        )
        for old_projection, projection in _pair_projections(old_projections, new_projections):
            _validate_wiring(model, old_projection, network, projection)
            matches[projection.key] = old_projection.key
    return matches


def merge_settings(model: Model, network: Network, matches: Mapping[str, str]) -> Settings:
    """Return the network's settings, except for those that were changed on one `model`."""
    old, new = model.settings, network.settings
    old_indices = _map_scope_indices(model.architecture, network.architecture, matches)
    is_shared, xp = old_indices >= 0, get_array_module(old, new)
    old_flags, flags = old.get_change_flags(), new.get_change_flags()
    table, arrays = dict(new.table), {}
    for name in table.keys() & old.table.keys():
        flags[name] = is_shared & old_flags[name][old_indices]
        old_values = to_host(old.table[name])[old_indices].astype(table[name].dtype)
        table[name] = xp.where(flags[name], old_values, table[name])
    new_indices = {old_index: index for index, old_index in enumerate(old_indices.tolist())}
    old_arrays = {
        (name, new_indices[index]): values
        for (name, index), values in old.arrays.items()
        if name in table and index in new_indices
    }
    for key in old_arrays | new.arrays:
        name, index = key
        values = old_arrays.get(key, math.nan), new.arrays.get(key, math.nan)
        arrays[key] = xp.where(flags[name][index], *values)
    settings = Settings(table, arrays).replace_change_flags(flags)
    validate_setting_constraints(network.architecture, settings)
    return settings


def remove_inherited_arrays(settings: Settings) -> Settings:
    """Remove each array that is NaN for all members, units and links."""
    arrays = {
        key: x
        for key, x in settings.arrays.items()
        if is_traced(x) or not np.isnan(np.asarray(x)).all()
    }
    return Settings(settings.table, arrays, settings.change_flags)


def _map_scope_indices(
    old: Architecture, new: Architecture, matches: Mapping[str, str]
) -> np.ndarray:
    """Return the index in `old` of each scope of `new`, or -1."""
    old_indices: dict[Scope, int] = {None: old.scope_indices[None]}
    old_indices |= {scope: old.scope_indices[old_scope] for scope, old_scope in matches.items()}
    return np.array([old_indices.get(scope, -1) for scope in new.scopes])


def _pair_projections(
    old: Sequence[ProjectionSpec], new: Sequence[ProjectionSpec]
) -> list[tuple[ProjectionSpec, ProjectionSpec]]:
    """Pair the projections between two groups. Keys cannot, because a removal renumbers them."""
    if len(old) == len(new) == 1:
        return [(old[0], new[0])]
    pairs, is_ambiguous = [], False
    for name in dict.fromkeys(projection.name for projection in new):
        old_named, new_named = ([p for p in x if p.name == name] for x in (old, new))
        is_ambiguous |= len(old_named) > len(new_named)
        pairs += list(zip(old_named, new_named, strict=False))
    if is_ambiguous or len(pairs) < min(len(old), len(new)):
        raise ValueError(
            f"The projections from {new[0].source!r} to {new[0].target!r} cannot be matched: their "
            f"names are {[p.name for p in old]} in the model, and {[p.name for p in new]} in "
            "`network`. Give each its own `name`, the same in both networks."
        )
    return pairs


def _validate_wiring(
    model: Model, old: ProjectionSpec, network: Network, new: ProjectionSpec
) -> None:
    remedy = (
        "The model's wiring is kept, so declare it in the same way. To initialize the projection, "
        "first transfer to a network without it."
    )
    if old.pattern != new.pattern:
        raise ValueError(
            f"Projection {new.key!r} is {new.pattern} in `network`, but {old.pattern} in the "
            f"model. {remedy}"
        )
    mask, links = get_connections(network)[new.key].mask, model.links[old.key]
    if mask is not None and not is_traced(links) and np.any(np.asarray(links) & (mask == 0)):
        raise ValueError(
            f"The `mask` of projection {new.key!r} omits links that the model has. {remedy} To "
            "remove links, use lj.lesion_links."
        )
