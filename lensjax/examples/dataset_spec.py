"""Static metadata about an example set, which remains available when its arrays are traced."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lensjax.examples.storage import Rows, select_ranges
from lensjax.utils.validation import is_traced

type TimeProfile = tuple[float, ...]
"""The max times of one example's events, in intervals and in descending order."""


@dataclass(frozen=True)
class DatasetSpec:
    """The facts about a set that an execution plan uses. `DatasetSpec()` means none are known.

    A spec is also valid for any selection of the set's examples, such as a batch.

    Attributes:
        complete_inputs: The input groups that are known to contain no NaN.
        max_time_profiles: The distinct profiles of the examples, without those that the profile
            with the largest sum dominates, or None if they are unknown. A profile dominates
            another if it has at least as many events and no smaller element. At any number of
            ticks per interval, the longest example and the longest event have a profile here.
        min_grace_time: No event is scored before this time. It is infinite if none ever is.
    """

    complete_inputs: frozenset[str] = frozenset()
    max_time_profiles: frozenset[TimeProfile] | None = None
    min_grace_time: float = 0.0


def compute_dataset_spec(
    inputs: Mapping[str, Rows], starts: np.ndarray, max_times: np.ndarray, grace_times: np.ndarray
) -> DatasetSpec:
    """Compute a set's spec on the host.

    Args:
        inputs: The rows of each input group. Traced rows are assumed to contain NaN.
        starts: The index of each example's first event, and then the total, `[example + 1]`.
        max_times: The max time of each event, `[event]`.
        grace_times: The grace time of each event, `[event]`.

    Returns:
        A spec that does not depend on the order of the examples.
    """
    is_scored = (grace_times < max_times) | (grace_times == 0)
    return DatasetSpec(
        complete_inputs=frozenset(
            name
            for name, rows in inputs.items()
            if not is_traced(rows) and rows.summary.is_complete
        ),
        max_time_profiles=_compute_max_time_profiles(starts, max_times),
        min_grace_time=float(grace_times.min(where=is_scored, initial=np.inf)),
    )


def _compute_max_time_profiles(starts: np.ndarray, max_times: np.ndarray) -> frozenset[TimeProfile]:
    event_counts = np.diff(starts)
    if max_times.min() == max_times.max():
        return frozenset([(float(max_times[0]),) * int(event_counts.max())])

    # One matrix for each event count, because padding to the longest example is not linear.
    example_order = np.argsort(event_counts, kind="stable")
    boundaries = np.flatnonzero(np.diff(event_counts[example_order])) + 1
    matrices = []
    for example_indices in np.split(example_order, boundaries):
        event_indices, _ = select_ranges(starts, example_indices)
        times = max_times[event_indices].reshape(len(example_indices), -1)
        matrices.append(_deduplicate_rows(np.sort(times, axis=1)[:, ::-1]))

    # Ties are broken by length and then by value, so that the order of examples has no effect.
    _, _, largest_profile = max(map(_rank_largest_profile, matrices))
    profiles = {largest_profile}
    for matrix in matrices:
        event_count = matrix.shape[1]
        if event_count <= len(largest_profile):
            is_dominated = np.all(matrix <= largest_profile[:event_count], axis=1)
            matrix = matrix[~is_dominated]
        profiles.update(map(tuple, matrix.tolist()))
    return frozenset(profiles)


def _rank_largest_profile(profiles: np.ndarray) -> tuple[float, int, TimeProfile]:
    """Return the sum, length and values of the row of `[profile, event]` with the largest sum."""
    sums = profiles.sum(axis=1, dtype=np.float64)
    largest_sum = sums.max()
    candidates = profiles[sums == largest_sum]
    return float(largest_sum), profiles.shape[1], tuple(max(candidates.tolist()))


def _deduplicate_rows(matrix: np.ndarray) -> np.ndarray:
    """Return the distinct rows in any order. Unlike `np.unique(axis=0)`, this does not sort."""
    row_dtype = np.dtype((np.void, matrix[0].nbytes))
    distinct_rows = set(np.ascontiguousarray(matrix).view(row_dtype).ravel().tolist())
    return np.frombuffer(b"".join(distinct_rows), matrix.dtype).reshape(len(distinct_rows), -1)
