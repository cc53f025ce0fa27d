"""A plot of the forward and backward pass of an output type or pipeline."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from lensjax.outputs.pipeline import OutputTypeSpec, Pipeline, pipeline
from lensjax.outputs.state import GroupState
from lensjax.plot.style import BLUE, RED, add_legend, escape_label, get_or_create_axes
from lensjax.utils.arrays import get_default_float
from lensjax.utils.types import PyTree


def output_type(
    types: OutputTypeSpec,
    x: ArrayLike | None = None,
    *,
    others: Sequence[float] = (1.0, 2.0),
    ax: Axes | None = None,
    **settings: PyTree,
) -> Axes:
    """Plot one unit's output, and its input derivative for an output derivative of 1.

    The unit is the first of a group in its initial state.

    Args:
        types: Output types, in any form that `lj.pipeline` accepts.
        x: The unit's inputs, of shape `[point]`. Defaults to 321 points from -8 to 8.
        others: The inputs of the group's other units, which affect types such as SOFT_MAX.
        ax: The axes to draw on. Defaults to those of a new figure.
        **settings: Arguments of `Pipeline.init`, such as `gain`.

    Returns:
        The axes.

    Examples:
        >>> from lensjax import plot
        >>> ax = plot.output_type("LINEAR OUT_CROPPED", [-1, 0.5, 3], min_output=0, max_output=1)
        >>> [line.get_ydata().tolist() for line in ax.lines]
        [[0.0, 0.5, 1.0], [1.0, 1.0, 1.0]]
    """
    activation = pipeline(types)
    x = np.linspace(-8, 8, 321) if x is None else np.asarray(x, float)
    if x.ndim != 1 or not x.size or np.ndim(others) != 1:
        raise ValueError(
            "`x` must be a non-empty 1-D array, such as np.linspace(-1, 1), and `others` a 1-D "
            f"array, got shapes {x.shape} and {np.shape(others)}."
        )
    inputs = np.column_stack([x, np.tile(others, (len(x), 1))]).astype(get_default_float())
    state = activation.init(inputs.shape, **{"key": jax.random.key(0), **settings})
    outputs, input_derivs = _compute_value_and_vjp(activation, state, inputs)

    ax = get_or_create_axes(ax, width=4.5, height=3.2)
    ax.plot(x, outputs, label="output", color=BLUE)
    ax.plot(x, input_derivs, label="derivative sent back", color=RED, linestyle="--")
    is_elementwise = all(
        stage.is_elementwise or "NOISE" in stage.name for stage in activation.stages
    )
    x_label = "input"
    if len(others) and not is_elementwise:
        x_label += f" (other units: {', '.join(f'{value:g}' for value in others)})"
    title = escape_label(" ".join(stage.name for stage in activation.stages))
    ax.set(title=title, xlabel=x_label, ylabel="value")
    add_legend(ax)
    return ax


@jax.jit(static_argnums=0)
def _compute_value_and_vjp(
    activation: Pipeline, state: GroupState, inputs: Array
) -> tuple[Array, Array]:
    """Return unit 0's output, and its input cotangent for a one-hot output cotangent."""
    outputs, vjp_fn = jax.vjp(functools.partial(activation, state), inputs)
    (input_derivs,) = vjp_fn(jnp.zeros_like(outputs).at[:, 0].set(1))
    return outputs[:, 0], input_derivs[:, 0]
