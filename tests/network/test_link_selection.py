"""`select_links` in each function that names projections, and `randomize_weights`."""

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax.network.model import find_trainable_links
from tests.training.example_networks import KEY, NOISY_NETWORK, TRAIN_SET, assert_trees_equal

MODEL = NOISY_NETWORK.init(KEY)
BIASES = lj.select_links(source="bias")
TWO_UNITS = lj.select_links(source="hidden", units=[0, 2])
TWO_UNITS_MASK = np.broadcast_to([True, False, True], (6, 3))


def find_changed_links(before, after):
    masks = {key: np.asarray(w != after.weights[key]) for key, w in before.weights.items()}
    return {key: mask for key, mask in masks.items() if mask.any()}


def train_briefly(model, **options):
    return lj.train(model, TRAIN_SET, lj.steepest(0.2), updates=1, key=KEY, **options).model


@pytest.mark.parametrize(
    ("conditions", "expected_keys"),
    [
        ({}, set(MODEL.weights)),
        ({"source": "bias"}, {"bias->hidden", "bias->output"}),
        ({"source": ["bias", "input"], "target": "hidden"}, {"bias->hidden", "input->hidden"}),
        ({"name": "sparse"}, {"input->hidden"}),
        ({"name": ["sparse", "hidden->output"], "target": "output"}, {"hidden->output"}),
    ],
)
def test_conditions_are_intersected(conditions, expected_keys):
    frozen = lj.freeze(MODEL, lj.select_links(**conditions))
    assert {key for key in MODEL.weights if frozen.get("frozen", key)} == expected_keys


@pytest.mark.parametrize(
    "change_fn",
    [
        lambda model, where: lj.lesion_links(model, where, 1, key=KEY),
        lambda model, where: lj.add_weight_noise(model, where, 1, key=KEY),
        lambda model, where: lj.randomize_weights(model, where, key=KEY),
    ],
)
def test_only_links_into_selected_units_change(change_fn):
    changed = change_fn(MODEL, TWO_UNITS)
    assert_trees_equal(find_changed_links(MODEL, changed), {"hidden->output": TWO_UNITS_MASK})
    whole = change_fn(MODEL, "hidden->output").weights["hidden->output"]
    assert np.array_equal(changed.weights["hidden->output"][:, ::2], whole[:, ::2])


def test_links_into_selected_units_are_frozen_and_thawed():
    frozen = lj.freeze(MODEL, TWO_UNITS)
    changed = find_changed_links(MODEL, train_briefly(frozen))
    assert np.array_equal(changed["hidden->output"], ~TWO_UNITS_MASK)
    thawed = lj.thaw(lj.freeze(MODEL), TWO_UNITS).set("output", learning_rate=0.1)
    changed = find_changed_links(MODEL, train_briefly(thawed))
    assert_trees_equal(changed, {"hidden->output": TWO_UNITS_MASK})
    assert find_trainable_links(lj.thaw(frozen))["hidden->output"].all()


def test_list_of_selections_is_their_union_in_each_member():
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=2)
    selections = [lj.select_links("hidden", units=unit) for unit in (0, 2)]
    trainable = find_trainable_links(jax.jit(lambda x: lj.freeze(x, selections))(models))
    assert np.array_equal(trainable["hidden->output"], [~TWO_UNITS_MASK] * 2)


def test_unselected_links_keep_inheriting_a_setting():
    model = MODEL.set(TWO_UNITS, max_weight=5).set("output", max_weight=7)
    assert np.array_equal(model.get("max_weight", "hidden->output"), np.where(TWO_UNITS_MASK, 5, 7))
    assert np.all(model.set(TWO_UNITS, max_weight=None).get("max_weight", "hidden->output") == 7)


def test_learning_rate_applies_to_selected_units():
    initial = MODEL.weights["hidden->output"]
    steps = np.asarray(train_briefly(MODEL).weights["hidden->output"] - initial)
    actual = train_briefly(MODEL.set(TWO_UNITS, learning_rate=0.6)).weights["hidden->output"]
    np.testing.assert_allclose(actual - initial, steps * np.where(TWO_UNITS_MASK, 3, 1), atol=1e-5)


def test_selection_is_a_path_of_sweeps_and_schedules(tmp_path):
    path = f"{BIASES}.learning_rate"
    lj.save(tmp_path / "models.npz", lj.ensemble(NOISY_NETWORK, KEY, sweep={path: [0, 1]}))
    models = lj.load(tmp_path / "models.npz")
    assert models.swept[path].tolist() == models.get("learning_rate", "bias->output").tolist()
    trained = train_briefly(MODEL, schedules={path: lambda update_count: 0})
    assert find_changed_links(MODEL, trained).keys() == {"input->hidden", "hidden->output"}
    with pytest.raises(ValueError, match="whole projections are required"):
        lj.ensemble(NOISY_NETWORK, KEY, sweep={f"{TWO_UNITS}.learning_rate": [0, 1]})


def test_weight_file_lists_selected_or_unfrozen_links(tmp_path):
    other = lj.randomize_weights(MODEL, key=KEY)
    lj.write_weights(tmp_path / "where.wt", other, where=TWO_UNITS)
    loaded = lj.read_weights(tmp_path / "where.wt", MODEL, where=TWO_UNITS)
    assert_trees_equal(loaded.weights, lj.randomize_weights(MODEL, TWO_UNITS, key=KEY).weights)
    lj.write_weights(tmp_path / "thawed.wt", lj.thaw(lj.freeze(other), TWO_UNITS), frozen=False)
    assert (tmp_path / "thawed.wt").read_bytes() == (tmp_path / "where.wt").read_bytes()


def test_randomization_includes_frozen_links_and_excludes_absent_links():
    randomized = lj.randomize_weights(lj.freeze(MODEL), key=KEY)
    assert_trees_equal(find_changed_links(MODEL, randomized), MODEL.links)
    assert_trees_equal(randomized.links, MODEL.links)


def test_randomization_uses_settings_unless_overridden():
    groups = [lj.Group("a", 50, "INPUT"), lj.Group("b", 50, rand_mean=3)]
    network = lj.Network(groups, [lj.connect("a", "b", rand_range=0.5)])
    models = lj.ensemble(network, KEY, seeds=2)
    randomize = jax.jit(lambda **values: lj.randomize_weights(models, key=KEY, **values).weights)
    weights = np.asarray(randomize()["a->b"])
    np.testing.assert_allclose([weights.min(), weights.max()], [2.5, 3.5], atol=0.01)
    correlations = np.corrcoef(np.concatenate([weights, models.weights["a->b"]]).reshape(4, -1))
    np.testing.assert_allclose(correlations, np.eye(4), atol=0.1)
    weights = np.asarray(randomize(rand_mean=0, rand_range=np.float32([1, 2]))["a->b"])
    np.testing.assert_allclose(weights.min((1, 2)), [-1, -2], atol=0.01)


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"source": "output"}, "is empty"),
        ({"source": "bias", "name": "sparse"}, "is empty"),
        ({"target": "hiden"}, "Did you mean 'hidden'"),
        ({"name": "spars"}, "Did you mean 'sparse'"),
        ({"source": []}, "`source` must be"),
        ({"source": 3}, "`source` must be"),
        ({"units": []}, "at least one unit"),
        ({"units": [False] * 3}, "at least one unit"),
        ({"units": [0, 1, 1]}, "distinct"),
        ({"units": [-1]}, "non-negative"),
        ({"units": [3]}, "below 3"),
        ({"target": "output", "units": [True]}, "mask of that length"),
    ],
)
def test_invalid_selection_is_rejected(conditions, message):
    with pytest.raises(ValueError, match=message):
        lj.freeze(MODEL, lj.select_links(**conditions))
