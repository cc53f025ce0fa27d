"""Pad example sets to common shapes, so that they share compiled programs or can be stacked."""

import copy
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from lensjax.examples.storage import DenseRows, Rows, SparseRows, round_up_to_power_of_two
from lensjax.utils.types import AnyArray

if TYPE_CHECKING:
    from lensjax.examples.example_set import Examples

_SMALL_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 14, 18)
_BUCKET_FACTORS = (24, 28, 36)  # Each larger bucket is one of these times a power of two.
_MAX_PADDED_SET_BYTES = 2**26  # A larger set is not padded, because that copies it.
_NEGLIGIBLE_BYTES = 2**21

_padded_sets: weakref.WeakKeyDictionary[Examples, Examples] = weakref.WeakKeyDictionary()


def round_up_to_bucket(count: int) -> int:
    """Return the smallest bucket of at least `count`. Four buckets cover any range [n, 2n].

    Examples:
        >>> [round_up_to_bucket(count) for count in (5, 19, 100)]
        [6, 24, 112]
    """
    buckets: tuple[int, ...] = _SMALL_BUCKETS
    scale = 1
    while count > buckets[-1]:
        buckets, scale = tuple(scale * factor for factor in _BUCKET_FACTORS), 2 * scale
    return next(bucket for bucket in buckets if bucket >= count)


def pad_examples(examples: Examples) -> Examples:
    """Return `examples.strip_metadata()` with the array shapes of all sets of similar size.

    The result is only for gathering batches: `batch(indices)` has the values of the original for
    -1 and for indices below `len(examples)`, and its length is the padded one. It is cached, with
    its arrays on the default device, for as long as `examples` exists.

    Args:
        examples: A set that is not traced. One of more than 64 MiB is not padded.
    """
    if examples not in _padded_sets:
        padded = examples.strip_metadata()
        if examples.nbytes <= _MAX_PADDED_SET_BYTES:
            [padded] = pad_to_common_shape([padded], round_up_to_power_of_two(len(examples)))
            with jax.ensure_compile_time_eval():  # The cache must not contain a caller's tracers.
                padded = jax.device_put(padded)
        _padded_sets[examples] = padded
    return _padded_sets[examples]


def pad_to_common_shape(sets: Sequence[Examples], example_capacity: int) -> list[Examples]:
    """Pad the arrays of each set to the same shapes, and give all the same `max_event_count`.

    Args:
        sets: Concrete sets of one length, whose groups have the same order and storage formats.
        example_capacity: The length of the padded sets.
    """
    example_count = len(sets[0])
    max_event_count = max(examples.max_event_count for examples in sets)
    event_totals = [len(examples.times) for examples in sets]

    def compute_capacity(total_count: int, max_per_example: int, item_bytes: int) -> int:
        """Return a capacity for events or entries that rarely depends on `total_count`.

        It is the worst case, divided by 3 for as long as it is large and the result suffices.
        """
        per_example = max_per_example
        while (
            len(sets) * example_capacity * per_example * item_bytes > _NEGLIGIBLE_BYTES
            and per_example // 3 * example_count >= max(total_count, 1)
        ):
            per_example //= 3
        return example_capacity * per_example

    rows_by_set = [examples.input_rows + examples.target_rows for examples in sets]
    dense_unit_count = sum(rows.size for rows in rows_by_set[0] if isinstance(rows, DenseRows))
    event_bytes = 4 * (dense_unit_count + sets[0].times.shape[1])
    event_capacity = compute_capacity(max(event_totals), max_event_count, event_bytes)
    if min(event_totals) < example_count * max_event_count:
        event_capacity += 1  # Otherwise the padded shapes could imply equal event counts.

    def pad_group(parts: Sequence[Rows]) -> list[Rows]:
        """Pad one group's rows in every set."""
        sparse_parts = [rows for rows in parts if isinstance(rows, SparseRows)]
        if not sparse_parts:
            return [DenseRows(_pad_array(rows.to_array(), event_capacity)) for rows in parts]
        max_entry_count = max(rows.max_entry_count for rows in sparse_parts)
        max_entry_count = max_entry_count and round_up_to_bucket(max_entry_count)
        max_entry_total = max(len(rows.units) for rows in sparse_parts)
        entry_capacity = compute_capacity(
            max_entry_total, max_event_count * max_entry_count, item_bytes=8
        )
        return [
            copy.replace(
                rows,
                starts=_pad_array(rows.starts, event_capacity + 1),
                units=_pad_array(rows.units, entry_capacity),
                values=_pad_array(rows.values, entry_capacity),
                default=_pad_array(rows.default, event_capacity),
                max_entry_count=max_entry_count,
            )
            for rows in sparse_parts
        ]

    padded_groups = map(pad_group, zip(*rows_by_set, strict=True))
    return [
        copy.replace(
            examples,
            input_rows=rows[: len(examples.input_rows)],
            target_rows=rows[len(examples.input_rows) :],
            starts=_pad_array(examples.starts, example_capacity + 1),
            times=_pad_array(examples.times, event_capacity),
            has_explicit_time=_pad_array(examples.has_explicit_time, event_capacity),
            frequency=_pad_array(examples.frequency, example_capacity),
            max_event_count=max_event_count,
            is_padded=True,
        )
        for examples, rows in zip(sets, zip(*padded_groups, strict=True), strict=True)
    ]


def _pad_array(array: AnyArray, length: int) -> np.ndarray:
    """Repeat the last row, so that offsets give empty ranges and no value range changes."""
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    if len(array):
        padded[len(array) :] = padded[len(array) - 1]
    return padded
