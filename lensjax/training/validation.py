"""Validation of a model against the examples and the key that it is about to run with."""

from collections.abc import Mapping

import numpy as np
from jax import Array

from lensjax.examples.batch import Batch
from lensjax.examples.example_set import Examples
from lensjax.examples.storage import get_pattern_size
from lensjax.network.architecture import Architecture
from lensjax.network.error_types import MAX_TARGETS
from lensjax.network.model import Model
from lensjax.training.scorable_targets import validate_grace_time, validate_scorable_targets
from lensjax.utils.validation import format_unknown_name, is_traced, validate_key


def validate_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise TypeError(
            f"`model` must be a Model, got a {type(model).__name__}. For a Run, pass run.model. "
            "For a Network, make one with net.init(key)."
        )
    return model


def validate_single_model(model: object, function_name: str) -> Model:
    model = validate_model(model)
    if model.members is not None:
        raise ValueError(
            f"`{function_name}` takes one model, got an ensemble of {model.members}. Map it over "
            "the ensemble with jax.vmap, or select one with `.member(index)`."
        )
    return model


def validate_examples(
    model: Model,
    examples: object,
    *,
    is_training: bool = False,
    allow_batch: bool = False,
    has_scheduled_criterion: bool = False,
) -> None:
    """Reject examples that do not match the model."""
    if isinstance(examples, Examples):
        input_sizes, target_sizes = examples.input_sizes, examples.target_sizes
        event_count = examples.max_event_count
    elif not isinstance(examples, Batch):
        raise TypeError(
            f"Expected Examples, got a {type(examples).__name__}: use lj.Examples.from_arrays."
        )
    elif allow_batch:
        input_sizes, target_sizes = (
            {name: get_pattern_size(values) for name, values in patterns.items()}
            for patterns in (examples.input_patterns, examples.target_patterns)
        )
        event_count = examples.times.shape[1]
    else:
        raise TypeError("`examples` must be Examples, got a Batch: index the set instead.")
    architecture = model.architecture
    _validate_weight_shapes(model)
    _validate_group_sizes(architecture, "INPUT", "inputs", input_sizes)
    _validate_group_sizes(architecture, "OUTPUT", "targets", target_sizes)
    for group in architecture.groups:
        if group.has("INPUT") and not group.has("OUTPUT") and group.name not in input_sizes:
            raise ValueError(f"The examples have no inputs for the INPUT group {group.name!r}.")
    if event_count > architecture.max_ticks:
        raise ValueError(
            f"An example has {event_count} events, but the network runs for at most "
            f"{architecture.max_ticks} ticks. Increase the Network's `intervals`."
        )
    if isinstance(examples, Examples) and not is_traced(examples):
        _validate_target_ranges(architecture, examples)
        validate_scorable_targets(model, examples, is_training, has_scheduled_criterion)
    elif target_sizes:
        validate_grace_time(architecture, examples.spec)


def validate_noise_key(architecture: Architecture, key: Array | None) -> Array | None:
    """Return the typed key if the network can read one, and otherwise None."""
    if key is None and architecture.noisy_groups:
        raise ValueError(
            f"Group {architecture.noisy_groups[0]!r} is noisy: give key=jax.random.key(0)."
        )
    key = None if key is None else validate_key(key)
    return key if architecture.reads_key else None


def _validate_weight_shapes(model: Model) -> None:
    for key, projection in model.architecture.projections_by_key.items():
        expected_shape = np.shape(model.seed) + model.architecture.get_projection_shape(projection)
        if (shape := np.shape(model.weights[key])) != expected_shape:
            raise ValueError(f"The weights of {key!r} must be {expected_shape}, got {shape}.")


def _validate_group_sizes(
    architecture: Architecture, type_name: str, role: str, pattern_sizes: Mapping[str, int]
) -> None:
    group_sizes = architecture.get_group_sizes(type_name)
    for name, size in pattern_sizes.items():
        if name in architecture.groups_by_name and name not in group_sizes:
            raise ValueError(f"The examples have {role} for {name!r}, which is not {type_name}.")
        if name not in group_sizes:
            cause = format_unknown_name(f"{type_name} group", name, group_sizes)
            raise ValueError(f"In the examples' {role}: {cause}")
        if size != group_sizes[name]:
            raise ValueError(
                f"Group {name!r} has {group_sizes[name]} units, but its {role} have {size}."
            )


def _validate_target_ranges(architecture: Architecture, examples: Examples) -> None:
    for name, rows in examples.targets.items():
        for error_name, max_target in MAX_TARGETS.items():
            if architecture.groups_by_name[name].has(error_name):
                minimum, maximum = rows.summary.minimum, rows.summary.maximum
                if minimum < 0 or maximum > max_target:
                    raise ValueError(
                        f"Group {name!r} has targets from {minimum:g} to {maximum:g}, outside the "
                        f"range of {error_name}. Rescale them, or use SUM_SQUARED."
                    )
