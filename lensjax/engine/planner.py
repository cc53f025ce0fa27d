"""The choice of an execution plan, from static information only."""

import functools
import math

import jax
import numpy as np

from lensjax.engine.blocks import GroupBlock
from lensjax.engine.packed_batch import convert_to_ticks
from lensjax.engine.packing import build_projection_blocks, pack_groups
from lensjax.engine.parameter_layout import ParameterLayout
from lensjax.engine.plan import ExecutionPlan, RecordSpec, Strategy
from lensjax.examples.batch import Batch
from lensjax.examples.dataset_spec import DatasetSpec
from lensjax.examples.example_set import Examples
from lensjax.examples.storage import SparsePatterns, SparseRows
from lensjax.network.architecture import BIAS, Architecture, GroupSpec
from lensjax.network.model import Model

# The values that a microbatch stores for its backward pass are limited to this count.
_MAX_RESIDUAL_COUNT = 2**23
# Matrix products are inefficient with fewer rows.
_MIN_EFFICIENT_MICROBATCH_SIZE = 64
_MAX_POOLED_MATRIX_SIZE = 2**11
_PLAIN_INPUT_TYPES = frozenset({"INPUT", "RESET_ON_EXAMPLE", "HARD_CLAMP"})


def build_execution_plan(
    model: Model,
    examples: Examples | Batch | None,
    batch_size: int,
    record_spec: RecordSpec,
    *,
    is_training: bool,
) -> ExecutionPlan:
    """Return the plan for batches of `examples`. It reads no array, so both may be traced.

    None stands for dense examples with any timing.
    """
    patterns: list[tuple[str, object]] = []
    if isinstance(examples, Examples):
        patterns = [*examples.inputs.items(), *examples.targets.items()]
    elif examples is not None:
        patterns = [*examples.input_patterns.items(), *examples.target_patterns.items()]
    sparse_groups = (name for name, x in patterns if isinstance(x, SparseRows | SparsePatterns))
    array_scopes = (scope for _, scope in model.settings.get_array_scopes(model.architecture))
    return _build_plan(
        model.architecture,
        DatasetSpec() if examples is None else examples.spec,
        batch_size,
        record_spec,
        is_training,
        frozenset(sparse_groups),
        frozenset(filter(None, array_scopes)),
    )


@functools.lru_cache(maxsize=64)
def build_stepwise_plan(architecture: Architecture) -> ExecutionPlan:
    """Return the plan for single ticks, in which each group but the bias has a state of its own."""
    blocks = tuple(GroupBlock((group,), group.name == BIAS) for group in architecture.groups)
    return ExecutionPlan(
        architecture=architecture,
        layout=ParameterLayout(blocks, build_projection_blocks(architecture, blocks)),
        strategy=Strategy.SINGLE_TICK,
        tick_count=1,
        microbatch_size=1,
        history_length=0,
        is_training=False,
        record_spec=RecordSpec(),
    )


def get_working_set_size() -> int:
    """Return how many activations to process together: what fits a cache or fills a GPU."""
    return 2**17 if jax.default_backend() == "cpu" else 2**22


@functools.lru_cache(maxsize=64)
def _build_plan(
    architecture: Architecture,
    dataset_spec: DatasetSpec,
    batch_size: int,
    record_spec: RecordSpec,
    is_training: bool,
    sparse_groups: frozenset[str],
    array_scopes: frozenset[str],
) -> ExecutionPlan:
    """`array_scopes` are the groups and projections with a setting for each unit or link."""
    tick_count, max_event_ticks = _count_ticks(architecture, dataset_spec)
    microbatch_size = _choose_microbatch_size(architecture, batch_size, tick_count)
    crosses_examples = architecture.type.truncates_derivatives and architecture.has_carry
    history_length = architecture.backprop_ticks - 1 if crosses_examples else 0
    # A constant group has no derivatives to record, and no state that a history could store.
    gradient_groups = {name for signal, name in record_spec.signals if signal.is_derivative}
    if history_length:
        gradient_groups |= architecture.groups_by_name.keys() - {BIAS}
    constant_groups = frozenset(
        group.name
        for group in architecture.groups
        if group.name not in gradient_groups and _is_constant(architecture, group, dataset_spec)
    )
    layout = _build_layout(
        architecture, constant_groups, sparse_groups, array_scopes, microbatch_size
    )
    crosses_ticks = not architecture.type.truncates_derivatives or architecture.backprop_ticks > 1
    has_fixed_ticks = max_event_ticks == 1 and not architecture.group_crit_required
    if architecture.type.has_phases:
        strategy = Strategy.BOLTZMANN
    elif tick_count == 1 and not (gradient_groups or architecture.type.has_initial_tick):
        strategy = Strategy.SINGLE_TICK
    elif is_training and has_fixed_ticks and not crosses_ticks:
        strategy = Strategy.TICK_PARALLEL
    else:
        strategy = Strategy.BPTT
    return ExecutionPlan(
        architecture=architecture,
        layout=layout,
        strategy=strategy,
        tick_count=tick_count,
        microbatch_size=microbatch_size,
        history_length=history_length,
        is_training=is_training,
        record_spec=record_spec,
    )


def _count_ticks(architecture: Architecture, dataset_spec: DatasetSpec) -> tuple[int, int]:
    """Return the most ticks that an example can last, and that an event can."""
    if dataset_spec.max_time_profiles is None or architecture.type.has_phases:
        return architecture.max_ticks, architecture.max_ticks
    profiles = [
        np.maximum(convert_to_ticks(np.float32(times), architecture.ticks_per_interval), 1)
        for times in dataset_spec.max_time_profiles
    ]
    example_ticks = max(int(ticks.sum(dtype=np.int64)) for ticks in profiles)
    return min(example_ticks, architecture.max_ticks), max(int(ticks.max()) for ticks in profiles)


def _choose_microbatch_size(architecture: Architecture, batch_size: int, tick_count: int) -> int:
    if architecture.has_carry:
        return 1
    unit_count = sum(group.size for group in architecture.groups if group.input_types) or 1
    residuals_per_tick = unit_count + sum(
        math.prod(architecture.get_projection_shape(projection))
        for projection in architecture.projections
        if architecture.get_group(projection.target).has("PRODUCT")
    )
    max_size = min(
        max(get_working_set_size() // unit_count, _MIN_EFFICIENT_MICROBATCH_SIZE),
        max(_MAX_RESIDUAL_COUNT // (residuals_per_tick * tick_count), 1),
    )
    return math.ceil(batch_size / math.ceil(batch_size / max_size))


def _is_constant(architecture: Architecture, group: GroupSpec, dataset_spec: DatasetSpec) -> bool:
    if group.name == BIAS:
        return True
    # A Boltzmann machine updates an input unit whose external input is absent.
    is_clamped = not architecture.type.has_phases or group.name in dataset_spec.complete_inputs
    return is_clamped and set(group.types) - {"USE_OUTPUT_HIST"} == _PLAIN_INPUT_TYPES


def _build_layout(
    architecture: Architecture,
    constant_groups: frozenset[str],
    sparse_groups: frozenset[str],
    array_scopes: frozenset[str],
    microbatch_size: int,
) -> ParameterLayout:
    """An array of settings requires its group or projection to have an array of its own."""
    unpacked_groups = sparse_groups | array_scopes
    for key in array_scopes & architecture.projections_by_key.keys():
        projection = architecture.projections_by_key[key]
        unpacked_groups |= {projection.source, projection.target}
    blocks = pack_groups(architecture, constant_groups, unpacked_groups, microbatch_size)
    projection_blocks = build_projection_blocks(architecture, blocks)
    pooled_indices = tuple(
        index
        for index, block in enumerate(projection_blocks)
        if blocks[block.source].size * blocks[block.target].size <= _MAX_POOLED_MATRIX_SIZE
        and block.projections[0].key not in array_scopes
    )
    return ParameterLayout(
        blocks, projection_blocks, pooled_indices if len(pooled_indices) > 1 else ()
    )
