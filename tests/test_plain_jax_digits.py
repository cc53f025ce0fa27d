"""The first notebook's code produces the results that its text states."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import lensjax as lj

pytestmark = pytest.mark.slow

NOTEBOOK_PATH = Path(__file__).parents[1] / "notebooks" / "01-digits-in-plain-jax.ipynb"


@pytest.fixture(scope="module")
def notebook():
    matplotlib.use("Agg")
    namespace = {"__name__": __name__}
    # optax.adam raises a float to an integer power, which strict promotion rejects.
    with jax.numpy_dtype_promotion("standard"):
        for cell in json.loads(NOTEBOOK_PATH.read_text(encoding="utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), namespace)
    plt.close("all")
    return SimpleNamespace(**namespace)


def test_held_out_accuracy_reaches_95_percent(notebook):
    assert len(notebook.test_indices) == 500
    assert not set(notebook.test_indices) & set(notebook.training_indices)
    assert notebook.accuracy >= 0.95


def test_every_group_reports_test_set_polarity(notebook):
    means = lj.polarity.report(notebook.stats)
    assert list(means) == ["input", "hidden", "output"]
    assert means["hidden"] < means["input"] < 0.9 < means["output"]
    for name, outputs in (
        ("input", notebook.images[notebook.test_indices]),
        ("hidden", notebook.activity[0.0]),
    ):
        clipped = np.clip(outputs.astype(float), 1e-12, 1 - 1e-12)
        expected = np.mean(clipped * np.log2(clipped) + (1 - clipped) * np.log2(1 - clipped) + 1)
        assert means[name] == pytest.approx(expected, abs=1e-6)


def test_moderate_cost_raises_hidden_polarity_for_every_seed(notebook):
    assert np.all(
        np.diff([notebook.polarities[strength] for strength in notebook.strengths], axis=0) > 0.05
    )
    assert notebook.polarities[0.0] == pytest.approx(0.6, abs=0.05)
    assert notebook.polarities[0.3].min() > 0.8
    assert min(notebook.accuracies[strength].min() for strength in (0.0, 0.1, 0.3)) > 0.95


def test_strong_cost_saturates_units(notebook):
    assert (
        notebook.constant_unit_counts[0.1] == 0
        and 3 <= notebook.constant_unit_counts[0.3] <= 10
        and notebook.constant_unit_counts[1.0] >= 18
    )
    assert notebook.polarities[1.0].min() > 0.97
    assert notebook.accuracies[1.0].max() < 0.5


def test_equinox_module_learns_and_trains_gains(notebook):
    assert notebook.module_accuracy >= 0.95
    assert notebook.module.gain.min() > 1
    assert lj.polarity.report(notebook.module_stats)["hidden"] > notebook.polarities[0.1].max()
