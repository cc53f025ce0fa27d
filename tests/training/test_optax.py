"""`train` with optax optimizers, and with LENS's optimizers inside optax combinators."""

import jax
import numpy as np
import optax
import pytest

import lensjax as lj
from tests.training.example_networks import (
    HALVING_OPTIMIZER,
    KEY,
    NOISY_NETWORK,
    ONE_WEIGHT_NETWORK,
    TRAIN_SET,
    assert_trees_equal,
    get_weight,
    train_one_weight,
)

ADAM = optax.adamw(0.05, weight_decay=0.1)


def test_optax_optimizer_matches_manual_loop():
    model = NOISY_NETWORK.init(KEY).set("hidden", noise_range=0)
    run = lj.train(lj.train(model, TRAIN_SET, ADAM, updates=2, key=KEY), TRAIN_SET, ADAM, updates=3)
    weights, state = model.weights, ADAM.init(model.weights)
    for _ in range(5):
        grads = jax.grad(
            lambda weights: lj.loss(model.replace(weights=weights), TRAIN_SET, key=KEY)
        )(weights)
        with jax.numpy_dtype_promotion("standard"):
            steps, state = jax.jit(ADAM.update)(grads, state, weights)
        weights = jax.tree.map(np.add, weights, steps)
    assert_trees_equal(run.model.weights, weights, atol=1e-5)


def test_optax_optimizer_respects_frozen_links_lesions_and_bounds():
    initial_run = lj.train(NOISY_NETWORK.init(KEY), TRAIN_SET, ADAM, updates=3, key=KEY)
    initial_run = lj.lesion_links(
        lj.freeze(initial_run, "sparse"), "hidden->output", links=[(0, 0)]
    )
    run = lj.train(
        initial_run.set("bias->output", min_weight=0, max_weight=0.1), TRAIN_SET, ADAM, updates=5
    )
    before, after = (jax.device_get(snapshot.model.weights) for snapshot in (initial_run, run))
    assert np.array_equal(after["input->hidden"], before["input->hidden"])
    assert after["hidden->output"][0, 0] == 0
    assert np.count_nonzero(after["hidden->output"] != before["hidden->output"]) == 17
    assert np.all((after["bias->output"] >= 0) & (after["bias->output"] <= 0.1))


def test_parameter_packing_does_not_change_updates():
    """Inside a chain, the optimizer receives one matrix per projection instead of packed ones."""
    sizes = {"a": 50, "b": 3, "c": 50}
    groups = [lj.Group(name, size) for name, size in sizes.items()]
    groups = [lj.Group("input", 4, "INPUT"), *groups, lj.Group("output", 3, "OUTPUT")]
    projections = [lj.connect("input", ["a", "b"]), lj.connect(["a", "b"], "c")]
    model = lj.Network(groups, [*projections, lj.connect("c", "output")]).init(KEY)
    model = model.set("input->b", learning_rate=np.eye(4, 3)).set("c", weight_decay=0.1)
    model = lj.freeze(model.set("output", max_weight=0.2), "bias->a")
    options = {"updates": 3, "schedules": {"b->c.momentum": lambda count: count / 4}}
    optimizer = lj.dougs_momentum()
    packed_run, unpacked_run = (
        lj.train(model, TRAIN_SET, variant, **options)
        for variant in (optimizer, optax.chain(optimizer))
    )
    assert_trees_equal(packed_run.model, unpacked_run.model, atol=1e-6)


def test_optax_optimizer_receives_loss_value():
    # Polyak's step size is the loss divided by the squared derivative: 4 / 16.
    assert get_weight(train_one_weight(None, optax.polyak_sgd(), updates=1)) == pytest.approx(
        1, rel=1e-6
    )


def test_chained_lens_optimizer_receives_projection_learning_rate():
    model = ONE_WEIGHT_NETWORK.init(KEY).set("bias->output", learning_rate=0.125)
    assert (
        get_weight(
            train_one_weight(model, optax.chain(optax.clip(2), HALVING_OPTIMIZER), updates=1)
        )
        == 0.25
    )


@pytest.mark.parametrize("learning_rate", [0.1, np.full((4, 6), 0.1)])
def test_learning_rate_that_optimizer_would_ignore_is_rejected(learning_rate):
    model = NOISY_NETWORK.init(KEY).set("sparse", learning_rate=learning_rate)
    with pytest.raises(ValueError, match="'input->hidden' has its own learning_rate"):
        lj.train(model, TRAIN_SET, ADAM, updates=1, key=KEY)


def test_partitioned_lens_optimizer_receives_only_its_projection_settings():
    def label_weights(weights):
        return {name: "lens" if name == "input->hidden" else "frozen" for name in weights}

    optimizer = optax.partition(
        {"lens": HALVING_OPTIMIZER, "frozen": optax.set_to_zero()}, label_weights
    )
    model = NOISY_NETWORK.init(KEY).set("sparse", learning_rate=0.5)
    actual = lj.train(model, TRAIN_SET, optimizer, updates=1, key=KEY).model.weights
    expected = lj.train(
        NOISY_NETWORK.init(KEY), TRAIN_SET, lj.momentum(0.5), updates=1, key=KEY
    ).model.weights
    np.testing.assert_allclose(actual["input->hidden"], expected["input->hidden"], atol=1e-6)
    np.testing.assert_array_equal(actual["hidden->output"], model.weights["hidden->output"])
    with pytest.raises(ValueError, match="'output' has its own momentum"):
        lj.train(model.set("output", momentum=0.5), TRAIN_SET, optimizer, updates=1, key=KEY)


PLAIN_ADAM, PLAIN_MOMENTUM = optax.adam(0.1), lj.momentum()


def continue_run(run, optimizer, tmp_path=None):
    if tmp_path:
        lj.save(tmp_path / "run.npz", run)
        run = lj.load(tmp_path / "run.npz")
    return train_one_weight(run, optimizer, updates=3).model.weights


@pytest.mark.parametrize(
    ("optimizer", "other_optimizer"),
    [
        (PLAIN_ADAM, optax.adamax(0.1)),
        (PLAIN_ADAM, PLAIN_MOMENTUM),
        (PLAIN_MOMENTUM, PLAIN_ADAM),
        (optax.sgd(0.1), PLAIN_ADAM),
        (PLAIN_ADAM, optax.sgd(optax.linear_schedule(0.1, 0, 9))),
        (optax.sgd(0.1, 0.9), optax.lars(0.1)),
    ],
)
def test_other_algorithm_initializes_state_with_warning(tmp_path, optimizer, other_optimizer):
    run = train_one_weight(None, optimizer, updates=4)
    expected = continue_run(run.replace(opt_state=None), other_optimizer)
    assert_trees_equal(continue_run(run.model, other_optimizer), expected)
    for directory in (None, tmp_path):
        with pytest.warns(UserWarning, match="another algorithm"):
            assert_trees_equal(continue_run(run, other_optimizer, directory), expected)


@pytest.mark.parametrize(
    ("optimizer", "wrapped_optimizer"),
    [
        (PLAIN_MOMENTUM, optax.chain(optax.clip(100), lj.momentum())),
        (PLAIN_MOMENTUM, optax.inject_hyperparams(lj.momentum)(0.1)),
        (PLAIN_ADAM, optax.adam(optax.constant_schedule(0.1))),
        (PLAIN_ADAM, optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(0.1), 1)),
        (PLAIN_ADAM, optax.partition({"all": PLAIN_ADAM}, {"bias->output": "all"})),
    ],
)
def test_same_algorithm_keeps_state(tmp_path, optimizer, wrapped_optimizer):
    expected = train_one_weight(None, optimizer, updates=7).model.weights
    for first, second in ((optimizer, wrapped_optimizer), (wrapped_optimizer, optimizer)):
        run = train_one_weight(None, first, updates=4)
        for directory in (None, tmp_path):
            assert_trees_equal(continue_run(run, second, directory), expected, atol=1e-4)


def test_run_at_criterion_continues_only_if_optimizer_computes_other_steps(tmp_path):
    def count_updates(optimizer):
        return train_one_weight(run, optimizer, updates=1, criterion=0.5).updates

    lj.save(tmp_path / "run.npz", train_one_weight(None, optax.sgd(0.25), updates=9, criterion=0.5))
    run = lj.load(tmp_path / "run.npz")
    assert count_updates(optax.scale(-0.25)) == 3
    assert count_updates(optax.scale(-0.125)) == 4
