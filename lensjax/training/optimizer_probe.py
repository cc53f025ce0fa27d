"""The fingerprint of an optax optimizer: the steps that it takes for fixed gradients.

The gradients are part of the file format.
"""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from lensjax.network.architecture import Architecture
from lensjax.training.optimizer_stages import (
    Shapes,
    build_abstract_weights,
    flatten_with_paths,
    get_weight_shapes,
)
from lensjax.training.update_rules import call_optax
from lensjax.utils.arrays import get_default_float, use_standard_promotion
from lensjax.utils.series import extend_series
from lensjax.utils.types import PyTree
from lensjax.utils.validation import is_key

# Each scale has its own optimizer state. A scale of 0 isolates weight decay, the small ones
# expose an epsilon, and the large ones a clipping threshold.
_GRADIENT_SCALES = (0.0, 1e-6, 1e-3, 1.0, 1e3, 1e6)
_FACTORS_BY_UPDATE = (1.0, 23.0, -0.31, 0.043, -7.3, -2.1, 0.57)
_FACTORS_BY_LINK = (0.83, -1.9, 0.37, 2.9, -0.61, -0.23, 1.3, 0.47, -1.1, 0.71, -2.3)
_MAX_REDUCED_SIZE, _UPDATES_PER_CALL = 3, 2**10
SHORT_PROBE_LENGTH = 8


class _ProbeConfig(NamedTuple):
    optimizer: optax.GradientTransformation
    shapes: Shapes
    scales: tuple[float, ...]


class _ProbeState(NamedTuple):
    """Each array has a leading scale axis. `totals` sums the size of each link's steps."""

    opt_state: PyTree
    totals: dict[str, Array]


class OptimizerProbe:
    """Runs an optimizer from the counters and hyperparameters of one member of `state`."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        architecture: Architecture,
        state: PyTree,
        member_index: int,
    ) -> None:
        leaves = flatten_with_paths(state)
        self._scalars = {
            path: np.asarray(leaf)[member_index]
            for path, leaf in leaves.items()
            if leaf.ndim == 1 and not is_key(leaf)
        }
        shapes = get_weight_shapes(architecture)
        self._full_config = _ProbeConfig(optimizer, shapes, (1.0,))
        reduced_shapes = _reduce_shapes(optimizer, shapes, tuple(leaves))
        self._config = _ProbeConfig(optimizer, reduced_shapes, _GRADIENT_SCALES)
        self._state = _init_probe(self._config, self._scalars)
        self._step_sizes = np.empty((len(_GRADIENT_SCALES), 0), get_default_float())

    def measure_updates(self, update_count: int) -> np.ndarray:
        """Return the size of each step as `[update, scale]`. Each update is computed once."""
        while (start := self._step_sizes.shape[1]) < update_count:
            count = min(update_count - start, _UPDATES_PER_CALL)
            state, sizes = _advance_probe(self._config, self._state, start, count)
            step_sizes = extend_series(self._step_sizes, np.asarray(sizes)[:, :count])
            self._state, self._step_sizes = state, step_sizes
        return self._step_sizes[:, :update_count].T

    def measure_links(self, update_count: int) -> np.ndarray:
        """Return the total size of the first few steps of every link, at the network's shapes."""
        state = _init_probe(self._full_config, self._scalars)
        count = min(update_count, SHORT_PROBE_LENGTH)
        totals = _advance_probe(self._full_config, state, 0, count)[0].totals
        return np.concatenate([[], *(np.asarray(x).ravel() for x in totals.values())], dtype="f4")


@functools.lru_cache(maxsize=8)
def _reduce_shapes(
    optimizer: optax.GradientTransformation, shapes: Shapes, state_paths: tuple[str, ...]
) -> Shapes:
    """Return small shapes, unless the optimizer depends on the real ones."""
    reduced = frozendict(
        {key: tuple(min(n, _MAX_REDUCED_SIZE) for n in shape) for key, shape in shapes.items()}
    )

    def take_step(weights: PyTree) -> PyTree:
        value = jnp.ones((), get_default_float())
        return call_optax(optimizer, weights, optimizer.init(weights), weights, value=value)

    with contextlib.suppress(Exception), use_standard_promotion():
        steps, state = jax.eval_shape(take_step, build_abstract_weights(reduced))
        has_same_state = tuple(flatten_with_paths(state)) == state_paths
        if has_same_state and all(steps[key].shape == shape for key, shape in reduced.items()):
            return reduced
    return shapes


def _build_pattern(shapes: Shapes, offset: int) -> dict[str, Array]:
    factors = jnp.asarray(_FACTORS_BY_LINK, get_default_float())
    return {
        key: factors[(jnp.arange(math.prod(shape)) + index + offset) % len(factors)].reshape(shape)
        for index, (key, shape) in enumerate(sorted(shapes.items()))
    }


@jax.jit(static_argnums=0)
def _init_probe(config: _ProbeConfig, scalars: dict[str, Array]) -> _ProbeState:
    weights = _build_pattern(config.shapes, 1)
    with use_standard_promotion():
        state = config.optimizer.init(weights)
    leaves = [scalars.get(path, leaf) for path, leaf in flatten_with_paths(state).items()]
    state = jax.tree.unflatten(jax.tree.structure(state), leaves)
    return jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(config.scales), *jnp.shape(x))),
        _ProbeState(state, jax.tree.map(jnp.zeros_like, weights)),
    )


@jax.jit(static_argnums=0)
def _advance_probe(
    config: _ProbeConfig, states: _ProbeState, start: int, count: int
) -> tuple[_ProbeState, Array]:
    """The weights stay fixed, so that rounding errors do not accumulate in them."""
    pattern, weights = _build_pattern(config.shapes, 0), _build_pattern(config.shapes, 1)
    factors = jnp.asarray(_FACTORS_BY_UPDATE, get_default_float())

    def run_scale(state: _ProbeState, scale: Array) -> tuple[_ProbeState, Array]:
        def run_update(index: Array, loop: tuple[_ProbeState, Array]) -> tuple[_ProbeState, Array]:
            (opt_state, totals), sizes = loop
            factor = scale * factors[(start + index) % len(factors)]
            grads = jax.tree.map(lambda x: factor * x, pattern)
            steps, opt_state = call_optax(
                config.optimizer, grads, opt_state, weights, value=jnp.abs(factor)
            )
            # The size depends on the direction, but terms of opposite signs do not cancel.
            link_sizes = jax.tree.map(lambda s, x: jnp.abs(s) + s * x / 4, steps, pattern)
            size = sum(x.sum() for x in link_sizes.values())
            totals = jax.tree.map(jnp.add, totals, link_sizes)
            return _ProbeState(opt_state, totals), sizes.at[index].set(size)

        sizes = jnp.zeros(_UPDATES_PER_CALL, get_default_float())
        return jax.lax.fori_loop(0, count, run_update, (state, sizes))

    with use_standard_promotion(), jax.default_matmul_precision("highest"):
        return jax.vmap(run_scale)(states, jnp.asarray(config.scales, get_default_float()))
