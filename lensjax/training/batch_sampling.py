"""The example indices of each member's next updates, for LENS's orders."""

import jax
import numpy as np
from jax import Array

from lensjax.examples.sampling import AliasTable, Order, build_alias_table, sample_example_indices
from lensjax.training.config import TrainConfig
from lensjax.training.update import derive_member_keys
from lensjax.utils.types import AnyArray

_INDICES_PER_CALL = 2**12


def sample_batches(
    config: TrainConfig, order: Order, seeds: AnyArray, positions: np.ndarray, update_count: int
) -> np.ndarray:
    """Return `[member, update, example]`. Each member has been presented `positions` examples."""
    alias_table = build_alias_table(config.examples) if order is Order.PROBABILISTIC else None
    example_count, index_count = len(config.examples), update_count * config.batch_size
    block_size = max(_INDICES_PER_CALL // len(seeds), 1)
    shared = np.uint32(example_count), config.key, alias_table
    blocks = [np.empty((len(seeds), 0), np.int32)]
    for start in range(0, index_count, block_size):
        epochs, offsets = np.uint32(np.divmod(positions + start, example_count))
        blocks.append(_sample_block(order, block_size, *shared, epochs, offsets, seeds))
    indices = np.concatenate(blocks, 1)[:, :index_count]
    return indices.reshape(len(seeds), update_count, config.batch_size)


@jax.jit(static_argnums=(0, 1))
def _sample_block(
    order: Order,
    block_size: int,
    example_count: Array,
    key: Array | None,
    alias_table: AliasTable | None,
    epochs: Array,
    offsets: Array,
    seeds: Array,
) -> Array:
    def sample_member(epoch: Array, offset: Array, seed: Array) -> Array:
        order_key = None if key is None else derive_member_keys(key, seed)[0]
        return sample_example_indices(
            order, example_count, block_size, epoch, offset, order_key, alias_table
        )

    return jax.vmap(sample_member)(epochs, offsets, seeds)
