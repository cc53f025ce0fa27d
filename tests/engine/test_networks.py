"""Networks that the recorded cases do not cover, compared with the reference simulator."""

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect, copy_connect, elman_connect
from tests.engine.assertions import (
    KEY,
    assert_close,
    assert_weights_close,
    build_random_examples,
    check_evaluation,
    check_gradient,
    check_training,
    compute_traced_loss_and_gradient,
    simulate_training,
)
from tests.engine.reference import ReferenceSimulation


@lj.output_type(min_output=-2.0, max_output=2.0, init_output=0.25, settings={"leak": 0.5})
def leaky_integrator(state, x):
    return state.extras["leak"] * state.previous + state.gain * x / (1 + x * x)


@lj.output_type(kind="modifying")
def source_gate(state, x):
    return x * state.source


@lj.error_type
def quartic_error(output, target):
    return (output - target) ** 4


@lj.error_type(per_unit=False)
def squared_total_error(output, target):
    return (output.sum(-1) - target.sum(-1)) ** 2


def build_lesion_variants(model, lesions):
    """Return an intact and a lesioned model. Both have masks, so they share compiled code."""
    intact_model = lj.lesion_units(model, list(lesions), units=[])
    for name, unit_indices in lesions.items():
        model = lj.lesion_units(model, name, units=unit_indices)
    return intact_model, model


@pytest.mark.slow
def test_every_input_error_and_cost_type_in_single_tick():
    groups = [
        Group("in", 3, "INPUT"),
        Group("norm", 3, "IN_NORM TERNARY ADAPTIVE_GAIN", rand_mean=1, ternary_shift=0.3),
        Group("product", 2, "PRODUCT LINEAR LINEAR_COST QUADRATIC_COST"),
        Group("many", 9),
        Group("radial", 3, "DISTANCE GAUSSIAN CONV_QUAD_COST", gain=[0.05, 0.1, 0.15]),
        Group("both", 3, "INPUT OUTPUT SOFT_CLAMP INCR_CLAMP LOGISTIC_COST COSINE_COST"),
        Group("relay", 3, "IN_COPY EXPONENTIAL OUT_NORM OUT_WINNER"),
        Group("echo", 3, "TARGET_COPY TANH SUM_SQUARED COSINE", error_scale=1.5),
        Group("choice", 4, "OUTPUT SOFT_MAX MAX_CRIT", target_radius=0, test_group_crit=1),
        Group(
            "custom",
            3,
            "OUTPUT LINEAR OUT_CROPPED",
            quartic_error,
            squared_total_error,
            min_output=-0.5,
        ),
        Group("map", 6, "DISTANCE KOHONEN -BIASED", num_columns=3, neighborhood=1),
    ]
    projections = [
        connect("in", ["norm", "product", "radial", "map"], "RANDOM", strength=0.8),
        connect(["norm", "product", "radial"], "both"),
        connect("many", "radial", "RANDOM", strength=0.7, rand_mean=0.5, rand_range=0.3),
        connect("norm", "product", frozen=True),
        connect(["both", "relay", "map"], ["echo", "choice", "custom"], rand_range=0.5),
        connect("both", "choice", name="second"),
        copy_connect("radial", "relay", "inputs"),
        copy_connect("both", "echo", "targets"),
    ]
    settings = {"target_radius": 0.05, "zero_error_radius": 0.1, "pseudo_example_freq": True}
    network = lj.Network(
        groups, projections, output_cost_strength=0.3, output_cost_peak=0.35, gain=1.3, **settings
    )
    examples = build_random_examples(network, [1] * 9, frequency=np.linspace(0, 2, 9))
    lesions = {"in": [0], "norm": [1], "both": [2], "echo": [0], "choice": [1], "map": [0, 4]}
    for model in build_lesion_variants(network.init(KEY), lesions):
        assert 0 < check_evaluation(model, examples, "example", derivatives=True).correct < 9
        check_gradient(model, examples)


def build_recurrent_network(**options):
    groups = [
        Group("in", 2, "INPUT"),
        Group("context", 3, "ELMAN"),
        Group("hidden", 3, "IN_INTEGR", leaky_integrator, "ADAPTIVE_GAIN", dt_scale=0.7, leak=0.4),
        Group("gate", 3, "LOGISTIC", source_gate, "OUT_INTEGR OUT_DERIV_NOISE", noise_range=0),
        Group("late", 2, "INPUT", init_output=0.3),
        Group("out", 2, "OUTPUT STANDARD_CRIT", train_group_crit=0.25, test_group_crit=0.35),
        Group("map", 4, "DISTANCE KOHONEN", num_columns=4, periodic_boundary=True, neighborhood=1),
    ]
    projections = [
        connect("hidden", "map"),
        connect(["in", "context", "late", "out"], "hidden"),
        connect(["gate", "late"], ["gate", "out"]),
        elman_connect("hidden", "context"),
        elman_connect("hidden", "gate"),
    ]
    return lj.Network(groups, projections, intervals=4, ticks_per_interval=2, **options)


def build_ragged_examples(network, seed=0):
    """Return examples with grace times, minimum times, and durations above `intervals`."""
    rng, event_counts = np.random.default_rng(seed), [1, 6, 2, 3, 2]
    choices = {"max": [0, 0.5, 1, 1.25], "min": [0, 0, 1], "grace": [0, 0, 0.5]}
    times = {
        name: [rng.choice(values, count) for count in event_counts]
        for name, values in choices.items()
    }
    times["max"][-1] = times["min"][-1] = np.array([2.5, 2.5])
    return build_random_examples(network, event_counts, seed, times=times)


@pytest.mark.parametrize(
    ("options", "at"),
    [({}, "event"), ({"backprop_ticks": 3}, "tick"), ({"type": "SRBPTT"}, "example")],
    ids=["standard", "backprop_ticks=3", "srbptt"],
)
@pytest.mark.slow
def test_recurrent_network_with_ragged_events_and_custom_types(options, at):
    network = build_recurrent_network(**options)
    for seed in range(3):
        examples = build_ragged_examples(network, seed)
        for model in build_lesion_variants(
            network.init(jax.random.key(seed)), {"hidden": [1], "late": [0]}
        ):
            check_evaluation(model, examples, at, derivatives=True)
            check_gradient(model, examples)


@pytest.mark.slow
def test_elman_network_with_single_tick_events():
    """With `backprop_ticks=1` and one tick per event, all ticks are differentiated in parallel."""
    groups = [
        Group("in", 2, "INPUT"),
        Group("context", 3, "ELMAN", init_output=0.3),
        Group("hidden", 3, "LOGISTIC OUT_INTEGR LINEAR_COST", dt_scale=0.7),
        Group("out", 2, "OUTPUT STANDARD_CRIT", train_group_crit=0.4),
    ]
    projections = [
        connect(["in", "context", "out"], "hidden"),
        connect("hidden", "out"),
        elman_connect("hidden", "context"),
    ]
    # The longest example is shorter than `intervals`, so the tick count is trimmed too.
    network = lj.Network(
        groups, projections, intervals=6, backprop_ticks=1, output_cost_strength=0.2
    )
    grace_times = [[0], [1, 0, 0, 1, 0], [0, 1], [1, 1, 0], [1], [0, 0]]
    examples = build_random_examples(network, [len(times) for times in grace_times])
    examples = examples.with_timing(max=1, grace=grace_times)
    for model in build_lesion_variants(network.init(KEY), {"hidden": [1]}):
        simulation = check_gradient(model, examples, also_traced=True)
        run = lj.train(model, examples, lj.steepest(0.5), updates=1)
        for key, weights in jax.device_get(model.weights).items():
            expected = weights - 0.5 * simulation.get_gradient("weights", key)
            assert_close(run.model.weights[key], expected, key)
        expected_history = {
            "error": sum(trace.errors["out"] for trace in simulation.traces),
            "cost": sum(trace.cost for trace in simulation.traces),
            "correct": sum(trace.is_correct for trace in simulation.traces),
            "ticks": sum(len(times) for times in grace_times),
        }
        assert 0 < expected_history["correct"] < len(examples)
        for name, expected in expected_history.items():
            assert_close(run.history[name], [expected], name)


def build_packable_network(**options):
    """Return groups with equal types but different settings, which can share one block."""
    groups = [
        Group("a", 2, "INPUT", init_output=0.1),
        Group("h1", 2, "LINEAR_COST", gain=2, dt_scale=0.5, output_cost_peak=0.3),
        Group("o1", 2, "INPUT OUTPUT +WEAK_CLAMP", error_scale=2, test_group_crit=0.3),
        Group("b", 3, "INPUT"),
        Group("h2", 3, "LINEAR_COST", init_output=0.2, output_cost_scale=3, max_output=1.5),
        Group("o2", 3, "INPUT OUTPUT +WEAK_CLAMP", clamp_strength=0.1, target_radius=0.1),
        Group("h3", 2, "LINEAR_COST", gain=[0.5, 1.5]),
    ]
    projections = [
        connect("a", "h1"),
        connect("b", ["h2", "h3"], "FIXED_IN", strength=0.7),
        connect("h1", ["h2", "o1"], bidirectional=True),
        connect("h1", "h2", frozen=True),
        connect(["h2", "h3", "o1"], "o2"),
    ]
    return lj.Network(groups, projections, intervals=4, ticks_per_interval=2, **options)


@pytest.mark.slow
def test_continuous_network_of_packable_groups_ends_events_at_criterion():
    network = build_packable_network(
        type="CONTINUOUS", train_group_crit=0.4, output_cost_strength=0.2
    )
    ended_early = []
    for seed in range(4):
        examples = build_ragged_examples(network, seed)
        for model in build_lesion_variants(
            network.init(jax.random.key(seed)), {"b": [2], "h2": [0], "o1": [1]}
        ):
            tick_count = check_evaluation(model, examples).ticks
            ended_early.append(
                tick_count < check_evaluation(model.set(test_group_crit=1e-6), examples).ticks
            )
            check_gradient(model, examples)
    assert all(ended_early)
    check_evaluation(model, examples, derivatives=True)


@pytest.mark.slow
def test_packed_groups_train_with_per_projection_settings():
    network = build_packable_network(
        type="CONTINUOUS", train_group_crit=0.4, output_cost_strength=0.2
    )
    model = lj.lesion_units(network.init(KEY), "h2", units=[0])
    model = model.set("h1", learning_rate=0.5).set("o1->h1", learning_rate=2, weight_decay=0.5)
    model = model.set("h2->o2", min_weight=-0.25).set("h3->o2", learning_rate=np.eye(2, 3))
    examples = build_ragged_examples(network)
    simulation = ReferenceSimulation(model, examples, training=True)
    trained_model = lj.train(model, examples, lj.steepest(1, weight_decay=0.1), updates=1).model
    for key, weights in jax.device_get(model.weights).items():
        learning_rate = np.nan_to_num(model.get("learning_rate", key), nan=1)
        weight_decay = 0.5 if key == "o1->h1" else 0.1
        expected = (
            weights
            - learning_rate * simulation.get_gradient("weights", key)
            - weight_decay * weights
        )
        expected = np.maximum(expected, -0.25) if key == "h2->o2" else expected
        alive = np.arange(weights.shape[1]) >= ("->h2" in key)
        assert_close(
            trained_model.weights[key],
            np.where(alive & (key != "h1->h2#2"), expected, weights),
            key,
        )


@pytest.mark.parametrize(
    ("nan_probability", "lens_compatible"),
    [(0, False), (0.3, True)],
    ids=["complete inputs", "absent inputs, lens_compatible"],
)
@pytest.mark.slow
def test_boltzmann_phases_with_several_events(nan_probability, lens_compatible):
    groups = [
        Group("in", 2, "INPUT"),
        Group("h1", 3, gain=1.5, clamp_strength=0.9),
        Group("h2", 2, "OUT_BOLTZ OUT_CROPPED", dt_scale=1.5, max_output=0.55),
        Group("out", 2, "INPUT OUTPUT", train_group_crit=0.05),
    ]
    projections = [connect("in", "h1"), connect("h1", ["h2", "out"], bidirectional=True)]
    options = {"init_gain": 0.4, "final_gain": 2, "anneal_time": 0.5}
    options["lens_compatible"] = lens_compatible
    network = lj.Network(
        groups, projections, type="BOLTZMANN", intervals=6, ticks_per_interval=3, **options
    )
    patterns = build_random_examples(network, [1, 3, 2, 1], nan_probability=nan_probability)
    inputs = {"in": [example.inputs["in"] for example in patterns]}
    inputs["out"] = [example.inputs["out"] * [1, np.nan] for example in patterns]
    targets = {"out": [np.array(example.targets["out"]) for example in patterns]}
    targets["out"][1][2] = np.nan  # In training, this example ends during its second event.
    examples = lj.Examples.from_arrays(inputs, targets).with_timing(
        max=[3, 2.5, 3, 1], min=[0, 2, 1, 0], grace=[1, 1, 2, 0]
    )
    for model in build_lesion_variants(network.init(KEY), {"h2": [0]}):
        for criterion in (0.003, 0.1):
            model = model.set(train_group_crit=criterion, test_group_crit=criterion)
            check_evaluation(model, examples, "event" if nan_probability else "tick")
            check_gradient(model, examples, also_traced=not nan_probability)


@pytest.mark.parametrize("network_type", ["SRBPTT", "CONTINUOUS"])
@pytest.mark.slow
def test_state_carries_over_between_examples(network_type):
    groups = [
        Group("in", 2, "INPUT -RESET_ON_EXAMPLE"),
        Group("trace", 2, "ELMAN ELMAN_CLAMP ELMAN_CLAMP -RESET_ON_EXAMPLE", init_output=0),
        Group("hidden", 2, "IN_INTEGR TANH OUT_INTEGR OUT_CROPPED -RESET_ON_EXAMPLE", dt_scale=0.6),
        Group("out", 2, "OUTPUT"),
    ]
    projections = [
        connect(["in", "trace", "out"], "hidden", rand_range=0.4),
        connect("hidden", "out"),
        elman_connect("hidden", "trace"),
        elman_connect("trace", "trace"),
    ]
    network = lj.Network(groups, projections, type=network_type, intervals=3)
    model, examples = network.init(KEY), build_random_examples(network, [2, 1, 3, 1])
    check_evaluation(model, examples)
    check_gradient(model, examples, also_traced=True)


def build_carried_network():
    """`relay` is reset, but is on a path from an earlier example's inputs to `hidden`."""
    groups = [
        Group("in", 2, "INPUT"),
        Group("context", 2, "ELMAN"),
        Group("relay", 2, "TANH OUT_INTEGR", dt_scale=0.6),
        Group("hidden", 2, "IN_INTEGR -RESET_ON_EXAMPLE", dt_scale=0.8),
        Group("out", 2, "OUTPUT STANDARD_CRIT", train_group_crit=0.3),
    ]
    projections = [
        connect(["in", "out"], "relay"),
        connect(["relay", "context"], "hidden", rand_range=2),
        connect("hidden", "out", rand_range=2),
        elman_connect("hidden", "context"),
    ]
    return lj.Network(groups, projections, intervals=3, backprop_ticks=4)


@pytest.fixture(scope="module")
def carried_network_and_examples():
    """With `backprop_ticks=4`, an error can reach three examples back."""
    network = build_carried_network()
    times = {"max": [1, 1, 1, 2, 1, 3], "grace": [0, 0, 1, 0, 0, 1]}
    return network, build_random_examples(network, [2, 1, 1, 1, 3, 1], times=times)


def test_backprop_ticks_crosses_examples_in_loss_but_not_in_recorded_derivatives(
    carried_network_and_examples,
):
    network, examples = carried_network_and_examples
    model = network.init(KEY)
    check_evaluation(model, examples, derivatives=True)
    simulation = check_gradient(model, examples)
    # A blank example has no ticks, so it neither interrupts nor shifts the stored ticks.
    padded_batch = examples.batch([0, 1, -1, 2, 3, -1, 4, 5, -1])
    grads = compute_traced_loss_and_gradient(model, padded_batch)[1]["weights"]
    for key, actual in grads.items():
        assert_close(actual, simulation.get_gradient("weights", key), key)


def test_backprop_ticks_crosses_batches_calls_and_saved_runs(
    carried_network_and_examples, tmp_path
):
    network, examples = carried_network_and_examples
    model = network.init(KEY)
    expected_run = check_training(model, examples, 0.5, updates=8, batch_size=1)
    options = {"batch_size": 1, "stop_at_criterion": False}
    run = lj.train(model, examples, lj.steepest(0.5), updates=2, **options)
    run = lj.train(run, examples, lj.steepest(0.5), updates=3, **options)
    lj.save(tmp_path / "run.npz", run)
    for start_run in (run, lj.load(tmp_path / "run.npz")):
        final_run = lj.train(start_run, examples, lj.steepest(0.5), updates=3, **options)
        assert_weights_close(final_run.model, expected_run.model)


@pytest.mark.slow
def test_backprop_ticks_crosses_batches_in_each_ensemble_member(carried_network_and_examples):
    network, examples = carried_network_and_examples
    models, options = lj.ensemble(network, KEY, seeds=2), {"updates": 3, "batch_size": 4}
    run = lj.train(models, examples, lj.steepest(0.5), stop_at_criterion=False, **options)
    for index in range(2):
        expected_model, _ = simulate_training(models.member(index), examples, 0.5, **options)
        assert_weights_close(run.model.member(index), expected_model)


@pytest.mark.parametrize("network_type", ["SRBPTT", "CONTINUOUS"])
def test_fully_clamped_groups_skip_their_input_types(network_type):
    """`a` and `b` can share a block, but each is fully clamped on different events."""
    types = "INPUT OUTPUT IN_INTEGR LOGISTIC HARD_CLAMP SUM_SQUARED"
    groups = [Group("a", 2, types), Group("b", 2, types), Group("out", 1, "OUTPUT")]
    projections = [connect(["a", "b"], ["a", "b", "out"], rand_range=2)]
    network = lj.Network(groups, projections, type=network_type, intervals=4, ticks_per_interval=2)
    full, partial, absent = [0.9, 0.2], [np.nan, 0.7], [np.nan, np.nan]
    inputs = {"a": [[absent, full, partial, absent]], "b": [[full, partial, full, absent]]}
    targets = {name: np.ones((1, 4, size)) for name, size in network.target_sizes.items()}
    examples = lj.Examples.from_arrays(inputs, targets).with_timing(min=1)
    for model in build_lesion_variants(network.init(KEY), {"a": [0]}):
        check_evaluation(model, examples)
        check_gradient(model, examples)


def test_frozen_groups_keep_their_adaptive_gains():
    groups = [
        Group("in", 2, "INPUT"),
        *(Group(name, 2, "ADAPTIVE_GAIN", frozen=name == "declared") for name in ("declared", "a")),
        Group("out", 2, "INPUT OUTPUT SOFT_CLAMP ADAPTIVE_GAIN", gain=1.5),
    ]
    projections = [connect("in", ["declared", "a"]), connect(["declared", "a"], "out")]
    network = lj.Network(groups, projections, adaptive_gain_rate=0.5, gain_decay=0.1)
    model, examples = network.init(KEY), build_random_examples(network, [1] * 4)
    gains = {name: np.float32([0.5, 2.5]) for name in model.params["gains"]}
    model = model.replace(params=model.params | {"gains": gains})
    variants = [
        (model, {"declared"}),
        (lj.freeze(model, "out"), {"declared", "out"}),
        (lj.freeze(model, "in->a"), {"declared"}),
        (lj.freeze(model), {"declared", "a", "out"}),
        (lj.thaw(lj.freeze(model), "declared"), {"a", "out"}),
    ]
    for variant, frozen_names in variants:
        simulation = check_gradient(variant, examples)
        run = lj.train(variant, examples, lj.steepest(), updates=1)
        for name, values in gains.items():
            step = 0.5 * simulation.get_gradient("gains", name) + 0.1 * values
            expected = values if name in frozen_names else values - step
            assert_close(run.model.params["gains"][name], expected, f"{name}, {frozen_names=}")


def test_logistic_cost_derivative_is_clipped_near_and_beyond_bounds():
    """This needs float64, in which 1 - 1e-6 is accurate."""
    bounds = {"min_output": 0, "max_output": 1}
    groups = [
        Group("in", 1, "INPUT"),
        Group("cropped", 6, "LINEAR OUT_CROPPED LOGISTIC_COST", **bounds),
        Group("unbounded", 6, "LINEAR LOGISTIC_COST", output_cost_peak=0.7, **bounds),
    ]
    biases = [[-1, 1e-9, 1e-3, 1 - 1e-3, 1 - 1e-9, 2]]
    with jax.enable_x64():
        model = lj.Network(groups, output_cost_strength=1).init(KEY)
        model = model.replace(weights={"bias->cropped": biases, "bias->unbounded": biases})
        check_gradient(model, lj.Examples.from_arrays({"in": [[1]]}), tolerance=1e-9)


@pytest.mark.slow
def test_one_hot_patterns_with_absent_events():
    groups = [
        Group("word", 512, "INPUT"),
        Group("hidden", 2),
        Group("next", 512, "OUTPUT SOFT_MAX"),
    ]
    projections = [connect("word", "hidden"), connect("hidden", "next", "FAN", strength=0.01)]
    network = lj.Network(groups, projections, type="CONTINUOUS", intervals=5, test_group_crit=0)
    words, next_words = [[3, 511, -1, 0, 3], [7], [-1, 3]], [[511, -1, 0, 3, 9], [7], [3, 1]]
    examples = lj.Examples.from_arrays(
        {"word": lj.OneHot(words, 512)}, {"next": lj.OneHot(next_words, 512)}
    )
    model = network.init(KEY).set("word", init_output=0.01)
    check_evaluation(model, examples)
    sparse_batch = examples.batch()
    dense_batch = lj.Batch(
        sparse_batch.inputs,
        sparse_batch.targets,
        sparse_batch.times,
        sparse_batch.num_events,
        sparse_batch.frequency,
    )
    actual, expected = (
        compute_traced_loss_and_gradient(model, batch) for batch in (sparse_batch, dense_batch)
    )
    assert np.any(expected[1]["weights"]["word->hidden"][3])
    jax.tree.map(assert_close, actual, expected)


def test_sparse_patterns_with_few_or_no_entries():
    groups = [
        Group("few", 512, "INPUT"),
        Group("none", 512, "INPUT"),
        Group("radial", 1, "DISTANCE LINEAR"),
        Group("out", 1, "OUTPUT"),
    ]
    projections = [connect("few", "radial"), connect(["few", "none", "radial"], "out")]
    model = lj.Network(groups, projections, rand_range=0.05).init(KEY)
    inputs = np.zeros((4, 512))
    inputs[0, :7], inputs[1], inputs[1, 5], inputs[2, 9] = np.arange(7), np.nan, -2, np.nan
    examples = lj.Examples.from_arrays(
        {"few": inputs, "none": 0 * inputs[[0] * 4]}, {"out": [[1]] * 4}
    )
    check_gradient(model, examples)
    check_evaluation(lj.lesion_units(model, "few", units=[3, 5]), examples)


@pytest.mark.parametrize(("sender_count", "cluster_offset"), [(3, 1000), (9, 1000), (64, 100)])
def test_kohonen_map_resolves_close_units_in_distant_clusters(sender_count, cluster_offset):
    rng = np.random.default_rng(0)
    weights, points = (
        np.float32(
            rng.choice([-cluster_offset, cluster_offset], (count, 1))
            + rng.random((count, sender_count))
        )
        for count in (40, 200)
    )
    groups = [
        Group("in", sender_count, "INPUT"),
        Group("map", 40, "DISTANCE KOHONEN -BIASED", num_columns=8),
    ]
    model = lj.Network(groups, [connect("in", "map", weights=weights.T)], neighborhood=0).init(KEY)
    examples = lj.Examples.from_arrays({"in": points})
    result = lj.evaluate(model, examples, record={"outputs": "map", "inputs": "map"})
    distances = np.square(weights - np.float64(points)[:, None]).sum(-1)
    np.testing.assert_array_equal(np.asarray(result.outputs["map"]).argmax(1), distances.argmin(1))
    np.testing.assert_allclose(result.inputs["map"], distances, rtol=1e-4)


@pytest.mark.slow
def test_float64_matches_reference_to_double_precision():
    with jax.enable_x64():
        network = build_packable_network(type="CONTINUOUS", output_cost_strength=0.2)
        model, examples = network.init(KEY), build_ragged_examples(network)
        assert check_evaluation(model, examples, tolerance=1e-12).error.dtype == np.float64
        check_gradient(model, examples, tolerance=1e-12)


@pytest.mark.parametrize(
    ("sender_count", "unit_count", "example_count"),
    [(3, 9, 20), pytest.param(2, 25, 7, marks=pytest.mark.optimized)],
)
def test_kohonen_map_has_winner_under_outer_jit(sender_count, unit_count, example_count):
    """XLA may compute a value twice with different rounding, so that none equals the maximum."""
    groups = [
        Group("in", sender_count, "INPUT"),
        Group("map", unit_count, "DISTANCE KOHONEN", num_columns=unit_count, neighborhood=0),
    ]
    model, rng = lj.Network(groups, [connect("in", "map")]).init(KEY), np.random.default_rng(0)
    examples = lj.Examples.from_arrays({"in": rng.random((example_count, sender_count))})

    @jax.jit
    def compute_outputs(params):
        return lj.evaluate(model.replace(params=params), examples, record="map").outputs["map"]

    for _ in range(10):
        params = jax.tree.map(lambda x: np.float32(rng.uniform(-1, 1, x.shape)), model.params)
        traces = ReferenceSimulation(model.replace(params=params), examples).traces
        expected = [trace.ticks[0].state["map"][0].real for trace in traces]
        assert_close(compute_outputs(params), expected)
