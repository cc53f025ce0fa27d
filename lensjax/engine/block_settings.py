"""A model's settings, lesions and links in the block layout of an `ExecutionPlan`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.engine.blocks import GroupBlock
from lensjax.engine.parameter_layout import PackedMatrices, PackedParams
from lensjax.engine.plan import ExecutionPlan
from lensjax.network.model import Model, Params
from lensjax.network.settings import SettingsResolver
from lensjax.outputs.state import GroupState
from lensjax.utils.arrays import cast_float_leaves, get_array_module

_STATE_SETTINGS = (
    *("gain", "ternary_shift", "clamp_strength"),
    *("noise_range", "neighborhood", "init_output"),
)


class LossSettings(NamedTuple):
    """One block's settings for errors and costs, each a scalar or `[1, unit]`."""

    error_scale: Array
    target_radius: Array
    zero_error_radius: Array
    output_cost_scale: Array
    output_cost_peak: Array


class NetworkSettings(NamedTuple):
    output_cost_strength: Array
    pseudo_example_freq: Array
    init_gain: Array
    final_gain: Array
    anneal_time: Array


class BlockSettings(NamedTuple):
    """The values in force. The dicts are keyed by block index.

    Attributes:
        states: The settings that each block's output types read, and its lesion mask.
        losses: For each block with an error or a cost.
        criteria: The group criterion of each dynamic block.
        is_annealed: In a Boltzmann machine, which units follow the annealing schedule.
        links: Which links exist, in the parameter layout.
    """

    states: tuple[GroupState, ...]
    losses: dict[int, LossSettings]
    criteria: dict[int, Array]
    is_annealed: dict[int, Array]
    network: NetworkSettings
    links: PackedMatrices

    def get_init_output(self, block_index: int) -> Array:
        return jnp.asarray(self.states[block_index].init_output)


def pack_model(plan: ExecutionPlan, model: Model) -> tuple[PackedParams, BlockSettings]:
    links = plan.layout.pack_matrices(model.links)
    return pack_params(plan, model.params, links), resolve_block_settings(plan, model, links)


def pack_params(plan: ExecutionPlan, params: Params, links: PackedMatrices) -> PackedParams:
    """Return `params` in the plan's layout, with 0 where the packed `links` are absent."""
    params = cast_float_leaves(params)
    packed, xp = plan.layout.pack(params), get_array_module(params, links)
    weights = (xp.where(mask, w, 0) for mask, w in zip(links, packed.weights, strict=True))
    return packed._replace(weights=tuple(weights))


def resolve_block_settings(
    plan: ExecutionPlan, model: Model, links: PackedMatrices
) -> BlockSettings:
    architecture, settings = plan.architecture, cast_float_leaves(model.settings)
    resolver = SettingsResolver(architecture, settings)

    def get_scope_indices(block: GroupBlock) -> int | np.ndarray:
        indices = [architecture.scope_indices[group.name] for group in block.groups]
        sizes = [group.size for group in block.groups]
        return indices[0] if len(indices) == 1 else np.repeat(indices, sizes)

    def resolve(block: GroupBlock, name: str) -> Array:
        values = jnp.asarray(resolver.gather(name, get_scope_indices(block)))
        return values[None] if values.ndim else values

    def build_state(block: GroupBlock) -> GroupState:
        spec, alive = block.spec, None
        if model.alive.keys() & block.slices.keys():
            masks = [model.alive.get(g.name, jnp.ones(g.size, bool)) for g in block.groups]
            alive = jnp.concatenate(masks)[None]
        custom_names = [name for stage in spec.output_types for name in stage.settings]
        return GroupState(
            dt=resolve(block, "dt_scale") / architecture.ticks_per_interval,
            min_output=resolve(block, "min_output") if spec.has_min else None,
            max_output=resolve(block, "max_output") if spec.has_max else None,
            extras={name: resolve(block, name) for name in custom_names},
            noise=spec.noise,
            num_columns=spec.num_columns,
            periodic_boundary=spec.periodic_boundary,
        ).replace_unchecked(alive=alive, **{name: resolve(block, name) for name in _STATE_SETTINGS})

    def find_annealed_units(block: GroupBlock) -> Array:
        has_unit_gains = ("gain", block.spec.name) in settings.get_array_scopes(architecture)
        if has_unit_gains or block.spec.has("ADAPTIVE_GAIN"):
            return jnp.bool_(False)
        inherits_gain = jnp.isnan(settings.table["gain"][get_scope_indices(block)])
        return inherits_gain[None] if inherits_gain.ndim else inherits_gain

    criterion_name = "train_group_crit" if plan.is_training else "test_group_crit"
    dynamic_blocks = plan.dynamic_blocks.items()
    return BlockSettings(
        states=tuple(map(build_state, plan.blocks)),
        losses={
            index: LossSettings(*(resolve(block, name) for name in LossSettings._fields))
            for index, block in dynamic_blocks
            if block.spec.cost_types
        },
        criteria={index: resolve(block, criterion_name) for index, block in dynamic_blocks},
        is_annealed={
            index: find_annealed_units(block)
            for index, block in dynamic_blocks
            if architecture.type.has_phases
        },
        network=NetworkSettings(*(jnp.asarray(resolver.get(n)) for n in NetworkSettings._fields)),
        links=links,
    )
