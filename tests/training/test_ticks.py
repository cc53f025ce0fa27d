"""Single ticks and the derivatives of `evaluate`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect
from tests.training.example_networks import KEY, STATEFUL_NETWORK, TRAIN_SET, assert_trees_equal

INPUTS = np.random.default_rng(0).random((3, 2), np.float32)
TARGETS = np.float32([[0, 1], [1, 1], [1, 0]])
EXAMPLES = lj.Examples.from_arrays({"input": INPUTS}, {"output": TARGETS})
TICK_COUNT = 4


def build_model(network_type="CONTINUOUS", hidden_types="", **options):
    groups = [Group("input", 2, "INPUT"), Group("hidden", 3, hidden_types)]
    return lj.Network(
        [*groups, Group("output", 2, "OUTPUT")],
        [
            connect(["input", "hidden", "output"], "hidden", "RANDOM", strength=0.8),
            connect("hidden", "output"),
            connect("input", "output", frozen=True),
        ],
        type=network_type,
        intervals=2,
        ticks_per_interval=2,
        **options,
    ).init(KEY)


def run_ticks(model, inputs=INPUTS, key=None):
    def step(state, _):
        return lj.run_tick(model, state, {"input": inputs}, key=key)

    _, outputs = jax.lax.scan(step, lj.init_network_state(model, len(inputs)), length=TICK_COUNT)
    return jax.tree.map(lambda values: values.swapaxes(0, 1), outputs)


def record_ticks(model, **options):
    examples = EXAMPLES.with_timing(max=2, min=2, grace=0)
    result = lj.evaluate(model, examples, record=["hidden", "output"], at="tick", **options)
    start = int(model.architecture.type in ("CONTINUOUS", "BOLTZMANN"))  # The initial state.
    return {name: values[:, start:] for name, values in result.outputs.items()}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(lambda: build_model("STANDARD", "LOGISTIC OUT_NOISE"), id="standard"),
        pytest.param(lambda: build_model("SRBPTT", "IN_INTEGR TANH"), id="srbptt"),
        pytest.param(lambda: lj.lesion_units(build_model(), "hidden", units=[1]), id="continuous"),
        pytest.param(lambda: build_model("BOLTZMANN"), id="boltzmann"),
    ],
)
def test_ticks_match_evaluate(model):
    model = model()
    outputs = run_ticks(model, key=KEY)
    for name, expected in record_ticks(model, key=KEY).items():
        np.testing.assert_allclose(outputs[name][:, : expected.shape[1]], expected, atol=1e-6)


@pytest.mark.parametrize("lens_compatible", [False, True])
@pytest.mark.slow
def test_ticks_and_recorded_outputs_have_the_same_gradient(lens_compatible):
    model = build_model(lens_compatible=lens_compatible)

    def differentiate(record):
        def compute_objective(params):
            outputs = record(model.replace(params=params))
            return jnp.sum(outputs["hidden"][:, 1:] ** 2) + outputs["output"][:, -1].prod()

        return jax.jit(jax.grad(compute_objective))(model.params)

    grads = differentiate(record_ticks)
    assert_trees_equal(grads, differentiate(run_ticks), atol=1e-5)
    for key, is_trainable in model.trainable["weights"].items():
        np.testing.assert_array_equal(grads["weights"][key] != 0, is_trainable)


def test_gradient_of_errors_outputs_and_polarity_matches_finite_differences():
    def compute_objective(params):
        result = lj.evaluate(model.replace(params=params), EXAMPLES, record="hidden")
        polarity = lj.polarity.report(result.polarity)["hidden"]
        errors = result.error + result.example_error[1] + result.group_error["output"][0] ** 2
        return errors + result.outputs["hidden"].var() - polarity

    with jax.enable_x64():
        model, compute = build_model(), jax.jit(jax.value_and_grad(compute_objective))
        rng = np.random.default_rng(0)
        direction = jax.tree.map(
            lambda mask: np.where(mask, rng.normal(size=mask.shape), 0), model.trainable
        )
        losses = [
            compute(jax.tree.map(lambda w, d, h=h: w + h * d, model.params, direction))[0]
            for h in (1e-6, -1e-6)
        ]
        products = jax.tree.map(jnp.vdot, compute(model.params)[1], direction)
        actual = sum(jax.tree.leaves(products))
        np.testing.assert_allclose(actual, (losses[0] - losses[1]) / 2e-6, rtol=1e-6)


@pytest.mark.slow
def test_error_has_the_truncated_gradient_of_the_loss():
    model = build_model("STANDARD", backprop_ticks=2)
    examples = EXAMPLES.with_timing(max=2)

    def differentiate(compute):
        return jax.jit(jax.grad(lambda params: compute(model.replace(params=params))))(model.params)

    # The reported error is divided by `ticks_per_interval`, and this type's objective is not.
    actual = differentiate(lambda model: 2 * lj.evaluate(model, examples).error)
    assert_trees_equal(actual, differentiate(lambda model: lj.loss(model, examples)), atol=1e-5)


@pytest.mark.parametrize("types", [("BOLTZMANN", ""), ("STANDARD", "LOGISTIC OUT_DERIV_NOISE")])
def test_evaluation_with_a_learning_rule_has_no_derivative(types):
    model = build_model(*types)
    with pytest.raises(ValueError, match=r"lj\.loss"):
        jax.grad(lambda p: lj.evaluate(model.replace(params=p), EXAMPLES, key=KEY).error)(
            model.params
        )


def test_perturbed_outputs_are_read_and_integrated_on_the_next_tick():
    model = build_model()
    state = lj.init_network_state(model, 3).replace_outputs({"hidden": np.ones((3, 3))})
    _, outputs = lj.run_tick(model, state, {"input": INPUTS})
    weights = jax.device_get(model.weights)
    net_input = weights["bias->hidden"] + weights["hidden->hidden"].sum(0)
    net_input = net_input + 0.5 * weights["output->hidden"].sum(0)
    net_input = net_input + np.asarray(state.outputs["input"]) @ weights["input->hidden"]
    np.testing.assert_allclose(outputs["hidden"], 0.5 + 0.5 / (1 + np.exp(-net_input)), rtol=1e-5)


def test_equinox_module_feeds_outputs_back_and_is_differentiated():
    class Feedback(eqx.Module):
        model: lj.Model

        def __call__(self, x):
            state = lj.init_network_state(self.model)
            for _ in range(2):
                state, outputs = lj.run_tick(self.model, state, {"input": x[None]})
                x = outputs["output"][0]
            return x

    module = Feedback(build_model("SRBPTT"))
    compute = eqx.filter_jit(eqx.filter_value_and_grad(lambda f: jax.vmap(f)(INPUTS).sum()))
    value, grads = compute(module)
    np.testing.assert_allclose(value, sum(module(x).sum() for x in INPUTS), rtol=1e-5)
    assert grads.model.weights["hidden->output"].all()
    assert not grads.model.weights["input->output"].any()


@pytest.mark.slow
def test_final_state_continues_a_sequence():
    model = STATEFUL_NETWORK.init(KEY).set("hidden", noise_range=0)
    options = {"record": "output", "key": KEY}
    first = lj.evaluate(model, TRAIN_SET[:2], **options)
    second = lj.evaluate(model, TRAIN_SET[2:], initial_state=first.final_state, **options)
    whole = lj.evaluate(model, TRAIN_SET, **options)
    np.testing.assert_allclose(second.outputs["output"], whole.outputs["output"][2:], rtol=1e-5)
    assert_trees_equal(second.final_state, whole.final_state, atol=1e-6)


def test_invalid_states_are_rejected():
    model, carried_model = build_model(), STATEFUL_NETWORK.init(KEY)
    state = lj.init_network_state(model, 2)
    with pytest.raises(ValueError, match="batch size of 2"):
        lj.run_tick(model, state, {"input": INPUTS})
    with pytest.raises(ValueError, match="no inputs for the INPUT group"):
        lj.run_tick(model, state, {})
    with pytest.raises(ValueError, match="one model's"):
        lj.run_tick(model, jax.tree.map(lambda leaf: leaf[None], state), {"input": INPUTS[:2]})
    with pytest.raises(TypeError, match=r"jax\.jacrev"):
        jax.jacfwd(lambda x: lj.run_tick(model, state, {"input": x})[1])(INPUTS[:2])
    with pytest.raises(ValueError, match="other groups"):
        lj.run_tick(carried_model, state, {})
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        state.replace_outputs({"hidden": np.ones(3)})
    with pytest.raises(ValueError, match="would have no effect"):
        lj.evaluate(model, EXAMPLES, initial_state=state)
    with pytest.raises(ValueError, match="batch size of 1"):
        carried_state = lj.init_network_state(carried_model, 2)
        lj.evaluate(carried_model, TRAIN_SET, initial_state=carried_state, key=KEY)
