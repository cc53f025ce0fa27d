"""Replacing, copying and displaying models, and iterators as arguments."""

import copy
import pickle

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect
from lensjax.network.model import find_trainable_gains
from tests.training.example_networks import KEY, assert_trees_equal

NETWORK = lj.Network(
    [Group("a", 3, "INPUT SOFT_CLAMP"), Group("b", 3, "OUTPUT ADAPTIVE_GAIN IN_INTEGR")],
    [connect("a", "b", mask=np.eye(3))],
)


def replace_weights(model, weights):
    return model.replace(weights=weights)


def replace_params(model, weights):
    return model.replace(params=model.params | {"weights": model.weights | weights})


@pytest.mark.parametrize("replace", [replace_weights, replace_params])
@pytest.mark.parametrize(
    ("seeds", "weights", "message"),
    [
        (None, {"a->b": np.ones((3, 3))}, r"absent link \(0, 1\) of 'a->b' the weight 1"),
        (2, {"a->b": np.ones((2, 3, 3))}, r"absent link \(0, 0, 1\) of 'a->b'"),
        (None, {"bias->b": np.ones(3)}, r"'bias->b' must be \(1, 3\), got \(3,\)"),
        (2, {"a->b": np.eye(3)}, r"'a->b' must be \(2, 3, 3\), .* member axis"),
        (None, {"a->c": np.eye(3)}, "Unknown projection 'a->c'"),
    ],
)
def test_replace_rejects_weights_that_do_not_fit(replace, seeds, weights, message):
    model = NETWORK.init(KEY) if seeds is None else lj.ensemble(NETWORK, KEY, seeds)
    with pytest.raises(ValueError, match=message):
        replace(model, weights)


def test_replace_rejects_gains_of_wrong_shape_and_weights_of_lesioned_links():
    model = NETWORK.init(KEY)
    with pytest.raises(ValueError, match=r"`params`: the shape of 'b' must be \(3,\)"):
        model.replace(params=model.params | {"gains": {"b": np.ones(1)}})
    with pytest.raises(ValueError, match="absent link"):
        lj.lesion_links(model, "a->b", links=[(1, 1)]).replace(params=model.params)


@pytest.mark.parametrize("replace", [replace_weights, replace_params])
def test_replace_accepts_existing_links_nan_and_traced_values(replace):
    model = NETWORK.init(KEY)
    for matrix in (np.eye(3), np.where(np.eye(3), 1, np.nan)):
        assert np.diag(replace(model, {"a->b": matrix}).weights["a->b"]).tolist() == [1, 1, 1]
    jax.eval_shape(lambda matrix: replace(model, {"a->b": matrix}), np.ones((3, 3), np.float32))


def test_trainable_gains_exclude_frozen_groups_and_lesioned_units():
    models = lj.ensemble(NETWORK, KEY, sweep={"frozen": [0, 1]})
    assert find_trainable_gains(models)["b"].tolist() == [[True] * 3, [False] * 3]
    lesioned_model = lj.lesion_units(models.member(0), "b", units=[1])
    assert find_trainable_gains(lesioned_model)["b"].tolist() == [True, False, True]


def test_abstract_model_can_be_displayed():
    for initialize in (NETWORK.init, lambda key: lj.ensemble(NETWORK, key, seeds=2)):
        abstract_model = jax.eval_shape(initialize, KEY)
        assert "ADAPTIVE_GAIN" in repr(abstract_model)
        assert "ADAPTIVE_GAIN" in abstract_model._repr_html_()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_network_and_model_can_be_cloned(clone):
    model = NETWORK.init(KEY)
    assert model.group("a").input_pipeline.stages  # This also fills a cached property.
    for cloned_model in (clone(model), clone(NETWORK).init(KEY)):
        assert_trees_equal(cloned_model, model)
        assert {cloned_model.architecture} == {model.architecture}
        assert cloned_model.group("a").input_pipeline == model.group("a").input_pipeline


def test_iterators_are_equivalent_to_lists():
    def build_models(convert):
        groups = [
            Group(name, 2, convert(["TANH", "-BIASED"]), gain=convert([1, 2])) for name in "abcd"
        ]
        matrix = [[1, 0], [1, 1]]
        arrays = {name: convert(map(convert, matrix)) for name in ("mask", "weights", "momentum")}
        projections = [connect(convert("ab"), convert("cd"), bidirectional=True, **arrays)]
        network = lj.Network(convert(groups), convert([convert(projections)]))
        model = network.init(KEY).set(convert("ab"), gain=convert([3, 4]))
        model = model.replace(weights={"a->c": convert(map(convert, matrix))})
        model = lj.lesion_units(model, convert("ab"), units=convert([1]))
        model = lj.lesion_links(model, convert("cd"), links=convert([(0, 0), (1, 1)]))
        model = lj.thaw(lj.freeze(model, convert("abc")), convert("ab"))
        sweep = {"a.gain": convert([1, 2])}
        return model, lj.ensemble(network, KEY, convert([3, 5]), sweep)

    assert_trees_equal(build_models(iter), build_models(list))


def test_masked_weights_and_settings_are_rejected():
    model = lj.Network([lj.Group("hidden", 2)]).init(jax.random.key(0))
    values = np.ma.array([5.0, 1.0], mask=[True, False])
    with pytest.raises(ValueError, match="masked"):
        model.replace(weights={"bias->hidden": values[None]})
    with pytest.raises(ValueError, match="masked"):
        model.set("hidden", gain=values)
