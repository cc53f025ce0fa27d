"""Discrete responses from graded outputs: the nearest pattern, and the best unit in each slot."""

from collections.abc import Iterable
from enum import StrEnum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lensjax.examples.arrays import validate_concrete
from lensjax.metrics.validation import validate_threshold, validate_values
from lensjax.utils.validation import match_option, validate_count

NO_MATCH = -1


class Distance(StrEnum):
    """How an output is compared with a pattern."""

    EUCLIDEAN = "euclidean"
    COSINE = "cosine"


def match_nearest_pattern(
    outputs: ArrayLike, patterns: ArrayLike, distance: str = "euclidean"
) -> Array:
    """Find the pattern that is nearest to each output. A tie gives the lowest index.

    A unit that is NaN in a pattern is absent, and is excluded from the distance to that pattern.
    A pattern of only NaN is never matched, and a zero vector has no cosine distance to any other.

    Args:
        outputs: One group's outputs, `[..., unit]`.
        patterns: The candidates, `[pattern, unit]`.
        distance: "euclidean" or "cosine".

    Returns:
        int32 indices into `patterns`, `[...]`. The index is -1 if the output is not finite, as
        after an example's end, or if it has no distance to any pattern.

    Examples:
        >>> outputs = np.array([[0.2, 0.9], [0.6, 0.1], [np.nan, np.nan]])
        >>> lj.metrics.match_nearest_pattern(outputs, np.eye(2)).tolist()
        [1, 0, -1]
    """
    distance = match_option("value of `distance`", distance, Distance)
    outputs = validate_values("outputs", outputs, "unit")
    patterns = validate_values("patterns", patterns, "pattern", "unit")
    if patterns.shape[1:] != outputs.shape[-1:]:
        raise ValueError(
            f"`patterns` must be [pattern, unit] with the {outputs.shape[-1]} units of `outputs`, "
            f"got shape {patterns.shape}. For several sets of patterns, use `jax.vmap`."
        )
    return _find_nearest_pattern(outputs, patterns, distance)


def match_best_in_slot(
    outputs: ArrayLike,
    targets: ArrayLike,
    slot_sizes: Iterable[int],
    *,
    threshold: ArrayLike = 0.5,
) -> Array:
    """Test whether the most active unit of every slot has that slot's largest target.

    A tie with a unit that has a smaller target is incorrect. A slot is empty if its targets are
    all equal and at most `threshold`, and is then correct if no output exceeds `threshold`. A unit
    whose target is NaN is ignored, and so is a slot of such units.

    Args:
        outputs: One group's outputs, `[..., unit]`.
        targets: The targets, `[..., unit]`. The leading axes broadcast with those of `outputs`.
        slot_sizes: The number of consecutive units in each slot. The sizes must be concrete, and
            sum to the number of units.
        threshold: The value above which a unit is active in an empty slot.

    Returns:
        Whether all slots are correct, `[...]`. It is false if all targets are NaN, or if a unit
        with a target has a NaN output.

    Examples:
        >>> outputs = np.array([[0.4, 0.1, 0.2, 0.9], [0.4, 0.1, 0.9, 0.2]])
        >>> lj.metrics.match_best_in_slot(outputs, np.array([1, 0, 0, 1]), [2, 2]).tolist()
        [True, False]
    """
    outputs = validate_values("outputs", outputs, "unit")
    targets = validate_values("targets", targets, "unit")
    size_pairs = zip(outputs.shape[::-1], targets.shape[::-1], strict=False)
    can_broadcast = all(first == second or 1 in (first, second) for first, second in size_pairs)
    if outputs.shape[-1] != targets.shape[-1] or not can_broadcast:
        raise ValueError(
            "`outputs` and `targets` must have the same number of units and leading axes that "
            f"broadcast, got shapes {outputs.shape} and {targets.shape}."
        )
    sizes = _validate_slot_sizes(slot_sizes, outputs.shape[-1])
    return _match_slots(outputs, targets, validate_threshold(threshold), sizes)


@jax.jit(static_argnames="distance")
def _find_nearest_pattern(outputs: Array, patterns: Array, distance: Distance) -> Array:
    """Compare one pattern at a time, so that memory is proportional to the arguments."""

    def update_nearest(index: Array, nearest: tuple[Array, Array]) -> tuple[Array, Array]:
        is_present = ~jnp.isnan(patterns[index])
        pattern = jnp.where(is_present, patterns[index], 0)
        values = jnp.where(jnp.broadcast_to(is_present, outputs.shape), outputs, 0)
        if distance is Distance.COSINE:
            # The squared distance is then 2 - 2 cos, without cancellation at small angles.
            pattern, values = _normalize_vectors(pattern), _normalize_vectors(values)
        distances = jnp.square(values - jnp.broadcast_to(pattern, values.shape)).sum(-1)
        min_distances, indices = nearest
        is_nearer = (distances < min_distances) & is_present.any()
        return (
            jnp.where(is_nearer, distances, min_distances),
            jnp.where(is_nearer, jnp.asarray(index, jnp.int32), indices),
        )

    shape = outputs.shape[:-1]
    initial = jnp.full(shape, jnp.inf, outputs.dtype), jnp.full(shape, NO_MATCH, jnp.int32)
    _, indices = jax.lax.fori_loop(0, len(patterns), update_nearest, initial)
    return jnp.where(jnp.isfinite(outputs).all(-1), indices, NO_MATCH)


def _normalize_vectors(vectors: Array) -> Array:
    """Return unit vectors, or NaN for a zero vector. The first division prevents underflow."""
    vectors = vectors / jnp.abs(vectors).max(-1, keepdims=True)
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def _validate_slot_sizes(slot_sizes: Iterable[int], unit_count: int) -> tuple[int, ...]:
    if not np.iterable(slot_sizes):
        raise TypeError(f"`slot_sizes` must be a list with each slot's size, got {slot_sizes!r}.")
    # Iterating over a concrete JAX array under `jit` would give tracers.
    items = slot_sizes if isinstance(slot_sizes, Array) else list(slot_sizes)
    validate_concrete("slot_sizes", items, "Close over it, or make it a static argument.")
    sizes = [validate_count("Each of `slot_sizes`", size) for size in np.asarray(items).tolist()]
    if sum(sizes) != unit_count:
        raise ValueError(
            f"`slot_sizes` must sum to the {unit_count} units of `outputs`, got {sizes} with the "
            f"sum {sum(sizes)}."
        )
    return tuple(sizes)


@jax.jit(static_argnames="slot_sizes")
def _match_slots(
    outputs: Array, targets: Array, threshold: Array, slot_sizes: tuple[int, ...]
) -> Array:
    slot_indices = np.repeat(np.arange(len(slot_sizes)), slot_sizes)

    def reduce_slot_max(values: Array, mask: Array) -> Array:
        """Return `[slot, ...]` maxima of `[unit, ...]` values, or -inf if `mask` selects none."""
        masked = jnp.where(mask, values, -jnp.inf)
        return jax.ops.segment_max(masked, slot_indices, len(slot_sizes), indices_are_sorted=True)

    outputs, targets = (jnp.moveaxis(x, -1, 0) for x in jnp.broadcast_arrays(outputs, targets))
    is_present = ~jnp.isnan(targets)
    max_targets = reduce_slot_max(targets, is_present)
    is_competitor = targets < max_targets[slot_indices]
    target_outputs = reduce_slot_max(outputs, is_present & ~is_competitor)
    is_uniform = -reduce_slot_max(-targets, is_present) >= max_targets
    is_correct = jnp.where(
        is_uniform & (max_targets <= threshold),  # Also true of a slot without targets.
        target_outputs <= threshold,
        target_outputs > reduce_slot_max(outputs, is_competitor),
    )
    return is_correct.all(0) & is_present.any(0) & ~(is_present & jnp.isnan(outputs)).any(0)
