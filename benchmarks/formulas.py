"""Baseline implementations of the output types and polarity, for NumPy and `jax.numpy`.

Every formula has the same parameter names: `xp` is the array module, `state` holds the settings,
`x` is the input, `y` is the output, and `dy` is the cotangent of the output.
"""

import functools
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np

from lensjax.utils.types import AnyArray

MAP_COLUMN_COUNT = 16
RNG = np.random.default_rng(0)

type ForwardFn = Callable[[ModuleType, SimpleNamespace, AnyArray], AnyArray]
type BackwardFn = Callable[[ModuleType, SimpleNamespace, AnyArray, AnyArray, AnyArray], AnyArray]


class Formula(NamedTuple):
    setting_names: str  # Separated by spaces.
    forward_fn: ForwardFn
    backward_fn: BackwardFn = lambda xp, state, x, y, dy: dy.copy()


def compute_sigmoid(xp: ModuleType, x: AnyArray) -> AnyArray:
    return 1 / (1 + xp.exp(-x))


def compute_sigmoid_slope(y: AnyArray) -> AnyArray:
    return y * (1 - y)


def compute_ternary_terms(
    xp: ModuleType, state: SimpleNamespace, x: AnyArray
) -> tuple[AnyArray, AnyArray]:
    return (
        compute_sigmoid(xp, state.gain * (x - state.ternary_shift)),
        compute_sigmoid(xp, -state.gain * (x + state.ternary_shift)),
    )


def normalize_rows(x: AnyArray) -> AnyArray:
    return x / x.sum(-1, keepdims=True)


def compute_neighbor_mask(xp: ModuleType, state: SimpleNamespace, x: AnyArray) -> AnyArray:
    rows, columns = xp.divmod(xp.arange(x.shape[1], dtype="int32")[None], MAP_COLUMN_COUNT)
    winner_indices = x.argmin(-1, keepdims=True).astype("int32")
    winner_row, winner_column = xp.divmod(winner_indices, MAP_COLUMN_COUNT)
    squared_distances = (rows - winner_row) ** 2 + (columns - winner_column) ** 2
    return squared_distances <= state.neighborhood.astype("int32")


def select_unclamped(
    xp: ModuleType, state: SimpleNamespace, unclamped: AnyArray, clamped: AnyArray | float
) -> AnyArray:
    return xp.where(xp.isnan(state.external_input), unclamped, clamped)


def compute_distance_to_bound(xp: ModuleType, state: SimpleNamespace, x: AnyArray) -> AnyArray:
    return xp.where(x > 0, state.max_output - state.previous, state.previous - state.min_output)


def integrate_output(state: SimpleNamespace, x: AnyArray) -> AnyArray:
    return state.previous + state.dt * (x - state.previous)


def add_noise(xp: ModuleType, state: SimpleNamespace, x: AnyArray) -> AnyArray:
    sample_fn = RNG.standard_normal if xp is np else functools.partial(jax.random.normal, state.key)
    return x + state.noise_range * sample_fn(x.shape, np.float32)


def select_winner(xp: ModuleType, state: SimpleNamespace, x: AnyArray) -> AnyArray:
    is_winner = xp.arange(x.shape[1])[None] == x.argmax(-1, keepdims=True)
    return xp.where(is_winner, xp.maximum(x, state.min_output), state.min_output)


def compute_boltzmann_vjp(
    xp: ModuleType, state: SimpleNamespace, x: AnyArray, y: AnyArray, dy: AnyArray
) -> AnyArray:
    activation = compute_sigmoid(xp, state.gain * x)
    return select_unclamped(
        xp, state, state.dt * state.gain * dy * activation * (1 - activation), 0
    )


def compute_polarity(xp: ModuleType, state: SimpleNamespace, y: AnyArray) -> AnyArray:
    fraction = (y - state.min_output) / (state.max_output - state.min_output)
    is_saturated = (fraction <= 0) | (fraction >= 1)
    fraction = xp.where(is_saturated, 0.5, fraction)
    negative_entropy = fraction * xp.log2(fraction) + (1 - fraction) * xp.log2(1 - fraction)
    return xp.where(is_saturated, 1, negative_entropy + 1)


def compute_cost_slope(xp: ModuleType, state: SimpleNamespace, y: AnyArray) -> AnyArray:
    fraction = (y - state.min_output) / (state.max_output - state.min_output)
    fraction = xp.where((fraction <= 0) | (fraction >= 1), 0.5, fraction)
    return xp.log2((1 - fraction) / fraction) / (state.max_output - state.min_output)


OUTPUT_FORMULAS = {
    "LINEAR": Formula("", lambda xp, state, x: x.copy()),
    "LOGISTIC": Formula(
        "gain",
        lambda xp, state, x: compute_sigmoid(xp, state.gain * x),
        lambda xp, state, x, y, dy: dy * state.gain * y * (1 - y),
    ),
    "TERNARY": Formula(
        "gain ternary_shift",
        lambda xp, state, x: xp.subtract(*compute_ternary_terms(xp, state, x)),
        lambda xp, state, x, y, dy: (
            dy
            * state.gain
            * xp.add(*map(compute_sigmoid_slope, compute_ternary_terms(xp, state, x)))
        ),
    ),
    "TANH": Formula(
        "gain",
        lambda xp, state, x: xp.tanh(state.gain * x),
        lambda xp, state, x, y, dy: dy * state.gain * (1 - y * y),
    ),
    "EXPONENTIAL": Formula("", lambda xp, state, x: xp.exp(x), lambda xp, state, x, y, dy: dy * y),
    "GAUSSIAN": Formula(
        "gain",
        lambda xp, state, x: xp.exp(-xp.square(state.gain * x)),
        lambda xp, state, x, y, dy: -2 * state.gain**2 * x * y * dy,
    ),
    "SOFT_MAX": Formula(
        "",
        lambda xp, state, x: normalize_rows(xp.exp(x - x.max(-1, keepdims=True))),
        lambda xp, state, x, y, dy: y * (dy - (dy * y).sum(-1, keepdims=True)),
    ),
    "KOHONEN": Formula(
        "neighborhood",
        lambda xp, state, x: xp.where(
            compute_neighbor_mask(xp, state, x), 1 - x / x.max(-1, keepdims=True), 0
        ),
        lambda xp, state, x, y, dy: compute_neighbor_mask(xp, state, x).astype(x.dtype),
    ),
    "OUT_BOLTZ": Formula(
        "gain dt previous external_input",
        lambda xp, state, x: select_unclamped(
            xp,
            state,
            integrate_output(state, compute_sigmoid(xp, state.gain * x)),
            state.external_input,
        ),
        compute_boltzmann_vjp,
    ),
    "OUT_COPY": Formula(
        "source",
        lambda xp, state, x: xp.where(xp.isnan(state.source), 0, state.source),
        lambda xp, state, x, y, dy: xp.zeros_like(dy),
    ),
    "INTERACT_INTEGR": Formula(
        "dt previous min_output max_output",
        lambda xp, state, x: xp.clip(
            integrate_output(state, x * compute_distance_to_bound(xp, state, x)),
            0,
            state.max_output,
        ),
        lambda xp, state, x, y, dy: xp.where(
            (y > 0) & (y < state.max_output),
            dy * state.dt * compute_distance_to_bound(xp, state, x),
            0,
        ),
    ),
    "HARD_CLAMP": Formula(
        "external_input",
        lambda xp, state, x: select_unclamped(xp, state, x, state.external_input),
        lambda xp, state, x, y, dy: select_unclamped(xp, state, dy, 0),
    ),
    "BIAS_CLAMP": Formula(
        "init_output",
        lambda xp, state, x: xp.full_like(x, state.init_output),
        lambda xp, state, x, y, dy: xp.zeros_like(dy),
    ),
    "ELMAN_CLAMP": Formula("source", lambda xp, state, x: x + state.source),
    "WEAK_CLAMP": Formula(
        "external_input clamp_strength",
        lambda xp, state, x: select_unclamped(
            xp, state, x, x + state.clamp_strength * (state.external_input - x)
        ),
        lambda xp, state, x, y, dy: select_unclamped(
            xp, state, dy, (1 - state.clamp_strength) * dy
        ),
    ),
    "OUT_INTEGR": Formula(
        "dt previous",
        lambda xp, state, x: integrate_output(state, x),
        lambda xp, state, x, y, dy: state.dt * dy,
    ),
    "OUT_NORM": Formula(
        "",
        lambda xp, state, x: normalize_rows(x),
        lambda xp, state, x, y, dy: (
            (dy - (dy * y).sum(-1, keepdims=True)) / x.sum(-1, keepdims=True)
        ),
    ),
    "OUT_NOISE": Formula("key noise_range", add_noise),
    "OUT_DERIV_NOISE": Formula(
        "key noise_range",
        lambda xp, state, x: x.copy(),
        lambda xp, state, x, y, dy: add_noise(xp, state, dy),
    ),
    "OUT_CROPPED": Formula(
        "min_output max_output", lambda xp, state, x: xp.clip(x, state.min_output, state.max_output)
    ),
    "OUT_WINNER": Formula("min_output", select_winner),
}
COST_FORMULA = Formula(
    "min_output max_output",
    lambda xp, state, x: 1 - compute_polarity(xp, state, x),
    lambda xp, state, x, y, dy: dy * compute_cost_slope(xp, state, x),
)
