"""Plots of one example's outputs and targets, at one time or over time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from lensjax.plot.data_access import get_example_index, get_example_values, select_recorded_groups
from lensjax.plot.style import (
    COLORS,
    add_color_bar,
    add_legend,
    compute_color_scale,
    escape_label,
    get_line_style,
    get_or_create_axes,
    set_integer_ticks,
)
from lensjax.training.result import Result
from lensjax.utils.types import Names, RecordPoint
from lensjax.utils.validation import validate_count

_MAX_LABELED_UNITS = 2 * len(COLORS)
_MAX_UNITS_WITHOUT_ANTIALIASING = 30


class _Series(NamedTuple):
    """The outputs or the targets of one group for one example."""

    label: str
    values: np.ndarray  # [time, unit]

    @property
    def time_count(self) -> int:
        return self.values.shape[0]

    @property
    def unit_count(self) -> int:
        return self.values.shape[1]


def units(
    result: Result,
    example: int | str = 0,
    groups: Names = "*",
    *,
    moment: int | None = None,
    columns: int = 50,
    ax: Axes | None = None,
) -> Axes:
    """Plot each group's outputs for one example as rows of cells, above any recorded targets.

    Args:
        result: One model's result from `lj.evaluate(record=...)`.
        example: The index or name of the example.
        groups: The groups to plot. "*" selects all recorded groups except the bias.
        moment: The index of a tick or event, as in `time_course`. Defaults to the last.
        columns: The maximum number of cells in a row.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> model = lj.Network([lj.Group("input", 2, "INPUT")]).init(jax.random.key(0))
        >>> examples = lj.Examples.from_arrays({"input": np.eye(2)}, names=["a", "b"])
        >>> result = lj.evaluate(model, examples, record="input")
        >>> plot.units(result, "b").get_title()
        'example 1: b'
    """
    example_index, all_series = _collect_series(result, example, groups)
    if moment is not None:
        _validate_time_axis(result, f"`moment={moment}`")
    times = list(range(all_series[0].time_count))
    if moment not in (None, *times):
        raise IndexError(
            f"`moment` must be one of the example's {result.at}s 0 to {times[-1]}, got {moment}."
        )
    time_index = times[-1] if moment is None else times.index(moment)
    max_unit_count = max(series.unit_count for series in all_series)
    column_count = min(validate_count("`columns`", columns), max_unit_count)
    blocks = [_wrap_rows(series.values[time_index], column_count) for series in all_series]
    gap = 0.5
    offsets = np.cumsum([0, *(len(block) + gap for block in blocks)])

    ax = get_or_create_axes(
        ax,
        width=min(4 + 0.25 * column_count, 9),
        height=min(1.3 + 0.17 * offsets[-1] + 0.08 * len(blocks), 12),
    )
    color_scale = compute_color_scale(np.concatenate(blocks), min_limit=1)
    for offset, block in zip(offsets[:-1], blocks, strict=True):
        x_edges, y_edges = np.arange(column_count + 1) - 0.5, offset + np.arange(len(block) + 1)
        mesh = ax.pcolormesh(
            x_edges, y_edges, block, edgecolors="white", linewidth=0.3, **color_scale
        )
    title = _format_title(result, example_index)
    if result.at != RecordPoint.EXAMPLE:
        title += f", {result.at} {time_index}"
    x_label = f"unit ({column_count} to a row)" if max_unit_count > column_count else "unit"
    ax.set(title=title, xlabel=x_label, ylabel="group")
    _format_stacked_axes(ax, all_series, offsets, gap)
    add_color_bar(ax, mesh, "output")
    return ax


def time_course(
    result: Result, example: int | str = 0, groups: Names = "*", *, ax: Axes | None = None
) -> Axes:
    """Plot each group's outputs, and any recorded targets, as a heat map of units over time.

    Args:
        result: One model's result from `lj.evaluate(record=...)`, with `at="tick"` or `"event"`.
        example: The index or name of the example.
        groups: The groups to plot. "*" selects all recorded groups except the bias.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> model = lj.Network([lj.Group("input", 2, "INPUT")], intervals=2).init(jax.random.key(0))
        >>> examples = lj.Examples.from_arrays({"input": [np.eye(2)]})
        >>> result = lj.evaluate(model, examples, record="input", at="event")
        >>> plot.time_course(result).get_xlabel()
        'event'
    """
    example_index, all_series = _collect_series(result, example, groups)
    _validate_time_axis(result, "`time_course`")
    time_count, gap = all_series[0].time_count, 1.0
    # The square root keeps both small and large groups legible.
    heights = [max(math.sqrt(series.unit_count), 3) for series in all_series]
    offsets = np.cumsum([0, *(height + gap for height in heights)])

    ax = get_or_create_axes(ax, width=7, height=min(1.5 + 0.09 * offsets[-1], 11))
    all_values = np.concatenate([series.values for series in all_series], axis=1)
    color_scale = compute_color_scale(all_values, min_limit=1)
    for offset, height, series in zip(offsets[:-1], heights, all_series, strict=True):
        cells, interpolation = series.values.T, "nearest"
        if series.unit_count > _MAX_UNITS_WITHOUT_ANTIALIASING:
            # Units that share a pixel are averaged. Repeated columns keep the time axis sharp.
            cells = np.repeat(cells, math.ceil(600 / time_count), axis=1)
            interpolation = "antialiased"
        extent = (-0.5, time_count - 0.5, offset + height, offset)
        image = ax.imshow(
            cells, extent=extent, aspect="auto", interpolation=interpolation, **color_scale
        )
    ax.set(title=_format_title(result, example_index), xlabel=result.at, ylabel="units, by group")
    _format_stacked_axes(ax, all_series, offsets, gap)
    add_color_bar(ax, image, "output")
    return ax


def unit_curves(
    result: Result,
    example: int | str,
    group: str,
    *,
    names: Sequence[str] | Mapping[int, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each unit's output over time as a line, and any recorded targets as dots.

    With more than 14 lines, colors encode the last recorded target instead of the unit.

    Args:
        result: One model's result from `lj.evaluate(record=...)`, with `at="tick"` or `"event"`.
        example: The index or name of the example.
        group: The name of the group.
        names: A label for every unit, or a mapping from the indices of the units to plot to their
            labels. Defaults to all units, labeled by index.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> model = lj.Network([lj.Group("input", 2, "INPUT")], intervals=2).init(jax.random.key(0))
        >>> examples = lj.Examples.from_arrays({"input": [np.eye(2)]})
        >>> result = lj.evaluate(model, examples, record="input", at="event")
        >>> ax = plot.unit_curves(result, 0, "input", names={1: "second"})
        >>> ax.lines[0].get_ydata().tolist()
        [0.0, 1.0]
    """
    example_index, (output_series, *target_series) = _collect_series(result, example, [group])
    _validate_time_axis(result, "`unit_curves`")
    labels = _resolve_unit_labels(names, output_series.unit_count)
    outputs, times = output_series.values, np.arange(output_series.time_count)
    targets = target_series[0].values if target_series else np.full_like(outputs, np.nan)

    ax = get_or_create_axes(ax)
    if len(labels) <= _MAX_LABELED_UNITS:
        for line_index, (unit_index, label) in enumerate(labels.items()):
            style = get_line_style(line_index)
            ax.plot(times, outputs[:, unit_index], label=escape_label(label), **style)
            ax.scatter(times, targets[:, unit_index], s=8, color=style["color"])
        add_legend(ax, "dots: targets" if target_series else None)
    else:
        _plot_unlabeled_units(ax, times, outputs[:, list(labels)], targets[-1, list(labels)])
    ax.set(
        title=_format_title(result, example_index),
        xlabel=result.at,
        ylabel=f"output of {escape_label(group)}",
    )
    set_integer_ticks(ax.xaxis)
    return ax


def _resolve_unit_labels(
    names: Sequence[str] | Mapping[int, str] | None, unit_count: int
) -> Mapping[int, str]:
    """Return the label of each unit to plot, by unit index."""
    if names is None:
        return {unit_index: f"unit {unit_index}" for unit_index in range(unit_count)}
    if isinstance(names, Mapping):
        if names and set(names) <= set(range(unit_count)):
            return names
    elif len(names) == unit_count:
        return dict(enumerate(names))
    raise ValueError(
        f"`names` must list all {unit_count} units, or map unit indices below {unit_count} to "
        f"names, got {names!r}."
    )


def _plot_unlabeled_units(
    ax: Axes, times: np.ndarray, outputs: np.ndarray, final_targets: np.ndarray
) -> None:
    """Plot `outputs[time, unit]`, colored by whether the unit's target is low, high or absent."""
    valid_targets = final_targets[~np.isnan(final_targets)]
    midpoint = (valid_targets.min() + valid_targets.max()) / 2 if valid_targets.size else 0
    unit_masks = {
        f"target ≤ {midpoint:g}": final_targets <= midpoint,
        f"target > {midpoint:g}": final_targets > midpoint,
        "units": np.isnan(final_targets),
    }
    for color, (label, unit_mask) in zip(COLORS, unit_masks.items(), strict=False):
        if unit_mask.any():
            lines = ax.plot(times, outputs[:, unit_mask], color=color, linewidth=0.7, alpha=0.6)
            lines[0].set_label(f"{label} ({unit_mask.sum()})")
    add_legend(ax)


def _collect_series(result: Result, example: int | str, groups: Names) -> tuple[int, list[_Series]]:
    """Return the example's index, and each group's outputs followed by its targets, if any."""
    group_names = select_recorded_groups(result, groups)
    example_index = get_example_index(result, example)
    all_series = []
    for name in group_names:
        outputs = get_example_values(result, result.outputs[name], example_index)
        all_series.append(_Series(escape_label(name), outputs))
        if name in result.targets:
            targets = get_example_values(result, result.targets[name], example_index)
            if not np.isnan(targets).all():
                all_series.append(_Series(f"{escape_label(name)} (target)", targets))
    return example_index, all_series


def _validate_time_axis(result: Result, required_by: str) -> None:
    if result.at == RecordPoint.EXAMPLE:
        raise ValueError(
            f'{required_by} requires a time axis, but `result` was recorded with at="example": '
            'pass at="tick" or at="event" to lj.evaluate.'
        )


def _format_stacked_axes(
    ax: Axes, all_series: Sequence[_Series], offsets: np.ndarray, gap: float
) -> None:
    """Label series that are stacked from top to bottom. Each starts at its entry in `offsets`."""
    centers = (offsets[:-1] + offsets[1:] - gap) / 2
    ax.set_yticks(centers, [series.label for series in all_series])
    ax.set(ylim=(offsets[-1] - gap, 0), frame_on=False)
    set_integer_ticks(ax.xaxis)


def _wrap_rows(values: np.ndarray, column_count: int) -> np.ndarray:
    """Reshape a vector to `[row, column]`, padding the last row with NaN."""
    padded_values = np.pad(values, (0, -len(values) % column_count), constant_values=np.nan)
    return padded_values.reshape(-1, column_count)


def _format_title(result: Result, example_index: int) -> str:
    title, name = f"example {example_index}", result.names[example_index]
    return f"{title}: {escape_label(name)}" if name else title
