"""The validated arguments of one call of `train`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import optax
from jax import Array
from numpy.typing import ArrayLike

from lensjax.examples.batch import Batch
from lensjax.examples.example_set import Examples
from lensjax.examples.sampling import Order, validate_order
from lensjax.network.model import Model, validate_distinct_members
from lensjax.optimizers import Schedule, dougs_momentum
from lensjax.training.ensembles import validate_untrained_sweep
from lensjax.training.evaluation import parse_polarity_point
from lensjax.training.explicit_order import EXPLICIT, ExplicitOrder, build_explicit_order
from lensjax.training.run import Run
from lensjax.training.schedules import Schedules, collect_schedules
from lensjax.training.validation import validate_examples, validate_model, validate_noise_key
from lensjax.utils.types import RecordPoint
from lensjax.utils.validation import is_traced, validate_count, validate_key

FROM_RUN = sentinel("FROM_RUN")
"""The default of an argument whose value a continued run keeps."""


class TrainConfig(NamedTuple):
    """The arguments that determine the updates."""

    examples: Examples
    optimizer: optax.GradientTransformation
    requested_batch_size: int | None
    order: Order | ExplicitOrder
    key: Array | None
    schedules: Schedules
    criterion: float
    stop_at_criterion: bool
    min_crit_batches: int
    polarity_point: RecordPoint | None

    @property
    def batch_size(self) -> int:
        return self.requested_batch_size or len(self.examples)


def build_train_config(
    run: Run,
    examples: Examples,
    optimizer: optax.GradientTransformation | None,
    *,
    batch_size: int | FROM_RUN | None,
    updates: int,
    order: str | ArrayLike | FROM_RUN,
    key: Array | None,
    schedules: Mapping[str, Schedule] | None,
    criterion: float,
    stop_at_criterion: bool,
    min_crit_batches: int,
    polarity: str | bool | None,
) -> TrainConfig:
    model = validate_model(run.model)
    if is_traced((model, examples, key, order)):
        raise TypeError(
            "`train` cannot run under jit, vmap or grad. Use lj.train_step in jax.lax.scan, or "
            "train an lj.ensemble."
        )
    if np.ndim(model.seed) > 1:
        raise ValueError("`model` must have one member axis: loop over others, such as levels.")
    if optimizer is None and run.length:
        raise TypeError(
            f"`optimizer` is required to continue a run at update {run.length}: `Run` stores "
            "only the optimizer state."
        )
    optimizer = validate_optimizer(dougs_momentum() if optimizer is None else optimizer)
    key = run.key if key is None else key
    key = None if key is None else validate_key(key)
    order = _get_previous_order(run) if order is FROM_RUN else order
    if batch_size is FROM_RUN:
        batch_size = run.batch_size if np.ndim(order) < 2 else None
    if batch_size is not None:
        batch_size = validate_count("`batch_size`", batch_size)
    if not isinstance(schedules, Mapping | None):
        raise TypeError(
            f"`schedules` must be a dict of functions by setting, got {schedules!r}. Give a "
            "schedule of the learning rate to the optimizer."
        )
    has_scheduled_criterion = any(path.endswith("train_group_crit") for path in schedules or {})
    validate_examples(
        model, examples, is_training=True, has_scheduled_criterion=has_scheduled_criterion
    )
    validate_training_targets(model, examples)
    noise_key = validate_noise_key(model.architecture, key)
    parsed_order: Order | ExplicitOrder
    if isinstance(order, str):
        parsed_order = validate_order(order, examples, key)
    else:
        parsed_order = build_explicit_order(order, run, len(examples), batch_size, updates)
        batch_size = parsed_order.batches.shape[-1]
    is_shuffled = isinstance(parsed_order, Order) and parsed_order is not Order.ORDERED
    if noise_key is not None or is_shuffled:
        validate_distinct_members(model)
    all_schedules = collect_schedules(model, optimizer, schedules or {})
    if model.swept and not np.any(np.asarray(model.total_updates)):
        validate_untrained_sweep(model, all_schedules)
    return TrainConfig(
        examples=examples,
        optimizer=optimizer,
        requested_batch_size=batch_size,
        order=parsed_order,
        key=key,
        schedules=all_schedules,
        criterion=validate_nonnegative("criterion", criterion),
        stop_at_criterion=validate_flag("stop_at_criterion", stop_at_criterion),
        min_crit_batches=validate_count("`min_crit_batches`", min_crit_batches, minimum=0),
        polarity_point=parse_polarity_point(polarity),
    )


def validate_optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "`optimizer` must be an optax transformation such as lj.momentum(0.1), got "
            f"{optimizer!r}."
        )
    return optimizer


def validate_nonnegative(parameter: str, value: float) -> float:
    array = np.asarray(value)
    if array.ndim or array.dtype.kind not in "fiu" or not array >= 0:
        raise ValueError(f"`{parameter}` must be a number of at least 0, got {value!r}.")
    return float(value)


def validate_flag(parameter: str, value: bool) -> bool:
    if np.ndim(value) or value not in (True, False):
        raise ValueError(f"`{parameter}` must be True or False, got {value!r}.")
    return bool(value)


def _get_previous_order(run: Run) -> str:
    if run.order == EXPLICIT:
        raise ValueError(
            "`order` is required, because the run was last trained with explicit indices. Give the "
            "indices of the next updates, or an order such as 'ORDERED'."
        )
    return run.order


def validate_training_targets(model: Model, examples: Examples | Batch) -> None:
    architecture = model.architecture
    targets = examples.target_sizes if isinstance(examples, Examples) else examples.target_patterns
    for group in architecture.groups:
        if group.errors and not group.target_sources and group.name not in targets:
            raise ValueError(
                f"The examples have no targets for group {group.name!r}. To train without them, "
                "give it targets that are all NaN."
            )
    has_gradient = any(g.errors or g.costs or g.generates_derivatives for g in architecture.groups)
    if not has_gradient and not architecture.type.has_phases:
        raise ValueError("The network has nothing to learn: no OUTPUT group, cost or KOHONEN map.")
