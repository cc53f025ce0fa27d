"""The storage of numeric settings. A projection inherits from its target, and that from the
network."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from lensjax.network.architecture import Architecture, Scope
from lensjax.network.setting_schema import SETTING_SPECS
from lensjax.utils.arrays import get_array_module, get_default_float, to_host
from lensjax.utils.types import AnyArray

_INHERITANCE_DEPTH = 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Settings:
    """A pytree of settings, whose structure does not change when a scalar is set.

    Attributes:
        table: For each setting, `[scope]` in the order of `Architecture.scopes`. NaN inherits.
        arrays: The values for each unit or link, by setting and scope index. They take precedence
            over `table`, except where they are NaN.
        change_flags: `[setting, scope]` with the settings in sorted order, true for each value
            that was stored after the `Network` was built. None means that this is unknown.
    """

    table: dict[str, AnyArray]
    arrays: dict[tuple[str, int], AnyArray]
    change_flags: AnyArray | None = None

    def put(self, architecture: Architecture, name: str, scope: Scope, value: AnyArray) -> Settings:
        """Store a scalar, or one for each member of an ensemble, without validation."""
        scope_index = architecture.scope_indices[scope]
        values = self.table[name].astype(value.dtype)
        xp = get_array_module(values, value)
        is_scope = xp.broadcast_to(np.arange(values.shape[-1]) == scope_index, values.shape)
        values = xp.where(is_scope, xp.broadcast_to(value[..., None], values.shape), values)
        arrays = {key: array for key, array in self.arrays.items() if key != (name, scope_index)}
        return Settings(self.table | {name: values}, arrays, self._flag_change(name, scope_index))

    def put_array(
        self,
        architecture: Architecture,
        name: str,
        scope: Scope,
        value: AnyArray,
        mask: np.ndarray | None = None,
    ) -> Settings:
        """Store a value for each unit or link, or for those in `mask`, without validation.

        All members share the value.
        """
        key = name, architecture.scope_indices[scope]
        shape = self.table[name].shape[:-1] + (value.shape if mask is None else mask.shape)
        xp = get_array_module(value, self.arrays.get(key))
        value = xp.broadcast_to(value, shape)
        if mask is not None:
            value = xp.where(np.broadcast_to(mask, shape), value, self.arrays.get(key, math.nan))
        return Settings(self.table, self.arrays | {key: value}, self._flag_change(*key))

    def get_array_scopes(self, architecture: Architecture) -> list[tuple[str, Scope]]:
        """Return each setting and scope whose values for each unit or link the engine reads.

        `frozen` is omitted, because the engine receives it as a mask of the trainable links.
        """
        return [(name, architecture.scopes[i]) for name, i in self.arrays if name != "frozen"]

    def get_change_flags(self) -> dict[str, AnyArray]:
        """Return `change_flags` by setting. If they are unknown, every value counts as changed."""
        if self.change_flags is None:
            return {name: np.ones(values.shape, bool) for name, values in self.table.items()}
        flags = to_host(self.change_flags)
        return {name: flags[..., index, :] for index, name in enumerate(sorted(self.table))}

    def replace_change_flags(self, flags: Mapping[str, AnyArray]) -> Settings:
        """The inverse of `get_change_flags`."""
        stacked = get_array_module(flags).stack([flags[name] for name in sorted(self.table)], -2)
        return Settings(self.table, self.arrays, stacked)

    def _flag_change(self, name: str, scope_index: int) -> AnyArray | None:
        if self.change_flags is None:
            return None
        is_target = np.zeros(self.change_flags.shape, bool)
        is_target[..., sorted(self.table).index(name), scope_index] = True
        return to_host(self.change_flags) | is_target


class SettingsResolver:
    """Looks up the values in force, and resolves each setting's inheritance once."""

    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        self._architecture, self._settings = architecture, settings
        self._resolved_tables: dict[str, AnyArray] = {}

    def get(self, name: str, scope: Scope = None) -> AnyArray:
        """Return the value in one scope: a scalar, or one for each unit or link."""
        return self.gather(name, self._architecture.scope_indices[scope])

    def gather(self, name: str, scope_indices: int | np.ndarray) -> AnyArray:
        """Like `get`, by index. An array of indices reads only scalar settings."""
        if name not in self._resolved_tables:
            self._resolved_tables[name] = self._resolve_table(name)
        scalars = self._resolved_tables[name][..., scope_indices]
        if not isinstance(scope_indices, int) or (name, scope_indices) not in self._settings.arrays:
            return scalars
        values = self._settings.arrays[name, scope_indices]
        xp = get_array_module(values, scalars)
        return xp.where(
            xp.isnan(values), append_axes(scalars.astype(values.dtype), values.ndim), values
        )

    def _resolve_table(self, name: str) -> AnyArray:
        values = to_host(self._settings.table[name])  # Under `jit`, a concrete table stays so.
        xp = get_array_module(values)
        for _ in range(_INHERITANCE_DEPTH):
            parent_values = values[..., self._architecture.parent_indices]
            values = xp.where(xp.isnan(values), parent_values, values)
        if name in SETTING_SPECS:
            return values
        defaults = xp.broadcast_to(_get_custom_defaults(self._architecture)[name], values.shape)
        return xp.where(xp.isnan(values), defaults, values)


def append_axes(values: AnyArray, rank: int) -> AnyArray:
    """Append axes of length 1, so that a value for each member broadcasts to its units or links."""
    return values.reshape(values.shape + (1,) * (rank - values.ndim))


def build_default_settings(architecture: Architecture) -> Settings:
    defaults = {name: spec.default for name, spec in SETTING_SPECS.items()}
    for name in _get_custom_defaults(architecture):
        if name in SETTING_SPECS:
            raise ValueError(f"{name!r} is already a network setting: rename your type's setting.")
        defaults[name] = math.nan
    table: dict[str, AnyArray] = {}
    for name, default in defaults.items():
        table[name] = values = np.full(len(architecture.scopes), np.nan, get_default_float())
        values[architecture.scope_indices[None]] = default
    return Settings(table, {})


def _get_custom_defaults(architecture: Architecture) -> dict[str, np.ndarray]:
    """Return each custom setting's default as `[scope]`, because two types may differ on it."""
    defaults: dict[str, np.ndarray] = {}
    for group in architecture.groups:
        for stage in group.output_types:
            for name, default in stage.settings.items():
                uniform = np.full(len(architecture.scopes), default, get_default_float())
                defaults.setdefault(name, uniform)[architecture.scope_indices[group.name]] = default
    return defaults


def parse_setting_path(architecture: Architecture, path: str) -> tuple[str, list[Scope]]:
    """Return the name and scopes of "gain", "hidden.gain" or "input->hidden.learning_rate"."""
    prefix, _, name = path.rpartition(".")
    return name, [*architecture.expand_scopes(prefix)] if prefix else [None]
