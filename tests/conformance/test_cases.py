"""Compare with results recorded from LENS. LENSJAX_CASES selects another directory of cases."""

import functools
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import lensjax as lj
from tests.conformance.descriptions import build_case_model, build_optimizer
from tests.engine.reference import ReferenceSimulation

CASE_DIRECTORY = Path(os.environ.get("LENSJAX_CASES", Path(__file__).with_name("cases")))
CASE_PATHS = sorted(CASE_DIRECTORY.glob("*.json"))
assert CASE_PATHS, f"There are no cases in {CASE_DIRECTORY}."

# These cover each network type and each form of backpropagation with LLVM optimization enabled.
OPTIMIZED_CASES = frozenset(
    {
        "boltzmann_settling",
        "continuous_settling",
        "elman",
        "elman_backprop_ticks",
        "elman_srbptt",
        "kohonen_periodic",
        "lens_compatible_history",
        "soft_max",
        "train_deltaBarDelta",
    }
)


def assert_close(actual, expected, label):
    expected = np.array(expected, float)
    assert np.shape(actual) == expected.shape, label
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=label)


def assert_links_close(model, actual, expected, ignored_keys=()):
    for key in expected.keys() - set(ignored_keys):
        assert_close(np.where(model.links[key], actual[key], np.nan), expected[key], key)


def select_recorded_flags(flags):
    return {flag for flag in flags if flag != "WRITE_OUTPUTS" and not flag.endswith("_HIST")}


def check_resolved_types(case, model):
    for group in case["groups"]:
        name = group["name"]
        actual, expected = model.group(name), group["resolved"]
        assert select_recorded_flags(actual.flags) == select_recorded_flags(expected["flags"])
        assert list(actual.input_types) == expected["input"]
        assert [stage.name for stage in actual.output_types] == expected["output"]
        assert [getattr(type_, "name", type_) for type_ in actual.cost_types] == expected["cost"]
        for prefix in ("min", "max", "init"):
            value = model.get(f"{prefix}_output", name)
            assert_close(value, expected[f"{prefix}Output"], f"{prefix}_output of {name}")


def check_evaluation(case, model, examples):
    expected = case["expected"]["test"]
    evaluate = functools.partial(lj.evaluate, model, examples, record="*", at="tick")
    result = evaluate(polarity="example")
    assert len(expected["examples"]) == len(examples)
    for index, example in enumerate(expected["examples"]):
        tick_count = int(np.asarray(result.example_ticks)[index])
        assert np.asarray(result.events)[index, :tick_count].tolist() == example["event"]
        for name, expected_outputs in example["outputs"].items():
            outputs = np.asarray(result.outputs[name])[index, :tick_count]
            assert_close(outputs, expected_outputs, f"{name} in example {index}")
    assert_close(result.error, expected["error"], "error")
    assert_close(result.cost, expected["outputCost"], "cost")
    assert result.correct == expected["examplesCorrect"]

    # If every example has one tick, the three record points coincide and `result` serves for all.
    is_single_tick = all(len(example["event"]) == 1 for example in expected["examples"])
    for point in ("tick", "event", "example"):
        if expected_means := expected.get(f"polarityPer{point.title()}"):
            is_computed = is_single_tick or point == "example"
            polarity = result.polarity if is_computed else evaluate(polarity=point).polarity
            means = lj.polarity.report(polarity)
            for name, mean in expected_means.items():
                assert_close(means.get(name, np.nan), mean, f"polarity of {name} per {point}")


def check_gradient(case, model, examples):
    if expected := case["expected"].get("gradient"):
        differentiate = jax.grad(lambda params: lj.loss(model.replace(params=params), examples))
        grads = differentiate(model.params)
        assert_links_close(model, grads["weights"], expected["links"], case["frozen"])
        for name, gains in expected["gains"].items():
            assert_close(grads["gains"][name], gains, f"gains of {name}")


def check_training(case, model, examples):
    if expected := case["expected"].get("trained"):
        run = lj.train(
            model,
            examples,
            build_optimizer(case),
            updates=case["training"]["updates"],
            batch_size=case["training"]["batchSize"] or None,
            stop_at_criterion=False,
        )
        assert_close(run.history["error"], expected["errors"], "errors")
        assert_links_close(run.model, run.model.weights, expected["links"])
        for name, gains in expected["gains"].items():
            assert_close(run.model.params["gains"][name], gains, f"gains of {name}")


def build_case_parameter(path):
    marks = [pytest.mark.optimized] if path.stem in OPTIMIZED_CASES else []
    return pytest.param(path, id=path.stem, marks=marks)


def load_case(path, temporary_directory):
    case = json.loads(path.read_text())
    model = build_case_model(case)
    (temporary_directory / "case.ex").write_text(case["examples"])
    return case, model, lj.read_examples(temporary_directory / "case.ex", model)


@pytest.mark.parametrize("path", [build_case_parameter(path) for path in CASE_PATHS])
def test_case_matches_lens(path, tmp_path):
    case, model, examples = load_case(path, tmp_path)
    check_resolved_types(case, model)
    check_evaluation(case, model, examples)
    check_gradient(case, model, examples)
    check_training(case, model, examples)


@pytest.mark.parametrize(
    "path",
    [path for path in CASE_PATHS if path.stem.startswith(("lens_compatible", "boltzmann"))],
    ids=lambda path: path.stem,
)
def test_reference_simulator_matches_lens(path, tmp_path):
    case, model, examples = load_case(path, tmp_path)
    expected = case["expected"]
    traces = ReferenceSimulation(model, examples).traces
    for trace, example in zip(traces, expected["test"]["examples"], strict=True):
        assert [tick.event for tick in trace.ticks] == example["event"]
        for name, outputs in example["outputs"].items():
            assert_close([tick.state[name][0].real for tick in trace.ticks], outputs, name)
    error = sum(sum(trace.errors.values()) for trace in traces)
    assert_close(error, expected["test"]["error"], "error")
    assert_close(sum(trace.cost for trace in traces), expected["test"]["outputCost"], "cost")

    simulation = ReferenceSimulation(model, examples, training=True)
    grads = {key: simulation.get_gradient("weights", key) for key in model.weights}
    assert_links_close(model, grads, expected["gradient"]["links"], case["frozen"])
