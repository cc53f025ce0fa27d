"""`train_step` compared with `train` and with finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lensjax as lj
from lensjax import Group, connect
from tests.training.example_networks import (
    KEY,
    NOISY_NETWORK,
    ONE_WEIGHT_NETWORK,
    STATEFUL_NETWORK,
    TARGET_TWO,
    TRAIN_SET,
    assert_trees_equal,
    get_weight,
)

UPDATES, BATCH_SIZE = 5, 3


def run_steps(model, examples, optimizer, updates=UPDATES, **options):
    def step(state, update_index):
        indices = lj.batch_indices(examples, update_index, batch_size=BATCH_SIZE)
        return lj.train_step(state, examples.batch(indices), optimizer)

    state = lj.init_train_state(model, optimizer, **options)
    return jax.lax.scan(step, state, jnp.arange(updates))


def assert_matches_train(state, metrics, model, optimizer, **options):
    run = lj.train(model, TRAIN_SET, optimizer, updates=UPDATES, batch_size=BATCH_SIZE, **options)
    assert_trees_equal(state.model, run.model, atol=1e-5)
    assert_trees_equal(metrics, run.history, atol=1e-4)
    assert_trees_equal(state.polarity, run.polarity, atol=1e-4)


def build_recurrent_network(network_type):
    hidden_sources = ["input", "hidden", "output"]
    return lj.Network(
        [Group("input", 4, "INPUT"), Group("hidden", 3), Group("output", 3, "OUTPUT")],
        [
            connect(hidden_sources, "hidden", "RANDOM", strength=0.7, learning_rate=0.3),
            connect("hidden", "output", max_weight=0.5),
            connect("input", "output", frozen=True),
        ],
        type=network_type,
        intervals=2,
        ticks_per_interval=2,
    )


@pytest.mark.parametrize("network_type", ["SRBPTT", "CONTINUOUS", "BOLTZMANN"])
@pytest.mark.slow
def test_steps_match_train_with_frozen_absent_and_bounded_links(network_type):
    model = build_recurrent_network(network_type).init(KEY)
    optimizer = lj.dougs_momentum(0.2, weight_decay=0.01)
    assert_matches_train(*run_steps(model, TRAIN_SET, optimizer), model, optimizer)


def test_steps_match_train_with_noise_carry_gains_schedule_and_polarity():
    model, options = STATEFUL_NETWORK.init(KEY), {"key": KEY, "polarity": "example"}
    optimizer = lj.delta_bar_delta(lambda update_count: 0.1 / (1 + update_count))
    state, metrics = run_steps(model, TRAIN_SET, optimizer, **options)
    assert_matches_train(state, metrics, model, optimizer, **options)


@pytest.mark.slow
def test_mapped_ensemble_uses_its_swept_hyperparameters():
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=2, sweep={"learning_rate": [0.01, 0.1]})
    optimizer = optax.inject_hyperparams(optax.adam)(0.5)
    state, metrics = jax.vmap(lambda model: run_steps(model, TRAIN_SET, optimizer, key=KEY))(models)
    assert_matches_train(state, metrics, models, optimizer, key=KEY)


def test_mapped_experiment_compiles_once(compilations):
    @jax.jit
    @jax.vmap
    def run_experiment(key, learning_rate, gain):
        model = NOISY_NETWORK.init(key).set(gain=gain)
        return run_steps(model, TRAIN_SET, lj.momentum(learning_rate), key=key)

    keys, rates, gains = jax.random.split(KEY), np.float32([0.1, 0.3]), np.float32([1, 2])
    run_experiment(keys, gains / 10, gains + 1)
    assert compilations.count("jit(run_experiment)") == 1
    compilations.clear()
    results = run_experiment(keys, rates, gains)
    assert not compilations
    state, metrics = jax.tree.map(lambda leaf: leaf[1], results)
    model = NOISY_NETWORK.init(keys[1]).set(gain=2)
    assert_matches_train(state, metrics, model, lj.momentum(0.3), key=keys[1])


@pytest.mark.parametrize("build_optimizer", [lj.dougs_momentum, optax.sgd])
@pytest.mark.slow
def test_gradient_through_training_matches_finite_differences(build_optimizer):
    def compute_final_loss(values):
        network = lj.Network(
            [Group("input", 4, "INPUT"), Group("hidden", 3), Group("output", 3, "OUTPUT")],
            [connect("input", "hidden", "RANDOM", strength=0.7), connect("hidden", "output")],
        )
        learning_rate, gain, weight_scale = values
        model = network.init(KEY).set("hidden", gain=gain)
        model = model.replace(params=jax.tree.map(lambda w: w * weight_scale, model.params))
        state, _ = run_steps(model, TRAIN_SET, build_optimizer(learning_rate), updates=3)
        return lj.loss(state.model, TRAIN_SET)

    with jax.enable_x64():
        compute, values = jax.jit(jax.value_and_grad(compute_final_loss)), np.array([0.3, 1.5, 1])
        expected = [
            (compute(values + step)[0] - compute(values - step)[0]) / 2e-6
            for step in 1e-6 * np.eye(3)
        ]
        np.testing.assert_allclose(compute(values)[1], expected, rtol=1e-5)


def test_unsupported_transformations_name_the_alternative():
    model = build_recurrent_network("CONTINUOUS").init(KEY)
    with pytest.raises(ValueError, match="finite differences"):
        jax.grad(lambda x: run_steps(model, TRAIN_SET, lj.steepest(x))[1]["error"][-1])(0.1)
    with pytest.raises(TypeError, match=r"lj\.train_step"):
        jax.jit(lambda model: lj.train(model, TRAIN_SET, updates=1))(model)


def test_invalid_arguments_are_rejected():
    model, optimizer = ONE_WEIGHT_NETWORK.init(KEY), lj.steepest()
    state = lj.init_train_state(model, optimizer)
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        lj.init_train_state(lj.ensemble(ONE_WEIGHT_NETWORK, KEY, seeds=2), optimizer)
    with pytest.raises(ValueError, match="is noisy"):
        lj.init_train_state(NOISY_NETWORK.init(KEY), optimizer)
    with pytest.raises(TypeError, match="must be a TrainState"):
        lj.train_step(model, TARGET_TWO, optimizer)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        lj.train_step(state, TARGET_TWO, optax.adam(0.1))
    with pytest.raises(ValueError, match="another kind of optimizer"):
        lj.train_step(lj.init_train_state(model, optax.adam(0.1)), TARGET_TWO, optax.adamax(0.1))


def test_schedule_with_integer_power_matches_train():
    optimizer = lj.steepest(lambda count: jnp.maximum(0.25 * 2 ** -(count // 2), 0.001))
    state = lj.init_train_state(ONE_WEIGHT_NETWORK.init(KEY), optimizer)
    state, metrics = jax.lax.scan(
        lambda x, _: lj.train_step(x, TARGET_TWO, optimizer), state, length=4
    )
    np.testing.assert_allclose(metrics["error"], [4, 1, 0.25, 0.375**2], rtol=1e-6)
    state, _ = lj.train_step(state, TARGET_TWO, optimizer)
    np.testing.assert_allclose(get_weight(state), 2 - 0.375 * 0.75 * 0.875, rtol=1e-6)


def test_sweep_overrides_the_optimizer_of_every_step():
    models = lj.ensemble(ONE_WEIGHT_NETWORK, KEY, sweep={"learning_rate": [0.125, 0.25]})

    def step(model):
        return lj.train_step(lj.init_train_state(model, lj.steepest()), TARGET_TWO, lj.steepest(1))

    assert get_weight(jax.vmap(step)(models)[0]).tolist() == [0.5, 1]


def test_optax_step_never_ignores_a_projections_own_rate():
    network = ONE_WEIGHT_NETWORK.replace(
        groups=[Group("output", 1, "OUTPUT LINEAR", learning_rate=0)]
    )
    optimizer = optax.sgd(0.1)
    with pytest.raises(ValueError, match="its own learning_rate"):
        jax.jit(lambda key: lj.init_train_state(network.init(key), optimizer))(KEY)
    state = lj.init_train_state(ONE_WEIGHT_NETWORK.init(KEY), optimizer)
    state = state.replace(model=state.model.set("output", learning_rate=0))
    with pytest.raises(ValueError, match="its own learning_rate"):
        lj.train_step(state, TARGET_TWO, optimizer)
    state, _ = jax.jit(lambda state: lj.train_step(state, TARGET_TWO, optimizer))(state)
    assert np.isnan(get_weight(state))


@pytest.mark.parametrize("timing", [{"grace": 1}, {"max": 4, "grace": 3}])
def test_batch_whose_targets_cannot_be_scored_is_rejected(timing):
    model, examples = ONE_WEIGHT_NETWORK.init(KEY), TARGET_TWO.with_timing(**timing)
    with pytest.raises(ValueError, match="No target can be scored"):
        lj.train_step(lj.init_train_state(model, lj.steepest()), examples.batch(), lj.steepest())
    with pytest.raises(ValueError, match="No target can be scored"):
        jax.jit(lj.evaluate)(model, examples)
