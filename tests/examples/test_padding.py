import weakref

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lensjax import Examples, OneHot
from lensjax.examples import padding
from lensjax.examples.padding import pad_examples, round_up_to_bucket

EVENT_COUNT_CHOICES = {
    "uniform": [2],
    "ragged": [1, 2, 3],  # The mean is sometimes above and sometimes below a power of two.
    "skewed": [1] * 8 + [20],
}


def make_examples(example_count, kind):
    """Return a set with a dense group, a sparse group, and a sparse group without entries."""
    rng, choices = np.random.default_rng(example_count), EVENT_COUNT_CHOICES[kind]
    event_counts = [max(choices), *rng.choice(choices, example_count - 1)]
    sparse = [np.zeros((count, 600)) for count in event_counts]
    for events in sparse:
        for event in events:
            event[rng.integers(600, size=rng.integers(5))] = rng.random()
    sparse[0][0] = np.arange(600) < 5
    return Examples.from_arrays(
        {"dense": [rng.random((count, 2)) for count in event_counts], "sparse": sparse},
        {"absent": OneHot([[-1] * count for count in event_counts], 600)},
        frequency=rng.random(example_count),
    ).with_timing(max=rng.random(example_count))


@jax.jit
def gather_fields(examples, indices):
    batch = examples.batch(indices)
    return batch.inputs, batch.targets, batch.times, batch.num_events, batch.frequency


def test_four_buckets_cover_a_factor_of_two():
    buckets = [round_up_to_bucket(count) for count in range(1, 1001)]
    assert sorted(set(buckets))[:14] == [1, 2, 3, 4, 6, 8, 12, 14, 18, 24, 28, 36, 48, 56]
    assert all(bucket >= count for count, bucket in enumerate(buckets, 1))
    assert all(len(set(buckets[count - 1 : 2 * count])) <= 4 for count in range(1, 501))


@pytest.mark.parametrize("kind", EVENT_COUNT_CHOICES)
def test_padded_set_gives_the_same_batches(kind):
    examples, indices = make_examples(21, kind), np.arange(-1, 21)
    padded = pad_examples(examples)
    assert len(padded) == 32
    assert padded.has_equal_event_counts == (kind == "uniform")
    actual, expected = gather_fields(padded, indices), gather_fields(examples, indices)
    jax.tree.map(assert_array_equal, actual, expected)


@pytest.mark.parametrize("kind", EVENT_COUNT_CHOICES)
def test_sets_of_similar_size_share_shapes(kind):
    signatures = set()
    for example_count in range(61, 111):
        leaves, structure = jax.tree.flatten(pad_examples(make_examples(example_count, kind)))
        signatures.add((structure, *(leaf.shape for leaf in leaves)))
    assert len(signatures) <= 4


def test_cache_contains_no_tracer_and_does_not_outlive_the_set():
    examples = make_examples(3, "ragged")
    jax.eval_shape(lambda source=examples: pad_examples(source).frequency)
    assert_array_equal(pad_examples(examples).frequency[:3], examples.frequency)
    reference = weakref.ref(pad_examples(examples))
    assert reference() is pad_examples(examples)
    del examples
    assert reference() is None


def test_large_set_is_not_copied(monkeypatch):
    monkeypatch.setattr(padding, "_MAX_PADDED_SET_BYTES", 10)
    examples = make_examples(3, "ragged")
    assert pad_examples(examples).times is examples.times


def test_one_long_example_does_not_determine_the_capacity():
    examples = Examples.from_arrays({"in": OneHot([[1] * 1000, *[[2]] * 999], 600)})
    padded, indices = pad_examples(examples), np.array([0, 999, -1])
    assert len(padded.times) < 1000 * 1000 / 5
    actual, expected = gather_fields(padded, indices), gather_fields(examples, indices)
    jax.tree.map(assert_array_equal, actual, expected)
