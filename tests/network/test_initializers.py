"""Projection patterns and initial weights."""

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect

KEY = jax.random.key(0)
SHAPES = [(10, 10), (7, 3), (3, 20), (1, 5)]
STRENGTHS = [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1]


def compute_link_count(strength, count):
    return int(np.float32(strength) * np.float32(count))


def generate_link_masks(pattern, shape):
    groups = [Group("a", shape[0], "INPUT"), Group("b", shape[1], "-BIASED")]
    projections = [connect("a", "b", pattern, strength=strength) for strength in STRENGTHS]
    model = lj.Network(groups, projections, rand_mean=2).init(KEY)
    for index, strength in enumerate(STRENGTHS):
        key = f"a->b#{index + 1}" if index else "a->b"
        np.testing.assert_array_equal(np.asarray(model.weights[key]) != 0, model.links[key])
        yield strength, np.asarray(model.links[key])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fixed_patterns_have_exact_link_counts(shape):
    sender_count, receiver_count = shape
    for strength, links in generate_link_masks("FIXED_IN", shape):
        assert set(links.sum(0)) == {compute_link_count(strength, sender_count)}
    for strength, links in generate_link_masks("FIXED_OUT", shape):
        assert set(links.sum(1)) == {compute_link_count(strength, receiver_count)}
    for strength, links in generate_link_masks("FAIR", shape):
        assert set(links.sum(0)) == {compute_link_count(strength, sender_count)}
        assert np.ptp(links.sum(1)) <= 1


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fan_links_consecutive_receivers(shape):
    sender_count, receiver_count = shape
    for strength, links in generate_link_masks("FAN", shape):
        link_count = compute_link_count(strength, receiver_count)
        for sender in range(sender_count):
            first_receiver = sender * receiver_count // sender_count - link_count // 2
            assert set(np.flatnonzero(links[sender])) == {
                (first_receiver + offset) % receiver_count for offset in range(link_count)
            }


@pytest.mark.parametrize("pattern", ["RANDOM", "FIXED_IN", "FIXED_OUT", "FAIR"])
def test_random_patterns_are_unbiased_in_links_and_weights(pattern):
    groups = [Group("a", 10, "INPUT"), Group("b", 10, "-BIASED")]
    network = lj.Network(groups, [connect("a", "b", pattern, strength=0.3)])
    models = lj.ensemble(network, KEY, seeds=300)
    links, weights = np.asarray(models.links["a->b"]), np.asarray(models.weights["a->b"])
    assert np.abs(links.mean(0) - 0.3).max() < 4.5 * np.sqrt(0.3 * 0.7 / 300)
    assert abs(weights[links].mean()) < 4.5 / np.sqrt(3 * links.sum())


def test_fair_serves_receivers_in_random_order():
    groups = [Group("a", 40, "INPUT"), Group("b", 200)]
    model = lj.Network(groups, [connect("a", "b", "FAIR", strength=0.5)]).init(KEY)
    links = np.asarray(model.links["a->b"])
    assert (set(links.sum(0)), set(links.sum(1))) == ({20}, {100})
    shared_sender_counts = np.sum(links[:, 0::2] & links[:, 1::2], axis=0)
    np.testing.assert_allclose(shared_sender_counts.mean(), 9.94, rtol=0.2)  # From LENS 2.63.


def test_weights_are_uniform_around_inherited_mean():
    groups = [Group("a", 60, "INPUT"), Group("b", 60, rand_range=0.5), Group("c", 60)]
    projections = [connect("a", ["b", "c"]), connect("c", "b", rand_mean=-3)]
    network = lj.Network(groups, projections, rand_mean=1, rand_range=2)
    weights = jax.device_get(network.init(KEY).weights)
    for name, (low, high) in {"a->c": (-1, 3), "a->b": (0.5, 1.5), "c->b": (-3.5, -2.5)}.items():
        quantiles = np.quantile((weights[name] - low) / (high - low), np.linspace(0, 1, 5))
        np.testing.assert_allclose(quantiles, np.linspace(0, 1, 5), atol=0.03)
        assert quantiles[0] >= 0 and quantiles[-1] <= 1
    assert np.abs(weights["bias->b"] - 1).max() <= 0.5
    assert abs(np.corrcoef(weights["a->b"].ravel(), weights["a->c"].ravel())[0, 1]) < 0.07
    np.testing.assert_array_equal(network.init(KEY).weights["a->b"], weights["a->b"])
    assert np.all(network.init(jax.random.key(1)).weights["a->b"] != weights["a->b"])


def test_one_to_one_has_separate_defaults():
    groups = [Group("a", 2, "INPUT"), Group("b", 3, rand_mean=5), Group("c", 2)]
    overridden_projection = connect("a", "c", "ONE_TO_ONE", rand_mean=-2, frozen=False)
    model = lj.Network(
        groups, [connect("a", "b", "ONE_TO_ONE"), overridden_projection], rand_range=3
    ).init(KEY)
    assert model.weights["a->b"].tolist() == [[1, 0, 0], [0, 1, 0]]
    assert model.weights["a->c"].tolist() == [[-2, 0], [0, -2]]
    assert (model.get("frozen", "a->b"), model.get("frozen", "a->c")) == (1, 0)


def test_bidirectional_projection_transposes_mask_weights_and_rates():
    weights, mask = np.array([[1, np.nan, 0], [4, 5, 6]]), [[1, 1, 1], [0, 1, 1]]
    rates = np.arange(6).reshape(2, 3)
    projection = connect(
        "a", "b", bidirectional=True, weights=weights, mask=mask, learning_rate=rates
    )
    model = lj.Network([Group("a", 2), Group("b", 3)], [projection]).init(KEY)
    assert model.weights["a->b"].tolist() == [[1, 0, 0], [0, 5, 6]]
    assert model.links["a->b"].tolist() == [[True, False, True], [False, True, True]]
    for get_matrix in (
        model.weights.get,
        model.links.get,
        lambda key: model.get("learning_rate", key),
    ):
        np.testing.assert_array_equal(get_matrix("b->a"), get_matrix("a->b").T)


def test_group_lists_connect_each_pair_once_and_bias_can_be_explicit():
    groups = [Group("a", 1, "-BIASED"), Group("b", 1, "-BIASED")]
    lateral = connect(["a", "b"], ["a", "b"], bidirectional=True)
    model = lj.Network(groups, [lateral, connect("bias", "a", weights=[[-2]])]).init(KEY)
    assert sorted(model.weights) == ["a->a", "a->b", "b->a", "b->b", "bias->a"]
    assert model.weights["bias->a"].tolist() == [[-2]]
