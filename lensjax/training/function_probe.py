"""The fingerprint of a custom output or error type: its values and derivatives on fixed inputs.

The inputs are part of the file format.
"""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.network.architecture import GroupSpec
from lensjax.network.error_types import ErrorType
from lensjax.network.model import Model
from lensjax.network.settings import SettingsResolver
from lensjax.outputs.state import RANGE_FIELDS, GroupState
from lensjax.training.architecture_json import CustomFunction, is_custom
from lensjax.training.fingerprints import Fingerprints, are_close
from lensjax.utils.arrays import use_standard_promotion

_MIN_POINT_COUNT, _MIN_ROW_COUNT = 4096, 12
_ROW_AMPLITUDES = (1.0, 8.0, 500.0)
_SETTING_NAMES = ("gain", "ternary_shift", "clamp_strength", "noise_range", "neighborhood")


def probe_custom_functions(model: Model) -> Fingerprints:
    return {
        key: _probe_function(model, group, function)
        for key, (group, function) in _find_custom_functions(model).items()
    }


def find_changed_function(model: Model, saved: Fingerprints) -> str | None:
    """Return the name of a custom function that does not reproduce its saved fingerprint."""
    for key, (group, function) in _find_custom_functions(model).items():
        if key in saved and not are_close(_probe_function(model, group, function), saved[key], 1):
            return function.name
    return None


def _find_custom_functions(model: Model) -> dict[str, tuple[GroupSpec, CustomFunction]]:
    return {
        f"{group.name}#{index}": (group, function)
        for group in model.architecture.groups
        for index, function in enumerate(group.output_types + group.errors)
        if is_custom(function)
    }


def _probe_function(model: Model, group: GroupSpec, function: CustomFunction) -> np.ndarray:
    """Return the values and, if there are any, the derivatives, relative to the inputs' scale."""
    shape = max(math.ceil(_MIN_POINT_COUNT / group.size), _MIN_ROW_COUNT), group.size
    # Multiples of an irrational number cover 0 to 1 evenly, and depend on no random generator.
    indices = np.arange(1, math.prod(shape) + 1).reshape(shape)
    uniform = [np.float32(indices * math.sqrt(prime) % 1) for prime in (2, 3, 5, 7, 11, 13)]
    rows = np.arange(shape[0])[:, None]
    amplitudes = np.float32(np.take(_ROW_AMPLITUDES, rows, mode="wrap"))
    x = np.float32(np.sinh((2 * np.float64(uniform[0]) - 1) * np.arcsinh(np.float64(amplitudes))))
    target = np.where(uniform[1] < 0.5, np.round(uniform[2]), uniform[2])
    with jax.enable_x64(False), jax.debug_nans(False), jax.debug_infs(False):
        argument: GroupState | np.ndarray
        if isinstance(function, ErrorType):
            x = np.where(rows % 2, x, uniform[0])
            argument = np.where(rows % 4 == 3, 4 * target - 2, target)
        else:
            argument = _build_state(model, group, rows % 2 == 1).replace(
                target=np.where(uniform[3] < 0.8, target, np.nan),
                external_input=np.where(uniform[4] < 0.5, uniform[3], np.nan),
                in_grace_period=rows % 5 == 0,
                source=uniform[4],
                previous=uniform[5],
            )
        # A function that fails on these inputs must not prevent a model from being saved.
        for cotangent in (uniform[1] + 0.5, None):
            with contextlib.suppress(Exception):
                return np.asarray(_evaluate(function, argument, x, cotangent)) / amplitudes
    return np.empty(0, np.float32)


def _build_state(model: Model, group: GroupSpec, is_perturbed: np.ndarray) -> GroupState:
    """Some rows perturb the model's settings, because a value such as 0 or 1 hides a term."""
    settings = jax.tree.map(np.asarray, model.settings)
    resolver = SettingsResolver(model.architecture, settings)

    def get_setting(name: str) -> np.ndarray:
        values = np.asarray(resolver.get(name, group.name), np.float32)
        return values if model.members is None else values[0]

    def perturb(values: np.ndarray) -> np.ndarray:
        return np.where(is_perturbed, 1.25 * values + 0.125, values)

    has_field = dict(zip(RANGE_FIELDS, (group.has_min, group.has_max, True), strict=True))
    extra_names = [name for stage in group.output_types for name in stage.settings]
    return GroupState(
        dt=perturb(get_setting("dt_scale") / model.architecture.ticks_per_interval),
        extras={name: perturb(get_setting(name)) for name in extra_names},
        key=jax.random.key(0, impl="threefry2x32"),
        noise=group.noise,
        num_columns=group.num_columns,
        periodic_boundary=group.periodic_boundary,
    ).replace(
        **{name: perturb(get_setting(name)) for name in _SETTING_NAMES},
        **{name: get_setting(name) for name in RANGE_FIELDS if has_field[name]},
    )


@jax.jit(static_argnums=0)
def _evaluate(
    function: CustomFunction, argument: GroupState | Array, x: Array, cotangent: Array | None
) -> Array:
    """`argument` is an output type's state, or an error type's target."""

    def apply_function(x: Array) -> Array:
        if isinstance(function, ErrorType):
            return function(x, jnp.asarray(argument)).astype(x.dtype)
        assert isinstance(argument, GroupState)
        return function.apply(argument, x)

    with use_standard_promotion(), jax.default_matmul_precision("highest"):
        if cotangent is None:
            return apply_function(x)[None]
        y, pull_back = jax.vjp(apply_function, x)
        return jnp.stack([y, *pull_back(cotangent)])
