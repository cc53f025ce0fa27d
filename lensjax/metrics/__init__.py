"""Scores that modellers publish: pattern matches, settling time, and the errors of Kohonen maps."""

from lensjax.metrics.maps import quantization_error, topographic_error
from lensjax.metrics.matching import match_best_in_slot, match_nearest_pattern
from lensjax.metrics.settling import compute_settling_time

__all__ = [
    "compute_settling_time",
    "match_best_in_slot",
    "match_nearest_pattern",
    "quantization_error",
    "topographic_error",
]
