"""A setting without effect causes a warning, or in a sweep an error, and no other setting does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect

KEY = jax.random.key(0)


@lj.output_type(min_output=0.0, settings={"slope": 1.0, "unread": 1.0})
def rectify(state, x):
    return jnp.maximum(state.extras["slope"] * x, 0)


@lj.output_type
def leak(state, x):
    return state.previous + state.dt * lj.tanh(state, x)


def build_network(types="", group=frozendict(), link=frozendict(), **settings):
    """Return a network in which only the group "out" and the projection "in->out" have settings."""
    groups = [
        Group("in", 2, "INPUT"),
        Group("out", 2, "OUTPUT SUM_SQUARED -BIASED", types, **group),
    ]
    return lj.Network(groups, [connect("in", "out", name="readout", **link)], **settings)


def set_path(model, path, value):
    where, _, name = path.rpartition(".")
    return model.set(where or None, **{name: value})


BOLTZMANN = {"type": "BOLTZMANN"}
# Each case is a path, the arguments of `build_network`, and the expected reason.
UNUSED_CASES = [
    ("ternary_shift", {}, "nothing there reads it"),
    ("noise_range", {"types": "OUT_NOISE", "group": {"noise_range": 0.2}}, "overridden in 'out'"),
    ("gain", {"group": {"gain": [1, 2]}}, "overridden in 'out'"),
    ("gain", BOLTZMANN, "nothing there reads it"),
    ("out.gain", {"types": rectify}, "nothing there reads it"),
    ("unread", {"types": rectify}, "nothing there reads it"),
    ("slope", {"types": rectify, "group": {"slope": 2}}, "overridden in 'out'"),
    ("noise_range", {"types": leak}, "nothing there reads it"),
    ("out.init_output", {}, "nothing there reads it"),
    ("output_cost_peak", {"types": "LINEAR LINEAR_COST"}, "nothing there reads it"),
    ("test_group_crit", {"types": "OUT_BOLTZ"}, "nothing there reads it"),
    ("init_gain", BOLTZMANN | {"group": {"gain": 2}}, "overridden in 'out'"),
    ("anneal_time", BOLTZMANN, "`init_gain` equals `final_gain`"),
    ("max_weight", {"link": {"max_weight": 2}}, "overridden in 'in->out'"),
    ("out.learning_rate", {"link": {"learning_rate": np.eye(2)}}, "overridden in 'in->out'"),
    ("readout.weight_decay", {"link": {"pattern": "ONE_TO_ONE"}}, "frozen"),
    ("gain_decay", {"types": "ADAPTIVE_GAIN", "frozen": True}, "frozen"),
    ("frozen", {"link": {"pattern": "ONE_TO_ONE"}}, "overridden in 'in->out'"),
]
USED_CASES = [
    ("gain", {}),
    ("gain", {"types": leak}),
    ("gain", {"types": "SOFT_CLAMP ADAPTIVE_GAIN"}),
    ("out.gain", BOLTZMANN),
    ("dt_scale", {"types": leak}),
    ("slope", {"types": rectify}),
    ("out.init_output", {"types": "OUT_INTEGR"}),
    ("in.init_output", {"type": "CONTINUOUS"}),
    ("anneal_time", BOLTZMANN | {"init_gain": 2}),
    ("clamp_strength", BOLTZMANN),
    ("*.max_weight", {}),
    ("out.frozen", {"types": "ADAPTIVE_GAIN", "link": {"frozen": True}}),
    ("adaptive_gain_rate", {"types": "ADAPTIVE_GAIN", "link": {"frozen": True}}),
]


@pytest.mark.parametrize(("path", "arguments", "reason"), UNUSED_CASES)
def test_unused_setting_fails_in_sweep_and_warns_at_caller_of_set(path, arguments, reason):
    network, name = build_network(**arguments), path.rpartition(".")[2]
    with pytest.raises(ValueError, match=f"{name}'\\]` has no effect.*{reason}"):
        lj.ensemble(network, KEY, sweep={path: [0.25, 0.75]})
    for model_or_run in (network.init(KEY), lj.Run(lj.ensemble(network, KEY, seeds=2))):
        with pytest.warns(UserWarning, match=f"{name} has no effect.*{reason}") as records:
            set_path(model_or_run, path, 0.25)
        assert [record.filename for record in records] == [__file__]


@pytest.mark.parametrize(("path", "arguments"), USED_CASES)
def test_used_setting_can_be_swept_and_set(path, arguments):
    network = build_network(**arguments)
    assert lj.ensemble(network, KEY, sweep={path: [0.25, 0.75]}).members == 2
    set_path(network.init(KEY), path, 0.25)


@pytest.mark.parametrize(
    ("sweep", "arguments", "message"),
    [
        ({"in->out.strength": [0.1, 1]}, {}, "strength.*nothing there reads it"),
        ({"rand_range": [1, 2]}, {"link": {"weights": np.eye(2)}}, "nothing there reads it"),
        ({"rand_mean": [1, 2]}, {"link": {"pattern": "ONE_TO_ONE"}}, "overridden"),
        ({"learning_rate": [1, 2]}, {"group": {"learning_rate": 1}}, "overridden in 'out'"),
        ({"optimizer.b1": [0.5, 0.9]}, {"frozen": True}, "frozen"),
        ({"gain": [1, 2], "out.gain": [1, 2]}, {}, "'gain'.*overridden in 'out'"),
        ({"readout.momentum": [0, 1], "in->out.momentum": [0, 1]}, {}, "readout.*a later entry"),
        ({"momentum": [0, 1], "optimizer.momentum": [0, 1]}, {}, "a later entry"),
    ],
)
def test_sweep_without_effect_is_rejected(sweep, arguments, message):
    with pytest.raises(ValueError, match=message):
        lj.ensemble(build_network(**arguments), KEY, sweep=sweep)


def test_sweep_needs_effect_in_only_one_condition():
    lj.ensemble(build_network(), KEY, sweep={"frozen": [1, 0], "learning_rate": [1, 2]})
    lj.ensemble(build_network(**BOLTZMANN), KEY, sweep={"anneal_time": [1, 2], "init_gain": [1, 2]})


def test_gain_of_adaptive_group_is_read_only_at_initialization():
    network = build_network("ADAPTIVE_GAIN", gain=3)
    models = lj.ensemble(network, KEY, sweep={"gain": [1, 2]})
    assert models.params["gains"]["out"].tolist() == [[1, 1], [2, 2]]
    with pytest.warns(UserWarning, match="gain has no effect in this network"):
        models.set(gain=2)


def test_initial_output_is_read_by_earlier_groups():
    groups = [Group("context", 2, "ELMAN"), Group("hidden", 2), Group("late", 2), Group("last", 2)]
    projections = [lj.elman_connect("hidden", "context"), connect("late", ["late", "last"])]
    model = lj.Network(groups, projections).init(KEY).set(["hidden", "late"], init_output=0)
    with pytest.warns(UserWarning, match="init_output has no effect in group 'last'"):
        model.set(["late", "last"], init_output=0)


def test_set_does_not_warn_when_thawing_clearing_or_tracing():
    model = build_network(link={"frozen": True}).init(KEY)
    model.set("readout", learning_rate=0.1, frozen=False)
    model.set("readout", learning_rate=None)
    jax.eval_shape(lambda model: model.set("readout", learning_rate=0.1).set(gain=2), model)


@pytest.mark.parametrize(
    "arguments",
    [
        {"gain": 2, "group": {"gain": 3}},
        {"rand_range": 2, "link": {"weights": np.eye(2)}},
        {"link": {"pattern": "ONE_TO_ONE", "learning_rate": 0.1}},
        {"types": "KOHONEN", "num_columns": 1, "group": {"num_columns": 2}},
    ],
)
def test_unused_setting_warns_at_construction(arguments):
    with pytest.warns(UserWarning, match="has no effect") as records:
        build_network(**arguments)
    assert [record.filename for record in records] == [__file__]


def test_overridden_schedule_warns():
    model = build_network(group={"gain": 2}).init(KEY)
    examples = lj.Examples.from_arrays({"in": np.eye(2)}, {"out": np.eye(2)})
    with pytest.warns(UserWarning, match="gain has no effect.*overridden in 'out'"):
        lj.train(model, examples, updates=1, schedules={"gain": lambda count: 1.0})
