"""Dense and sparse storage of one group's values, with one row for each event of a set."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.utils.types import AnyArray

# A group is stored sparse if it reaches either minimum and does not exceed the density.
_MIN_SPARSE_UNIT_COUNT = 512
_MIN_SPARSE_VALUE_COUNT = 2**23
_MAX_SPARSE_DENSITY = 1 / 8
# Up to this many entries for each event, elementwise selections are faster than a scatter.
_MAX_UNROLLED_ENTRY_COUNT = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparsePatterns:
    """Patterns that consist of a default value and a fixed number of entries.

    Attributes:
        units: Unit indices, `[..., entry]`. The index `size` marks a padding entry.
        values: The values of those units, `[..., entry]`.
        default: The value of all other units, `[...]`.
        size: The number of units in the group.
    """

    units: Array
    values: Array
    default: Array
    size: int = jax.tree.static()

    def to_dense(self) -> Array:
        """Return the patterns as `[..., unit]`."""
        shape = (*self.default.shape, self.size)
        dense = jnp.broadcast_to(self.default[..., None], shape)
        entry_count = self.units.shape[-1]
        if entry_count > _MAX_UNROLLED_ENTRY_COUNT:
            return jnp.put_along_axis(
                dense, self.units, self.values, -1, inplace=False, mode="drop"
            )
        unit_indices = jax.lax.broadcasted_iota(self.units.dtype, shape, len(shape) - 1)
        for entry in range(entry_count):
            unit, value = self.units[..., entry, None], self.values[..., entry, None]
            dense = jnp.where(unit_indices == unit, value, dense)
        return dense


type Patterns = Array | SparsePatterns


def get_pattern_size(patterns: Patterns) -> int:
    return patterns.size if isinstance(patterns, SparsePatterns) else patterns.shape[-1]


def to_dense(patterns: Patterns) -> Array:
    """Return dense or sparse `patterns` as `[..., unit]`."""
    return patterns.to_dense() if isinstance(patterns, SparsePatterns) else patterns


class ValueSummary(NamedTuple):
    """Whether a group has no NaN, and the range of its other values."""

    is_complete: bool
    minimum: float
    maximum: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseRows:
    """One group's `values` as `[event, unit]`."""

    values: AnyArray

    @property
    def size(self) -> int:
        """The number of units in the group."""
        return self.values.shape[1]

    @functools.cached_property
    def summary(self) -> ValueSummary:
        """The completeness and range of the values, computed on the host."""
        return _summarize_values(self.to_array())

    def get_arrays(self) -> tuple[AnyArray, ...]:
        """Return the stored arrays. Saved fingerprints depend on their order."""
        return (self.values,)

    def take(self, event_indices: np.ndarray) -> DenseRows:
        """Return a host copy of the rows at `event_indices`."""
        return DenseRows(self.to_array()[event_indices])

    def to_array(self) -> np.ndarray:
        """Return all events as a dense `[event, unit]` array."""
        return np.asarray(self.values)

    def gather_patterns(self, event_indices: Array) -> Patterns:
        """Return the patterns at `event_indices`, which may be traced and have any shape."""
        return gather_rows(self.values, event_indices)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseRows:
    """One group's values in compressed sparse row format, with a default for each event.

    Attributes:
        starts: `[event + 1]`. Event `e` has the entries from `starts[e]` to `starts[e + 1]`.
        units: Unit indices, `[entry]`.
        values: The values of those units, `[entry]`.
        default: The value of all other units, `[event]`.
        size: The number of units in the group.
        max_entry_count: An upper bound on the number of entries in one event.
    """

    starts: AnyArray
    units: AnyArray
    values: AnyArray
    default: AnyArray
    size: int = jax.tree.static()
    max_entry_count: int = jax.tree.static()

    @functools.cached_property
    def summary(self) -> ValueSummary:
        """The completeness and range of the values, computed on the host."""
        uses_default = np.diff(self.starts) < self.size
        used_defaults = np.asarray(self.default)[uses_default]
        return _summarize_values(np.concatenate([self.values, used_defaults]))

    def get_arrays(self) -> tuple[AnyArray, ...]:
        """Return the stored arrays. Saved fingerprints depend on their order."""
        return self.starts, self.units, self.values, self.default

    def take(self, event_indices: np.ndarray) -> SparseRows:
        """Return a host copy of the rows at `event_indices`."""
        starts, units, values, default = map(np.asarray, self.get_arrays())
        entry_indices, entry_counts = select_ranges(starts, event_indices)
        return SparseRows(
            starts=compute_offsets(entry_counts),
            units=units[entry_indices],
            values=values[entry_indices],
            default=default[event_indices],
            size=self.size,
            max_entry_count=self.max_entry_count,
        )

    def to_array(self) -> np.ndarray:
        """Return all events as a dense `[event, unit]` array."""
        dense = np.repeat(np.asarray(self.default)[:, None], self.size, axis=1)
        event_indices = np.repeat(np.arange(len(dense)), np.diff(self.starts))
        dense[event_indices, np.asarray(self.units)] = self.values
        return dense

    def gather_patterns(self, event_indices: Array) -> Patterns:
        """Return the patterns at `event_indices`, which may be traced and have any shape."""
        default = gather_rows(self.default, event_indices)
        shape = (*event_indices.shape, self.max_entry_count if len(self.units) else 0)
        entry_indices = gather_rows(self.starts, event_indices)[..., None]
        entry_indices += jax.lax.broadcasted_iota(entry_indices.dtype, shape, event_indices.ndim)
        is_valid = entry_indices < gather_rows(self.starts, event_indices + 1)[..., None]
        return SparsePatterns(
            units=jnp.where(is_valid, gather_rows(self.units, entry_indices), self.size),
            values=jnp.where(is_valid, gather_rows(self.values, entry_indices), default[..., None]),
            default=default,
            size=self.size,
        )


Rows = DenseRows | SparseRows  # Not a `type` statement, so that `isinstance` accepts it.


def build_rows_from_array(values: np.ndarray) -> Rows:
    """Store `[event, unit]` values as dense or sparse rows, according to size and density."""
    event_count, size = values.shape
    if not _should_store_sparse(0, event_count, size):  # Too small at any density.
        return DenseRows(values)
    default, is_entry = _find_entries(values)
    if not _should_store_sparse(int(np.count_nonzero(is_entry)), event_count, size):
        return DenseRows(values)
    return _compress_rows(values, default, is_entry)


def build_rows_from_entries(
    counts: np.ndarray, units: np.ndarray, values: np.ndarray, default: np.ndarray, size: int
) -> Rows:
    """Store entries as dense or sparse rows, according to size and density.

    Args:
        counts: The number of entries in each event, `[event]`.
        units: Unit indices, `[entry]`, ordered by event and distinct within each event.
        values: The values of those units, `[entry]`.
        default: The value of all other units, `[event]`.
        size: The number of units in the group.

    Returns:
        One row for each event.
    """
    rows = _build_sparse_rows(counts, units, values, default, size)
    is_sparse = _should_store_sparse(len(units), len(counts), size)
    return rows if is_sparse else DenseRows(rows.to_array())


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """Concatenate rows of one group size, and choose the storage format again."""
    if all(isinstance(part, DenseRows) for part in parts):
        return build_rows_from_array(np.concatenate([part.to_array() for part in parts]))
    sparse_parts = [as_sparse(part) for part in parts]
    return build_rows_from_entries(
        counts=np.concatenate([np.diff(part.starts) for part in sparse_parts]),
        units=np.concatenate([part.units for part in sparse_parts]),
        values=np.concatenate([part.values for part in sparse_parts]),
        default=np.concatenate([part.default for part in sparse_parts]),
        size=parts[0].size,
    )


def as_sparse(rows: Rows) -> SparseRows:
    """Return `rows` in the sparse format, regardless of their size and density."""
    if isinstance(rows, SparseRows):
        return rows
    values = rows.to_array()
    return _compress_rows(values, *_find_entries(values))


def gather_rows(values: AnyArray, indices: Array) -> Array:
    """Return `values[indices]`, with out-of-range indices clipped, so that -1 selects row 0."""
    return jnp.take(values, indices, axis=0, mode="clip")


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the start of each consecutive range of length `counts`, and then the total."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + count)` for each pair of `starts` and `counts`."""
    return np.repeat(starts - compute_offsets(counts)[:-1], counts) + np.arange(counts.sum())


def select_ranges(offsets: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate `range(offsets[i], offsets[i + 1])` for `indices`. Also return the lengths."""
    starts = offsets[indices]
    counts = offsets[indices + 1] - starts
    return concatenate_ranges(starts, counts), counts


def _summarize_values(values: np.ndarray) -> ValueSummary:
    return ValueSummary(
        is_complete=not np.isnan(values).any(),
        minimum=float(np.fmin.reduce(values, None)),
        maximum=float(np.fmax.reduce(values, None)),
    )


def _should_store_sparse(entry_count: int, event_count: int, size: int) -> bool:
    value_count = event_count * size
    is_large = size >= _MIN_SPARSE_UNIT_COUNT or value_count >= _MIN_SPARSE_VALUE_COUNT
    return is_large and entry_count <= value_count * _MAX_SPARSE_DENSITY


def _find_entries(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's more frequent default, 0 or NaN, and a mask of the other values."""
    is_nan, is_zero = np.isnan(values), values == 0
    defaults_to_nan = np.count_nonzero(is_nan, axis=1) > np.count_nonzero(is_zero, axis=1)
    is_default = np.where(defaults_to_nan[:, None], is_nan, is_zero)
    return np.where(defaults_to_nan, np.nan, 0), ~is_default


def _compress_rows(values: np.ndarray, default: np.ndarray, is_entry: np.ndarray) -> SparseRows:
    event_indices, units = np.nonzero(is_entry)
    counts = np.bincount(event_indices, minlength=len(values))
    return _build_sparse_rows(counts, units, values[event_indices, units], default, values.shape[1])


def _build_sparse_rows(
    counts: np.ndarray, units: np.ndarray, values: np.ndarray, default: np.ndarray, size: int
) -> SparseRows:
    return SparseRows(
        starts=compute_offsets(counts),
        units=units.astype(np.int32, copy=False),
        values=values.astype(np.float32, copy=False),
        default=default.astype(np.float32, copy=False),
        size=size,
        max_entry_count=int(counts.max(initial=0)),
    )
