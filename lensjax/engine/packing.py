"""The cost model that packs groups into blocks.

XLA has a fixed cost for each operation in a loop. Groups are packed wherever that saves more than
multiplying by the zeros between unconnected groups costs.
"""

import copy
import math
from collections.abc import Hashable, Sequence

from lensjax.engine.blocks import GroupBlock, ProjectionBlock
from lensjax.network.architecture import BIAS, Architecture, GroupSpec, ProjectionSpec
from lensjax.network.input_types import LINEAR_INPUTS

# Costs on a CPU, in multiply-adds.
_BLOCK_COST, _MATRIX_COST, _UNIT_COST, _WEIGHT_COST = 200_000, 60_000, 60, 8
_VECTOR_WIDTH = 16
_SEARCH_PASSES = 2


def pack_groups(
    architecture: Architecture,
    constant_groups: frozenset[str],
    unpacked_groups: frozenset[str],
    microbatch_size: int,
) -> tuple[GroupBlock, ...]:
    """Return the blocks, in the order of their first groups.

    Groups with equal types form a class, which is divided into blocks of a common group count.
    A coordinate descent over the classes minimizes the estimated cost of a tick.
    """
    unpacked_groups |= {source.group for group in architecture.groups for source in group.sources}
    classes: dict[Hashable, list[GroupSpec]] = {}
    for group in architecture.groups:
        class_key: Hashable = group.name
        if architecture.type.is_synchronous and group.name not in unpacked_groups:
            signature = copy.replace(group, name="", size=0), group.name in constant_groups
            class_key = signature if _is_packable(group) else group.name
        classes.setdefault(class_key, []).append(group)

    def build_blocks(group_counts: dict[Hashable, int]) -> tuple[GroupBlock, ...]:
        blocks = [
            GroupBlock(tuple(groups[start : start + count]), groups[0].name in constant_groups)
            for groups, count in zip(classes.values(), group_counts.values(), strict=True)
            for start in range(0, len(groups), count)
        ]
        return tuple(sorted(blocks, key=lambda block: architecture.scope_indices[block.spec.name]))

    group_counts = {class_key: len(groups) for class_key, groups in classes.items()}
    for _ in range(_SEARCH_PASSES):
        for class_key, groups in classes.items():
            candidates = sorted({math.ceil(len(groups) / n) for n in range(1, len(groups) + 1)})
            if len(candidates) > 1:
                costs = [
                    _estimate_tick_cost(
                        architecture, build_blocks(group_counts | {class_key: n}), microbatch_size
                    )
                    for n in candidates
                ]
                group_counts[class_key] = candidates[costs.index(min(costs))]
    return build_blocks(group_counts)


def build_projection_blocks(
    architecture: Architecture, blocks: Sequence[GroupBlock]
) -> tuple[ProjectionBlock, ...]:
    """Combine the projections between each pair of blocks. Parallel projections stay separate."""
    block_indices = {name: index for index, block in enumerate(blocks) for name in block.slices}
    combined: dict[tuple[int, int, str], list[ProjectionSpec]] = {}
    for projection in architecture.projections:
        suffix = projection.key.removeprefix(f"{projection.source}->{projection.target}")
        source, target = block_indices[projection.source], block_indices[projection.target]
        combined.setdefault((source, target, suffix), []).append(projection)

    def is_delayed(source: int, target: int) -> bool:
        # These outputs are equal on the previous tick, so the cheaper undelayed form is exact.
        is_steady = blocks[source].spec.name == BIAS or architecture.type.has_phases
        if architecture.lens_compatible and architecture.type.has_initial_tick:
            is_steady = False  # The first tick's links have no derivative, so they stay separate.
        if blocks[source].is_constant and is_steady:
            return False
        return architecture.type.is_synchronous or source >= target

    return tuple(
        ProjectionBlock(source, target, is_delayed(source, target), tuple(projections))
        for (source, target, _), projections in combined.items()
    )


def _is_packable(group: GroupSpec) -> bool:
    """Return whether each unit's computation is independent of the other units."""
    return (
        all(stage.is_elementwise for stage in group.stages)
        and all(error.per_unit for error in group.errors)
        and group.link_input in (*LINEAR_INPUTS, None)
        and not group.has_carry
        and not group.has("ADAPTIVE_GAIN", "MAX_CRIT")
        and not group.sources
    )


def _estimate_tick_cost(
    architecture: Architecture, blocks: Sequence[GroupBlock], microbatch_size: int
) -> float:
    padded_sizes = [math.ceil(block.size / _VECTOR_WIDTH) * _VECTOR_WIDTH for block in blocks]
    cost: float = sum(
        _BLOCK_COST + _UNIT_COST * microbatch_size * size
        for block, size in zip(blocks, padded_sizes, strict=True)
        if not block.is_constant
    )
    for projection_block in build_projection_blocks(architecture, blocks):
        source = blocks[projection_block.source]
        weight_count = source.size * padded_sizes[projection_block.target]
        products_per_tick = 1 / architecture.max_ticks if source.is_constant else 1
        cost += products_per_tick * (_MATRIX_COST + weight_count * (microbatch_size + _WEIGHT_COST))
    return cost
