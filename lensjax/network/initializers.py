"""The projection patterns, and a model's initial links and weights."""

import math
from collections.abc import Mapping
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.network.architecture import Architecture, Pattern
from lensjax.network.description import Connection
from lensjax.network.settings import Settings, SettingsResolver
from lensjax.utils.arrays import compute_slices, get_array_module, get_default_float
from lensjax.utils.types import AnyArray


def init_links_and_weights(
    architecture: Architecture,
    settings: Settings,
    connections: Mapping[str, Connection],
    key: Array,
) -> tuple[dict[str, AnyArray], dict[str, AnyArray]]:
    """Return the link masks and the weights, by projection key.

    Only the random draws use JAX, because compiling for each projection would take seconds.
    """
    shapes = {p.key: architecture.get_projection_shape(p) for p in architecture.projections}
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    samples = _sample_uniform(key, (2, sum(sizes.values())))
    xp, resolver = get_array_module(samples, settings), SettingsResolver(architecture, settings)
    samples, links, weights = xp.asarray(samples), {}, {}
    for name, sample_slice in compute_slices(sizes).items():
        connection, strength = connections[name], xp.asarray(resolver.get("strength", name))
        link_samples, weight_samples = samples[:, sample_slice].reshape(2, *shapes[name])
        mask = _build_link_mask(connection.pattern, strength, link_samples, xp)
        offsets = resolver.get("rand_range", name) * (2 * weight_samples - 1)
        values = resolver.get("rand_mean", name) + offsets
        if connection.mask is not None:
            mask = mask & (connection.mask != 0)
        if connection.weights is not None:
            mask = mask & ~np.isnan(connection.weights)
            values = connection.weights.astype(get_default_float())
        links[name], weights[name] = mask, xp.where(mask, values, 0)
    return links, weights


@jax.jit(static_argnums=1)
def _sample_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(key, shape)


def _build_link_mask(
    pattern: Pattern, strength: AnyArray, samples: AnyArray, xp: ModuleType
) -> AnyArray:
    """Return which links exist, as `[sender, receiver]`, from uniform `samples` of that shape."""
    sender_count, receiver_count = samples.shape
    sender, receiver = np.indices(samples.shape)

    def scale_count(unit_count: int) -> AnyArray:
        return xp.floor(strength.astype(jnp.float32) * unit_count).astype(int)

    def rank_samples(axis: int) -> AnyArray:
        return xp.argsort(xp.argsort(samples, axis, stable=True), axis, stable=True)

    match pattern:
        case Pattern.FULL:
            return np.ones(samples.shape, bool)
        case Pattern.RANDOM:
            return samples < strength
        case Pattern.FIXED_IN:
            return rank_samples(0) < scale_count(sender_count)
        case Pattern.FIXED_OUT:
            return rank_samples(1) < scale_count(receiver_count)
        case Pattern.FAIR:
            return xp.asarray(_build_fair_mask(samples, scale_count(sender_count)))
        case Pattern.FAN:
            fan_out = scale_count(receiver_count)
            first_receiver = sender * receiver_count // sender_count - fan_out // 2
            return (receiver - first_receiver) % receiver_count < fan_out
        case Pattern.ONE_TO_ONE:
            return sender == receiver


@jax.jit
def _build_fair_mask(samples: Array, fan_in: Array) -> Array:
    def select_senders(link_counts: Array, tie_breakers: Array) -> tuple[Array, Array]:
        """Select the `fan_in` senders that have the fewest links so far."""
        is_selected = jnp.argsort(jnp.lexsort((tie_breakers, link_counts))) < fan_in
        return link_counts + is_selected.astype(link_counts.dtype), is_selected

    mask = jax.lax.scan(select_senders, jnp.zeros(len(samples), int), samples.T)[1].T
    # Consecutive columns have disjoint senders, so they are shuffled. A column's median is
    # independent of the order of its samples, which is all that the selection depends on.
    return mask[:, jnp.argsort(jnp.median(samples, 0))]
