"""Detection of a `Batch` whose times or inputs were replaced while it kept its `DatasetSpec`."""

import jax.numpy as jnp
from jax import Array

from lensjax.engine.block_settings import BlockSettings
from lensjax.engine.packed_batch import PackedBatch, pack_batch
from lensjax.engine.plan import ExecutionPlan, Strategy
from lensjax.examples.batch import Batch
from lensjax.examples.example_set import Examples
from lensjax.examples.storage import to_dense


def poison_if_stale(
    plan: ExecutionPlan, settings: BlockSettings, examples: Examples | Batch
) -> BlockSettings:
    """Make the errors NaN if `examples` contradict the plan. Being traced, they cannot raise."""
    if isinstance(examples, Examples):
        return settings
    factor = jnp.where(_fits_plan(plan, pack_batch(plan, examples)), 1, jnp.nan)
    losses = {i: x._replace(error_scale=x.error_scale * factor) for i, x in settings.losses.items()}
    return settings._replace(losses=losses)


def _fits_plan(plan: ExecutionPlan, batch: PackedBatch) -> Array:
    max_ticks = plan.architecture.max_ticks
    events = jnp.arange(batch.max_ticks.shape[1], dtype=jnp.int32)[None]
    is_event = events < batch.event_counts[:, None]
    ticks = jnp.where(is_event, batch.max_ticks.clip(1, max_ticks), 0)
    conditions = [ticks.sum(1).clip(max=max_ticks) <= plan.tick_count]
    if plan.strategy is Strategy.TICK_PARALLEL:
        conditions.append(ticks <= 1)
    if plan.strategy is Strategy.BOLTZMANN:
        inputs = (to_dense(x) for i, x in batch.inputs.items() if plan.blocks[i].is_constant)
        conditions += [~(jnp.isnan(x).any(-1) & is_event) for x in inputs]
    return jnp.stack([condition.all() for condition in conditions]).all()
