"""A diagram of a network, with a box for each group and an arrow for each connection."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Final

lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D
lazy from matplotlib.patches import Patch
lazy from matplotlib.text import Text

from lensjax.network.architecture import BIAS, GroupSpec
from lensjax.network.model import Model
from lensjax.network.network import Network
from lensjax.plot.diagram_layout import (
    CELL_HEIGHT,
    CELL_WIDTH,
    Edge,
    Position,
    assign_layers,
    choose_curvature,
    compute_positions,
)
from lensjax.plot.style import escape_label, get_or_create_axes
from lensjax.training.run import Run, get_model
from lensjax.utils.tables import format_count


class _GroupRole(StrEnum):
    """A group's category in the legend."""

    INPUT = "input"
    HIDDEN = "hidden"
    OUTPUT = "output"
    INPUT_AND_OUTPUT = "input and output"


_FILL_COLORS = frozendict(
    {
        _GroupRole.INPUT: "#BFE2F6",
        _GroupRole.HIDDEN: "#EEEEEE",
        _GroupRole.OUTPUT: "#F7DCA0",
        _GroupRole.INPUT_AND_OUTPUT: "white",
    }
)
_BORDER_COLOR, _ARROW_COLOR = "0.3", "0.25"
_PROJECTION_LINE_STYLE: Final = "-"
_COPY_LINE_STYLE: Final = "--"


def network(net: Network | Model | Run, *, ax: Axes | None = None) -> Axes:
    """Plot the groups and projections, with the inputs at the bottom and without the bias.

    Dashed arrows are Elman and copy connections.

    Args:
        net: A network, or a model or run of one.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> groups = [lj.Group("input", 2, "INPUT"), lj.Group("output", 1, "OUTPUT")]
        >>> ax = plot.network(lj.Network(groups, [lj.connect("input", "output")]))
        >>> ax.texts[0].get_text().splitlines()
        ['input', '2 units']
    """
    architecture = (net if isinstance(net, Network) else get_model(net)).architecture
    groups = [group for group in architecture.groups if group.name != BIAS]
    projection_edges = [
        Edge(projection.source, projection.target)
        for projection in architecture.projections
        if projection.source != BIAS
    ]
    copy_edges = [
        Edge(source.group, group.name)
        for group in groups
        for source in group.sources
        if source.group != BIAS
    ]
    layers = assign_layers(groups, projection_edges, copy_edges)
    positions, column_count = compute_positions(layers), max(map(len, layers))

    max_name_length = max(len(group.name) for group in groups)
    column_width = max(CELL_WIDTH, 0.5 + 0.09 * max_name_length)
    ax = get_or_create_axes(
        ax, width=max(column_count * column_width, 4), height=0.6 + CELL_HEIGHT * len(layers)
    )
    boxes = {group.name: _draw_box(ax, group, positions[group.name]) for group in groups}
    for edges, is_copy in ((projection_edges, False), (copy_edges, True)):
        for edge in dict.fromkeys(edges):
            is_bidirectional = edge.reverse() in edges
            if is_bidirectional and positions[edge.source] > positions[edge.target]:
                continue  # The reverse edge draws one arrow for both directions.
            must_curve = is_copy and edge.reverse() in projection_edges
            _draw_arrow(
                ax,
                boxes[edge.source],
                boxes[edge.target],
                is_bidirectional=is_bidirectional,
                curvature=choose_curvature(positions, edge, must_curve=must_curve),
                line_style=_COPY_LINE_STYLE if is_copy else _PROJECTION_LINE_STYLE,
            )
    ax.set(xlim=(0, column_count), ylim=(-0.5, len(layers) - 0.3))
    ax.set_axis_off()
    _add_role_legend(ax, groups, has_copy_edges=bool(copy_edges))
    return ax


def _get_role(group: GroupSpec) -> _GroupRole:
    if group.has("INPUT"):
        return _GroupRole.INPUT_AND_OUTPUT if group.has("OUTPUT") else _GroupRole.INPUT
    return _GroupRole.OUTPUT if group.has("OUTPUT") else _GroupRole.HIDDEN


def _draw_box(ax: Axes, group: GroupSpec, position: Position) -> Text:
    box_style = {
        "boxstyle": "round,pad=0.4",
        "facecolor": _FILL_COLORS[_get_role(group)],
        "edgecolor": _BORDER_COLOR,
    }
    text = f"{escape_label(group.name)}\n{format_count(group.size, 'unit')}"
    return ax.text(*position, text, ha="center", va="center", fontsize="small", bbox=box_style)


def _draw_arrow(
    ax: Axes,
    source_box: Text,
    target_box: Text,
    *,
    is_bidirectional: bool,
    curvature: float,
    line_style: str,
) -> None:
    source_patch = source_box.get_bbox_patch()
    assert source_patch is not None
    arrow_style: dict[str, object] = {"color": _ARROW_COLOR, "linestyle": line_style, "shrinkB": 1}
    coordinates: Artist | str
    if source_box is target_box:
        # A self-loop is in the box's coordinates, so that it scales with the box.
        start, end, coordinates = (1.0, 0.9), (1.0, 0.1), source_patch
        arrow_style |= {"arrowstyle": "-|>", "connectionstyle": "arc3,rad=-1.5", "shrinkA": 4}
    else:
        start, end, coordinates = source_box.get_position(), target_box.get_position(), "data"
        arrow_style |= {
            "arrowstyle": "<|-|>" if is_bidirectional else "-|>",
            "connectionstyle": f"arc3,rad={curvature}",
            "shrinkA": 0,
            "patchA": source_patch,
            "patchB": target_box.get_bbox_patch(),
        }
    # `zorder` renders arrows after boxes, whose extents are computed during rendering.
    ax.annotate(
        "",
        xy=end,
        xytext=start,
        xycoords=coordinates,
        arrowprops=arrow_style,
        zorder=4,
        annotation_clip=False,
    )


def _add_role_legend(ax: Axes, groups: Sequence[GroupSpec], *, has_copy_edges: bool) -> None:
    roles = {_get_role(group) for group in groups}
    handles: list[Artist] = [
        Patch(facecolor=color, edgecolor=_BORDER_COLOR, label=role)
        for role, color in _FILL_COLORS.items()
        if role in roles
    ]
    if has_copy_edges:
        handles.append(Line2D([], [], color=_ARROW_COLOR, linestyle=_COPY_LINE_STYLE, label="copy"))
    ax.legend(
        handles=handles,
        ncols=len(handles),
        frameon=False,
        fontsize="small",
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
    )
