"""A network's structure: everything that compiled code depends on, and no numeric setting."""

import functools
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from lensjax.network.costs import COSTS, CRITERIA
from lensjax.network.error_types import ErrorType
from lensjax.network.input_types import INPUT_STAGES, LinkInput
from lensjax.network.link_selection import LinkSelection, parse_selector
from lensjax.outputs.output_type import OutputType
from lensjax.outputs.pipeline import Pipeline
from lensjax.outputs.state import NoiseKind
from lensjax.utils.tables import Table, format_count
from lensjax.utils.types import Names, NetworkType, Signal
from lensjax.utils.validation import list_names, select_names, validate_names

BIAS = "bias"
# The backward pass of these types adds derivatives that the objective did not cause.
LEARNING_RULE_TYPES = ("KOHONEN", "OUT_DERIV_NOISE", "IN_DERIV_NOISE")
_TYPES_OMITTED_FROM_TABLES = ("BIASED", "RESET_ON_EXAMPLE", "WRITE_OUTPUTS", "DOT_PRODUCT")

type Scope = str | None
"""Where a setting applies: a group's name, a projection's key, or None for the network."""


class ScopeKind(StrEnum):
    NETWORK = "the network"
    GROUP = "a group"
    PROJECTION = "a projection"


class Pattern(StrEnum):
    """Which links of a projection exist."""

    FULL = "FULL"
    RANDOM = "RANDOM"
    FIXED_IN = "FIXED_IN"
    FIXED_OUT = "FIXED_OUT"
    FAIR = "FAIR"
    FAN = "FAN"
    ONE_TO_ONE = "ONE_TO_ONE"

    @property
    def reads_strength(self) -> bool:
        return self not in (Pattern.FULL, Pattern.ONE_TO_ONE)

    @property
    def is_random(self) -> bool:
        """Whether the links depend on the key of `init`."""
        return self.reads_strength and self is not Pattern.FAN


class Source(NamedTuple):
    """The signal of another group that an Elman or copy connection reads."""

    group: str
    signal: Signal


@dataclass(frozen=True, kw_only=True)
class GroupSpec:
    """A group with resolved types. Each tuple of types is in the order of application."""

    name: str
    size: int
    flags: tuple[str, ...]
    input_types: tuple[str, ...]
    output_types: tuple[OutputType, ...]
    cost_types: tuple[str | ErrorType, ...]
    has_min: bool = True
    has_max: bool = True
    noise: NoiseKind = NoiseKind.ADDITIVE_GAUSSIAN
    num_columns: int | None = None
    periodic_boundary: bool = False
    input_sources: tuple[Source, ...] = ()
    output_sources: tuple[Source, ...] = ()
    target_sources: tuple[Source, ...] = ()

    @functools.cached_property
    def types(self) -> tuple[str, ...]:
        """The names of all the group's types."""
        all_types = (*self.flags, *self.input_types, *self.output_types, *self.cost_types)
        return tuple(type_ if isinstance(type_, str) else type_.name for type_ in all_types)

    def has(self, *type_names: str) -> bool:
        """Return whether the group has any of the named types."""
        return any(name in self.types for name in type_names)

    @functools.cached_property
    def input_pipeline(self) -> Pipeline:
        names = (name for name in self.input_types if name in INPUT_STAGES)
        return Pipeline(tuple(INPUT_STAGES[name] for name in names))

    @functools.cached_property
    def output_pipeline(self) -> Pipeline:
        return Pipeline(self.output_types)

    @property
    def stages(self) -> tuple[OutputType, ...]:
        return self.input_pipeline.stages + self.output_types

    @property
    def link_input(self) -> LinkInput | None:
        """The input type that combines the incoming links, if any."""
        return next((LinkInput(name) for name in self.input_types if name in LinkInput), None)

    @property
    def errors(self) -> tuple[ErrorType, ...]:
        return tuple(type_ for type_ in self.cost_types if isinstance(type_, ErrorType))

    @property
    def costs(self) -> tuple[str, ...]:
        return tuple(name for name in self.cost_types if isinstance(name, str) and name in COSTS)

    @property
    def criterion(self) -> str | None:
        return next((flag for flag in self.flags if flag in CRITERIA), None)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.input_sources + self.output_sources + self.target_sources

    @property
    def is_bounded(self) -> bool:
        return self.has_min and self.has_max

    @property
    def is_noisy(self) -> bool:
        return any("key" in stage.needs for stage in self.stages)

    @property
    def reads_key(self) -> bool:
        """A custom type may read a key if it receives one, without requiring it."""
        return self.is_noisy or self.has_custom_types

    @property
    def has_carry(self) -> bool:
        """Whether the group keeps its state from one example to the next."""
        return not self.has("RESET_ON_EXAMPLE")

    @property
    def has_custom_types(self) -> bool:
        return not all(stage.is_built_in for stage in self.output_types)

    @property
    def generates_derivatives(self) -> bool:
        """Whether the backward pass may return a nonzero derivative for a zero cotangent."""
        return self.has(*LEARNING_RULE_TYPES) or self.has_custom_types


class ProjectionSpec(NamedTuple):
    """A projection. `key` is "a->b", or "a->b#2" for the second between the same groups."""

    key: str
    source: str
    target: str
    pattern: Pattern
    name: str | None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The hashable structure of a network. `groups` includes the bias group."""

    type: NetworkType
    intervals: int
    ticks_per_interval: int
    backprop_ticks: int
    groups: tuple[GroupSpec, ...]
    projections: tuple[ProjectionSpec, ...]
    lens_compatible: bool = False
    group_crit_required: bool = False

    @property
    def max_ticks(self) -> int:
        return self.intervals * self.ticks_per_interval

    @functools.cached_property
    def has_carry(self) -> bool:
        return any(group.has_carry for group in self.groups)

    @functools.cached_property
    def reads_key(self) -> bool:
        return any(group.reads_key for group in self.groups)

    @functools.cached_property
    def generates_derivatives(self) -> bool:
        return any(group.generates_derivatives for group in self.groups)

    @functools.cached_property
    def noisy_groups(self) -> tuple[str, ...]:
        return tuple(group.name for group in self.groups if group.is_noisy)

    @functools.cached_property
    def groups_by_name(self) -> dict[str, GroupSpec]:
        return {group.name: group for group in self.groups}

    @functools.cached_property
    def projections_by_key(self) -> dict[str, ProjectionSpec]:
        return {projection.key: projection for projection in self.projections}

    @functools.cached_property
    def trainable_settings(self) -> dict[str, tuple[str, str]]:
        """The name and group of each trainable custom setting, by its key in `params`."""
        return {
            f"{group.name}.{name}": (name, group.name)
            for group in self.groups
            for stage in group.output_types
            for name in stage.trainable
        }

    @functools.cached_property
    def scopes(self) -> tuple[Scope, ...]:
        """The network, each group and each projection, in the order of a settings table."""
        return (None, *self.groups_by_name, *self.projections_by_key)

    @functools.cached_property
    def scope_indices(self) -> dict[Scope, int]:
        return {scope: index for index, scope in enumerate(self.scopes)}

    @functools.cached_property
    def parent_indices(self) -> np.ndarray:
        """For each scope, the index of the scope that it inherits settings from."""
        parents = {projection.key: projection.target for projection in self.projections}
        indices = [self.scope_indices[parents.get(scope or "")] for scope in self.scopes]
        return np.array(indices, np.int32)

    def list_inheritance_chain(self, scope: Scope) -> list[Scope]:
        """Return `scope`, followed by the scopes that it inherits from, innermost first."""
        if scope is None:
            return [None]
        parent_index = self.parent_indices[self.scope_indices[scope]]
        return [scope, *self.list_inheritance_chain(self.scopes[parent_index])]

    def get_scope_kind(self, scope: Scope) -> ScopeKind:
        if scope is None:
            return ScopeKind.NETWORK
        return ScopeKind.GROUP if scope in self.groups_by_name else ScopeKind.PROJECTION

    def get_group(self, name: str) -> GroupSpec:
        validate_names("group", [name], self.groups_by_name)
        return self.groups_by_name[name]

    def get_group_sizes(self, type_name: str | None = None) -> dict[str, int]:
        """Return the size of each group, or of each that has the named type."""
        groups = (group for group in self.groups if not type_name or group.has(type_name))
        return {group.name: group.size for group in groups}

    def get_projection_shape(self, projection: ProjectionSpec) -> tuple[int, int]:
        groups = self.groups_by_name
        return groups[projection.source].size, groups[projection.target].size

    def expand_scope_masks(self, names: Names) -> dict[str, np.ndarray]:
        """Return the selected groups and projection keys, each with its receiving units' mask.

        "*", projection names and the results of `select_links` are expanded.
        """
        masks: dict[str, np.ndarray] = {}
        for name in list_names(names):
            selection = None if name in self._scopes_by_name else parse_selector(name)
            for scope in (
                self._match_selection(name, selection) if selection else self._expand(name)
            ):
                projection = self.projections_by_key.get(scope)
                group = self.groups_by_name[projection.target if projection else scope]
                mask = (selection or LinkSelection()).build_unit_mask(group.name, group.size)
                masks[scope] = masks.get(scope, False) | mask
        return masks

    def expand_scopes(self, names: Names) -> list[str]:
        """Like `expand_scope_masks`, where only whole groups and projections are valid."""
        masks = self.expand_scope_masks(names)
        for scope, mask in masks.items():
            if not mask.all():
                raise ValueError(
                    f"{names!r} selects only some links of {scope!r}, but whole projections are "
                    "required here. Omit `units`, or set a value for those links with `model.set`."
                )
        return list(masks)

    def select_link_masks(self, names: Names, allow_empty: bool = False) -> dict[str, np.ndarray]:
        """Return a `[sender, receiver]` mask for each selected projection, in declaration order.

        A group's name selects all that it receives. The masks do not exclude absent links.
        """
        names = names if isinstance(names, str) else list_names(names)
        unit_masks = self.expand_scope_masks(names)
        masks = {
            p.key: np.broadcast_to(
                unit_masks[p.target if p.target in unit_masks else p.key],
                self.get_projection_shape(p),
            )
            for p in self.projections
            if p.key in unit_masks or p.target in unit_masks
        }
        if not masks and not allow_empty:
            raise ValueError(f"No projection leads to {names!r}. Name one, such as 'a->b'.")
        return masks

    @functools.cached_property
    def _scopes_by_name(self) -> dict[str, list[str]]:
        scopes = {name: [name] for name in (*self.groups_by_name, *self.projections_by_key)}
        for projection in self.projections:
            if projection.name:
                scopes.setdefault(projection.name, []).append(projection.key)
        return scopes

    def _expand(self, names: Names) -> list[str]:
        selected_names = select_names("group or projection", names, self._scopes_by_name)
        return [scope for name in selected_names for scope in self._scopes_by_name[name]]

    def _match_selection(self, selector: str, selection: LinkSelection) -> list[str]:
        sources = select_names("group", selection.source or "*", self.groups_by_name)
        targets = select_names("group", selection.target or "*", self.groups_by_name)
        valid_names = [name for name in self._scopes_by_name if name not in self.groups_by_name]
        names = select_names("projection", selection.name or "*", valid_names)
        keys = [
            p.key
            for p in self.projections
            if p.source in sources and p.target in targets and (p.key in names or p.name in names)
        ]
        if not keys:
            raise ValueError(
                f"The selection {selector} is empty: no projection meets all its conditions. The "
                f"projections are {list(self.projections_by_key)}."
            )
        return keys

    def build_table(self, title: str) -> Table:
        rows = []
        for group in self.groups:
            if group.name != BIAS:
                senders = [p.source for p in self.projections if p.target == group.name]
                senders += [source.group for source in group.sources]
                types = (name for name in group.types if name not in _TYPES_OMITTED_FROM_TABLES)
                rows.append((group.name, group.size, " ".join(types), ", ".join(senders)))
        title += f": {self.type}, {format_count(self.intervals, 'interval')}"
        title += f" of {format_count(self.ticks_per_interval, 'tick')}"
        return Table(title, ("group", "units", "types", "from"), rows)
