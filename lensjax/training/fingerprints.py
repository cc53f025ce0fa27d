"""A fingerprint is an array of numbers that a function computed on fixed inputs.

Unlike a digest, it is compared with a tolerance, so another JAX version or processor matches it.
"""

import numpy as np

type Fingerprints = dict[str, np.ndarray]

_RELATIVE_TOLERANCE = 5e-5
# The rounding error of a difference is relative to its operands, and not to its result.
_SCALE_TOLERANCE = 5e-7


def are_close(actual: np.ndarray, expected: np.ndarray, scale: float | None = None) -> bool:
    """Compare two fingerprints. The default `scale` is the largest along axis 0, up to 1."""
    if actual.shape != expected.shape:
        return False
    largest = np.max(np.abs(expected), axis=0, where=np.isfinite(expected), initial=0)
    tolerance = _SCALE_TOLERANCE * (largest.clip(max=1) if scale is None else scale)
    return bool(np.isclose(actual, expected, _RELATIVE_TOLERANCE, tolerance, equal_nan=True).all())
