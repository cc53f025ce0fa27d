"""Plots of a score over updates or another variable, as a mean and a band across seeds."""

from collections.abc import Mapping
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from lensjax.network.architecture import BIAS
from lensjax.plot.style import (
    add_legend,
    escape_label,
    get_line_style,
    get_or_create_axes,
    set_integer_ticks,
)
from lensjax.training.run import UNNAMED, Run, ScoreSeries, list_scores, split_tests
from lensjax.utils.types import AnyArray, Names
from lensjax.utils.validation import match_option, select_names, validate_names


class Band(StrEnum):
    """The measure of variation across seeds that is shaded around the mean."""

    RANGE = "range"
    STANDARD_DEVIATION = "sd"
    STANDARD_ERROR = "sem"


_BAND_LABELS = frozendict(
    {Band.RANGE: "range", Band.STANDARD_DEVIATION: "± 1 SD", Band.STANDARD_ERROR: "± 1 SE"}
)
_SCORE_LABELS = frozendict(correct="examples correct")
_MAX_POINTS_WITH_MARKERS = 20


def across_seeds(
    x: ArrayLike,
    values: ArrayLike,
    *,
    label: str | None = None,
    band: Band | str = Band.RANGE,
    ax: Axes | None = None,
) -> Axes:
    """Plot the mean of `values` across seeds, with a band that shows their variation.

    Args:
        x: The x coordinates, of shape `[x]`.
        values: An array of shape `[seed, x]`, or `[x]` for one seed.
        label: The curve's label in the legend.
        band: "range" for the minimum and maximum, "sd" for `mean ± s`, or "sem" for
            `mean ± s / sqrt(seed_count)`, where `s` is the sample standard deviation.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> ax = plot.across_seeds([10, 20], [[0, 4], [2, 6]], band="sem")
        >>> ax.lines[0].get_ydata().tolist()
        [1.0, 5.0]
    """
    band = match_option("band", band, Band)
    x, values = np.asarray(x), np.atleast_2d(np.asarray(values, float))
    if x.ndim != 1 or values.shape[1:] != x.shape:
        raise ValueError(
            "`values` must have shape [seed, x] and `x` shape [x], "
            f"got {values.shape} and {x.shape}."
        )
    ax = get_or_create_axes(ax)
    style, has_band = get_line_style(len(ax.lines)), len(values) > 1
    label = _join_labels(escape_label(label or ""), f"n = {len(values)}" if has_band else None)
    marker = "o" if len(x) <= _MAX_POINTS_WITH_MARKERS else ""
    ax.plot(x, values.mean(0), label=label, marker=marker, markersize=3, **style)
    if has_band:
        lower, upper = _compute_band_bounds(values, band)
        ax.fill_between(x, lower, upper, color=style["color"], alpha=0.2, linewidth=0)
    if label:
        # Curves on the same axes may differ in `band`, so the legend's title lists each kind.
        previous_legend = ax.get_legend()
        title_lines = previous_legend.get_title().get_text().splitlines() if previous_legend else []
        if has_band:
            title_lines.append(f"mean and {_BAND_LABELS[band]}")
        add_legend(ax, "\n".join(dict.fromkeys(title_lines)) or None)
    return ax


def learning_curve(
    run: Run,
    score: str = "error",
    *,
    test: bool | str = False,
    label: str | None = None,
    band: Band | str = Band.RANGE,
    ax: Axes | None = None,
) -> Axes:
    """Plot a score over updates, with one curve for each swept condition.

    A member that stopped early keeps its last value, so the mean is always over the same seeds.

    Args:
        run: A run from `lj.train`, of one model or an ensemble.
        score: "error", "cost", "correct", "ticks", or for a test the name of a user metric.
        test: Whether to plot the evaluations of `lj.train(test=...)` instead of the history, or the
            name of a test set.
        label: The prefix of each curve's label in the legend.
        band: "range", "sd" or "sem", as in `across_seeds`.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> model = lj.Network([lj.Group("output", 1, "OUTPUT")]).init(jax.random.key(0))
        >>> run = lj.Run(model, history={"error": np.array([4.0, 2.0, 1.0])})
        >>> plot.learning_curve(run).lines[0].get_xdata().tolist()
        [1, 2, 3]
    """
    scores = _get_scores(run, test)
    score = (
        score if score in list_scores(scores) else match_option("score", score, list_scores(scores))
    )
    series = {label or "": scores[score]}
    ax = _plot_over_updates(run, series, test=test, band=band, ax=ax)
    ax.set_ylabel(_SCORE_LABELS.get(score, score))
    return ax


def polarity_curve(
    run: Run,
    groups: Names | None = None,
    *,
    test: bool | str = False,
    label: str | None = None,
    band: Band | str = Band.RANGE,
    ax: Axes | None = None,
) -> Axes:
    """Plot polarity over updates, with one curve for each group and swept condition.

    A member that stopped early keeps its last value, as in `learning_curve`.

    Args:
        run: A run from `lj.train(polarity=...)`, of one model or an ensemble.
        groups: The groups to plot. Defaults to all tracked groups except the bias and those
            input groups that have no targets.
        test: Whether to plot the evaluations of `lj.train(test=...)` instead of the history, or the
            name of a test set.
        label: The prefix of each curve's label in the legend.
        band: "range", "sd" or "sem", as in `across_seeds`.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> model = lj.Network([lj.Group("output", 1, "OUTPUT")]).init(jax.random.key(0))
        >>> history = {"error": np.ones(2), "polarity": {"output": np.array([0.25, 0.5])}}
        >>> plot.polarity_curve(lj.Run(model, history=history)).lines[0].get_label()
        'output'
    """
    polarities = _get_scores(run, test).get("polarity")
    if not polarities:
        raise ValueError('`run` has no polarity: pass polarity="example" to lj.train.')
    if groups is None:
        model = run.model
        excluded_names = {BIAS, *model.input_sizes} - {*model.target_sizes}
        groups = [
            name for name in model.group_sizes if name in polarities and name not in excluded_names
        ]
    group_names = select_names("group with a polarity", groups, polarities)
    if not group_names:
        raise ValueError(
            f"`groups` must select at least one group, got {groups!r}. "
            f"Polarity was tracked for: {', '.join(polarities)}."
        )
    series = {_join_labels(label, name): polarities[name] for name in group_names}
    ax = _plot_over_updates(run, series, test=test, band=band, ax=ax)
    ax.set(ylabel="polarity", ylim=(-0.02, 1.02))
    return ax


def _get_scores(run: Run, test: bool | str) -> ScoreSeries:
    """Validate `run`, and return its periodic evaluations if `test`, or else its history."""
    if not isinstance(run, Run):
        raise TypeError(f"`run` must be a Run from lj.train, got {type(run).__name__}.")
    if not run.length:
        raise ValueError("`run` has no updates: call lj.train first.")
    if test and not run.tests:
        raise ValueError(
            f"`test` is {test!r}, but `run` has no periodic tests: pass test=examples to lj.train."
        )
    if not test:
        return run.history
    series_by_set = split_tests(run.tests)
    if isinstance(test, str):
        validate_names("test set", [test], series_by_set.keys() - {UNNAMED})
        return series_by_set[test]
    if UNNAMED not in series_by_set and len(series_by_set) > 1:
        raise ValueError(
            f"`test` must name one of the run's test sets: {', '.join(series_by_set)}."
        )
    return next(iter(series_by_set.values()))


def _plot_over_updates(
    run: Run, series: Mapping[str, AnyArray], *, test: bool | str, band: Band | str, ax: Axes | None
) -> Axes:
    """Plot each `[member, update]` array in `series` as one curve for each swept condition."""
    updates = _get_scores(run, test)["update"] if test else np.arange(1, run.length + 1)
    was_active = ~np.isnan(np.atleast_2d(run.history["error"]))
    last_active_indices = np.maximum.accumulate(
        np.where(was_active, np.arange(run.length), 0), axis=1
    )
    has_diverged = np.broadcast_to(np.equal(run.reason, "diverged"), len(was_active))
    stop_masks = {"stopped": ~was_active.all(1) & ~has_diverged, "diverged": has_diverged}
    ax = get_or_create_axes(ax)
    for name, values in series.items():
        values = np.atleast_2d(values)
        if not test:
            values = np.take_along_axis(values, last_active_indices, axis=1)
        for condition, member_indices in _group_members_by_condition(run).items():
            stop_labels = [
                f"{member_count} {status}"
                for status, mask in stop_masks.items()
                if (member_count := mask[member_indices].sum())
            ]
            label = _join_labels(
                name, "test" if test is True else test or None, condition, *stop_labels
            )
            across_seeds(updates, values[member_indices], label=label, band=band, ax=ax)
    ax.set_xlabel("update")
    set_integer_ticks(ax.xaxis)
    return ax


def _group_members_by_condition(run: Run) -> dict[str, list[int]]:
    """Return the member indices for each combination of swept values, keyed by its label."""
    swept_values = {name: np.atleast_1d(values) for name, values in run.model.swept.items()}
    member_indices: dict[str, list[int]] = {}
    for member_index in range(run.model.members or 1):
        labels = (
            f"{name} = {str(values[member_index]).removesuffix('.0')}"
            for name, values in swept_values.items()
        )
        member_indices.setdefault(_join_labels(*labels), []).append(member_index)
    return member_indices


def _compute_band_bounds(values: np.ndarray, band: Band) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of the band around the mean of `values[seed, x]`."""
    if band is Band.RANGE:
        return values.min(0), values.max(0)
    half_width = values.std(0, ddof=1)
    if band is Band.STANDARD_ERROR:
        half_width /= np.sqrt(len(values))
    return values.mean(0) - half_width, values.mean(0) + half_width


def _join_labels(*labels: str | None) -> str:
    return ", ".join(filter(None, labels))
