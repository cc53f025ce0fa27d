"""Extraction and validation of the data to plot from models, runs and results."""

import operator

import numpy as np

from lensjax.network.architecture import BIAS, ProjectionSpec
from lensjax.network.model import Model
from lensjax.training.result import Result
from lensjax.training.run import Run, get_model
from lensjax.utils.types import AnyArray, Names, RecordPoint
from lensjax.utils.validation import select_names, validate_names


def get_single_model(model_or_run: Model | Run) -> Model:
    """Return the model, and reject an ensemble."""
    model = get_model(model_or_run)
    if model.members is not None:
        raise ValueError(
            f"`model` must be one model, got an ensemble of {model.members}: pass .member(0)."
        )
    return model


def get_link_weights(model: Model, projection: ProjectionSpec) -> np.ndarray:
    """Return the weights as `[sender, receiver]`, with NaN for absent links."""
    weights = np.asarray(model.weights[projection.key], float)
    return np.where(np.asarray(model.links[projection.key]), weights, np.nan)


def select_recorded_groups(result: Result, groups: Names) -> list[str]:
    """Validate one model's `result`, and return the names of `groups`, which must be recorded.

    "*" selects all recorded groups except the bias.
    """
    if not isinstance(result, Result):
        raise TypeError(f"`result` must be a Result from lj.evaluate, got {type(result).__name__}.")
    if np.ndim(result.error):
        raise ValueError(
            f"`result` must be of one model, got leading axes of shape {np.shape(result.error)}: "
            "pass result.member(0)."
        )
    valid_names = result.architecture.groups_by_name
    if groups == "*":
        names = [name for name in valid_names if name in result.outputs and name != BIAS]
    else:
        names = select_names("group", groups, valid_names)
    missing_names = [name for name in names if name not in result.outputs]
    if missing_names or not names:
        record = missing_names or "*"
        raise ValueError(
            f"The outputs of {record!r} were not recorded in `result`: "
            f"pass record={record!r} to lj.evaluate."
        )
    return names


def get_example_index(result: Result, example: int | str) -> int:
    """Return the non-negative index of an example that is specified by index or by name."""
    names = result.names
    if isinstance(example, str):
        validate_names("example", [example], names)
        return names.index(example)
    example_index, example_count = operator.index(example), len(names)
    if not -example_count <= example_index < example_count:
        raise IndexError(
            f"`example` must be in [{-example_count}, {example_count - 1}], got {example}."
        )
    return example_index % example_count


def get_example_values(result: Result, values: AnyArray, example_index: int) -> np.ndarray:
    """Return one example's recorded `values` as `[time, unit]`, without padding."""
    example_values = np.asarray(values)[example_index].astype(float)
    if result.at == RecordPoint.EXAMPLE:
        return example_values[None]
    # The event index is -1 on a continuous network's tick 0, and -2 for padding.
    return example_values[np.asarray(result.events)[example_index] >= -1]
