"""Geometry of the network diagram: the position of each group and the curvature of each arrow."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lensjax.network.architecture import GroupSpec

CELL_WIDTH, CELL_HEIGHT = 1.5, 1.15  # The area allotted to one group, in inches.
_BOX_HALF_SIZE = (0.42, 0.27)  # In inches.
_CURVATURES = (0, 0.07, -0.07, 0.15, -0.15, 0.3, -0.3, 0.5, -0.5)  # In order of preference.
_MIN_SEPARATING_CURVATURE = 0.2

type Position = tuple[float, float]
"""The x and y coordinates of a group, in cells."""


class Edge(NamedTuple):
    """A connection between two groups, by name."""

    source: str
    target: str

    def reverse(self) -> Edge:
        return Edge(self.target, self.source)


def assign_layers(
    groups: Sequence[GroupSpec], projection_edges: Sequence[Edge], copy_edges: Sequence[Edge]
) -> list[list[str]]:
    """Return the group names in each layer, from the inputs upward.

    Each layer is sorted by the mean index of its groups' senders in the layer below.
    """
    depths = _compute_depths(groups, projection_edges, copy_edges)
    layers: list[list[str]] = []
    for depth in sorted(set(depths.values())):
        layer_below = layers[-1] if layers else []
        sort_keys = {}
        for name in (group.name for group in groups if depths[group.name] == depth):
            sender_indices = [
                index
                for index, sender in enumerate(layer_below)
                if Edge(sender, name) in projection_edges
            ]
            sort_keys[name] = float(np.mean(sender_indices or [len(layer_below)]))
        layers.append(sorted(sort_keys, key=sort_keys.__getitem__))
    return layers


def compute_positions(layers: Sequence[Sequence[str]]) -> dict[str, Position]:
    """Return each group's position, with every layer spread over the width of the widest."""
    column_count = max(map(len, layers))
    return {
        name: ((column_index + 0.5) * column_count / len(layer), row_index)
        for row_index, layer in enumerate(layers)
        for column_index, name in enumerate(layer)
    }


def choose_curvature(positions: Mapping[str, Position], edge: Edge, *, must_curve: bool) -> float:
    """Return the smallest curvature that minimizes the overlap of an arrow with other boxes.

    `must_curve` separates the arrow from another one between the same groups.
    """
    centers = {
        name: np.multiply(position, (CELL_WIDTH, CELL_HEIGHT))
        for name, position in positions.items()
    }
    start, end = centers[edge.source], centers[edge.target]
    obstacles = [center for name, center in centers.items() if name not in edge]
    fractions, (dx, dy) = np.linspace(0, 1)[:, None], end - start

    def count_overlapping_points(curvature: float) -> int:
        offsets = 2 * fractions * (1 - fractions) * curvature * np.array([dy, -dx])
        points = start + fractions * (end - start) + offsets
        return sum((np.abs(points - center) < _BOX_HALF_SIZE).all(1).sum() for center in obstacles)

    candidates = (
        curvature
        for curvature in _CURVATURES
        if not must_curve or abs(curvature) > _MIN_SEPARATING_CURVATURE
    )
    return min(candidates, key=count_overlapping_points)


def _compute_depths(
    groups: Sequence[GroupSpec], projection_edges: Sequence[Edge], copy_edges: Sequence[Edge]
) -> dict[str, float]:
    """Return each group's distance from the INPUT groups, adjusted for legibility."""
    names = [group.name for group in groups]
    depths: dict[str, float] = {group.name: 0 for group in groups if group.has("INPUT")}

    def expand_frontier(edges: Sequence[Edge], increment: int) -> dict[str, float]:
        return {
            target: depths[source] + increment
            for source, target in edges
            if source in depths and target not in depths
        }

    while unvisited_names := [name for name in names if name not in depths]:
        depths |= (
            expand_frontier(projection_edges, 1)
            or expand_frontier(copy_edges, 0)
            or {unvisited_names[0]: 0}
        )
    # A one-way projection points upward, even if its target has a shorter path from the inputs.
    for group_index, name in enumerate(names):
        for sender in groups[:group_index]:
            edge = Edge(sender.name, name)
            is_one_way = edge in projection_edges and edge.reverse() not in projection_edges
            if is_one_way and not sender.has("ELMAN"):
                depths[name] = max(depths[name], depths[sender.name] + 1)
    # A group with over two senders at its depth gets a separate layer, or the arrows would overlap.
    for name in names:
        lateral_senders = {
            source
            for source, target in projection_edges
            if target == name and source != name and depths[source] == depths[name]
        }
        if len(lateral_senders) > 2:
            depths[name] += 0.5
    return depths
