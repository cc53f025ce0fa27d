"""Axes, colors, legends and label escaping, shared by all plots."""

from typing import TypedDict

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.colorizer import ColorizingArtist
lazy from matplotlib.ticker import MaxNLocator

from lensjax.utils.validation import require_extra

# Okabe and Ito's palette, which is distinguishable with every common color vision deficiency.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
BLUE, RED = COLORS[:2]
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_ENTRIES_INSIDE_AXES = 4


class LineStyle(TypedDict):
    """Keyword arguments of `Axes.plot`."""

    color: str
    linestyle: str


class ColorScale(TypedDict):
    """Keyword arguments of `Axes.imshow` and `Axes.pcolormesh`."""

    cmap: str
    vmin: float
    vmax: float


def get_or_create_axes(ax: Axes | None, width: float = 6.8, height: float = 3.6) -> Axes:
    """Return `ax`, or if it is None, the axes of a new figure of `width` by `height` inches.

    This is the only check that matplotlib is installed, so call it before any other use.
    """
    require_extra("matplotlib", "plot")
    if ax is None:
        return plt.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be one matplotlib Axes, got {type(ax).__name__}.")
    return ax


def escape_label(name: object) -> str:
    """Return `name` as text that matplotlib draws literally.

    matplotlib parses `$...$` as a formula, and omits labels that start with `_` from legends.
    """
    text = str(name).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def get_line_style(line_index: int) -> LineStyle:
    """Return the style of a line. The dash pattern changes each time the colors repeat."""
    cycle_index, color_index = divmod(line_index, len(COLORS))
    return LineStyle(
        color=COLORS[color_index], linestyle=_LINE_STYLES[cycle_index % len(_LINE_STYLES)]
    )


def add_legend(ax: Axes, title: str | None = None) -> None:
    """Add a legend, outside the axes if it has more than four entries."""
    handles, labels = ax.get_legend_handles_labels()
    is_outside = len(labels) > _MAX_ENTRIES_INSIDE_AXES
    ax.legend(
        handles,
        labels,
        title=title,
        loc="upper left" if is_outside else None,
        bbox_to_anchor=(1, 1) if is_outside else None,
        fontsize="small",
        title_fontsize="small",
    )


def set_integer_ticks(*axis_objects: Axis) -> None:
    """Restrict the major tick marks of each axis to integers."""
    for axis in axis_objects:
        locator = MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axis.set_major_locator(locator)


def compute_color_scale(values: np.ndarray, min_limit: float = 0.0) -> ColorScale:
    """Return a scale over `[0, limit]`, or over `[-limit, limit]` if any value is negative.

    `limit` is the largest finite magnitude in `values`, and at least `min_limit`.
    """
    finite_values = values[np.isfinite(values)]
    limit = float(np.abs(finite_values).max(initial=min_limit)) or 1.0
    if np.any(finite_values < 0):
        return build_diverging_scale(limit)
    return ColorScale(cmap="viridis", vmin=0.0, vmax=limit)


def build_diverging_scale(limit: float) -> ColorScale:
    """Return a scale over `[-limit, limit]`. 0 is gray, so that it differs from NaN's white."""
    return ColorScale(cmap="coolwarm", vmin=-limit, vmax=limit)


def add_color_bar(ax: Axes, image: ColorizingArtist, label: str) -> None:
    """Add a color bar as an inset, so that it is resized with axes of a fixed aspect ratio."""
    ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.03, 1)), label=label)
