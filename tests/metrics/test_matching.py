"""The nearest pattern, and the best unit in each slot."""

import functools

import jax
import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from lensjax.metrics import match_best_in_slot, match_nearest_pattern

DISTANCES = ["euclidean", "cosine"]


@pytest.mark.parametrize("distance", DISTANCES)
def test_nearest_pattern_agrees_with_scipy(distance, compilations):
    match = jax.jit(
        jax.vmap(functools.partial(match_nearest_pattern, distance=distance), (0, None))
    )
    for seed in range(2):
        rng = np.random.default_rng(seed)
        outputs, patterns = rng.normal(size=(2, 3, 9, 5)), rng.normal(size=(20, 5))
        expected = cdist(outputs.reshape(-1, 5), patterns, distance).argmin(-1).reshape(2, 3, 9)
        assert_array_equal(match(outputs, patterns), expected)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    ("output", "patterns", "euclidean_index", "cosine_index"),
    [
        ([1000, 0], [[1000, 0.02], [1000, 0.01], [1000, 0.03]], 1, 1),
        ([1e-30, 0], [[0, 1], [2, 0], [-3, 0]], 0, 1),
        ([1, 0], [[0, 1], [1, 0], [1, 0]], 1, 1),
        ([0, 0], [[1, 1], [0, 1], [0, 0]], 2, -1),
        ([1, 0], [[0, 0], [-1, 0], [0, 0]], 0, 1),
        ([1, 5], [[nan, nan], [1, 4], [1, nan]], 2, 2),
        ([1, nan], [[1, 0], [1, nan], [0, 1]], -1, -1),
        ([1, np.inf], [[1, 0], [1, nan], [0, 1]], -1, -1),
        ([1, 0], [[nan, nan]] * 3, -1, -1),
    ],
)
def test_nearest_pattern_edge_cases(output, patterns, euclidean_index, cosine_index):
    actual = [int(match_nearest_pattern(output, patterns, distance)) for distance in DISTANCES]
    assert actual == [euclidean_index, cosine_index]


@pytest.mark.parametrize("distance", DISTANCES)
def test_memory_does_not_grow_with_the_number_of_pairs(distance):
    values = jax.ShapeDtypeStruct((10_000, 50), np.float32)
    match = jax.jit(functools.partial(match_nearest_pattern, distance=distance))
    memory = match.lower(values, values).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * 4 * values.size


def test_best_in_slot_agrees_with_argmax():
    rng, slot_sizes = np.random.default_rng(0), np.array([2, 3, 2])
    target_units = [rng.integers(size, size=50) for size in slot_sizes]
    targets = np.hstack([np.eye(size)[target_units[i]] for i, size in enumerate(slot_sizes)])
    outputs = rng.random((2, 50, 7)) + 0.3 * targets
    best_units = np.stack([slot.argmax(-1) for slot in np.split(outputs, [2, 5], -1)], 1)
    expected = (best_units == target_units).all(1)
    assert 0 < expected.mean() < 1
    match = functools.partial(match_best_in_slot, targets=targets, slot_sizes=slot_sizes)
    assert_array_equal(match(outputs), expected)
    assert_array_equal(jax.jit(jax.vmap(match))(outputs), expected)


@pytest.mark.parametrize(
    ("outputs", "targets", "expected"),
    [
        ([0.2, 0.1, 0.1], [1, 0, 0], True),
        ([0.2, 0.1, 0.1], [0.4, 0.3, 0.3], True),
        ([0.5, 0.5, 0.5], [1, 0, 0], False),
        ([0.1, 0.9, 0.2], [1, 1, 0], True),
        ([0.5, 0.1, 0.1], [0, 0, 0], True),
        ([0.6, 0.1, 0.1], [0.1, 0.1, 0.1], False),
        ([0.6, 0.9, 0.1], [1, nan, 0], True),
        ([0.6, nan, 0.1], [1, nan, 0], True),
        ([0.9, 0.9, 0.9], [nan, nan, nan], True),
        ([0.6, nan, 0.1], [1, 0, 0], False),
        ([nan, nan, nan], [0, 0, 0], False),
    ],
)
def test_best_in_slot_edge_cases(outputs, targets, expected):
    assert match_best_in_slot([1, 0, *outputs], [1, 0, *targets], [2, 3]) == expected


def test_threshold_applies_to_empty_slots_and_absent_targets_do_not_match():
    match = jax.jit(lambda targets, x: match_best_in_slot([0.2, -1], targets, [2], threshold=x))
    targets = np.array([[-1, -1], [nan, nan]])
    assert match(targets, 0.5).tolist() == [True, False]
    assert match(targets, 0.0).tolist() == [False, False]


@pytest.mark.parametrize(
    ("function", "arguments", "error_type", "message"),
    [
        (match_nearest_pattern, ([1], [[1]], "cosin"), ValueError, "Did you mean 'cosine'"),
        (match_nearest_pattern, ([1], [[1, 2]]), ValueError, "the 1 units of `outputs`"),
        (match_nearest_pattern, ([1], [[[1]]]), ValueError, r"got shape \(1, 1, 1\)"),
        (match_nearest_pattern, ([1], np.ones((0, 1))), ValueError, "at least one pattern"),
        (match_nearest_pattern, ({"a": [1]}, [[1]]), TypeError, "`outputs` must be one group's"),
        (match_best_in_slot, ([1, 0], [1], [2]), ValueError, "same number of units"),
        (match_best_in_slot, ([[1]] * 2, [[1]] * 3, [1]), ValueError, "that broadcast"),
        (match_best_in_slot, ([1, 0], [1, 0], [1, 2]), ValueError, "sum to the 2 units"),
        (match_best_in_slot, ([1, 0], [1, 0], [2, 0]), ValueError, "at least 1, got 0"),
        (match_best_in_slot, ([1, 0], [1, 0], 2), TypeError, "`slot_sizes` must be a list"),
        (jax.jit(match_best_in_slot), ([1], [1], [1]), ValueError, "must be concrete"),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        function(*arguments)
