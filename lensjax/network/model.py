"""A network with weights: the pytree that is trained, evaluated and saved."""

import copy
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import jax
import numpy as np

from lensjax.network.architecture import Architecture, GroupSpec, Scope
from lensjax.network.description import SettingValue, materialize_settings
from lensjax.network.members import MemberIndex, select_member
from lensjax.network.setting_usage import SettingUsage
from lensjax.network.setting_validation import (
    assign_setting,
    validate_mutable,
    validate_setting_constraints,
)
from lensjax.network.settings import Settings, SettingsResolver, append_axes
from lensjax.utils.arrays import get_array_module, to_default_float, to_host
from lensjax.utils.tables import Table, Tabular
from lensjax.utils.types import AnyArray, Names, PyTree
from lensjax.utils.validation import is_traced, list_names, materialize_iterators, validate_names


class Params(TypedDict):
    """The trainable arrays of a model."""

    weights: dict[str, AnyArray]
    gains: dict[str, AnyArray]
    settings: NotRequired[dict[str, AnyArray]]


def build_params(
    weights: dict[str, AnyArray], gains: dict[str, AnyArray], settings: dict[str, AnyArray]
) -> Params:
    """Return `Params`, which have "settings" only if the network has trainable ones."""
    params = Params(weights=weights, gains=gains)
    return params | {"settings": settings} if settings else params


class NetworkBase(Tabular):
    """The queries that a `Network` and a `Model` share."""

    architecture: Architecture
    settings: Settings

    @property
    def input_sizes(self) -> dict[str, int]:
        """The size of each INPUT group."""
        return self.architecture.get_group_sizes("INPUT")

    @property
    def target_sizes(self) -> dict[str, int]:
        """The size of each OUTPUT group."""
        return self.architecture.get_group_sizes("OUTPUT")

    @property
    def group_sizes(self) -> dict[str, int]:
        """The size of each group, including the bias."""
        return self.architecture.get_group_sizes()

    def group(self, name: str) -> GroupSpec:
        """Return a group with its default types added.

        Args:
            name: The group's name.

        Returns:
            A description whose `types` lists the names of all the group's types.

        Examples:
            >>> lj.Network([lj.Group("input", 2, "INPUT")]).group("input").types
            ('INPUT', 'RESET_ON_EXAMPLE', 'HARD_CLAMP')
        """
        return self.architecture.get_group(name)

    def get(self, setting: str, where: str | None = None) -> AnyArray:
        """Return the value of a numeric setting, after inheritance.

        Args:
            setting: The setting's name, such as "gain".
            where: One group or projection, or None for the network.

        Returns:
            A scalar, or one value for each unit or link. An ensemble adds a leading member axis.
            NaN means that the setting has no value there.

        Examples:
            >>> float(lj.Network([lj.Group("hidden", 2)], gain=2).get("gain", "hidden"))
            2.0
        """
        validate_names("setting", [setting], self.settings.table)
        scopes = [None] if where is None else self.architecture.expand_scopes(where)
        if len(scopes) > 1:
            raise ValueError(f"`where` must select one scope, but {where!r} selects {scopes}.")
        return self._get_setting(setting, scopes[0])

    def _get_setting(self, name: str, scope: Scope) -> AnyArray:
        return SettingsResolver(self.architecture, self.settings).get(name, scope)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(NetworkBase):
    """A network with weights, as an immutable pytree. `Network.init` and `ensemble` build one.

    In an ensemble, every array has a leading member axis.

    Attributes:
        params: The trainable arrays. `params["weights"]["a->b"]` is `[sender, receiver]`, and
            `params["gains"][group]` is `[unit]` for each ADAPTIVE_GAIN group. Trainable custom
            settings are in `params["settings"]["group.name"]`.
        links: For each projection, `[sender, receiver]`, true where a link exists.
        alive: For each lesioned group, `[unit]`, false for the removed units.
        settings: The numeric settings. Use `get` and `set`.
        total_updates: How many updates the weights have had.
        seed: The seed of each member, which selects its random streams. It is 0 for one model.
        swept: Each member's value of each swept setting.
        architecture: The static structure.

    Examples:
        >>> model = lj.Network([lj.Group("output", 3, "OUTPUT")]).init(jax.random.key(0))
        >>> model.weights["bias->output"].shape
        (1, 3)
    """

    params: Params
    links: dict[str, AnyArray]
    alive: dict[str, AnyArray]
    settings: Settings
    total_updates: AnyArray
    seed: AnyArray
    swept: dict[str, AnyArray]
    architecture: Architecture = jax.tree.static()

    @property
    def weights(self) -> dict[str, AnyArray]:
        """Each projection's weights, `[sender, receiver]`."""
        return self.params["weights"]

    @property
    def trainable(self) -> Params:
        """Like `params`, and true where training may change a value."""
        return build_params(
            find_trainable_links(self), find_trainable_gains(self), find_trainable_settings(self)
        )

    @property
    def members(self) -> int | None:
        """The size of an ensemble, or None for a single model."""
        return len(self.seed) if np.ndim(self.seed) else None

    def replace(self, **changes: PyTree) -> Model:
        """Return a copy with some fields replaced.

        Args:
            **changes: New values of fields, such as `params`. `weights` takes a dict, and
                replaces only the projections in it. An absent link's weight must be 0.

        Returns:
            The new model.

        Examples:
            >>> model = lj.Network([lj.Group("output", 2, "OUTPUT")]).init(jax.random.key(0))
            >>> model.replace(weights={"bias->output": [[1, 2]]}).weights["bias->output"].tolist()
            [[1.0, 2.0]]
        """
        weights = changes.pop("weights", {})
        model = copy.replace(self, **changes)
        if isinstance(changes.get("params"), dict):
            _validate_params(model, "params", model.params)
        if not weights:
            return model
        weights = {key: to_default_float(materialize_iterators(w)) for key, w in weights.items()}
        _validate_params(model, "weights", {"weights": weights, "gains": {}})
        return copy.replace(model, params=model.params | {"weights": model.weights | weights})

    def set(self, where: Names | None = None, /, **values: SettingValue) -> Model:
        """Return a copy with some numeric settings changed. This causes no compilation.

        A value that nothing would read causes a warning.

        Args:
            where: Groups, projections or `select_links`, or None for the network.
            **values: The new values. None restores the inherited value.

        Returns:
            The new model.

        Examples:
            >>> model = lj.Network([lj.Group("hidden", 2)], gain=2).init(jax.random.key(0))
            >>> float(model.set("hidden", gain=3).get("gain", "hidden"))
            3.0
        """
        architecture, settings = self.architecture, self.settings
        values = materialize_settings(values)
        selections: list[Mapping[Scope, np.ndarray | None]] = [{None: None}]
        if where is not None:
            selections = [
                dict(architecture.expand_scope_masks(x).items()) for x in list_names(where)
            ]
        for scope, unit_mask in itertools.chain(*(masks.items() for masks in selections)):
            for name, value in values.items():
                validate_mutable(architecture, name, scope)
                settings = assign_setting(architecture, settings, name, scope, value, unit_mask)
        validate_setting_constraints(architecture, settings)
        for scopes, (name, value) in itertools.product(selections, values.items()):
            if value is not None:
                SettingUsage(architecture, settings).warn_if_unused(name, list(scopes))
        targets = itertools.product(values, itertools.chain(*selections))
        return replace_settings(self, settings, targets)

    def member(self, index: MemberIndex) -> Model:
        """Return one member of an ensemble, or several.

        Args:
            index: A position on the member axis, a list of them, or a Boolean `[member]` mask.

        Returns:
            A single model, which keeps its seed and has no `swept` labels. A list or a mask
            gives an ensemble, which keeps both.

        Examples:
            >>> network = lj.Network([lj.Group("hidden", 2)])
            >>> int(lj.ensemble(network, jax.random.key(0), seeds=[5, 8]).member(1).seed)
            8
        """
        model = select_member(self, self.members, index)
        return model if model.members else model.replace(swept={})

    def _get_setting(self, name: str, scope: Scope) -> AnyArray:
        trained_values = self.params.get("settings", {}).get(f"{scope}.{name}")
        return super()._get_setting(name, scope) if trained_values is None else trained_values

    def _build_table(self) -> Table:
        if not all(map(_is_concrete, [self.seed, *self.links.values()])):
            return self.architecture.build_table("Model")
        link_counts = sum(np.asarray(mask).sum((-2, -1)) for mask in self.links.values())
        kind = "Model" if self.members is None else f"Ensemble of {self.members} models"
        suffix = " on average" if np.ptp(link_counts) else ""
        title = f"{kind} with {round(np.mean(link_counts)):,} links{suffix}"
        return self.architecture.build_table(title)


def replace_settings(
    model: Model, settings: Settings, targets: Iterable[tuple[str, Scope]]
) -> Model:
    """Return the model with `settings`. A trained setting restarts if one of `targets` sets it."""
    architecture, targets = model.architecture, set(targets)
    resolver = SettingsResolver(architecture, settings)
    trained, xp = dict(model.params.get("settings", {})), get_array_module(settings, model.params)
    for key, (name, group) in architecture.trainable_settings.items():
        is_scalar = (name, group) not in settings.get_array_scopes(architecture)
        if (name, group) in targets:
            trained[key] = resolver.get(name, group)
        elif (name, None) in targets and is_scalar:
            is_inherited = xp.isnan(settings.table[name][..., architecture.scope_indices[group]])
            trained[key] = xp.where(is_inherited, resolver.get(name, group), trained[key])
    params = build_params(model.weights, model.params["gains"], trained)
    return copy.replace(model, settings=settings, params=params)


def find_trainable_links(model: Model) -> dict[str, AnyArray]:
    """Return the links that exist, are not frozen, and lead to a unit that is not lesioned."""
    resolver, trainable = SettingsResolver(model.architecture, model.settings), {}
    for key, projection in model.architecture.projections_by_key.items():
        links = model.links[key]
        trainable[key] = links & append_axes(resolver.get("frozen", key) == 0, links.ndim)
        if projection.target in model.alive:
            trainable[key] &= model.alive[projection.target][..., None, :]
    return trainable


def find_trainable_gains(model: Model) -> dict[str, AnyArray]:
    """Return, for each ADAPTIVE_GAIN group, the units that are neither frozen nor lesioned."""
    resolver = SettingsResolver(model.architecture, model.settings)
    return {
        name: (resolver.get("frozen", name) == 0)[..., None]
        & model.alive.get(name, np.ones((*np.shape(model.seed), size), bool))
        for name, size in model.architecture.get_group_sizes("ADAPTIVE_GAIN").items()
    }


def find_trainable_settings(model: Model) -> dict[str, AnyArray]:
    """Return, for each trainable custom setting, where its group is not frozen."""
    resolver, masks = SettingsResolver(model.architecture, model.settings), {}
    for key, (name, group) in model.architecture.trainable_settings.items():
        is_thawed, shape = resolver.get("frozen", group) == 0, resolver.get(name, group).shape
        is_thawed = is_thawed[..., None] if is_thawed.ndim < len(shape) else is_thawed
        masks[key] = get_array_module(is_thawed).broadcast_to(is_thawed, shape)
    return masks


def validate_distinct_members(model: Model) -> None:
    """Reject members that would get the same random draws under the same labels."""
    labels = [model.seed, *model.swept.values()]
    if np.ndim(model.seed) != 1 or is_traced(labels):
        return
    first_indices: dict[tuple[float, ...], int] = {}
    for index, label in enumerate(zip(*(to_host(x).tolist() for x in labels), strict=True)):
        if (first_index := first_indices.setdefault(label, index)) != index:
            raise ValueError(
                f"Members {first_index} and {index} have the same `seed` ({label[0]}) and swept "
                "values, so their random draws would be identical. Give them distinct seeds: "
                f"models.replace(seed=jnp.arange({model.members})), or use lj.stack_models."
            )


def _validate_params(model: Model, parameter: str, params: Params) -> None:
    """Reject arrays that do not fit `model`. Other leaves, such as `vmap` axes, are accepted."""
    architecture, member_shape = model.architecture, np.shape(model.seed)
    gain_sizes = architecture.get_group_sizes("ADAPTIVE_GAIN")
    validate_names("projection", params["weights"], architecture.projections_by_key)
    validate_names("ADAPTIVE_GAIN group", params["gains"], gain_sizes)
    if (
        parameter == "params"
        and params.get("settings", {}).keys() != architecture.trainable_settings.keys()
    ):
        raise ValueError(
            f'`params["settings"]` must have the keys {list(architecture.trainable_settings)}, '
            f"got {list(params.get('settings', {}))}."
        )
    for name, values in (params["weights"] | params["gains"]).items():
        if not isinstance(values, jax.Array | np.ndarray):
            continue
        projection = architecture.projections_by_key.get(name)
        shape = architecture.get_projection_shape(projection) if projection else (gain_sizes[name],)
        if values.shape != member_shape + shape:
            remedy = " An ensemble's arrays have a leading member axis." if member_shape else ""
            raise ValueError(
                f"`{parameter}`: the shape of {name!r} must be {member_shape + shape}, got "
                f"{values.shape}.{remedy}"
            )
        if projection and _is_concrete(values) and _is_concrete(model.links[name]):
            _validate_absent_links(parameter, name, values, np.asarray(model.links[name]))


def _validate_absent_links(parameter: str, key: str, weights: AnyArray, links: np.ndarray) -> None:
    """NaN is accepted, because it marks an absent link in `connect`."""
    if not links.all() and (is_ignored := (np.abs(np.asarray(weights)) > 0) & ~links).any():
        index = tuple(np.argwhere(is_ignored)[0].tolist())
        raise ValueError(
            f"`{parameter}` gives the absent link {index} of {key!r} the weight "
            f"{np.asarray(weights)[index]:g}, which would be ignored. Multiply the matrix by "
            f"model.links[{key!r}], or declare the link in `connect`."
        )


def _is_concrete(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not is_traced(leaf)
