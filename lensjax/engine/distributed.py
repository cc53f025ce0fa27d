"""Agreement between the processes that share a mesh."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from numpy.typing import ArrayLike


def broadcast_from_primary(value: ArrayLike, mesh: Mesh | None) -> np.ndarray:
    """Return the first process's `value`. Decisions that depend on a local clock would diverge."""
    if mesh is None or not mesh.is_multi_process:
        return np.asarray(value, np.int32)
    return np.asarray(multihost_utils.broadcast_one_to_all(np.asarray(value, np.int32)))


def is_primary_process(mesh: Mesh | None) -> bool:
    return mesh is None or not mesh.is_multi_process or jax.process_index() == 0
