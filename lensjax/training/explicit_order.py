"""Example indices that the caller of `train` gives as `order`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lensjax.training.run import Run

EXPLICIT = "EXPLICIT"
"""`Run.order` after a call with explicit indices."""


class ExplicitOrder(NamedTuple):
    """The batches of one call.

    Attributes:
        batches: `[member, update, example]`. The member axis may be a broadcast.
        initial_updates: Each member's update count at the start of the call.
    """

    batches: np.ndarray
    initial_updates: np.ndarray

    @property
    def is_shared(self) -> bool:
        return not self.batches.strides[0]

    def get_batches(self, update_counts: np.ndarray, length: int) -> np.ndarray:
        """Return the `length` batches that follow each member's `update_counts`."""
        offsets = (update_counts - self.initial_updates)[:, None] + np.arange(length)
        offsets = offsets.clip(max=self.batches.shape[1] - 1)
        return np.take_along_axis(self.batches, offsets[..., None], 1)

    def __str__(self) -> str:
        return EXPLICIT


def build_explicit_order(
    order: ArrayLike, run: Run, example_count: int, batch_size: int | None, update_count: int
) -> ExplicitOrder:
    """Validate `order`, which is `[index]`, `[update, example]` or `[member, update, example]`."""
    indices, member_count = np.asarray(order), run.model.members or 1
    if indices.dtype.kind not in "iu" or not 1 <= indices.ndim <= 3 or not indices.size:
        raise ValueError(
            "`order` must be a name such as 'PERMUTED', or integer indices as [index], "
            f"[update, example] or [member, update, example], got shape {indices.shape} and dtype "
            f"{indices.dtype}."
        )
    if indices.min() < 0 or indices.max() >= example_count:
        raise ValueError(
            f"`order` must have indices from 0 to {example_count - 1}, got indices from "
            f"{indices.min()} to {indices.max()}."
        )
    if indices.ndim == 1:
        size = batch_size or example_count
        indices = indices[: len(indices) // size * size].reshape(-1, size)
    elif batch_size not in (None, indices.shape[-1]):
        raise ValueError(
            f"`order` has batches of {indices.shape[-1]}, but `batch_size` is {batch_size}. Omit "
            "`batch_size`."
        )
    if indices.ndim == 3 and len(indices) != member_count:
        raise ValueError(f"`order` must have {member_count} members, got shape {indices.shape}.")
    if indices.shape[-2] < update_count:
        raise ValueError(
            f"`order` has indices for {indices.shape[-2]} batches of {indices.shape[-1]}, but "
            f"`updates` is {update_count}. Set `batch_size`, or repeat the indices with np.tile."
        )
    batches = np.broadcast_to(indices.astype(np.int32), (member_count, *indices.shape[-2:]))
    return ExplicitOrder(batches, np.atleast_1d(run.updates))
