"""A test pass: totals, each example's scores, polarity and recorded signals."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from lensjax.engine.block_settings import pack_model
from lensjax.engine.carry import Carry, init_carry
from lensjax.engine.compilation import compile_for_ensemble
from lensjax.engine.ensemble_layout import EnsembleLayout, build_ensemble_layout
from lensjax.engine.packed_batch import pack_batch
from lensjax.engine.plan import ExecutionPlan, RecordSpec
from lensjax.engine.planner import build_execution_plan
from lensjax.engine.polarity_tracking import pack_polarity, unpack_polarity
from lensjax.engine.recording import NO_TICK, Recording, Scores
from lensjax.engine.runner import (
    BLANK_INDEX,
    derive_example_keys,
    list_indices,
    run_microbatch,
    scan_microbatches,
    split_microbatches,
)
from lensjax.engine.stepwise import GroupStates, init_group_states, restore_carry
from lensjax.examples.example_set import Examples
from lensjax.examples.padding import pad_examples, round_up_to_bucket
from lensjax.network.architecture import LEARNING_RULE_TYPES
from lensjax.network.model import Model, validate_distinct_members
from lensjax.network.trainable import detach_frozen_params
from lensjax.polarity import Polarity, PolarityAccumulator
from lensjax.training.network_state import NetworkState, validate_network_state
from lensjax.training.result import Result
from lensjax.training.run import Run, get_model
from lensjax.training.validation import validate_examples, validate_noise_key
from lensjax.utils.arrays import cast_float_leaves, to_host
from lensjax.utils.control_flow import select_rows
from lensjax.utils.types import AnyArray, Names, RecordPoint, Signal
from lensjax.utils.validation import is_traced, match_option, select_names, validate_names

type RecordRequest = Names | Mapping[str, Names]


class _SharedInputs(NamedTuple):
    examples: Examples
    indices: AnyArray  # [microbatch, example]
    key: Array | None


class _ExampleResults(NamedTuple):
    """Every leaf has a leading example axis."""

    scores: Scores
    group_errors: dict[str, Array]
    recording: Recording


class _TestPass(NamedTuple):
    totals: Scores
    examples: _ExampleResults
    polarity: Polarity | None
    final_states: GroupStates


def evaluate(
    model: Model | Run,
    examples: Examples,
    *,
    record: RecordRequest = (),
    at: str = "example",
    polarity: str | None = "example",
    key: Array | None = None,
    initial_state: NetworkState | None = None,
    mesh: Mesh | None = None,
) -> Result:
    """Run each example once, in order, without learning. This works under `jit` and `vmap`.

    Errors, recorded signals and polarity can be differentiated with `jax.grad`, by the rules of
    `loss`: the network type's truncation applies, and frozen and absent links get 0.

    Args:
        model: A model, an ensemble or a run.
        examples: The set to test.
        record: The groups whose outputs to keep, or a dict of groups by signal: "outputs",
            "inputs", "targets", "external_inputs", "output_derivs" or "input_derivs".
        at: When to record: at the end of each "example" or "event", or on every "tick".
        polarity: When to observe polarity, with the same options, or None.
        key: A PRNG key, which is required if a group has noise.
        initial_state: The state in which the groups that are not reset start the first example,
            with a batch size of 1, such as an earlier result's `final_state`.
        mesh: The devices over which to distribute an ensemble.

    Returns:
        A `Result` with scalar totals, `[example]` scores, and recorded signals as
        `[example, unit]`, `[example, event, unit]` or `[example, tick, unit]`. An ensemble adds a
        leading member axis.

    Examples:
        >>> network = lj.Network([lj.Group("output", 1, "OUTPUT SUM_SQUARED")], rand_range=0)
        >>> examples = lj.Examples.from_arrays(targets={"output": [[0], [1]]})
        >>> result = lj.evaluate(network.init(jax.random.key(0)), examples, record=["output"])
        >>> float(result.error), result.outputs["output"].tolist()
        (0.5, [[0.5], [0.5]])
    """
    model, point = get_model(model), match_option("value of `at`", at, RecordPoint)
    record_spec = _build_record_spec(model, record, point, parse_polarity_point(polarity))
    validate_examples(model, examples)
    key = validate_noise_key(model.architecture, key)
    initial_states = _validate_initial_state(model, initial_state)
    if key is not None:
        validate_distinct_members(model)
    is_concrete = not is_traced((model, examples, key, initial_states))
    # Padding lets sets of similar size share a program. A transformed call has its own anyway.
    stored_examples = pad_examples(examples) if is_concrete else examples.strip_metadata()
    row_count = round_up_to_bucket(len(examples)) if is_concrete else len(examples)
    plan = build_execution_plan(model, examples, row_count, record_spec, is_training=False)
    indices = split_microbatches(list_indices(len(examples), row_count), plan.microbatch_size)
    shared = _SharedInputs(stored_examples, indices, key)
    layout = build_ensemble_layout(plan, model.members, mesh, allow_threads=is_concrete)
    test_pass = compile_for_ensemble(_run_test_pass, plan, layout)(
        shared, (model.replace(swept={}), initial_states)
    )
    if indices.size > len(examples):
        rows = (slice(None),) * np.ndim(model.seed) + (slice(len(examples)),)
        trimmed = jax.tree.map(lambda leaf: to_host(leaf)[rows], test_pass.examples)
        test_pass = test_pass._replace(examples=trimmed)
    if is_concrete and (model.members is not None or indices.size > len(examples)):
        test_pass = jax.device_put(test_pass)
    return _build_result(model, examples, point, test_pass)


def parse_polarity_point(polarity: str | bool | None) -> RecordPoint | None:
    if polarity is None or isinstance(polarity, bool):
        return RecordPoint.EXAMPLE if polarity else None
    return match_option("value of `polarity`", polarity, RecordPoint)


class ExampleTicks(NamedTuple):
    """The ticks that one example ran. The signals are `[tick, unit]`."""

    events: np.ndarray
    in_grace_period: np.ndarray
    signals: dict[Signal, dict[str, np.ndarray]]


def iterate_tick_records(
    model: Model, examples: Examples, record: RecordRequest, key: Array | None
) -> Iterator[ExampleTicks]:
    """Validate now, then lazily run the test pass of `evaluate`, one microbatch at a time."""
    record_spec = _build_record_spec(model, record, RecordPoint.TICK, None)
    validate_examples(model, examples)
    plan = build_execution_plan(model, examples, len(examples), record_spec, is_training=False)
    key = validate_noise_key(model.architecture, key)
    run_test_pass = compile_for_ensemble(_run_test_pass, plan, EnsembleLayout())

    def generate_records() -> Iterator[ExampleTicks]:
        states: GroupStates = {}
        device_examples = jax.device_put(examples.strip_metadata())
        for indices in split_microbatches(np.arange(len(examples)), plan.microbatch_size):
            shared = _SharedInputs(device_examples, indices[None], key)
            test_pass = run_test_pass(shared, (model, states))
            states, recording = test_pass.final_states, jax.device_get(test_pass.examples.recording)
            for row in np.flatnonzero(indices != BLANK_INDEX):
                ticks = row, recording.events[row] != NO_TICK
                yield ExampleTicks(*jax.tree.map(lambda x, ticks=ticks: x[ticks], recording))

    return generate_records()


def _validate_initial_state(model: Model, state: NetworkState | None) -> GroupStates:
    if state is None:
        return {}
    validate_network_state("initial_state", state, model.architecture)
    if not model.architecture.has_carry:
        raise ValueError(
            "`initial_state` would have no effect, because every group is reset on each example. "
            "Give a group the type -RESET_ON_EXAMPLE, or use lj.run_tick."
        )
    shape, expected_shape = (
        next(iter(state.outputs.values())).shape[:-1],
        (*np.shape(model.seed), 1),
    )
    if shape != expected_shape:
        raise ValueError(
            f"`initial_state` must have a batch size of 1, because examples run one after another: "
            f"expected leading axes {expected_shape}, got {shape}."
        )
    return cast_float_leaves(state.groups)


def _build_record_spec(
    model: Model,
    record: RecordRequest,
    point: RecordPoint,
    polarity_point: RecordPoint | None,
) -> RecordSpec:
    groups_by_signal = record if isinstance(record, Mapping) else {Signal.OUTPUTS: record}
    validate_names("signal", groups_by_signal, list(Signal))
    signals = tuple(
        (Signal(signal), name)
        for signal, names in groups_by_signal.items()
        for name in select_names("group", names, model.architecture.groups_by_name)
    )
    if model.architecture.type.has_phases and any(signal.is_derivative for signal, _ in signals):
        raise ValueError("A Boltzmann machine has no derivatives of outputs or inputs to record.")
    return RecordSpec(signals, point, polarity_point)


def _run_test_pass(
    plan: ExecutionPlan, shared: _SharedInputs, member: tuple[Model, GroupStates]
) -> _TestPass:
    def reject_derivative(*args: object) -> NoReturn:
        raise ValueError(
            "`evaluate` has no derivative for a BOLTZMANN network, a KOHONEN map or derivative "
            "noise, whose learning signals are not gradients of their outputs. Use lj.loss, or "
            "differentiate a copy from lj.transfer_state without those groups."
        )

    architecture = plan.architecture
    has_learning_rule = any(group.has(*LEARNING_RULE_TYPES) for group in architecture.groups)
    if not (architecture.type.has_phases or has_learning_rule):
        return _scan_examples(plan, shared, *member)
    run = jax.custom_vjp(lambda shared, member: _scan_examples(plan, shared, *member))
    run.defvjp(lambda *args: (run(*args), None), reject_derivative)
    return run(shared, member)


class _ScanState(NamedTuple):
    carry: Carry
    accumulator: PolarityAccumulator | None
    final_states: GroupStates


def _scan_examples(
    plan: ExecutionPlan, shared: _SharedInputs, model: Model, initial_states: GroupStates
) -> _TestPass:
    params, settings = pack_model(plan, detach_frozen_params(model))

    def test_microbatch(state: _ScanState, indices: Array) -> tuple[_ScanState, _ExampleResults]:
        carry, accumulator, final_states = state
        batch = pack_batch(plan, shared.examples.batch(indices))
        keys = derive_example_keys(plan, shared.key, model.seed, indices)
        carry, output = run_microbatch(plan, params, settings, batch, keys, carry)
        assert output.recording is not None
        if accumulator is not None and output.polarity_sums is not None:
            accumulator = accumulator.add(output.polarity_sums)
        final_states = select_rows(indices != BLANK_INDEX, output.group_states, final_states)
        recording = output.recording
        if plan.record_spec.point is RecordPoint.EXAMPLE:
            recording = jax.tree.map(lambda leaf: leaf[:, 0], recording)
        results = _ExampleResults(output.scores, output.group_errors, recording)
        return _ScanState(carry, accumulator, final_states), results

    carry = init_carry(plan, settings)
    state = _ScanState(
        carry=restore_carry(carry, initial_states) if initial_states else carry,
        accumulator=pack_polarity(model, None) if plan.record_spec.polarity_point else None,
        final_states=init_group_states(plan, settings, 1) if carry.states else {},
    )
    state, results = scan_microbatches(test_microbatch, state, jax.numpy.asarray(shared.indices))
    results = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), results)
    return _TestPass(
        totals=Scores(*(scores.sum() for scores in results.scores)),
        examples=results,
        polarity=None if state.accumulator is None else unpack_polarity(model, state.accumulator),
        final_states=state.final_states,
    )


def _build_result(
    model: Model, examples: Examples, point: RecordPoint, test_pass: _TestPass
) -> Result:
    totals, (scores, group_errors, recording) = test_pass.totals, test_pass.examples
    final_state, tick = None, np.zeros(np.shape(model.seed), np.int32)
    if test_pass.final_states:
        final_state = NetworkState(test_pass.final_states, tick, model.architecture)
    return Result(
        error=totals.error,
        cost=totals.cost,
        correct=totals.correct,
        ticks=totals.ticks,
        example_error=scores.error,
        example_cost=scores.cost,
        example_correct=scores.correct,
        example_ticks=scores.ticks,
        group_error=group_errors,
        outputs=recording.signals[Signal.OUTPUTS],
        inputs=recording.signals[Signal.INPUTS],
        targets=recording.signals[Signal.TARGETS],
        external_inputs=recording.signals[Signal.EXTERNAL_INPUTS],
        output_derivs=recording.signals[Signal.OUTPUT_DERIVS],
        input_derivs=recording.signals[Signal.INPUT_DERIVS],
        events=recording.events,
        polarity=test_pass.polarity,
        final_state=final_state,
        seed=model.seed,
        swept=model.swept,
        label_index=examples.label_index,
        labels=examples.labels,
        at=point,
        is_ensemble=model.members is not None,
        architecture=model.architecture,
    )
