"""Ensembles of existing models, values for each member, and subsets of members."""

import jax
import numpy as np
import pytest

import lensjax as lj
from tests.training.example_networks import (
    KEY,
    NOISY_NETWORK,
    PERMUTED_BATCH_OPTIONS,
    TRAIN_SET,
    assert_trees_equal,
    build_noisy_network,
    train_sweep,
)

MODEL, OTHER_MODEL = NOISY_NETWORK.init(KEY), NOISY_NETWORK.init(jax.random.key(1))


def train_briefly(model_or_run):
    return lj.train(model_or_run, TRAIN_SET, lj.momentum(), updates=5, **PERMUTED_BATCH_OPTIONS)


def test_stacked_members_equal_their_models():
    models = [
        lj.lesion_units(MODEL, "hidden", units=[1]).set("hidden", gain=np.arange(6)),
        lj.freeze(OTHER_MODEL.set(gain=2), lj.select_links(name="sparse", units=[0])),
    ]
    stacked = lj.stack_models(models)
    assert stacked.seed.tolist() == [0, 1]
    assert_trees_equal(jax.jit(lj.stack_models)(models), stacked)
    expected = [
        lj.evaluate(x.set("hidden", noise_range=0), TRAIN_SET, key=KEY).error for x in models
    ]
    actual = lj.evaluate(stacked.set("hidden", noise_range=0), TRAIN_SET, key=KEY).error
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert stacked.get("frozen", "sparse").sum((1, 2)).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([], "at least one"),
        ([MODEL, build_noisy_network(intervals=2).init(KEY)], r"models\[1\].*`intervals` is 2"),
        ([MODEL, lj.Network([lj.Group("input", 5, "INPUT")]).init(KEY)], "group 'input' differs"),
        ([lj.stack_models([MODEL])], "must be one model"),
    ],
)
def test_unstackable_models_are_rejected(models, message):
    with pytest.raises(ValueError, match=message):
        lj.stack_models(models)


def test_copies_are_crossed_with_seeds_and_sweeps():
    sources = lj.ensemble(NOISY_NETWORK, KEY, seeds=2, sweep={"learning_rate": [0.5, 1]})
    copies = lj.ensemble(sources, KEY, seeds=2, sweep={"gain": [1, 3]})
    assert_trees_equal(copies.params, jax.tree.map(lambda x: np.repeat(x, 4, 0), sources.params))
    assert copies.seed.tolist() == [0, 0, 1, 1] * 2 + [2, 2, 3, 3] * 2
    assert copies.get("gain", "hidden").tolist() == copies.swept["gain"].tolist() == [1, 3] * 8
    assert copies.swept["learning_rate"].tolist() == ([0.5] * 4 + [1] * 4) * 2
    assert lj.ensemble(lj.Run(sources.member(3)), KEY, seeds=[7, 4]).seed.tolist() == [7, 4]
    assert_trees_equal(jax.jit(lambda x: lj.ensemble(x, KEY, 2, {"gain": [1, 3]}))(sources), copies)


@pytest.mark.parametrize(
    ("path", "message"),
    [("rand_range", "read only when"), ("gain", "would replace"), ("ternary_shift", "no effect")],
)
def test_invalid_sweep_of_copies_is_rejected(path, message):
    with pytest.raises(ValueError, match=message):
        lj.ensemble(lj.ensemble(MODEL, KEY, sweep={"gain": [1, 2]}), KEY, sweep={path: [1, 2]})


@pytest.mark.parametrize(
    ("lesion_fn", "where"),
    [(lj.lesion_links, "output"), (lj.lesion_units, "hidden"), (lj.add_weight_noise, "output")],
)
def test_each_member_gets_its_own_level(lesion_fn, where, compilations):
    copies, levels = lj.ensemble(MODEL, KEY, seeds=4), [0, 0.5, 0.5, 1]
    lesioned = lesion_fn(copies, where, levels, key=KEY)
    compilations.clear()
    for index, level in enumerate(levels):
        assert_trees_equal(
            lesioned.member(index), lesion_fn(copies, where, level, key=KEY).member(index)
        )
    assert not compilations
    with pytest.raises(AssertionError):
        assert_trees_equal(*((x.params, x.alive) for x in map(lesioned.member, (1, 2))))
    traced = jax.jit(lambda levels: lesion_fn(copies, where, levels, key=KEY))(levels[::-1])
    assert_trees_equal(traced, lesion_fn(copies, where, levels[::-1], key=KEY), atol=1e-6)
    with pytest.raises(ValueError, match="each of 4 members"):
        lesion_fn(copies, where, [0.1, 0.2], key=KEY)


def test_lesion_levels_relearn_in_one_call():
    copies = lj.ensemble(MODEL, KEY, seeds=4)
    lesioned = lj.lesion_links(copies, "output", [0.2, 0.2, 0.6, 0.6], key=KEY)
    actual, expected = train_briefly(lesioned).member(2), train_briefly(lesioned.member(2))
    assert_trees_equal(actual.model, expected.model, atol=1e-5)


def test_subset_of_members_keeps_labels_and_state():
    runs = train_sweep(test=TRAIN_SET, every=5, polarity="example")
    subset = runs.member([3, 0])
    assert subset.model.seed.tolist() == [1, 0]
    assert subset.model.swept["learning_rate"].tolist() == pytest.approx([0.3, 0.1])
    assert_trees_equal(subset.member(0), runs.member(3))
    assert_trees_equal(runs.member(runs.model.seed == 1), runs.member(range(2, 4)))
    assert_trees_equal(
        train_briefly(subset).model, train_briefly(runs).model.member([3, 0]), atol=1e-5
    )
    result = lj.evaluate(runs.model, TRAIN_SET, key=KEY)
    assert_trees_equal(result.member([3, 0]).member(1), result.member(0))
    assert result.member([3]).swept["learning_rate"].shape == (1,)


@pytest.mark.parametrize("index", [[], [0.5], [[0]], [True], 1.0])
def test_invalid_member_index_is_rejected(index):
    with pytest.raises(ValueError, match="`index` must be"):
        lj.stack_models([MODEL, MODEL]).member(index)
