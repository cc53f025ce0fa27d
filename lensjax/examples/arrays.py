"""Validate the arrays that users provide, and convert them to one row for each event."""

import math
from collections.abc import Iterator, KeysView, Sequence, ValuesView
from dataclasses import dataclass
from typing import Protocol, TypeGuard

import jax
import numpy as np
from numpy.typing import ArrayLike

from lensjax.examples.storage import Rows, build_rows_from_array, build_rows_from_entries
from lensjax.utils.types import PyTree
from lensjax.utils.validation import validate_count

_SEQUENCE_TYPES = list | tuple | Iterator | KeysView | ValuesView
_SCALAR_TYPES = int | float | str | np.generic


class _SparseArray(Protocol):
    """The members of a SciPy sparse array or matrix that are used. SciPy is not a dependency."""

    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]
    data: np.ndarray

    def tocoo(self, copy: bool) -> _SparseArray: ...
    def toarray(self) -> np.ndarray: ...
    def sum_duplicates(self) -> None: ...
    def eliminate_zeros(self) -> None: ...


@dataclass(frozen=True)
class OneHot:
    """One-hot patterns for `Examples.from_arrays`, specified by the index of the active unit.

    Attributes:
        units: Integer indices as `[example]`, `[example, event]`, or a list of sequences of any
            lengths. The index -1 makes every unit absent on that event.
        size: The number of units in the group.

    Examples:
        >>> words = lj.OneHot([[2, 0], [1]], size=3)
        >>> lj.Examples.from_arrays(inputs={"word": words})[0].inputs["word"].tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """

    units: ArrayLike
    size: int

    def __post_init__(self) -> None:
        # An iterator could otherwise be used for only one group.
        object.__setattr__(self, "units", unwrap_containers("units", self.units))


def unwrap_containers(parameter: str, values: object) -> PyTree:
    """Convert `values` to nested lists and arrays, which NumPy converts without losing anything.

    Iterators become lists, and the missing value of pandas becomes NaN. A masked value at any
    depth is rejected, because NumPy would use the number behind the mask.
    """
    if isinstance(values, _SEQUENCE_TYPES):
        items = list(values)
        if all(issubclass(item_type, _SCALAR_TYPES) for item_type in set(map(type, items))):
            return items
        return [unwrap_containers(parameter, item) for item in items]
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"`{parameter}` is or contains a masked array. Fill it, as with `.filled(np.nan)`."
        )
    if _is_sparse_array(values):
        return values.toarray()
    if hasattr(values, "__array__") and not isinstance(values, jax.Array):
        array = np.asarray(values)
        return unwrap_containers(parameter, array.tolist()) if array.dtype == object else array
    return math.nan if type(values).__name__ == "NAType" else values


def build_group_rows(parameter: str, values: ArrayLike | OneHot) -> tuple[Rows, np.ndarray]:
    """Return one group's rows, and each example's event count. Errors name `parameter`."""
    if isinstance(values, OneHot):
        return _build_one_hot_rows(parameter, values)
    if _is_sparse_array(values):
        return _build_rows_from_sparse_arrays(parameter, [values], has_example_axis=True)
    items: PyTree = values
    if isinstance(items, _SEQUENCE_TYPES):
        items = list(items)
        if items and all(map(_is_sparse_array, items)):
            return _build_rows_from_sparse_arrays(parameter, items, has_example_axis=False)
    patterns, event_counts = flatten_events(parameter, unwrap_containers(parameter, items), 1)
    _validate_unit_count(parameter, patterns.shape[1])
    return build_rows_from_array(convert_pattern_values(parameter, patterns)), event_counts


def flatten_events(
    parameter: str, values: ArrayLike, event_rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the events of all examples.

    Args:
        parameter: The name of `values` in error messages.
        values: `[example, ...]`, `[example, event, ...]`, or a list of `[event, ...]` arrays, as
            `unwrap_containers` returns them.
        event_rank: The number of axes in one event: 1 for a pattern and 0 for a scalar.

    Returns:
        The values as `[event, ...]`, and the event counts as `[example]`.
    """
    expected_shapes = (
        "[example, unit] or [example, event, unit]"
        if event_rank
        else "[example] or [example, event]"
    )
    try:
        if isinstance(values, list) and values and np.ndim(values[0]) == event_rank + 1:
            events, event_counts = np.concatenate(values), np.array(list(map(len, values)))
        else:
            events, event_counts = np.asarray(values), None
    except ValueError:
        raise ValueError(
            f"`{parameter}` must be {expected_shapes}, with the same shape for every event."
        ) from None
    if event_counts is None:
        shape = events.shape
        if len(shape) not in (event_rank + 1, event_rank + 2):
            raise ValueError(f"`{parameter}` must be {expected_shapes}, got shape {shape}.")
        event_counts = np.full(shape[0], shape[1] if len(shape) == event_rank + 2 else 1)
        events = events.reshape(event_counts.sum(), *shape[len(shape) - event_rank :])
    return events, _validate_not_empty(parameter, event_counts)


def convert_pattern_values(parameter: str, values: ArrayLike) -> np.ndarray:
    """Return a float32 copy, which the caller cannot modify. Infinite values are rejected."""
    try:
        with np.errstate(over="ignore"):
            converted = np.array(values, np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{parameter}` must be numeric ({error}).") from None
    if np.isinf(converted).any():
        raise ValueError(
            f"`{parameter}` contains a value that is infinite in float32. "
            "Use NaN for an absent value."
        )
    return converted


def convert_non_negative_values(parameter: str, values: ArrayLike) -> np.ndarray:
    """Return a float32 copy. Negative, infinite and NaN values are rejected."""
    converted = convert_pattern_values(parameter, unwrap_containers(parameter, values))
    is_valid = converted >= 0
    if not is_valid.all():
        raise ValueError(f"`{parameter}` must be non-negative, got {converted[~is_valid].flat[0]}.")
    return converted


def _validate_unit_count(parameter: str, unit_count: int) -> None:
    if not unit_count:
        raise ValueError(f"`{parameter}` must have at least one unit, got 0.")


def _validate_not_empty(parameter: str, event_counts: np.ndarray) -> np.ndarray:
    if not len(event_counts):
        raise ValueError(f"`{parameter}` must contain at least one example, got 0.")
    if not event_counts.all():
        raise ValueError(
            f"Each example in `{parameter}` must have at least one event, but example "
            f"{event_counts.argmin()} has 0."
        )
    return event_counts


def _is_sparse_array(values: object) -> TypeGuard[_SparseArray]:
    return hasattr(type(values), "tocoo")


def _build_rows_from_sparse_arrays(
    parameter: str, arrays: Sequence[_SparseArray], has_example_axis: bool
) -> tuple[Rows, np.ndarray]:
    """Convert one array of all examples, or an array for each, without a dense intermediate."""
    size, event_counts = arrays[0].shape[-1], []
    entry_counts, units, values = [], [], []
    for array in arrays:
        example_shape = array.shape[1:] if has_example_axis else array.shape
        if len(example_shape) not in (1, 2) or example_shape[-1] != size:
            raise ValueError(
                f"`{parameter}` must be [example, unit] or [example, event, unit], with the same "
                f"shape for every event, got a sparse array with shape {array.shape}."
            )
        example_count = array.shape[0] if has_example_axis else 1
        event_counts += [math.prod(example_shape[:-1])] * example_count
        entries = array.tocoo(copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        flat_indices = np.ravel_multi_index(entries.coords, array.shape)
        order = np.argsort(flat_indices)
        event_indices, unit_indices = np.divmod(flat_indices[order], size)
        entry_counts.append(np.bincount(event_indices, minlength=math.prod(array.shape[:-1])))
        units.append(unit_indices)
        values.append(convert_pattern_values(parameter, entries.data[order]))
    _validate_unit_count(parameter, size)
    validated_counts = _validate_not_empty(parameter, np.array(event_counts))
    rows = build_rows_from_entries(
        counts=np.concatenate(entry_counts),
        units=np.concatenate(units),
        values=np.concatenate(values),
        default=np.zeros(sum(event_counts), np.float32),
        size=size,
    )
    return rows, validated_counts


def _build_one_hot_rows(parameter: str, one_hot: OneHot) -> tuple[Rows, np.ndarray]:
    size = validate_count(f"`{parameter}.size`", one_hot.size)
    units, event_counts = flatten_events(parameter, one_hot.units, event_rank=0)
    requirement = f"`{parameter}` must contain unit indices from 0 to {size - 1}, or -1 for absent"
    if units.dtype.kind not in "iu":
        raise ValueError(f"{requirement}, got dtype {units.dtype}.")
    if units.min() < -1 or units.max() >= size:
        raise ValueError(f"{requirement}, got indices from {units.min()} to {units.max()}.")
    is_present = units >= 0
    rows = build_rows_from_entries(
        counts=is_present.astype(np.int32),
        units=units[is_present],
        values=np.ones(is_present.sum(), np.float32),
        default=np.where(is_present, 0, np.nan),
        size=size,
    )
    return rows, event_counts
