"""Plots of a Kohonen map's weights and U-matrix."""

import numpy as np
from jax import Array
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection

from lensjax.examples.example_set import Examples
from lensjax.metrics.maps import (
    compute_map_distances,
    get_map_shape,
    quantization_error,
    topographic_error,
)
from lensjax.network.architecture import BIAS, GroupSpec, ProjectionSpec
from lensjax.network.model import Model
from lensjax.plot.data_access import get_link_weights, get_single_model
from lensjax.plot.style import (
    BLUE,
    add_color_bar,
    compute_color_scale,
    escape_label,
    get_or_create_axes,
    set_integer_ticks,
)
from lensjax.training.run import Run

_FIGURE_SIZE = (5.2, 4.5)


def map_weights(
    model: Model | Run, group: str, *, shape: tuple[int, int] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a Kohonen map's weights: as a mesh for two inputs, otherwise as a tile for each unit.

    Args:
        model: One model, or its run.
        group: The name of a KOHONEN group.
        shape: The rows and columns of a tile, such as (8, 8) for images. If it is set, a map with
            two inputs is also plotted as tiles. Defaults to the shape closest to a square.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> grid = lj.Group("map", 4, "DISTANCE KOHONEN -BIASED", num_columns=2)
        >>> net = lj.Network([lj.Group("input", 6, "INPUT"), grid], [lj.connect("input", "map")])
        >>> ax = plot.map_weights(net.init(jax.random.key(0)), "map", shape=(2, 3))
        >>> ax.images[0].get_array().shape
        (4, 6)
    """
    model = get_single_model(model)
    map_shape = get_map_shape(model.group(group))
    prototypes = _get_prototypes(model, group)
    input_count = prototypes.shape[1]
    if shape is not None and (len(shape) != 2 or np.prod(shape) != input_count):
        raise ValueError(
            f"`shape` must be (rows, columns) with a product of {input_count}, the number of "
            f"weights of a unit, got {shape}."
        )
    ax = get_or_create_axes(ax, *_FIGURE_SIZE)
    if shape is None and input_count == 2:
        _draw_mesh(ax, model, group, prototypes)
    else:
        _draw_tiles(ax, prototypes, map_shape, shape or _compute_tile_shape(input_count))
    ax.set_title(f"weights of {escape_label(group)}")
    return ax


def u_matrix(
    model: Model | Run,
    group: str,
    examples: Examples | None = None,
    *,
    key: Array | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean Euclidean distance from each unit's weights to those of its four neighbors.

    The bias and lesioned units are excluded, and neighbors wrap on a periodic map.

    Args:
        model: One model, or its run.
        group: The name of a KOHONEN group.
        examples: If provided, the title shows the quantization and topographic error on them.
        key: A PRNG key, required to evaluate `examples` if a group has noise.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> grid = lj.Group("map", 3, "DISTANCE KOHONEN -BIASED", num_columns=3)
        >>> projection = lj.connect("input", "map", weights=[[0.0, 1.0, 4.0]])
        >>> net = lj.Network([lj.Group("input", 1, "INPUT"), grid], [projection])
        >>> plot.u_matrix(net.init(jax.random.key(0)), "map").images[0].get_array().tolist()
        [[1.0, 2.0, 3.0]]
    """
    model = get_single_model(model)
    group_spec = model.group(group)
    map_shape = get_map_shape(group_spec)
    mean_distances = _compute_mean_neighbor_distances(group_spec, _get_prototypes(model, group))
    title = f"U-matrix of {escape_label(group)}"
    if examples is not None:
        title += f"\nquantization error {quantization_error(model, group, examples, key=key):.3g}"
        title += f", topographic error {topographic_error(model, group, examples, key=key):.3g}"

    ax = get_or_create_axes(ax, *_FIGURE_SIZE)
    image = ax.imshow(mean_distances.reshape(map_shape), **compute_color_scale(mean_distances))
    add_color_bar(ax, image, "mean distance to neighbours")
    _label_map_axes(ax)
    ax.set_title(title, fontsize="medium")
    return ax


def _get_incoming_projections(model: Model, group: str) -> list[ProjectionSpec]:
    projections = [
        projection
        for projection in model.architecture.projections
        if projection.target == group and projection.source != BIAS
    ]
    if not projections:
        raise ValueError(f"`group` {group!r} has no incoming projection other than the bias.")
    return projections


def _get_prototypes(model: Model, group: str) -> np.ndarray:
    """Return weights as `[unit, sender]`, without the bias. Absent or lesioned entries are NaN."""
    projections = _get_incoming_projections(model, group)
    weights = np.concatenate([get_link_weights(model, projection) for projection in projections])
    return np.where(np.asarray(model.alive.get(group, True)), weights, np.nan).T


def _find_neighbor_pairs(group_spec: GroupSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit indices of each horizontally or vertically adjacent pair, once."""
    first_units, second_units = np.triu_indices(group_spec.size, 1)
    is_adjacent = compute_map_distances(group_spec, first_units, second_units) == 1
    return first_units[is_adjacent], second_units[is_adjacent]


def _compute_mean_neighbor_distances(group_spec: GroupSpec, prototypes: np.ndarray) -> np.ndarray:
    """Return the U-matrix as `[unit]`, with NaN for a unit that has no comparable neighbor."""
    first_units, second_units = _find_neighbor_pairs(group_spec)
    squared_differences = (prototypes[first_units] - prototypes[second_units]) ** 2
    is_comparable = ~np.isnan(squared_differences).all(1)
    unit_indices = np.concatenate([first_units[is_comparable], second_units[is_comparable]])
    distances = np.tile(np.sqrt(np.nansum(squared_differences[is_comparable], axis=1)), 2)
    distance_sums = np.bincount(unit_indices, distances, minlength=group_spec.size)
    with np.errstate(invalid="ignore"):
        return distance_sums / np.bincount(unit_indices, minlength=group_spec.size)


def _draw_mesh(ax: Axes, model: Model, group: str, prototypes: np.ndarray) -> None:
    """Draw each unit at its two weights, with a line to each neighbor."""
    first_units, second_units = _find_neighbor_pairs(model.group(group))
    segments = np.stack([prototypes[first_units], prototypes[second_units]], axis=1)
    ax.add_collection(LineCollection(list(segments), color=BLUE, linewidth=0.8))
    ax.scatter(prototypes[:, 0], prototypes[:, 1], s=10, color=BLUE)
    x_label, y_label = (
        f"weight from {escape_label(projection.source)} unit {unit_index}"
        for projection in _get_incoming_projections(model, group)
        for unit_index in range(model.group(projection.source).size)
    )
    ax.set(xlabel=x_label, ylabel=y_label, aspect="equal")


def _draw_tiles(
    ax: Axes, prototypes: np.ndarray, map_shape: tuple[int, int], tile_shape: tuple[int, int]
) -> None:
    """Draw each unit's weights as an image at its position on the map."""
    (row_count, column_count), (tile_height, tile_width) = map_shape, tile_shape
    tiles = np.full((len(prototypes), tile_height * tile_width), np.nan)
    tiles[:, : prototypes.shape[1]] = prototypes
    tile_grid = tiles.reshape(*map_shape, *tile_shape).swapaxes(1, 2)
    pixels = tile_grid.reshape(row_count * tile_height, column_count * tile_width)
    extent = (-0.5, column_count - 0.5, row_count - 0.5, -0.5)
    image = ax.imshow(
        pixels, extent=extent, aspect=tile_height / tile_width, **compute_color_scale(pixels)
    )
    ax.hlines(np.arange(1, row_count) - 0.5, -0.5, column_count - 0.5, color="white")
    ax.vlines(np.arange(1, column_count) - 0.5, -0.5, row_count - 0.5, color="white")
    add_color_bar(ax, image, "weight")
    _label_map_axes(ax)


def _compute_tile_shape(input_count: int) -> tuple[int, int]:
    """Return the shape closest to a square that has at least `input_count` cells."""
    width = int(np.ceil(np.sqrt(input_count)))
    return -(-input_count // width), width


def _label_map_axes(ax: Axes) -> None:
    ax.set(xlabel="map column", ylabel="map row")
    set_integer_ticks(ax.xaxis, ax.yaxis)
