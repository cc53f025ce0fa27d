"""The training objective, for custom training loops."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from lensjax.engine.block_settings import pack_model
from lensjax.engine.carry import Carry, init_carry
from lensjax.engine.compilation import compile_for_ensemble
from lensjax.engine.ensemble_layout import EnsembleLayout
from lensjax.engine.packed_batch import pack_batch
from lensjax.engine.plan import ExecutionPlan, RecordSpec
from lensjax.engine.planner import build_execution_plan
from lensjax.engine.runner import (
    MAX_PLAIN_SUM_LENGTH,
    derive_example_keys,
    run_microbatch,
    scan_microbatches,
    split_microbatches,
)
from lensjax.engine.stale_spec import poison_if_stale
from lensjax.examples.batch import Batch
from lensjax.examples.example_set import Examples
from lensjax.network.model import Model
from lensjax.network.trainable import detach_frozen_params
from lensjax.training.validation import validate_examples, validate_noise_key, validate_single_model


def loss(model: Model, batch: Examples | Batch, *, key: Array | None = None) -> Array:
    """Compute the training objective, summed over `batch`.

    It is the sum over ticks and examples of `error + output_cost_strength * cost /
    ticks_per_interval`, divided by `ticks_per_interval` in a CONTINUOUS network. Its gradient is
    LENS's link derivatives, with 0 for frozen and absent links. A large batch runs in
    microbatches, so memory does not grow with it.

    Args:
        model: One model, not an ensemble.
        batch: An example set, or a `Batch`. Groups that are not reset between examples start the
            first one in their initial state.
        key: A PRNG key, which is required if a group has noise.

    Returns:
        A scalar array.

    Examples:
        >>> network = lj.Network([lj.Group("output", 1, "OUTPUT LINEAR")], rand_range=0)
        >>> model = network.init(jax.random.key(0))
        >>> batch = lj.Examples.from_arrays(targets={"output": [[3]]})
        >>> grads = jax.grad(lambda p: lj.loss(model.replace(params=p), batch))(model.params)
        >>> grads["weights"]["bias->output"].tolist()
        [[-6.0]]
    """
    validate_examples(
        validate_single_model(model, "loss"), batch, is_training=True, allow_batch=True
    )
    key = validate_noise_key(model.architecture, key)
    plan = build_execution_plan(model, batch, len(batch), RecordSpec(), is_training=True)
    compute = compile_for_ensemble(_compute_loss, plan, EnsembleLayout())
    return compute((batch.strip_metadata(), key), model)


def _compute_loss(
    plan: ExecutionPlan, shared: tuple[Examples | Batch, Array | None], model: Model
) -> Array:
    examples, key = shared
    params, settings = pack_model(plan, detach_frozen_params(model))
    settings = poison_if_stale(plan, settings, examples)

    def compute_objective(carry: Carry, indices: Array) -> tuple[Carry, Array]:
        batch = pack_batch(plan, examples.batch(indices))
        keys = derive_example_keys(plan, key, model.seed, indices)
        carry, output = run_microbatch(plan, params, settings, batch, keys, carry)
        return carry, output.objective

    def sum_objectives(carry: Carry, segment: Array) -> tuple[Carry, Array]:
        carry, objectives = scan_microbatches(compute_objective, carry, segment)
        return carry, objectives.sum()

    # With many microbatches, two nested loops keep the gradient's rounding error small.
    count = math.ceil(len(examples) / plan.microbatch_size)
    segment_length = count if count <= MAX_PLAIN_SUM_LENGTH else math.isqrt(count)
    indices = split_microbatches(np.arange(len(examples)), segment_length * plan.microbatch_size)
    segments = indices.reshape(-1, segment_length, plan.microbatch_size)
    _, objectives = scan_microbatches(
        sum_objectives, init_carry(plan, settings), jnp.asarray(segments)
    )
    return objectives.sum()
