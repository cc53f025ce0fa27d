import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from lensjax import Batch, Examples, OneHot
from lensjax.examples.storage import DenseRows, SparseRows

NAN = np.nan
NAMES = list("abcd")
EVENT_COUNTS = [2, 1, 3, 1]
MAX_TIMES = [[1, 2], [3], [4, 5, 6], [7]]


def make_patterns(size):
    """Return events that are mostly 0 or mostly NaN, with zero to six other values."""
    events = np.zeros((sum(EVENT_COUNTS), size), np.float32)
    events[1::3] = NAN
    for index, event in enumerate(events):
        event[size - index :] = [NAN, 0, 2, -1, 0.5, 1][:index]
    return np.split(events, np.cumsum(EVENT_COUNTS)[:-1])


@pytest.fixture(params=[(8, DenseRows), (600, SparseRows)], ids=["dense", "sparse"])
def examples_and_inputs(request):
    size, storage_type = request.param
    inputs = make_patterns(size)
    targets = [np.full((count, 1), index) for index, count in enumerate(EVENT_COUNTS)]
    examples = Examples.from_arrays(
        {"in": inputs}, {"out": targets}, names=NAMES, frequency=[1, 2, 3, 4]
    )
    assert isinstance(examples.inputs["in"], storage_type)
    return examples.with_timing(max=MAX_TIMES), inputs


def assert_examples_match(actual, inputs, expected_indices):
    assert actual.names == [NAMES[index] for index in expected_indices]
    assert actual.max_event_count == max(EVENT_COUNTS[index] for index in expected_indices)
    for example, index in zip(actual, expected_indices, strict=True):
        assert_array_equal(example.inputs["in"], inputs[index], strict=True)
        assert example.targets["out"].tolist() == [[index]] * EVENT_COUNTS[index]
        assert example.frequency == index + 1
        assert example.max_time.tolist() == MAX_TIMES[index]


@pytest.mark.parametrize(
    ("selection", "expected_indices"),
    [
        (slice(None), [0, 1, 2, 3]),
        (slice(None, None, -2), [3, 1]),
        ([2, -1, 2], [2, 3, 2]),
        (np.array([3, 0], np.uint8), [3, 0]),
        (np.array([True, False, False, True]), [0, 3]),
        (["c", "a", "c"], [2, 0, 2]),
        (np.array(["d", "b"]), [3, 1]),
        (pd.Series(["d", "b"]), [3, 1]),
        (pd.Series([True, False, False, True], dtype="boolean"), [0, 3]),
    ],
)
def test_select_by_slice_indices_names_or_mask(examples_and_inputs, selection, expected_indices):
    examples, inputs = examples_and_inputs
    assert_examples_match(examples[selection], inputs, expected_indices)


def test_get_example_by_index_or_name(examples_and_inputs):
    examples, _ = examples_and_inputs
    assert [examples[index].name for index in (0, -1, np.int64(1), "c")] == list("adbc")
    assert examples[1:]["c"].frequency == 3


def test_repeated_name_selects_its_first_example():
    examples = Examples.from_arrays({"in": np.eye(3)}, names=list("aba"), frequency=[1, 2, 3])
    assert examples["a"].frequency == 1
    assert examples[["a", "b"]].frequency.tolist() == [1, 2]


def test_iterators_give_the_same_result_as_lists():
    def build_examples(container):
        words = OneHot(container([container([0, 1]), container([2])]), 3)
        examples = Examples.from_arrays(
            {"word": words, "in": container([container([[1], [2]]), container([[3]])])},
            {"next": words},
            names=container("ab"),
            frequency=container([1, 2]),
        )
        examples = examples.with_timing(max=container([container([1, 2]), container([3])]))
        examples = examples.with_default_timing(min=container([0.5, 1]))
        assert examples.batch(container([1, 0])).num_events.tolist() == [1, 2]
        parts = examples[container("ba")], examples[container([0])]
        return Examples.join(container(parts))

    actual, expected = build_examples(iter), build_examples(list)
    assert actual.names == expected.names == list("baa")
    assert actual.fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("index", "error_type"),
    [
        (4, IndexError),
        (-5, IndexError),
        ([0, 4], IndexError),
        ([-5, 0], IndexError),
        ([0.5], IndexError),
        ([True, False], IndexError),
        ((0, 1), IndexError),
        ([[0, 1]], IndexError),
        ("e", KeyError),
        (["", "e"], KeyError),
        (["", 1], IndexError),
        (np.ma.masked_equal([0, 1], 1), ValueError),
        (slice(2, 2), ValueError),
        ([], ValueError),
        ([False] * 4, ValueError),
    ],
)
def test_invalid_selection_is_rejected(index, error_type):
    with pytest.raises(error_type):
        Examples.from_arrays({"in": np.eye(4)})[index]


@pytest.mark.parametrize("selection", [slice(5, 6), [5]])
def test_selection_memory_is_independent_of_set_size(selection):
    example_count = 200_000
    examples = Examples.from_arrays({"in": OneHot(np.zeros(example_count, int), 600)})
    examples = examples.with_timing(max=np.arange(example_count))
    tracemalloc.start()
    try:
        examples[selection]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < example_count / 2


def test_join_concatenates_compatible_sets(examples_and_inputs):
    examples, inputs = examples_and_inputs
    assert_examples_match(examples[2:] + examples[:1], inputs, [2, 3, 0])
    assert Examples.join([examples[:1], examples[1:]]).fingerprint == examples.fingerprint
    with pytest.raises(ValueError, match="same groups and sizes"):
        examples + Examples.from_arrays({"in": [[1]]})
    with pytest.raises(ValueError, match="example set"):
        examples + examples[0]


def test_join_of_dense_and_sparse_sets_matches_groups_by_name():
    dense = Examples.from_arrays({"a": np.ones((1, 600)), "b": [[5]]})
    sparse = Examples.from_arrays({"b": [[6]] * 20, "a": OneHot(np.arange(20), 600)})
    inputs = (dense + sparse).inputs
    assert_array_equal(inputs["a"].to_array(), np.vstack([np.ones(600), np.eye(20, 600)]))
    assert inputs["b"].to_array().ravel().tolist() == [5] + [6] * 20


@pytest.mark.parametrize("first_size", [3, np.int64(3), 0.75, np.float32(0.75)])
def test_split_by_count_or_fraction(first_size):
    parts = Examples.from_arrays({"in": np.eye(4)}, names=NAMES).split(first_size)
    assert [part.names for part in parts] == [list("abc"), ["d"]]


def test_split_with_key_shuffles():
    examples = Examples.from_arrays({"in": np.eye(20)}, names=range(20))
    first, second = examples.split(0.5, jax.random.key(0))
    assert first.names != examples.names[:10]
    assert sorted(first.names + second.names, key=int) == examples.names
    for first_size in (0, 20, 1.0, 0.01):
        with pytest.raises(ValueError, match="leaves one part empty"):
            examples.split(first_size)


@pytest.mark.parametrize("example_count", [20, 2000])  # One and two rounds of sorting.
def test_split_uses_the_permutation_of_jax(example_count):
    examples = Examples.from_arrays({"in": np.arange(example_count)[:, None]})
    actual = Examples.join(examples.split(1, jax.random.key(3))).inputs["in"].to_array()
    assert_array_equal(actual.ravel(), jax.random.permutation(jax.random.key(3), example_count))


def test_splits_of_similar_size_share_compilations(compilations):
    examples, key = Examples.from_arrays({"in": np.zeros((110, 1))}), jax.random.key(0)
    examples.split(0.5, key)
    compilations.clear()
    for example_count in range(65, 110):
        examples[:example_count].split(0.5, key)
    assert not compilations


@pytest.mark.parametrize("from_batch", [False, True], ids=["from set", "from batch"])
@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_batch_pads_with_nan_and_index_minus_one_is_blank(
    examples_and_inputs, transform, from_batch
):
    examples, inputs = examples_and_inputs

    def gather_fields(source, indices):
        batch = source.batch(indices)
        return batch.inputs["in"], batch.num_events, batch.frequency, batch.times

    source = examples.batch() if from_batch else examples
    actual, event_counts, frequency, times = transform(gather_fields)(
        source, np.array([3, 2, 0, -1])
    )
    expected = np.full(actual.shape, NAN)
    for row, index in enumerate([3, 2, 0]):
        expected[row, : EVENT_COUNTS[index]] = inputs[index]
    assert_array_equal(actual, expected)
    assert event_counts.tolist() == [1, 3, 2, 0]
    assert frequency.tolist()[:3] == [4, 3, 1]
    assert np.asarray(times)[1].tolist() == [[4, 0, 0], [5, 0, 0], [6, 0, 0]]


def test_batch_with_equal_event_counts():
    values = np.arange(12.0).reshape(3, 2, 2)
    gather_inputs = jax.jit(lambda examples, indices: examples.batch(indices).inputs["in"])
    actual = gather_inputs(Examples.from_arrays({"in": values}), np.array([2, -1, 0]))
    assert_array_equal(actual, [values[2], np.full((2, 2), NAN), values[0]])


def test_batch_of_manually_constructed_batch():
    inputs = {"in": jnp.array([[[1.0]], [[2.0]]])}
    batch = Batch(inputs, {}, jnp.ones((2, 1, 3)), jnp.ones(2, jnp.int32), jnp.ones(2))
    assert_array_equal(batch.batch([1, -1]).inputs["in"], [[[2]], [[NAN]]])


@pytest.mark.parametrize("from_batch", [False, True], ids=["from set", "from batch"])
def test_invalid_batch_indices_are_rejected(from_batch):
    examples = Examples.from_arrays({"in": np.eye(2)})
    source = examples.batch() if from_batch else examples
    for indices in ([2], [-2]):
        with pytest.raises(IndexError, match=f"from 0 to 1.*got {indices[0]}"):
            source.batch(indices)
    for indices in ([0.5], [[0]], [True, False]):
        with pytest.raises(ValueError, match="one-dimensional integer array"):
            jax.jit(lambda indices: source.batch(indices))(np.array(indices))


def test_large_one_hot_set_is_stored_and_batched_in_bounded_memory():
    rng = np.random.default_rng(0)
    words = rng.integers(10_000, size=(100_000, 21))
    lengths = np.where(np.arange(100_000) % 50, 20, rng.integers(1, 20, 100_000))
    input_words, target_words = (
        [row[offset : offset + length] for row, length in zip(words, lengths, strict=True)]
        for offset in (0, 1)
    )
    tracemalloc.start()
    try:
        examples = Examples.from_arrays(
            {"word": OneHot(input_words, 10_000)}, {"next": OneHot(target_words, 10_000)}
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert examples.nbytes < peak_bytes < 200e6

    indices = np.array([99_999, 50, 7])
    gather_targets = jax.jit(lambda examples, indices: examples.batch(indices).targets["next"])
    compiled = gather_targets.lower(examples, indices).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20e6
    for actual, index in zip(np.asarray(compiled(examples, indices)), indices, strict=True):
        expected = target_words[index][:, None] == np.arange(10_000)
        assert_array_equal(actual[: lengths[index]], expected)
        assert np.isnan(actual[lengths[index] :]).all()


@pytest.mark.parametrize("size", [3, 600])
def test_one_hot_with_absent_events(size):
    first, second = Examples.from_arrays({"in": OneHot([[2, -1], [0]], size)})
    assert_array_equal(first.inputs["in"], [np.eye(size)[2], np.full(size, NAN)])
    assert_array_equal(second.inputs["in"], np.eye(1, size))


def test_with_timing_accepts_scalar_per_example_and_per_event_values():
    original = Examples.from_arrays({"in": np.zeros((2, 2, 1))})
    timed = original.with_timing(max=[[1, 2], [3, 4]], min=[0.5, 1])
    example = timed.with_timing(grace=jnp.array(0.25))[1]
    times = example.max_time, example.min_time, example.grace_time
    assert_array_equal(times, [[3, 4], [1, 1], [0.25, 0.25]])
    assert original.times.tolist() == [[1, 0, 0]] * 4
    for invalid_time in (-1, NAN, np.inf, [1, 2, 3], [[1], [2, 3]], "long"):
        with pytest.raises(ValueError, match="`grace`"):
            original.with_timing(grace=invalid_time)


def test_default_timing_keeps_own_times_after_slicing_and_joining():
    examples = Examples.from_arrays({"in": np.zeros((1, 1))})
    mixed = (examples.with_timing(max=1) + examples.with_timing(grace=0.5) + examples)[::-1]
    actual = mixed.with_default_timing(max=9, min=4).with_default_timing(max=3, grace=2)
    assert actual.times.tolist() == [[3, 4, 2], [3, 4, 0.5], [1, 4, 2]]
    assert actual.spec.max_time_profiles == {(3,)}
    assert actual.with_timing(max=7).times[:, 0].tolist() == [7, 7, 7]
    with pytest.raises(ValueError, match="`min` must be non-negative"):
        examples.with_default_timing(min=-1)


def test_fingerprint_does_not_distinguish_default_times_from_own_times():
    examples = Examples.from_arrays({"in": np.eye(2)})
    expected = examples.with_timing(max=2).fingerprint
    assert examples.with_default_timing(max=2).fingerprint == expected


NULLABLE_FRAME = pd.DataFrame({"a": [1, None], "b": [0, 1]}, dtype="Int64")


@pytest.mark.parametrize(
    "values",
    [
        NULLABLE_FRAME,
        NULLABLE_FRAME.astype("boolean"),
        NULLABLE_FRAME.astype({"a": "Float32", "b": bool}),
        NULLABLE_FRAME.to_numpy(),
        [NULLABLE_FRAME],
        pd.Series([np.array([1, 0]), [NAN, 1]]),
    ],
    ids=["integer", "boolean", "mixed", "object array", "list of frames", "series of rows"],
)
def test_missing_values_of_pandas_are_absent(values):
    actual = Examples.from_arrays({"in": values}).inputs["in"].to_array()
    assert_array_equal(actual, [[1, 0], [NAN, 1]])


@pytest.mark.parametrize("size", [3, 600])
@pytest.mark.parametrize(
    "convert_format", [scipy.sparse.csc_array, scipy.sparse.csr_matrix, scipy.sparse.dok_array]
)
def test_sparse_arrays_give_the_same_set_as_dense_arrays(convert_format, size):
    dense = np.zeros((4, size))
    dense[[0, 0, 1, 3], [2, 0, 1, 0]] = 2, -1, NAN, 0.5
    ragged, per_event = [dense[:1], dense[1:]], dense.reshape(2, 2, size)
    for sparse_values, dense_values in [
        (convert_format(dense), dense),
        (map(convert_format, ragged), ragged),
        ([ragged[0], convert_format(ragged[1])], ragged),
        (scipy.sparse.coo_array(per_event), per_event),
        (list(scipy.sparse.csr_array(dense)), dense),
    ]:
        expected = Examples.from_arrays({"in": dense_values}).fingerprint
        assert Examples.from_arrays({"in": sparse_values}).fingerprint == expected


def test_duplicate_sparse_entries_are_summed_without_modifying_the_argument():
    values = scipy.sparse.coo_array(([1, 2, 0], ([0, 0, 0], [1, 1, 0])), shape=(1, 2))
    assert Examples.from_arrays({"in": values})[0].inputs["in"].tolist() == [[0, 3]]
    assert values.data.tolist() == [1, 2, 0]


def test_large_sparse_array_is_not_converted_to_dense():
    values = scipy.sparse.eye_array(20_000, format="csr")
    tracemalloc.start()
    try:
        examples = Examples.from_arrays({"in": values})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6  # The dense array would take 1.6 GB.
    assert np.flatnonzero(examples[-1].inputs["in"]).tolist() == [19_999]


def test_set_is_immutable():
    values = np.ones((2, 2), np.float32)
    examples = Examples.from_arrays({"in": values})
    values[:] = 5
    examples[0].inputs["in"][:] = 6
    with pytest.raises(ValueError, match="read-only"):
        examples.inputs["in"].to_array()[:] = 7
    assert examples[0].inputs["in"].tolist() == [[1, 1]]


def test_fingerprint_depends_on_values_but_not_on_names():
    def make_examples(values=((1, 2), (3, 4)), group="in", **options):
        return Examples.from_arrays({group: values}, **options)

    assert make_examples().fingerprint == make_examples(names=["a", "b"]).fingerprint
    variants = [
        make_examples(),
        make_examples(((1, 2), (3, 5))),
        make_examples(group="x"),
        make_examples(frequency=2),
        make_examples().with_timing(max=2),
        make_examples()[::-1],
        make_examples([[[1, 2], [3, 4]]]),
    ]
    assert len({variant.fingerprint for variant in variants}) == len(variants)


def test_fingerprints_match_those_in_version_1_runs():
    dense = Examples.from_arrays(
        inputs={"b": [[[1, 2], [3, NAN]], [[5, 6]]], "a": [[[7], [8]], [[9]]]},
        targets={"out": [[[0], [1]], [[0.5]]]},
        names=["x", "y"],
        frequency=[2, 3],
    ).with_timing(max=[[1, 2], [3]], min=0.5, grace=0.25)
    sparse = Examples.from_arrays(
        {"in": OneHot([[2, -1], [599]], 600)}, {"out": OneHot([[0, 7], [3]], 700)}
    )
    assert isinstance(sparse.inputs["in"], SparseRows)
    assert dense.fingerprint == "7c6011a1fc4dd9f40d49a8cb562ea7ce"
    assert sparse.fingerprint == "c41376b46288bc815e9800a55dd86722"


def test_repr_is_a_summary_table():
    examples = Examples.from_arrays({"in": np.zeros((500, 2, 3))}, {"out": np.zeros((500, 2, 1))})
    assert repr(examples).splitlines() == [
        "500 examples, 1,000 events",
        "  group  role    units",
        "  in     input   3",
        "  out    target  1",
    ]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, 2], {}, r"`inputs\['in'\]` must be \[example, unit\].*shape \(2,\)"),
        (np.zeros((1, 1, 1, 1)), {}, r"got shape \(1, 1, 1, 1\)"),
        ([[1, 2], [3]], {}, "same shape for every event"),
        ([[[1, 2], [3]]], {}, "same shape for every event"),
        ([[[1, 2]], [[3]]], {}, "same shape for every event"),
        (np.zeros((0, 2)), {}, "at least one example"),
        ([np.zeros((1, 2)), np.zeros((0, 2))], {}, "at least one event, but example 1"),
        (np.zeros((2, 0)), {}, "at least one unit"),
        ([[np.inf]], {}, "infinite"),
        ([[-1e39]], {}, "infinite"),
        ([["word"]], {}, "must be numeric"),
        (np.ma.masked_less([[1, 2]], 2), {}, "masked array"),
        ([np.ma.masked_less([1, 2], 2)], {}, "masked array"),
        ([np.ones((1, 2)), np.ma.masked_less([[1, 2]], 2)], {}, "masked array"),
        ([[np.ma.masked_less([1, 2], 2)]], {}, "masked array"),
        ([[1, np.ma.masked]], {}, "masked array"),
        ([[1]], {"frequency": np.ma.masked_all(1)}, "`frequency` is or contains a masked array"),
        (scipy.sparse.coo_array([1, 2]), {}, r"sparse array with shape \(2,\)"),
        ([scipy.sparse.eye_array(2), scipy.sparse.eye_array(3)], {}, "same shape for every event"),
        (scipy.sparse.coo_array([[np.inf]]), {}, "infinite"),
        (scipy.sparse.coo_array((0, 2)), {}, "at least one example"),
        (scipy.sparse.coo_array((2, 0)), {}, "at least one unit"),
        ([[1]], {"names": {"a"}}, "`names` must be a list of length 1.*got a set"),
        (OneHot([3], 3), {}, "from 0 to 2"),
        (OneHot([-2], 3), {}, "from 0 to 2"),
        (OneHot([0.5], 3), {}, "from 0 to 2"),
        (OneHot([0], 0), {}, "at least 1"),
        ([[1]], {"targets": {"out": [[1], [2]]}}, "Expected 1 example in `targets.*got 2"),
        ([[1]], {"targets": {"out": [[[1], [2]]]}}, "Example 0 has 1 event in `inputs"),
        ([[1]], {"names": ["a", "b"]}, "`names` must be a list of length 1.*got 2"),
        ([[1]], {"frequency": -1}, "`frequency` must be non-negative, got -1"),
        ([[1]], {"frequency": [1, 2]}, r"a scalar or have shape \(1,\)"),
    ],
)
def test_invalid_arrays_are_rejected(values, options, message):
    with pytest.raises(ValueError, match=message):
        Examples.from_arrays({"in": values}, **options)


def test_masked_indices_and_times_are_rejected():
    values = [np.ma.masked_less([0, 1], 1)]
    with pytest.raises(ValueError, match=r"`units` .* masked array"):
        OneHot(values, 2)
    with pytest.raises(ValueError, match=r"`max` .* masked array"):
        Examples.from_arrays({"in": np.ones((1, 2, 1))}).with_timing(max=values)


def test_from_arrays_requires_a_named_group():
    with pytest.raises(ValueError, match="at least one group"):
        Examples.from_arrays()
    with pytest.raises(TypeError, match="must map group names"):
        Examples.from_arrays(np.eye(2))
