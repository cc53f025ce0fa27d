"""Elman and copy connections, and the output ranges that follow from them."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from lensjax.network.architecture import GroupSpec, Source
from lensjax.network.description import CopyConnection, SettingValue
from lensjax.outputs.output_type import OutputKind, OutputRange
from lensjax.utils.types import PyTree, Signal


def assign_sources(
    group: GroupSpec, connections: Sequence[CopyConnection], group_sizes: Mapping[str, int]
) -> GroupSpec:
    """Assign the group's connections, in order, to its types that need a source."""
    unassigned = [connection for connection in connections if connection.target == group.name]
    for connection in unassigned:
        if group_sizes[connection.source] != group.size:
            raise ValueError(
                f"It has {group.size} units, but its source {connection.source!r} has "
                f"{group_sizes[connection.source]}. Make them the same size."
            )

    def pop_source(type_name: str) -> Source:
        is_copy = type_name.endswith("_COPY")
        for connection in unassigned:
            if (connection.signal is not None) == is_copy:
                unassigned.remove(connection)
                return Source(connection.source, connection.signal or Signal.OUTPUTS)
        function = "copy_connect" if is_copy else "elman_connect"
        raise ValueError(
            f"{type_name} has no source: add lj.{function}(source, {group.name!r}) to "
            "`projections`."
        )

    group = copy.replace(
        group,
        input_sources=tuple(pop_source(name) for name in group.input_types if name == "IN_COPY"),
        output_sources=tuple(
            pop_source(stage.name) for stage in group.output_types if "source" in stage.needs
        ),
        target_sources=(pop_source("TARGET_COPY"),) if group.has("TARGET_COPY") else (),
    )
    if unassigned:
        type_names = "IN_COPY, OUT_COPY or TARGET_COPY" if unassigned[0].signal else "ELMAN_CLAMP"
        raise ValueError(
            f"No {type_names} is free for the source {unassigned[0].source!r}. Add one."
        )
    return group


def resolve_output_range(
    name: str,
    groups: Mapping[str, GroupSpec],
    group_settings: Mapping[str, Mapping[str, SettingValue]],
    dependents: tuple[str, ...] = (),
) -> OutputRange:
    """Return a group's range from its types, then its sources, then its settings.

    `dependents` are the groups whose resolution led here. They break cycles of sources.
    """
    group, output_range = groups[name], OutputRange()
    sources, dependents = iter(group.output_sources), (*dependents, name)
    for stage_index, stage in enumerate(group.output_types):
        output_range = stage.compute_range(output_range, group.size)
        source = next(sources).group if "source" in stage.needs else None
        if source is None or not stage.is_built_in:
            continue
        source_range = output_range
        if source not in dependents:
            source_range = resolve_output_range(source, groups, group_settings, dependents)
        if stage.name == "OUT_COPY":
            output_range = source_range._replace(init_output=0.0)
        elif all(other.kind == OutputKind.MODIFYING for other in group.output_types[:stage_index]):
            output_range = source_range
        else:
            output_range = _add_ranges(output_range, source_range)
    overrides: dict[str, PyTree] = {
        k: v for k, v in group_settings[name].items() if k in OutputRange._fields
    }
    if overrides.get("init_output") is None:  # None removes a bound, but not the initial output.
        overrides["init_output"] = output_range.init_output
    return output_range._replace(**overrides)


def _add_ranges(group_range: OutputRange, source_range: OutputRange) -> OutputRange:
    def add_bounds(first: SettingValue, second: SettingValue) -> np.ndarray | None:
        return None if first is None or second is None else np.add(first, second)

    return OutputRange(
        min_output=add_bounds(group_range.min_output, source_range.min_output),
        max_output=add_bounds(group_range.max_output, source_range.max_output),
        init_output=source_range.init_output,
    )
