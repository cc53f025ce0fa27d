"""The plot of an output type's forward and backward pass."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from lensjax import plot

INPUTS = np.array([-1.0, 0.5, 3.0])
SOFTMAX = np.exp(INPUTS) / (np.exp(INPUTS) + np.exp(1) + np.exp(2))


@pytest.mark.parametrize(
    ("types", "settings", "expected_outputs", "expected_derivs"),
    [
        ("TANH", {"gain": 2}, np.tanh(2 * INPUTS), 2 / np.cosh(2 * INPUTS) ** 2),
        ("SOFT_MAX", {}, SOFTMAX, SOFTMAX * (1 - SOFTMAX)),
        ("LINEAR OUT_CROPPED", {"min_output": 0, "max_output": 1}, [0, 0.5, 1], [1, 1, 1]),
        ("LINEAR OUT_WINNER", {"min_output": -2, "others": [0]}, [-2, 0.5, 3], [1, 1, 1]),
    ],
)
def test_lines_match_the_forward_and_backward_pass(
    types, settings, expected_outputs, expected_derivs
):
    ax = plt.subplots()[1]
    assert plot.output_type(types, INPUTS, ax=ax, **settings) is ax
    assert_allclose(ax.lines[0].get_xydata(), np.c_[INPUTS, expected_outputs], atol=1e-5)
    assert_allclose(ax.lines[1].get_ydata(), expected_derivs, atol=1e-5)
    assert ("other units" in ax.get_xlabel()) == (types in ("SOFT_MAX", "LINEAR OUT_WINNER"))


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"`x` must be a non-empty 1-D array.*\(2, 2\)"):
        plot.output_type("LINEAR", np.ones((2, 2)))
    with pytest.raises(TypeError, match="one matplotlib Axes"):
        plot.output_type("LINEAR", ax=plt.subplots(2)[1])
