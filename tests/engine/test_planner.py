"""The execution plan depends only on static information."""

import jax
import pytest

import lensjax as lj
from lensjax import Group, connect
from lensjax.engine.plan import RecordSpec, Strategy
from lensjax.engine.planner import build_execution_plan
from tests.engine.assertions import KEY, build_random_examples


@pytest.mark.parametrize(
    ("options", "event_counts", "max_time", "expected_strategy"),
    [
        ({}, [1, 1], 1, Strategy.SINGLE_TICK),
        ({}, [1, 3], 1, Strategy.TICK_PARALLEL),
        ({}, [1, 3], 2, Strategy.BPTT),
        ({"backprop_ticks": 2}, [1, 3], 1, Strategy.BPTT),
        ({"type": "SRBPTT"}, [1, 3], 1, Strategy.BPTT),
        ({"type": "BOLTZMANN"}, [1, 1], 2, Strategy.BOLTZMANN),
    ],
)
def test_plan_is_equal_for_concrete_and_traced_sets_and_batches(
    options, event_counts, max_time, expected_strategy
):
    groups = [
        Group("in", 2, "INPUT"),
        Group("context", 3, "ELMAN"),
        Group("hidden", 3),
        Group("out", 2, "OUTPUT"),
    ]
    projections = [
        connect(["in", "context"], "hidden"),
        connect("hidden", "out"),
        lj.elman_connect("hidden", "context"),
    ]
    model = lj.Network(groups, projections, intervals=8, **options).init(KEY)
    examples = build_random_examples(model, event_counts, nan_probability=0)
    examples, plans = examples.with_timing(max=max_time), []

    def append_plans(model, examples):
        for source in (examples, examples.batch(), examples.batch([1, -1])):
            plans.append(build_execution_plan(model, source, 2, RecordSpec(), is_training=True))

    append_plans(model, examples)
    jax.eval_shape(append_plans, model, examples)
    assert plans == [plans[0]] * 6
    assert plans[0].strategy is expected_strategy
