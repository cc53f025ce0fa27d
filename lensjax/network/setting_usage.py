"""Whether a setting's value in some scope can affect any result.

Construction, `set`, schedules and sweeps share this analysis. What it cannot determine, such as
the effect of a traced value, counts as an effect.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lensjax.network.architecture import BIAS, Architecture, GroupSpec, Scope, ScopeKind
from lensjax.network.custom_reads import find_custom_reads
from lensjax.network.description import Connection
from lensjax.network.setting_schema import OPTIMIZER_SETTINGS, get_setting_spec
from lensjax.network.settings import Settings, SettingsResolver
from lensjax.utils.arrays import to_host
from lensjax.utils.types import AnyArray
from lensjax.utils.validation import is_traced, warn_user

_ANNEALING_SETTINGS = ("init_gain", "final_gain", "anneal_time")
# These are read only by the update of a link or gain that is not frozen.
_UPDATE_SETTINGS = (
    *(*OPTIMIZER_SETTINGS, "min_weight", "max_weight"),
    *("adaptive_gain_rate", "gain_decay"),
)
_FROZEN_REASON = "all that reads it is frozen. Give the value before freezing, or thaw first"


@dataclass(frozen=True)
class SettingUsage:
    """The readers of each setting. In an ensemble, an effect on any member counts.

    Attributes:
        connections: The declared projections if the model is yet to be initialized, or None.
    """

    architecture: Architecture
    settings: Settings
    connections: Mapping[str, Connection] | None = None

    def explain_no_effect(self, name: str, scopes: Collection[Scope]) -> str | None:
        """Return why a value of `name` in all of `scopes` has no effect, or None if it has one."""
        readers, overriding_scopes = [], []
        for reader in self._find_readers(name, scopes):
            if override := self._find_override(name, reader, scopes):
                overriding_scopes.append(override)
            else:
                readers.append(reader)
        if not readers and overriding_scopes:
            names = ", ".join(map(repr, dict.fromkeys(overriding_scopes)))
            return f"it is overridden in {names}. Give the value there"
        if not readers:
            return "nothing there reads it"
        if name in _UPDATE_SETTINGS and self._are_frozen(readers):
            return _FROZEN_REASON
        if name == "anneal_time" and _always_holds(
            self._resolve("init_gain") == self._resolve("final_gain")
        ):
            return "`init_gain` equals `final_gain`. Give them different values"
        return None

    def explain_unused_hyperparameter(self, name: str) -> str | None:
        """Like `explain_no_effect`, for a hyperparameter of the optimizer."""
        if name in OPTIMIZER_SETTINGS:
            return self.explain_no_effect(name, [None])
        return _FROZEN_REASON if self._are_frozen(self.architecture.projections_by_key) else None

    def warn_if_unused(self, name: str, scopes: Sequence[Scope]) -> None:
        if reason := self.explain_no_effect(name, scopes):
            location = self._format_scope(scopes[0]) if len(scopes) == 1 else f"any of {scopes}"
            warn_no_effect(name, location, reason)

    def _find_readers(self, name: str, scopes: Collection[Scope]) -> list[str]:
        """Return the groups and projections within `scopes` that read the setting."""
        architecture = self.architecture
        groups = [g for g in architecture.groups if None in scopes or g.name in scopes]
        readers = [group.name for group in groups if self._is_read_by_group(name, group, scopes)]
        if ScopeKind.PROJECTION in get_setting_spec(name).scopes:
            readers += [
                key
                for key, projection in architecture.projections_by_key.items()
                if (None in scopes or key in scopes or projection.target in scopes)
                and self._is_read_by_projection(name, key)
            ]
        return readers

    def _is_read_by_group(self, name: str, group: GroupSpec, scopes: Collection[Scope]) -> bool:
        is_adaptive = group.has("ADAPTIVE_GAIN")
        is_annealed = self.architecture.type.has_phases and not is_adaptive
        if group.name == BIAS:
            return False
        if name in ("frozen", "learning_rate", "momentum") and any(
            stage.trainable for stage in group.output_types
        ):
            return True
        if name in _ANNEALING_SETTINGS:
            return is_annealed and self._is_read_by_types("gain", group)
        if name == "gain" and is_annealed and group.name not in scopes:
            return False
        if name == "gain" and is_adaptive and self.connections is None:
            return group.has("SOFT_CLAMP")
        return self._is_read_by_types(name, group)

    def _is_read_by_types(self, name: str, group: GroupSpec) -> bool:
        is_read_by = get_setting_spec(name).is_read_by
        return is_read_by(group, self.architecture) or name in find_custom_reads(group)

    def _is_read_by_projection(self, name: str, key: str) -> bool:
        if name == "strength":
            return self.architecture.projections_by_key[key].pattern.reads_strength
        if name in ("rand_mean", "rand_range"):
            return self.connections is not None and self.connections[key].weights is None
        return True

    def _find_override(self, name: str, reader: str, scopes: Collection[Scope]) -> str | None:
        """Return the scope whose own value takes precedence over `scopes` for `reader`, if any."""
        name = "gain" if name in _ANNEALING_SETTINGS else name
        values = self.settings.table[name]
        has_scalars = ~np.isnan(np.asarray(values)) if not is_traced(values) else None
        for scope in self.architecture.list_inheritance_chain(reader):
            if scope in scopes:
                break
            index = self.architecture.scope_indices[scope]
            has_scalar = has_scalars is not None and has_scalars[..., index].all()
            array = self.settings.arrays.get((name, index), np.nan)
            if has_scalar or (not is_traced(array) and not np.isnan(np.asarray(array)).any()):
                return scope
        return None

    def _are_frozen(self, scopes: Collection[str]) -> bool:
        return all(_always_holds(self._resolve("frozen", scope) != 0) for scope in scopes)

    def _resolve(self, name: str, scope: Scope = None) -> AnyArray:
        """Resolve a setting on the host, which compiles nothing."""
        arrays = {key: to_host(x) for key, x in self.settings.arrays.items() if key[0] == name}
        settings = Settings({name: to_host(self.settings.table[name])}, arrays)
        return SettingsResolver(self.architecture, settings).get(name, scope)

    def _format_scope(self, scope: Scope) -> str:
        if projection := self.architecture.projections_by_key.get(scope or ""):
            return f"the {projection.pattern} projection {scope!r}"
        return "this network" if scope is None else f"group {scope!r}"


def warn_no_effect(name: str, location: str, reason: str = "nothing there reads it") -> None:
    warn_user(f"{name} has no effect in {location}: {reason}.")


def _always_holds(condition: AnyArray) -> bool:
    return not is_traced(condition) and bool(np.all(condition))
