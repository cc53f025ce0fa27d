"""`loss` in edge cases with analytic results, and under JAX's transformations."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect
from tests.engine.assertions import (
    KEY,
    assert_close,
    build_random_examples,
    compute_traced_loss_and_gradient,
)
from tests.engine.reference import ReferenceSimulation


@pytest.mark.parametrize("tick_count", [1, 2])
def test_units_saturated_away_from_target_have_gradients(tick_count):
    groups = [
        Group("logistic", 4, "OUTPUT", gain=2),
        Group("soft", 3, "OUTPUT SOFT_MAX"),
        Group("integrated", 2, "OUTPUT OUT_INTEGR LOGISTIC_COST"),
    ]
    biases = {"logistic": [100, -100, 100, 100], "soft": [300, 0, -300], "integrated": [200, -200]}
    targets = {"logistic": [0, 1, 1, np.nan], "soft": [0, 0.5, 1], "integrated": [0, 1]}
    model = lj.Network(groups, type="SRBPTT", intervals=2).init(KEY)
    model = model.replace(weights={f"bias->{name}": [row] for name, row in biases.items()})
    examples = lj.Examples.from_arrays(
        targets={name: [[target] * tick_count] for name, target in targets.items()}
    )

    def compute_loss(params, error_scale):
        return lj.loss(
            model.set("integrated", error_scale=error_scale).replace(params=params), examples
        )

    loss, grads = jax.value_and_grad(compute_loss)(model.params, 0)
    assert_close(loss / tick_count, 200 + 200 + 0.5 * np.log(0.5) + 0.5 * 300 + 600)
    assert_close(grads["weights"]["bias->logistic"] / tick_count, [[2, -2, 0, 0]])
    assert_close(grads["weights"]["bias->soft"] / tick_count, [[1.5, -0.5, -1]])
    unfused_result = jax.value_and_grad(compute_loss)(model.params, 1)
    assert unfused_result[0] > loss + 10
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(unfused_result))


@pytest.mark.parametrize("network_type", ["STANDARD", "SRBPTT"])
def test_unscored_ticks_do_not_corrupt_gradient(network_type):
    """The short example would overflow on its next tick. The long one's grace tick has y = 0."""

    @lj.error_type
    def root_error(output, target):
        return jnp.sqrt(output) * target

    groups = [
        Group("in", 1, "INPUT"),
        Group("exponential", 1, "EXPONENTIAL -BIASED"),
        Group("out", 1, "OUTPUT LINEAR -BIASED", root_error),
    ]
    links = [("in", "exponential", 1), ("exponential", "exponential", 1), ("exponential", "out", 1)]
    projections = [
        connect(source, target, weights=[[weight_value]]) for source, target, weight_value in links
    ]
    model = lj.Network(groups, projections, type=network_type, intervals=2).init(KEY)
    examples = lj.Examples.from_arrays(
        {"in": [[[6]], [[-200], [0]]]}, {"out": [[[1]], [[1], [1]]]}
    ).with_timing(grace=[[0], [1, 0]])
    loss, grads = compute_traced_loss_and_gradient(model, examples)
    assert_close(loss, np.exp(3) + 1)
    actual = [grads["weights"][f"{source}->{target}"].item() for source, target, _ in links]
    assert_close(actual, [3 * np.exp(3), 0, (np.exp(3) + 1) / 2])


def test_cost_gradient_is_zero_at_peak():
    groups = [
        Group("bounded", 1, "LINEAR_COST QUADRATIC_COST"),
        Group("out", 1, "OUTPUT LINEAR LINEAR_COST"),
    ]
    model = lj.Network(groups, rand_range=0, output_cost_strength=1).init(KEY)
    loss, grads = compute_traced_loss_and_gradient(
        model, lj.Examples.from_arrays(targets={"out": [[0]]})
    )
    assert loss == 2
    assert not np.any(jax.tree.leaves(grads))


def test_traced_target_outside_error_range_gives_nan():
    model = lj.Network([Group("a", 1, "OUTPUT"), Group("b", 1, "OUTPUT SOFT_MAX")]).init(KEY)

    def is_loss_nan(logistic_target, soft_max_target):
        examples = lj.Examples.from_arrays(
            targets={"a": [[logistic_target]], "b": [[soft_max_target]]}
        )
        return bool(np.isnan(jax.jit(lj.loss)(model, examples)))

    assert [is_loss_nan(0, 0), is_loss_nan(1, 2), is_loss_nan(np.nan, np.nan)] == [False] * 3
    assert [is_loss_nan(-1, 0), is_loss_nan(2, 0), is_loss_nan(0, -1)] == [True] * 3


@pytest.fixture(scope="module")
def settling_network_and_examples():
    groups = [Group("in", 2, "INPUT"), Group("out", 2, "OUTPUT")]
    projections = [connect(["in", "out"], "out")]
    network = lj.Network(
        groups, projections, type="CONTINUOUS", intervals=3, ticks_per_interval=2,
        train_group_crit=0.3,
    )  # fmt: skip
    return network, build_random_examples(network, [1, 2, 2, 1]).with_timing(max=1.5)


def test_vmapped_models_end_events_independently(settling_network_and_examples):
    network, examples = settling_network_and_examples
    models = lj.ensemble(network, KEY, seeds=3)
    grads = jax.vmap(compute_traced_loss_and_gradient, (0, None))(models, examples)[1]
    simulations = [
        ReferenceSimulation(models.member(index), examples, training=True) for index in range(3)
    ]
    tick_counts = {
        sum(len(trace.ticks) for trace in simulation.traces) for simulation in simulations
    }
    assert len(tick_counts) > 1
    for name, actual in grads["weights"].items():
        assert_close(
            actual, [simulation.get_gradient("weights", name) for simulation in simulations], name
        )
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        lj.loss(models, examples)


def test_batch_sampled_under_jit_ignores_padding(settling_network_and_examples):
    network, examples = settling_network_and_examples
    model = network.init(KEY)
    differentiate_batch = jax.jit(
        lambda indices: compute_traced_loss_and_gradient(model, examples.batch(indices))
    )
    loss, grads = differentiate_batch(np.array([2, -1, 0, 2]))
    simulation = ReferenceSimulation(model, examples[[2, 0, 2]], training=True)
    assert_close(loss, simulation.get_loss())
    assert_close(grads["weights"]["in->out"], simulation.get_gradient("weights", "in->out"))


def test_loss_is_differentiable_in_settings_and_inputs(settling_network_and_examples):
    network, examples = settling_network_and_examples
    model, batch = network.init(KEY), examples.batch()
    with jax.enable_x64():

        def compute_loss(values):
            gain, dt_scale, init_output, input_init_output, input_scale = values
            modified_model = model.set("out", gain=gain, dt_scale=dt_scale, init_output=init_output)
            inputs = {"in": jnp.nan_to_num(batch.input_patterns["in"]).astype(float) * input_scale}
            scaled_batch = lj.Batch(
                inputs, batch.targets, batch.times, batch.num_events, batch.frequency
            )
            return lj.loss(modified_model.set("in", init_output=input_init_output), scaled_batch)

        compute_value_and_grad = jax.jit(jax.value_and_grad(compute_loss))
        point = np.array([1.5, 0.8, 0.4, 0.3, 1.0])
        finite_differences = [
            (compute_value_and_grad(point + step)[0] - compute_value_and_grad(point - step)[0])
            / 2e-6
            for step in 1e-6 * np.eye(5)
        ]
        assert np.abs(finite_differences).min() > 1e-3
        assert_close(compute_value_and_grad(point)[1], finite_differences, tolerance=1e-7)


@pytest.mark.parametrize("is_traced", [False, True], ids=["concrete", "traced"])
@pytest.mark.parametrize("event_count", [1, 2])
def test_batch_with_longer_times_never_gives_truncated_loss(event_count, is_traced):
    """The static metadata of the original batch states that each event lasts one tick."""
    groups = [Group("in", 1, "INPUT"), Group("out", 1, "OUTPUT")]
    model = lj.Network(groups, [connect(["in", "out"], "out")], intervals=6).init(KEY)
    examples = build_random_examples(model, [event_count] * 2, nan_probability=0)
    longer_examples = examples.with_timing(max=3)

    def compute_loss(times):
        return lj.loss(model, copy.replace(examples.batch(), times=times))

    expected = ReferenceSimulation(model, longer_examples, training=True).get_loss()
    try:
        loss = (jax.jit(compute_loss) if is_traced else compute_loss)(longer_examples.batch().times)
    except ValueError:
        return
    assert np.isnan(loss) or loss == pytest.approx(expected, rel=1e-5)


def test_batch_with_removed_inputs_never_gives_loss_of_clamped_units():
    """The static metadata of the original batch states that no input is absent."""
    groups = [Group("in", 2, "INPUT"), Group("out", 1, "OUTPUT")]
    model = lj.Network(groups, [connect("in", "out")], type="BOLTZMANN", intervals=4).init(KEY)
    complete_examples, incomplete_examples = (
        lj.Examples.from_arrays({"in": [[1, value]]}, {"out": [[1]]}).with_timing(max=2, grace=1)
        for value in (1, np.nan)
    )
    input_patterns = incomplete_examples.batch().input_patterns
    expected = ReferenceSimulation(model, incomplete_examples, training=True).get_loss()
    try:
        batch = copy.replace(complete_examples.batch(), input_patterns=input_patterns)
        loss = lj.loss(model, batch)
    except ValueError:
        return
    assert np.isnan(loss) or loss == pytest.approx(expected, rel=1e-5)


@lj.error_type
def absolute_error(output, target):
    return jnp.abs(output - target)


@pytest.mark.parametrize(
    "copy_model",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    ids=["deepcopy", "pickle"],
)
def test_copied_model_with_every_error_type_can_be_saved_and_loaded(copy_model, tmp_path):
    error_types = ["SUM_SQUARED", "CROSS_ENTROPY", "DIVERGENCE", "COSINE", absolute_error]
    groups = [Group("in", 1, "INPUT"), Group("soft", 2, "OUTPUT SOFT_MAX")]
    model = lj.Network([*groups, Group("out", 2, "OUTPUT", *error_types)]).init(KEY)
    examples = build_random_examples(model, [1, 1])
    copied_model = copy_model(model)
    assert copied_model.architecture == model.architecture
    assert lj.loss(copied_model, examples) == lj.loss(model, examples)
    lj.save(tmp_path / "model.npz", copied_model)
    loaded_model = lj.load(tmp_path / "model.npz", functions=[absolute_error])
    assert lj.loss(loaded_model, examples) == lj.loss(model, examples)
