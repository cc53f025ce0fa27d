"""Plots of Kohonen maps."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lensjax as lj
from lensjax import plot
from tests.plot.kohonen_map import EXAMPLES, WEIGHTS, build_map_network

KEY = jax.random.key(0)


def get_pixels(ax):
    return ax.images[0].get_array()


def test_u_matrix_wraps_on_a_periodic_map():
    model = build_map_network(periodic_boundary=True).init(KEY)
    assert get_pixels(plot.u_matrix(model, "map"))[0, 0] == pytest.approx((10 + 22 + 30) / 3)


def test_u_matrix_averages_distances_to_unlesioned_neighbors():
    model = build_map_network().init(KEY)
    ax = plot.u_matrix(model, "map", EXAMPLES)
    assert_allclose(get_pixels(ax)[0, [0, 2]], [(10 + 30) / 2, (10 + 2 + 10) / 3])
    assert ax.get_title().endswith("quantization error 1, topographic error 0.333")
    lesioned_pixels = get_pixels(plot.u_matrix(lj.lesion_units(model, "map", units=[1]), "map"))
    assert_allclose(lesioned_pixels.filled(np.nan)[0, :3], [30, np.nan, 6])


def test_map_with_two_inputs_is_drawn_as_a_mesh():
    lines, scatter = plot.map_weights(build_map_network().init(KEY), "map").collections
    assert_allclose(scatter.get_offsets(), WEIGHTS)
    pairs = [(0, 1), (0, 4), (1, 2), (1, 5), (2, 3), (2, 6), (3, 7), (4, 5), (5, 6), (6, 7)]
    assert_allclose(lines.get_segments(), WEIGHTS[np.array(pairs)])


def test_map_with_six_inputs_is_drawn_as_tiles():
    weights = np.arange(48.0).reshape(8, 6)
    pixels = get_pixels(plot.map_weights(build_map_network(weights).init(KEY), "map", shape=(3, 2)))
    assert pixels.shape == (6, 8)
    assert_allclose(pixels[3:, 2:4], weights[5].reshape(3, 2))


def test_invalid_arguments_raise():
    model = build_map_network().init(KEY)
    with pytest.raises(ValueError, match="must be a KOHONEN map, got 'in'"):
        plot.u_matrix(model, "in")
    with pytest.raises(ValueError, match=r"product of 2.*got \(2, 2\)"):
        plot.map_weights(model, "map", shape=(2, 2))
