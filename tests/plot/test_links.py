"""Hinton diagrams."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lensjax as lj
from lensjax import plot

KEY = jax.random.key(0)


def build_network(weights):
    sender_count, receiver_count = np.shape(weights)
    groups = [lj.Group("a", sender_count, "INPUT"), lj.Group("b", receiver_count), lj.Group("c", 1)]
    return lj.Network(groups, [lj.connect("a", "b", weights=weights)], rand_range=0)


NETWORK = build_network([[4, np.nan, 0], [-1, 0, 2]])


def get_squares(collection):
    """Return each square's sender index, receiver index, and area relative to a full cell."""
    corners = np.array([path.vertices[:4] for path in collection.get_paths()])
    return np.c_[corners.mean(1), np.ptp(corners, axis=1).prod(1) / 0.95**2]


def test_area_encodes_magnitude_and_color_encodes_sign():
    ax = plot.hinton(NETWORK.init(KEY), "a->b")
    assert_allclose(get_squares(ax.collections[0]), [(0, 0, 1), (1, 2, 0.5)], atol=1e-9)
    assert_allclose(get_squares(ax.collections[1]), [(1, 0, 0.25)], atol=1e-9)
    for squares, legend_patch in zip(ax.collections, ax.get_legend().get_patches(), strict=True):
        assert_allclose(squares.get_facecolor()[0], legend_patch.get_facecolor())
    assert np.argwhere(ax.images[0].get_array() == 1).tolist() == [[1, 0]]


def test_group_name_selects_incoming_projections_and_largest_sets_the_scale():
    ax = plot.hinton(lj.Run(NETWORK.init(KEY)), "b", largest=8)
    assert_allclose(get_squares(ax.collections[1]), [(2, 0, 0.125)], atol=1e-9)
    assert [(label.get_text(), label.get_position()[0]) for label in ax.get_xticklabels()] == [
        ("bias", 0),
        ("a", 1.5),
    ]


def test_unselected_links_are_not_drawn():
    ax = plot.hinton(NETWORK.init(KEY), lj.select_links(source="a", units=[2]))
    assert_allclose(get_squares(ax.collections[0]), [(1, 2, 1)], atol=1e-9)


def test_large_projection_is_drawn_as_a_heat_map():
    weights = np.arange(-500.0, 500).reshape(500, 2)
    image = plot.hinton(build_network(weights).init(KEY), "a->b").images[0]
    assert_allclose(image.get_array(), weights.T)
    assert image.get_clim() == (-500, 500)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"ensemble of 2: pass \.member\(0\)"):
        plot.hinton(lj.ensemble(NETWORK, KEY, 2), "b")
    with pytest.raises(ValueError, match="into one group"):
        plot.hinton(NETWORK.init(KEY), "*")
    with pytest.raises(ValueError, match="largest weight magnitude, 4, got 3"):
        plot.hinton(NETWORK.init(KEY), "b", largest=3)
    with pytest.raises(TypeError, match="got a Network"):
        plot.hinton(NETWORK, "b")
