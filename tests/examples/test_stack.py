"""Under `jax.vmap`, a stack gives the numbers of each of its sets."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lensjax as lj
from lensjax import Examples
from lensjax.examples.dataset_spec import DatasetSpec
from lensjax.examples.sampling import Order
from lensjax.examples.storage import DenseRows, SparseRows

KEY = jax.random.key(0)
WORD_COUNT = 512
MODEL = lj.Network(
    [
        lj.Group("word", WORD_COUNT, "INPUT"),
        lj.Group("cue", 2, "INPUT"),
        lj.Group("output", 2, "OUTPUT OUT_NOISE SUM_SQUARED", noise_range=0.1),
    ],
    [lj.connect(["word", "cue", "output"], "output")],
    type="CONTINUOUS",
    intervals=6,
    ticks_per_interval=2,
    pseudo_example_freq=True,
).init(KEY)


def make_examples(seed, event_counts, density=0.01, names=None, groups=("word", "cue")):
    rng = np.random.default_rng(seed)
    inputs = {
        "word": [rng.random((count, WORD_COUNT)) < density for count in event_counts],
        "cue": [rng.random((count, 2)) for count in event_counts],
    }
    return Examples.from_arrays(
        {name: inputs[name] for name in groups},
        {"output": [rng.random((count, 2)) for count in event_counts]},
        names=names,
        frequency=rng.random(len(event_counts)),
    )


SETS = [
    make_examples(0, [1, 3, 2], names=["a", "b", "c"]),
    make_examples(1, [3, 3, 3], density=0, groups=("cue", "word")).with_timing(max=2, grace=0.5),
    make_examples(2, [1, 1, 1], density=0.2, names=["d", "e", "f"]),
]
STACK = Examples.stack(iter(SETS))


def extract_set(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def test_batches_are_those_of_each_set():
    assert [type(examples.inputs["word"]) for examples in SETS[1:]] == [SparseRows, DenseRows]

    def gather_fields(examples):
        assert len(examples) == 3
        batch = examples.batch([2, 0, 1, -1])
        return batch.inputs | batch.targets, batch.times, batch.num_events, batch.frequency

    fields = jax.jit(jax.vmap(gather_fields))(STACK)
    for set_index, examples in enumerate(SETS):
        patterns, times, event_counts, frequency = extract_set(fields, set_index)
        assert event_counts[3] == 0
        for row, example in enumerate(examples[[2, 0, 1]]):
            count = len(example.max_time)
            assert (event_counts[row], frequency[row]) == (count, example.frequency)
            expected_times = example.max_time, example.min_time, example.grace_time
            assert_array_equal(times[row, :count].T, expected_times)
            for name, expected in (example.inputs | example.targets).items():
                assert_array_equal(patterns[name][row, :count], expected)
                assert np.isnan(patterns[name][row, count:]).all()


@pytest.mark.parametrize("order", Order)
def test_indices_are_those_of_each_set(order):
    sample_batch = functools.partial(lj.batch_indices, batch_size=48, order=order)
    updates, keys = np.array([0, 5, 70]), jax.random.split(KEY, 3)
    actual = jax.jit(jax.vmap(sample_batch))(STACK, updates, key=keys)
    expected = [sample_batch(SETS[i], updates[i], key=keys[i]) for i in range(3)]
    assert_array_equal(actual, expected)


def test_loss_and_evaluate_give_the_numbers_of_each_set():
    def compute_scores(examples):
        result = lj.evaluate(MODEL, examples, record="output", key=KEY)
        loss = lj.loss(MODEL, examples, key=KEY)
        return loss, result.example_error, result.example_ticks, result.outputs

    actual = jax.jit(jax.vmap(compute_scores))(STACK)
    for index in (0, 2):
        assert_close = functools.partial(assert_allclose, rtol=1e-4, atol=1e-5)
        jax.tree.map(assert_close, extract_set(actual, index), compute_scores(SETS[index]))


def test_spec_is_valid_for_every_set():
    complete = Examples.from_arrays({"a": [[1]], "b": [[1]]}).with_timing(max=5)
    incomplete = Examples.from_arrays({"a": [[[1], [1]]], "b": [[[1], [np.nan]]]})
    assert Examples.stack([complete, incomplete]).spec == DatasetSpec({"a"}, {(5,), (1, 1)})


def test_sets_with_different_uniform_event_counts_are_ragged():
    sets = [Examples.from_arrays({"in": np.ones((2, count, 1))}) for count in (1, 2)]
    count_events = jax.jit(jax.vmap(lambda examples: examples.batch().num_events))
    assert count_events(Examples.stack(sets)).tolist() == [[1, 1], [2, 2]]
    assert extract_set(Examples.stack(sets[:1] * 2), 0).has_equal_event_counts


def test_stacks_of_similar_sets_compile_once(compilations):
    count_events = jax.jit(jax.vmap(lambda examples: examples.num_events))
    for event_counts in ([[1, 3], [2, 2]], [[1, 1], [3, 3]]):
        sets = [make_examples(0, counts, groups=["cue"]) for counts in event_counts]
        assert count_events(Examples.stack(sets)).tolist() == event_counts
    assert len(compilations) == 1


@pytest.mark.parametrize("index", range(3))
def test_extracted_set_has_the_original_examples(index):
    extracted, expected = extract_set(STACK, index), SETS[index]
    assert extracted.names == expected.names
    assert extracted.fingerprint == extracted[:].fingerprint
    joined = extracted + extracted.with_timing(min=[0, 1, 2])
    for actual, example in zip(joined, expected + expected, strict=True):
        jax.tree.map(assert_array_equal, actual.inputs, example.inputs)
        assert_array_equal(actual.max_time, example.max_time)


@pytest.mark.parametrize(
    "use_stack",
    [
        len,
        list,
        Examples.batch,
        jax.jit(Examples.batch),
        lambda stack: stack[0],
        lambda stack: stack.names,
        lambda stack: stack.split(1),
        lambda stack: stack.with_timing(max=1),
        lambda stack: Examples.stack([stack]),
        lambda stack: lj.batch_indices(stack, 0, 2),
        lambda stack: lj.loss(MODEL, stack, key=KEY),
        lambda stack: lj.evaluate(MODEL, stack, key=KEY),
        lambda stack: lj.train(MODEL, stack, updates=1, key=KEY),
        lambda stack: lj.train(MODEL, SETS[0], updates=1, key=KEY, test=stack),
    ],
)
def test_stack_is_rejected_outside_vmap(use_stack):
    with pytest.raises(ValueError, match=r"a stack of 3 sets.*`jax.vmap`"):
        use_stack(STACK)


def test_repr_describes_a_stack_and_a_mapped_set():
    assert repr(STACK).startswith("A stack of 3 sets of 3 examples\n")
    assert STACK.input_sizes == SETS[0].input_sizes
    descriptions = []
    jax.vmap(lambda examples: descriptions.append(repr(examples)))(STACK)
    assert descriptions[0].startswith("3 examples\n")


@pytest.mark.parametrize(
    ("example_sets", "message"),
    [
        ([], "at least one example set"),
        ([SETS[0], None], "nothing else"),
        (SETS[0], "must be a list of example sets"),
        ([SETS[0], SETS[1][:2]], "same length, got 3 for set 0 and 2 for set 1"),
        ([SETS[0], make_examples(0, [1] * 3, groups=["cue"])], "same groups and sizes"),
    ],
)
def test_incompatible_sets_are_rejected(example_sets, message):
    with pytest.raises(ValueError, match=f"`example_sets`.*{message}"):
        Examples.stack(example_sets)


def test_zero_frequencies_prevent_only_the_probabilistic_order():
    stack = Examples.stack(Examples.from_arrays({"in": [[1]]}, frequency=x) for x in (0, 1))
    with pytest.raises(ValueError, match="each have a frequency above 0"):
        jax.vmap(lambda examples: lj.batch_indices(examples, 0, 1, "PROBABILISTIC", KEY))(stack)
