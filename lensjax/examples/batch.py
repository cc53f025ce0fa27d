"""A batch of examples, padded to one number of events for use in compiled code."""

import copy
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from lensjax.examples.arrays import unwrap_containers
from lensjax.examples.dataset_spec import DatasetSpec
from lensjax.examples.storage import Patterns, gather_rows, to_dense
from lensjax.utils.validation import is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Examples padded to one number of events, as `Examples.batch` returns them.

    Attributes:
        input_patterns: Each group's dense or sparse inputs, `[example, event, unit]`. The values
            of padding events are unspecified, whereas `inputs` has NaN there.
        target_patterns: The same for the targets.
        times: The max, min and grace times in intervals, `[example, event, 3]`.
        num_events: The number of events before the padding, `[example]`. A blank example has 0.
        frequency: Each example's frequency, `[example]`.
        spec: Static metadata about the source set. Call `strip_metadata` on a copy whose times
            or inputs were replaced, because the metadata may no longer be true of it.

    Examples:
        >>> examples = lj.Examples.from_arrays({"input": [[[1], [2]], [[3]]]})
        >>> examples.batch([1, 0]).inputs["input"].tolist()
        [[[3.0], [nan]], [[1.0], [2.0]]]
    """

    input_patterns: dict[str, Patterns]
    target_patterns: dict[str, Patterns]
    times: Array
    num_events: Array
    frequency: Array
    spec: DatasetSpec = jax.tree.static(default=DatasetSpec())

    @property
    def inputs(self) -> dict[str, Array]:
        """Each group's inputs as a dense `[example, event, unit]` array, padded with NaN."""
        return self._mask_padding(self.input_patterns)

    @property
    def targets(self) -> dict[str, Array]:
        """Each group's targets as a dense `[example, event, unit]` array, padded with NaN."""
        return self._mask_padding(self.target_patterns)

    def batch(self, indices: ArrayLike | None = None) -> Batch:
        """Gather a batch from this one, as `Examples.batch` does from a set.

        Args:
            indices: Integer indices, `[example]`, which may be traced. The index -1 gives a blank
                example with no events. The default is all examples.

        Returns:
            A batch of `len(indices)` examples with the same padded length and `spec`.

        Examples:
            >>> batch = lj.Examples.from_arrays({"input": [[[1], [2]], [[3]]]}).batch()
            >>> batch.batch([1, -1, 0]).num_events.tolist()
            [1, 0, 2]
        """
        indices = validate_batch_indices(indices, len(self))
        batch = jax.tree.map(lambda leaf: gather_rows(leaf, indices), self)
        num_events = mask_blank_examples(batch.num_events, indices, len(self))
        return copy.replace(batch, num_events=num_events)

    def strip_metadata(self) -> Batch:
        """Return a copy with the default `spec`, so that batches of one shape share compiled code.

        Examples:
            >>> batch = lj.Examples.from_arrays({"input": [[1]]}).batch()
            >>> batch.strip_metadata().spec.max_time_profiles is None
            True
        """
        return copy.replace(self, spec=DatasetSpec())

    def __len__(self) -> int:
        return len(self.num_events)

    def _mask_padding(self, patterns_by_group: dict[str, Patterns]) -> dict[str, Array]:
        event_indices = jnp.arange(self.times.shape[1], dtype=self.num_events.dtype)
        is_valid = event_indices[None, :, None] < self.num_events[:, None, None]
        return {
            name: jnp.where(is_valid, to_dense(patterns), jnp.nan)
            for name, patterns in patterns_by_group.items()
        }


def validate_batch_indices(indices: ArrayLike | None, example_count: int) -> Array:
    """Return `indices`, or all indices for None, as int32. Traced values are not range-checked."""
    indices = np.arange(example_count) if indices is None else unwrap_containers("indices", indices)
    array = jnp.asarray(indices) if is_traced(indices) else np.asarray(indices)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(
            f"`indices` must be a one-dimensional integer array, got {array.dtype} with shape "
            f"{array.shape}."
        )
    if isinstance(array, np.ndarray):
        is_out_of_range = (array < -1) | (array >= example_count)
        if is_out_of_range.any():
            raise IndexError(
                f"`indices` must be from 0 to {example_count - 1}, or -1 for a blank example, "
                f"got {array[is_out_of_range][0]}."
            )
    return jnp.asarray(array, jnp.int32)


def mask_blank_examples(event_counts: Array, indices: Array, example_count: int) -> Array:
    """Return `event_counts` with 0 where `indices` is -1 or otherwise out of range."""
    return jnp.where((indices >= 0) & (indices < example_count), event_counts, 0)
