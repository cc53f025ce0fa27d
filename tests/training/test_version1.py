"""Files of format version 1 load and resume.

lensjax 0.1.0 wrote the files in `version1/` and computed the expected values. Never rewrite them.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import lensjax as lj
from lensjax.training import version1_digests
from tests.training.example_networks import (
    KEY,
    ONE_WEIGHT_NETWORK,
    PERMUTED_BATCH_OPTIONS,
    STATEFUL_NETWORK,
    TARGET_TWO,
    TEST_SET,
    TRAIN_SET,
    train_one_weight,
    train_stateful_network,
    train_sweep,
)

FIXTURE_DIRECTORY = Path(__file__).with_name("version1")


@pytest.fixture
def copy_fixture(tmp_path):
    return lambda name: shutil.copy(FIXTURE_DIRECTORY / name, tmp_path)


def test_saved_run_loads_and_continues():
    run = lj.load(FIXTURE_DIRECTORY / "run.npz")
    assert run.model.architecture == STATEFUL_NETWORK.architecture
    assert (run.updates, run.tests["update"].tolist()) == (10, [5, 10])
    assert lj.polarity.report(run.polarity)["hidden"] == pytest.approx(0.0942864, rel=1e-5)
    errors = train_stateful_network(run, 3, key=None).history["error"]
    np.testing.assert_allclose(errors[-4:], [5.89169, 6.27719, 6.67935, 6.10214], rtol=1e-4)


def test_checkpoint_with_carried_state_polarity_and_lesion_resumes(copy_fixture):
    initial_run = lj.lesion_units(lj.load(FIXTURE_DIRECTORY / "run.npz"), "hidden", units=[1])
    path, seen_updates = copy_fixture("stateful_checkpoint.npz"), []
    run = train_stateful_network(
        initial_run,
        7,
        checkpoint=path,
        every=1,
        callback=lambda run: seen_updates.append(run.updates),
    )
    assert seen_updates == [15, 16, 17]
    expected_errors = [5.410195, 5.820065, 5.909554, 6.314579]
    np.testing.assert_allclose(run.history["error"][-4:], expected_errors, rtol=1e-4)
    assert lj.polarity.report(run.polarity)["hidden"] == pytest.approx(0.07672601, rel=1e-4)


def test_checkpoint_of_swept_ensemble_resumes(copy_fixture):
    path, seen_lengths = copy_fixture("ensemble_checkpoint.npz"), []
    options = {"updates": 9, "criterion": 1.6, "test": TEST_SET, "every": 3, "checkpoint": path}
    runs = train_sweep(callback=lambda run: seen_lengths.append(run.length), **options)
    assert seen_lengths == [9]
    assert runs.updates.tolist() == [9, 9, 4, 9]
    assert runs.reason.tolist() == ["updates", "updates", "criterion", "updates"]
    expected_errors = [6.403381, 6.986895, 7.021891, 5.209826]
    np.testing.assert_allclose(runs.tests["error"][:, -1], expected_errors, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "optimizer", "expected_errors"),
    [
        ("adam", optax.adam(0.1), [2.892127, 2.564827, 2.258888]),
        ("chain", optax.chain(optax.clip(1.0), lj.momentum(0.1)), [2.070721, 1.199244, 0.470034]),
    ],
    ids=["adam", "chain"],
)
def test_optax_state_is_restored(copy_fixture, monkeypatch, name, optimizer, expected_errors):
    run = lj.load(FIXTURE_DIRECTORY / f"{name}_checkpoint.npz")
    assert run.model.architecture == ONE_WEIGHT_NETWORK.init(KEY).architecture
    errors = lj.train(run, TARGET_TWO, optimizer, updates=3).history["error"]
    np.testing.assert_allclose(errors[3:], expected_errors, rtol=1e-5)
    path, seen_updates = copy_fixture(f"{name}_checkpoint.npz"), []
    if (jax.__version__, optax.__version__) != ("0.12.2", "0.2.9"):
        # The saved digest is of the program text that those versions generate.
        saved_digest = read_header(path)["call"]["optimiser"]
        monkeypatch.setattr(version1_digests, "_hash_program", lambda *_: saved_digest)
    options = {"checkpoint": path, "callback": lambda run: seen_updates.append(run.updates)}
    for updates in (3, 4, 6):
        run = train_one_weight(None, optimizer, updates=updates, **options)
        assert read_header(path)["version"] == (1 if updates == 3 else 2)
    assert seen_updates == [4, 5, 6]
    np.testing.assert_allclose(run.history["error"][3:], expected_errors, rtol=1e-5)


def read_header(path):
    with np.load(path) as file:
        return json.loads(str(file["header"]))


def test_loaded_member_stays_at_criterion():
    runs = lj.load(FIXTURE_DIRECTORY / "ensemble_checkpoint.npz")
    options = PERMUTED_BATCH_OPTIONS | {"updates": 1, "criterion": 1.6}
    assert lj.train(runs, TRAIN_SET, lj.momentum(), **options).updates[2] == 4


@pytest.mark.parametrize(
    "omitted_key",
    [
        "run/history/error",
        "run/history/polarity/hidden",
        "run/tests/cost",
        "run/key",
        "run/carried/context/output",
        "run/rule/last_step/input->hidden",
        "run/polarity/4/total",
        "run/positions/807c65e14d29a45d56f14ff94c6f8656",
    ],
)
def test_missing_entry_is_rejected(tmp_path, omitted_key):
    with np.load(FIXTURE_DIRECTORY / "run.npz") as file:
        np.savez(tmp_path / "run.npz", **{key: file[key] for key in file if key != omitted_key})
    with pytest.raises(ValueError, match="incomplete"):
        lj.load(tmp_path / "run.npz")
