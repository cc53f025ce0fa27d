"""Running a network one tick at a time, as pure functions."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from lensjax.engine.block_settings import pack_model
from lensjax.engine.compilation import compile_for_ensemble
from lensjax.engine.ensemble_layout import EnsembleLayout
from lensjax.engine.packed_batch import pack_batch
from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.planner import build_stepwise_plan
from lensjax.engine.runner import derive_example_keys, guard_second_derivative
from lensjax.engine.stepwise import advance_group_states, init_group_states
from lensjax.examples.batch import Batch
from lensjax.examples.storage import Patterns
from lensjax.network.model import Model
from lensjax.network.trainable import detach_frozen_params
from lensjax.training.network_state import NetworkState, validate_network_state
from lensjax.training.validation import validate_examples, validate_noise_key, validate_single_model
from lensjax.utils.arrays import to_default_float
from lensjax.utils.validation import validate_count


def init_network_state(model: Model, batch_size: int = 1) -> NetworkState:
    """Return the state in which a network starts an example.

    Args:
        model: One model. Map over an ensemble with `jax.vmap`.
        batch_size: The number of examples that run together.

    Returns:
        A `NetworkState` at tick 0, whose `outputs` are each group's `init_output`, as
        `[batch_size, unit]`.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 2)]).init(jax.random.key(0))
        >>> lj.init_network_state(model).outputs["hidden"].tolist()
        [[0.5, 0.5]]
    """
    plan = build_stepwise_plan(validate_single_model(model, "init_network_state").architecture)
    batch_size = validate_count("`batch_size`", batch_size)
    return compile_for_ensemble(_init_state, plan, EnsembleLayout(), batch_size)(None, model)


def run_tick(
    model: Model,
    state: NetworkState,
    inputs: Mapping[str, ArrayLike],
    *,
    targets: Mapping[str, ArrayLike] | None = None,
    key: Array | None = None,
) -> tuple[NetworkState, dict[str, Array]]:
    """Run one tick. This is a pure function, which works under `jit`, `scan`, `vmap` and `grad`.

    Repeated calls reproduce `evaluate` tick for tick, but no criterion or time limit ends them.
    In a BOLTZMANN network, each event starts from a new state.
    A derivative passes through every tick that it is taken over, whatever `backprop_ticks` is,
    and is 0 for frozen and absent links.

    Args:
        model: One model. Map over an ensemble with `jax.vmap`.
        state: The state before the tick.
        inputs: The external inputs of the INPUT groups, `[example, unit]`, with NaN if absent.
        targets: The targets of the OUTPUT groups, which only a `copy_connect` of targets reads.
        key: A PRNG key, which is required if a group has noise. Pass the same key on every tick:
            the noise also depends on `state.tick`.

    Returns:
        The state after the tick, and its `outputs`: `[example, unit]` by group.

    Examples:
        >>> groups = [lj.Group("input", 1, "INPUT"), lj.Group("total", 1, "LINEAR -BIASED")]
        >>> links = lj.connect(["input", "total"], "total", weights=[[1]])
        >>> model = lj.Network(groups, [links]).init(jax.random.key(0))
        >>> def step(state, x):
        ...     return lj.run_tick(model, state, {"input": x})
        >>> _, outputs = jax.lax.scan(step, lj.init_network_state(model), jnp.ones((3, 1, 1)))
        >>> outputs["total"].ravel().tolist()
        [1.0, 2.0, 3.0]
    """
    architecture = validate_single_model(model, "run_tick").architecture
    batch_size = validate_network_state("state", state, architecture).batch_size
    if member_shape := np.shape(state.tick):
        raise ValueError(
            f"`state` must be one model's, got leading axes {member_shape}. Map `run_tick` over "
            "an ensemble and its state with jax.vmap."
        )
    batch = Batch(
        input_patterns=_convert_patterns("inputs", inputs, batch_size),
        target_patterns=_convert_patterns("targets", targets or {}, batch_size),
        times=jnp.zeros((batch_size, 1, 3), np.float32),
        num_events=jnp.ones(batch_size, np.int32),
        frequency=jnp.ones(batch_size, np.float32),
    )
    validate_examples(model, batch, allow_batch=True)
    advance = compile_for_ensemble(
        _advance_state, build_stepwise_plan(architecture), EnsembleLayout()
    )
    state = advance((batch, validate_noise_key(architecture, key)), (model, state))
    return state, state.outputs


def _convert_patterns(
    parameter: str, patterns: Mapping[str, ArrayLike], batch_size: int
) -> dict[str, Patterns]:
    if not isinstance(patterns, Mapping):
        raise TypeError(f"`{parameter}` must be a dict by group, got a {type(patterns).__name__}.")
    arrays = {name: jnp.asarray(to_default_float(values)) for name, values in patterns.items()}
    for name, array in arrays.items():
        if array.ndim != 2 or len(array) != batch_size:
            raise ValueError(
                f"`{parameter}[{name!r}]` must be [example, unit], with the state's batch size of "
                f"{batch_size}, got shape {array.shape}. Pass `batch_size` to "
                "lj.init_network_state."
            )
    return {name: array[:, None] for name, array in arrays.items()}


def _init_state(plan: ExecutionPlan, batch_size: int, shared: None, model: Model) -> NetworkState:
    _, settings = pack_model(plan, model)
    groups = init_group_states(plan, settings, batch_size)
    return NetworkState(groups, jnp.zeros((), jnp.int32), plan.architecture)


def _advance_state(
    plan: ExecutionPlan, shared: tuple[Batch, Array | None], member: tuple[Model, NetworkState]
) -> NetworkState:
    (batch, key), (model, state) = shared, member
    params, settings = pack_model(plan, detach_frozen_params(model))
    params, settings, packed_batch, groups = guard_second_derivative(
        plan, (params, settings, pack_batch(plan, batch), state.groups)
    )
    keys = derive_example_keys(plan, key, model.seed, np.arange(len(batch), dtype=np.int32))
    groups = advance_group_states(
        plan, params, settings, packed_batch, keys, groups, jnp.asarray(state.tick)
    )
    return NetworkState(groups, state.tick + 1, plan.architecture)
