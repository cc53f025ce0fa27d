"""LENS's four optimizers as optax transformations, which share one type of state."""

import functools
from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from lensjax.utils.arrays import (
    get_array_module,
    to_default_float,
    upcast_to_float32,
    use_standard_promotion,
)
from lensjax.utils.integer_overflow import can_overflow
from lensjax.utils.numeric_validation import validate_numeric
from lensjax.utils.types import PyTree
from lensjax.utils.validation import is_traced

type Schedule = Callable[..., ArrayLike]
"""A function of the number of updates made so far."""

type ScalarOrSchedule = ArrayLike | Schedule

DEFAULT_HYPERPARAMETERS = frozendict(
    learning_rate=0.1, momentum=0.9, weight_decay=0.0, rate_increment=0.1, rate_decrement=0.9
)


class Algorithm(StrEnum):
    STEEPEST = "steepest"
    MOMENTUM = "momentum"
    DOUGS_MOMENTUM = "dougs_momentum"
    DELTA_BAR_DELTA = "delta_bar_delta"

    def reads(self, hyperparameter: str) -> bool:
        """Return whether the step depends on `hyperparameter`."""
        if hyperparameter in ("rate_increment", "rate_decrement"):
            return self is Algorithm.DELTA_BAR_DELTA
        return hyperparameter != "momentum" or self is not Algorithm.STEEPEST


class LensOptimizerState(NamedTuple):
    """The state of all four optimizers.

    The hyperparameters are part of it, so they can be changed or mapped without a compilation.
    `optax.inject_hyperparams` would do the same, but with another saved layout.

    Attributes:
        constructor_values: The five hyperparameters that the optimizer which last updated this
            state was built with. An optimizer that was built with another value overwrites the
            corresponding field.
        last_step: Each link's previous step.
        link_rates: Each link's delta-bar-delta factor.
    """

    update_count: ArrayLike
    learning_rate: ArrayLike
    momentum: ArrayLike
    weight_decay: ArrayLike
    rate_increment: ArrayLike
    rate_decrement: ArrayLike
    constructor_values: Array
    last_step: PyTree
    link_rates: PyTree


class LinkSettings(NamedTuple):
    """The settings of one weight array, for the `links=` argument of a LENS optimizer's `update`.

    Each field is a scalar or has the shape of the weights.

    Attributes:
        learning_rate: Overrides the optimizer's, unless it is NaN.
        momentum: Overrides the optimizer's, unless it is NaN.
        weight_decay: Overrides the optimizer's, unless it is NaN.
        min_weight: A step never takes the weight below this.
        max_weight: A step never takes the weight above this.
        trainable: Where false, the step is 0 and the link's optimizer state is unchanged.

    Examples:
        >>> optimizer, params = lj.steepest(0.5), jnp.ones(2)
        >>> links = lj.LinkSettings(trainable=jnp.array([True, False]))
        >>> optimizer.update(params, optimizer.init(params), params, links=links)[0].tolist()
        [-0.5, 0.0]
    """

    learning_rate: ArrayLike = np.nan
    momentum: ArrayLike = np.nan
    weight_decay: ArrayLike = np.nan
    min_weight: ArrayLike = -np.inf
    max_weight: ArrayLike = np.inf
    trainable: ArrayLike = True


class LensOptimizer(optax.GradientTransformationExtraArgs):
    """An optax transformation that exposes its algorithm and schedules to `train`.

    `update` accepts `links=`, a pytree like the parameters with a `LinkSettings` for each leaf.
    `apply_hyperparameters` stores the values of the next update in a state.
    """

    algorithm: Algorithm
    schedules: Mapping[str, Schedule]
    apply_hyperparameters: Callable[[LensOptimizerState], LensOptimizerState]


def steepest(
    learning_rate: ScalarOrSchedule = 0.1, *, weight_decay: ScalarOrSchedule = 0.0
) -> LensOptimizer:
    """Build a gradient descent optimizer: `step = -learning_rate * g - weight_decay * w`.

    Args:
        learning_rate: The factor of the gradient `g`: a scalar, or a schedule.
        weight_decay: The proportion of each weight `w` that an update removes: a scalar, or a
            schedule.

    Returns:
        An optax transformation.

    Examples:
        >>> optimizer, params = lj.steepest(0.25), jnp.array([1.0])
        >>> steps, state = optimizer.update(jnp.array([2.0]), optimizer.init(params), params)
        >>> steps.tolist()
        [-0.5]
    """
    return _build_optimizer(
        Algorithm.STEEPEST, learning_rate=learning_rate, momentum=0.0, weight_decay=weight_decay
    )


def momentum(
    learning_rate: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
) -> LensOptimizer:
    """Build a gradient descent optimizer with momentum.

    `step = -learning_rate * g + momentum * previous_step - weight_decay * w`. Each argument is a
    scalar or a schedule.

    Args:
        learning_rate: The factor of the gradient `g`.
        momentum: The factor of the previous step.
        weight_decay: The proportion of each weight `w` that an update removes.

    Returns:
        An optax transformation.

    Examples:
        >>> optimizer, gradient = lj.momentum(0.5, momentum=0.5), jnp.array([1.0])
        >>> _, state = optimizer.update(gradient, optimizer.init(gradient))
        >>> optimizer.update(gradient, state)[0].tolist()
        [-0.75]
    """
    return _build_optimizer(
        Algorithm.MOMENTUM,
        learning_rate=learning_rate,
        momentum=momentum,
        weight_decay=weight_decay,
    )


def dougs_momentum(
    learning_rate: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
) -> LensOptimizer:
    """Build LENS's default optimizer: momentum, with the gradient clipped to global L2 norm 1.

    `step = -learning_rate * g / max(norm(g), 1) + momentum * previous_step - weight_decay * w`.
    Each argument is a scalar or a schedule.

    Args:
        learning_rate: The factor of the clipped gradient `g`.
        momentum: The factor of the previous step.
        weight_decay: The proportion of each weight `w` that an update removes.

    Returns:
        An optax transformation.

    Examples:
        >>> optimizer, gradient = lj.dougs_momentum(0.5), jnp.array([8.0])
        >>> optimizer.update(gradient, optimizer.init(gradient))[0].tolist()
        [-0.5]
    """
    return _build_optimizer(
        Algorithm.DOUGS_MOMENTUM,
        learning_rate=learning_rate,
        momentum=momentum,
        weight_decay=weight_decay,
    )


def delta_bar_delta(
    learning_rate: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    *,
    rate_increment: ScalarOrSchedule = 0.1,
    rate_decrement: ScalarOrSchedule = 0.9,
) -> LensOptimizer:
    """Build a momentum optimizer with an adaptive factor `r` for each link, which starts at 1.

    `step = -learning_rate * r * g + momentum * previous_step - weight_decay * w`. Each argument
    is a scalar or a schedule.

    Args:
        learning_rate: The factor of the gradient `g`.
        momentum: The factor of the previous step.
        weight_decay: The proportion of each weight `w` that an update removes.
        rate_increment: Added to `r` if `-g` has the sign of the previous step.
        rate_decrement: Multiplies `r` otherwise.

    Returns:
        An optax transformation.

    Examples:
        >>> optimizer, gradient = lj.delta_bar_delta(1, rate_decrement=0.5), jnp.array([1.0])
        >>> optimizer.update(gradient, optimizer.init(gradient))[0].tolist()
        [-0.5]
    """
    return _build_optimizer(
        Algorithm.DELTA_BAR_DELTA,
        learning_rate=learning_rate,
        momentum=momentum,
        weight_decay=weight_decay,
        rate_increment=rate_increment,
        rate_decrement=rate_decrement,
    )


def _build_optimizer(algorithm: Algorithm, **arguments: ScalarOrSchedule) -> LensOptimizer:
    arguments = {**DEFAULT_HYPERPARAMETERS, **arguments}
    schedules = {name: value for name, value in arguments.items() if callable(value)}
    constants = {
        name: to_default_float(np.nan) if name in schedules else _validate_scalar(name, value)
        for name, value in arguments.items()
    }
    constructor_values = get_array_module(constants).stack(list(constants.values()))
    may_decay = not (np.isscalar(arguments["weight_decay"]) and arguments["weight_decay"] == 0)

    def init_state(params: PyTree) -> LensOptimizerState:
        def fill_like_params(value: float) -> PyTree:
            full = get_array_module(params).full
            return jax.tree.map(lambda w: full(np.shape(w), value, jnp.result_type(w)), params)

        return LensOptimizerState(
            update_count=np.int32(0),
            **constants,
            constructor_values=constructor_values,
            last_step=fill_like_params(0),
            link_rates=fill_like_params(1),
        )

    def apply_hyperparameters(state: LensOptimizerState) -> LensOptimizerState:
        current_values = {}
        for index, (name, value) in enumerate(constants.items()):
            stored_value, previous_value = getattr(state, name), state.constructor_values[index]
            # If both are equal, the derivative goes to the one that can be differentiated.
            is_stored = (previous_value == value) & (
                (stored_value != value) | (not is_traced(value))
            )
            current_values[name] = jnp.where(is_stored, stored_value, value)
        for name, schedule in schedules.items():
            current_values[name] = _call_schedule(schedule, state.update_count)
        return state._replace(**current_values, constructor_values=constructor_values)

    def update_state(
        grads: PyTree,
        state: LensOptimizerState,
        params: PyTree = None,
        *,
        links: PyTree = None,
        **extra_args: object,
    ) -> tuple[PyTree, LensOptimizerState]:
        if params is None and (links is not None or may_decay):
            raise ValueError("Weight decay and bounds need the weights: pass `params` to `update`.")
        return compute_steps(algorithm, grads, apply_hyperparameters(state), params, links)

    optimizer = LensOptimizer(init_state, update_state)
    optimizer.algorithm, optimizer.schedules = algorithm, schedules
    optimizer.apply_hyperparameters = apply_hyperparameters
    return optimizer


def _call_schedule(schedule: Schedule, update_count: ArrayLike) -> Array:
    """Python's integers define the value: in int32, `2 ** -n` is 0 and `n**4` overflows."""
    if not is_traced(update_count):
        update_count = np.asarray(update_count).item()
    elif can_overflow(schedule):
        update_count = to_default_float(update_count)
    with use_standard_promotion():
        return jnp.asarray(to_default_float(schedule(update_count)))


def _validate_scalar(name: str, value: object) -> ArrayLike:
    array = validate_numeric(name, value, minimum=0)
    if array.ndim:
        raise ValueError(
            f"`{name}` must be a scalar or a schedule, got shape {array.shape}. "
            "To compare values, use `lj.ensemble(sweep=...)`."
        )
    return array


def compute_steps(
    algorithm: Algorithm, grads: PyTree, state: LensOptimizerState, params: PyTree, links: PyTree
) -> tuple[PyTree, LensOptimizerState]:
    """Return the steps and the next state, using the hyperparameters that `state` holds."""
    structure: PyTree = jax.tree.structure(grads)
    grads_with_paths = jax.tree.leaves_with_path(grads)
    link_settings = [LinkSettings()] * len(grads_with_paths)
    if links is not None:  # Matched by path, because optax.partition passes only some leaves.
        links_by_path = dict(
            jax.tree.leaves_with_path(links, lambda node: isinstance(node, LinkSettings))
        )
        link_settings = [links_by_path[path] for path, _ in grads_with_paths]
    grad_leaves = list(map(mask_untrainable, jax.tree.leaves(grads), link_settings, strict=True))
    weights = [None] * len(grad_leaves) if params is None else structure.flatten_up_to(params)
    scale: ArrayLike = 1.0
    if algorithm is Algorithm.DOUGS_MOMENTUM:
        scale = 1 / jnp.maximum(_compute_global_norm(grad_leaves), 1)
    leaf_steps = list(
        map(
            functools.partial(_compute_leaf_step, algorithm, state, scale),
            grad_leaves,
            weights,
            link_settings,
            structure.flatten_up_to(state.last_step),
            structure.flatten_up_to(state.link_rates),
            strict=True,
        )
    )
    return structure.unflatten(leaf.step for leaf in leaf_steps), state._replace(
        update_count=state.update_count + 1,
        last_step=structure.unflatten(leaf.last_step for leaf in leaf_steps),
        link_rates=structure.unflatten(leaf.link_rates for leaf in leaf_steps),
    )


def mask_untrainable(values: Array, link: LinkSettings) -> Array:
    return jnp.where(link.trainable, values, 0)


def apply_step(weight: Array, step: Array, link: LinkSettings) -> Array:
    """Add any optimizer's `step` to the trainable links, within their bounds."""
    return jnp.where(link.trainable, _clip_to_bounds(weight + step, link), weight)


def _clip_to_bounds(values: Array, link: LinkSettings, origin: Array | None = None) -> Array:
    """Clip weights, or steps from the weights `origin`."""
    if origin is None:
        return jnp.clip(values, link.min_weight, link.max_weight)
    return jnp.clip(values, link.min_weight - origin, link.max_weight - origin)


def _compute_global_norm(grads: list[Array]) -> Array:
    # Unlike optax.tree.norm, this scales first, so that gradients up to 1e24 can be squared.
    squares = [jnp.square(upcast_to_float32(grad) * 2.0**-16).sum() for grad in grads]
    with use_standard_promotion():
        return jnp.sqrt(sum(squares)) * 2.0**16


class _LeafStep(NamedTuple):
    step: Array
    last_step: Array
    link_rates: Array


def _compute_leaf_step(
    algorithm: Algorithm,
    state: LensOptimizerState,
    scale: ArrayLike,
    grad: Array,
    weight: Array | None,
    link: LinkSettings,
    last_step: Array,
    link_rates: Array,
) -> _LeafStep:
    """Return one array's step and state. A link that is not trainable keeps its state."""

    def resolve(default: ArrayLike, override: ArrayLike = np.nan) -> Array:
        override = jnp.asarray(override, grad.dtype)
        return jnp.where(jnp.isnan(override), jnp.asarray(default, grad.dtype), override)

    if algorithm is Algorithm.DELTA_BAR_DELTA:
        # Not the sign bits: where JAX computes -0, LENS's sums and differences give +0.
        keeps_direction = (grad < 0) != (last_step < 0)
        adapted_rates = jnp.where(
            keeps_direction,
            link_rates + resolve(state.rate_increment),
            link_rates * resolve(state.rate_decrement),
        )
        scale = link_rates = jnp.where(link.trainable, adapted_rates, link_rates)
    step = -resolve(state.learning_rate, link.learning_rate) * jnp.asarray(scale, grad.dtype) * grad
    if algorithm.reads("momentum"):
        step += resolve(state.momentum, link.momentum) * last_step
    if weight is not None:
        step -= resolve(state.weight_decay, link.weight_decay) * weight
        step = _clip_to_bounds(step, link, origin=weight)
    return _LeafStep(
        mask_untrainable(step, link), jnp.where(link.trainable, step, last_step), link_rates
    )
