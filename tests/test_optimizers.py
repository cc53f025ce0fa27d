"""The four optimizers, compared with LENS's per-link update loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lensjax as lj

OPTIMIZER_NAMES = ("steepest", "momentum", "dougs_momentum", "delta_bar_delta")
UNIT_VECTOR = np.ones(1, np.float32)


def build_optimizer(name, learning_rate, momentum, weight_decay):
    options = {} if name == "steepest" else {"momentum": momentum}
    return getattr(lj, name)(learning_rate, weight_decay=weight_decay, **options)


def apply_lens_update(name, links, derivatives):
    gradient_norm = np.sqrt(
        sum(
            derivative**2
            for derivative, link in zip(derivatives, links, strict=True)
            if link["is_trainable"]
        )
    )
    for link, derivative in zip(links, derivatives, strict=True):
        if not link["is_trainable"]:
            continue
        scale = min(1, 1 / gradient_norm) if name == "dougs_momentum" else 1
        if name == "delta_bar_delta":
            signs_differ = np.signbit(derivative) != np.signbit(link["last_step"])
            scale = link["scale"] = link["scale"] + 0.1 if signs_differ else link["scale"] * 0.9
        step = -link["rate"] * scale * derivative - link["decay"] * link["weight"]
        step += link["momentum"] * link["last_step"] * (name != "steepest")
        new_weight = np.clip(link["weight"] + step, link["min_weight"], link["max_weight"])
        link["last_step"], link["weight"] = new_weight - link["weight"], new_weight


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_optimizers_and_link_settings_matches_lens(seed):
    rng, link_count = np.random.default_rng(seed), 12

    def build_tree(values):
        values = np.asarray(values, bool if values.dtype == bool else np.float32)
        return {"matrix": values[:6].reshape(2, 3), "vectors": [values[6:]]}

    def sample_or_default(low, high, default):
        return np.where(rng.random(link_count) < 0.5, rng.uniform(low, high, link_count), default)

    overrides = {name: sample_or_default(0, 0.3, np.nan) for name in ("rate", "momentum", "decay")}
    overrides["rate"][0] = 0
    bounds = {
        "min_weight": sample_or_default(-0.6, 0, -np.inf),
        "max_weight": sample_or_default(0, 0.6, np.inf),
    }
    initial_weights = rng.uniform(-1, 1, link_count)
    links = [{"weight": value, "last_step": 0.0, "scale": 1.0} for value in initial_weights]
    params = build_tree(initial_weights)
    state = lj.steepest().init(params)
    for name in rng.permutation(OPTIMIZER_NAMES * 4):
        defaults = dict(zip(overrides, rng.uniform(0, [0.3, 0.9, 0.1]), strict=True))
        is_trainable = rng.random(link_count) < 0.8
        derivatives = rng.normal(0, rng.choice([0.1, 2]), link_count)
        effective = {
            key: np.where(np.isnan(overrides[key]), defaults[key], overrides[key])
            for key in overrides
        }
        for index, link in enumerate(links):
            link |= {
                key: values[index]
                for key, values in (effective | bounds | {"is_trainable": is_trainable}).items()
            }
        apply_lens_update(name, links, derivatives)

        settings = jax.tree.map(
            lj.LinkSettings, *map(build_tree, [*(overrides | bounds).values(), is_trainable])
        )
        optimizer = build_optimizer(name, *defaults.values())
        steps, state = optimizer.update(build_tree(derivatives), state, params, links=settings)
        params = optax.apply_updates(params, steps)
        actual = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])
        np.testing.assert_allclose(actual, [link["weight"] for link in links], rtol=1e-5, atol=1e-6)


def compute_approx_steps(optimizer, derivatives, state=None):
    state, steps = state or optimizer.init(UNIT_VECTOR), []
    for derivative in derivatives:
        step, state = optimizer.update(UNIT_VECTOR * derivative, state, UNIT_VECTOR)
        steps.append(step.item())
    return pytest.approx(steps, rel=1e-6)


def test_defaults_match_lens():
    assert compute_approx_steps(lj.steepest(), [2, 2]) == [-0.2, -0.2]
    assert compute_approx_steps(lj.momentum(), [2, 2]) == [-0.2, -0.38]
    assert compute_approx_steps(lj.dougs_momentum(), [2, 0.5, 1e20]) == [-0.1, -0.14, -0.226]
    assert compute_approx_steps(lj.delta_bar_delta(), [2, 2]) == [-0.18, -0.362]


def test_delta_bar_delta_treats_both_signed_zeros_as_positive():
    optimizer = lj.delta_bar_delta(1, 0, rate_increment=1, rate_decrement=0.5)
    assert compute_approx_steps(optimizer, [-0.0, 1]) == [0, -0.25]
    # The second step is -0 in floating point. LENS takes the change in the weight, which is +0.
    assert compute_approx_steps(optimizer, [1, 0, 1]) == [-0.5, 0, -0.75]


def test_any_hyperparameter_accepts_schedule():
    optimizer = lj.momentum(optax.linear_schedule(1, 0, 2), lambda updates: updates / 4)
    assert compute_approx_steps(optimizer, [1, 1, 1]) == [-1, -0.75, -0.375]


def test_injected_hyperparameters_take_effect():
    optimizer = optax.inject_hyperparams(lj.momentum)(optax.linear_schedule(1, 0, 2), momentum=0.5)
    assert compute_approx_steps(optimizer, [1, 1, 1]) == [-1, -1, -0.5]


def test_optimizer_can_be_chained():
    assert compute_approx_steps(optax.chain(optax.clip(1), lj.momentum(1, 0.5)), [5, 5]) == [
        -1,
        -1.5,
    ]


def test_hyperparameters_set_in_state_apply_without_recompiling(compilations):
    optimizer = lj.momentum(1, 0.5)
    update = jax.jit(optimizer.update)
    state = update(UNIT_VECTOR, optimizer.init(UNIT_VECTOR))[1]
    modified_state = optax.tree_utils.tree_set(state, learning_rate=np.float32(4))
    compilations.clear()
    first_step, modified_state = update(UNIT_VECTOR, modified_state)
    second_step, _ = update(UNIT_VECTOR, modified_state)
    assert not compilations
    assert (first_step.item(), second_step.item()) == (-4.5, -6.25)


def test_learning_rate_can_be_vmapped():
    def compute_step(learning_rate):
        optimizer = lj.steepest(learning_rate)
        return optimizer.update(UNIT_VECTOR, optimizer.init(UNIT_VECTOR))[0]

    assert jax.vmap(compute_step)(np.float32([1, 2])).tolist() == [[-1], [-2]]


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_each_leaf_keeps_its_dtype(name):
    params, optimizer = (
        [jnp.ones(1, jnp.bfloat16), jnp.ones(1)],
        build_optimizer(name, 0.5, 0.5, 0.25),
    )
    steps, state = jax.eval_shape(optimizer.update, params, optimizer.init(params), params)
    for leaves in (steps, state.last_step, state.link_rates):
        assert [leaf.dtype for leaf in leaves] == [jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: lj.momentum(-0.1), "`learning_rate` must be at least 0"),
        (lambda: lj.momentum(0.1, np.nan), "`momentum` must be finite"),
        (lambda: lj.momentum([0.1, 0.2]), "must be a scalar or a schedule"),
        (
            lambda: lj.steepest(weight_decay=0.1).update(
                UNIT_VECTOR, lj.steepest().init(UNIT_VECTOR)
            ),
            "pass `params`",
        ),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
