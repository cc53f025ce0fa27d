"""Ensembles: seeds, sweeps, independent stopping and labeled results."""

import os

import jax
import numpy as np
import optax
import pytest

import lensjax as lj
from tests.training.example_networks import (
    KEY,
    NOISY_NETWORK,
    ONE_WEIGHT_NETWORK,
    PERMUTED_BATCH_OPTIONS,
    STATEFUL_NETWORK,
    TARGET_TWO,
    TRAIN_SET,
    assert_trees_equal,
    build_noisy_network,
    get_weight,
    train_stateful_network,
    train_sweep,
)


def test_members_differ_and_depend_only_on_key_and_seed():
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=4)
    for matrices in (models.links, models.weights):
        assert len(np.unique(matrices["input->hidden"], axis=0)) == 4
    assert_trees_equal(lj.ensemble(NOISY_NETWORK, KEY, seeds=[3, 1]).member(0), models.member(3))
    other_key_models = lj.ensemble(NOISY_NETWORK, jax.random.key(1), seeds=4)
    assert not np.any(
        np.equal(other_key_models.weights["bias->output"], models.weights["bias->output"])
    )


def test_example_order_and_noise_depend_on_member_seed():
    copies = jax.tree.map(lambda leaf: np.stack([leaf] * 4), NOISY_NETWORK.init(KEY))
    copies = copies.replace(seed=np.int32([0, 0, 1, 2]), swept={"gain": np.float32([1, 2, 1, 1])})
    noiseless_copies = copies.set("hidden", noise_range=0)
    training_errors = lj.train(
        noiseless_copies, TRAIN_SET, lj.momentum(), updates=5, **PERMUTED_BATCH_OPTIONS
    ).history["error"]
    for errors in (training_errors, lj.evaluate(copies, TRAIN_SET, key=KEY).example_error):
        # Members in different vector lanes may round differently.
        errors = np.asarray(errors)
        np.testing.assert_allclose(errors[0], errors[1], rtol=1e-6)
        assert len(np.unique(np.round(errors[1:], 4), axis=0)) == 3


def test_member_result_equals_single_model_result():
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=4)
    result = lj.evaluate(lj.Run(models), TRAIN_SET, key=KEY)
    single_result = lj.evaluate(models.member(2), TRAIN_SET, key=KEY)
    assert_trees_equal(result.member(2), single_result, atol=1e-5)
    with pytest.raises(ValueError, match=r"jax\.vmap\(lj\.polarity\.update\)"):
        lj.polarity.update(result.polarity, {"output": np.ones((4, 7, 3))})
    assert result.member(2).to_xarray().name.values.tolist() == list("abcdefg")
    with pytest.raises(ValueError, match="not an ensemble"):
        single_result.member(0)


def test_member_trains_like_single_model():
    models = lj.ensemble(STATEFUL_NETWORK, KEY, seeds=3)
    runs = train_stateful_network(models, 10)
    for index in (0, 2):
        single_run = train_stateful_network(models.member(index), 10)
        assert_trees_equal(runs.member(index), single_run, atol=1e-5)
    assert_trees_equal(
        train_stateful_network(runs.member(2), 2).model,
        train_stateful_network(single_run, 2).model,
        atol=1e-5,
    )
    assert_trees_equal(train_stateful_network(train_stateful_network(models, 3), 7), runs)


def test_swept_member_equals_network_built_with_its_settings(compilations):
    sweep = {"rand_range": [0.5, 1], "gain": [1, 2], "momentum": [0.5]}
    train_sweep()
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=[4], sweep=sweep)
    compilations.clear()
    runs = lj.train(models, TRAIN_SET, lj.momentum(0.2), updates=10, **PERMUTED_BATCH_OPTIONS)
    assert compilations == []
    errors = lj.evaluate(runs.model, TRAIN_SET, key=KEY).example_error
    for index, (rand_range, gain) in enumerate([(0.5, 1), (0.5, 2), (1, 1), (1, 2)]):
        model = lj.ensemble(build_noisy_network(rand_range=rand_range, gain=gain), KEY, [4]).member(
            0
        )
        single_run = lj.train(
            model, TRAIN_SET, lj.momentum(0.2, 0.5), updates=10, **PERMUTED_BATCH_OPTIONS
        )
        # Unlike a declared value, a swept one is flagged as changed.
        member = runs.model.member(index)
        settings = member.settings.replace_change_flags(
            single_run.model.settings.get_change_flags()
        )
        assert_trees_equal(member.replace(settings=settings), single_run.model, atol=1e-5)
        assert_trees_equal(
            errors[index], lj.evaluate(single_run.model, TRAIN_SET, key=KEY).example_error, 1e-5
        )


def test_projection_strength_can_be_swept():
    models = lj.ensemble(NOISY_NETWORK, KEY, sweep={"sparse.strength": [0, 1]})
    assert np.sum(np.asarray(models.links["input->hidden"]), (1, 2)).tolist() == [0, 24]


@pytest.mark.parametrize(
    ("setting_path", "optimizer"),
    [
        ("learning_rate", lj.steepest(9)),
        ("output.learning_rate", lj.steepest(9)),
        ("bias->output.learning_rate", lj.steepest(9)),
        ("optimizer.learning_rate", optax.inject_hyperparams(optax.sgd)(9.0)),
    ],
)
def test_swept_learning_rate_persists_across_calls(setting_path, optimizer):
    runs = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={setting_path: [0, 0.125, 0.25]})
    for _ in range(2):
        runs = lj.train(runs, TARGET_TWO, optimizer, updates=1)
    assert get_weight(runs).tolist() == [0, 0.875, 1.5]


def train_stopping_members(model_or_run=None, updates=12, **options):
    """The first member reaches criterion, the second continues, and the third diverges."""
    model_or_run = model_or_run or lj.ensemble(
        ONE_WEIGHT_NETWORK, KEY, sweep={"learning_rate": [0.25, 0.01, 512.5]}
    )
    with pytest.warns(UserWarning, match=r"Members \[2\] diverged"):
        return lj.train(
            model_or_run,
            TARGET_TWO,
            lj.steepest(),
            updates=updates,
            **{"criterion": 0.25} | options,
        )


@pytest.mark.filterwarnings("ignore:The run diverged")
def test_members_stop_independently():
    options = {
        "test": TARGET_TWO,
        "every": 3,
        "schedules": {"error_scale": lambda count: 1 - count / 64},
    }
    runs = train_stopping_members(**options)
    assert runs.reason.tolist() == ["criterion", "updates", "diverged"]
    assert runs.updates.tolist() == runs.model.total_updates.tolist() == [3, 12, 7]
    assert np.isnan(runs.history["error"][0, 3:]).all()
    assert "criterion (1), diverged (1), updates (1)" in repr(runs)
    for index, learning_rate in enumerate([0.25, 0.01, 512.5]):
        model, member = ONE_WEIGHT_NETWORK.init(KEY), runs.member(index)
        single_run = lj.train(
            model, TARGET_TWO, lj.steepest(learning_rate), updates=12, criterion=0.25, **options
        )
        assert member.reason == single_run.reason
        assert member.tests["update"].tolist() == single_run.tests["update"].tolist()
        assert_trees_equal(member.model.settings, single_run.model.settings)
        for field_name in ("history", "tests"):
            actual, expected = (getattr(run, field_name)["error"] for run in (member, single_run))
            np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_stopped_members_stay_stopped_across_calls():
    assert_trees_equal(
        train_stopping_members(train_stopping_members(updates=9), updates=3),
        train_stopping_members(),
    )


def test_stopped_member_keeps_scheduled_rate_across_calls():
    def train(model_or_run, updates):
        return lj.train(
            model_or_run,
            TARGET_TWO,
            lj.steepest(lambda count: 0.125),
            updates=updates,
            criterion=0.1,
        )

    models = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={"error_scale": [0.01, 1]})
    split_run = train(train(models, 2), 2)
    assert split_run.updates.tolist() == [1, 4]
    assert_trees_equal(split_run, train(models, 4))


def test_restarted_member_leaves_gap_in_history():
    runs = train_stopping_members(
        train_stopping_members(), updates=2, criterion=0, test=TARGET_TWO, every=2
    )
    assert (runs.length, runs.updates.tolist()) == (14, [6, 14, 7])
    first_member = runs.member(0)
    assert first_member.history["error"].tolist() == [4 / 4**index for index in range(6)]
    assert (first_member.tests["update"].tolist(), runs.member(2).tests) == ([6], {})


def test_member_receives_its_slice_of_optax_state():
    optimizer, models = optax.noisy_sgd(0.1, key=KEY), lj.ensemble(ONE_WEIGHT_NETWORK, KEY, seeds=2)
    member = lj.train(models, TARGET_TWO, optimizer, updates=2).member(1)
    single_run = lj.train(models.member(1), TARGET_TWO, optimizer, updates=4)
    assert_trees_equal(
        lj.train(member, TARGET_TWO, optimizer, updates=2).model, single_run.model, atol=1e-5
    )


def test_large_members_train_in_sequential_chunks():
    network = lj.Network(
        [lj.Group("input", 220, "INPUT"), lj.Group("output", 220, "OUTPUT")],
        [lj.connect("input", "output")],
        rand_range=0.1,
    )
    examples = lj.Examples.from_arrays({"input": np.eye(220)[:2]}, {"output": np.eye(220)[:2]})
    # Two members of this size fill a chunk. Each thread receives five, so it runs three chunks,
    # the last of them padded.
    member_count = 4 * os.process_cpu_count() + 1
    models = lj.ensemble(network, KEY, seeds=member_count)
    runs = lj.train(models, examples, lj.momentum(), updates=3)
    for index in range(member_count):
        single_run = lj.train(models.member(index), examples, lj.momentum(), updates=3)
        assert_trees_equal(runs.model.member(index), single_run.model, atol=1e-5)


def test_run_converts_to_labeled_dataset():
    runs = train_sweep()
    dataset = runs.to_xarray()
    assert dataset.error.dims == ("member", "update")
    assert dataset["update"].values.tolist() == list(range(1, 11))
    assert dataset.reason.values.tolist() == ["updates"] * 4
    selected_errors = dataset.error.set_index(member=["seed", "learning_rate"]).sel(
        seed=1, learning_rate=0.1
    )
    assert np.array_equal(selected_errors, runs.history["error"][2])
    assert runs.member(1).to_xarray().error.dims == ("update",)


def test_result_converts_to_labeled_dataset():
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=[5, 8], sweep={"hidden.gain": [0.1, 2]})
    result = lj.evaluate(models, TRAIN_SET, record=["hidden"], at="tick", key=KEY)
    dataset = result.to_xarray()
    assert dataset["hidden.outputs"].dims == ("member", "example", "tick", "hidden.unit")
    assert np.array_equal(dataset["hidden.outputs"], result.outputs["hidden"])
    np.testing.assert_allclose(dataset.error.sum("example"), result.error, rtol=1e-6)
    row = dataset.error.to_dataframe().loc[2, 1]
    assert (row["seed"], row["hidden.gain"], row["name"]) == (8, 0.1, "b")
    assert row["error"] == np.asarray(result.example_error)[2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 0}, "`seeds` must be"),
        ({"seeds": [1, 1]}, "distinct integers"),
        ({"seeds": [0.5]}, "A seed must be"),
        ({"seeds": [2**31]}, "distinct integers below"),
        ({"sweep": {"error_scale": [1, 2, 1.0]}}, "must not repeat a value"),
        ({"sweep": {"gain": 2}}, "list of numbers"),
        ({"sweep": {"error_scael": [1]}}, "Did you mean 'error_scale'"),
        ({"sweep": {"outptu.gain": [1]}}, "Did you mean 'output'"),
        ({"sweep": {"learning_rate": [-1]}}, "must be at least 0"),
        ({"sweep": {"output.max_output": [1]}}, "built without a max_output"),
    ],
)
def test_invalid_ensemble_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        lj.ensemble(ONE_WEIGHT_NETWORK, KEY, **arguments)


@pytest.mark.parametrize(
    ("setting_path", "optimizer", "schedules", "message"),
    [
        ("learning_rate", optax.sgd(0.1), {}, "inject_hyperparams"),
        ("optimizer.learning_rat", lj.steepest(), {}, "Did you mean 'learning_rate'"),
        ("learning_rate", lj.steepest(abs), {}, "cannot have a schedule"),
        ("learning_rate", optax.chain(lj.steepest(abs)), {}, "cannot have a schedule"),
        ("learning_rate", optax.inject_hyperparams(optax.sgd)(abs), {}, "cannot have a schedule"),
        ("output.max_weight", lj.steepest(), {"*.max_weight": abs}, "cannot have a schedule"),
    ],
)
@pytest.mark.filterwarnings("ignore:max_weight has no effect")
def test_ineffective_sweeps_are_rejected(setting_path, optimizer, schedules, message):
    models = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={setting_path: [1, 2, 3]})
    with pytest.raises(ValueError, match=message):
        lj.train(models, TARGET_TWO, optimizer, updates=1, schedules=schedules)


@pytest.mark.parametrize("hyperparameter", ["momentum", "rate_increment"])
def test_sweeping_unused_hyperparameter_is_rejected(hyperparameter):
    models = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={hyperparameter: [0.1, 0.2, 0.3]})
    with pytest.raises(ValueError, match=f"{hyperparameter}`, which has no effect on lj.steepest"):
        lj.train(models, TARGET_TWO, lj.steepest(), updates=1)


def test_member_requires_ensemble_and_valid_index():
    with pytest.raises(ValueError, match="not an ensemble"):
        lj.Run(ONE_WEIGHT_NETWORK.init(KEY)).member(0)
    with pytest.raises(IndexError, match="no member 2"):
        lj.Run(lj.ensemble(ONE_WEIGHT_NETWORK, KEY, seeds=2)).member(2)


def test_train_rejects_sweep_that_was_overridden_later():
    models = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={"learning_rate": [0.1, 0.2]})
    for overridden in (models.set("output", learning_rate=0.3), lj.freeze(models)):
        with pytest.raises(ValueError, match="has no effect"):
            lj.train(overridden, TARGET_TWO, updates=1)
    with pytest.raises(ValueError, match="has no effect"):
        lj.train(models, TARGET_TWO, updates=1, schedules={"output.learning_rate": float})
