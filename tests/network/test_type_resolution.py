"""LENS's rules for resolving a group's types and output range."""

import numpy as np
import pytest

import lensjax as lj
from lensjax import Group

_DEFAULT_FLAGS = ("RESET_ON_EXAMPLE", "WRITE_OUTPUTS")


@pytest.mark.parametrize(
    ("network_type", "declared", "resolved"),
    [
        ("STANDARD", "", "BIASED DOT_PRODUCT LOGISTIC"),
        ("STANDARD", "input USE_OUTPUT_HIST", "INPUT HARD_CLAMP"),
        ("STANDARD", "INPUT SOFT_CLAMP", "INPUT SOFT_CLAMP LOGISTIC"),
        ("STANDARD", "INPUT OUT_NOISE", "INPUT HARD_CLAMP OUT_NOISE"),
        ("STANDARD", "INPUT OUTPUT", "INPUT OUTPUT BIASED DOT_PRODUCT LOGISTIC CROSS_ENTROPY"),
        ("STANDARD", "OUTPUT LINEAR", "OUTPUT BIASED DOT_PRODUCT LINEAR SUM_SQUARED"),
        ("STANDARD", "OUTPUT SOFT_MAX -BIASED", "OUTPUT DOT_PRODUCT SOFT_MAX DIVERGENCE"),
        ("STANDARD", "OUTPUT -CROSS_ENTROPY", "OUTPUT BIASED DOT_PRODUCT LOGISTIC"),
        ("STANDARD", "WEAK_CLAMP", "BIASED DOT_PRODUCT WEAK_CLAMP"),
        ("STANDARD", "+WEAK_CLAMP", "BIASED DOT_PRODUCT LOGISTIC WEAK_CLAMP"),
        ("STANDARD", "PRODUCT IN_NORM", "BIASED PRODUCT IN_NORM LOGISTIC"),
        ("SRBPTT", "OUTPUT COSINE", "OUTPUT BIASED DOT_PRODUCT LOGISTIC COSINE"),
        ("CONTINUOUS", "INPUT", "INPUT HARD_CLAMP"),
        ("CONTINUOUS", "INPUT SOFT_CLAMP", "INPUT SOFT_CLAMP LOGISTIC OUT_INTEGR"),
        ("CONTINUOUS", "IN_INTEGR", "BIASED DOT_PRODUCT IN_INTEGR LOGISTIC"),
        ("CONTINUOUS", "+IN_INTEGR", "BIASED DOT_PRODUCT IN_INTEGR LOGISTIC OUT_INTEGR"),
        ("CONTINUOUS", "INTERACT_INTEGR", "BIASED DOT_PRODUCT INTERACT_INTEGR"),
        (
            "CONTINUOUS",
            "OUTPUT -BIASED",
            "OUTPUT STANDARD_CRIT DOT_PRODUCT LOGISTIC OUT_INTEGR CROSS_ENTROPY",
        ),
        (
            "CONTINUOUS",
            "OUTPUT MAX_CRIT -BIASED -OUT_INTEGR",
            "OUTPUT MAX_CRIT DOT_PRODUCT LOGISTIC CROSS_ENTROPY",
        ),
        ("STANDARD", "ELMAN OUTPUT", "OUTPUT ELMAN BIASED DOT_PRODUCT LOGISTIC CROSS_ENTROPY"),
        ("BOLTZMANN", "ELMAN OUTPUT", "OUTPUT ELMAN BIASED IN_BOLTZ OUT_BOLTZ CROSS_ENTROPY"),
        ("CONTINUOUS", "ELMAN INPUT", "INPUT ELMAN HARD_CLAMP"),
        ("CONTINUOUS", "ELMAN LOGISTIC", "ELMAN LOGISTIC"),
        ("BOLTZMANN", "OUTPUT", "OUTPUT BIASED IN_BOLTZ OUT_BOLTZ CROSS_ENTROPY"),
    ],
)
def test_defaults_complete_declared_types(network_type, declared, resolved):
    group = lj.Network([Group("g", 2, declared)], type=network_type).group("g")
    assert [name for name in group.types if name not in _DEFAULT_FLAGS] == resolved.split()
    assert group.has("RESET_ON_EXAMPLE")
    assert group.has("WRITE_OUTPUTS") == group.has("OUTPUT")


@pytest.mark.parametrize(
    ("types", "has_integrator"),
    [
        ("ELMAN", False),
        ("ELMAN OUTPUT LOGISTIC ELMAN_CLAMP SUM_SQUARED", True),
        ("ELMAN INPUT ELMAN_CLAMP WEAK_CLAMP", True),
        ("ELMAN INPUT SOFT_CLAMP", True),
        ("ELMAN INPUT ELMAN_CLAMP HARD_CLAMP", False),
    ],
)
def test_continuous_elman_group_gets_integrator_as_in_lens(types, has_integrator):
    groups = [Group("source", 2), Group("context", 2, types)]
    network = lj.Network(groups, [lj.elman_connect("source", "context")], type="CONTINUOUS")
    assert network.group("context").has("OUT_INTEGR") == has_integrator


def test_kohonen_output_group_has_no_error():
    assert not lj.Network([Group("map", 4, "OUTPUT KOHONEN", num_columns=2)]).group("map").errors


def test_output_type_functions_equal_their_names():
    by_name = Group("g", 2, "OUTPUT SOFT_MAX OUT_NOISE")
    by_function = Group("g", 2, "OUTPUT", lj.pipeline(lj.soft_max, lj.out_noise))
    assert lj.Network([by_name]).group("g") == lj.Network([by_function]).group("g")


def get_output_range(network, name):
    return [network.get(f"{prefix}_output", name).tolist() for prefix in ("min", "max", "init")]


def test_contexts_and_copies_inherit_range_from_sources():
    groups = [
        Group("signed", 2, "TANH", init_output=0.25),
        Group("wide", 2, max_output=[2, 3]),
        Group("both", 2, "ELMAN ELMAN_CLAMP ELMAN_CLAMP"),
        Group("twice", 2, "ELMAN ELMAN_CLAMP ELMAN_CLAMP"),
        Group("noisy", 2, "ELMAN OUT_NOISE ELMAN_CLAMP"),
        Group("copy", 2, "OUT_COPY"),
    ]
    contexts = {"both": ["wide", "signed"], "twice": ["wide", "wide"], "noisy": ["signed"]}
    connections = [
        lj.elman_connect(source, name) for name, sources in contexts.items() for source in sources
    ]
    network = lj.Network(groups, [connections, lj.copy_connect("signed", "copy")])
    assert get_output_range(network, "both") == [-1, [3, 4], 0.25]
    assert get_output_range(network, "twice") == [0, [4, 6], 0.5]
    assert get_output_range(network, "noisy") == [-1, 1, 0.25]
    assert get_output_range(network, "copy") == [-1, 1, 0]


def test_none_removes_bound_and_keeps_initial_output():
    network = lj.Network([Group("g", 2, max_output=None, init_output=None)])
    np.testing.assert_array_equal(get_output_range(network, "g"), [0, np.nan, 0.5])
