"""Blocks: groups that share one array, and projections that share one matrix."""

import functools
from dataclasses import dataclass

from lensjax.network.architecture import GroupSpec, ProjectionSpec
from lensjax.utils.arrays import compute_slices


@dataclass(frozen=True)
class GroupBlock:
    """Groups with the same types, concatenated along the unit axis.

    Attributes:
        is_constant: Whether the outputs depend only on the event, as those of the bias and of
            plain INPUT groups do. A constant block has no state, and no tick computes it.
    """

    groups: tuple[GroupSpec, ...]
    is_constant: bool

    @property
    def spec(self) -> GroupSpec:
        """The first group, whose types are those of all."""
        return self.groups[0]

    @functools.cached_property
    def size(self) -> int:
        return sum(group.size for group in self.groups)

    @functools.cached_property
    def slices(self) -> dict[str, slice]:
        return compute_slices({group.name: group.size for group in self.groups})


@dataclass(frozen=True)
class ProjectionBlock:
    """The projections from one group block to another.

    Attributes:
        source: The index of the sending block.
        target: The index of the receiving block.
        is_delayed: Whether the links read the outputs of the previous tick.
    """

    source: int
    target: int
    is_delayed: bool
    projections: tuple[ProjectionSpec, ...]
