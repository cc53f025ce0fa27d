"""`evaluate`: event times, criteria, microbatches, transformations and compilations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect
from tests.engine.assertions import KEY, assert_close, build_random_examples, check_evaluation
from tests.engine.reference import ReferenceSimulation
from tests.training.example_networks import NOISY_NETWORK, TRAIN_SET

NAN = np.nan


@pytest.fixture(scope="module")
def exponential_rise_model():
    """One unit whose output after n ticks is `1 - 0.5 ** n`, with ten ticks per interval."""
    group = Group("out", 1, "OUTPUT LINEAR", dt_scale=5, rand_mean=1, rand_range=0)
    network = lj.Network(
        [group], type="CONTINUOUS", intervals=1, ticks_per_interval=10, test_group_crit=0.125
    )
    return network.init(KEY)


def test_event_ends_strictly_within_criterion_between_min_and_max_time(exponential_rise_model):
    examples = lj.Examples.from_arrays(targets={"out": [[1]] * 6 + [[NAN]]}).with_timing(
        max=[1, 0.3, 1, 0, 1, 7, 1], min=[0, 0, 0.7, 0, 0, 7, 0], grace=[0, 0, 0, 0, 0.3, 0.9, 0]
    )
    result = lj.evaluate(exponential_rise_model, examples)
    scored_tick_ranges = [(1, 4), (1, 3), (1, 7), (1, 1), (4, 4), (10, 10)]
    expected_errors = [
        sum(0.25**tick for tick in range(first, last + 1)) / 10
        for first, last in scored_tick_ranges
    ]
    np.testing.assert_allclose(result.example_error, [*expected_errors, 0], rtol=1e-6)
    assert result.example_ticks.tolist() == [last + 1 for _, last in scored_tick_ranges] + [2]
    assert result.example_correct.tolist() == [True, False, True, False, True, True, True]
    assert (result.correct, result.ticks) == (5, 37)


def test_events_that_never_ran_are_recorded_as_nan(exponential_rise_model):
    targets = [[[0], [1], [1]], [[1]], [[0], [0], [1]]]
    examples = lj.Examples.from_arrays(targets={"out": targets})
    examples = examples.with_timing(max=[[0.1, 0.1, 0.1], [0.2], [0.2, 1, 1]])
    result = lj.evaluate(exponential_rise_model, examples, record="out", at="event")
    assert result.events.tolist() == [[0, 1, 2], [0, -2, -2], [0, 1, -2]]
    ticks = np.array([[1, 2, 3], [2, NAN, NAN], [2, 10, NAN]])
    assert_close(result.outputs["out"], 1 - 0.5 ** ticks[..., None])


def test_max_crit_ignores_units_without_targets_and_breaks_ties_by_index():
    groups = [Group("out", 3, "INPUT OUTPUT HARD_CLAMP SUM_SQUARED MAX_CRIT")]
    cases = [
        ([0.75, 0.5, 0], [1, 0, 0], True),
        ([0.5, 0.25, 0], [1, 0, 0], False),
        ([0.75, 1, 0], [1, 0, 0], False),
        ([0.75, 1, 0], [1, NAN, 0], True),
        ([1, 1, 0], [0, 1, 0], False),
        ([0.75, 1, 0], [1, 1, 0], False),
        ([1, 1, 0], [1, 1, 0], True),
        ([1, 1, 0], [NAN] * 3, True),
    ]
    outputs, targets, expected_correct = zip(*cases, strict=True)
    examples = lj.Examples.from_arrays({"out": outputs}, {"out": targets})
    result = lj.evaluate(lj.Network(groups).init(KEY), examples)
    assert tuple(result.example_correct.tolist()) == expected_correct


def test_large_example_set_runs_in_microbatches_with_bounded_memory():
    groups = [
        Group("in", 2, "INPUT"),
        Group("wide", 2100, "LINEAR_COST"),
        Group("out", 2, "OUTPUT"),
    ]
    projections = [connect("in", "wide"), connect("wide", "out", rand_range=0.02)]
    model = lj.Network(groups, projections, intervals=2).init(KEY)
    # A prime number of examples cannot be divided into equal microbatches.
    check_evaluation(model, build_random_examples(model, [1, 2] * 65 + [1]), "event")

    large_set = lj.Examples.from_arrays(
        {"in": np.zeros((50_000, 2))}, {"out": np.zeros((50_000, 2))}
    )
    compiled = (
        jax.jit(lambda model, large_set: lj.evaluate(model, large_set).error)
        .lower(model, large_set)
        .compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 50_000 * 2100 * 4 / 8


@pytest.fixture(scope="module")
def settling_network_and_examples():
    groups = [Group("in", 2, "INPUT"), Group("out", 2, "OUTPUT")]
    network = lj.Network(
        groups, [connect(["in", "out"], "out")], type="CONTINUOUS", intervals=3,
        ticks_per_interval=2, test_group_crit=0.3,
    )  # fmt: skip
    return network, build_random_examples(network, [1, 2, 2, 1]).with_timing(max=1.5)


def assert_scores_match_reference(result, models, examples):
    member_traces = [ReferenceSimulation(model, examples).traces for model in models]
    tick_counts = [[len(trace.ticks) for trace in traces] for traces in member_traces]
    assert result.example_ticks.tolist() == tick_counts
    assert len(set(map(tuple, tick_counts))) > 1
    assert_close(
        result.example_error,
        [[trace.errors["out"] for trace in traces] for traces in member_traces],
    )


def test_evaluate_under_jit_and_vmap_with_traced_setting_and_examples(
    settling_network_and_examples,
):
    network, examples = settling_network_and_examples
    model, gains = network.init(KEY), np.float32([0.1, 1, 4])

    def evaluate_with_gain(gain, examples):
        return lj.evaluate(model.set(gain=gain), examples)

    result = jax.jit(jax.vmap(evaluate_with_gain, (0, None)))(gains, examples)
    assert_scores_match_reference(result, [model.set(gain=gain) for gain in gains], examples)


def test_each_ensemble_member_matches_reference(settling_network_and_examples):
    network, examples = settling_network_and_examples
    models = lj.ensemble(network, KEY, seeds=2, sweep={"test_group_crit": [0.1, 0.4]})
    assert_scores_match_reference(
        lj.evaluate(models, examples), map(models.member, range(4)), examples
    )


def test_new_settings_and_same_shape_examples_do_not_recompile(
    settling_network_and_examples, compilations
):
    network, examples = settling_network_and_examples
    model, array_gain = network.init(KEY), jnp.float32(3)
    baseline = lj.evaluate(model, examples).error, lj.loss(model, examples)
    other_examples = build_random_examples(
        network, [1, 2, 2, 1], seed=1, names=list("abcd")
    ).with_timing(max=1.5)
    variants = [(model.set(gain=gain), examples) for gain in (2, 2.5, array_gain)]
    variants += [(model.set("out", dt_scale=0.5), examples), (model, other_examples)]
    variants += [(network.init(jax.random.key(1)), examples)]
    compilations.clear()
    results = [(lj.evaluate(*arguments).error, lj.loss(*arguments)) for arguments in variants]
    assert not compilations
    assert np.all(np.array(results) != np.array(baseline))


def test_evaluate_runs_as_auxiliary_output_of_a_gradient(exponential_rise_model):
    examples = lj.Examples.from_arrays(targets={"out": [[0]]}).with_timing(max=0.1)

    def compute_loss_and_error(params):
        model = exponential_rise_model.replace(params=params)
        return lj.loss(model, examples), lj.evaluate(model, examples).error

    grads, error = jax.grad(compute_loss_and_error, has_aux=True)(exponential_rise_model.params)
    assert_close([grads["weights"]["bias->out"].item(), error], [0.05, 0.025])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record": ["ot"]}, "Did you mean 'out'"),
        ({"record": {"output": "out"}}, "Did you mean 'outputs'"),
        ({"at": "ticks"}, "Did you mean 'tick'"),
        ({"polarity": "events"}, "Did you mean 'event'"),
        ({"record": {"input_derivs": "out"}}, "Boltzmann machine has no derivatives"),
    ],
)
def test_invalid_record_options_are_rejected(options, message):
    model = lj.Network([Group("out", 1, "OUTPUT")], type="BOLTZMANN").init(KEY)
    with pytest.raises(ValueError, match=message):
        lj.evaluate(model, lj.Examples.from_arrays(targets={"out": [[0]]}), **options)


def test_updating_result_polarity_excludes_lesioned_units():
    model = lj.lesion_units(NOISY_NETWORK.init(KEY), "hidden", units=[0, 1])
    result = lj.evaluate(model, TRAIN_SET, record="hidden", key=KEY)
    updated_polarity = lj.polarity.update(lj.polarity.reset(result.polarity), result.outputs)
    expected = float(lj.polarity.of(result.outputs["hidden"][:, 2:]).mean())
    assert lj.polarity.report(updated_polarity)["hidden"] == pytest.approx(expected, rel=1e-5)


ENTRY_POINTS = {
    "train": lambda model, examples: lj.train(model, examples, updates=1),
    "loss": lj.loss,
    "evaluate": lj.evaluate,
}


def build_timed_model(network_type="CONTINUOUS", **options):
    """An example lasts up to 8 ticks. Only a CONTINUOUS network has a default criterion."""
    settings = {"train_group_crit": 0.1} if network_type == "CONTINUOUS" else {}
    groups = [Group("out", 1, "OUTPUT", **settings)]
    network = lj.Network(groups, type=network_type, intervals=2, ticks_per_interval=4, **options)
    return network.init(KEY)


def build_sequences(*target_sequences, **times):
    """Return one example for each sequence, with one event for each of its targets."""
    targets = [np.reshape(sequence, (-1, 1)) for sequence in target_sequences]
    return lj.Examples.from_arrays(targets={"out": targets}).with_timing(**times)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("network_type", "targets", "times", "parameter"),
    [
        pytest.param("CONTINUOUS", [1], {"grace": 1}, "grace", id="grace equals max"),
        pytest.param("CONTINUOUS", [1], {"grace": 0.8}, "grace", id="grace covers last tick"),
        pytest.param(
            "CONTINUOUS", [1], {"max": 4, "grace": 3}, "grace|intervals", id="grace above intervals"
        ),
        pytest.param(
            "CONTINUOUS", [NAN, 1], {"min": 1, "max": [[1, 3]], "grace": [[0, 1]]},
            "grace|intervals", id="second grace period reaches intervals",
        ),
        pytest.param("CONTINUOUS", [NAN, NAN, 1], {"min": 1}, "intervals", id="only target"),
        pytest.param("CONTINUOUS", [1, 0, 0], {"min": 1}, "intervals", id="last target"),
        pytest.param("SRBPTT", [1, 0, 0], {}, "intervals", id="no criterion ends an event"),
        pytest.param("STANDARD", [1], {"grace": 1}, "grace", id="standard network"),
        pytest.param("BOLTZMANN", [1, 0], {"max": 2, "min": 2}, "intervals", id="boltzmann"),
    ],
)  # fmt: skip
def test_unscorable_targets_are_rejected(entry_point, network_type, targets, times, parameter):
    with pytest.raises(ValueError, match=parameter):
        ENTRY_POINTS[entry_point](
            build_timed_model(network_type), build_sequences(targets, **times)
        )


def test_criterion_of_zero_cannot_end_event_with_targets():
    model = build_timed_model().set(test_group_crit=0)
    with pytest.raises(ValueError, match="intervals"):
        lj.evaluate(model, build_sequences([1, 0, 0]))


def test_unscorable_targets_are_rejected_in_test_set_and_in_any_example():
    model, valid_examples = build_timed_model(), build_sequences([1])
    invalid_examples = build_sequences([1], [1, 0, 0], [0, 1], min=1)
    with pytest.raises(ValueError, match="intervals"):
        lj.train(model, valid_examples, updates=1, test=invalid_examples)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_unscorable_targets_only_warn_with_lens_compatible(entry_point):
    model = build_timed_model(lens_compatible=True)
    with pytest.warns(UserWarning, match="intervals") as records:
        ENTRY_POINTS[entry_point](model, build_sequences([1, 0, 0], min=1))
    assert {record.filename for record in records} == {__file__}


@pytest.mark.parametrize(
    ("network_type", "examples"),
    [
        pytest.param("CONTINUOUS", build_sequences([1], grace=0.75), id="last tick is scored"),
        pytest.param("CONTINUOUS", build_sequences([NAN], grace=1), id="no targets"),
        pytest.param("CONTINUOUS", build_sequences([1], [0], grace=[1, 0]), id="one example"),
        pytest.param("CONTINUOUS", build_sequences([1, 0, 0]), id="criterion can end events"),
        pytest.param("CONTINUOUS", build_sequences([1, 0, NAN], min=1), id="unreachable event"),
        pytest.param("CONTINUOUS", build_sequences([1, 0], min=2), id="max overrides min"),
        pytest.param("SRBPTT", build_sequences([NAN, 1], max=1.75), id="event starts on last tick"),
        pytest.param("BOLTZMANN", build_sequences([1], grace=1), id="negative phase is scored"),
    ],
)
def test_scorable_targets_are_accepted(network_type, examples):
    model = build_timed_model(network_type)
    # As in a jitted training step, only the parameters are traced.
    jax.eval_shape(lambda params: lj.loss(model.replace(params=params), examples), model.params)


def test_train_sums_carried_examples_as_accurately_as_evaluate():
    groups = [Group("in", 2, "INPUT"), Group("out", 1, "OUTPUT -RESET_ON_EXAMPLE")]
    model = lj.Network(groups, [connect("in", "out")]).init(KEY)
    inputs = np.random.default_rng(0).integers(0, 2, (50_000, 2))
    examples = lj.Examples.from_arrays({"in": inputs}, {"out": inputs[:, :1]})
    result = lj.evaluate(model, examples)
    run = lj.train(model, examples, lj.steepest(0), updates=1, polarity="example")
    np.testing.assert_allclose(
        [run.history["error"][0], lj.polarity.report(run.polarity)["out"]],
        [result.error, lj.polarity.report(result.polarity)["out"]],
        rtol=1e-5,
    )
    np.testing.assert_allclose(lj.loss(model, examples), result.error, rtol=1e-5)
