"""LENS's formulas in NumPy, for the reference simulator. They share no code with lensjax.

Values are complex, with shape `[direction, unit]`, and the imaginary part carries a derivative
(the complex-step method). `.real` therefore stops a derivative. `group` holds a group's settings
and state, `x` is a stage's input and `y` is an output.
"""

import numpy as np

LARGE_VALUE = 1e8
MAX_LOGISTIC_INPUT = 16
LOGISTIC_COST_MARGIN = 1e-6


def pass_derivative_through(x, y):
    """Return the value of `y` with the derivative of `x`."""
    return y.real + 1j * x.imag


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def replace_nan(values, default):
    return np.where(np.isnan(values), default, values)


def normalize_sum(group, x):
    total = x.sum(-1, keepdims=True)
    return x / np.where(total.real == 0, 1, total)


def integrate_step(group, x):
    return group.previous + group.dt * (x - group.previous)


def delay_derivative(group, memory):
    """Return an integrator's new `memory` with the derivative of its previous memory."""
    return pass_derivative_through(group.previous, memory)


def compute_neighborhood_mask(group, x):
    row, column = np.divmod(np.arange(x.shape[-1]), group.num_columns)
    winner_index = np.argmin(np.where(group.alive, x[0].real, np.inf))
    offsets = np.abs([row - row[winner_index], column - column[winner_index]])
    if group.periodic_boundary:
        offsets = np.minimum(offsets, [[row[-1] + 1], [group.num_columns]] - offsets)
    return group.alive & ((offsets**2).sum(0) <= group.neighborhood)


def compute_kohonen_output(group, x):
    maximum = x[0, group.alive].real.max()
    return compute_neighborhood_mask(group, x) * (1 - x.real / (maximum or np.inf))


def select_winner(group, x):
    values = np.where(group.alive, x[0].real, -np.inf)
    is_winner = (np.arange(len(values)) == values.argmax()) & (values > group.min_output)
    return pass_derivative_through(x, np.where(is_winner, x, group.min_output))


def crop_output(group, x):
    return pass_derivative_through(x, np.fmin(np.fmax(x.real, group.min_output), group.max_output))


def integrate_interactive(group, x):
    previous = group.previous
    bound_distance = np.where(x.real > 0, group.max_output - previous, previous - group.min_output)
    y = previous + group.dt * (x * bound_distance - (previous - group.init_output))
    return np.where(y.real < 0, 0, np.where(y.real > group.max_output, group.max_output, y))


def compute_boltzmann_output(group, x):
    y = group.final_output + group.dt * (sigmoid(group.gain * x) - group.final_output)
    if group.in_grace_period:
        y = replace_nan(group.target, y)
    return replace_nan(group.external_input, y)


def apply_soft_clamp(group, x):
    y = group.init_output + group.clamp_strength * (group.external_input - group.init_output)
    is_interior = (y > 0) & (y < 1)
    interior = np.where(is_interior, y, 0.5)
    logit = np.log(interior / (1 - interior)) / group.gain_setting
    return x + replace_nan(np.where(is_interior, logit, np.sign(y - 0.5) * LARGE_VALUE), 0)


def apply_weak_clamp(group, x):
    return x + group.clamp_strength * (replace_nan(group.external_input, x) - x)


def copy_source(group, x):
    return replace_nan(group.source, 0).real


def identity(group, x):
    return x


STAGES = {
    "LINEAR": identity,
    "LOGISTIC": lambda group, x: sigmoid(group.gain * x),
    "TERNARY": lambda group, x: (
        sigmoid(group.gain * (x - group.ternary_shift))
        - sigmoid(-group.gain * (x + group.ternary_shift))
    ),
    "TANH": lambda group, x: np.tanh(group.gain * x),
    "EXPONENTIAL": lambda group, x: np.exp(x),
    "GAUSSIAN": lambda group, x: np.exp(-((group.gain * x) ** 2)),
    "SOFT_MAX": lambda group, x: normalize_sum(group, np.exp(x) * group.alive),
    "KOHONEN": compute_kohonen_output,
    "OUT_BOLTZ": compute_boltzmann_output,
    "INTERACT_INTEGR": integrate_interactive,
    "HARD_CLAMP": lambda group, x: replace_nan(group.external_input, x),
    "BIAS_CLAMP": lambda group, x: 0 * x + group.init_output,
    "ELMAN_CLAMP": lambda group, x: x + group.source,
    "WEAK_CLAMP": apply_weak_clamp,
    "OUT_CROPPED": crop_output,
    "OUT_WINNER": select_winner,
    "SOFT_CLAMP": apply_soft_clamp,
    "INCR_CLAMP": lambda group, x: x + group.clamp_strength * replace_nan(group.external_input, 0),
    **dict.fromkeys(("IN_COPY", "OUT_COPY"), copy_source),
    **dict.fromkeys(("IN_INTEGR", "OUT_INTEGR"), integrate_step),
    **dict.fromkeys(("IN_NORM", "OUT_NORM"), normalize_sum),
    # Valid only for a `noise_range` of 0.
    **dict.fromkeys(("IN_NOISE", "OUT_NOISE", "IN_DERIV_NOISE", "OUT_DERIV_NOISE"), identity),
}


def compute_divergence(y, target):
    return target * np.log(np.where(target == 0, 1, target / np.where(target == 0, 1, y)))


def compute_cross_entropy(y, target):
    return compute_divergence(y, target) + compute_divergence(1 - y, 1 - target)


def compute_clipped_cross_entropy(y, target):
    """Return the value for a LOGISTIC input clipped to ±16, with the unclipped derivative."""
    clipped = np.clip(y.real, sigmoid(-MAX_LOGISTIC_INPUT), sigmoid(MAX_LOGISTIC_INPUT))
    return pass_derivative_through(
        compute_cross_entropy(y, target), compute_cross_entropy(clipped, target)
    )


def compute_cosine_error(y, target):
    norms = np.sqrt((y * y).sum(-1) * (target * target).sum(-1))
    return 1 - (y * target).sum(-1) / norms if norms[0].real else 1 + 0 * norms


ERRORS = {
    "SUM_SQUARED": lambda y, target: (y - target) ** 2,
    "CROSS_ENTROPY": compute_cross_entropy,
    "DIVERGENCE": compute_divergence,
    "COSINE": compute_cosine_error,
}


def compute_linear_cost(group, y):
    minimum, maximum, peak = group.min_output, group.max_output, group.output_cost_peak
    if np.isnan(minimum + maximum).any():
        return y * np.sign(y.real)
    y = np.where(y.real == peak, y.real, y)  # In LENS, the derivative at the peak is 0.
    return np.where(
        y.real <= peak, (y - minimum) / (peak - minimum), (maximum - y) / (maximum - peak)
    )


def compute_conv_quad_cost(group, y):
    peak = group.output_cost_peak
    offset = np.minimum(2 * peak - 1, 0)
    return (y * (2 * peak - y) - offset) / (peak**2 - offset)


def compute_logistic_cost(group, y):
    peak = group.output_cost_peak
    clipped = np.clip(y.real, LOGISTIC_COST_MARGIN, 1 - LOGISTIC_COST_MARGIN)
    slope = np.log(clipped / peak) - np.log((1 - clipped) / (1 - peak))
    divergence = compute_cross_entropy(peak, np.clip(y.real, 0, 1)) + 1j * slope * y.imag
    return 1 + divergence / np.log(np.minimum(peak, 1 - peak))


COSTS = {
    "LINEAR_COST": compute_linear_cost,
    "QUADRATIC_COST": lambda group, y: compute_linear_cost(group, y) ** 2,
    "CONV_QUAD_COST": compute_conv_quad_cost,
    "LOGISTIC_COST": compute_logistic_cost,
    "COSINE_COST": lambda group, y: 1 - np.cos(np.pi * compute_linear_cost(group, y)),
}


def adjust_target(group, y, target):
    difference = y - target
    shift = np.clip(difference, -group.target_radius, group.target_radius)
    return np.where(np.abs(difference) < group.zero_error_radius, y, target + shift)


def is_criterion_met(criterion_type, y, target, threshold):
    """Return whether a criterion holds. `y` and `target` include only units that have targets."""
    is_close = np.abs(y - target) < threshold
    if criterion_type == "STANDARD_CRIT" or not len(target):
        return is_close.all()
    return y.argmax() == target.argmax() and is_close[target.argmax()]


def compute_polarity(group, y):
    scaled = (y - group.min_output) / (group.max_output - group.min_output)
    is_interior = (scaled > 0) & (scaled < 1)
    scaled = np.where(is_interior, scaled, 0.5)
    entropy = -scaled * np.log2(scaled) - (1 - scaled) * np.log2(1 - scaled)
    return np.where(is_interior, 1 - entropy, 1)
