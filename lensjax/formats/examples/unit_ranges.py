"""Vectorized conversion of an example file's ranges to the rows of one group."""

from typing import NamedTuple

import numpy as np

from lensjax.examples.storage import (
    Rows,
    build_rows_from_array,
    build_rows_from_entries,
    concatenate_ranges,
)

_CHUNK_SIZE = 2**17  # Values copied in one operation, so that their indices fit in the CPU cache.
_MAX_SPARSE_DENSITY = 1 / 8


class UnitRanges(NamedTuple):
    """Ranges of consecutive units, sorted by event and then in file order. Each field is `[range]`.

    Unit `first_unit + k` receives `values[value_offset + k * value_stride]` for `k < length`.
    `value_stride` is 1 for a dense range and 0 for a sparse range.
    """

    event: np.ndarray
    first_unit: np.ndarray
    length: np.ndarray
    value_offset: np.ndarray
    value_stride: np.ndarray

    def select_ranges(self, selection: np.ndarray | slice) -> UnitRanges:
        """Index every field with `selection`."""
        return UnitRanges(*(column[selection] for column in self))

    def clip_to_group(self, group_start: int, group_size: int) -> UnitRanges:
        """Return the intersections with one group, with unit indices relative to `group_start`."""
        group_end = group_start + group_size
        ranges = self.select_ranges(
            (self.first_unit < group_end) & (self.first_unit + self.length > group_start)
        )
        first_unit = np.maximum(ranges.first_unit, group_start)
        skipped_count = first_unit - ranges.first_unit
        return UnitRanges(
            event=ranges.event,
            first_unit=first_unit - group_start,
            length=np.minimum(ranges.first_unit + ranges.length, group_end) - first_unit,
            value_offset=ranges.value_offset + skipped_count * ranges.value_stride,
            value_stride=ranges.value_stride,
        )

    def expand_entries(self, values: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each unit's index in a flattened `[event, unit]` array, and its value."""
        offsets = concatenate_ranges(np.zeros_like(self.length), self.length)
        first_indices = self.event * np.int64(group_size) + self.first_unit
        flat_indices = np.repeat(first_indices, self.length) + offsets
        offsets *= np.repeat(self.value_stride, self.length)
        return flat_indices, values[np.repeat(self.value_offset, self.length) + offsets]


def convert_fills_to_defaults(
    ranges: UnitRanges, values: np.ndarray, defaults: np.ndarray, group_size: int
) -> tuple[UnitRanges, np.ndarray]:
    """Convert each range that fills the group with one value to a default, so `{0} *` is sparse.

    Returns the ranges that follow the last fill of their event, and the new `[event]` defaults.
    """
    fill_indices = np.flatnonzero((ranges.length == group_size) & (ranges.value_stride == 0))
    last_fill = np.full(len(defaults), -1)
    np.maximum.at(last_fill, ranges.event[fill_indices], fill_indices)
    has_fill = last_fill >= 0
    # Not one expression: mypy 2.5 takes exponential time on nested ndarray subscripts.
    last_fill_indices = last_fill[has_fill]
    value_offsets = ranges.value_offset[last_fill_indices]
    defaults = defaults.copy()
    defaults[has_fill] = values[value_offsets]
    is_after_fill = np.arange(len(ranges.event)) > last_fill[ranges.event]
    return ranges.select_ranges(is_after_fill), defaults


def build_rows_from_ranges(
    ranges: UnitRanges, values: np.ndarray, defaults: np.ndarray, group_size: int
) -> Rows:
    """Apply `ranges` to the `[event]` defaults. A later range overwrites an earlier range."""
    if ranges.length.sum() > len(defaults) * group_size * _MAX_SPARSE_DENSITY:
        return build_rows_from_array(_fill_dense_array(ranges, values, defaults, group_size))
    flat_indices, entry_values = ranges.expand_entries(values, group_size)
    flat_indices, last_occurrences = np.unique(flat_indices[::-1], return_index=True)
    events, units = np.divmod(flat_indices, group_size)
    entry_values, entry_defaults = entry_values[::-1][last_occurrences], defaults[events]
    are_both_nan = np.isnan(entry_values) & np.isnan(entry_defaults)
    is_stored = (entry_values != entry_defaults) & ~are_both_nan
    entry_counts = np.bincount(events[is_stored], minlength=len(defaults))
    return build_rows_from_entries(
        entry_counts, units[is_stored], entry_values[is_stored], defaults, group_size
    )


def _fill_dense_array(
    ranges: UnitRanges, values: np.ndarray, defaults: np.ndarray, group_size: int
) -> np.ndarray:
    dense_values = np.repeat(defaults, group_size)
    boundaries = np.flatnonzero(np.diff(np.cumsum(ranges.length) // _CHUNK_SIZE)) + 1
    for start, stop in zip([0, *boundaries], [*boundaries, None], strict=True):
        chunk = ranges.select_ranges(slice(start, stop))
        flat_indices, entry_values = chunk.expand_entries(values, group_size)
        dense_values[flat_indices] = entry_values  # A repeated index receives its last value.
    return dense_values.reshape(-1, group_size)
