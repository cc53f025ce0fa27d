import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lensjax import Examples, batch_indices
from lensjax.examples.sampling import Order, build_alias_table, sample_example_indices

KEY = jax.random.key(0)


def make_examples(example_count, frequency=1):
    return Examples.from_arrays({"in": np.zeros((example_count, 1))}, frequency=frequency)


def sample_stream(examples, sample_count, order, key=KEY):
    return np.asarray(batch_indices(examples, 0, sample_count, order, key))


def assert_distribution(samples, weights):
    """Assert that Pearson's statistic is less than five standard deviations above its mean."""
    expected_counts = np.multiply(weights, len(samples) / np.sum(weights))
    actual_counts = np.bincount(samples, minlength=len(weights))
    statistic = ((actual_counts - expected_counts) ** 2 / expected_counts).sum()
    degrees_of_freedom = len(weights) - 1
    assert statistic < degrees_of_freedom + 5 * np.sqrt(2 * degrees_of_freedom)


def test_ordered_wraps_around_and_defaults_to_the_full_batch():
    assert batch_indices(make_examples(5), 1, 7).tolist() == [2, 3, 4, 0, 1, 2, 3]
    assert batch_indices(make_examples(5), 9, order="ordered").tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("order", Order)
def test_batches_are_consecutive_slices_of_one_stream(order):
    examples = make_examples(7, frequency=np.arange(1, 8))
    stream = sample_stream(examples, 60, order)
    batches = [batch_indices(examples, update, 5, order, KEY) for update in range(12)]
    assert_array_equal(np.concatenate(batches), stream)
    other_stream = sample_stream(examples, 60, order, jax.random.key(1))
    assert np.array_equal(other_stream, stream) == (order is Order.ORDERED)


@pytest.mark.parametrize(
    ("order", "example_count", "expected"),
    [
        ("PERMUTED", 7, [1, 5, 0, 2, 4]),
        ("PERMUTED", 64, [14, 57, 21, 36, 55]),
        ("PERMUTED", 70_001, [47753, 68628, 65975, 18495, 42234]),
        ("RANDOMIZED", 70_001, [8375, 25100, 27120, 60803, 48776]),
        ("PROBABILISTIC", 70_001, [57719, 25100, 27120, 60802, 48775]),
    ],
)
def test_streams_match_those_of_version_1_runs(order, example_count, expected):
    examples = make_examples(example_count, np.arange(1, example_count + 1))
    assert batch_indices(examples, 3000, 5, order, KEY).tolist() == expected


def test_sets_of_similar_size_share_the_compiled_sampler(compilations):
    for example_count in range(61, 111):
        indices = batch_indices(make_examples(example_count), 1, None, "PERMUTED", KEY)
        assert sorted(indices.tolist()) == list(range(example_count))
    assert len(compilations) <= 4


def test_update_can_be_traced():
    examples = make_examples(7, frequency=np.arange(1, 8))
    sample_batch = functools.partial(
        batch_indices, examples, batch_size=5, order="PROBABILISTIC", key=KEY
    )
    actual = jax.lax.map(sample_batch, jnp.arange(12)).ravel()
    assert_array_equal(actual, sample_stream(examples, 60, "PROBABILISTIC"))


def test_position_beyond_32_bits_is_exact():
    update, batch_size, example_count = 2**31 + 11, 1000, 70_001
    examples = make_examples(example_count)
    epoch, offset = map(np.uint32, divmod(update * batch_size, example_count))
    expected = (offset + np.arange(batch_size)) % example_count
    assert_array_equal(batch_indices(examples, update, batch_size), expected)
    expected = jax.jit(sample_example_indices, static_argnums=(0, 2))(
        Order.PERMUTED, example_count, batch_size, epoch, offset, KEY, None
    )
    assert_array_equal(batch_indices(examples, update, batch_size, "PERMUTED", KEY), expected)
    sample_batch = jax.jit(lambda x: batch_indices(examples, x, batch_size, "PERMUTED", KEY))
    assert_array_equal(sample_batch(np.uint32(update)), expected)


@pytest.mark.parametrize("example_count", [1, 1000])
def test_each_epoch_is_a_permutation(example_count):
    epochs = sample_stream(make_examples(example_count), 3 * example_count, "PERMUTED")
    assert_array_equal(np.sort(epochs.reshape(3, -1)), np.tile(np.arange(example_count), (3, 1)))


def test_permutations_are_uniform_and_independent():
    permutations = itertools.permutations(range(4))
    rank_by_permutation = {permutation: rank for rank, permutation in enumerate(permutations)}
    epochs = sample_stream(make_examples(4), 4 * 24_000, "PERMUTED").reshape(-1, 4).tolist()
    ranks = np.array([rank_by_permutation[tuple(epoch)] for epoch in epochs])
    assert_distribution(ranks, np.ones(24))
    assert_distribution(ranks[::2] * 24 + ranks[1::2], np.ones(24**2))


def test_adjacent_indices_of_a_large_permutation_are_uncorrelated():
    epochs = sample_stream(make_examples(500), 500 * 40, "PERMUTED").reshape(-1, 500)
    assert_distribution(np.diff(epochs).ravel() % 500 - 1, np.ones(499))


@pytest.mark.parametrize(
    ("order", "weights"), [("RANDOMIZED", [1, 1, 1, 1]), ("PROBABILISTIC", [0.5, 3, 1, 8])]
)
def test_samples_are_independent_with_the_expected_distribution(order, weights):
    samples = sample_stream(make_examples(4, [0.5, 3, 1, 8]), 40_000, order)
    assert_distribution(samples, weights)
    assert_distribution(samples[::2] * 4 + samples[1::2], np.outer(weights, weights).ravel())


def test_alias_table_preserves_small_and_zero_probabilities():
    example_count = 30_000
    frequency = np.float32(1 / np.arange(1, example_count + 1) ** 1.5)
    frequency[::7] = 0
    table = build_alias_table(make_examples(example_count, frequency))
    assert len(table.thresholds) == len(table.aliases) == 32_768
    acceptance = table.thresholds[:example_count] / 2.0**32
    actual = acceptance + np.bincount(table.aliases[:example_count], 1 - acceptance, example_count)
    assert_allclose(actual / example_count, frequency / frequency.sum(dtype=float), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"order": "PERMUTE"}, ValueError, "Did you mean 'PERMUTED'"),
        ({"order": "RANDOMIZED"}, ValueError, "requires `key="),
        ({"order": "PERMUTED", "key": 0}, TypeError, "must be one JAX key"),
        ({"order": "PROBABILISTIC", "key": KEY}, ValueError, "frequency above 0"),
        ({"batch_size": 0}, ValueError, "`batch_size` must be an integer"),
        ({"update": -1}, ValueError, "`update` must be an integer"),
        ({"update": 1.5}, ValueError, "`update` must be an integer"),
    ],
)
def test_invalid_arguments_are_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        batch_indices(make_examples(3, frequency=0), **{"update": 0} | options)
