"""The four sampling orders, as pure functions of a key and a position in the run."""

import functools
from enum import StrEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.examples.example_set import Examples
from lensjax.examples.padding import round_up_to_bucket
from lensjax.examples.storage import round_up_to_power_of_two
from lensjax.utils.arrays import to_host
from lensjax.utils.types import AnyArray
from lensjax.utils.validation import is_traced, match_option, validate_count, validate_key


class Order(StrEnum):
    """The order in which examples are presented.

    ORDERED repeats the set in order, and PERMUTED shuffles it for each epoch. RANDOMIZED samples
    uniformly and PROBABILISTIC in proportion to frequency, both with replacement.
    """

    ORDERED = "ORDERED"
    PERMUTED = "PERMUTED"
    RANDOMIZED = "RANDOMIZED"
    PROBABILISTIC = "PROBABILISTIC"


class AliasTable(NamedTuple):
    """The table of Walker's alias method.

    A uniformly sampled index `i` is accepted if 32 random bits are below `thresholds[i]`, and is
    otherwise replaced by `aliases[i]`. The arrays are padded to a power of two, so that sets of
    similar size share a compiled sampler.

    Attributes:
        thresholds: uint32, `[example]`.
        aliases: int32, `[example]`.
    """

    thresholds: AnyArray
    aliases: AnyArray


def batch_indices(
    examples: Examples,
    update: int | AnyArray,
    batch_size: int | None = None,
    order: Order | str = "ORDERED",
    key: Array | None = None,
) -> Array:
    """Return the indices of the examples in one update's batch.

    An order is an infinite stream of indices that depends only on `key` and the set. The batch is
    `stream[update * batch_size : (update + 1) * batch_size]`, so it can span two epochs.

    Args:
        examples: The set. It must not be traced if `order` is "PROBABILISTIC".
        update: The index of the update, from 0. It may be traced.
        batch_size: The number of examples in a batch. The default is `len(examples)`.
        order: "ORDERED", "PERMUTED" (shuffled for each epoch), "RANDOMIZED" (uniform, with
            replacement) or "PROBABILISTIC" (in proportion to frequency, with replacement).
        key: A PRNG key, the same for all updates. Required unless `order` is "ORDERED".

    Returns:
        int32 indices for `Examples.batch`, `[batch_size]`.

    Examples:
        >>> examples = lj.Examples.from_arrays({"input": np.eye(3)})
        >>> lj.batch_indices(examples, update=1, batch_size=2).tolist()
        [2, 0]
    """
    order = validate_order(order, examples, key)
    if not is_traced(update):
        validate_count("`update`", np.asarray(update)[()], minimum=0)
    key = None if key is None else validate_key(key)
    batch_size = len(examples) if batch_size is None else validate_count("`batch_size`", batch_size)
    alias_table = build_alias_table(examples) if order is Order.PROBABILISTIC else None
    example_count = np.uint32(len(examples))
    epoch, offset = _locate_batch(update, batch_size, len(examples))
    # Similar batch sizes share a program, because the default differs for each set.
    sample_count = batch_size if is_traced((update, key)) else round_up_to_bucket(batch_size)
    indices = _sample_compiled(order, example_count, sample_count, epoch, offset, key, alias_table)
    return indices if sample_count == batch_size else jax.device_put(to_host(indices)[:batch_size])


def validate_order(order: str, examples: Examples, key: Array | None) -> Order:
    """Return `order` as an `Order`, if `examples` and `key` meet its requirements."""
    order = match_option("order", order, Order)
    if order is not Order.ORDERED and key is None:
        raise ValueError(f'`order="{order}"` is random and requires `key=jax.random.key(0)`.')
    if order is Order.PROBABILISTIC:
        if is_traced(examples.frequency):
            raise ValueError(
                f'`order="{order}"` requires concrete frequencies, but `examples` is traced. '
                "Close over the set instead of passing it to the jitted function."
            )
        if not np.any(np.asarray(examples.frequency)):
            raise ValueError(
                f'`order="{order}"` requires at least one frequency above 0, but all are 0.'
            )
    return order


def build_alias_table(examples: Examples) -> AliasTable:
    """Build the table that samples `examples` in proportion to their frequencies.

    Searching a float32 cumulative sum would never select the rare words of a large vocabulary.
    """
    return _build_cached_alias_table(np.asarray(examples.frequency).tobytes())


def sample_example_indices(
    order: Order,
    example_count: int | Array,
    sample_count: int,
    epoch: Array,
    offset: Array,
    key: Array | None,
    alias_table: AliasTable | None,
) -> Array:
    """Return consecutive elements of an order's stream of indices.

    Args:
        order: The sampling order.
        example_count: The number of examples in the set, which may be a traced uint32 scalar.
        sample_count: The number of indices to return.
        epoch: The epoch of the first sample, a uint32 scalar.
        offset: The position of the first sample in that epoch, a uint32 scalar.
        key: The stream's PRNG key. Required unless `order` is ORDERED.
        alias_table: The result of `build_alias_table`. Required if `order` is PROBABILISTIC.

    Returns:
        int32 indices, `[sample_count]`.
    """
    example_count = jnp.asarray(example_count, jnp.uint32)
    epoch_offsets, positions = jnp.divmod(
        offset + jnp.arange(sample_count, dtype=jnp.uint32), example_count
    )
    if order == Order.ORDERED:
        return positions.astype(jnp.int32)
    assert key is not None
    epoch_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, epoch + epoch_offsets)
    if order == Order.PERMUTED:
        permute_position = functools.partial(_permute_position, example_count)
        return jax.vmap(permute_position)(epoch_keys, positions).astype(jnp.int32)

    def sample_index(epoch_key: Array, position: Array) -> Array:
        index_key, acceptance_key = jax.random.split(jax.random.fold_in(epoch_key, position))
        index = jax.random.randint(index_key, (), 0, example_count.astype(jnp.int32), jnp.int32)
        if order == Order.RANDOMIZED:
            return index
        assert alias_table is not None
        thresholds, aliases = map(jnp.asarray, alias_table)
        is_accepted = jax.random.bits(acceptance_key, (), jnp.uint32) < thresholds[index]
        return jnp.where(is_accepted, index, aliases[index])

    return jax.vmap(sample_index)(epoch_keys, positions)


_sample_compiled = jax.jit(sample_example_indices, static_argnames=("order", "sample_count"))


@functools.lru_cache(maxsize=4)
def _build_cached_alias_table(frequency_bytes: bytes) -> AliasTable:
    frequency = np.frombuffer(frequency_bytes, np.float32).astype(np.float64)
    weights = (frequency * (len(frequency) / frequency.sum())).tolist()  # Their mean is 1.
    aliases = list(range(len(weights)))
    underfull = [index for index, weight in enumerate(weights) if weight < 1]
    overfull = [index for index, weight in enumerate(weights) if weight >= 1]
    while underfull and overfull:
        index, alias = underfull.pop(), overfull[-1]
        aliases[index] = alias
        weights[alias] -= 1 - weights[index]
        if weights[alias] < 1:
            underfull.append(overfull.pop())
    thresholds = np.clip(np.array(weights) * 2.0**32, 0, 2**32 - 1)
    padding = 0, round_up_to_power_of_two(len(weights)) - len(weights)
    return AliasTable(
        np.pad(thresholds, padding).astype(np.uint32), np.pad(aliases, padding).astype(np.int32)
    )


def _locate_batch(
    update: int | AnyArray, batch_size: int, example_count: int
) -> tuple[AnyArray, AnyArray]:
    """Return the epoch and the offset of an update's first sample, as uint32 scalars."""
    if not is_traced(update):
        epoch_count, position = divmod(int(update) * batch_size, example_count)
        return np.array(epoch_count % 2**32, np.uint32), np.array(position, np.uint32)
    # Compute divmod(update * batch_size, example_count) by binary long multiplication, because
    # the product overflows 32 bits in a long run.
    divisor = jnp.uint32(example_count)
    quotient, remainder = jnp.divmod(jnp.asarray(update, jnp.uint32), divisor)
    epoch = offset = jnp.uint32(0)
    for bit in map(int, f"{batch_size:b}"):
        carry, offset = jnp.divmod(2 * offset + bit * remainder, divisor)
        epoch = 2 * epoch + bit * quotient + carry
    return epoch, offset


def _permute_position(example_count: Array, key: Array, position: Array) -> Array:
    """Return one element of a random permutation, without materializing the permutation.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway.
    """
    pivot_seed, swap_seed = jax.random.bits(key, (2,), jnp.uint32)
    reciprocal = jnp.uint32(2**32 - 1) // example_count

    def wrap_index(index: Array) -> Array:
        """Return `index % example_count`, for `index < 2 * example_count`."""
        return jnp.where(index >= example_count, index - example_count, index)

    def run_round(round_index: Array, position: Array) -> Array:
        salt = round_index * jnp.uint32(0x9E3779B9)
        # Barrett reduction computes `bits % example_count`. CPUs have no vector integer division.
        bits = _mix_bits(pivot_seed + salt)
        pivot = wrap_index(bits - jax.lax.mulhi(bits, reciprocal) * example_count)
        partner = wrap_index(pivot + example_count - position)
        swap_bit = _mix_bits(_mix_bits(swap_seed + salt) ^ jnp.maximum(position, partner)) >> 31
        return jnp.where(swap_bit == 1, partner, position)

    round_count = 24 + 3 * (32 - jax.lax.clz(example_count))  # The second factor is the bit length.
    return jax.lax.fori_loop(jnp.uint32(0), round_count, run_round, position)


def _mix_bits(bits: Array) -> Array:
    """Apply MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
