"""Hinton diagrams of link weights."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import PolyCollection
lazy from matplotlib.patches import Patch

from lensjax.network.model import Model
from lensjax.plot.data_access import get_link_weights, get_single_model
from lensjax.plot.style import (
    BLUE,
    RED,
    add_color_bar,
    build_diverging_scale,
    compute_color_scale,
    escape_label,
    get_or_create_axes,
    set_integer_ticks,
)
from lensjax.training.run import Run
from lensjax.utils.types import Names

_MAX_SQUARES_PER_AXIS = 120
_UNIT_SQUARE_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2


def hinton(
    model: Model | Run, where: Names, *, largest: float | None = None, ax: Axes | None = None
) -> Axes:
    """Plot weights as a Hinton diagram, with a row for each receiving unit.

    A square's area is proportional to `abs(weight) / largest`, and its color shows the sign.
    Absent and unselected links are white. With more than 120 rows or columns, a heat map replaces
    the squares.

    Args:
        model: One model, or its run.
        where: A projection such as "input->output", a group for all of its incoming projections,
            `select_links`, or a list of these. All selected projections must have the same target.
        largest: The magnitude that fills a cell. Defaults to the largest magnitude plotted.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> groups = [lj.Group("input", 2, "INPUT"), lj.Group("output", 1, "OUTPUT")]
        >>> net = lj.Network(groups, [lj.connect("input", "output", weights=[[2.0], [-1.0]])])
        >>> ax = plot.hinton(net.init(jax.random.key(0)), "input->output")
        >>> ax.get_legend().get_title().get_text()
        'full cell: 2'
    """
    model = get_single_model(model)
    masks = model.architecture.select_link_masks(where)
    projections = [model.architecture.projections_by_key[key] for key in masks]
    target_names = list(dict.fromkeys(projection.target for projection in projections))
    if len(target_names) > 1:
        raise ValueError(
            f"`where` must select links into one group, got {where!r}. "
            f"Choose one of {target_names}."
        )
    blocks = [np.where(masks[p.key], get_link_weights(model, p), np.nan).T for p in projections]
    weights = np.concatenate(blocks, axis=1)
    max_magnitude = compute_color_scale(weights)["vmax"]
    if largest is not None and not largest >= np.nanmax(np.abs(weights), initial=1e-30):
        raise ValueError(
            f"`largest` must be at least the largest weight magnitude, {max_magnitude:.6g}, "
            f"got {largest}."
        )
    limit = largest or max_magnitude
    row_count, column_count = weights.shape

    cell_size = min(0.3, 7 / max(row_count, column_count))
    ax = get_or_create_axes(
        ax,
        width=max(2.5 + cell_size * column_count, 4.5),
        height=max(1.5 + cell_size * row_count, 2.8),
    )
    if max(row_count, column_count) > _MAX_SQUARES_PER_AXIS:
        image = ax.imshow(weights, aspect="auto", **build_diverging_scale(limit))
        add_color_bar(ax, image, "weight")
    else:
        _draw_squares(ax, weights, limit)
    ax.set_ylabel(f"receiving unit in {escape_label(target_names[0])}")
    set_integer_ticks(ax.xaxis, ax.yaxis)
    source_labels = [escape_label(projection.source) for projection in projections]
    if len(blocks) == 1:
        ax.set_xlabel(f"sending unit in {source_labels[0]}")
    else:
        edges = np.cumsum([0, *(block.shape[1] for block in blocks)]) - 0.5
        ax.vlines(edges[1:-1], -0.5, row_count - 0.5, color="black", linewidth=0.8)
        ax.set_xticks((edges[:-1] + edges[1:]) / 2, source_labels, rotation=90)
        ax.set_xlabel("sending units, by group")
    return ax


def _draw_squares(ax: Axes, weights: np.ndarray, limit: float) -> None:
    """Draw `weights[receiver, sender]` as squares. A magnitude of `limit` fills a cell."""
    ax.imshow(np.where(np.isnan(weights), 1, 0.92), cmap="gray", vmin=0, vmax=1)
    handles = []
    for sign, color, label in ((1, RED, "positive"), (-1, BLUE, "negative")):
        row_indices, column_indices = np.nonzero(sign * weights > 0)
        side_lengths = 0.95 * np.sqrt(sign * weights[row_indices, column_indices] / limit)
        centers = np.column_stack([column_indices, row_indices])
        corners = centers[:, None] + side_lengths[:, None, None] * _UNIT_SQUARE_CORNERS
        ax.add_collection(PolyCollection(corners, facecolor=color, linewidth=0), autolim=False)
        handles.append(Patch(color=color, label=label))
    ax.legend(
        handles=handles,
        title=f"full cell: {limit:.3g}",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize="small",
        title_fontsize="small",
    )
