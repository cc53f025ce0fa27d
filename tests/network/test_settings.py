"""Default values, inheritance and modification of settings."""

import jax
import numpy as np
import pytest

import lensjax as lj
from lensjax import Group, connect

KEY = jax.random.key(0)
DEFAULTS = {
    1: "gain dt_scale error_scale output_cost_scale rand_range init_gain final_gain anneal_time",
    0: "rand_mean gain_decay target_radius zero_error_radius train_group_crit pseudo_example_freq",
    0.5: "clamp_strength output_cost_peak test_group_crit",
    0.1: "noise_range",
    5: "ternary_shift",
    4: "neighborhood",
    0.01: "output_cost_strength",
    0.001: "adaptive_gain_rate",
}


@pytest.fixture(scope="module")
def model():
    groups = [Group("a", 2, gain=3, max_weight=2), Group("b", 2, learning_rate=0.5)]
    projections = [
        connect("b", "a", max_weight=1, name="loop"),
        connect("a", "b", name="loop"),
        connect("a", "b", learning_rate=0.25),
    ]
    return lj.Network(groups, projections, gain=2, max_weight=4).init(KEY)


def test_defaults_match_lens():
    network = lj.Network([Group("g", 1)])
    for value, names in DEFAULTS.items():
        for name in names.split():
            assert network.get(name, "g") == np.float32(value), name


def test_projection_overrides_target_group_which_overrides_network(model):
    assert [model.get("gain", scope) for scope in (None, "a", "b")] == [2, 3, 2]
    assert [model.get("max_weight", key) for key in ("b->a", "bias->a", "a->b")] == [1, 2, 4]
    rates = [model.get("learning_rate", key) for key in ("a->b#2", "a->b", "bias->b", "b->a")]
    np.testing.assert_array_equal(rates, [0.25, 0.5, 0.5, np.nan])


def test_setting_change_affects_only_inheritors_and_none_resets_it(model):
    modified_model = model.set(gain=5)
    assert [modified_model.get("gain", name) for name in "ab"] == [3, 5]
    assert model.get("gain", "b") == 2
    assert modified_model.set("a", gain=None).get("gain", "a") == 5
    assert modified_model.set(gain=None).get("gain", "b") == 1
    per_unit_model = modified_model.set("a", gain=[6, 7])
    assert per_unit_model.get("gain", "a").tolist() == [6, 7]
    assert [per_unit_model.set("a", gain=gain).get("gain", "a") for gain in (8, None)] == [8, 5]


def test_name_selects_all_its_projections(model):
    frozen_model = model.set("loop", frozen=True)
    assert {key for key in model.weights if frozen_model.get("frozen", key)} == {"a->b", "b->a"}


def test_replace_accepts_weight_lists_together_with_params(model):
    doubled_params = jax.tree.map(lambda leaf: 2 * np.asarray(leaf), model.params)
    modified_model = model.replace(params=doubled_params, weights={"bias->a": [[1, 2]]})
    assert modified_model.weights["bias->a"].dtype == np.float32
    assert modified_model.weights["bias->a"].tolist() == [[1, 2]]
    np.testing.assert_array_equal(modified_model.weights["a->b"], doubled_params["weights"]["a->b"])


def test_custom_settings_use_each_types_default_until_set():
    def build_constant_type(default):
        return lj.output_type(
            lambda state, x: 0 * x + state.extras["level"], settings={"level": default}
        )

    groups = [
        Group("a", 1, build_constant_type(1)),
        Group("b", 1, build_constant_type(2)),
        Group("c", 1, "OUTPUT"),
    ]
    model = lj.Network(groups).init(KEY)
    examples = lj.Examples.from_arrays(targets={"c": [[1]]})

    def get_levels(model):
        outputs = lj.evaluate(model, examples, record=["a", "b"], polarity=None).outputs
        return [outputs[name].item() for name in "ab"]

    assert get_levels(model) == [1, 2]
    assert get_levels(model.set(level=3)) == [3, 3]
    assert get_levels(model.set(level=3).set("a", level=4)) == [4, 3]
    assert get_levels(model.set(level=3).set(level=None)) == [1, 2]
