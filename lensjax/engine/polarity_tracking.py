"""The polarity of a running network.

Compiled code keeps one accumulator for the units of all bounded groups, because each accumulator
adds several kernels to compile and to run.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.engine.batch_context import BatchContext
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.recording import sample_channels
from lensjax.engine.unroll import UnrollOutput
from lensjax.network.architecture import Architecture
from lensjax.network.model import Model
from lensjax.network.settings import SettingsResolver
from lensjax.polarity import Polarity, PolarityAccumulator, sum_polarity
from lensjax.utils.arrays import compute_slices, get_array_module, get_default_float
from lensjax.utils.types import RecordPoint


def get_bounded_sizes(architecture: Architecture) -> dict[str, int]:
    return {group.name: group.size for group in architecture.groups if group.is_bounded}


def compute_polarity_sums(
    plan: ExecutionPlan, context: BatchContext, output: UnrollOutput, point: RecordPoint
) -> Array:
    """Return a microbatch's summed polarity and observation count, as `[2, unit]`."""
    samples = sample_channels(plan, context, output, plan.polarity_channels, point)
    is_observed, sums = (samples.events >= 0)[..., None], {}
    for (_, index), y in samples.values.items():
        state = context.settings.states[index]
        bounds = jnp.asarray(state.min_output), jnp.asarray(state.max_output)
        sums[index] = sum_polarity(y, *bounds, is_observed, state.alive)
    return jnp.concatenate(list(plan.split_by_group(sums).values()), -1)


def compute_group_means(architecture: Architecture, sums: Array) -> Array:
    """Return each bounded group's mean polarity."""
    sizes = list(get_bounded_sizes(architecture).values())
    is_in_group = np.eye(len(sizes), dtype=bool).repeat(sizes, 1)
    total, count = jnp.where(is_in_group[None], sums[:, None], 0).sum(-1)
    return total / count


def pack_polarity(model: Model, polarity: Polarity | None) -> PolarityAccumulator:
    """Concatenate the groups' accumulators. None gives an accumulator without observations."""
    if polarity is None:
        unit_count = sum(get_bounded_sizes(model.architecture).values())
        total = compensation = np.zeros((*np.shape(model.seed), 2, unit_count), get_default_float())
    else:
        xp, accumulators = get_array_module(polarity), polarity.accumulators
        total = xp.concatenate([accumulator.total for accumulator in accumulators], -1)
        compensation = xp.concatenate(
            [accumulator.compensation for accumulator in accumulators], -1
        )
    return PolarityAccumulator(
        min_output=None, max_output=None, alive=None, total=total, compensation=compensation
    )


def unpack_polarity(model: Model, packed: PolarityAccumulator) -> Polarity:
    architecture, sizes = model.architecture, get_bounded_sizes(model.architecture)
    resolver = SettingsResolver(architecture, model.settings)
    return Polarity(
        accumulators=tuple(
            PolarityAccumulator(
                min_output=resolver.get("min_output", name),
                max_output=resolver.get("max_output", name),
                alive=model.alive.get(name),
                total=packed.total[..., unit_slice],
                compensation=packed.compensation[..., unit_slice],
            )
            for name, unit_slice in compute_slices(sizes).items()
        ),
        groups=tuple(sizes),
        sizes=tuple(sizes.values()),
        unbounded_groups=tuple(name for name in architecture.groups_by_name if name not in sizes),
    )
