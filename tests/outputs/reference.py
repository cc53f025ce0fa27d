"""Reference output types in float64 NumPy, which process one example and share no library code."""

from types import SimpleNamespace

import numpy as np

NAN = np.nan
# No setting has its default value, and each row of X reaches every branch of the formulas.
SETTINGS = {
    "gain": np.array([0.5, 1.0, 1.5, 2.0, 0.75, 1.25]),
    "ternary_shift": 1.5,
    "clamp_strength": 0.25,
    "dt": 0.375,
    "min_output": -0.25,
    "max_output": 0.875,
    "init_output": 0.125,
    "external_input": np.array([0.75, NAN, 0.0, NAN, NAN, 1.0]),
    "target": np.array([0.25, 0.5, NAN, NAN, 1.0, NAN]),
    "source": np.array([0.5, -1.0, 2.0, 0.25, 0.0, 1.5]),
    "previous": np.array([0.25, 0.5, 0.75, 0.125, 0.375, 0.625]),
    "neighborhood": 1.5,
    "noise_range": 0.0,  # test_noise.py covers nonzero noise.
}
NONDIFFERENTIABLE_SETTINGS = {"num_columns": 3, "in_grace_period": True}
ALL_SETTINGS = SETTINGS | NONDIFFERENTIABLE_SETTINGS
X = np.array(
    [
        [0.5, -1.25, 2.5, 0.125, -4.0, 1.75],
        [-0.75, 3.0, -3.5, 0.625, 6.0, 0.375],
        [1.0, 0.25, -0.5, -2.0, 1.5, 5.0],
    ]
)
COTANGENT = np.array([1.0, -2.0, 0.5, 3.0, -0.25, 1.5])


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def compute_neighbor_mask(state, x):
    best_row, best_column = divmod(np.argmin(x), state.num_columns)
    rows, columns = np.divmod(np.arange(len(x)), state.num_columns)
    return (rows - best_row) ** 2 + (columns - best_column) ** 2 <= state.neighborhood


def replace_nan(values, fallback):
    return np.where(np.isnan(values), fallback, values)


def compute_out_boltz(state, x):
    y = state.previous + state.dt * (compute_sigmoid(state.gain * x) - state.previous)
    if state.in_grace_period:
        y = replace_nan(state.target, y)
    return replace_nan(state.external_input, y)


def compute_interact_integr(state, x):
    previous = state.previous
    drive = x * np.where(x > 0, state.max_output - previous, previous - state.min_output)
    decay = previous - state.init_output
    return np.clip(previous + state.dt * (drive - decay), 0, state.max_output)


def compute_out_winner(state, x):
    y = np.full(len(x), state.min_output)
    y[np.argmax(x)] = max(x.max(), state.min_output)
    return y


FORMULAS = {
    "linear": lambda state, x: x,
    "logistic": lambda state, x: compute_sigmoid(state.gain * x),
    "ternary": lambda state, x: (
        compute_sigmoid(state.gain * (x - state.ternary_shift))
        - compute_sigmoid(-state.gain * (x + state.ternary_shift))
    ),
    "tanh": lambda state, x: np.tanh(state.gain * x),
    "exponential": lambda state, x: np.exp(x),
    "gaussian": lambda state, x: np.exp(-(state.gain**2) * x**2),
    "soft_max": lambda state, x: np.exp(x) / np.exp(x).sum(),
    "kohonen": lambda state, x: compute_neighbor_mask(state, x) * (1 - x / x.max()),
    "out_boltz": compute_out_boltz,
    "out_copy": lambda state, x: state.source,
    "interact_integr": compute_interact_integr,
    "hard_clamp": lambda state, x: replace_nan(state.external_input, x),
    "bias_clamp": lambda state, x: np.full(len(x), state.init_output),
    "elman_clamp": lambda state, x: x + state.source,
    "weak_clamp": lambda state, x: replace_nan(
        x + state.clamp_strength * (state.external_input - x), x
    ),
    "out_integr": lambda state, x: (1 - state.dt) * state.previous + state.dt * x,
    "out_norm": lambda state, x: x / x.sum(),
    "out_noise": lambda state, x: x,
    "out_deriv_noise": lambda state, x: x,
    "out_cropped": lambda state, x: np.clip(x, state.min_output, state.max_output),
    "out_winner": compute_out_winner,
}


def compute_output(type_name, x=X, **overrides):
    state = SimpleNamespace(**ALL_SETTINGS | overrides)
    return np.apply_along_axis(lambda row: FORMULAS[type_name](state, row), -1, x)


def estimate_gradient(function, point, step_size=1e-6):
    """Estimate the gradient of the scalar `function` at `point` by central differences."""
    offsets = step_size * np.eye(np.size(point)).reshape(-1, *np.shape(point))
    differences = [function(point + offset) - function(point - offset) for offset in offsets]
    return np.reshape(differences, np.shape(point)) / (2 * step_size)


def compute_input_cotangent(type_name):
    """Compute the cotangent of `X` when each row of the output has the cotangent `COTANGENT`."""
    if type_name == "kohonen":
        state = SimpleNamespace(**ALL_SETTINGS)
        return np.array([compute_neighbor_mask(state, row) for row in X], float)
    if type_name in ("out_cropped", "out_winner"):
        return np.tile(COTANGENT, (len(X), 1))
    return estimate_gradient(lambda x: (compute_output(type_name, x) @ COTANGENT).sum(), X)


def compute_setting_cotangent(type_name, setting):
    """Compute the cotangent of `SETTINGS[setting]`, for the same output cotangent."""
    if type_name == "out_copy":
        return np.zeros_like(SETTINGS[setting])
    return estimate_gradient(
        lambda value: (compute_output(type_name, **{setting: value}) @ COTANGENT).sum(),
        SETTINGS[setting],
    )
