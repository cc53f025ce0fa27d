"""Random examples, and assertions that compare lensjax with the reference simulator."""

from types import SimpleNamespace

import jax
import numpy as np

import lensjax as lj
from tests.engine import formulas
from tests.engine.reference import COMPLEX_STEP, ReferenceSimulation

KEY = jax.random.key(0)
DEFAULT_TOLERANCE = 2e-5


def assert_close(actual, expected, label="", tolerance=DEFAULT_TOLERANCE):
    assert np.shape(actual) == np.shape(expected), label
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=label)


def build_random_examples(
    network, event_counts, seed=0, nan_probability=0.2, times=frozendict(), **options
):
    """Return one example for each of `event_counts`, with values in [0.05, 0.95] or NaN.

    `times` holds the arguments of `with_timing`. An event that can never start has no targets.
    """
    rng = np.random.default_rng(seed)

    def sample_patterns(size):
        patterns = [rng.uniform(0.05, 0.95, (count, size)) for count in event_counts]
        return [
            np.where(rng.random(pattern.shape) < nan_probability, np.nan, pattern)
            for pattern in patterns
        ]

    inputs = {name: sample_patterns(size) for name, size in network.input_sizes.items()}
    targets = {name: sample_patterns(size) for name, size in network.target_sizes.items()}
    for index, example in enumerate(lj.Examples.from_arrays(inputs).with_timing(**times)):
        is_unreachable = _find_unreachable_events(network, example)
        for patterns in targets.values():
            patterns[index][is_unreachable] = np.nan
    return lj.Examples.from_arrays(inputs, targets, **options).with_timing(**times)


def _find_unreachable_events(network, example):
    architecture = network.architecture
    has_criterion = any(group.criterion for group in architecture.groups)
    times = np.minimum(example.min_time, example.max_time) if has_criterion else example.max_time
    tick_counts = np.maximum(np.ceil((times * architecture.ticks_per_interval).round(4)), 1)
    return np.cumsum(tick_counts) - tick_counts >= architecture.max_ticks


def compute_loss_and_gradient(model, examples):
    """Differentiate `lj.loss` with concrete `examples`, which is how `train` receives them."""

    def compute_loss(params):
        return lj.loss(model.replace(params=params), examples, key=KEY)

    return jax.value_and_grad(compute_loss)(model.params)


compute_traced_loss_and_gradient = jax.jit(compute_loss_and_gradient)


def check_gradient(model, examples, *, also_traced=False, tolerance=DEFAULT_TOLERANCE):
    """Compare the loss and its gradient with the reference simulation, and return the latter.

    The examples are concrete. `also_traced` repeats the comparison with them as `jit` arguments.
    """
    simulation = ReferenceSimulation(model, examples, training=True)
    results = {"concrete": compute_loss_and_gradient(model, examples)}
    if also_traced:
        results["traced"] = compute_traced_loss_and_gradient(model, examples.strip_metadata())
    for form, (loss, grads) in results.items():
        assert_close(loss, simulation.get_loss(), f"loss, {form} examples", tolerance)
        for kind, grads_by_name in grads.items():
            for name, actual in grads_by_name.items():
                expected = simulation.get_gradient(kind, name)
                assert_close(actual, expected, f"{name}, {form} examples", tolerance)
    return simulation


def simulate_training(model, examples, learning_rate, updates, batch_size=None):
    """Return the reference's model after ORDERED steepest descent, and each update's error.

    Adaptive gains stay constant.
    """
    simulation, errors, batch_size = None, [], batch_size or len(examples)
    for update in range(updates):
        indices = (update * batch_size + np.arange(batch_size)) % len(examples)
        simulation = ReferenceSimulation(
            model, examples[indices], training=True, previous_batch=simulation
        )
        errors.append(sum(sum(trace.errors.values()) for trace in simulation.traces))
        weights = {
            key: np.asarray(matrix) - learning_rate * simulation.get_gradient("weights", key)
            for key, matrix in model.weights.items()
        }
        model = model.replace(weights=weights)
    return model, errors


def check_training(model, examples, learning_rate, **options):
    """Compare `train` with `simulate_training`, which takes the same options. Return the run."""
    run = lj.train(
        model, examples, lj.steepest(learning_rate), stop_at_criterion=False, key=KEY, **options
    )
    expected_model, expected_errors = simulate_training(model, examples, learning_rate, **options)
    assert_close(run.history["error"], expected_errors, "errors")
    assert_weights_close(run.model, expected_model)
    return run


def assert_weights_close(actual_model, expected_model):
    for key, expected in expected_model.weights.items():
        assert_close(actual_model.weights[key], expected, key)


def check_evaluation(model, examples, at="tick", derivatives=False, tolerance=DEFAULT_TOLERANCE):
    """Compare all that `evaluate` can record with the reference, and return the `Result`."""
    simulation = ReferenceSimulation(model, examples, differentiate_signals=derivatives)
    fields = ["outputs", "targets", "external_inputs"]
    if model.architecture.type != "BOLTZMANN":
        fields += ["inputs", "input_derivs", "output_derivs"] if derivatives else ["inputs"]
    record = dict.fromkeys(fields, "*")
    result = jax.device_get(
        lj.evaluate(model, examples, record=record, at=at, polarity=at, key=KEY)
    )
    _check_scores(result, simulation.traces, tolerance)
    for index, trace in enumerate(simulation.traces):
        ticks = _get_recorded_ticks(trace, at)
        events = np.atleast_1d(result.events[index]).tolist()
        padding = [-2] * (len(events) - len(ticks))
        assert events == [trace.ticks[tick].event for tick in ticks] + padding
        for field in fields:
            for name in model.group_sizes:
                actual = np.atleast_2d(getattr(result, field)[name][index])
                expected = np.full(actual.shape, np.nan)
                expected[: len(ticks)] = [
                    _get_signal(simulation, trace, tick, field, name) for tick in ticks
                ]
                assert_close(actual, expected, f"{field} of {name}, example {index}", tolerance)
    _check_polarity(result, simulation, at, tolerance)
    return result


def _check_scores(result, traces, tolerance):
    scores = {
        "error": [sum(trace.errors.values()) for trace in traces],
        "cost": [trace.cost for trace in traces],
        "correct": [int(trace.is_correct) for trace in traces],
        "ticks": [len(trace.ticks) for trace in traces],
    }
    for name, expected in scores.items():
        example_scores = np.asarray(getattr(result, f"example_{name}"), float)
        assert_close(example_scores, expected, name, tolerance)
        assert_close(getattr(result, name), sum(expected), name, tolerance)
    assert {name for trace in traces for name in trace.errors} <= result.group_error.keys()
    for name, actual in result.group_error.items():
        assert_close(actual, [trace.errors[name] for trace in traces], name, tolerance)


def _get_recorded_ticks(trace, at):
    if at == "tick":
        return range(len(trace.ticks))
    last_ticks = {event: tick for tick, (event, _) in enumerate(trace.ticks) if event >= 0}
    return list(last_ticks.values())[-1 if at == "example" else 0 :]


def _get_signal(simulation, trace, tick, field, name):
    event, state = trace.ticks[tick]
    if not field.endswith("derivs"):
        return state[name if field == "outputs" else (name, field)][0].real
    directions = simulation.direction_indices[field.replace("_derivs", "s"), name]
    if simulation.architecture.type == "CONTINUOUS":
        tick -= 1  # The initial state is recorded as tick 0, but has no direction.
    return trace.objective[directions[tick]].imag / COMPLEX_STEP * (event >= 0)


def _check_polarity(result, simulation, at, tolerance):
    records = [
        trace.ticks[tick] for trace in simulation.traces for tick in _get_recorded_ticks(trace, at)
    ]
    expected = {}
    for name, settings in simulation.settings.items():
        group = SimpleNamespace(**settings)
        if not np.isnan(group.min_output + group.max_output).any():
            outputs = np.array([state[name][0].real for event, state in records if event >= 0])
            expected[name] = formulas.compute_polarity(group, outputs)[:, group.alive].mean()
    actual = lj.polarity.report(result.polarity)
    assert list(actual) == list(expected)
    assert_close(list(actual.values()), list(expected.values()), "polarity", tolerance)
