"""A histogram of a group's outputs, overlaid with the polarity function."""

import numpy as np
lazy from matplotlib.axes import Axes

from lensjax import polarity
from lensjax.plot.data_access import select_recorded_groups
from lensjax.plot.style import BLUE, RED, escape_label, get_or_create_axes
from lensjax.training.result import Result
from lensjax.utils.validation import validate_count


def output_histogram(result: Result, group: str, *, bins: int = 20, ax: Axes | None = None) -> Axes:
    """Plot the fraction of a group's outputs in each bin, overlaid with the polarity function.

    All examples and recorded times are pooled. Lesioned units and a continuous network's tick 0
    are excluded, as they are from polarity.

    Args:
        result: One model's result from `lj.evaluate(record=...)`, with polarity enabled.
        group: The name of the group.
        bins: The number of bins.
        ax: The axes to draw on. Defaults to those of a new figure.

    Returns:
        The axes of the histogram. The polarity function is on twin axes.

    Examples:
        >>> from lensjax import plot
        >>> model = lj.Network([lj.Group("input", 2, "INPUT")]).init(jax.random.key(0))
        >>> examples = lj.Examples.from_arrays({"input": np.eye(2)})
        >>> result = lj.evaluate(model, examples, record="input")
        >>> plot.output_histogram(result, "input").get_title()
        'input: polarity 1.00'
    """
    select_recorded_groups(result, [group])
    if result.polarity is None:
        raise ValueError(
            f"`result.polarity` is None, but it stores the output range of {group!r}: "
            'pass polarity="example" to lj.evaluate.'
        )
    unit_polarities = np.asarray(polarity.per_unit(result.polarity, [group])[group])
    min_output, max_output = _get_output_range(result.polarity, group)
    outputs = np.asarray(result.outputs[group], float)[np.asarray(result.events) >= 0]
    is_lesioned = np.isnan(unit_polarities) & np.all(outputs == 0, axis=0)
    values = outputs[:, ~is_lesioned].ravel()
    if not values.size or not np.isfinite(values).all():
        raise ValueError(f"`group` {group!r} has only lesioned units, or has non-finite outputs.")
    x_range = min(min_output, values.min()), max(max_output, values.max())
    counts, edges = np.histogram(values, validate_count("`bins`", bins), x_range)
    mean_polarity = np.asarray(polarity.of(values, min_output, max_output), float).mean()

    ax = get_or_create_axes(ax, width=4.8, height=3.2)
    ax.bar(edges[:-1], counts / values.size, np.diff(edges), align="edge", color=BLUE, ec="white")
    ax.set(title=f"{escape_label(group)}: polarity {mean_polarity:.2f}", xlabel="output")
    ax.set_ylabel("share of outputs (bars)", color=BLUE)
    polarity_ax, x = ax.twinx(), np.linspace(*x_range, 201)
    polarity_ax.plot(x, polarity.of(x, min_output, max_output), color=RED)
    polarity_ax.set_ylim(0, 1.05)
    polarity_ax.set_ylabel("polarity (line)", color=RED)
    return ax


def _get_output_range(statistics: polarity.Polarity, group: str) -> tuple[float, float]:
    """Return the `min_output` and `max_output` that all units of `group` share."""
    accumulator = statistics.accumulators[statistics.groups.index(group)]
    min_outputs = np.unique(np.asarray(accumulator.min_output))
    max_outputs = np.unique(np.asarray(accumulator.max_output))
    if min_outputs.size > 1 or max_outputs.size > 1:
        raise ValueError(
            f"The units of `group` {group!r} must share one output range, got `min_output` "
            f"{min_outputs} and `max_output` {max_outputs}."
        )
    return min_outputs.item(), max_outputs.item()
