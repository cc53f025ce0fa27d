"""`Network.replace` and `transfer_state`."""

import jax
import numpy as np
import optax
import pytest

import lensjax as lj
from tests.training.example_networks import (
    KEY,
    NOISY_NETWORK,
    ONE_WEIGHT_NETWORK,
    STATEFUL_NETWORK,
    TARGET_TWO,
    assert_trees_equal,
    build_noisy_network,
    train_stateful_network,
)

OTHER_KEY = jax.random.key(1)
LARGER_NETWORK = NOISY_NETWORK.replace(
    groups=[lj.Group("extra", 2, "ADAPTIVE_GAIN", gain=4), *NOISY_NETWORK.groups],
    projections=[lj.connect("extra", "output"), *NOISY_NETWORK.projections],
)
# The new weight has no effect on the first, because its group has its own target.
TWO_WEIGHT_NETWORK = ONE_WEIGHT_NETWORK.replace(
    groups=[lj.Group("extra", 1, "OUTPUT LINEAR"), *ONE_WEIGHT_NETWORK.groups]
)
TWO_TARGETS = lj.Examples.from_arrays(targets={"output": [[2]], "extra": [[2]]})


def reload(model_or_run, directory):
    lj.save(directory / "saved.npz", model_or_run)
    return lj.load(directory / "saved.npz")


def build_parallel_network(*names):
    projections = [lj.connect("a", "b", name=name) for name in names]
    return lj.Network([lj.Group("a", 2, "INPUT"), lj.Group("b", 2)], projections)


def test_replace_equals_construction():
    changes = {"type": "CONTINUOUS", "ticks_per_interval": 5, "gain": 2}
    actual = build_noisy_network(rand_range=3, intervals=2, noise="additive_uniform").replace(
        **changes, rand_range=None, noise=None
    )
    expected = build_noisy_network(**changes, intervals=2)
    assert actual.architecture == expected.architecture
    assert_trees_equal(actual.init(KEY), expected.init(KEY))
    smaller = LARGER_NETWORK.replace(groups=NOISY_NETWORK.groups)
    assert smaller.architecture == NOISY_NETWORK.architecture


def test_transfer_to_identical_network_continues_exactly():
    run = train_stateful_network(updates=10)
    transferred = lj.transfer_state(run, STATEFUL_NETWORK.replace())
    assert_trees_equal(transferred, run)
    assert_trees_equal(train_stateful_network(transferred, 20), train_stateful_network(updates=30))


def test_timing_change_keeps_all_state():
    run = lj.lesion_units(train_stateful_network(updates=10), "hidden", units=[2])
    run = lj.freeze(lj.lesion_links(run, "output", 0.5, key=KEY), lj.select_links("bias", units=0))
    transferred = lj.transfer_state(run, STATEFUL_NETWORK.replace(ticks_per_interval=20))
    assert transferred.model.architecture.ticks_per_interval == 20
    assert_trees_equal(transferred, run)


def test_only_settings_changed_on_the_model_are_preserved():
    model = build_noisy_network(gain=2, error_scale=2).init(KEY)
    model = model.set(error_scale=3).set("hidden", gain=np.arange(6), noise_range=None)
    network = build_noisy_network(gain=5, error_scale=5, target_radius=0.5)
    for result in (
        lj.transfer_state(model, network),
        jax.jit(lambda x: lj.transfer_state(x, network))(model),
    ):
        result = lj.transfer_state(result, network)
        assert [result.get(x) for x in ("gain", "error_scale", "target_radius")] == [5, 3, 0.5]
        assert result.get("gain", "hidden").tolist() == list(range(6))
        assert result.set(noise_range=2).get("noise_range", "hidden") == 2


def test_declared_arrays_follow_the_network_and_stacked_differences_are_preserved():
    def build_network(gain):
        return lj.Network([lj.Group("hidden", 2, gain=gain)])

    model = build_network([1, 2]).init(KEY)
    assert lj.transfer_state(model, build_network(3)).get("gain", "hidden").tolist() == 3
    assert lj.transfer_state(model, build_network([4, 5])).get("gain", "hidden").tolist() == [4, 5]
    models = lj.stack_models([model, build_network(7).init(KEY)])
    gains = lj.transfer_state(models, build_network(3)).get("gain", "hidden")
    assert gains.tolist() == [[1, 2], [7, 7]]


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_added_parts_are_initialized_and_can_be_removed(is_ensemble):
    def init(network, key):
        sweep = {"hidden.gain": [2, 3], "rand_range": [1, 2]}
        return lj.ensemble(network, key, 2, sweep) if is_ensemble else network.init(key)

    model = lj.lesion_units(init(NOISY_NETWORK, KEY), "hidden", 0.5, key=KEY)
    model = lj.freeze(model, "sparse")
    larger, initial = (
        lj.transfer_state(model, LARGER_NETWORK, OTHER_KEY),
        init(LARGER_NETWORK, OTHER_KEY),
    )
    assert_trees_equal(larger.weights, initial.weights | model.weights)
    assert_trees_equal(larger.get("gain", "hidden"), model.get("gain", "hidden"))
    assert np.all(larger.params["gains"]["extra"] == 4)
    assert_trees_equal(lj.transfer_state(larger, NOISY_NETWORK), model)


def test_sweep_label_of_removed_group_is_dropped():
    models = lj.ensemble(LARGER_NETWORK, KEY, sweep={"extra.gain": [1, 2], "momentum": [0, 0.5]})
    assert list(lj.transfer_state(models, NOISY_NETWORK).swept) == ["momentum"]


def test_lens_optimizer_state_is_kept_for_shared_links():
    optimizer, options = lj.delta_bar_delta(0.05), {"updates": 3, "stop_at_criterion": False}
    run = lj.train(ONE_WEIGHT_NETWORK.init(KEY), TARGET_TWO, optimizer, **options)
    larger = lj.train(lj.transfer_state(run, TWO_WEIGHT_NETWORK), TWO_TARGETS, optimizer, **options)
    continued = lj.train(run, TARGET_TWO, optimizer, **options)
    expected = continued.model.weights | {"bias->extra": run.model.weights["bias->output"]}
    assert_trees_equal(larger.model.weights, expected, atol=1e-6)
    assert larger.updates == larger.model.total_updates == 6


def test_optax_state_of_removed_projection_is_dropped(tmp_path):
    optimizer = optax.adam(0.1)
    run = lj.train(TWO_WEIGHT_NETWORK.init(KEY), TWO_TARGETS, optimizer, updates=3)
    expected = lj.train(ONE_WEIGHT_NETWORK.init(KEY), TARGET_TWO, optimizer, updates=6)
    for source in (run, reload(run, tmp_path)):
        smaller = lj.train(
            lj.transfer_state(source, ONE_WEIGHT_NETWORK), TARGET_TWO, optimizer, updates=3
        )
        assert_trees_equal(smaller.opt_state, expected.opt_state, atol=1e-6)


def test_polarity_is_kept_for_shared_groups():
    run = train_stateful_network(updates=10)
    network = STATEFUL_NETWORK.replace(groups=[lj.Group("extra", 2), *STATEFUL_NETWORK.groups])
    polarity = lj.transfer_state(run, network, KEY).polarity
    expected = lj.polarity.report(run.polarity) | {"extra": np.nan}
    assert_trees_equal(lj.polarity.report(polarity), expected)


def test_parallel_projections_are_matched_by_name():
    model = build_parallel_network("first", "second").init(KEY).set("second", momentum=0.5)
    state = lj.momentum().init(model.weights)._replace(last_step=model.weights)
    run = lj.transfer_state(lj.Run(model, opt_state=state), build_parallel_network("second"))
    assert np.array_equal(run.model.weights["a->b"], model.weights["a->b#2"])
    assert_trees_equal(run.opt_state.last_step, run.model.weights)
    assert run.model.get("momentum", "a->b") == 0.5
    with pytest.raises(ValueError, match="cannot be matched"):
        lj.transfer_state(
            build_parallel_network(None, None).init(KEY), build_parallel_network(None)
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": [lj.Group("hidden", 7)]}, "'hidden' has 7 units in `network`, but 6"),
        ({"projections": [lj.connect("input", "hidden")]}, "is FULL in `network`, but RANDOM"),
        ({"projections": [lj.connect("hidden", "output", mask=np.eye(6, 3))]}, "omits links"),
        ({"projections": [lj.connect("input", "output")]}, "'input->output' is new.*give key"),
    ],
)
def test_conflicts_are_rejected(changes, message):
    with pytest.raises(ValueError, match=message):
        lj.transfer_state(NOISY_NETWORK.init(KEY), NOISY_NETWORK.replace(**changes))


def test_model_may_be_a_constant_of_a_jitted_function():
    models = lj.ensemble(NOISY_NETWORK, KEY, seeds=2).set("hidden", gain=np.arange(6))

    def build_copies(key):
        copies = lj.ensemble(lj.transfer_state(models, LARGER_NETWORK, key), key, seeds=2)
        return lj.freeze(copies, lj.select_links("bias", units=0))

    assert_trees_equal(jax.jit(build_copies)(KEY), build_copies(KEY), atol=1e-6)


def test_reloaded_model_records_its_changed_settings(tmp_path):
    model = reload(build_noisy_network(gain=2).init(KEY).set(error_scale=3), tmp_path)
    model = lj.transfer_state(model, build_noisy_network(gain=5, error_scale=5))
    assert (model.get("gain"), model.get("error_scale")) == (5, 3)


@pytest.mark.parametrize(
    "optimizer", [optax.adagrad(0.5), optax.chain(optax.clip(10), lj.delta_bar_delta(0.05))]
)
def test_optax_state_of_added_projection_is_initialized(optimizer, tmp_path):
    run = lj.train(lj.ensemble(ONE_WEIGHT_NETWORK, KEY, seeds=2), TARGET_TWO, optimizer, updates=3)
    continued = lj.train(run, TARGET_TWO, optimizer, updates=3)
    expected = continued.model.weights | {"bias->extra": run.model.weights["bias->output"]}
    for source in (run, reload(run, tmp_path)):
        larger = lj.train(
            lj.transfer_state(source, TWO_WEIGHT_NETWORK), TWO_TARGETS, optimizer, updates=3
        )
        assert_trees_equal(larger.model.weights, expected, atol=1e-6)


def test_added_group_starts_from_its_initial_state_beside_carried_groups():
    types = "LINEAR OUT_INTEGR -RESET_ON_EXAMPLE"
    options = {"dt_scale": 0.5, "rand_mean": 1, "rand_range": 0, "frozen": True}
    groups = [lj.Group(name, 1, types, init_output=0, **options) for name in ("old", "new")]
    network = ONE_WEIGHT_NETWORK.replace(groups=[groups[0], *ONE_WEIGHT_NETWORK.groups])
    run = lj.train(network.init(KEY), TARGET_TWO, lj.steepest(), updates=2)
    run = lj.transfer_state(run, network.replace(groups=[groups[1], *network.groups]))
    carry = lj.train(run, TARGET_TWO, lj.steepest(), updates=1).carry
    assert (carry["old"].output.item(), carry["new"].output.item()) == (0.875, 0.5)
