"""Schedules for hyperparameters and settings."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lensjax as lj
from lensjax.training import schedules
from tests.training.example_networks import (
    KEY,
    NOISY_NETWORK,
    TEST_SET,
    TRAIN_SET,
    assert_trees_equal,
    get_weight,
    train_one_weight,
)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda count: 0.25 * 2**-count,
        lambda count: jnp.maximum(0.25 * 2**-count, 0.001),
        lambda count: [0.25, 0.125, 0.0625][count],
        lambda count: {0: 0.25, 1: 0.125, 2: 0.0625}[count],
        lambda count: jnp.float32(0.25 if count == 0 else 0.125 / count),
        optax.exponential_decay(0.25, 1, 0.5),
    ],
)
def test_learning_rate_schedule_continues_across_calls(schedule):
    optimizer = lj.steepest(schedule)
    run = train_one_weight(train_one_weight(None, optimizer, updates=1), optimizer, updates=2)
    assert get_weight(run) == pytest.approx(1 + 0.125 * 2 + 0.0625 * 1.5, abs=1e-6)


def test_scheduled_setting_equals_setting_it_before_each_update():
    def get_gain(count):
        return 1 + count / 4

    optimizer, manual_run = lj.steepest(0.5), lj.Run(NOISY_NETWORK.init(KEY))
    run = lj.train(
        manual_run, TRAIN_SET, optimizer, updates=4, key=KEY, schedules={"hidden.gain": get_gain}
    )
    for count in range(4):
        manual_run = lj.train(
            manual_run.set("hidden", gain=get_gain(count)),
            TRAIN_SET,
            optimizer,
            updates=1,
            key=KEY,
        )
    assert_trees_equal(run.model, manual_run.model, atol=1e-6)


def test_changing_settings_and_schedules_does_not_recompile(compilations):
    def train(model_or_run, examples, learning_rate, updates, **options):
        optimizer = lj.steepest(learning_rate, weight_decay=learning_rate / 100)
        schedules = {"hidden.gain": lambda count: 1 + learning_rate * count}
        return lj.train(
            model_or_run, examples, optimizer, updates=updates, schedules=schedules, **options
        )

    other_key = jax.random.key(5)
    run = train(train(NOISY_NETWORK.init(KEY), TRAIN_SET, 0.1, 2, key=KEY), TRAIN_SET, 0.1, 2)
    compilations.clear()
    run = run.set("hidden", noise_range=1, learning_rate=0.3).set(error_scale=2.0, max_weight=3)
    run = train(lj.freeze(run, "sparse"), TEST_SET, 0.2, 9, key=other_key, criterion=0.001)
    assert run.updates == 13
    assert compilations == []


def compute_halved_rate(count):
    """In int32, this is wrong from update 3 until it reaches its minimum at update 27."""
    return jnp.maximum(0.125 * 2 ** -(count // 3), 0.0003)


@pytest.mark.parametrize(
    "schedule",
    [
        compute_halved_rate,
        optax.join_schedules([compute_halved_rate, optax.constant_schedule(0.01)], [50]),
        lambda count: jnp.float32(0.1) * jnp.cos(count**6 % 7) ** 2,
    ],
)
def test_schedule_is_evaluated_with_python_integers(schedule):
    with jax.numpy_dtype_promotion("standard"):
        rates = [float(schedule(count)) for count in range(100)]
    run = train_one_weight(None, lj.steepest(schedule), updates=100)
    assert_trees_equal(run, train_one_weight(None, lj.steepest(rates.__getitem__), updates=100))


def test_optax_schedule_is_vectorized(monkeypatch):
    monkeypatch.setattr(schedules, "evaluate_each", pytest.fail)
    schedule = optax.warmup_cosine_decay_schedule(0.0, 0.25, 1, 10)
    assert get_weight(train_one_weight(None, lj.steepest(schedule), updates=2)) == pytest.approx(1)


@pytest.mark.parametrize(
    "build_optimizer",
    [
        lambda schedule: optax.chain(optax.clip(9), lj.steepest(schedule)),
        optax.inject_hyperparams(lj.steepest),
        optax.sgd,
    ],
)
def test_traced_schedule_is_rejected_before_int32_changes_its_value(build_optimizer):
    optimizer = build_optimizer(compute_halved_rate)
    run = train_one_weight(None, optimizer, updates=3)
    np.testing.assert_allclose(get_weight(run), 2 - 2 * 0.75**3, rtol=1e-6)
    with pytest.raises(ValueError, match=r"is 0.0625 at update 3, but .* int32"):
        train_one_weight(run, optimizer, updates=100)


def test_wrapped_lens_schedule_counts_updates_of_run():
    run = train_one_weight(updates=1).replace(opt_state=None)
    optimizer = optax.chain(lj.steepest(lambda count: 0.125 * count))
    assert get_weight(train_one_weight(run, optimizer, updates=1)) == 1.25


@pytest.mark.parametrize(
    ("value", "message"), [(-1, "`learning_rate` must be at least 0"), ([1, 2], "return a scalar")]
)
def test_invalid_scheduled_value_is_rejected(value, message):
    with pytest.raises(ValueError, match=message):
        train_one_weight(None, lj.steepest(lambda count: value), updates=1)
