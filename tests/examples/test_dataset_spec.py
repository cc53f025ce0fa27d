import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lensjax import Batch, Examples, OneHot
from lensjax.examples.dataset_spec import DatasetSpec


def make_timed_examples(max_times):
    inputs = [np.zeros((len(times), 1)) for times in max_times]
    return Examples.from_arrays({"in": inputs}).with_timing(max=max_times)


@pytest.mark.parametrize(
    ("max_times", "expected"),
    [
        ([[2], [2, 2, 2], [2, 2]], {(2, 2, 2)}),
        ([[1, 3], [3, 1], [2, 1], [3]], {(3, 1)}),
        ([[1, 3, 3], [4], [4], [2, 2]], {(3, 3, 1), (4,)}),
        # An event with a max time of 0 still takes a tick.
        ([[5], [1, 0]], {(5,), (1, 0)}),
        ([[1], [1, 0]], {(1, 0)}),
    ],
)
def test_profiles_are_sorted_distinct_and_not_dominated(max_times, expected):
    assert make_timed_examples(max_times).spec.max_time_profiles == expected


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    max_times=st.lists(
        st.lists(st.sampled_from([0, 0.25, 0.5, 1, 1.5, 3]), min_size=1, max_size=4),
        min_size=1,
        max_size=8,
    ),
    ticks_per_interval=st.integers(1, 4),
)
def test_profiles_preserve_the_maximum_tick_count(max_times, ticks_per_interval):
    def count_ticks(times):
        return np.maximum(np.ceil(np.multiply(times, ticks_per_interval)), 1).sum()

    examples = make_timed_examples(max_times)
    profiles = examples.spec.max_time_profiles
    assert max(map(count_ticks, profiles)) == max(map(count_ticks, max_times))
    assert max(map(max, profiles)) == max(map(max, max_times))
    assert examples[::-1].spec == examples.spec


def test_one_long_example_does_not_cause_quadratic_memory():
    examples = make_timed_examples([[1]] * 5000 + [[1] * 5000])
    max_times = np.arange(len(examples))
    tracemalloc.start()
    try:
        examples.with_timing(max=max_times)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 500 * len(examples.times)


@pytest.mark.parametrize("size", [3, 600], ids=["dense", "sparse"])
def test_spec_is_recomputed_by_selection_join_and_with_timing(size):
    examples = Examples.from_arrays({"a": OneHot([0, -1], size), "b": [[1], [2]]})
    assert examples.spec == DatasetSpec({"b"}, {(1,)})
    assert examples[:1].spec == DatasetSpec({"a", "b"}, {(1,)})
    timed = examples.with_timing(max=[2, 3])
    assert timed.spec == DatasetSpec({"b"}, {(3,)})
    assert timed[[0]].spec == DatasetSpec({"a", "b"}, {(2,)})
    assert (timed[:1] + examples[1:]).spec == DatasetSpec({"b"}, {(2,)})


def test_spec_is_available_under_jit():
    examples = make_timed_examples([[1, 2], [4]])

    @jax.jit
    def gather_batch(traced_examples, indices):
        assert traced_examples.spec == examples.spec
        return traced_examples.batch(indices).batch(indices)

    assert gather_batch(examples, np.array([1, 0])).spec == examples.spec


def test_strip_metadata_makes_sets_of_one_shape_structurally_equal():
    first = Examples.from_arrays({"in": [[1]]}, names=["a"])
    second = Examples.from_arrays({"in": [[np.nan]]}).with_timing(max=2)
    for sources in [(first, second), (first.batch(), second.batch())]:
        assert len({jax.tree.structure(source) for source in sources}) == 2
        assert len({jax.tree.structure(source.strip_metadata()) for source in sources}) == 1
        assert sources[0].strip_metadata().spec == DatasetSpec()
    assert first.strip_metadata()[:1][0].name == ""


def test_manually_constructed_batch_has_the_default_spec():
    batch = Batch({}, {}, np.ones((1, 1, 3)), np.ones(1, np.int32), np.ones(1))
    assert batch.spec == DatasetSpec(complete_inputs=frozenset(), max_time_profiles=None)
