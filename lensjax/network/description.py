"""Groups and connections as users declare them. `Network` resolves and validates them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lensjax.network.architecture import Pattern
from lensjax.outputs.pipeline import flatten_types
from lensjax.utils.types import Names, Signal
from lensjax.utils.validation import (
    list_names,
    match_option,
    materialize_iterators,
    validate_count,
)

type SettingValue = ArrayLike | None


class Group:
    """A named group of units.

    Args:
        name: Any text except "*", and without "->".
        size: The number of units.
        *types: LENS's type names in any letter case, output-type functions, pipelines and error
            types, in the order of application. A string may hold several names. `-NAME` removes
            a default type, and `+NAME` appends one after the defaults.
        **settings: Settings that override the network's, such as `gain` or `noise_range`.

    Examples:
        >>> lj.Group("hidden", 20, "LOGISTIC", lj.out_noise, noise_range=0.2)
        Group('hidden', 20, 'LOGISTIC out_noise')
    """

    def __init__(self, name: str, size: int, *types: object, **settings: SettingValue) -> None:
        self.name = _validate_name("group", name)
        self.size = validate_count(f"The size of group {name!r}", size)
        self.types = tuple(flatten_types(materialize_iterators(types)))
        self.settings = materialize_settings(settings)

    def __repr__(self) -> str:
        types = " ".join(getattr(type_, "__name__", str(type_)) for type_ in self.types)
        return f"Group({self.name!r}, {self.size}, {types!r})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Connection:
    """The declaration of one projection."""

    source: str
    target: str
    pattern: Pattern
    name: str | None
    settings: Mapping[str, SettingValue]
    mask: np.ndarray | None
    weights: np.ndarray | None


@dataclass(frozen=True)
class CopyConnection:
    """Group `target` reads a signal of group `source`. An Elman connection has no `signal`."""

    source: str
    target: str
    signal: Signal | None


def connect(
    source: Names,
    target: Names,
    pattern: str = "FULL",
    *,
    bidirectional: bool = False,
    name: str | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    **settings: SettingValue,
) -> tuple[Connection, ...]:
    """Declare a projection from each source group to each target group.

    Args:
        source: The name of the sending group, or several names.
        target: The name of the receiving group, or several names.
        pattern: Which links exist: "FULL", "RANDOM", "FIXED_IN", "FIXED_OUT", "FAIR", "FAN" or
            "ONE_TO_ONE". The `strength` setting is the density of the sparse patterns.
        bidirectional: Whether to add the reverse projections, with transposed arrays.
        name: A name that selects these projections in later calls.
        mask: `[sender, receiver]`, false for each link to omit.
        weights: The initial weights, `[sender, receiver]`, with NaN for an absent link.
        **settings: `strength`, `rand_mean`, `rand_range`, `frozen`, `learning_rate`, `momentum`,
            `weight_decay`, `min_weight` or `max_weight`.

    Returns:
        The declarations, for the `projections` argument of `Network`.

    Examples:
        >>> groups = [lj.Group("a", 2, "-BIASED"), lj.Group("b", 3, "-BIASED")]
        >>> network = lj.Network(groups, [lj.connect("a", "b", bidirectional=True)])
        >>> {key: w.shape for key, w in network.init(jax.random.key(0)).weights.items()}
        {'a->b': (2, 3), 'b->a': (3, 2)}
    """
    link_pattern = match_option("projection pattern", pattern, Pattern)
    mask, weights = materialize_iterators([mask, weights])
    settings = materialize_settings(settings)
    if name is not None:
        _validate_name("projection", name)
    if mask is not None and not np.isin(mask, (0, 1)).all():
        raise ValueError("`mask` must hold only True and False, or 1 and 0.")
    if weights is not None and np.isinf(np.array(weights, float)).any():
        raise ValueError("`weights` must be finite. Use NaN for an absent link.")

    def build_connection(sender: str, receiver: str, is_reversed: bool) -> Connection:
        def orient(values: ArrayLike) -> np.ndarray:
            return np.array(values).T if is_reversed else np.array(values)

        return Connection(
            source=sender,
            target=receiver,
            pattern=link_pattern,
            name=name,
            settings={
                setting: orient(value) if value is not None and np.ndim(value) else value
                for setting, value in settings.items()
            },
            mask=None if mask is None else orient(mask),
            weights=None if weights is None else orient(weights).astype(float),
        )

    senders, receivers, connections = list_names(source), list_names(target), []
    for sender in senders:
        for receiver in receivers:
            connections.append(build_connection(sender, receiver, is_reversed=False))
            if bidirectional and not (sender in receivers and receiver in senders):
                connections.append(build_connection(receiver, sender, is_reversed=True))
    return tuple(connections)


def elman_connect(source: str, context: str) -> CopyConnection:
    """Declare the source of a context group's next unconnected ELMAN_CLAMP.

    A custom output type that reads `state.source` is connected in the same way.

    Args:
        source: The group whose outputs are copied.
        context: The group that reads them. List it before `source` to read the previous tick.

    Returns:
        The declaration, for the `projections` argument of `Network`.

    Examples:
        >>> groups = [lj.Group("context", 3, "ELMAN"), lj.Group("hidden", 3, "TANH")]
        >>> network = lj.Network(groups, [lj.elman_connect("hidden", "context")])
        >>> float(network.get("min_output", "context"))
        -1.0
    """
    return CopyConnection(source, context, None)


def copy_connect(source: str, copier: str, field: str = "outputs") -> CopyConnection:
    """Declare the source of a group's next unconnected IN_COPY, OUT_COPY or TARGET_COPY.

    Args:
        source: The group that is read.
        copier: The group that reads it. Both must have the same size.
        field: "outputs", "inputs", "external_inputs" or "targets".

    Returns:
        The declaration, for the `projections` argument of `Network`.

    Examples:
        >>> groups = [lj.Group("input", 3, "INPUT"), lj.Group("copy", 3, "OUT_COPY")]
        >>> network = lj.Network(groups, [lj.copy_connect("input", "copy", "external_inputs")])
    """
    signals = [signal for signal in Signal if not signal.is_derivative]
    return CopyConnection(source, copier, match_option("field", field, signals))


def materialize_settings(values: Mapping[str, SettingValue]) -> dict[str, SettingValue]:
    """Convert iterators to lists, because a value may be read once for each of several scopes."""
    return {name: materialize_iterators(value) for name, value in values.items()}


def _validate_name(kind: str, name: str) -> str:
    if not isinstance(name, str) or name in ("", "*") or "->" in name:
        raise ValueError(
            f"A {kind}'s `name` must be text other than '*' and without '->', got {name!r}."
        )
    return name
