"""Plots. Each function that draws accepts `ax=` and returns the axes.

matplotlib is imported lazily, so only drawing requires it.
"""

from lensjax.metrics import quantization_error, topographic_error
from lensjax.plot.activity import time_course, unit_curves, units
from lensjax.plot.curves import across_seeds, learning_curve, polarity_curve
from lensjax.plot.diagram import network
from lensjax.plot.histogram import output_histogram
from lensjax.plot.links import hinton
from lensjax.plot.maps import map_weights, u_matrix
from lensjax.plot.transfer import output_type

__all__ = [
    "across_seeds",
    "hinton",
    "learning_curve",
    "map_weights",
    "network",
    "output_histogram",
    "output_type",
    "polarity_curve",
    "quantization_error",
    "time_course",
    "topographic_error",
    "u_matrix",
    "unit_curves",
    "units",
]
