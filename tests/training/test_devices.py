"""Ensembles on several devices and processes."""

import socket

import jax
import numpy as np
import pandas
import pytest

import lensjax as lj
from tests.training.example_networks import (
    KEY,
    ONE_WEIGHT_NETWORK,
    TARGET_TWO,
    TEST_SET,
    assert_trees_equal,
    train_sweep,
)
from tests.training.subprocess_jobs import run_jobs


def assert_matches_single_device(output_directory, process_index):
    expected = train_sweep(test=TEST_SET, every=5)
    assert_trees_equal(lj.load(output_directory / f"runs{process_index}.npz"), expected, atol=1e-5)
    expected_errors = lj.evaluate(expected.model, TEST_SET, key=KEY).example_error
    actual_errors = pandas.read_csv(
        output_directory / f"errors{process_index}.csv", index_col="member"
    )
    np.testing.assert_allclose(actual_errors, expected_errors, atol=1e-5)


@pytest.mark.slow
def test_three_devices_in_one_process(tmp_path):
    assert run_jobs(["train_on_mesh", tmp_path], device_count=3) == [0]
    assert_matches_single_device(tmp_path, 0)


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
    assert run_jobs(
        *(["train_on_mesh", tmp_path, port, process_index] for process_index in (0, 1))
    ) == [0, 0]
    for process_index in (0, 1):
        assert_matches_single_device(tmp_path, process_index)
    assert_trees_equal(lj.load(tmp_path / "checkpoint.npz"), lj.load(tmp_path / "runs1.npz"))


def test_mesh_requires_ensemble():
    mesh = jax.make_mesh((1,), ("members",))
    with pytest.raises(ValueError, match=r"make one with lj\.ensemble"):
        lj.train(ONE_WEIGHT_NETWORK.init(KEY), TARGET_TWO, updates=1, mesh=mesh)
