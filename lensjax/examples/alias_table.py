"""The table with which examples are sampled in proportion to their frequencies."""

import functools
from typing import NamedTuple

import numpy as np

from lensjax.examples.storage import round_up_to_power_of_two
from lensjax.utils.types import AnyArray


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


def compute_alias_table(frequency: AnyArray) -> AliasTable:
    """Return the table for concrete float32 frequencies, of which at least one is above 0.

    Searching a float32 cumulative sum would never select the rare words of a large vocabulary.
    """
    return _compute_cached_alias_table(np.asarray(frequency).tobytes())


@functools.lru_cache(maxsize=4)
def _compute_cached_alias_table(frequency_bytes: bytes) -> AliasTable:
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
