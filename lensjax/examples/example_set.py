"""The example set: the concatenated events of all examples, from which batches are gathered."""

import copy
import functools
import hashlib
import math
import numbers
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from lensjax.examples.alias_table import AliasTable, compute_alias_table
from lensjax.examples.arrays import (
    OneHot,
    build_group_rows,
    convert_non_negative_values,
    flatten_events,
    unwrap_containers,
    validate_concrete,
)
from lensjax.examples.batch import Batch, mask_blank_examples, validate_batch_indices
from lensjax.examples.dataset_spec import DatasetSpec, compute_dataset_spec
from lensjax.examples.padding import pad_to_common_shape
from lensjax.examples.storage import (
    Rows,
    compute_offsets,
    concatenate_rows,
    gather_rows,
    round_up_to_power_of_two,
    select_ranges,
)
from lensjax.utils.arrays import get_array_module, to_host
from lensjax.utils.tables import Table, Tabular, format_count
from lensjax.utils.types import AnyArray
from lensjax.utils.validation import is_traced, validate_key

TIME_NAMES = ("max", "min", "grace")
DEFAULT_TIMES = (1.0, 0.0, 0.0)
_BATCH_REMEDY = "Use `examples.batch(indices)` instead."
_HOST_REMEDY = "Do this before the set is stacked or passed to a transformed function."

type ProcKey = tuple[int | None, int | None]
"""`(example, event)` indices. An example's proc has no event, and the set's has neither."""

type Selection = slice | list[int] | list[bool] | list[str] | Iterator[int | str] | AnyArray


@dataclass(frozen=True, eq=False)
class Labels:
    """The text of a set. Its slices share one instance, so that they share a `jit` cache key.

    Attributes:
        names: The name of each example.
        procs: Tcl code from a LENS file, which is never run.
    """

    names: Sequence[str]
    procs: Mapping[ProcKey, str] = frozendict()


@dataclass(frozen=True, eq=False)
class Example:
    """A host copy of one example, from indexing or iterating over an `Examples` set.

    Attributes:
        name: The example's name, or "".
        frequency: Its relative frequency.
        inputs: Each group's inputs, `[event, unit]`. NaN means absent.
        targets: Each group's targets, `[event, unit]`. NaN means absent.
        max_time: The maximum duration of each event in intervals, `[event]`.
        min_time: The time before which the criterion cannot end an event, `[event]`.
        grace_time: The time before which an event contributes no error, `[event]`.
        proc: The example's Tcl code from a LENS file, or "".
        event_procs: The same for each event.

    Examples:
        >>> example = lj.Examples.from_arrays({"input": [[0, 1]]}, names=["right"])["right"]
        >>> example.inputs["input"].tolist(), example.max_time.tolist()
        ([[0.0, 1.0]], [1.0])
    """

    name: str
    frequency: float
    inputs: dict[str, np.ndarray]
    targets: dict[str, np.ndarray]
    max_time: np.ndarray
    min_time: np.ndarray
    grace_time: np.ndarray
    proc: str
    event_procs: tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Examples(Tabular):
    """An immutable set of examples, each a sequence of events. It is a pytree.

    Create one with `Examples.from_arrays` or `lj.read_examples`.

    Attributes:
        input_rows: The stored values of each of `input_groups`.
        target_rows: The stored values of each of `target_groups`.
        starts: The index of each example's first event, and then the total, `[example + 1]`.
        times: The max, min and grace times in intervals, `[event, 3]`.
        has_explicit_time: Which of `times` are not defaults, `[event, 3]`.
        frequency: Each example's relative frequency, `[example]`.
        label_index: Each example's index in `labels`, or None after `strip_metadata`.
        input_groups: The names of the groups that have inputs.
        target_groups: The names of the groups that have targets.
        max_event_count: The number of events in the longest example.
        labels: The names and procs, if there are any.
        spec: Static metadata from which the execution plan is built.
        alias_table: The table of the PROBABILISTIC order, which only `stack` precomputes.
        is_padded: Whether the arrays may continue after the last event, as in a stack.

    Examples:
        >>> xor = lj.Examples.from_arrays(
        ...     inputs={"input": [[0, 0], [0, 1], [1, 0], [1, 1]]},
        ...     targets={"output": [[0], [1], [1], [0]]},
        ... )
        >>> len(xor[1:]), xor[1].targets["output"].tolist()
        (3, [[1.0]])
    """

    input_rows: tuple[Rows, ...]
    target_rows: tuple[Rows, ...]
    starts: AnyArray
    times: AnyArray
    has_explicit_time: AnyArray
    frequency: AnyArray
    label_index: AnyArray | None
    input_groups: tuple[str, ...] = jax.tree.static()
    target_groups: tuple[str, ...] = jax.tree.static()
    max_event_count: int = jax.tree.static()
    labels: Labels | None = jax.tree.static()
    spec: DatasetSpec = jax.tree.static(default=DatasetSpec())
    alias_table: AliasTable | None = None
    is_padded: bool = jax.tree.static(default=False)

    @staticmethod
    def from_arrays(
        inputs: Mapping[str, ArrayLike | OneHot] | None = None,
        targets: Mapping[str, ArrayLike | OneHot] | None = None,
        *,
        names: Iterable[str] | None = None,
        frequency: ArrayLike = 1.0,
    ) -> Examples:
        """Create a set from float32 copies of arrays.

        Dense arrays and `frequency` may be traced, in which case only their shapes are validated.

        Args:
            inputs: Each group's values as `[example, unit]`, `[example, event, unit]`, a list of
                `[event, unit]` arrays of any lengths, or a `OneHot`. NaN means absent. An array
                may be a DataFrame or a SciPy sparse array.
            targets: The same for the targets. All groups must have the same event counts.
            names: A name for each example.
            frequency: A non-negative scalar, or one value for each example.

        Returns:
            A set with the default times: a max time of 1, and min and grace times of 0.

        Examples:
            >>> lj.Examples.from_arrays({"input": [np.zeros((3, 2)), np.ones((1, 2))]})
            2 examples, 4 events
              group  role   units
              input  input  2
        """
        input_rows, input_counts = _convert_groups("inputs", inputs)
        target_rows, target_counts = _convert_groups("targets", targets)
        event_counts = _validate_event_counts(input_counts | target_counts)
        example_count = len(event_counts)
        labels = None if names is None else Labels(_convert_names(names, example_count))
        frequency = unwrap_containers("frequency", frequency)
        if is_traced(frequency):
            frequency = jnp.asarray(frequency, jnp.float32)
        else:
            frequency = convert_non_negative_values("frequency", frequency)
        if frequency.shape not in ((), (example_count,)):
            raise ValueError(
                f"`frequency` must be a scalar or have shape ({example_count},), with one value "
                f"for each example, got shape {frequency.shape}."
            )
        return assemble_examples(
            inputs=input_rows,
            targets=target_rows,
            num_events=event_counts,
            times=np.tile(DEFAULT_TIMES, (event_counts.sum(), 1)),
            has_explicit_time=np.zeros((event_counts.sum(), len(TIME_NAMES)), bool),
            frequency=get_array_module(frequency).broadcast_to(frequency, (example_count,)),
            labels=labels,
        )

    @staticmethod
    def join(sets: Iterable[Examples]) -> Examples:
        """Concatenate example sets, as `a + b` does for two.

        Args:
            sets: At least one set. All must have the same groups and group sizes.

        Returns:
            A set with the examples of all `sets`, in order.

        Examples:
            >>> examples = lj.Examples.from_arrays({"input": np.eye(2)}, names=["a", "b"])
            >>> lj.Examples.join([examples, examples[:1]]).names
            ['a', 'b', 'a']
        """
        sets = [part.remove_padding() for part in _validate_compatible_sets("sets", sets)]
        frequencies = [part.frequency for part in sets]
        return assemble_examples(
            inputs=_concatenate_groups([part.inputs for part in sets]),
            targets=_concatenate_groups([part.targets for part in sets]),
            num_events=np.concatenate([part.num_events for part in sets]),
            times=np.concatenate([part.times for part in sets]),
            has_explicit_time=np.concatenate([part.has_explicit_time for part in sets]),
            frequency=get_array_module(frequencies).concatenate(frequencies),
            labels=_concatenate_labels(sets),
        )

    @staticmethod
    def stack(example_sets: Iterable[Examples]) -> Examples:
        """Pad sets of one length to a common shape, and stack them for `jax.vmap` or `lax.map`.

        The mapped function receives each set's own examples. Outside it, a stack has no length,
        and cannot be indexed, trained on or evaluated.

        Args:
            example_sets: At least one concrete set. All must have the same length, groups and
                group sizes. Their event counts, times, frequencies and names may differ.

        Returns:
            A pytree whose arrays have a leading `[set]` axis, with a `spec` valid for every set.

        Examples:
            >>> first = lj.Examples.from_arrays({"input": [[[1]], [[2], [3]]]})
            >>> second = lj.Examples.from_arrays({"input": [[[4], [5], [6]], [[7]]]})
            >>> stacked = lj.Examples.stack([first, second])
            >>> jax.vmap(lambda examples: examples.batch().num_events)(stacked).tolist()
            [[1, 2], [3, 1]]
        """
        sets = _validate_compatible_sets("example_sets", example_sets)
        validate_concrete("example_sets", sets, "Map `Examples.from_arrays` over traced arrays.")
        length = len(sets[0])
        for index, part in enumerate(sets):
            if len(part) != length:
                raise ValueError(
                    f"All `example_sets` must have the same length, got {length} for set 0 and "
                    f"{len(part)} for set {index}. Slice them to one length, as in `examples[:n]`."
                )
        # Slices of one set have the same labels, group order and storage formats.
        joined = Examples.join(sets)
        if all(part.labels is None for part in sets):
            joined = copy.replace(joined, labels=None)
        parts = [joined[start : start + length] for start in range(0, len(joined), length)]
        can_sample = all(part.frequency.any() for part in parts)
        padded_parts = [
            copy.replace(
                part,
                spec=joined.spec,
                alias_table=compute_alias_table(part.frequency) if can_sample else None,
            )
            for part in pad_to_common_shape(parts, length)
        ]
        return _make_read_only(jax.tree.map(lambda *leaves: np.stack(leaves), *padded_parts))

    @property
    def inputs(self) -> dict[str, Rows]:
        """Each group's stored inputs. `.to_array()` returns all events as `[event, unit]`."""
        self.validate_unstacked()
        return dict(zip(self.input_groups, self.input_rows, strict=True))

    @property
    def targets(self) -> dict[str, Rows]:
        """Each group's stored targets. `.to_array()` returns all events as `[event, unit]`."""
        self.validate_unstacked()
        return dict(zip(self.target_groups, self.target_rows, strict=True))

    @property
    def input_sizes(self) -> dict[str, int]:
        """The number of units in each group that has inputs."""
        return {name: self.input_rows[i].size for i, name in enumerate(self.input_groups)}

    @property
    def target_sizes(self) -> dict[str, int]:
        """The number of units in each group that has targets."""
        return {name: self.target_rows[i].size for i, name in enumerate(self.target_groups)}

    @property
    def num_events(self) -> np.ndarray:
        """The number of events in each example, `[example]`."""
        return get_array_module(self.starts).diff(to_host(self.starts))

    @property
    def has_equal_event_counts(self) -> bool:
        """Whether all examples have the same number of events. The set may be traced."""
        return len(self.times) == len(self) * self.max_event_count

    @property
    def names(self) -> list[str]:
        """The name of each example, or "" if it has none."""
        if self.labels is None:
            return [""] * len(self)
        self._validate_host_access()
        return [self.labels.names[index] for index in np.asarray(self.label_index).tolist()]

    @property
    def procs(self) -> dict[ProcKey, str]:
        """The Tcl code from a file by `(example, event)`, with None for an enclosing scope."""
        if self.labels is None or not self.labels.procs:
            return {}
        self._validate_host_access()
        procs_by_label: dict[int | None, dict[int | None, str]] = {}
        for (label_index, event_index), code in self.labels.procs.items():
            procs_by_label.setdefault(label_index, {})[event_index] = code
        index_pairs = [(None, None), *enumerate(np.asarray(self.label_index).tolist())]
        return {
            (example_index, event_index): code
            for example_index, label_index in index_pairs
            for event_index, code in procs_by_label.get(label_index, {}).items()
        }

    @property
    def nbytes(self) -> int:
        """The total size of the stored arrays, in bytes."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the groups and values, without labels, that identifies the set in a run."""
        validate_concrete("examples", self, "In a transformed function, use `lj.train_step`.")
        if (unpadded := self.remove_padding()) is not self:
            return unpadded.fingerprint
        # Saved runs contain fingerprints, so the hashed bytes and their order must not change.
        digest = hashlib.sha256(repr((self.input_sizes, self.target_sizes)).encode())
        arrays = [
            array for rows in self.input_rows + self.target_rows for array in rows.get_arrays()
        ]
        for array in (*arrays, self.starts, self.times, self.frequency):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def strip_metadata(self) -> Examples:
        """Return a copy without labels or `spec`, so that sets of one shape share compiled code.

        Examples:
            >>> lj.Examples.from_arrays({"input": [[1]]}, names=["a"]).strip_metadata().names
            ['']
        """
        return copy.replace(self, labels=None, label_index=None, spec=DatasetSpec())

    def remove_padding(self) -> Examples:
        """Return the set without the padding that it has if it was extracted from a stack.

        Examples:
            >>> examples = lj.Examples.from_arrays({"input": [[[1]], [[2], [3]]]})
            >>> first = jax.tree.map(lambda leaf: leaf[0], lj.Examples.stack([examples]))
            >>> first.remove_padding().inputs["input"].to_array().tolist()
            [[1.0], [2.0], [3.0]]
        """
        self._validate_host_access()
        return self[:] if self.is_padded else self

    def validate_unstacked(self) -> None:
        """Raise `ValueError` if this is a result of `stack` whose leading axis is not mapped."""
        if stack_shape := self.frequency.shape[:-1]:
            raise ValueError(
                f"Expected one example set, got a stack of {format_count(stack_shape[0], 'set')} "
                "from `Examples.stack`. Pass it to a function under `jax.vmap`, or use one of the "
                "original sets."
            )

    def with_timing(
        self,
        max: ArrayLike | None = None,
        min: ArrayLike | None = None,
        grace: ArrayLike | None = None,
    ) -> Examples:
        """Return a copy in which these are every event's explicit times.

        Each time is in intervals, as a scalar, `[example]` or `[example, event]`. None leaves
        that time unchanged.

        Args:
            max: The maximum duration of an event.
            min: The time before which the criterion cannot end an event.
            grace: The time before which an event contributes no error.

        Returns:
            A set that shares its patterns with this one.

        Examples:
            >>> examples = lj.Examples.from_arrays({"input": [[[0], [1]], [[1]]]})
            >>> examples.with_timing(max=[[1, 3], [2]], grace=0.5)[0].max_time.tolist()
            [1.0, 3.0]
        """
        examples = self.remove_padding()
        times, is_specified = examples._expand_times(max, min, grace)
        has_explicit_time = np.asarray(examples.has_explicit_time) | is_specified
        return _finalize_examples(
            copy.replace(examples, times=times, has_explicit_time=has_explicit_time)
        )

    def with_default_timing(
        self,
        max: ArrayLike | None = None,
        min: ArrayLike | None = None,
        grace: ArrayLike | None = None,
    ) -> Examples:
        """Return a copy with new default times, like setting a LENS set's `maxTime`.

        A time that an event list in a file or `with_timing` gave to an event is kept. A time from
        a file's header is a default, and is replaced. The arguments are those of `with_timing`.

        Args:
            max: The maximum duration of an event.
            min: The time before which the criterion cannot end an event.
            grace: The time before which an event contributes no error.

        Returns:
            A set that shares its patterns with this one.

        Examples:
            >>> examples = lj.Examples.from_arrays({"input": [[0]]})
            >>> both = (examples + examples.with_timing(max=2)).with_default_timing(max=5)
            >>> [example.max_time.tolist() for example in both]
            [[5.0], [2.0]]
        """
        examples = self.remove_padding()
        times, _ = examples._expand_times(max, min, grace)
        times = np.where(examples.has_explicit_time, examples.times, times)
        return _finalize_examples(copy.replace(examples, times=times))

    def split(self, first: int | float, key: Array | None = None) -> tuple[Examples, Examples]:
        """Split the set in two.

        Args:
            first: The size of the first set, as a count if it is an integer, or as a fraction.
            key: A PRNG key with which to shuffle the examples. None preserves their order.

        Returns:
            The first set and the remainder. Neither may be empty.

        Examples:
            >>> examples = lj.Examples.from_arrays({"input": np.eye(4)})
            >>> [len(part) for part in examples.split(0.75)]
            [3, 1]
        """
        first_count = (
            int(first) if isinstance(first, numbers.Integral) else round(first * len(self))
        )
        if not 0 < first_count < len(self):
            raise ValueError(
                f"Splitting {format_count(len(self), 'example')} with `first={first}` leaves one "
                "part empty."
            )
        indices = np.arange(len(self))
        if key is not None:
            validate_concrete("key", key, "Use `batch` with `jax.random.permutation` instead.")
            indices = _shuffle_indices(validate_key(key), len(self))
        return self[indices[:first_count]], self[indices[first_count:]]

    def batch(self, indices: ArrayLike | None = None) -> Batch:
        """Gather examples into a `Batch`. The set and the indices may be traced.

        Args:
            indices: Integer indices, `[example]`. The index -1 gives a blank example with no
                events. The default is all examples.

        Returns:
            A batch of `len(indices)` examples, each padded to `max_event_count` events.

        Examples:
            >>> examples = lj.Examples.from_arrays({"input": [[[1], [2]], [[3]]]})
            >>> examples.batch([1, -1, 0]).num_events.tolist()
            [1, 0, 2]
        """
        indices = validate_batch_indices(indices, len(self))
        if self.has_equal_event_counts:
            starts = indices * self.max_event_count
            event_counts = jnp.full_like(indices, self.max_event_count)
        else:
            starts = gather_rows(self.starts, indices)
            event_counts = gather_rows(self.starts, indices + 1) - starts
        event_offsets = jnp.arange(self.max_event_count, dtype=jnp.int32)[None]
        # Padding repeats an example's last event.
        event_indices = starts[:, None] + jnp.minimum(event_offsets, event_counts[:, None] - 1)
        return Batch(
            input_patterns={
                name: rows.gather_patterns(event_indices) for name, rows in self.inputs.items()
            },
            target_patterns={
                name: rows.gather_patterns(event_indices) for name, rows in self.targets.items()
            },
            times=gather_rows(self.times, event_indices),
            num_events=mask_blank_examples(event_counts, indices, len(self)),
            frequency=gather_rows(self.frequency, indices),
            spec=self.spec,
        )

    def __len__(self) -> int:
        self.validate_unstacked()
        return len(self.frequency)

    def __iter__(self) -> Iterator[Example]:
        return map(self._extract_example, range(len(self)))

    def __add__(self, other: Examples) -> Examples:
        return Examples.join([self, other])

    @overload
    def __getitem__(self, index: int | str) -> Example: ...
    @overload
    def __getitem__(self, index: Selection) -> Examples: ...
    def __getitem__(self, index: int | str | Selection) -> Example | Examples:
        """Return one example by index or name, or a set by slice, mask, indices or names."""
        self._validate_host_access()
        if isinstance(index, str):
            return self._extract_example(int(self._find_indices([index])[0]))
        if isinstance(index, slice):
            validate_concrete("index", (index.start, index.stop, index.step), _BATCH_REMEDY)
            return self._select_examples(np.arange(*index.indices(len(self))))
        # A tuple is an index for each axis, which `_normalize_selection` rejects.
        items = index if isinstance(index, tuple) else unwrap_containers("index", index)
        validate_concrete("index", items, _BATCH_REMEDY)
        if isinstance(items, list | np.ndarray) and _contains_only_names(items):
            return self._select_examples(self._find_indices(items))
        if isinstance(items, list) or np.ndim(items):
            return self._select_examples(_normalize_selection(items, len(self)))
        position = operator.index(cast(int, index))
        _validate_index_range(position, len(self))
        return self._extract_example(position % len(self))

    def _validate_host_access(self) -> None:
        """Reject a stack, and a set whose event counts or times are traced."""
        self.validate_unstacked()
        validate_concrete("examples", (self.starts, self.times), _HOST_REMEDY)

    def _expand_times(self, *arguments: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        """Return `times` with a column replaced for each argument, and which columns those are."""
        times = np.array(self.times)
        for column, (name, values) in enumerate(zip(TIME_NAMES, arguments, strict=True)):
            if values is None:
                continue
            values = unwrap_containers(name, values)
            validate_concrete(name, values, "To map over times, stack sets with `Examples.stack`.")
            if isinstance(values, list) or np.ndim(values):
                values, event_counts = flatten_events(name, values, event_rank=0)
                if len(values) == len(event_counts) == len(self):
                    values = np.repeat(values, self.num_events)
                else:
                    _validate_event_counts({"the set": self.num_events, f"`{name}`": event_counts})
            times[:, column] = convert_non_negative_values(name, values)
        return times, np.array([values is not None for values in arguments])

    def _find_indices(self, names: Iterable[str]) -> np.ndarray:
        """Return the index of the first example that has each name."""
        try:
            return np.array([self._indices_by_name[name] for name in names], np.intp)
        except KeyError as error:
            raise KeyError(f"No example is named {str(error.args[0])!r}.") from None

    @functools.cached_property
    def _indices_by_name(self) -> dict[str, int]:
        return dict(zip(reversed(self.names), reversed(range(len(self))), strict=True))

    def _select_examples(self, indices: np.ndarray) -> Examples:
        if not len(indices):
            raise ValueError("The index selects no example, but a set must contain at least one.")
        event_indices, event_counts = select_ranges(np.asarray(self.starts), indices)
        label_index = None if self.label_index is None else np.asarray(self.label_index)[indices]
        selection = copy.replace(
            self,
            input_rows=tuple(rows.take(event_indices) for rows in self.input_rows),
            target_rows=tuple(rows.take(event_indices) for rows in self.target_rows),
            starts=compute_offsets(event_counts),
            times=np.asarray(self.times)[event_indices],
            has_explicit_time=np.asarray(self.has_explicit_time)[event_indices],
            frequency=to_host(self.frequency)[indices],
            label_index=label_index,
            max_event_count=int(event_counts.max()),
            alias_table=None,
            is_padded=False,
        )
        return _finalize_examples(selection)

    def _extract_example(self, index: int) -> Example:
        validate_concrete("examples", self.frequency, _BATCH_REMEDY)
        event_indices = np.arange(*np.asarray(self.starts)[index : index + 2])
        label_index = index if self.label_index is None else int(self.label_index[index])
        procs = self.labels.procs if self.labels else {}
        max_time, min_time, grace_time = np.asarray(self.times)[event_indices].T

        def extract_patterns(rows_by_group: dict[str, Rows]) -> dict[str, np.ndarray]:
            return {
                name: rows.take(event_indices).to_array() for name, rows in rows_by_group.items()
            }

        return Example(
            name=self.labels.names[label_index] if self.labels else "",
            frequency=float(self.frequency[index]),
            inputs=extract_patterns(self.inputs),
            targets=extract_patterns(self.targets),
            max_time=max_time,
            min_time=min_time,
            grace_time=grace_time,
            proc=procs.get((label_index, None), ""),
            event_procs=tuple(
                procs.get((label_index, event), "") for event in range(len(event_indices))
            ),
        )

    def _build_table(self) -> Table:
        rows = [(name, "input", size) for name, size in self.input_sizes.items()]
        rows += [(name, "target", size) for name, size in self.target_sizes.items()]
        *stack_shape, example_count = self.frequency.shape
        title = format_count(example_count, "example")
        if stack_shape:
            title = f"A stack of {format_count(math.prod(stack_shape), 'set')} of {title}"
        elif not self.is_padded:
            title += f", {format_count(len(self.times), 'event')}"
        return Table(title, ("group", "role", "units"), rows)


def assemble_examples(
    inputs: Mapping[str, Rows],
    targets: Mapping[str, Rows],
    num_events: np.ndarray,
    times: np.ndarray,
    has_explicit_time: np.ndarray,
    frequency: AnyArray,
    labels: Labels | None,
) -> Examples:
    """Create a set from validated parts.

    Args:
        inputs: The rows of each input group.
        targets: The rows of each target group.
        num_events: The number of events in each example, `[example]`.
        times: The max, min and grace times, `[event, 3]`.
        has_explicit_time: Which of `times` the event specified, `[event, 3]`.
        frequency: Each example's relative frequency, `[example]`.
        labels: The names and procs, if there are any.

    Returns:
        A set with read-only arrays and a computed `spec`.
    """
    examples = Examples(
        input_rows=tuple(inputs.values()),
        target_rows=tuple(targets.values()),
        starts=compute_offsets(num_events),
        times=np.ascontiguousarray(times, np.float32),
        has_explicit_time=has_explicit_time,
        frequency=get_array_module(frequency).array(frequency, np.float32),
        label_index=np.arange(len(num_events), dtype=np.int32),
        input_groups=tuple(inputs),
        target_groups=tuple(targets),
        max_event_count=int(num_events.max()),
        labels=labels,
    )
    return _finalize_examples(examples)


def _finalize_examples(examples: Examples) -> Examples:
    """Compute `spec`, and make the arrays read-only."""
    times = dict(zip(TIME_NAMES, np.asarray(examples.times).T, strict=True))
    spec = compute_dataset_spec(
        examples.inputs, np.asarray(examples.starts), times["max"], times["grace"]
    )
    return _make_read_only(copy.replace(examples, spec=spec))


def _make_read_only(examples: Examples) -> Examples:
    """Prevent writes to the arrays, so that `spec` and `fingerprint` remain valid."""
    for leaf in jax.tree.leaves(examples):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    return examples


def _validate_compatible_sets(parameter: str, sets: Iterable[Examples]) -> list[Examples]:
    """Return `sets` as a list of at least one set, all with the same groups and group sizes."""
    if isinstance(sets, Examples):
        raise ValueError(f"`{parameter}` must be a list of example sets, got one `Examples`.")
    sets = list(sets)
    if not sets or not all(isinstance(part, Examples) for part in sets):
        type_names = sorted({type(part).__name__ for part in sets})
        raise ValueError(
            f"`{parameter}` must contain at least one example set and nothing else, "
            f"got {type_names}."
        )
    sizes = [{"inputs": part.input_sizes, "targets": part.target_sizes} for part in sets]
    for index, part_sizes in enumerate(sizes):
        if part_sizes != sizes[0]:
            raise ValueError(
                f"All `{parameter}` must have the same groups and sizes, got {sizes[0]} for set 0 "
                f"and {part_sizes} for set {index}."
            )
    return sets


def _convert_groups(
    parameter: str, groups: Mapping[str, ArrayLike | OneHot] | None
) -> tuple[dict[str, Rows], dict[str, np.ndarray]]:
    """Return the rows by group name, and the event counts by the group's name in messages."""
    if not isinstance(groups, Mapping | None):
        raise TypeError(
            f'`{parameter}` must map group names to values, as in {{"name": array}}, got '
            f"{type(groups).__name__}."
        )
    rows, event_counts = {}, {}
    for name, values in (groups or {}).items():
        expression = f"{parameter}[{name!r}]"
        rows[name], event_counts[f"`{expression}`"] = build_group_rows(expression, values)
    return rows, event_counts


def _convert_names(names: Iterable[str], example_count: int) -> list[str]:
    if isinstance(names, str | set | frozenset):
        actual = f"a {type(names).__name__}"
    else:
        names = list(names)
        validate_concrete("names", names, "Pass strings, or omit it.")
        names = [str(name) for name in names]
        if len(names) == example_count:
            return names
        actual = format_count(len(names), "name")
    raise ValueError(
        f"`names` must be a list of length {example_count}, with one name for each example, "
        f"got {actual}."
    )


def _validate_event_counts(counts_by_source: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the `[example]` event counts, which must be equal for all sources."""
    if not counts_by_source:
        raise ValueError("`inputs` or `targets` must contain at least one group.")
    (first_source, expected), *other_sources = counts_by_source.items()
    for source, actual in other_sources:
        if len(actual) != len(expected):
            raise ValueError(
                f"Expected {format_count(len(expected), 'example')} in {source}, as in "
                f"{first_source}, got {len(actual)}."
            )
        for index in np.flatnonzero(actual != expected)[:1]:
            raise ValueError(
                f"Example {index} has {format_count(expected[index], 'event')} in {first_source}, "
                f"but {actual[index]} in {source}. Provide a value for every event, with NaN for "
                "an absent value."
            )
    return expected


def _concatenate_groups(parts: Sequence[Mapping[str, Rows]]) -> dict[str, Rows]:
    return {name: concatenate_rows([part[name] for part in parts]) for name in parts[0]}


def _concatenate_labels(sets: Sequence[Examples]) -> Labels:
    """Concatenate the names and procs. The distinct procs of the sets themselves are joined."""
    names: list[str] = []
    procs: dict[ProcKey, str] = {}
    set_procs: list[str] = []
    for part in sets:
        for (example_index, event_index), code in part.procs.items():
            if example_index is not None:
                procs[len(names) + example_index, event_index] = code
            elif code and code not in set_procs:
                set_procs.append(code)
        names += part.names
    if set_procs:
        procs[None, None] = "\n".join(set_procs)
    return Labels(names, procs)


def _shuffle_indices(key: Array, count: int) -> np.ndarray:
    """Return `jax.random.permutation(key, count)`, without compiling for each `count`."""
    # Only these random bits are a prefix of the bits of any larger shape.
    if jax.random.key_impl(key) != "threefry2x32" or not jax.threefry_partitionable.value:
        return np.asarray(jax.random.permutation(key, count))
    indices = np.arange(count)
    for _ in range(math.ceil(3 * math.log(count, 2**32 - 1))):
        key, round_key = jax.random.split(key)
        bits = jax.random.bits(round_key, (round_up_to_power_of_two(count),), jnp.uint32)
        sort_keys = np.asarray(bits)[:count]
        indices = indices[np.argsort(sort_keys, kind="stable")]
    return indices


def _contains_only_names(items: list[object] | np.ndarray) -> bool:
    if isinstance(items, np.ndarray):
        return items.ndim == 1 and items.dtype.kind in "UT"
    return all(isinstance(item, str) for item in items)


def _normalize_selection(selection: ArrayLike, example_count: int) -> np.ndarray:
    """Convert indices or a mask to non-negative indices, in time proportional to its length."""
    indices = np.asarray(selection)
    if isinstance(selection, tuple) or indices.ndim > 1:
        raise IndexError(
            "A set has one axis, so the index must be an integer, name, slice, list or mask, got "
            f"{type(selection).__name__} with shape {indices.shape}."
        )
    if not indices.size:
        return np.arange(0)
    if indices.dtype == bool and len(indices) == example_count:
        return np.flatnonzero(indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(
            f"The index must contain only integers or only names, or be a Boolean mask of length "
            f"{example_count}, got {indices.dtype} with length {len(indices)}."
        )
    for extreme in (indices.min(), indices.max()):
        _validate_index_range(int(extreme), example_count)
    return indices.astype(np.intp) % example_count


def _validate_index_range(index: int, example_count: int) -> None:
    if not -example_count <= index < example_count:
        raise IndexError(
            f"Index {index} is out of range for a set of {format_count(example_count, 'example')}."
        )
