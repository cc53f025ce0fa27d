"""The microbatch runner, through which `loss`, `train`, `evaluate` and `write_outputs` all go."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lensjax.engine import recording
from lensjax.engine.batch_context import BatchContext, build_batch_context
from lensjax.engine.block_settings import BlockSettings
from lensjax.engine.boltzmann import unroll_phases
from lensjax.engine.bptt import unroll_with_bptt
from lensjax.engine.carry import Carry, build_carry
from lensjax.engine.losses import compute_objective
from lensjax.engine.net_input import NetInputParams, precompute_net_inputs
from lensjax.engine.packed_batch import PackedBatch
from lensjax.engine.parameter_layout import PackedParams
from lensjax.engine.plan import ExecutionPlan, Strategy
from lensjax.engine.polarity_tracking import compute_polarity_sums
from lensjax.engine.recording import Recording, Scores
from lensjax.engine.stepwise import GroupStates, get_group_states
from lensjax.engine.tick_parallel import unroll_in_parallel
from lensjax.engine.unroll import UnrollOutput, unroll_events
from lensjax.utils.arrays import get_array_module
from lensjax.utils.control_flow import select_rows
from lensjax.utils.derivatives import forbid_second_derivative
from lensjax.utils.types import AnyArray

BLANK_INDEX = -1
# A running float32 sum over more microbatches than this accumulates too much rounding error.
MAX_PLAIN_SUM_LENGTH = 128
_SECOND_DERIVATIVE_MESSAGE = (
    "Second derivatives, and gradients through training, require a feed-forward network that runs "
    "one tick, resets every group, and has no COPY type, KOHONEN map or `lens_compatible` "
    "integrator. For this network, use finite differences of the gradient, or compare values "
    "with `jax.vmap`."
)


class MicrobatchOutput(NamedTuple):
    """The results of a microbatch. In training, only `objective` is differentiated.

    Attributes:
        objective: The scalar that training minimizes.
        scores: Each example's scores.
        group_errors: Each example's error by group. Empty in training.
        group_states: The final states. Empty in training, and if every group is reset.
        polarity_sums: `[2, unit]`, or None if the plan observes no polarity.
        recording: None if the plan records nothing.
    """

    objective: Array
    scores: Scores
    group_errors: dict[str, Array]
    group_states: GroupStates
    polarity_sums: Array | None
    recording: Recording | None


def run_microbatch(
    plan: ExecutionPlan,
    params: PackedParams,
    settings: BlockSettings,
    batch: PackedBatch,
    keys: Array | None,
    carry: Carry,
) -> tuple[Carry, MicrobatchOutput]:
    """Run `plan.microbatch_size` examples, and return the carry for the next ones."""
    params, settings, batch = guard_second_derivative(plan, (params, settings, batch))
    context = build_batch_context(plan, settings, params, batch, keys, carry)
    objective, output = _unroll(plan, precompute_net_inputs(plan, context, params.weights), context)
    if plan.is_training and not plan.is_twice_differentiable:  # This only saves tracing.
        context, output = jax.lax.stop_gradient((context, output))
    _, point, polarity_point = plan.record_spec
    group_errors = {} if plan.is_training else recording.compute_group_errors(plan, context, output)
    group_states = {}
    if plan.architecture.has_carry:  # A blank example leaves the carry unchanged.
        next_carry = build_carry(plan, output.final_states, output.history)
        carry = jax.lax.stop_gradient(select_rows(batch.event_counts[0] > 0, next_carry, carry))
        if not plan.is_training:
            group_states = get_group_states(plan, context, output.final_states, output.last_event)
    return carry, MicrobatchOutput(
        objective=objective,
        scores=recording.compute_scores(plan, context, output),
        group_errors=group_errors,
        group_states=group_states,
        polarity_sums=(
            compute_polarity_sums(plan, context, output, polarity_point) if polarity_point else None
        ),
        recording=recording.build_recording(plan, context, output, point) if point else None,
    )


def guard_second_derivative[T](plan: ExecutionPlan, inputs: T) -> T:
    """Return `inputs`. A second derivative by them raises `ValueError` unless it would be right."""
    if plan.is_twice_differentiable:
        return inputs
    return forbid_second_derivative(inputs, _SECOND_DERIVATIVE_MESSAGE)


def _unroll(
    plan: ExecutionPlan, params: NetInputParams, context: BatchContext
) -> tuple[Array, UnrollOutput]:
    match plan.strategy:
        case Strategy.BOLTZMANN:
            return unroll_phases(plan, params, context)
        case Strategy.BPTT:
            return unroll_with_bptt(plan, params, context)
        case Strategy.TICK_PARALLEL:
            output = unroll_in_parallel(plan, params, context)
        case Strategy.SINGLE_TICK:
            output, _ = unroll_events(plan, params, context, store_residuals=False)
    return compute_objective(plan, context, output.loss_terms), output


def list_indices(example_count: AnyArray | int, row_count: int) -> AnyArray:
    """Return the indices of `example_count` examples, padded to `row_count` with `BLANK_INDEX`."""
    xp = get_array_module(example_count)
    rows = xp.arange(row_count, dtype=xp.int32)
    return xp.where(rows < example_count, rows, BLANK_INDEX)


def split_microbatches[T: AnyArray](indices: T, microbatch_size: int) -> T:
    """Reshape the last axis to `[microbatch, example]`, padded with `BLANK_INDEX`."""
    padding = [(0, 0)] * (indices.ndim - 1) + [(0, -indices.shape[-1] % microbatch_size)]
    padded = get_array_module(indices).pad(indices, padding, constant_values=BLANK_INDEX)
    shape = *indices.shape[:-1], padded.shape[-1] // microbatch_size, microbatch_size
    return padded.astype("int32").reshape(shape)


def scan_microbatches[State, Input, Output](
    step_fn: Callable[[State, Input], tuple[State, Output]], state: State, microbatches: Input
) -> tuple[State, Output]:
    """Like `jax.lax.scan`, without a loop for one microbatch.

    A backward pass through the loop recomputes each microbatch, which bounds its memory.
    `optax.microbatch` also accumulates gradients, but threads no state through the microbatches.
    """
    if len(jax.tree.leaves(microbatches)[0]) > 1:
        return jax.lax.scan(jax.checkpoint(step_fn, prevent_cse=False), state, microbatches)
    state, output = step_fn(state, jax.tree.map(lambda leaf: leaf[0], microbatches))
    return state, jax.tree.map(lambda leaf: leaf[None], output)


def derive_example_keys(
    plan: ExecutionPlan, key: Array | None, stream: AnyArray, positions: AnyArray
) -> Array | None:
    """Return a key for each position in the batch, so that microbatching does not change noise."""
    if key is None or not plan.architecture.reads_key:
        return None
    stream_key = jax.random.fold_in(key, stream)
    return jax.vmap(jax.random.fold_in, (None, 0))(stream_key, jnp.asarray(positions))
