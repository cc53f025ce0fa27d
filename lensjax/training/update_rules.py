"""One interface to LENS's optimizers and to any other optax transformation."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array

from lensjax.engine.parameter_layout import PackedOptimized, ParameterLayout
from lensjax.optimizers import (
    Algorithm,
    LensOptimizer,
    LensOptimizerState,
    LinkSettings,
    compute_steps,
    mask_untrainable,
)
from lensjax.utils.arrays import use_standard_promotion
from lensjax.utils.types import PyTree

type PackedLinkSettings = tuple[tuple[LinkSettings, ...], dict[str, LinkSettings]]


@dataclass(frozen=True)
class LensUpdateRule:
    """Works on packed arrays. Hyperparameters are in the state, so a change compiles nothing."""

    algorithm: Algorithm

    def pack_state(self, layout: ParameterLayout, state: LensOptimizerState) -> LensOptimizerState:
        return state._replace(
            last_step=layout.pack_optimized(state.last_step),
            link_rates=layout.pack_optimized(state.link_rates),
        )

    def unpack_state(
        self, layout: ParameterLayout, state: LensOptimizerState
    ) -> LensOptimizerState:
        return state._replace(
            last_step=layout.unpack_optimized(state.last_step),
            link_rates=layout.unpack_optimized(state.link_rates),
        )

    def compute_steps(
        self,
        layout: ParameterLayout,
        grads: PackedOptimized,
        state: LensOptimizerState,
        params: PackedOptimized,
        links: PackedLinkSettings,
        objective: Array,
    ) -> tuple[PackedOptimized, LensOptimizerState]:
        return compute_steps(self.algorithm, grads, state, params, links)


@dataclass(frozen=True)
class OptaxUpdateRule:
    """Passes the optimizer one matrix for each projection, as a custom loop would."""

    optimizer: optax.GradientTransformation

    def pack_state(self, layout: ParameterLayout, state: PyTree) -> PyTree:
        return state

    def unpack_state(self, layout: ParameterLayout, state: PyTree) -> PyTree:
        return state

    def compute_steps(
        self,
        layout: ParameterLayout,
        grads: PackedOptimized,
        state: PyTree,
        params: PackedOptimized,
        links: PackedLinkSettings,
        objective: Array,
    ) -> tuple[PackedOptimized, PyTree]:
        grads = jax.tree.map(mask_untrainable, grads, links)
        extra_args: dict[str, PyTree] = {"value": objective}
        if find_lens_optimized_keys(state):
            link_arrays = jax.tree.map(_broadcast_settings, params, links)
            fields = jax.tree.transpose(
                jax.tree.structure(params), jax.tree.structure(LinkSettings()), link_arrays
            )
            extra_args["links"] = jax.tree.map(LinkSettings, *map(layout.unpack_optimized, fields))
        named_grads, named_params = layout.unpack_optimized(grads), layout.unpack_optimized(params)
        steps, state = call_optax(self.optimizer, named_grads, state, named_params, **extra_args)
        return layout.pack_optimized(steps), state


type UpdateRule = LensUpdateRule | OptaxUpdateRule


def build_update_rule(optimizer: optax.GradientTransformation) -> UpdateRule:
    if isinstance(optimizer, LensOptimizer):
        return LensUpdateRule(optimizer.algorithm)
    return OptaxUpdateRule(optimizer)


def call_optax(
    optimizer: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    **extra_args: PyTree,
) -> tuple[PyTree, PyTree]:
    with use_standard_promotion():
        return optax.with_extra_args_support(optimizer).update(grads, state, params, **extra_args)


def find_lens_optimized_keys(state: PyTree) -> set[str]:
    """Return the projections that a LENS optimizer updates. Only those read `LinkSettings`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, LensOptimizerState))
    last_steps = (node.last_step for node in nodes if isinstance(node, LensOptimizerState))
    return {
        path[0].key for tree in last_steps for path, _ in jax.tree.leaves_with_path(tree) if path
    }


def _broadcast_settings(weights: Array, link: LinkSettings) -> LinkSettings:
    return LinkSettings(*(jnp.broadcast_to(values, weights.shape) for values in link))
