"""Metrics of a trained model: the quantization and topographic error of a Kohonen map."""

import numpy as np
from jax import Array

from lensjax.examples.example_set import Examples
from lensjax.network.architecture import GroupSpec
from lensjax.network.model import Model
from lensjax.outputs.basic import compute_grid_distances
from lensjax.training.evaluation import evaluate
from lensjax.training.run import Run, get_model


def quantization_error(
    model: Model | Run, group: str, examples: Examples, *, key: Array | None = None
) -> np.floating | np.ndarray:
    """Compute the mean Euclidean distance from an event's input to its best-matching unit.

    The error is `mean(sqrt(min(net_input)))`, with the minimum over unlesioned units and the mean
    over events. A bias link contributes to the DISTANCE input unless the group is `-BIASED`.
    Example frequencies are ignored.

    Args:
        model: A model, an ensemble, or the run of either.
        group: The name of a KOHONEN group whose only input type is DISTANCE.
        examples: The examples to evaluate.
        key: A PRNG key, required if a group has noise.

    Returns:
        A scalar, or an array of shape `[member]` for an ensemble.

    Examples:
        >>> grid = lj.Group("map", 3, "DISTANCE KOHONEN -BIASED", num_columns=3)
        >>> projection = lj.connect("input", "map", weights=[[0.0, 8.0, 4.0]])
        >>> model = lj.Network([lj.Group("input", 1, "INPUT"), grid], [projection]).init(
        ...     jax.random.key(0)
        ... )
        >>> examples = lj.Examples.from_arrays({"input": [[1.0], [10.0]]})
        >>> print(f"{quantization_error(model, 'map', examples):.2f}")
        1.50
    """
    squared_distances, is_valid = _compute_input_distances(get_model(model), group, examples, key)
    return np.mean(np.sqrt(squared_distances.min(-1)), axis=-1, where=is_valid)


def topographic_error(
    model: Model | Run,
    group: str,
    examples: Examples,
    *,
    diagonals: bool = True,
    key: Array | None = None,
) -> np.floating | np.ndarray:
    """Compute the fraction of events whose two best-matching units are not neighbors on the map.

    Lesioned units are excluded, neighbors wrap on a periodic map, and example frequencies are
    ignored.

    Args:
        model: A model, an ensemble, or the run of either.
        group: The name of a KOHONEN group whose only input type is DISTANCE.
        examples: The examples to evaluate.
        diagonals: Whether a unit has eight neighbors instead of four.
        key: A PRNG key, required if a group has noise.

    Returns:
        A scalar, or an array of shape `[member]` for an ensemble.

    Examples:
        >>> grid = lj.Group("map", 3, "DISTANCE KOHONEN -BIASED", num_columns=3)
        >>> projection = lj.connect("input", "map", weights=[[0.0, 8.0, 4.0]])
        >>> model = lj.Network([lj.Group("input", 1, "INPUT"), grid], [projection]).init(
        ...     jax.random.key(0)
        ... )
        >>> examples = lj.Examples.from_arrays({"input": [[1.0], [10.0]]})
        >>> float(topographic_error(model, "map", examples))
        0.5
    """
    model = get_model(model)
    squared_distances, is_valid = _compute_input_distances(model, group, examples, key)
    if np.any(np.isfinite(squared_distances).sum(-1) < 2, where=is_valid):
        raise ValueError(
            f"`group` {group!r} must have at least two unlesioned units with finite weights."
        )
    ranked_units = np.argsort(squared_distances, axis=-1, kind="stable")
    map_distances = compute_map_distances(
        model.group(group), ranked_units[..., 0], ranked_units[..., 1]
    )
    max_neighbor_distance = 2 if diagonals else 1
    return np.mean(map_distances > max_neighbor_distance, axis=-1, where=is_valid)


def get_map_shape(group_spec: GroupSpec) -> tuple[int, int]:
    """Return the row and column count of a KOHONEN group, and reject any other group."""
    if not group_spec.has("KOHONEN") or group_spec.num_columns is None:
        raise ValueError(f"`group` must be a KOHONEN map, got {group_spec.name!r}.")
    return group_spec.size // group_spec.num_columns, group_spec.num_columns


def compute_map_distances(
    group_spec: GroupSpec, first_units: np.ndarray, second_units: np.ndarray
) -> np.ndarray:
    """Return the squared grid distances between two arrays of a KOHONEN group's unit indices."""
    _, column_count = get_map_shape(group_spec)
    distances = compute_grid_distances(
        first_units,
        second_units,
        size=group_spec.size,
        num_columns=column_count,
        periodic_boundary=group_spec.periodic_boundary,
    )
    return np.asarray(distances)


def _compute_input_distances(
    model: Model, group: str, examples: Examples, key: Array | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared distances from each event's input to each unit's weights, and a mask.

    The distances are `[..., event, unit]`, and infinite for lesioned units. The mask is
    `[..., event]`, and false for padding.
    """
    group_spec = model.group(group)
    get_map_shape(group_spec)  # Rejects a group that is not a map.
    if group_spec.input_types != ("DISTANCE",):
        raise ValueError(
            f"`group` {group!r} must have DISTANCE as its only input type, "
            f"got {list(group_spec.input_types)}."
        )
    result = evaluate(model, examples, record={"inputs": group}, at="event", polarity=None, key=key)
    member_shape = np.shape(model.seed)
    net_inputs = np.asarray(result.inputs[group], float).reshape(*member_shape, -1, group_spec.size)
    alive = np.asarray(model.alive.get(group, [True]))[..., None, :]
    is_valid = np.asarray(result.events).reshape(*member_shape, -1) >= 0
    return np.where(alive, np.maximum(net_inputs, 0), np.inf), is_valid
