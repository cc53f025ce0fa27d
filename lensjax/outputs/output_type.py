"""`OutputType`, a formula with its metadata, and the decorators that create one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lensjax.outputs.state import FIELD_NAMES, RANGE_FIELDS, GroupState, align_state, validate_range
from lensjax.utils.arrays import mask_lesioned_units, to_float_array
from lensjax.utils.decorated_function import DecoratedFunction
from lensjax.utils.types import Names, PyTree
from lensjax.utils.validation import select_names, validate_names

type Formula = Callable[[GroupState, Array], Array]
"""A `(state, x) -> y` function that receives a state aligned with `x`."""

# The optional fields that a type can list in `needs`, and the remedy if one is missing.
_REMEDIES = frozendict(
    key="key=jax.random.key(0)",
    source="source=, the other group's values",
    num_columns="num_columns=, the width of the map's grid",
    min_output="min_output=",
    max_output="max_output=",
)
# These clamps set the range only of a group that has no bound.
_RANGE_PRESERVING_CLAMPS = ("HARD_CLAMP", "WEAK_CLAMP")


class OutputKind(StrEnum):
    """The role of an output type in a pipeline.

    A basic type maps the net input to an output, a clamping type sets or shifts the output with
    values from outside the group, and a modifying type transforms the output.

    Examples:
        >>> lj.logistic.kind == OutputKind.BASIC == "basic"
        True
    """

    BASIC = "basic"
    CLAMPING = "clamping"
    MODIFYING = "modifying"


class OutputRange(NamedTuple):
    """The bounds and the initial value of a group's outputs.

    Attributes:
        min_output: The lower bound, or None if there is none.
        max_output: The upper bound, or None if there is none.
        init_output: The output before the first tick.

    Examples:
        >>> lj.tanh.range
        OutputRange(min_output=-1.0, max_output=1.0, init_output=0.0)
    """

    min_output: ArrayLike | None = None
    max_output: ArrayLike | None = None
    init_output: ArrayLike = 0.0


UNIT_RANGE = OutputRange(min_output=0.0, max_output=1.0, init_output=0.5)


@dataclass(frozen=True, repr=False)
class OutputType(DecoratedFunction):
    """A hashable `(state, x) -> y` function with metadata. Create one with `output_type`.

    Attributes:
        formula: The function that computes the output.
        name: The name in messages, tables and files.
        kind: The role in a pipeline, or None if a custom type declares none.
        range: The default range, or a function of the group's size that returns it. None
            preserves the range of the preceding stages.
        settings: The default value of each custom setting.
        needs: The optional `GroupState` fields that `formula` requires.
        has_memory: Whether `formula` can read `state.previous`.
        is_elementwise: Whether each output depends only on its unit, so that several groups of
            this type can be concatenated.
        is_built_in: Whether lensjax defines the type.
        trainable: The names of the `settings` that training changes.

    Examples:
        >>> lj.out_noise.name, lj.out_noise.needs
        ('OUT_NOISE', ('key',))
    """

    formula: Formula
    name: str
    kind: OutputKind | None = None
    range: OutputRange | Callable[[int], OutputRange] | None = None
    settings: frozendict[str, float] = frozendict()
    needs: tuple[str, ...] = ()
    has_memory: bool = True
    is_elementwise: bool = False
    is_built_in: bool = False
    trainable: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<output type {self.name}>"

    def __call__(self, state: GroupState, x: ArrayLike) -> Array:
        """Compute the output with a compiled function.

        Args:
            state: The group's state. Missing range fields and settings get this type's defaults.
            x: The input, `[..., unit]`.

        Returns:
            The output, with the shape and the float dtype of `x`.

        Examples:
            >>> lj.linear(lj.GroupState(), [1, 2]).tolist()
            [1.0, 2.0]
        """
        validate_state(state, [self])
        return _apply_with_defaults(self, state, convert_sequence(x))

    def apply(self, state: GroupState, x: Array) -> Array:
        """Evaluate the formula, without compiling it or filling in defaults.

        Args:
            state: The stage's state, with its range and custom settings filled in.
            x: The floating-point input, `[..., unit]`.

        Returns:
            The output, with the shape and dtype of `x`. It is 0 for lesioned units.

        Examples:
            >>> state = lj.GroupState(init_output=0, alive=[True, False])
            >>> lj.linear.apply(state, jnp.ones(2)).tolist()
            [1.0, 0.0]
        """
        for field_name in self.needs:
            if getattr(state, field_name) is None:
                raise ValueError(
                    f"{self.name} requires `{field_name}`, got None. Pass {_REMEDIES[field_name]}."
                )
        state = align_state(state, x)
        y = jnp.asarray(self.formula(state, mask_lesioned_units(state.alive, x)))
        if y.shape != x.shape:
            raise ValueError(
                f"{self.name} must preserve the shape {x.shape} of `x`, got {y.shape}."
            )
        return mask_lesioned_units(state.alive, y.astype(x.dtype))

    def compute_range(self, input_range: OutputRange, size: int) -> OutputRange:
        """Compute a group's default range after this stage.

        Args:
            input_range: The range after the preceding stages.
            size: The number of units in the group.

        Returns:
            This type's range, or `input_range` if the type preserves it.

        Examples:
            >>> lj.soft_max.compute_range(OutputRange(), 4)
            OutputRange(min_output=0.0, max_output=1.0, init_output=0.25)
        """
        has_bound = input_range.min_output is not None or input_range.max_output is not None
        preserves_bounds = (
            self.kind == OutputKind.CLAMPING and self.name in _RANGE_PRESERVING_CLAMPS
        )
        if self.range is None or (has_bound and preserves_bounds):
            return input_range
        return self.range(size) if callable(self.range) else self.range


BUILT_IN_TYPES: dict[str, OutputType] = {}
"""LENS's 21 output types by name. `register_built_in` adds them."""


@overload
def output_type(
    formula: Formula,
    /,
    *,
    kind: OutputKind | str | None = None,
    min_output: float | None = None,
    max_output: float | None = None,
    init_output: float | None = None,
    settings: Mapping[str, float] | None = None,
    trainable: Names = (),
    needs: Names = (),
) -> OutputType: ...


@overload
def output_type(
    formula: None = None,
    /,
    *,
    kind: OutputKind | str | None = None,
    min_output: float | None = None,
    max_output: float | None = None,
    init_output: float | None = None,
    settings: Mapping[str, float] | None = None,
    trainable: Names = (),
    needs: Names = (),
) -> Callable[[Formula], OutputType]: ...


def output_type(
    formula: Formula | None = None,
    /,
    *,
    kind: OutputKind | str | None = None,
    min_output: float | None = None,
    max_output: float | None = None,
    init_output: float | None = None,
    settings: Mapping[str, float] | None = None,
    trainable: Names = (),
    needs: Names = (),
) -> OutputType | Callable[[Formula], OutputType]:
    """Create an output type from a custom `(state, x) -> y` function.

    The function reads its previous output from `state.previous`, and its settings from
    `state.extras`. It is traced on four units to detect whether it requires `state.key` or
    `state.source`.

    Args:
        formula: The function. If it is omitted, the result is a decorator.
        kind: "basic", "clamping" or "modifying". If it is None, the function is a network group's
            basic type when it is the first stage.
        min_output: The default lower bound of the group's range.
        max_output: The default upper bound of the group's range.
        init_output: The default initial output. If it is None, it is the midpoint of two bounds,
            or 0 clipped to a single bound.
        settings: The default value of each custom setting, by name.
        trainable: The `settings` that training changes. A model holds each one in
            `params["settings"]["group.name"]`, and the optimizer updates it like a weight.
        needs: The required fields of the state, such as "key" and "source". List them if the
            function cannot be traced on four units.

    Returns:
        An `OutputType`, or a decorator that returns one.

    Examples:
        >>> @lj.output_type(min_output=0.0, settings={"elbow": 1.0})
        ... def hinge(state, x):
        ...     return jnp.maximum(state.gain * x - state.extras["elbow"], 0)
        >>> hinge(lj.GroupState(), jnp.array([0.0, 3.0])).tolist()
        [0.0, 2.0]
    """
    validate_names("kind", [kind] if kind else [], list(OutputKind))
    declared_needs = select_names("need", needs, _REMEDIES)
    defaults = frozendict({name: float(value) for name, value in (settings or {}).items()})
    if reserved_names := defaults.keys() & set(FIELD_NAMES):
        raise ValueError(
            f"The name {min(reserved_names)!r} in `settings` is already a field of GroupState. "
            "Choose another name."
        )
    trainable_names = tuple(select_names("setting", trainable, defaults))
    output_range = None
    if (min_output, max_output, init_output) != (None, None, None):
        validate_range(min_output, max_output)
        if init_output is None:
            init_output = _compute_init_output(min_output, max_output)
        output_range = OutputRange(min_output, max_output, init_output)

    def create_type(formula: Formula) -> OutputType:
        return OutputType(
            formula=formula,
            name=getattr(formula, "__name__", type(formula).__name__),
            kind=OutputKind(kind) if kind else None,
            range=output_range,
            settings=defaults,
            trainable=trainable_names,
            needs=tuple(sorted({*declared_needs, *_detect_needs(formula, defaults)})),
        )

    return create_type if formula is None else create_type(formula)


def register_built_in(
    kind: OutputKind,
    output_range: OutputRange | Callable[[int], OutputRange] | None = None,
    *,
    needs: tuple[str, ...] = (),
    has_memory: bool = False,
    is_elementwise: bool = True,
) -> Callable[[Formula], OutputType]:
    """Return a decorator that adds a formula to `BUILT_IN_TYPES`, under its uppercase name.

    Args:
        kind: The type's role in a pipeline.
        output_range: The value of `OutputType.range`.
        needs: The optional `GroupState` fields that the formula requires.
        has_memory: Whether the formula reads `state.previous`.
        is_elementwise: Whether each output depends only on its unit.

    Returns:
        A decorator that returns the registered `OutputType`.

    Examples:
        >>> BUILT_IN_TYPES["LOGISTIC"] is lj.logistic
        True
    """

    def register_formula(formula: Formula) -> OutputType:
        name = formula.__name__.upper()
        BUILT_IN_TYPES[name] = OutputType(
            formula=formula,
            name=name,
            kind=kind,
            range=output_range,
            needs=needs,
            has_memory=has_memory,
            is_elementwise=is_elementwise,
            is_built_in=True,
        )
        return BUILT_IN_TYPES[name]

    return register_formula


def compute_default_range(stages: Sequence[OutputType], size: int) -> OutputRange:
    """Compute the range that a sequence of output types defines.

    Args:
        stages: The output types, in order.
        size: The number of units in the group.

    Returns:
        The range after the last stage.

    Examples:
        >>> compute_default_range([lj.tanh, lj.hard_clamp], 3).min_output
        -1.0
    """
    output_range = OutputRange()
    for stage in stages:
        output_range = stage.compute_range(output_range, size)
    return output_range


def fill_defaults(state: GroupState, stages: Sequence[OutputType], size: int) -> GroupState:
    """Fill in the range fields and custom settings that `state` omits.

    Args:
        state: The group's state.
        stages: The output types that define the defaults, in order.
        size: The number of units in the group.

    Returns:
        A validated copy of `state`.

    Examples:
        >>> float(fill_defaults(lj.GroupState(), [lj.logistic], 3).init_output)
        0.5
    """
    default_range = compute_default_range(stages, size)._asdict()
    range_fields = {
        name: default_range[name] for name in RANGE_FIELDS if getattr(state, name) is None
    }
    default_extras = {name: value for stage in stages for name, value in stage.settings.items()}
    return state.replace(**range_fields, extras=default_extras | state.extras)


def validate_state(state: object, stages: Sequence[OutputType]) -> None:
    """Run the validation that requires concrete values, and so must precede `jax.jit`.

    Args:
        state: The first argument of a call. It must be a `GroupState`.
        stages: The output types. If `state` has one bound, they supply the other.

    Examples:
        >>> validate_state(lj.GroupState(min_output=2), [lj.logistic])
        Traceback (most recent call last):
        ValueError: `min_output` (2.0) must be less than `max_output` (1.0).
    """
    if not isinstance(state, GroupState):
        raise TypeError(
            f"The first argument, `state`, must be a GroupState, got {type(state).__name__}."
        )
    if (state.min_output is None) != (state.max_output is None):
        fill_defaults(state, stages, size=1)


def convert_sequence[T](value: T) -> T | Array:
    """Convert a list or tuple to an array, because `jax.jit` would treat it as a pytree.

    Args:
        value: An argument of a compiled function.

    Returns:
        An array if `value` is a list or tuple, and otherwise `value`.

    Examples:
        >>> convert_sequence([1.0, 2.0]).shape
        (2,)
    """
    return jnp.asarray(value) if isinstance(value, list | tuple) else value


def count_units(x: Array | jax.ShapeDtypeStruct) -> int:
    """Count the units of an input or output.

    Args:
        x: An array `[..., unit]`, or a scalar.

    Returns:
        The length of the last axis, or 1 for a scalar.

    Examples:
        >>> count_units(np.zeros((2, 3)))
        3
    """
    return x.shape[-1] if x.ndim else 1


@jax.jit(static_argnums=0, inline=True)
def _apply_with_defaults(stage: OutputType, state: GroupState, x: Array) -> Array:
    return stage.apply(fill_defaults(state, [stage], count_units(x)), to_float_array(x))


def _compute_init_output(min_output: float | None, max_output: float | None) -> float:
    """Return the midpoint of two bounds, or 0 clipped to a single bound."""
    if min_output is not None and max_output is not None:
        return (min_output + max_output) / 2
    return max(min_output, 0.0) if min_output is not None else min(max_output or 0.0, 0.0)


def _detect_needs(formula: Formula, settings: Mapping[str, float]) -> tuple[str, ...]:
    """Return those of "key" and "source" without which `formula` cannot be traced."""

    def can_trace_without(*omitted_fields: str) -> bool:
        def call_formula() -> Array:
            x = jnp.zeros(4)
            state = GroupState(
                key=jax.random.key(0),
                source=x,
                num_columns=2,
                extras=dict(settings),
                **UNIT_RANGE._asdict(),
            )
            changes: dict[str, PyTree] = dict.fromkeys(omitted_fields)
            return formula(align_state(state, x).replace_unchecked(**changes), x)

        try:
            jax.eval_shape(call_formula)
        except Exception:  # An invalid formula raises its exception again when it is applied.
            return False
        return True

    if can_trace_without("key", "source") or not can_trace_without():
        return ()
    return tuple(name for name in ("key", "source") if not can_trace_without(name))
