"""Independent random streams for the operations to which a user may pass the same key."""

from enum import IntEnum

import jax
from jax import Array

from lensjax.utils.types import AnyArray


class Stream(IntEnum):
    """Each value is folded into the key. Results for a key depend on them, so they never change.

    Training folds in the seed directly, so these values are far above any seed in use.
    """

    INIT = 2**31 - 1
    LESION = 2**31 - 2
    WEIGHT_NOISE = 2**31 - 3


@jax.jit(static_argnums=1)
def derive_member_key(key: Array, stream: Stream, seed: AnyArray) -> Array:
    return jax.random.fold_in(jax.random.fold_in(key, int(stream)), seed)
