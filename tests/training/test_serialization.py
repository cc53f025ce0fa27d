"""`save` and `load`."""

import json
import zipfile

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
    TEST_SET,
    assert_trees_equal,
    train_one_weight,
    train_stateful_network,
    train_sweep,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def save_and_load(path, model_or_run):
    lj.save(path, model_or_run)
    return lj.load(path)


def rewrite_archive(path, omitted_key=None, **overrides):
    with np.load(path, allow_pickle=False) as file:
        arrays = {name: values for name, values in file.items() if name != omitted_key}
    header = json.loads(str(arrays["header"])) | overrides
    np.savez(path, **arrays | {"header": json.dumps(header)})


@pytest.mark.parametrize("seeds", [None, 2])
def test_model_round_trips(path, seeds):
    sweep = {"hidden.gain": [1, 2]}
    model = (
        lj.ensemble(STATEFUL_NETWORK, KEY, seeds, sweep) if seeds else STATEFUL_NETWORK.init(KEY)
    )
    model = model.set("hidden->output", learning_rate=np.arange(15).reshape(5, 3))
    model = lj.freeze(lj.lesion_units(model, "hidden", units=[1]), "input->hidden")
    loaded = save_and_load(path, model)
    assert_trees_equal(loaded, model)
    assert loaded.architecture == model.architecture


def test_names_with_special_characters_round_trip(path):
    network = lj.Network(
        [lj.Group("a/b %41", 1, "INPUT"), lj.Group("größe.npy", 1, "OUTPUT")],
        [lj.connect("a/b %41", "größe.npy")] * 2,
    )
    model = lj.lesion_units(network.init(KEY), "*", units=[0])
    assert_trees_equal(save_and_load(path, model), model)


def test_loaded_run_continues_identically_without_recompiling(path, compilations):
    uninterrupted_run, run = train_stateful_network(), train_stateful_network(updates=11)
    loaded = save_and_load(path, run)
    assert_trees_equal(loaded, run)
    compilations.clear()
    assert_trees_equal(train_stateful_network(loaded, 19, key=None), uninterrupted_run)
    assert compilations == []


def test_ensemble_run_round_trips(path):
    runs = train_sweep(test=TEST_SET, every=2, criterion=1.6)
    assert set(runs.reason) == {"criterion", "updates"}
    loaded = save_and_load(path, runs)
    assert_trees_equal(loaded, runs)
    assert loaded.to_xarray().identical(runs.to_xarray())


def test_optax_state_is_restored_from_file_and_checkpoint(path):
    optimizer = optax.chain(optax.add_noise(0.1, 0.5, key=KEY), optax.adam(0.1))

    def train(model_or_run, updates, **options):
        return lj.train(model_or_run, TARGET_TWO, optimizer, updates=updates, **options)

    uninterrupted_run = train(ONE_WEIGHT_NETWORK.init(KEY), 6)
    assert_trees_equal(
        train(save_and_load(path, train(ONE_WEIGHT_NETWORK.init(KEY), 3)), 3).model,
        uninterrupted_run.model,
    )
    for updates in (2, 6):
        resumed_run = train(
            ONE_WEIGHT_NETWORK.init(KEY), updates, checkpoint=path.with_name("checkpoint")
        )
    assert_trees_equal(resumed_run.model, uninterrupted_run.model)


@lj.output_type(settings={"slope": 1.0})
def sloped(state, x):
    return state.extras["slope"] * x + 1


def test_custom_function_is_stored_by_name(path):
    model = lj.Network([lj.Group("output", 1, "OUTPUT SUM_SQUARED", sloped, slope=3)]).init(KEY)
    for updates in (1, 2):
        run = lj.train(model, TARGET_TWO, updates=updates, checkpoint=path)
    with pytest.raises(ValueError, match=r"functions=\[sloped\]"):
        lj.load(path)
    loaded = lj.load(path, functions=[sloped])
    assert loaded.model.architecture == model.architecture
    assert_trees_equal(loaded, run)
    with pytest.raises(ValueError, match="different network"):
        lj.train(ONE_WEIGHT_NETWORK.init(KEY), TARGET_TWO, updates=2, checkpoint=path)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_truncated_file_is_rejected(path, fraction):
    lj.save(path, NOISY_NETWORK.init(KEY))
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="truncated, damaged or of another kind"):
        lj.load(path)


def test_corrupted_array_shape_is_rejected(path):
    lj.save(path, lj.train(ONE_WEIGHT_NETWORK.init(KEY), TARGET_TWO, lj.steepest(0), updates=9000))
    content = path.read_bytes()
    assert b"(9000,)" in content
    path.write_bytes(content.replace(b"(9000,)", b"(1000,)"))
    with pytest.raises(ValueError, match="damaged"):
        lj.load(path)


@pytest.mark.parametrize(
    "arrays",
    [{"weights": [1]}, {"header": "text"}, {"header": "[1]"}, {"header": np.array([{}])}],
)
def test_unrelated_archive_is_rejected(path, arrays):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match="of another kind"):
        lj.load(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 3}, "format 3, from a newer lensjax"),
        ({"format": "other"}, "of another kind"),
        ({"omitted_key": "model/weights/bias->output"}, "incomplete"),
        ({"omitted_key": "model/settings/gain"}, "incomplete"),
    ],
)
def test_newer_or_incomplete_file_is_rejected(path, overrides, message):
    lj.save(path, NOISY_NETWORK.init(KEY))
    rewrite_archive(path, **overrides)
    with pytest.raises(ValueError, match=message):
        lj.load(path)


def test_save_rejects_objects_other_than_models_and_runs(path):
    with pytest.raises(TypeError, match="got a Network"):
        lj.save(path, ONE_WEIGHT_NETWORK)
    assert not path.exists()


def build_offset_type(settings, factor=1):
    @lj.output_type(settings=settings)
    def add_offset(state, x):
        return factor * x + sum(state.extras.values())

    return add_offset


def test_load_keeps_saved_defaults_of_custom_type(path):
    output_type = build_offset_type({"offset": 1.0})
    lj.save(path, lj.Network([lj.Group("hidden", 1, output_type)]).init(KEY))
    for _ in range(2):
        model = lj.load(path, functions=[build_offset_type({"offset": 2.0})])
        assert model.get("offset", "hidden") == 1
        lj.save(path, model)
    for settings in ({}, {"offset": 1.0, "shift": 0.0}):
        with pytest.raises(ValueError, match="offset"):
            lj.load(path, functions=[build_offset_type(settings)])
    with pytest.warns(UserWarning, match="'add_offset' in `functions` computes other values"):
        lj.load(path, functions=[build_offset_type({"offset": 1.0}, factor=2)])


def test_names_that_differ_by_npy_suffix_round_trip(path):
    model = lj.Network([lj.Group("x", 2), lj.Group("x.npy", 2)]).init(KEY)
    assert_trees_equal(save_and_load(path, model), model)


def test_archive_with_any_missing_entry_is_rejected(path):
    run = train_one_weight(updates=3, key=KEY, test=TARGET_TWO)
    lj.save(path, lj.lesion_units(run, "output", units=[0]))
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    for missing_name in entries:
        with zipfile.ZipFile(path, "w") as archive:
            for name in entries.keys() - {missing_name}:
                archive.writestr(name, entries[name])
        with pytest.raises(ValueError, match="complete"):
            lj.load(path)


def test_tick_history_is_saved_selected_and_compared(path):
    runs = train_sweep().replace(tick_history={"ticks.outputs": {"0": np.arange(4.0)}})
    loaded = save_and_load(path, runs)
    assert loaded.member(2).tick_history == {"ticks.outputs": {"0": 2}}
    checkpoint, run = path.with_name("checkpoint"), train_one_weight(updates=1)
    train_one_weight(run, updates=1, checkpoint=checkpoint)
    with pytest.raises(ValueError, match="different starting model"):
        train_one_weight(
            run.replace(tick_history={"a": np.ones(1)}), updates=1, checkpoint=checkpoint
        )


def test_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.npz").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    )
    with pytest.raises(ValueError, match="git lfs pull"):
        lj.load(tmp_path / "model.npz")
