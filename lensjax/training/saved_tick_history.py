"""The conversion between the engine's `TickHistory` and the arrays that a `Run` stores."""

import jax
import numpy as np

from lensjax.engine.tick_history import TickHistory
from lensjax.training.saved_keys import convert_to_saved_records
from lensjax.utils.types import PyTree


def flatten_tick_history(history: TickHistory | None) -> dict[str, PyTree]:
    leaves = jax.tree.leaves_with_path(convert_to_saved_records(history))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def restore_tick_history(
    initial: TickHistory | None, arrays: dict[str, PyTree]
) -> TickHistory | None:
    """Return `initial` with the values of `arrays`, or unchanged if there are none."""
    if initial is None or not arrays:
        return initial
    leaves = (np.asarray(arrays[key], x.dtype) for key, x in flatten_tick_history(initial).items())
    return jax.tree.unflatten(jax.tree.structure(initial), leaves)
