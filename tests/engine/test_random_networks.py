"""Seeded random networks compared with the reference. LENSJAX_NETWORKS sets their count."""

import os
import warnings

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group
from tests.engine.assertions import (
    build_random_examples,
    check_evaluation,
    check_gradient,
    check_training,
)

_NETWORK_TYPES = ("STANDARD", "SRBPTT", "CONTINUOUS")
_DEFAULT_NETWORK_COUNT = 2 * len(_NETWORK_TYPES)  # Each type with and without `lens_compatible`.
_NETWORK_COUNT = int(os.environ.get("LENSJAX_NETWORKS", _DEFAULT_NETWORK_COUNT))

_INPUT_TYPES = ["", "", "", "IN_INTEGR", "DISTANCE", "PRODUCT", "IN_DERIV_NOISE"]
_BASIC_OUTPUT_TYPES = [
    "LOGISTIC",
    "LOGISTIC",
    "TANH ADAPTIVE_GAIN",
    "GAUSSIAN",
    "SOFT_MAX",
    "TERNARY",
]
_ADDITIONAL_TYPES = [
    "",
    "",
    "OUT_INTEGR",
    "OUT_CROPPED",
    "INPUT BIASED WEAK_CLAMP",
    "INPUT BIASED HARD_CLAMP",
    "QUADRATIC_COST",
]
_OUTPUT_GROUP_TYPES = [
    "",
    "STANDARD_CRIT",
    "SOFT_MAX MAX_CRIT",
    "TANH COSINE",
    "LINEAR",
    "INPUT +INCR_CLAMP",
    "INPUT IN_INTEGR LOGISTIC HARD_CLAMP SUM_SQUARED",
]
_EXTRA_GROUP_TYPES = [
    "DISTANCE KOHONEN",
    "INPUT BIASED DOT_PRODUCT IN_INTEGR LOGISTIC HARD_CLAMP",
    "INPUT BIASED DOT_PRODUCT SOFT_CLAMP LOGISTIC ADAPTIVE_GAIN",
]


def build_random_network(rng, seed):
    def build_group(name, types):
        size = int(rng.integers(2, 4))
        maximums = {"gain": 2, "dt_scale": 1, "init_output": 0.9, "clamp_strength": 1}
        settings = {
            setting: rng.uniform(0.2, maximum)
            for setting, maximum in maximums.items()
            if rng.random() < 0.5
        }
        if "KOHONEN" in types:
            settings |= {"num_columns": size, "neighborhood": int(rng.integers(2))}
        return Group(name, size, types, **settings, frozen=rng.random() < 0.1)

    def sample_flags():
        probabilities = {"-RESET_ON_EXAMPLE": 0.15, "USE_OUTPUT_HIST": 0.3}
        return " ".join(flag for flag, limit in probabilities.items() if rng.random() < limit)

    def sample_hidden_types():
        input_types = rng.choice(_INPUT_TYPES)
        if input_types not in ("DISTANCE", "PRODUCT"):
            input_types = f"DOT_PRODUCT {input_types}"
        basic_type = rng.choice(_BASIC_OUTPUT_TYPES)
        return f"{input_types} {basic_type} {rng.choice(_ADDITIONAL_TYPES)} {sample_flags()}"

    shared_types, output_types = sample_hidden_types(), f"OUTPUT {rng.choice(_OUTPUT_GROUP_TYPES)}"
    types = {
        "i": "INPUT",
        "j": f"INPUT {sample_flags()}",
        "g": shared_types,
        "h": shared_types,
        "k": sample_hidden_types(),
        "o": output_types,
        "p": output_types,
        "x": f"{rng.choice(_EXTRA_GROUP_TYPES)} {sample_flags()}",
    }
    groups = [build_group(name, group_types) for name, group_types in types.items()]
    groups.append(Group("c", groups[4].size, "ELMAN"))
    projections = [lj.elman_connect("k", "c")] + [
        lj.connect(source, target, "RANDOM", strength=0.8, frozen=rng.random() < 0.1)
        for target in "ghkopx"
        for source in rng.choice(list("ijghkopcx"), 3)
    ]
    options = {
        "type": _NETWORK_TYPES[seed % len(_NETWORK_TYPES)],
        "lens_compatible": seed % 2 == 1,
        "ticks_per_interval": int(rng.integers(1, 4)),
        "backprop_ticks": int(rng.integers(1, 4)),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no effect")
        return lj.Network(
            [groups[index] for index in rng.permutation(len(groups))], projections, intervals=3,
            noise_range=0, train_group_crit=0.45, output_cost_strength=0.3, adaptive_gain_rate=0,
            **options,
        )  # fmt: skip


def has_derivatives_across_examples(architecture):
    is_standard = architecture.type == "STANDARD"
    return is_standard and architecture.has_carry and architecture.backprop_ticks > 1


def test_default_networks_cover_rare_features():
    architectures = [
        build_random_network(np.random.default_rng(seed), seed).architecture
        for seed in range(_DEFAULT_NETWORK_COUNT)
    ]
    groups = [group for architecture in architectures for group in architecture.groups]
    assert any(map(has_derivatives_across_examples, architectures))
    assert not all(architecture.has_carry for architecture in architectures)
    assert any(group.has("USE_OUTPUT_HIST") for group in groups)
    assert any(group.has("HARD_CLAMP") and group.has("IN_INTEGR") for group in groups)
    assert any(group.has("KOHONEN") for group in groups)


@pytest.mark.parametrize("seed", range(_NETWORK_COUNT))
@pytest.mark.slow
def test_random_network_matches_reference(seed):
    rng = np.random.default_rng(seed)
    network = build_random_network(rng, seed)
    event_counts = rng.integers(1, 4, 4)
    times = {
        name: [rng.choice([0, 0.3, 1, 1.5], count) for count in event_counts]
        for name in ("max", "min")
    }
    times["grace"] = [0, 0, 0.5, 0]
    # With two or three units in a group, more than half of the events clamp it fully.
    examples = build_random_examples(network, event_counts, seed, times=times)
    model = network.init(jax.random.key(seed))
    for name in rng.choice(list("ighkocx"), 2):
        model = lj.lesion_units(model, name, units=[0])
    check_evaluation(model, examples, rng.choice(["example", "event", "tick"]), rng.random() < 0.5)
    check_gradient(model, examples)
    if has_derivatives_across_examples(model.architecture):
        check_training(model, examples, 0.1, updates=3, batch_size=3)
