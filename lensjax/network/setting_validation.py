"""Validation of the settings that users provide."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from lensjax.network.architecture import BIAS, Architecture, GroupSpec, Scope, ScopeKind
from lensjax.network.costs import UNIT_RANGE_COSTS
from lensjax.network.setting_schema import (
    INIT_SETTINGS,
    OPTIMIZER_SETTINGS,
    get_setting_spec,
    validate_setting_value,
)
from lensjax.network.settings import Settings, SettingsResolver, append_axes
from lensjax.network.type_resolution import has_basic_output
from lensjax.outputs.output_type import OutputRange
from lensjax.outputs.state import RANGE_FIELDS, validate_range
from lensjax.utils.arrays import to_default_float
from lensjax.utils.validation import add_error_context, is_traced, validate_names


def assign_setting(
    architecture: Architecture,
    settings: Settings,
    name: str,
    scope: Scope,
    value: object,
    unit_mask: np.ndarray | None = None,
) -> Settings:
    """Validate and store a value. None restores the inherited or default value.

    `unit_mask` limits the change to a projection's links into those units.
    """
    validate_assignable(architecture, settings, name, scope)
    spec, link_mask = get_setting_spec(name), None
    if unit_mask is not None and not unit_mask.all():
        projection = architecture.projections_by_key[scope or ""]
        link_mask = np.broadcast_to(unit_mask, architecture.get_projection_shape(projection))
    if value is None and spec.scopes != (ScopeKind.GROUP,):
        array = to_default_float(spec.default if scope is None else math.nan)
    else:
        array = validate_setting_value(name, value)
    if not array.ndim and link_mask is None:
        return settings.put(architecture, name, scope, array)
    expected_shape = _get_array_shape(architecture, name, scope)
    if array.shape not in ((), expected_shape):
        alternative = f" or of shape {expected_shape}" if expected_shape else ""
        raise ValueError(f"`{name}` must be a scalar{alternative}, got shape {array.shape}.")
    return settings.put_array(architecture, name, scope, array, link_mask)


def validate_assignable(
    architecture: Architecture, settings: Settings, name: str, scope: Scope
) -> None:
    validate_names("setting", [name], settings.table)
    spec, kind = get_setting_spec(name), architecture.get_scope_kind(scope)
    if kind is ScopeKind.NETWORK and name in OPTIMIZER_SETTINGS:
        raise ValueError(
            f"The network-wide `{name}` belongs to the optimizer, as in "
            "lj.dougs_momentum(learning_rate=0.1, momentum=0.9, weight_decay=0.0)."
        )
    if kind not in spec.scopes:
        raise ValueError(f"`{name}` is a setting of {' or '.join(spec.scopes)}, not of {kind}.")
    group = architecture.groups_by_name.get(scope or "")
    if group and not {"min_output": group.has_min, "max_output": group.has_max}.get(name, True):
        raise ValueError(f"Group {scope!r} was built without a {name}: pass it to `lj.Group`.")


def validate_mutable(architecture: Architecture, name: str, scope: Scope) -> None:
    """Reject a change to a setting that an initialized model no longer reads."""
    group = architecture.groups_by_name.get(scope or "")
    if name in INIT_SETTINGS:
        raise ValueError(f"`{name}` is read only when a model is made: pass it to `lj.Network`.")
    if group and name == "gain" and group.has("ADAPTIVE_GAIN"):
        raise ValueError(f"Group {scope!r} trains its gains: change params['gains'] instead.")
    if scope == BIAS and name in RANGE_FIELDS:
        raise ValueError(f"The bias group is fixed at 1, so its `{name}` cannot change.")


def validate_setting_constraints(architecture: Architecture, settings: Settings) -> None:
    """Reject values that are each valid but inconsistent with one another."""
    if is_traced(settings):
        return
    resolver = SettingsResolver(architecture, jax.tree.map(np.asarray, settings))

    def get_aligned_values(names: Sequence[str], scope: str) -> list[np.ndarray]:
        arrays = [np.asarray(resolver.get(name, scope)) for name in names]
        rank = max(array.ndim for array in arrays)
        return [np.asarray(append_axes(array, rank)) for array in arrays]

    for group in architecture.groups:
        values = get_aligned_values(("min_output", "max_output", "output_cost_peak"), group.name)
        with add_error_context("Group", group.name):
            _validate_group_range(group, *values)
    for key in architecture.projections_by_key:
        if np.any(np.greater(*get_aligned_values(("min_weight", "max_weight"), key))):
            raise ValueError(f"Projection {key!r}: `min_weight` is above `max_weight`.")


def _validate_group_range(
    group: GroupSpec, min_output: np.ndarray, max_output: np.ndarray, cost_peak: np.ndarray
) -> None:
    if group.is_bounded:
        validate_range(min_output, max_output)
    for cost in group.costs:
        if cost in UNIT_RANGE_COSTS and not (np.all(min_output == 0) and np.all(max_output == 1)):
            raise ValueError(f"{cost} needs the range 0 to 1. Use LINEAR_COST or QUADRATIC_COST.")
        if group.is_bounded and not np.all((min_output < cost_peak) & (cost_peak < max_output)):
            raise ValueError(
                f"`output_cost_peak` must lie inside the group's range, got {cost_peak}."
            )
    if not group.has("CROSS_ENTROPY", "DIVERGENCE"):
        return
    lower, upper = _compute_reachable_range(group, min_output, max_output)
    remedy = f"but its types give {np.min(lower):g} to {np.max(upper):g}. Give it SUM_SQUARED."
    if group.has("CROSS_ENTROPY") and not np.all((lower >= 0) & (upper <= 1)):
        raise ValueError(f"CROSS_ENTROPY needs outputs from 0 to 1, {remedy}")
    if group.has("DIVERGENCE") and not np.all(lower >= 0):
        raise ValueError(f"DIVERGENCE needs outputs of 0 or more, {remedy}")


def _compute_reachable_range(
    group: GroupSpec, min_output: np.ndarray, max_output: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bounds of what the group's types can output, without noise and external inputs.

    `min_output` and `max_output` are NaN if absent. Most types do not read them.
    """
    input_bound = np.inf if has_basic_output(group.output_types) else 0.0
    lower, upper = np.array(-input_bound), np.array(input_bound)
    for stage in group.output_types:
        if stage.name == "INTERACT_INTEGR":
            lower, upper = np.zeros(()), max_output
        elif stage.name == "OUT_WINNER":
            lower, upper = min_output, np.fmax(upper, min_output)
        elif stage.name == "ELMAN_CLAMP" or (
            stage.range is not None and stage.name not in ("HARD_CLAMP", "WEAK_CLAMP")
        ):
            declared = stage.compute_range(OutputRange(), group.size)
            lower = np.array(-np.inf if declared.min_output is None else declared.min_output)
            upper = np.array(np.inf if declared.max_output is None else declared.max_output)
        # For a source or a custom type, the group's bounds are the only further information.
        if stage.name == "OUT_CROPPED" or "source" in stage.needs or not stage.is_built_in:
            lower, upper = (np.fmin(np.fmax(x, min_output), max_output) for x in (lower, upper))
    return lower, upper


def _get_array_shape(architecture: Architecture, name: str, scope: Scope) -> tuple[int, ...]:
    """Return the shape of a value for each unit or link, or () if the setting must be a scalar."""
    if scope is None or name in ("strength", "frozen", "neighborhood"):
        return ()
    if scope in architecture.projections_by_key:
        return architecture.get_projection_shape(architecture.projections_by_key[scope])
    is_link_setting = ScopeKind.PROJECTION in get_setting_spec(name).scopes
    return () if is_link_setting else (architecture.groups_by_name[scope].size,)
