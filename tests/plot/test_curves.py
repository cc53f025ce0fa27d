"""Plots of scores across seeds and over updates."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lensjax as lj
from lensjax import plot

NETWORK = lj.Network([lj.Group("in", 1, "INPUT"), lj.Group("_$out$", 1, "OUTPUT")])
NAN = np.nan


def build_run(errors, sweep=None, seed_count=2, **fields):
    models = lj.ensemble(NETWORK, jax.random.key(0), seed_count, sweep)
    history = {"error": np.array(errors, float)} | fields.pop("history", {})
    return lj.Run(models, history, **fields)


def get_band_bounds(ax):
    vertices = ax.collections[0].get_paths()[0].vertices
    y_values = [vertices[vertices[:, 0] == x, 1] for x in np.unique(vertices[:, 0])]
    return [(y.min(), y.max()) for y in y_values]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize(
    ("band", "expected_bounds"),
    [
        ("range", [(0, 3), (5, 5)]),
        ("sd", [(1 - 3**0.5, 1 + 3**0.5), (5, 5)]),
        ("sem", [(0, 2), (5, 5)]),
    ],
)
def test_across_seeds_plots_mean_and_band(band, expected_bounds):
    ax = plot.across_seeds([10, 20], [[0, 5], [0, 5], [3, 5]], band=band)
    assert_allclose(ax.lines[0].get_xydata(), [(10, 1), (20, 5)])
    assert_allclose(get_band_bounds(ax), expected_bounds, atol=1e-12)
    assert get_legend_labels(ax) == ["n = 3"]


def test_curves_on_shared_axes_differ_in_color_and_list_both_bands():
    ax = plot.across_seeds([0], [[0], [1]], label="a")
    assert plot.across_seeds([0], [[0], [1]], label="b", band="sd", ax=ax) is ax
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    assert ax.get_legend().get_title().get_text() == "mean and range\nmean and ± 1 SD"


def test_stopped_member_is_included_in_the_mean():
    errors = [[8, 2, NAN], [8, 6, 4], [8, NAN, NAN]]
    run = build_run(errors, seed_count=3, reason=np.array(["criterion", "updates", "diverged"]))
    ax = plot.learning_curve(run)
    assert_allclose(ax.lines[0].get_xydata(), [(1, 8), (2, 16 / 3), (3, 14 / 3)])
    assert get_legend_labels(ax) == ["1 stopped, 1 diverged, n = 3"]


def test_swept_conditions_are_not_pooled():
    ax = plot.learning_curve(build_run([[1], [10], [3], [30]], {"gain": [0.1, 2]}))
    assert [line.get_ydata().tolist() for line in ax.lines] == [[2], [20]]
    assert get_legend_labels(ax) == ["gain = 0.1, n = 2", "gain = 2, n = 2"]


def test_periodic_tests_are_drawn_at_their_updates():
    tests = {"update": np.array([2, 4]), "correct": np.array([[1, 3], [3, 5]])}
    run = build_run(np.ones((2, 4)), tests=tests)
    assert_allclose(
        plot.learning_curve(run, "correct", test=True).lines[0].get_xydata(), [(2, 2), (4, 4)]
    )
    member_ax = plot.learning_curve(run.member(1), "correct", test=True)
    assert_allclose(member_ax.lines[0].get_ydata(), [3, 5])
    assert not member_ax.collections


def test_polarity_curve_excludes_inputs_and_untracked_updates():
    output_polarity = np.array([[0.2, NAN], [0.4, NAN]])
    polarity = {"bias": np.ones((2, 2)), "in": np.ones((2, 2)), "_$out$": output_polarity}
    ax = plot.polarity_curve(build_run(np.ones((2, 2)), history={"polarity": polarity}))
    assert_allclose([line.get_ydata() for line in ax.lines], [[0.3, NAN]])
    assert get_legend_labels(ax) == ["\N{ZERO WIDTH SPACE}_\\$out\\$, n = 2"]
    ax.figure.canvas.draw()  # A missing glyph would warn.


def test_invalid_arguments_raise():
    run = build_run([[1], [2]])
    with pytest.raises(ValueError, match='polarity="example"'):
        plot.polarity_curve(run)
    with pytest.raises(ValueError, match="test=examples"):
        plot.learning_curve(run, test=True)
    with pytest.raises(ValueError, match="no updates"):
        plot.learning_curve(lj.Run(run.model))
    with pytest.raises(TypeError, match="got Model"):
        plot.learning_curve(run.model)
    with pytest.raises(ValueError, match=r"\[seed, x\]"):
        plot.across_seeds([1, 2], np.ones((2, 3)))
