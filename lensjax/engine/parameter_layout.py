"""The conversion between one matrix for each projection and the arrays that the engine updates."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lensjax.engine.blocks import GroupBlock, ProjectionBlock
from lensjax.network.architecture import Architecture, GroupSpec
from lensjax.network.model import Params, build_params
from lensjax.utils.arrays import get_array_module
from lensjax.utils.types import AnyArray

type PackedMatrices = tuple[AnyArray, ...]
type PackedOptimized = tuple[PackedMatrices, dict[str, AnyArray]]
"""Arrays like those that an optimizer updates: the weights and the trainable settings."""


class PackedParams(NamedTuple):
    """A model's `params` in a `ParameterLayout`."""

    weights: PackedMatrices
    gains: dict[str, AnyArray]
    settings: dict[str, AnyArray]

    @property
    def optimized(self) -> PackedOptimized:
        return self.weights, self.settings


@dataclass(frozen=True)
class ParameterLayout:
    """One matrix for each projection block, except that the pooled ones share a final vector.

    Attributes:
        pooled_indices: The indices of small projection blocks. An optimizer then compiles and
            runs one set of kernels for all of them.
    """

    blocks: tuple[GroupBlock, ...]
    projection_blocks: tuple[ProjectionBlock, ...]
    pooled_indices: tuple[int, ...] = ()

    @functools.cached_property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """The shape of each projection block's matrix."""
        return tuple(
            (self.blocks[block.source].size, self.blocks[block.target].size)
            for block in self.projection_blocks
        )

    @functools.cached_property
    def weight_count(self) -> int:
        return sum(map(math.prod, self.shapes))

    def pack(self, params: Params) -> PackedParams:
        weights = self.pack_matrices(params["weights"])
        return PackedParams(weights, params["gains"], params.get("settings", {}))

    def unpack(self, params: PackedParams) -> Params:
        return build_params(self.unpack_matrices(params.weights), params.gains, params.settings)

    def pack_optimized(self, arrays: Mapping[str, AnyArray]) -> PackedOptimized:
        keys = {p.key for block in self.projection_blocks for p in block.projections}
        return self.pack_matrices(arrays), {key: x for key, x in arrays.items() if key not in keys}

    def unpack_optimized(self, packed: PackedOptimized) -> dict[str, AnyArray]:
        return self.unpack_matrices(packed[0]) | packed[1]

    def pack_matrices(self, matrices: Mapping[str, AnyArray]) -> PackedMatrices:
        """Pack a `[..., sender, receiver]` array for each projection, with zeros between them."""
        packed = [self._assemble_matrix(block, matrices) for block in self.projection_blocks]
        unpooled = [matrix for i, matrix in enumerate(packed) if i not in self.pooled_indices]
        if not self.pooled_indices:
            return tuple(unpooled)
        vectors = [packed[i].reshape(*packed[i].shape[:-2], -1) for i in self.pooled_indices]
        return (*unpooled, get_array_module(vectors).concatenate(vectors, -1))

    def unpack_matrices(self, packed: PackedMatrices) -> dict[str, AnyArray]:
        return {
            projection.key: matrix[
                ...,
                self.blocks[block.source].slices[projection.source],
                self.blocks[block.target].slices[projection.target],
            ]
            for block, matrix in zip(self.projection_blocks, self.split_pool(packed), strict=True)
            for projection in block.projections
        }

    def split_pool(self, packed: PackedMatrices) -> Sequence[AnyArray]:
        """Return the matrix of each projection block."""
        if not self.pooled_indices:
            return packed
        *matrices, pool = packed
        ends = itertools.accumulate(math.prod(self.shapes[i]) for i in self.pooled_indices[:-1])
        vectors = get_array_module(pool).split(pool, list(ends), -1)
        for index, vector in zip(self.pooled_indices, vectors, strict=True):
            matrices.insert(index, vector.reshape(*pool.shape[:-1], *self.shapes[index]))
        return matrices

    def get_scope_indices(self, architecture: Architecture) -> tuple[int | np.ndarray, ...]:
        """Return the settings scope of each packed array, or of each element if they differ."""
        scope_matrices = {
            key: np.broadcast_to(
                np.int32(architecture.scope_indices[key]),
                architecture.get_projection_shape(projection),
            )
            for key, projection in architecture.projections_by_key.items()
        }
        arrays = map(np.asarray, self.pack_matrices(scope_matrices))
        return tuple(array if np.ptp(array) else int(array.flat[0]) for array in arrays)

    def _assemble_matrix(
        self, block: ProjectionBlock, matrices: Mapping[str, AnyArray]
    ) -> AnyArray:
        parts = {(p.source, p.target): matrices[p.key] for p in block.projections}
        first_part, xp = next(iter(parts.values())), get_array_module(parts)
        senders, receivers = self.blocks[block.source].groups, self.blocks[block.target].groups
        if len(senders) == len(receivers) == 1:
            return first_part

        def get_part(sender: GroupSpec, receiver: GroupSpec) -> AnyArray:
            if (sender.name, receiver.name) in parts:
                return parts[sender.name, receiver.name]
            return xp.zeros((*first_part.shape[:-2], sender.size, receiver.size), first_part.dtype)

        rows = [xp.concatenate([get_part(s, r) for r in receivers], -1) for s in senders]
        return xp.concatenate(rows, -2)
