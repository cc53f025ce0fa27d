"""Plots of a result: units, time courses and histograms."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lensjax as lj
from lensjax import plot

INVALID_MATHTEXT = r"$\nonsense$"
INPUTS = np.linspace(-1, 1, 40).reshape(2, 20)
TARGETS = (np.arange(20) < 5) * np.ones((2, 1))
RECORD = {"outputs": "*", "targets": "*"}


@pytest.fixture(scope="module")
def model_and_examples():
    network = lj.Network(
        [lj.Group(INVALID_MATHTEXT, 20, "INPUT"), lj.Group("out", 20, "OUTPUT TANH SUM_SQUARED")],
        [lj.connect(INVALID_MATHTEXT, "out", "ONE_TO_ONE")],
        type="CONTINUOUS",
        intervals=2,
        ticks_per_interval=2,
    )
    examples = lj.Examples.from_arrays(
        {INVALID_MATHTEXT: INPUTS}, {"out": TARGETS}, names=["short", INVALID_MATHTEXT]
    )
    model = lj.lesion_units(network.init(jax.random.key(0)), "out", units=[19])
    return model, examples.with_timing(max=[1, 2], min=[1, 2])


@pytest.fixture(scope="module")
def tick_result(model_and_examples):
    return lj.evaluate(*model_and_examples, record=RECORD, at="tick", polarity="tick")


@pytest.fixture(scope="module")
def example_result(model_and_examples):
    return lj.evaluate(*model_and_examples, record=["out"], polarity=None)


def get_mesh_values(ax):
    return [mesh.get_array().filled(np.nan) for mesh in ax.collections]


def test_units_plots_outputs_and_targets_of_the_last_valid_tick(tick_result):
    ax = plot.units(tick_result, "short")
    expected = [INPUTS[0], tick_result.outputs["out"][0, 2], TARGETS[0]]
    assert_allclose(np.concatenate(get_mesh_values(ax)), expected, atol=1e-6)
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == [r"\$\nonsense\$", "out", "out (target)"]
    assert ax.get_title() == "example 0: short, tick 2"
    assert {mesh.get_clim() for mesh in ax.collections} == {(-1, 1)}


def test_units_wraps_rows_at_the_selected_tick(tick_result):
    block = get_mesh_values(plot.units(tick_result, 1, "out", moment=3, columns=8))[0]
    assert block.shape == (3, 8)
    assert_allclose(block.ravel(), [*tick_result.outputs["out"][1, 3], *[np.nan] * 4])


def test_units_accepts_a_result_recorded_per_example(example_result):
    assert_allclose(
        get_mesh_values(plot.units(example_result, -1)), [example_result.outputs["out"][1:]]
    )


def test_time_course_has_a_column_for_each_valid_tick(tick_result):
    image = plot.time_course(tick_result, 0).images[1]
    assert_allclose(image.get_array(), tick_result.outputs["out"][0, :3].T)
    assert list(image.get_extent()[:2]) == [-0.5, 2.5]


def test_unit_curves_draws_the_named_units(tick_result):
    ax = plot.unit_curves(tick_result, 1, "out", names={7: "_seven", 2: "two"})
    assert_allclose(
        [line.get_ydata() for line in ax.lines], tick_result.outputs["out"][1].T[[7, 2], :]
    )
    assert [scatter.get_offsets()[-1, 1] for scatter in ax.collections] == [0, 1]
    assert len(ax.get_legend().get_texts()) == 2


def test_unlabeled_curves_are_colored_by_target(tick_result):
    ax = plot.unit_curves(tick_result, 1, "out")
    high_color = ax.lines[-1].get_color()
    high_target_outputs = [line.get_ydata() for line in ax.lines if line.get_color() == high_color]
    assert_allclose(high_target_outputs, tick_result.outputs["out"][1].T[:5])
    assert ax.get_legend().get_texts()[-1].get_text() == "target > 0.5 (5)"


def test_histogram_includes_the_same_outputs_as_polarity(tick_result):
    outputs = np.asarray(tick_result.outputs["out"])
    included_outputs = np.concatenate([outputs[0, 1:3, :19], outputs[1, 1:, :19]])
    ax = plot.output_histogram(tick_result, "out", bins=4)
    expected_fractions = np.histogram(included_outputs, 4, (-1, 1))[0] / included_outputs.size
    assert_allclose([bar.get_height() for bar in ax.patches], expected_fractions)
    assert ax.get_title() == f"out: polarity {lj.polarity.report(tick_result.polarity)['out']:.2f}"
    curve = ax.figure.axes[1].lines[0].get_xydata()
    assert_allclose(curve[[0, 100, 200]], [(-1, 1), (0, 0), (1, 1)], atol=1e-6)


@pytest.mark.parametrize(
    ("plot_fn", "arguments"),
    [
        (plot.units, (1,)),
        (plot.time_course, (1,)),
        (plot.unit_curves, (1, INVALID_MATHTEXT)),
        (plot.output_histogram, (INVALID_MATHTEXT,)),
    ],
)
def test_name_with_invalid_mathtext_is_drawn_literally(tick_result, plot_fn, arguments):
    ax = plot_fn(tick_result, *arguments)
    ax.figure.draw_without_rendering()
    assert r"\$\nonsense\$" in ax.get_title()


def test_invalid_arguments_raise(tick_result, example_result):
    with pytest.raises(ValueError, match=r"member\(0\)"):
        plot.units(dataclasses.replace(example_result, error=np.zeros(2)))
    with pytest.raises(ValueError, match="record='\\*'"):
        plot.units(dataclasses.replace(example_result, outputs={}))
    with pytest.raises(ValueError, match="not recorded"):
        plot.units(example_result, 0, INVALID_MATHTEXT)
    with pytest.raises(ValueError, match='at="tick"'):
        plot.time_course(example_result)
    with pytest.raises(ValueError, match='at="tick"'):
        plot.units(example_result, moment=0)
    with pytest.raises(ValueError, match='polarity="example"'):
        plot.output_histogram(example_result, "out")
    with pytest.raises(IndexError, match="ticks 0 to 2, got 3"):
        plot.units(tick_result, 0, moment=3)
    with pytest.raises(IndexError, match=r"`example` must be in \[-2, 1\], got 2"):
        plot.units(tick_result, 2)
    with pytest.raises(ValueError, match="Did you mean 'short'"):
        plot.units(tick_result, "shirt")
    with pytest.raises(ValueError, match="all 20 units"):
        plot.unit_curves(tick_result, 0, "out", names=["one"])
