"""The selection of members along the leading axis of an ensemble's arrays."""

from collections.abc import Iterable
from typing import SupportsIndex

import jax
import numpy as np

from lensjax.utils.arrays import get_array_module
from lensjax.utils.types import AnyArray
from lensjax.utils.validation import is_traced, materialize_iterators

type MemberIndex = SupportsIndex | Iterable[SupportsIndex]
"""One member's index, several indices, or a Boolean `[member]` mask."""


def parse_member_index(index: MemberIndex, member_count: int | None) -> AnyArray:
    """Return a scalar index, or a vector of indices."""
    if member_count is None:
        raise ValueError("This is not an ensemble, so it has no members.")
    index = materialize_iterators(index)
    indices: AnyArray = get_array_module(index).asarray(index)
    if indices.dtype == bool and indices.shape == (member_count,) and not is_traced(indices):
        indices = np.flatnonzero(indices)
    if indices.ndim > 1 or not indices.size or indices.dtype.kind not in "iu":
        raise ValueError(
            f"`index` must be an integer, a list of integers or a Boolean mask of length "
            f"{member_count}, and select at least one member, got {index!r}."
        )
    for value in () if is_traced(indices) else np.ravel(indices):
        if not -member_count <= int(value) < member_count:
            raise IndexError(f"There is no member {value} in an ensemble of {member_count}.")
    return indices


def select_member[T](tree: T, member_count: int | None, index: MemberIndex) -> T:
    """Index the leading axis of each leaf."""
    indices = parse_member_index(index, member_count)
    return jax.tree.map(lambda leaf: get_array_module(leaf, indices).asarray(leaf)[indices], tree)
