"""Named test sets, user metrics, stopping rules and explicit orders."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import lensjax as lj
from lensjax import plot
from tests.training.example_networks import (
    KEY,
    ONE_WEIGHT_NETWORK,
    TARGET_THREE,
    TARGET_TWO,
    assert_trees_equal,
    get_weight,
    train_one_weight,
)

MODELS = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={"learning_rate": [0.25, 0.125]})
TEST_SETS = {"two": TARGET_TWO, "three": TARGET_THREE}
TARGETS = lj.Examples.from_arrays(targets={"output": [[0], [2], [4]]})


def compute_output(result, examples):
    return result.outputs["output"].mean()


def train_until_output(model_or_run=MODELS, **options):
    return train_one_weight(
        model_or_run,
        test=TEST_SETS,
        metrics={"output": compute_output},
        callback=lambda run: run.tests["two"]["output"][:, -1] > 1.2,
        every=1,
        **options,
    )


def test_named_sets_and_metrics_are_recorded_and_stop_single_members():
    run = train_until_output(updates=10)
    weights = 2 - 2 * np.array([[0.5], [0.75]]) ** np.array([[1, 2, 2, 2], [1, 2, 3, 4]])
    assert run.updates.tolist() == [2, 4]
    assert run.reason.tolist() == ["callback", "callback"]
    np.testing.assert_array_equal(run.tests["two"]["output"], weights)
    np.testing.assert_allclose(run.tests["three"]["error"], (3 - weights) ** 2)
    assert run.member(0).tests["three"]["output"].tolist() == [1, 1.5]
    dataset = run.to_xarray()
    np.testing.assert_array_equal(dataset.test_two_output.sel(test_two_update=3), weights[:, 2])
    assert "three output at update 4" in repr(run)
    ax = Figure().add_subplot()
    lines = plot.learning_curve(run, "output", test="three", ax=ax).lines
    np.testing.assert_array_equal([line.get_ydata() for line in lines], weights)
    with pytest.raises(ValueError, match="must name one of"):
        plot.learning_curve(run, test=True)


def test_stopped_members_stay_stopped_in_checkpoints_and_continued_runs(tmp_path):
    expected, path = train_until_output(updates=10), tmp_path / "run.npz"
    partial_run = train_until_output(updates=3, checkpoint=path)
    assert partial_run.reason.tolist() == ["callback", "updates"]
    assert_trees_equal(train_until_output(updates=10, checkpoint=path), expected)
    assert_trees_equal(train_until_output(partial_run, updates=7), expected)
    assert train_one_weight(partial_run, updates=1).updates.tolist() == [3, 4]
    with pytest.raises(ValueError, match="different metric"):
        metrics = {"output": lambda result, examples: result.error}
        train_one_weight(MODELS, updates=10, test=TEST_SETS, metrics=metrics, checkpoint=path)


def test_metrics_default_to_the_training_set_and_may_change_between_calls():
    run = train_one_weight(updates=1, metrics={"first": compute_output})
    run = train_one_weight(run, updates=1, metrics={"second": compute_output})
    np.testing.assert_array_equal(run.tests["first"], [1, np.nan])
    np.testing.assert_array_equal(run.tests["second"], [np.nan, 1.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"all": lambda result, _: result.example_error}}, "numeric scalar"),
        ({"metrics": {"error": compute_output}}, "Each key of `metrics`"),
        ({"test": {"update": TARGET_TWO}}, "Each key of `test`"),
        ({"order": [0, 1]}, "indices from 0 to 0"),
        ({"order": [0.0]}, "integer indices"),
        ({"order": [0, 0]}, "indices for 2 batches"),
        ({"order": [[0, 0]] * 3, "batch_size": 1}, "batches of 2"),
        ({"order": [[[0]] * 3] * 2}, "must have 1 members"),
        ({"min_crit_batches": -1}, "min_crit_batches"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_one_weight(updates=3, checkpoint=tmp_path / "run.npz", **options)
    assert not list(tmp_path.iterdir())


def test_explicit_order_presents_the_given_examples(tmp_path):
    def train_in_order(order, model=None, **options):
        return train_one_weight(model, lj.steepest(0.5), TARGETS, order=order, **options)

    # With this rate, each update sets the weight to its example's target.
    options = {"batch_size": 1, "checkpoint": tmp_path / "run.npz"}
    train_in_order([2, 2], updates=2, **options)
    run = train_in_order([2, 2, 0, 1], updates=4, **options)
    assert run.history["error"].tolist() == [16, 0, 16, 4]
    assert get_weight(train_in_order([[2]], run, updates=1)) == 4
    with pytest.raises(ValueError, match="different sequence of indices"):
        train_in_order([2, 1, 0, 1], updates=4, **options)
    with pytest.raises(ValueError, match="`order` is required"):
        train_one_weight(run, updates=1)
    models = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, seeds=2)
    assert get_weight(train_in_order([[[1]], [[2]]], models, updates=1)).tolist() == [2, 4]


@pytest.mark.parametrize(("min_crit_batches", "expected"), [(0, 7), (1, 1), (2, 4), (3, 5)])
def test_min_crit_batches_counts_successive_batches(min_crit_batches, expected, tmp_path):
    options = {
        "optimizer": lj.steepest(0.0),
        "examples": TARGETS,
        "order": [[0], [1], [0], [0], [0], [0], [0]],
        "criterion": 1,
        "min_crit_batches": min_crit_batches,
        "checkpoint": tmp_path / "run.npz",
    }
    train_one_weight(updates=3, **options)
    assert train_one_weight(updates=7, **options).updates == expected


def test_group_crit_required_ends_an_example_after_a_failed_event(tmp_path):
    network = lj.Network(
        [lj.Group("output", 1, "OUTPUT LINEAR STANDARD_CRIT")],
        intervals=3,
        rand_range=0,
        train_group_crit=0.5,
        test_group_crit=1.5,
        group_crit_required=True,
    )
    lj.save(tmp_path / "model.npz", network.init(KEY))
    model = lj.load(tmp_path / "model.npz")
    targets = np.float32([[0, 1, 2], [2, 1, 0], [0, 0, 0]])[..., None]
    examples = lj.Examples.from_arrays(targets={"output": targets})
    result = lj.evaluate(model, examples)
    assert result.example_ticks.tolist() == [3, 1, 3]
    assert result.example_error.tolist() == [5, 4, 0]
    run = lj.train(model, examples, lj.steepest(0.5), updates=1)
    assert (run.history["ticks"][0], run.history["error"][0], get_weight(run)) == (6, 5, 3)


def test_callback_flags_must_have_the_member_shape():
    run = train_one_weight(MODELS, updates=2, every=1, callback=lambda run: (True, False))
    assert run.updates.tolist() == [1, 2]
    with pytest.raises(ValueError, match="each of the 2 members"):
        train_one_weight(MODELS, updates=1, callback=lambda run: np.ones((2, 1), bool))


def test_colliding_names_are_rejected_by_to_xarray():
    test = {"a": TARGET_TWO, "a_b": TARGET_TWO}
    with pytest.raises(ValueError, match="test_a_b_error"):
        train_one_weight(updates=1, test=test, metrics={"b_error": compute_output}).to_xarray()
