"""A resolved and validated network description, from which models are initialized."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from jax import Array

from lensjax.network.architecture import (
    BIAS,
    Architecture,
    GroupSpec,
    Pattern,
    ProjectionSpec,
    Scope,
)
from lensjax.network.description import (
    Connection,
    CopyConnection,
    Group,
    SettingValue,
    connect,
    materialize_settings,
)
from lensjax.network.initializers import init_links_and_weights
from lensjax.network.model import Model, NetworkBase, build_params
from lensjax.network.setting_usage import SettingUsage, warn_no_effect
from lensjax.network.setting_validation import assign_setting, validate_setting_constraints
from lensjax.network.settings import Settings, SettingsResolver, build_default_settings
from lensjax.network.sources import assign_sources, resolve_output_range
from lensjax.network.type_resolution import resolve_types
from lensjax.outputs.pipeline import flatten_types
from lensjax.outputs.state import RANGE_FIELDS, GroupState, NoiseKind
from lensjax.utils.arrays import get_array_module, get_default_float
from lensjax.utils.tables import Table
from lensjax.utils.types import NetworkType, PyTree
from lensjax.utils.validation import (
    add_error_context,
    is_traced,
    match_option,
    materialize_iterators,
    validate_count,
    validate_key,
    validate_names,
    warn_user,
)

type SettingValues = Mapping[str, SettingValue]

_STATIC_SETTINGS = ("noise", "num_columns", "periodic_boundary")
_STRUCTURE_PARAMETERS = (
    "type",
    "intervals",
    "ticks_per_interval",
    "backprop_ticks",
    "lens_compatible",
    "group_crit_required",
)
_ONE_TO_ONE_DEFAULTS = frozendict(frozen=True, rand_mean=1.0, rand_range=0.0)


class Network(NetworkBase):
    """A validated description of groups, the projections between them, and settings.

    A group named "bias", of one unit with output 1, is added and connected to each BIASED group.

    Args:
        groups: The groups, in the order in which they are updated.
        projections: The results of `connect`, `elman_connect` and `copy_connect`.
        type: "STANDARD", "SRBPTT", "CONTINUOUS" or "BOLTZMANN".
        intervals: The maximum duration of an example.
        ticks_per_interval: The number of ticks in one interval.
        backprop_ticks: In a STANDARD network, how many ticks each error is propagated through.
        lens_compatible: Whether to reproduce four behaviors of the LENS 2.63 program that published
            results depend on, such as the delayed derivative of its integrators.
        group_crit_required: Whether an example ends after the first event at whose end the groups
            are not at criterion, in training and in testing.
        **settings: LENS's settings in snake case, such as `gain` or `rand_range`. Groups and
            projections inherit them.

    Attributes:
        groups: The declared groups, without the bias.
        projections: The declared connections, each with a `source` and a `target`.

    Examples:
        >>> network = lj.Network(
        ...     groups=[lj.Group("input", 2, "INPUT"), lj.Group("output", 1, "OUTPUT")],
        ...     projections=[lj.connect("input", "output")],
        ... )
        >>> network.group_sizes
        {'bias': 1, 'input': 2, 'output': 1}
    """

    def __init__(
        self,
        groups: Iterable[Group],
        projections: Iterable[object] = (),
        *,
        type: str = "STANDARD",
        intervals: int = 1,
        ticks_per_interval: int = 1,
        backprop_ticks: int = 1,
        lens_compatible: bool = False,
        group_crit_required: bool = False,
        **settings: SettingValue,
    ) -> None:
        network_type = match_option("network type", type, NetworkType)
        self.groups, self._declared_settings = tuple(groups), materialize_settings(settings)
        groups, settings = _add_bias_group(list(self.groups)), dict(self._declared_settings)
        connections, copy_connections = _split_connections(projections, groups)
        self.projections: tuple[Connection | CopyConnection, ...] = (
            *connections,
            *copy_connections,
        )
        static_settings = {
            name: settings.pop(name) for name in _STATIC_SETTINGS if name in settings
        }
        specs, group_settings = _resolve_groups(
            groups, copy_connections, network_type, static_settings, bool(lens_compatible)
        )
        bias_connections = connect(BIAS, [spec.name for spec in specs if spec.has("BIASED")])
        self._connections = _assign_keys([*bias_connections, *connections])
        self.architecture = Architecture(
            type=network_type,
            intervals=validate_count("`intervals`", intervals),
            ticks_per_interval=validate_count("`ticks_per_interval`", ticks_per_interval),
            backprop_ticks=validate_count("`backprop_ticks`", backprop_ticks),
            lens_compatible=bool(lens_compatible),
            group_crit_required=bool(group_crit_required),
            groups=specs,
            projections=tuple(
                ProjectionSpec(key, link.source, link.target, link.pattern, link.name)
                for key, link in self._connections.items()
            ),
        )
        projection_settings = {
            key: _get_projection_settings(connection)
            for key, connection in self._connections.items()
        }
        self.settings = _build_settings(
            self.architecture, settings, group_settings | projection_settings
        )
        _validate_connection_shapes(self.architecture, self._connections)
        _validate_boltzmann_options(self.architecture)
        _warn_of_unused_structure(self.architecture, static_settings, groups)
        _warn_of_unused_settings(self, settings, groups)

    def init(self, key: Array) -> Model:
        """Draw random links and weights.

        Args:
            key: A PRNG key. The same key gives the same model.

        Returns:
            A single model.

        Examples:
            >>> network = lj.Network([lj.Group("output", 2, "OUTPUT")], rand_mean=1, rand_range=0)
            >>> network.init(jax.random.key(0)).weights["bias->output"].tolist()
            [[1.0, 1.0]]
        """
        model = init_model(self, self.settings, validate_key(key))
        return model if is_traced(key) else jax.device_put(model)  # Concrete settings stay so.

    def replace(self, **changes: PyTree) -> Network:
        """Return a network with some of the constructor's arguments replaced.

        `transfer_state` moves a model or a run to the result.

        Args:
            **changes: New arguments, such as `ticks_per_interval`, `gain`, `groups` or
                `projections`. None restores a setting's default. If only `groups` is given, the
                projections from and to removed groups are removed too.

        Returns:
            The new network, which is validated like any other.

        Examples:
            >>> network = lj.Network([lj.Group("a", 2)])
            >>> network.replace(groups=[*network.groups, lj.Group("b", 3)], intervals=4).group_sizes
            {'bias': 1, 'a': 2, 'b': 3}
        """
        groups = list(changes.pop("groups", self.groups))
        names = {group.name for group in _add_bias_group(groups)}
        projections = [p for p in self.projections if {p.source, p.target} <= names]
        structure = {name: getattr(self.architecture, name) for name in _STRUCTURE_PARAMETERS}
        arguments: dict[str, PyTree] = {"projections": projections, **structure}
        arguments |= self._declared_settings | changes
        for name in _STATIC_SETTINGS:
            if arguments.get(name) is None:
                arguments.pop(name, None)
        return Network(groups, **arguments)

    def _build_table(self) -> Table:
        return self.architecture.build_table("Network")


def init_model(network: Network, settings: Settings, key: Array) -> Model:
    """Like `network.init`, but with other settings. Concrete arrays stay on the host."""
    architecture = network.architecture
    links, weights = init_links_and_weights(architecture, settings, network._connections, key)
    resolver = SettingsResolver(architecture, settings)
    gains = {
        name: get_array_module(settings).broadcast_to(resolver.get("gain", name), (size,))
        for name, size in architecture.get_group_sizes("ADAPTIVE_GAIN").items()
    }
    trained_settings = {
        key: resolver.get(*location) for key, location in architecture.trainable_settings.items()
    }
    return Model(
        params=build_params(weights, gains, trained_settings),
        links=links,
        alive={},
        settings=settings,
        total_updates=np.zeros((), np.int32),
        seed=np.zeros((), np.int32),
        swept={},
        architecture=architecture,
    )


def get_connections(network: Network) -> Mapping[str, Connection]:
    """Return the declaration of each projection by key, including those from the bias."""
    return network._connections


def build_setting_usage(network: Network, settings: Settings) -> SettingUsage:
    """Return the analysis for models that `init_model` is yet to initialize with `settings`."""
    return SettingUsage(network.architecture, settings, network._connections)


def _add_bias_group(groups: Sequence[Group]) -> list[Group]:
    if not groups or not all(isinstance(group, Group) for group in groups):
        raise ValueError(f"`groups` must be a list of at least one lj.Group, got {groups!r}.")
    names = {BIAS}
    for group in groups:
        if group.name in names:
            reason = " (every network has a bias group)" if group.name == BIAS else ""
            raise ValueError(f"Two groups are named {group.name!r}{reason}. Rename one.")
        names.add(group.name)
    return [Group(BIAS, 1, "BIAS_CLAMP -BIASED -DOT_PRODUCT -IN_BOLTZ -OUT_INTEGR"), *groups]


def _split_connections(
    projections: Iterable[object], groups: Sequence[Group]
) -> tuple[list[Connection], list[CopyConnection]]:
    group_names = [group.name for group in groups]
    connections, copy_connections = [], []
    for connection in flatten_types(materialize_iterators([projections])):
        if not isinstance(connection, Connection | CopyConnection):
            raise TypeError(
                "`projections` must come from connect, elman_connect or copy_connect, got "
                f"{connection!r}."
            )
        validate_names("group", [connection.source, connection.target], group_names)
        if isinstance(connection, CopyConnection):
            copy_connections.append(connection)
        elif connection.target == BIAS:
            raise ValueError("No projection can lead to the bias group.")
        elif connection.name in group_names:
            raise ValueError(
                f"{connection.name!r} names both a group and a projection. Rename one."
            )
        else:
            connections.append(connection)
    return connections, copy_connections


def _resolve_groups(
    groups: Sequence[Group],
    copy_connections: Sequence[CopyConnection],
    network_type: NetworkType,
    static_settings: SettingValues,
    lens_compatible: bool,
) -> tuple[tuple[GroupSpec, ...], dict[str, SettingValues]]:
    """Return the groups' specs, and their settings with the output ranges added."""
    group_sizes, specs = {group.name: group.size for group in groups}, {}
    for group in groups:
        with add_error_context("Group", group.name):
            spec = resolve_types(group, network_type, lens_compatible)
            specs[group.name] = assign_sources(spec, copy_connections, group_sizes)
    declared_settings = {group.name: group.settings for group in groups}
    group_settings: dict[str, SettingValues] = {}
    for name, spec in specs.items():
        output_range = resolve_output_range(name, specs, declared_settings)._asdict()
        overrides = {k: v for k, v in declared_settings[name].items() if k in _STATIC_SETTINGS}
        with add_error_context("Group", name):
            state = GroupState().replace(**{**static_settings, **overrides, **output_range})
            _validate_output_types(spec, state)
        group_settings[name] = declared_settings[name] | output_range
        specs[name] = copy.replace(
            spec,
            has_min=state.min_output is not None,
            has_max=state.max_output is not None,
            noise=NoiseKind(state.noise),
            num_columns=state.num_columns,
            periodic_boundary=state.periodic_boundary,
        )
    return tuple(specs.values()), group_settings


def _validate_output_types(spec: GroupSpec, state: GroupState) -> None:
    """Trace the types, so that a missing bound or grid, or a wrong shape, raises an error now."""

    def apply_stages(x: Array) -> None:
        complete_state = state.replace(source=x, key=jax.random.key(0), alive=True)
        for stage in spec.output_types:
            stage.apply(complete_state.replace(extras=dict(stage.settings)), x)

    if spec.has("KOHONEN", "OUT_CROPPED", "OUT_WINNER") or spec.has_custom_types:
        jax.eval_shape(apply_stages, jax.ShapeDtypeStruct((spec.size,), get_default_float()))


def _assign_keys(connections: Sequence[Connection]) -> dict[str, Connection]:
    connections_by_key: dict[str, Connection] = {}
    for connection in connections:
        key = base_key = f"{connection.source}->{connection.target}"
        if connection.source == BIAS and key in connections_by_key:
            raise ValueError(
                f"Group {connection.target!r} has a bias already. To connect it explicitly, add "
                "-BIASED."
            )
        occurrence = 1
        while key in connections_by_key:
            occurrence += 1
            key = f"{base_key}#{occurrence}"
        connections_by_key[key] = connection
    return connections_by_key


def _get_projection_settings(connection: Connection) -> SettingValues:
    if connection.pattern is Pattern.ONE_TO_ONE:
        return {**_ONE_TO_ONE_DEFAULTS, **connection.settings}
    return connection.settings


def _build_settings(
    architecture: Architecture,
    network_values: SettingValues,
    values_by_scope: Mapping[str, SettingValues],
) -> Settings:
    settings = build_default_settings(architecture)
    valid_names = [*settings.table, *_STATIC_SETTINGS, *_STRUCTURE_PARAMETERS]
    validate_names("setting", network_values, valid_names)
    for name, value in network_values.items():
        settings = assign_setting(architecture, settings, name, None, value)
    for scope, values in values_by_scope.items():
        is_group = scope in architecture.groups_by_name
        static_names = _STATIC_SETTINGS if is_group else ()
        with add_error_context("Group" if is_group else "Projection", scope):
            validate_names("setting", values, [*settings.table, *static_names])
            for name, value in values.items():
                if name not in static_names and value is not None:
                    settings = assign_setting(architecture, settings, name, scope, value)
    validate_setting_constraints(architecture, settings)
    unchanged = {name: np.zeros(len(architecture.scopes), bool) for name in settings.table}
    return settings.replace_change_flags(unchanged)


def _validate_connection_shapes(
    architecture: Architecture, connections: Mapping[str, Connection]
) -> None:
    for key, connection in connections.items():
        shape = architecture.get_projection_shape(architecture.projections_by_key[key])
        for parameter, values in (("mask", connection.mask), ("weights", connection.weights)):
            if values is not None and values.shape != shape:
                raise ValueError(
                    f"Projection {key!r}: `{parameter}` must be [sender, receiver], of shape "
                    f"{shape}, got {values.shape}."
                )


def _warn_of_unused_settings(
    network: Network, network_values: SettingValues, groups: Sequence[Group]
) -> None:
    usage = build_setting_usage(network, network.settings)
    declarations: list[tuple[Scope, SettingValues]] = [(None, network_values)]
    declarations += [(group.name, group.settings) for group in groups]
    declarations += [(key, link.settings) for key, link in network._connections.items()]
    for scope, values in declarations:
        for name, value in values.items():
            # A declared range also becomes the range of the groups that copy this one.
            if value is not None and name not in (*_STATIC_SETTINGS, *RANGE_FIELDS):
                usage.warn_if_unused(name, [scope])


def _warn_of_unused_structure(
    architecture: Architecture, static_settings: SettingValues, groups: Sequence[Group]
) -> None:
    def is_read(name: str, group: Group) -> bool:
        spec = architecture.get_group(group.name)
        return spec.has_custom_types or (spec.is_noisy if name == "noise" else spec.has("KOHONEN"))

    if architecture.backprop_ticks > 1 and not architecture.type.truncates_derivatives:
        warn_no_effect("backprop_ticks", f"a {architecture.type} network")
    for name in _STATIC_SETTINGS:
        inheritors = (group for group in groups if name not in group.settings)
        if name in static_settings and not any(is_read(name, group) for group in inheritors):
            warn_no_effect(name, "this network", "no group that reads it inherits it")
        for group in groups:
            if name in group.settings and not is_read(name, group):
                warn_no_effect(name, f"group {group.name!r}")
    for projection in architecture.projections:
        if not architecture.get_group(projection.target).link_input and projection.source != BIAS:
            warn_user(
                f"Projection {projection.key!r} has no effect: group {projection.target!r} has no "
                "input type that reads links, such as DOT_PRODUCT."
            )


def _validate_boltzmann_options(architecture: Architecture) -> None:
    if architecture.type.has_phases and architecture.group_crit_required:
        raise ValueError("`group_crit_required` does not apply to a BOLTZMANN network. Remove it.")
    if architecture.type.has_phases and architecture.trainable_settings:
        raise ValueError(
            f"A BOLTZMANN network has no derivative for {min(architecture.trainable_settings)!r}. "
            "Remove the setting from its type's `trainable`."
        )
