"""Immutable arrays that grow along their last axis in amortized constant time.

A series is a read-only view of a buffer with spare capacity. Only the buffer's latest view is
extended in place. Any other array is copied, so two branches never overwrite each other.
"""

import threading
import weakref

import numpy as np
from numpy.typing import ArrayLike

_append_lock = threading.Lock()


class _Buffer(np.ndarray):
    """It must own its memory, because NumPy makes the owner the `base` of each view."""

    latest_view: weakref.ref[np.ndarray]
    valid_counts: np.ndarray


def extend_series(series: ArrayLike, values: np.ndarray) -> np.ndarray:
    """Return the concatenation of `series` and `values` along the last axis."""
    series = np.asarray(series)
    start, dtype = series.shape[-1], np.result_type(series, values)
    end = start + values.shape[-1]
    with _append_lock:
        buffer, valid_counts = _find_buffer(series), count_valid(series) + count_valid(values)
        if buffer is None or buffer.shape[-1] < end or buffer.dtype != dtype:
            buffer = _Buffer((*series.shape[:-1], 2 * end), dtype)
            buffer[..., :start] = series
        buffer[..., start:end] = values
        view: np.ndarray = np.ndarray(
            (*series.shape[:-1], end), dtype, buffer, strides=buffer.strides
        )
        view.flags.writeable = False
        buffer.latest_view, buffer.valid_counts = weakref.ref(view), valid_counts
    return view


def count_valid(series: ArrayLike) -> np.ndarray:
    """Count the values along the last axis that are not NaN."""
    if (buffer := _find_buffer(series)) is not None:
        return buffer.valid_counts.copy()
    return np.asarray(np.count_nonzero(~np.isnan(np.asarray(series)), axis=-1))


def _find_buffer(series: ArrayLike) -> _Buffer | None:
    """Return the buffer whose latest view is `series`."""
    base = getattr(series, "base", None)
    return base if isinstance(base, _Buffer) and base.latest_view() is series else None
