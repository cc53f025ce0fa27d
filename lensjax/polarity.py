"""Polarity: a measure from 0 to 1 of how close a group's outputs are to the bounds of its range.

Examples:
    >>> stats = lj.polarity.init({"hidden": (0, 1), "output": (-1, 1)})
    >>> outputs = {"hidden": jnp.array([0.5, 1.0]), "output": jnp.array([-1.0, 1.0])}
    >>> print(lj.polarity.update(stats, outputs))
    {"hidden" 0.5} {"output" 1}
"""

import copy
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lensjax.outputs.output_type import count_units
from lensjax.outputs.state import GroupState, broadcast_field, validate_range
from lensjax.utils.arrays import (
    add_compensated,
    get_default_float,
    to_default_float,
    to_float_array,
    upcast_to_float32,
)
from lensjax.utils.tables import Table, Tabular
from lensjax.utils.types import AnyArray, Names
from lensjax.utils.validation import (
    is_traced,
    list_names,
    select_names,
    validate_count,
    validate_names,
)

__all__ = ["Polarity", "init", "logistic_cost", "merge", "of", "per_unit", "report", "reset",
           "update"]  # fmt: skip

type GroupRange = GroupState | tuple[ArrayLike, ArrayLike] | tuple[ArrayLike, ArrayLike, int]
"""A `GroupState`, `(min, max)` or `(min, max, size)`."""

_SUM_BLOCK_SIZE = 64


class PolarityAccumulator(NamedTuple):
    """One group's range, and the Kahan sums of its observations.

    Attributes:
        min_output: The lower bound of the range, or None if the caller stores the range.
        max_output: The upper bound of the range, or None if the caller stores the range.
        alive: A Boolean mask that is false for lesioned units. None means that all are alive.
        total: The polarity sums in row 0 and the observation counts in row 1, `[..., 2, unit]`.
            A group of unknown size has one column, which pools its units.
        compensation: The rounding error that `total` contains, with the same shape.

    Examples:
        >>> lj.polarity.init({"hidden": (0, 1, 3)}).accumulators[0].total.shape
        (2, 3)
    """

    min_output: ArrayLike | None
    max_output: ArrayLike | None
    alive: ArrayLike | None
    total: AnyArray
    compensation: AnyArray

    def add(self, sums: AnyArray) -> PolarityAccumulator:
        """Add observations with one step of Kahan summation.

        Args:
            sums: Polarity sums and observation counts, with the shape of `total`.

        Returns:
            The updated accumulator.

        Examples:
            >>> (accumulator,) = lj.polarity.init({"hidden": (0, 1, 1)}).accumulators
            >>> accumulator.add(np.array([[0.5], [1.0]])).total.tolist()
            [[0.5], [1.0]]
        """
        total, compensation = add_compensated(self.total, self.compensation, sums)
        return self._replace(total=total, compensation=compensation)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Polarity(Tabular):
    """The polarity statistics since the last reset, as a pytree. Create them with `init`.

    Attributes:
        accumulators: The accumulator of each group in `groups`.
        groups: The names of the groups that have both bounds.
        sizes: The number of units of each group in `groups`, or None if its units are pooled.
        unbounded_groups: The names of the groups that lack a bound, and so have no polarity.

    Examples:
        >>> stats = lj.polarity.init({"hidden": (0, 1, 3), "sum": lj.GroupState()})
        >>> stats.groups, stats.sizes, stats.unbounded_groups
        (('hidden',), (3,), ('sum',))
    """

    accumulators: tuple[PolarityAccumulator, ...]
    groups: tuple[str, ...] = jax.tree.static()
    sizes: tuple[int | None, ...] = jax.tree.static()
    unbounded_groups: tuple[str, ...] = jax.tree.static(default=())

    def __str__(self) -> str:
        """Format the means as LENS prints them."""
        if is_traced(self):
            return f"Polarity of {', '.join(self.groups)}"
        return " ".join(
            f'{{"{name}" {" ".join(f"{mean:g}" for mean in np.ravel(means))}}}'
            for name, means in report(self).items()
        )

    def _build_table(self) -> Table:
        means = dict.fromkeys(self.groups, "traced") if is_traced(self) else report(self)
        return Table("Polarity", ("group", "mean"), list(means.items()))


def of(y: ArrayLike, min_output: ArrayLike = 0.0, max_output: ArrayLike = 1.0) -> Array:
    """Compute the polarity of each output.

    `polarity = v * log2(v) + (1 - v) * log2(1 - v) + 1`, where
    `v = (y - min_output) / (max_output - min_output)`. At and beyond the bounds, the polarity is 1
    and its derivative is 0.

    Args:
        y: The outputs, `[..., unit]`.
        min_output: The lower bound, which broadcasts to `y`.
        max_output: The upper bound, which broadcasts to `y`.

    Returns:
        Values in [0, 1], with the shape and the float dtype of `y`. They are NaN for an infinite
        range.

    Examples:
        >>> lj.polarity.of(jnp.array([-1.0, 0.0, 1.0]), -1, 1).tolist()
        [1.0, 0.0, 1.0]
    """
    return _compute_polarity(to_float_array(y), *_convert_bounds(min_output, max_output))


def logistic_cost(y: ArrayLike, min_output: ArrayLike = 0.0, max_output: ArrayLike = 1.0) -> Array:
    """Compute `1 - polarity`, a penalty that drives outputs toward the bounds of their range.

    Args:
        y: The outputs, `[..., unit]`.
        min_output: The lower bound, which broadcasts to `y`.
        max_output: The upper bound, which broadcasts to `y`.

    Returns:
        Values in [0, 1], with the shape and the float dtype of `y`.

    Examples:
        >>> jax.grad(lambda y: lj.polarity.logistic_cost(y).sum())(jnp.array([0.0, 1.0])).tolist()
        [0.0, 0.0]
    """
    return _compute_cost(to_float_array(y), *_convert_bounds(min_output, max_output))


def init(groups: Mapping[str, GroupRange]) -> Polarity:
    """Create statistics with no observations.

    Args:
        groups: For each group name, `(min, max)`, `(min, max, size)` or a `GroupState`. A state
            that lacks a bound has no polarity, and "*" excludes it.

    Returns:
        Empty statistics.

    Examples:
        >>> print(lj.polarity.init({"hidden": (0, 1)}))
        {"hidden" nan}
    """
    states = {name: _to_group_state(name, group) for name, group in groups.items()}
    bounded_states = {
        name: state
        for name, state in states.items()
        if state.min_output is not None and state.max_output is not None
    }
    accumulators = tuple(
        PolarityAccumulator(
            min_output=state.min_output,
            max_output=state.max_output,
            alive=None if state.alive is None else state.alive != 0,
            total=_init_sums(state.size),
            compensation=_init_sums(state.size),
        )
        for state in bounded_states.values()
    )
    return Polarity(
        accumulators=accumulators,
        groups=tuple(bounded_states),
        sizes=tuple(state.size for state in bounded_states.values()),
        unbounded_groups=tuple(name for name in states if name not in bounded_states),
    )


def update(
    stats: Polarity,
    outputs: Mapping[str, ArrayLike],
    groups: Names = "*",
    *,
    where: ArrayLike | Mapping[str, ArrayLike] | None = None,
) -> Polarity:
    """Add one observation of each unit for every index along the leading axes of its outputs.

    Args:
        stats: The current statistics.
        outputs: The outputs, `[..., unit]`, by group name.
        groups: The groups to update. "*" selects every bounded group in `outputs`.
        where: A Boolean mask of the observations to include. It has the leading axes of the
            outputs, or all their axes to select units too. A mapping has one mask per group.

    Returns:
        The updated statistics.

    Examples:
        >>> stats, outputs = lj.polarity.init({"hidden": (0, 1)}), jnp.array([[0.5], [1.0]])
        >>> print(lj.polarity.update(stats, {"hidden": outputs}, where=jnp.array([False, True])))
        {"hidden" 1}
    """
    all_groups = stats.groups + stats.unbounded_groups
    validate_names("group", outputs, all_groups)
    requested_groups = list_names(groups)
    selected_groups = _select_groups(stats, requested_groups)
    for name in requested_groups:
        if name != "*" and name not in outputs:
            raise ValueError(f"`outputs` has no entry for group {name!r}, which `groups` lists.")
    selected_outputs = {
        name: to_float_array(outputs[name]) for name in selected_groups if name in outputs
    }
    if isinstance(where, Mapping):
        validate_names("group", where, all_groups)
    masks = {}
    for name in selected_outputs:
        mask = where.get(name) if isinstance(where, Mapping) else where
        masks[name] = None if mask is None else jnp.asarray(mask)
    sizes = {name: count_units(y) for name, y in selected_outputs.items()}
    return _accumulate_outputs(_fill_sizes(stats, sizes), selected_outputs, masks)


def report(stats: Polarity, groups: Names = "*") -> dict[str, float | AnyArray]:
    """Compute each group's mean polarity over all its units and observations.

    Args:
        stats: The statistics.
        groups: The groups to report.

    Returns:
        The mean by group name, or NaN for a group with no observations. It is a float, or an array
        if the statistics are traced or have leading axes.

    Examples:
        >>> stats = lj.polarity.init({"hidden": (0, 1)})
        >>> lj.polarity.report(lj.polarity.update(stats, {"hidden": jnp.array([0.5, 1.0])}))
        {'hidden': 0.5}
    """
    means: dict[str, float | AnyArray] = {}
    for name, sums in _compute_corrected_sums(stats, groups).items():
        mean = _compute_means(_sum_units(sums))[..., 0]
        means[name] = mean.item() if isinstance(mean, np.ndarray) and not mean.ndim else mean
    return means


def per_unit(stats: Polarity, groups: Names = "*") -> dict[str, AnyArray]:
    """Compute each unit's mean polarity, which shows which units are binary.

    Args:
        stats: The statistics.
        groups: The groups to report. Their sizes must be known.

    Returns:
        The means, `[..., unit]`, by group name. They are NaN for units with no observations.

    Examples:
        >>> stats = lj.polarity.init({"hidden": (0, 1)})
        >>> stats = lj.polarity.update(stats, {"hidden": jnp.array([0.5, 1.0])})
        >>> lj.polarity.per_unit(stats)["hidden"].tolist()
        [0.0, 1.0]
    """
    sums_by_group = _compute_corrected_sums(stats, groups)
    for name in sums_by_group:
        if stats.sizes[stats.groups.index(name)] is None:
            raise ValueError(
                f"Group {name!r} has no size, so its units are pooled. "
                "Pass (min, max, size), or a state from `Pipeline.init`, to `init`."
            )
    return {name: _compute_means(sums) for name, sums in sums_by_group.items()}


def reset(stats: Polarity, groups: Names = "*") -> Polarity:
    """Discard observations.

    Args:
        stats: The statistics.
        groups: The groups to reset.

    Returns:
        Statistics of the same shape, in which `groups` have no observations.

    Examples:
        >>> stats = lj.polarity.init({"hidden": (0, 1)})
        >>> print(lj.polarity.reset(lj.polarity.update(stats, {"hidden": jnp.array([0.5, 1.0])})))
        {"hidden" nan}
    """
    return _map_accumulators(_clear_sums, stats, _select_groups(stats, groups))


def merge(
    stats: Polarity,
    other: Polarity | None = None,
    groups: Names = "*",
    *,
    axis_name: Hashable | None = None,
) -> Polarity:
    """Combine the observations of two sets of statistics, or of mapped copies of one set.

    Without `other` and `axis_name`, this reduces the first axis, such as one that `jax.vmap` adds.

    Args:
        stats: The statistics.
        other: The statistics to add. Groups are matched by name.
        groups: The groups to merge. The remaining groups of `stats` are unchanged.
        axis_name: The mapped or device axis to reduce. It cannot be combined with `other`.

    Returns:
        Statistics with all the observations.

    Examples:
        >>> empty_stats = lj.polarity.init({"hidden": (0, 1)})
        >>> stats = lj.polarity.update(empty_stats, {"hidden": jnp.array([0.5, 0.5])})
        >>> other = lj.polarity.update(empty_stats, {"hidden": jnp.array([0.0, 1.0])})
        >>> print(lj.polarity.merge(stats, other))
        {"hidden" 0.5}
    """
    selected_groups = _select_groups(stats, groups)

    def merge_copies(accumulator: PolarityAccumulator) -> PolarityAccumulator:
        if axis_name is not None:
            accumulator = jax.lax.all_gather(accumulator, axis_name)
        return _reduce_first_axis(accumulator)

    if other is None:
        return _map_accumulators(merge_copies, stats, selected_groups)
    if axis_name is not None:
        raise ValueError(f"Pass `other` or `axis_name`, not both. Got axis_name={axis_name!r}.")
    validate_names("group in `other`:", selected_groups, other.groups)
    other = _fill_sizes(other, dict(zip(stats.groups, stats.sizes, strict=True)))
    stats = _fill_sizes(stats, dict(zip(other.groups, other.sizes, strict=True)))
    accumulators, sizes = list(stats.accumulators), list(stats.sizes)
    for name in selected_groups:
        index, other_index = stats.groups.index(name), other.groups.index(name)
        accumulator, other_accumulator = accumulators[index], other.accumulators[other_index]
        size, other_size = sizes[index], other.sizes[other_index]
        if size is None or other_size is None:
            accumulator = _pool_units(accumulator)
            other_accumulator = _pool_units(other_accumulator)
            sizes[index] = None
        elif size != other_size:
            raise ValueError(
                f"Group {name!r} must have the same size in `stats` and `other`, "
                f"got {size} and {other_size}."
            )
        accumulators[index] = _merge_accumulators(accumulator, other_accumulator)
    return copy.replace(stats, accumulators=tuple(accumulators), sizes=tuple(sizes))


def sum_polarity(y: Array, min: ArrayLike, max: ArrayLike, *masks: ArrayLike | None) -> Array:
    """Sum each unit's polarity and count its observations, over all leading axes.

    Args:
        y: The outputs, `[..., unit]`.
        min: The lower bound, which broadcasts to `y`.
        max: The upper bound, which broadcasts to `y`.
        *masks: Boolean masks that broadcast to `y`, or None. An observation is included where all
            the masks are true.

    Returns:
        The argument of `PolarityAccumulator.add`: the sums and the counts, `[2, unit]`, in at
        least float32.

    Examples:
        >>> sum_polarity(jnp.ones((3, 2)), 0.0, 1.0, jnp.array([True, False])).tolist()
        [[3.0, 0.0], [3.0, 0.0]]
    """
    polarities = _compute_polarity(upcast_to_float32(y), min, max)
    is_included = jnp.ones((1,) * y.ndim, bool)
    for mask in masks:
        if mask is not None:
            is_included &= broadcast_field("mask", mask, y, bool)
    sums = _sum_rows(jnp.where(is_included, polarities, 0).reshape(-1, y.shape[-1]))
    rows_per_mask_row = math.prod(y.shape[:-1]) // (math.prod(is_included.shape[:-1]) or 1)
    mask_counts = is_included.reshape(-1, is_included.shape[-1]).sum(0)
    counts = mask_counts.astype(sums.dtype) * rows_per_mask_row
    return jnp.stack([sums, jnp.broadcast_to(counts, sums.shape)])


def _convert_bounds(
    min_output: ArrayLike | None, max_output: ArrayLike | None
) -> tuple[AnyArray, AnyArray]:
    if min_output is None or max_output is None:
        raise ValueError(
            "Polarity requires a range. Pass both `min_output` and `max_output`, "
            f"got {min_output} and {max_output}."
        )
    validate_range(min_output, max_output)
    return to_default_float(min_output), to_default_float(max_output)


@jax.jit
def _compute_polarity(y: Array, min_output: Array, max_output: Array) -> Array:
    upcast_y = upcast_to_float32(y)
    min_output = broadcast_field("min_output", min_output, y, upcast_y.dtype)
    max_output = broadcast_field("max_output", max_output, y, upcast_y.dtype)
    # Polarity is undefined for an infinite range.
    max_output = jnp.where(jnp.isfinite(max_output - min_output), max_output, jnp.nan)
    scaled_y = (upcast_y - min_output) * (1 / (max_output - min_output))
    # At `max_output`, `scaled_y` can round to slightly less than 1.
    is_saturated = (scaled_y <= 0) | (scaled_y >= 1) | (upcast_y >= max_output)
    interior_polarity = _compute_interior_polarity(jnp.where(is_saturated, 0.5, scaled_y))
    return jnp.where(is_saturated, 1, interior_polarity).astype(y.dtype)


@jax.custom_jvp
def _compute_interior_polarity(v: Array) -> Array:
    """Evaluate the formula of `of` for `0 < v < 1`."""
    polarity = (v * jnp.log(v) + (1 - v) * jnp.log(1 - v) + math.log(2)) * (1 / math.log(2))
    return jnp.maximum(polarity, 0)


# JAX's default rule would return 0 near `v = 0.5`, where the polarity rounds to 0 or less.
_compute_interior_polarity.defjvps(
    lambda tangent, _, v: tangent * (jnp.log(v) - jnp.log(1 - v)) * (1 / math.log(2))
)


@jax.jit
def _compute_cost(y: Array, min_output: Array, max_output: Array) -> Array:
    return 1 - _compute_polarity(y, min_output, max_output)


@jax.jit
def _accumulate_outputs(
    stats: Polarity, outputs: dict[str, Array], masks: dict[str, Array | None]
) -> Polarity:
    accumulators = list(stats.accumulators)
    for name, y in outputs.items():
        index = stats.groups.index(name)
        accumulator, size, y = accumulators[index], stats.sizes[index], jnp.atleast_1d(y)
        if accumulator.total.ndim > 2:
            raise ValueError(
                f"`stats` has leading axes {accumulator.total.shape[:-2]}, from an ensemble or "
                "jax.vmap. Call jax.vmap(lj.polarity.update), or call lj.polarity.merge first."
            )
        if size not in (None, y.shape[-1]):
            raise ValueError(
                f"Group {name!r} has {size} units, but `outputs[{name!r}]` has shape {y.shape}."
            )
        sums = sum_polarity(
            y,
            cast(Array, accumulator.min_output),
            cast(Array, accumulator.max_output),
            _align_mask(masks[name], y),
            accumulator.alive,
        ).astype(accumulator.total.dtype)
        accumulators[index] = accumulator.add(sums if size else _sum_units(sums))
    return copy.replace(stats, accumulators=tuple(accumulators))


def _align_mask(mask: Array | None, y: Array) -> Array | None:
    """Validate a `where` mask, and add the unit axis if it has only the leading axes of `y`."""
    if mask is None:
        return None
    if mask.ndim not in (0, y.ndim - 1, y.ndim):
        raise ValueError(
            f"`where` must have the leading axes or all the axes of the output shape {y.shape}, "
            f"got shape {mask.shape}."
        )
    return broadcast_field("where", mask[..., None] if mask.ndim < y.ndim else mask, y, bool)


def _sum_rows(values: Array) -> Array:
    """Sum the rows by a tree reduction, so that the rounding error does not grow linearly."""
    blocked_row_count = len(values) // _SUM_BLOCK_SIZE * _SUM_BLOCK_SIZE
    if blocked_row_count <= _SUM_BLOCK_SIZE:
        return values.sum(0)
    block_sums = values[:blocked_row_count].reshape(-1, _SUM_BLOCK_SIZE, values.shape[1]).sum(1)
    # The barrier prevents XLA from merging the levels into one sequential reduction.
    return _sum_rows(jax.lax.optimization_barrier(block_sums)) + values[blocked_row_count:].sum(0)


def _sum_units(sums: AnyArray) -> AnyArray:
    """Reduce `[..., unit]` to `[..., 1]`."""
    if isinstance(sums, np.ndarray):
        return sums.sum(-1, keepdims=True)
    return _sum_rows(sums.reshape(-1, sums.shape[-1]).T).reshape(*sums.shape[:-1], 1)


def _map_accumulators(
    transform_fn: Callable[[PolarityAccumulator], PolarityAccumulator],
    stats: Polarity,
    groups: list[str],
) -> Polarity:
    """Apply `transform_fn` to the accumulators of `groups`."""
    accumulators = tuple(
        transform_fn(accumulator) if name in groups else accumulator
        for name, accumulator in zip(stats.groups, stats.accumulators, strict=True)
    )
    return copy.replace(stats, accumulators=accumulators)


def _map_sums(
    transform_fn: Callable[[AnyArray], AnyArray], accumulator: PolarityAccumulator
) -> PolarityAccumulator:
    """Apply `transform_fn` to `total` and `compensation`."""
    return accumulator._replace(
        total=transform_fn(accumulator.total),
        compensation=transform_fn(accumulator.compensation),
    )


def _clear_sums(accumulator: PolarityAccumulator) -> PolarityAccumulator:
    return _map_sums(jnp.zeros_like, accumulator)


def _pool_units(accumulator: PolarityAccumulator) -> PolarityAccumulator:
    return _map_sums(_sum_units, accumulator)


def _merge_accumulators(
    accumulator: PolarityAccumulator, other: PolarityAccumulator
) -> PolarityAccumulator:
    return accumulator.add(other.total).add(-other.compensation)


@jax.jit
def _reduce_first_axis(accumulators: PolarityAccumulator) -> PolarityAccumulator:
    if accumulators.total.ndim < 3:
        raise ValueError(
            "`stats` has no leading axis to merge. Pass `other`, `axis_name` or mapped statistics."
        )
    initial_carry = _clear_sums(jax.tree.map(lambda leaf: leaf[0], accumulators))
    merged_accumulator, _ = jax.lax.scan(
        lambda carry, accumulator: (_merge_accumulators(carry, accumulator), None),
        initial_carry,
        accumulators,
    )
    return merged_accumulator


def _to_group_state(name: str, group: GroupRange) -> GroupState:
    if isinstance(group, GroupState):
        return group
    if not isinstance(group, tuple | list) or len(group) not in (2, 3):
        raise ValueError(
            f"`groups[{name!r}]` must be (min, max), (min, max, size) or a GroupState, "
            f"got {group!r}."
        )
    size = validate_count(f"The size in `groups[{name!r}]`", group[2]) if len(group) == 3 else None
    return GroupState(min_output=group[0], max_output=group[1], size=size)


def _init_sums(size: int | None, leading_shape: tuple[int, ...] = ()) -> np.ndarray:
    return np.zeros((*leading_shape, 2, size or 1), get_default_float())


def _fill_sizes(stats: Polarity, known_sizes: Mapping[str, int | None]) -> Polarity:
    """Set the size of each group that has neither a size nor observations.

    Traced statistics are returned unchanged, because a loop's carry has a fixed shape.
    """
    if None not in stats.sizes or is_traced(stats):
        return stats
    accumulators, sizes = list(stats.accumulators), list(stats.sizes)
    for index, (name, accumulator) in enumerate(zip(stats.groups, stats.accumulators, strict=True)):
        if sizes[index] is None and not np.any(np.asarray(accumulator.total)):
            sizes[index] = known_sizes.get(name)
            zeros = _init_sums(sizes[index], accumulator.total.shape[:-2])
            accumulators[index] = accumulator._replace(total=zeros, compensation=zeros.copy())
    return copy.replace(stats, accumulators=tuple(accumulators), sizes=tuple(sizes))


def _select_groups(stats: Polarity, groups: Names) -> list[str]:
    names = list_names(groups)
    for name in names:
        if name in stats.unbounded_groups:
            raise ValueError(
                f"Group {name!r} has no polarity without a range. "
                "Set its `min_output` and `max_output`."
            )
    return select_names("group", names, stats.groups)


def _compute_corrected_sums(stats: Polarity, groups: Names) -> dict[str, AnyArray]:
    """Return `total - compensation` by group name, in float64 unless the values are traced."""
    sums = {}
    for name in _select_groups(stats, groups):
        accumulator = stats.accumulators[stats.groups.index(name)]
        terms = accumulator.total, accumulator.compensation
        total, compensation = terms if is_traced(terms) else np.asarray(terms, np.float64)
        sums[name] = total - compensation
    return sums


def _compute_means(sums: AnyArray) -> AnyArray:
    """Divide the polarity sums by the observation counts: `[..., 2, unit]` to `[..., unit]`."""
    with np.errstate(invalid="ignore"):
        return sums[..., 0, :] / sums[..., 1, :]
