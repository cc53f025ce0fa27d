"""Quantization and topographic error of Kohonen maps."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lensjax as lj
from lensjax import plot
from lensjax.metrics import quantization_error, topographic_error
from tests.plot.kohonen_map import EXAMPLES, build_map_network

KEY = jax.random.key(0)


def test_plot_exports_the_map_metrics():
    assert plot.quantization_error is quantization_error
    assert plot.topographic_error is topographic_error


def test_errors_are_means_over_valid_events():
    model = build_map_network().init(KEY)
    assert quantization_error(model, "map", EXAMPLES) == pytest.approx(1, abs=1e-4)
    assert topographic_error(model, "map", EXAMPLES) == pytest.approx(1 / 3)
    assert topographic_error(model, "map", EXAMPLES, diagonals=False) == pytest.approx(2 / 3)


def test_topographic_error_wraps_on_a_periodic_map():
    model = build_map_network(periodic_boundary=True).init(KEY)
    assert topographic_error(model, "map", EXAMPLES) == 0


def test_errors_are_per_member_and_exclude_lesioned_units():
    models = lj.ensemble(build_map_network(), KEY, seeds=2)
    models = models.replace(alive={"map": np.arange(8) != np.array([[0], [4]])})
    assert_allclose(quantization_error(models, "map", EXAMPLES), [4 / 3, 4 / 3], atol=1e-4)
    assert_allclose(topographic_error(models, "map", EXAMPLES, diagonals=False), [1 / 3, 2 / 3])
    models = models.replace(alive={"map": np.arange(8) != np.array([[1], [2]])})
    assert_allclose(quantization_error(models, "map", EXAMPLES), [1, 4 / 3], atol=1e-4)


def test_input_type_other_than_distance_raises():
    with pytest.raises(ValueError, match="DISTANCE as its only"):
        quantization_error(build_map_network(types="KOHONEN").init(KEY), "map", EXAMPLES)
