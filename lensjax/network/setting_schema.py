"""The numeric settings: their defaults, valid ranges and scopes, and the types that read them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lensjax.network.architecture import Architecture, GroupSpec, ScopeKind
from lensjax.network.costs import COSTS
from lensjax.network.type_resolution import TYPES_WITH_GAIN
from lensjax.utils.numeric_validation import validate_numeric
from lensjax.utils.types import AnyArray

type ReadPredicate = Callable[[GroupSpec, Architecture], bool]


class SettingSpec(NamedTuple):
    """`is_read_by` covers a group's built-in types. `SettingUsage` finds all other readers."""

    default: float
    scopes: tuple[ScopeKind, ...]
    is_read_by: ReadPredicate = lambda group, architecture: False
    minimum: float = -math.inf
    maximum: float = math.inf


def _match_types(*type_names: str) -> ReadPredicate:
    return lambda group, _: group.has(*type_names)


def _has_error(group: GroupSpec, architecture: Architecture) -> bool:
    return bool(group.errors)


def _reads_clamp_strength(group: GroupSpec, architecture: Architecture) -> bool:
    is_reset_between_phases = architecture.type.has_phases and not group.has_carry
    return group.has("WEAK_CLAMP", "SOFT_CLAMP", "INCR_CLAMP") or is_reset_between_phases


def _reads_criterion(group: GroupSpec, architecture: Architecture) -> bool:
    return group.has("OUT_BOLTZ") if architecture.type.has_phases else bool(group.criterion)


def _reads_cost_peak(group: GroupSpec, architecture: Architecture) -> bool:
    return group.has(*COSTS) and group.is_bounded


def _reads_bounds(group: GroupSpec, architecture: Architecture) -> bool:
    """Polarity and the costs read the bounds of a group that has both."""
    return group.is_bounded or group.has("OUT_CROPPED", "OUT_WINNER")


def _reads_init_output(group: GroupSpec, architecture: Architecture) -> bool:
    """A group that is updated no later than its source reads the source's initial output."""
    readers = architecture.groups[: architecture.groups.index(group) + 1]
    reader_names = {reader.name for reader in readers}
    source_names = {source.group for reader in readers for source in reader.sources}
    source_names |= {p.source for p in architecture.projections if p.target in reader_names}
    return (
        architecture.type.is_synchronous
        or group.name in source_names
        or group.has("BIAS_CLAMP", "SOFT_CLAMP")
        or any(stage.has_memory for stage in group.output_types)
    )


_NETWORK, _GROUP, _PROJECTION = ((kind,) for kind in ScopeKind)
_UNITS, _LINKS = _NETWORK + _GROUP, _NETWORK + _GROUP + _PROJECTION
_has_cost = _match_types(*COSTS)
_has_adaptive_gain = _match_types("ADAPTIVE_GAIN")
_has_noise = _match_types("OUT_NOISE", "OUT_DERIV_NOISE", "IN_NOISE", "IN_DERIV_NOISE")
_has_integrator = _match_types("IN_INTEGR", "OUT_INTEGR", "INTERACT_INTEGR", "OUT_BOLTZ")

SETTING_SPECS = {
    "gain": SettingSpec(1, _UNITS, _match_types(*TYPES_WITH_GAIN, "OUT_BOLTZ", "SOFT_CLAMP")),
    "ternary_shift": SettingSpec(5, _UNITS, _match_types("TERNARY")),
    "clamp_strength": SettingSpec(0.5, _UNITS, _reads_clamp_strength),
    "dt_scale": SettingSpec(1, _UNITS, _has_integrator, minimum=0),
    "noise_range": SettingSpec(0.1, _UNITS, _has_noise, minimum=0),
    "neighborhood": SettingSpec(4, _UNITS, _match_types("KOHONEN"), minimum=0),
    "min_output": SettingSpec(math.nan, _GROUP, _reads_bounds),
    "max_output": SettingSpec(math.nan, _GROUP, _reads_bounds),
    "init_output": SettingSpec(math.nan, _GROUP, _reads_init_output),
    "error_scale": SettingSpec(1, _UNITS, _has_error),
    "target_radius": SettingSpec(0, _UNITS, _has_error, minimum=0),
    "zero_error_radius": SettingSpec(0, _UNITS, _has_error, minimum=0),
    "pseudo_example_freq": SettingSpec(0, _NETWORK, _has_error, minimum=0, maximum=1),
    "output_cost_strength": SettingSpec(0.01, _NETWORK, _has_cost),
    "output_cost_scale": SettingSpec(1, _UNITS, _has_cost),
    "output_cost_peak": SettingSpec(0.5, _UNITS, _reads_cost_peak),
    "train_group_crit": SettingSpec(0, _UNITS, _reads_criterion, minimum=0),
    "test_group_crit": SettingSpec(0.5, _UNITS, _reads_criterion, minimum=0),
    "init_gain": SettingSpec(1, _NETWORK),
    "final_gain": SettingSpec(1, _NETWORK),
    "anneal_time": SettingSpec(1, _NETWORK, minimum=1e-6),
    "adaptive_gain_rate": SettingSpec(0.001, _UNITS, _has_adaptive_gain, minimum=0),
    "gain_decay": SettingSpec(0, _UNITS, _has_adaptive_gain, minimum=0),
    "strength": SettingSpec(1, _PROJECTION, minimum=0, maximum=1),
    "rand_mean": SettingSpec(0, _LINKS),
    "rand_range": SettingSpec(1, _LINKS, minimum=0),
    "frozen": SettingSpec(0, _LINKS, _has_adaptive_gain, minimum=0, maximum=1),
    "min_weight": SettingSpec(-math.inf, _LINKS),
    "max_weight": SettingSpec(math.inf, _LINKS),
    "learning_rate": SettingSpec(math.nan, _GROUP + _PROJECTION, minimum=0),
    "momentum": SettingSpec(math.nan, _GROUP + _PROJECTION, minimum=0),
    "weight_decay": SettingSpec(math.nan, _GROUP + _PROJECTION, minimum=0),
}
# These override the optimizer's hyperparameters.
OPTIMIZER_SETTINGS = ("learning_rate", "momentum", "weight_decay")
# These are read only when a model is initialized.
INIT_SETTINGS = ("strength", "rand_mean", "rand_range")
_CUSTOM_SETTING_SPEC = SettingSpec(math.nan, _UNITS)


def get_setting_spec(name: str) -> SettingSpec:
    """Return the spec of a built-in setting, or the one that all custom settings share."""
    return SETTING_SPECS.get(name, _CUSTOM_SETTING_SPEC)


def validate_setting_value(name: str, value: object) -> AnyArray:
    spec = get_setting_spec(name)
    return validate_numeric(name, value, spec.minimum, spec.maximum, allowed_infinity=spec.default)
