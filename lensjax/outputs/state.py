"""`GroupState`: the values that an output type can read in addition to its input."""

import dataclasses
import operator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from lensjax.utils.arrays import to_default_float
from lensjax.utils.types import PyTree
from lensjax.utils.validation import (
    is_traced,
    match_option,
    validate_count,
    validate_key,
    validate_names,
)

type StageValues = ArrayLike | tuple[ArrayLike, ...]
"""One array, or a tuple with one array for each pipeline stage that reads the field."""

RANGE_FIELDS = ("min_output", "max_output", "init_output")
_NUMERIC_FIELDS = (
    "gain",
    "ternary_shift",
    "clamp_strength",
    "dt",
    "noise_range",
    "neighborhood",
    *RANGE_FIELDS,
)
_PATTERN_FIELDS = ("external_input", "target", "source", "previous")
_BOOLEAN_FIELDS = ("in_grace_period", "alive")


class NoiseKind(StrEnum):
    """The distribution of a sample `r`, and whether a value `v` becomes `v + r` or `v (1 + r)`.

    Examples:
        >>> NoiseKind("additive_uniform").is_additive
        True
    """

    ADDITIVE_GAUSSIAN = "additive_gaussian"
    MULTIPLICATIVE_GAUSSIAN = "multiplicative_gaussian"
    ADDITIVE_UNIFORM = "additive_uniform"
    MULTIPLICATIVE_UNIFORM = "multiplicative_uniform"

    @property
    def is_additive(self) -> bool:
        """Whether the noise is additive rather than multiplicative."""
        return self in (NoiseKind.ADDITIVE_GAUSSIAN, NoiseKind.ADDITIVE_UNIFORM)

    @property
    def is_gaussian(self) -> bool:
        """Whether the distribution is Gaussian rather than uniform."""
        return self in (NoiseKind.ADDITIVE_GAUSSIAN, NoiseKind.MULTIPLICATIVE_GAUSSIAN)


@dataclass(frozen=True, kw_only=True)
class GroupState:
    """A group's settings and signals on one tick, as an immutable pytree with LENS's defaults.

    A numeric field is a scalar or an array that broadcasts to the input `[..., unit]`. The last
    four fields are static, so changing one of them causes a compilation.

    Args:
        gain: The factor of the input in LOGISTIC, TERNARY, TANH, GAUSSIAN and OUT_BOLTZ.
        ternary_shift: The distance of TERNARY's two steps from 0.
        clamp_strength: The weight of the external input in WEAK_CLAMP.
        dt: The step size of OUT_INTEGR, OUT_BOLTZ and INTERACT_INTEGR.
        min_output: The lower bound of the output range. None selects the output types' default.
        max_output: The upper bound of the output range. None selects the output types' default.
        init_output: The output before the first tick. None selects the output types' default.
        external_input: The values that the clamps read. NaN marks an absent value.
        target: The values that OUT_BOLTZ reads in the grace period. NaN marks an absent value.
        in_grace_period: Whether OUT_BOLTZ clamps to `target`.
        source: Another group's values, or a tuple of them if several stages read a source.
        previous: The stage's output on the previous tick, or a tuple of them if several stages
            have a memory. None selects `init_output`.
        key: The PRNG key of the noise.
        noise_range: The standard deviation of Gaussian noise, or the half-width of uniform noise.
        neighborhood: The maximum squared grid distance within KOHONEN's neighborhood.
        alive: A Boolean mask that is false for lesioned units. None means that all are alive.
        extras: The settings of custom output types, by name.
        noise: A `NoiseKind` or its string value.
        num_columns: The width of KOHONEN's grid.
        periodic_boundary: Whether both axes of KOHONEN's grid wrap around.
        size: The number of units that the input must have. None accepts any number.

    Examples:
        >>> float(lj.GroupState(gain=2).gain)
        2.0
    """

    gain: ArrayLike = 1.0
    ternary_shift: ArrayLike = 5.0
    clamp_strength: ArrayLike = 0.5
    dt: ArrayLike = 1.0
    min_output: ArrayLike | None = None
    max_output: ArrayLike | None = None
    init_output: ArrayLike | None = None
    external_input: ArrayLike | None = None
    target: ArrayLike | None = None
    in_grace_period: ArrayLike = False
    source: StageValues | None = None
    previous: StageValues | None = None
    key: Array | None = None
    noise_range: ArrayLike = 0.1
    neighborhood: ArrayLike = 4.0
    alive: ArrayLike | None = None
    extras: dict[str, ArrayLike] = field(default_factory=dict)
    noise: NoiseKind | str = NoiseKind.ADDITIVE_GAUSSIAN
    num_columns: int | None = None
    periodic_boundary: bool = False
    size: int | None = None

    def __new__(cls, **fields: object) -> Self:
        validate_names("setting", fields, FIELD_NAMES)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        vars(self).update(_normalize_fields(self))
        validate_range(self.min_output, self.max_output)

    def replace(self, **changes: PyTree) -> GroupState:
        """Return a copy in which some fields have new values.

        Args:
            **changes: The new values, by the name of a field or of a setting in `extras`.

        Returns:
            A validated `GroupState`.

        Examples:
            >>> state = lj.GroupState(extras={"elbow": 1}).replace(gain=3, elbow=2)
            >>> float(state.gain), float(state.extras["elbow"])
            (3.0, 2.0)
        """
        validate_names("setting", changes, [*FIELD_NAMES, *self.extras])
        changed_extras = {name: changes.pop(name) for name in self.extras if name in changes}
        extras = changes.pop("extras", self.extras)
        return dataclasses.replace(self, **changes, extras={**extras, **changed_extras})

    __replace__ = replace

    def replace_unchecked(self, **changes: PyTree) -> GroupState:
        """Like `replace`, but without converting or validating, for values that already were."""
        return _build_unchecked(vars(self) | changes)

    def split(self, count: int) -> GroupState:
        """Stack copies of the state with independent keys, for use with `jax.vmap`.

        Args:
            count: The number of copies.

        Returns:
            A `GroupState` whose leaves have shape `[count, ...]`.

        Examples:
            >>> states = lj.GroupState(key=jax.random.key(0)).split(4)
            >>> states.gain.shape, states.key.shape
            ((4,), (4,))
        """
        states = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))),
            self.replace_unchecked(key=None),
        )
        keys = None if self.key is None else jax.random.split(self.key, count)
        return states.replace_unchecked(key=keys)


FIELD_NAMES = tuple(state_field.name for state_field in dataclasses.fields(GroupState))
_STATIC_FIELDS = ("noise", "num_columns", "periodic_boundary", "size")
_DATA_FIELDS = tuple(name for name in FIELD_NAMES if name not in _STATIC_FIELDS)
_get_data, _get_static = operator.attrgetter(*_DATA_FIELDS), operator.attrgetter(*_STATIC_FIELDS)


def _build_unchecked(fields: PyTree) -> GroupState:
    state = object.__new__(GroupState)
    vars(state).update(fields)
    return state


# JAX unflattens with placeholder leaves, so unflattening must bypass the constructor's validation.
jax.tree_util.register_pytree_with_keys(
    GroupState,
    lambda state: (
        [(jax.tree_util.GetAttrKey(name), getattr(state, name)) for name in _DATA_FIELDS],
        _get_static(state),
    ),
    lambda static, data: _build_unchecked(
        zip(_DATA_FIELDS + _STATIC_FIELDS, (*data, *static), strict=True)
    ),
    lambda state: (_get_data(state), _get_static(state)),
)


def align_state(state: GroupState, x: Array) -> GroupState:
    """Cast and reshape every array field to match `x`, so that formulas need no conversions.

    Args:
        state: The state of one stage.
        x: The stage's input, `[..., unit]`.

    Returns:
        A state whose patterns and `alive` have the shape of `x`, and whose other arrays are
        scalars or have its rank. A missing `external_input` or `target` is NaN, and a missing
        `previous` is `init_output`.

    Examples:
        >>> align_state(lj.GroupState(init_output=0.5), jnp.zeros(2)).previous.tolist()
        [0.5, 0.5]
    """
    if x.ndim == 0 and state.size not in (None, 1):
        raise ValueError(f"The group has {state.size} units, but the input `x` is a scalar.")
    if x.ndim and state.size not in (None, x.shape[-1]):
        raise ValueError(
            f"The group has {state.size} units, but the input `x` has shape {x.shape}. "
            "The last axis must be the unit axis."
        )
    values = {
        "external_input": jnp.nan,
        "target": jnp.nan,
        "previous": state.init_output,
        **{name: value for name, value in vars(state).items() if value is not None},
    }
    fields: dict[str, PyTree] = {
        name: broadcast_field(name, values[name], x, bool if name in _BOOLEAN_FIELDS else x.dtype)
        for name in (*_NUMERIC_FIELDS, *_PATTERN_FIELDS, *_BOOLEAN_FIELDS)
        if name in values
    }
    for name in (*_PATTERN_FIELDS, "alive"):
        if name in fields:
            fields[name] = jnp.broadcast_to(fields[name], x.shape)
    extras: dict[str, ArrayLike] = {
        name: broadcast_field(name, value, x, x.dtype) for name, value in state.extras.items()
    }
    return state.replace_unchecked(**fields, extras=extras)


def broadcast_field(
    name: str, value: object, x: Array | jax.ShapeDtypeStruct, dtype: DTypeLike
) -> Array:
    """Convert `value` to an array that broadcasts to `x` without implicit rank promotion.

    Args:
        name: The field's name, for the error message.
        value: A scalar, an array or a nested list. It must broadcast to the shape of `x`.
        x: The input, `[..., unit]`.
        dtype: The dtype of the result.

    Returns:
        A scalar, or an array with the rank of `x`.

    Examples:
        >>> broadcast_field("gain", [1, 2], jnp.zeros((3, 2)), jnp.float32).shape
        (1, 2)
    """
    array = jnp.asarray(value, dtype)
    size_pairs = zip(array.shape[::-1], x.shape[::-1], strict=False)
    if array.ndim > x.ndim or any(size not in (1, input_size) for size, input_size in size_pairs):
        raise ValueError(
            f"`{name}` has shape {array.shape}, which does not broadcast to the input shape "
            f"{x.shape}. The last axis must be the unit axis."
        )
    return jax.lax.broadcast_to_rank(array, x.ndim) if array.ndim else array


def validate_range(min_output: ArrayLike | None, max_output: ArrayLike | None) -> None:
    """Raise `ValueError` unless `min_output < max_output` for every unit.

    Args:
        min_output: The lower bound. None and tracers are accepted without a comparison.
        max_output: The upper bound. None and tracers are accepted without a comparison.

    Examples:
        >>> validate_range(1, 0)
        Traceback (most recent call last):
        ValueError: `min_output` (1) must be less than `max_output` (0).
    """
    if min_output is None or max_output is None or is_traced((min_output, max_output)):
        return
    if not np.all(np.asarray(min_output) < np.asarray(max_output)):
        raise ValueError(
            f"`min_output` ({min_output}) must be less than `max_output` ({max_output})."
        )


def _normalize_fields(state: GroupState) -> dict[str, object]:
    """Validate the fields and convert them to canonical types, so that `jax.jit` compiles once."""
    fields: dict[str, object] = {
        name: to_default_float(value)
        for name in _NUMERIC_FIELDS
        if (value := getattr(state, name)) is not None
    }
    for name in _BOOLEAN_FIELDS:  # As floats, so that `jax.grad` accepts a whole state.
        if (value := getattr(state, name)) is not None:
            fields[name] = to_default_float(value)
    for name in ("external_input", "target"):
        if isinstance(value := getattr(state, name), list | tuple):
            fields[name] = jnp.asarray(value)
    if isinstance(state.key, int | np.integer):
        validate_key(state.key)
    fields["extras"] = {name: to_default_float(value) for name, value in state.extras.items()}
    fields["noise"] = match_option("noise", state.noise, NoiseKind)
    fields["periodic_boundary"] = bool(state.periodic_boundary)
    if state.num_columns is not None:
        fields["num_columns"] = validate_count("`num_columns`", state.num_columns)
    return fields
