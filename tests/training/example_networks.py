"""Small networks for the training tests. They are shared to reduce compilation."""

import dataclasses

import jax
import numpy as np

import lensjax as lj

KEY = jax.random.key(0)

# One weight `w`, initially 0, with the error (2 - w)², so that results are known analytically.
ONE_WEIGHT_NETWORK = lj.Network(
    [lj.Group("output", 1, "OUTPUT LINEAR STANDARD_CRIT")], rand_range=0
)
TARGET_TWO = lj.Examples.from_arrays(targets={"output": [[2]]})
TARGET_THREE = lj.Examples.from_arrays(targets={"output": [[3]]})
HALVING_OPTIMIZER = lj.steepest(0.25)  # Each update halves the distance from `w` to the target.


def build_noisy_network(**settings):
    """Return a network with output noise and a named, sparse projection."""
    return lj.Network(
        [
            lj.Group("input", 4, "INPUT"),
            lj.Group("hidden", 6, "LOGISTIC OUT_NOISE", noise_range=0.1),
            lj.Group("output", 3, "OUTPUT SUM_SQUARED"),
        ],
        [
            lj.connect("input", "hidden", "RANDOM", strength=0.7, name="sparse"),
            lj.connect("hidden", "output"),
        ],
        **settings,
    )


NOISY_NETWORK = build_noisy_network()

# Has every kind of run state: noise, adaptive gains, and a context carried between examples.
STATEFUL_NETWORK = lj.Network(
    [
        lj.Group("input", 4, "INPUT"),
        lj.Group("context", 5, "ELMAN -RESET_ON_EXAMPLE"),
        lj.Group("hidden", 5, "LOGISTIC OUT_INTEGR OUT_NOISE -RESET_ON_EXAMPLE", dt_scale=0.7),
        lj.Group("output", 3, "OUTPUT ADAPTIVE_GAIN", adaptive_gain_rate=0.05),
    ],
    [
        lj.connect(["input", "context"], "hidden", "RANDOM", strength=0.8),
        lj.connect("hidden", "output"),
        lj.elman_connect("hidden", "context"),
    ],
)


def build_examples(seed):
    rng = np.random.default_rng(seed)
    return lj.Examples.from_arrays(
        {"input": rng.random((7, 4))},
        {"output": rng.integers(0, 2, (7, 3))},
        names=list("abcdefg"),
    )


TRAIN_SET, TEST_SET = build_examples(0), build_examples(1)
PERMUTED_BATCH_OPTIONS = {"batch_size": 3, "order": "PERMUTED", "key": KEY}


def get_weight(run):
    return np.asarray(run.model.weights["bias->output"])[..., 0, 0]


def train_one_weight(
    model_or_run=None, optimizer=HALVING_OPTIMIZER, examples=TARGET_TWO, **options
):
    return lj.train(
        ONE_WEIGHT_NETWORK.init(KEY) if model_or_run is None else model_or_run,
        examples,
        optimizer,
        **options,
    )


def train_stateful_network(model_or_run=None, updates=30, **options):
    return lj.train(
        STATEFUL_NETWORK.init(KEY) if model_or_run is None else model_or_run,
        TRAIN_SET,
        lj.delta_bar_delta(lambda update_count: 0.1 / (1 + update_count / 10)),
        updates=updates,
        schedules={"hidden.noise_range": lambda update_count: 0.2 * 0.9**update_count},
        polarity="example",
        **PERMUTED_BATCH_OPTIONS | options,
    )


def train_sweep(**options):
    """Train four members, a count that does not divide evenly among three devices."""
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=2, sweep={"learning_rate": [0.1, 0.3]})
    return lj.train(
        models, TRAIN_SET, lj.momentum(), **PERMUTED_BATCH_OPTIONS | {"updates": 10} | options
    )


def flatten_arrays(tree):
    """Return every array of a model, a run or another pytree, keyed by its path."""
    if isinstance(tree, lj.Run):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
        tree["key"] = None if tree["key"] is None else jax.random.key_data(tree["key"])
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def assert_trees_equal(actual, expected, atol=0):
    """Compare exactly, unless `atol` allows for a different order of floating-point operations."""
    actual, expected = flatten_arrays(actual), flatten_arrays(expected)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].shape == values.shape, name
        if atol and values.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], values, err_msg=name)
