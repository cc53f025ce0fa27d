"""Invalid arguments raise an error that states the remedy, before any compilation."""

import copy

import numpy as np
import pytest

import lensjax as lj

X = np.zeros((2, 6), np.float32)


def init_pipeline(types, shape=6, **settings):
    return lj.pipeline(types).init(shape, **settings)


def call_pipeline(types, x=X, **settings):
    return lj.pipeline(types)(lj.GroupState(**settings), x)


def scan_pipeline(types, xs=X, **per_tick_fields):
    return lj.pipeline(types).scan(lj.GroupState(), xs, **per_tick_fields)


@lj.output_type(settings={"elbow": 1.0})
def hinge(state, x):
    return x - state.extras["elbow"]


VALUE_ERRORS = [
    (lambda: lj.pipeline("LOGISTC"), "Did you mean 'LOGISTIC'"),
    (lambda: lj.pipeline(""), "at least one output type"),
    (lambda: lj.pipeline("LOGISTIC", lj.tanh), "Choose one of LOGISTIC, TANH"),
    (lambda: lj.pipeline("OUT_NOISE LOGISTIC"), "LOGISTIC must come first"),
    (lambda: lj.pipeline("TANH", lj.output_type(hinge, kind="basic")), "one basic type"),
    (lambda: lj.GroupState(gian=2), "Did you mean 'gain'"),
    (lambda: lj.GroupState().replace(noiseRange=2), "Did you mean 'noise_range'"),
    (lambda: copy.replace(lj.GroupState(), noiseRange=2), "Did you mean 'noise_range'"),
    (lambda: copy.replace(lj.GroupState(), noise="unknown"), "noise"),
    (
        lambda: copy.replace(lj.GroupState(), min_output=3, max_output=1),
        "`min_output`.* must be less than `max_output`",
    ),
    (lambda: lj.GroupState(noise="additive_gausian"), "Did you mean 'additive_gaussian'"),
    (lambda: init_pipeline("LOGISTIC", gian=2), "Did you mean 'gain'"),
    (lambda: init_pipeline(hinge, elbo=2), "Did you mean 'elbow'"),
    (lambda: init_pipeline(hinge, extras={"elbo": 2}), "Did you mean 'elbow'"),
    (lambda: init_pipeline("OUT_NOISE"), "OUT_NOISE requires `key`"),
    (lambda: call_pipeline("OUT_DERIV_NOISE"), "OUT_DERIV_NOISE requires `key`"),
    (lambda: call_pipeline("ELMAN_CLAMP"), "ELMAN_CLAMP requires `source`"),
    (lambda: lj.out_copy(lj.GroupState(), X), "OUT_COPY requires `source`"),
    (lambda: call_pipeline("ELMAN_CLAMP ELMAN_CLAMP", source=X), "`source` .* expected 2, got 1"),
    (
        lambda: scan_pipeline("ELMAN_CLAMP", X[:, :2], source=list(X[:, :2])),
        "`source` .* expected 1, got 2",
    ),
    (lambda: call_pipeline("OUT_INTEGR OUT_INTEGR", previous=X), "`previous` .* expected 2, got 1"),
    (lambda: init_pipeline("KOHONEN"), "KOHONEN requires `num_columns`"),
    (
        lambda: init_pipeline("KOHONEN", num_columns=4),
        r"`num_columns` \(4\) must divide .* 6 units",
    ),
    (lambda: init_pipeline("KOHONEN", num_columns=0), "`num_columns` must be an integer"),
    (lambda: init_pipeline("LINEAR OUT_WINNER"), "OUT_WINNER requires `min_output`"),
    (lambda: init_pipeline("LINEAR OUT_CROPPED"), "OUT_CROPPED requires a bound"),
    (lambda: init_pipeline("LINEAR", 0), "`shape` must be an integer"),
    (lambda: init_pipeline("LINEAR", ()), "`shape` must be an integer"),
    (lambda: init_pipeline("LOGISTIC", gain=np.ones(5)), r"`gain` has shape \(5,\)"),
    (
        lambda: call_pipeline("HARD_CLAMP", X[0], external_input=X),
        r"`external_input` has shape \(2, 6\)",
    ),
    (lambda: call_pipeline("LOGISTIC", X[:, :1], gain=np.ones(6)), r"`gain` has shape \(6,\)"),
    (lambda: call_pipeline("LINEAR", size=5), r"5 units, but the input `x` has shape \(2, 6\)"),
    (lambda: call_pipeline("LINEAR", 1.0, size=5), "5 units, but the input `x` is a scalar"),
    (lambda: call_pipeline(lambda state, x: x.sum(-1)), "must preserve the shape"),
    (lambda: scan_pipeline("LINEAR", X[0]), r"shape \[tick, \.\.\., unit\]"),
    (
        lambda: scan_pipeline("HARD_CLAMP", external_input=X[0]),
        "`external_input` must have 2 ticks",
    ),
    (lambda: lj.GroupState(min_output=1, max_output=1), "must be less than `max_output`"),
    (lambda: lj.GroupState(min_output=[0, 2], max_output=1), "must be less than `max_output`"),
    (lambda: init_pipeline("LOGISTIC", min_output=2), "must be less than `max_output`"),
    (lambda: call_pipeline("LOGISTIC", max_output=-1), "must be less than `max_output`"),
    (lambda: lj.output_type(min_output=1, max_output=0), "must be less than `max_output`"),
    (lambda: lj.output_type(kind="basik"), "Did you mean 'basic'"),
    (lambda: lj.output_type(needs=["sorce"]), "Did you mean 'source'"),
    (lambda: lj.output_type(settings={"gain": 1}), "'gain' in `settings` is already a field"),
]
TYPE_ERRORS = [
    (lambda: lj.pipeline(3), r"a name or a \(state, x\) function"),
    (lambda: lj.logistic(X, lj.GroupState()), "`state`, must be a GroupState"),
    (lambda: init_pipeline("OUT_NOISE", key=0), r"such as jax.random.key\(0\)"),
]


@pytest.mark.parametrize(
    ("error_type", "invalid_call", "message"),
    [(ValueError, *case) for case in VALUE_ERRORS] + [(TypeError, *case) for case in TYPE_ERRORS],
)
def test_invalid_arguments_raise_before_compilation(
    error_type, invalid_call, message, compilations
):
    with pytest.raises(error_type, match=message):
        invalid_call()
    assert compilations == []
