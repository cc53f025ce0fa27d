"""Sequential composition of output types, with a separate memory, key and source per stage."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lensjax.outputs import basic, clamping, modifying, noise  # noqa: F401
from lensjax.outputs.output_type import (
    BUILT_IN_TYPES,
    Formula,
    OutputKind,
    OutputType,
    compute_default_range,
    convert_sequence,
    count_units,
    fill_defaults,
    output_type,
    validate_state,
)
from lensjax.outputs.state import GroupState, StageValues, broadcast_field
from lensjax.utils.arrays import get_default_float, mask_lesioned_units, to_float_array

# Importing these modules registers their types in BUILT_IN_TYPES.
from lensjax.utils.derivatives import substitute_value
from lensjax.utils.tables import Table, Tabular
from lensjax.utils.types import PyTree
from lensjax.utils.validation import match_option, validate_count, validate_names

type OutputTypeSpec = str | Formula | Sequence[OutputTypeSpec]
"""Names separated by whitespace, an output type, a function, a pipeline, or a list of these."""

type _StateUpdates = dict[str, PyTree]
"""The new values of the fields that a tick changes: `key`, and `previous` if there is a memory."""

# `fold_in` data for the next tick's key; the stages use the integers that follow. It is large, so
# that it differs from the indices that callers fold into the same key.
_NEXT_TICK_DATA = 0x7FFF0000


class StageResults(NamedTuple):
    """The result of `Pipeline.run_stages`. Every array has the shape of the input.

    Attributes:
        memories: The output of each stage that has a memory.
        values: The input, followed by the output of every stage.

    Examples:
        >>> results = lj.pipeline("LINEAR").run_stages(lj.GroupState(init_output=0), jnp.ones(2))
        >>> len(results.memories), len(results.values)
        (0, 2)
    """

    memories: tuple[Array, ...]
    values: list[Array]


@dataclass(frozen=True, repr=False)
class Pipeline(Tabular):
    """A compiled `(state, x) -> y` function that applies output types in order.

    Create one with `pipeline`.

    Attributes:
        stages: The output types, in order.

    Examples:
        >>> lj.pipeline("LOGISTIC OUT_NORM").stages
        (<output type LOGISTIC>, <output type OUT_NORM>)
    """

    stages: tuple[OutputType, ...]

    def init(self, shape: int | Sequence[int], **settings: PyTree) -> GroupState:
        """Create and validate the state of a group before its first tick.

        Args:
            shape: The number of units, or a shape `(*batch_shape, unit_count)`.
            **settings: Fields of `GroupState`, and the custom settings of the stages.

        Returns:
            A `GroupState` with its range filled in, and with memories of shape `shape`.

        Examples:
            >>> lj.pipeline("LOGISTIC OUT_INTEGR").init(2, dt=0.25).previous.tolist()
            [0.5, 0.5]
        """
        dimensions = tuple(shape) if isinstance(shape, Sequence) and shape else (shape,)
        input_shape = tuple(validate_count("Each size in `shape`", size) for size in dimensions)
        unit_count = input_shape[-1]
        state = fill_defaults(GroupState(size=unit_count), self.stages, unit_count)
        # Only a custom type that declares no settings can read undeclared ones.
        if all(stage.is_built_in or stage.settings for stage in self.stages):
            validate_names("setting", settings.get("extras", ()), state.extras)
        state = fill_defaults(state.replace(**settings), self.stages, unit_count)

        def run_with_placeholder_sources(state: GroupState, x: Array) -> StageResults:
            if state.source is None:
                state = state.replace(source=_pack_stage_values([x] * self._source_count))
            return self.run_stages(state, x)

        input_spec = jax.ShapeDtypeStruct(input_shape, get_default_float())
        jax.eval_shape(run_with_placeholder_sources, state, input_spec)  # Validates each stage.
        return jax.tree.map(jnp.asarray, self._broadcast_memories(state, input_spec))

    def __call__(self, state: GroupState, x: ArrayLike) -> Array:
        """Compute the output on one tick. Unlike `step`, this does not advance the state.

        Args:
            state: The group's state.
            x: The net input, `[..., unit]`.

        Returns:
            The output, with the shape and the float dtype of `x`.

        Examples:
            >>> lj.pipeline("LOGISTIC OUT_NORM")(lj.GroupState(), jnp.zeros(4)).tolist()
            [0.25, 0.25, 0.25, 0.25]
        """
        validate_state(state, self.stages)
        return _compute_output(self, state, convert_sequence(x))

    def step(self, state: GroupState, x: ArrayLike) -> tuple[GroupState, Array]:
        """Run one tick.

        Args:
            state: The group's state.
            x: The net input, `[..., unit]`.

        Returns:
            The state with its next key and memories, and the output, `[..., unit]`.

        Examples:
            >>> activation = lj.pipeline("LINEAR OUT_INTEGR")
            >>> state, y = activation.step(activation.init(1, dt=0.5), jnp.ones(1))
            >>> state.previous.tolist(), y.tolist()
            ([0.5], [0.5])
        """
        validate_state(state, self.stages)
        updates, y = _run_compiled_tick(self, state, convert_sequence(x))
        return state.replace_unchecked(**updates), y

    def scan(
        self,
        state: GroupState,
        xs: ArrayLike,
        *,
        external_input: ArrayLike | None = None,
        target: ArrayLike | None = None,
        source: StageValues | None = None,
        in_grace_period: ArrayLike | None = None,
    ) -> tuple[GroupState, Array]:
        """Run `step` for each tick. A keyword argument overrides the state's field on each tick.

        Args:
            state: The group's state before the first tick.
            xs: The net inputs, `[tick, ..., unit]`.
            external_input: The external inputs, `[tick, ...]`.
            target: The targets, `[tick, ...]`.
            source: The sources, `[tick, ...]`, or a tuple of them if several stages read one.
            in_grace_period: Whether each tick is in the grace period, `[tick, ...]`.

        Returns:
            The state with its final key and memories, and the outputs, `[tick, ..., unit]`.

        Examples:
            >>> activation = lj.pipeline("LINEAR OUT_INTEGR")
            >>> state, ys = activation.scan(activation.init(1, dt=0.5), jnp.ones((2, 1)))
            >>> ys.tolist()
            [[0.5], [0.75]]
        """
        if source is not None:
            sources = _split_per_stage("source", source, self._source_count or 1)
            source = _pack_stage_values([convert_sequence(values) for values in sources])
        arguments = {
            "external_input": convert_sequence(external_input),
            "target": convert_sequence(target),
            "source": source,
            "in_grace_period": convert_sequence(in_grace_period),
        }
        per_tick_fields = {name: value for name, value in arguments.items() if value is not None}
        validate_state(state, self.stages)
        updates, ys = _scan_ticks(self, state, convert_sequence(xs), per_tick_fields)
        return state.replace_unchecked(**updates), ys

    def run_stages(
        self, state: GroupState, x: Array, delay_integrators: bool = False
    ) -> StageResults:
        """Apply every stage, without compiling them or filling in defaults.

        Args:
            state: The group's state, with its range and custom settings filled in.
            x: The floating-point net input, `[..., unit]`.
            delay_integrators: Whether OUT_INTEGR passes its output's derivative only to its
                previous memory, as the LENS program does. Its new memory has the true derivative.

        Returns:
            The tuple `(memories, values)`: the new memories, and `x` followed by the output of
            every stage. Each array has the shape of `x`.

        Examples:
            >>> activation = lj.pipeline("LINEAR OUT_INTEGR")
            >>> memories, values = activation.run_stages(activation.init(1, dt=0.5), jnp.ones(1))
            >>> [value.item() for value in values]
            [1.0, 1.0, 0.5]
        """
        memories = iter(_split_per_stage("previous", state.previous, self._memory_count))
        sources = iter(_split_per_stage("source", state.source, self._source_count))
        # A custom type can read a source without requiring one, so it receives the shared source.
        shared_source = None if isinstance(state.source, tuple) else state.source
        values, new_memories = [x], []
        for stage_index, stage in enumerate(self.stages):
            optional_source = None if stage.is_built_in else shared_source
            uses_key = "key" in stage.needs or not stage.is_built_in
            stage_state = state.replace_unchecked(
                previous=next(memories) if stage.has_memory else None,
                source=next(sources) if "source" in stage.needs else optional_source,
                key=_fold_key(state.key, _NEXT_TICK_DATA + 1 + stage_index) if uses_key else None,
            )
            values.append(stage.apply(stage_state, values[-1]))
            if stage.has_memory:
                new_memories.append(values[-1])
            if delay_integrators and stage is modifying.out_integr:
                previous = mask_lesioned_units(state.alive, jnp.asarray(stage_state.previous))
                values[-1] = substitute_value(jax.lax.stop_gradient(values[-1]), previous)
        return StageResults(tuple(new_memories), values)

    @property
    def _memory_count(self) -> int:
        return sum(stage.has_memory for stage in self.stages)

    @property
    def _source_count(self) -> int:
        return sum("source" in stage.needs for stage in self.stages)

    def _broadcast_memories(self, state: GroupState, x: Array | jax.ShapeDtypeStruct) -> GroupState:
        """Broadcast each memory to the shape of `x`, because a loop's carry has a fixed shape."""
        memories = []
        for previous in _split_per_stage("previous", state.previous, self._memory_count):
            memory = to_float_array(
                jnp.asarray(state.init_output if previous is None else previous)
            )
            dtype = max(memory.dtype, x.dtype, key=lambda dtype: dtype.itemsize)
            memory = broadcast_field("previous", memory, x, dtype)
            memories.append(jnp.broadcast_to(memory, x.shape))
        return state.replace_unchecked(previous=_pack_stage_values(memories)) if memories else state

    def _build_table(self) -> Table:
        rows = []
        for stage_count, stage in enumerate(self.stages, start=1):
            output_range = compute_default_range(self.stages[:stage_count], size=1)
            rows.append((stage.name, stage.kind, output_range.min_output, output_range.max_output))
        return Table("Pipeline", ("stage", "kind", "min", "max"), rows)


def pipeline(*types: OutputTypeSpec) -> Pipeline:
    """Compose output types in order.

    Args:
        *types: LENS's names in any letter case, `(state, x)` functions, pipelines, or lists of
            these. At most one is a basic type, and that one must come first.

    Returns:
        A `Pipeline`. Pipelines with equal stages share their compiled code.

    Examples:
        >>> activation = lj.pipeline("LOGISTIC OUT_INTEGR")
        >>> state, ys = activation.scan(activation.init(1, dt=0.5), jnp.full((3, 1), 1e4))
        >>> ys.ravel().tolist()
        [0.75, 0.875, 0.9375]
    """
    stages = tuple(
        BUILT_IN_TYPES[match_option("output type", type_spec, BUILT_IN_TYPES)]
        if isinstance(type_spec, str)
        else to_output_type(type_spec)
        for type_spec in flatten_types(types)
    )
    if not stages:
        raise ValueError(
            f'`types` must contain at least one output type, such as "LOGISTIC", got {types!r}.'
        )
    basic_names = [stage.name for stage in stages if stage.kind == OutputKind.BASIC]
    if len(basic_names) > 1:
        raise ValueError(
            f"A pipeline has at most one basic type, got {len(basic_names)}. "
            f"Choose one of {', '.join(basic_names)}."
        )
    if basic_names and stages[0].kind != OutputKind.BASIC:
        raise ValueError(
            f"The basic type {basic_names[0]} must come first, before {stages[0].name}."
        )
    return Pipeline(stages)


def flatten_types(types: Iterable[object]) -> Iterator[object]:
    """Expand strings of names, pipelines and nested lists into single types.

    Args:
        types: Type specifications. Any other object, such as an error type, is yielded unchanged.

    Yields:
        Each name or function, in order.

    Examples:
        >>> list(flatten_types(["TANH OUT_NORM", [lj.out_noise]]))
        ['TANH', 'OUT_NORM', <output type OUT_NOISE>]
    """
    for type_spec in types:
        if isinstance(type_spec, str):
            yield from type_spec.split()
        elif isinstance(type_spec, Pipeline):
            yield from type_spec.stages
        elif isinstance(type_spec, list | tuple):
            yield from flatten_types(type_spec)
        else:
            yield type_spec


def to_output_type(function: object) -> OutputType:
    """Convert an undecorated `(state, x) -> y` function to an output type.

    Args:
        function: A function, or an `OutputType`, which is returned unchanged.

    Returns:
        An `OutputType`.

    Examples:
        >>> to_output_type(lambda state, x: x + state.source).needs
        ('source',)
    """
    if isinstance(function, OutputType):
        return function
    if not callable(function):
        raise TypeError(
            f"An output type must be a name or a (state, x) function, got {function!r}."
        )
    return output_type(function)


def _fold_key(key: Array | None, data: int) -> Array | None:
    return None if key is None else jax.random.fold_in(key, data)


def _split_per_stage(
    field_name: str, value: StageValues | None, stage_count: int
) -> Sequence[StageValues | None]:
    """Return the value of a field for each of the `stage_count` stages that read it.

    A sequence of arrays has one element per stage. A scalar or a nested list is a single value.
    """
    if value is None or not stage_count:
        return [None] * stage_count
    values: Sequence[StageValues] = [value]
    if isinstance(value, tuple | list):
        contains_arrays = all(getattr(element, "ndim", 0) for element in value)
        if contains_arrays or (isinstance(value, tuple) and stage_count > 1):
            values = value
    if len(values) != stage_count:
        raise ValueError(
            f"`{field_name}` must have one array for each stage that reads it: expected "
            f"{stage_count}, got {len(values)}. Pass {field_name}= a tuple in stage order."
        )
    return values


def _pack_stage_values(values: Sequence[PyTree]) -> StageValues | None:
    """Invert `_split_per_stage`: return None, the only value, or a tuple of the values."""
    return values[0] if len(values) == 1 else tuple(values) or None


def _prepare_state(
    activation: Pipeline, state: GroupState, x: Array | jax.ShapeDtypeStruct
) -> GroupState:
    """Fill in the defaults of `state`, and broadcast its memories to the shape of `x`."""
    state = fill_defaults(state, activation.stages, count_units(x))
    return activation._broadcast_memories(state, x)


def _run_tick(activation: Pipeline, state: GroupState, x: Array) -> tuple[_StateUpdates, Array]:
    x = to_float_array(x)
    state = _prepare_state(activation, state, x)
    memories, values = activation.run_stages(state, x)
    updates: _StateUpdates = {"key": _fold_key(state.key, _NEXT_TICK_DATA)}
    if memories:
        updates["previous"] = jax.tree.map(
            lambda memory, previous: memory.astype(previous.dtype),
            _pack_stage_values(memories),
            state.previous,
        )
    return updates, values[-1]


_jit_with_static_pipeline = functools.partial(jax.jit, static_argnums=0, inline=True)
_run_compiled_tick = _jit_with_static_pipeline(_run_tick)


@_jit_with_static_pipeline
def _compute_output(activation: Pipeline, state: GroupState, x: Array) -> Array:
    _, y = _run_tick(activation, state, x)
    return y


@_jit_with_static_pipeline
def _scan_ticks(
    activation: Pipeline, state: GroupState, xs: Array, per_tick_fields: Mapping[str, PyTree]
) -> tuple[_StateUpdates, Array]:
    xs = to_float_array(xs)
    if xs.ndim < 2:
        raise ValueError(f"`xs` must have shape [tick, ..., unit], got {xs.shape}.")
    for name, values in per_tick_fields.items():
        for leaf in jax.tree.leaves(values):
            if jnp.shape(leaf)[:1] != xs.shape[:1]:
                raise ValueError(
                    f"`{name}` must have {len(xs)} ticks along its first axis to match `xs`, "
                    f"got shape {jnp.shape(leaf)}."
                )
    state = _prepare_state(activation, state, jax.ShapeDtypeStruct(xs.shape[1:], xs.dtype))
    initial_carry: _StateUpdates = {"key": state.key}
    if activation._memory_count:
        initial_carry["previous"] = state.previous

    def run_scan_step(
        carry: _StateUpdates, tick_inputs: tuple[Array, Mapping[str, PyTree]]
    ) -> tuple[_StateUpdates, Array]:
        x, fields = tick_inputs
        return _run_tick(activation, state.replace_unchecked(**carry, **fields), x)

    return jax.lax.scan(run_scan_step, initial_carry, (xs, per_tick_fields))
