"""Lesions, weight noise, randomization and freezing, as pure functions of a model or a run."""

import copy
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from lensjax.network.architecture import BIAS
from lensjax.network.link_selection import select_links
from lensjax.network.model import Model, validate_distinct_members
from lensjax.network.setting_schema import validate_setting_value
from lensjax.outputs.noise import out_noise
from lensjax.outputs.state import GroupState
from lensjax.training.run import Run, get_model, replace_model
from lensjax.utils.arrays import compute_slices, get_array_module, to_default_float
from lensjax.utils.random_streams import Stream, derive_member_key
from lensjax.utils.types import AnyArray, Names, PyTree
from lensjax.utils.validation import (
    is_traced,
    list_names,
    materialize_iterators,
    select_names,
    validate_key,
)

type Shapes = Mapping[str, tuple[int, ...]]
type Arrays = dict[str, AnyArray]


def lesion_units[T: (Model, Run)](
    model_or_run: T,
    /,
    groups: Names,
    proportion: ArrayLike | None = None,
    *,
    units: ArrayLike | None = None,
    key: Array | None = None,
) -> T:
    """Remove units at random or by index.

    A removed unit outputs 0 and counts toward no error, criterion or polarity. Its incoming links
    stop changing.

    Args:
        model_or_run: A model, an ensemble or a run.
        groups: The groups to lesion.
        proportion: Each unit's probability of removal: a scalar, or `[member]`.
        units: In place of `proportion`, distinct unit indices, or a Boolean `[unit]` mask.
        key: A PRNG key, which `proportion` requires. With one key, a higher proportion removes
            every unit that a lower one does.

    Returns:
        A lesioned copy of `model_or_run`.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 3)]).init(jax.random.key(0))
        >>> lj.lesion_units(model, "hidden", units=[1]).alive["hidden"].tolist()
        [True, False, True]
    """
    model = get_model(model_or_run)
    sizes = {name: size for name, size in model.group_sizes.items() if name != BIAS}
    shapes = {name: (sizes[name],) for name in select_names("group", groups, sizes)}
    masks = _build_lesion_masks(model, shapes, proportion, units, key, "units")
    alive = _apply_lesion_masks({name: model.alive.get(name, np.True_) for name in masks}, masks)
    return replace_model(model_or_run, model.replace(alive=model.alive | alive))


def lesion_links[T: (Model, Run)](
    model_or_run: T,
    /,
    where: Names,
    proportion: ArrayLike | None = None,
    *,
    links: ArrayLike | None = None,
    key: Array | None = None,
) -> T:
    """Remove links at random or by index. They stay absent in further training.

    Args:
        model_or_run: A model, an ensemble or a run.
        where: Projections, `select_links`, or groups for all that they receive, with the bias.
        proportion: Each link's probability of removal: a scalar, or `[member]`.
        links: In place of `proportion`, distinct `(sender, receiver)` pairs, or a Boolean mask.
        key: A PRNG key, which `proportion` requires.

    Returns:
        A lesioned copy of `model_or_run`.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 3)]).init(jax.random.key(0))
        >>> lj.lesion_links(model, "hidden", links=[(0, 2)]).links["bias->hidden"].tolist()
        [[True, True, False]]
    """
    model = get_model(model_or_run)
    selected = model.architecture.select_link_masks(where)
    shapes = {name: mask.shape for name, mask in selected.items()}
    masks = _build_lesion_masks(model, shapes, proportion, links, key, "links")
    masks = _intersect_masks(masks, selected)
    remaining_links = _apply_lesion_masks({name: model.links[name] for name in masks}, masks)
    weights = _apply_lesion_masks({name: model.weights[name] for name in masks}, masks)
    model = _replace_weights(model, weights).replace(links=model.links | remaining_links)
    return replace_model(model_or_run, model)


def add_weight_noise[T: (Model, Run)](
    model_or_run: T,
    /,
    where: Names,
    noise_range: ArrayLike,
    *,
    key: Array,
    noise: str = "additive_gaussian",
) -> T:
    """Add noise to the weights of existing links, including frozen ones.

    Args:
        model_or_run: A model, an ensemble or a run.
        where: Projections, `select_links`, or groups for all that they receive, with the bias.
        noise_range: The standard deviation of Gaussian noise, or the half-width of uniform noise:
            a scalar, or `[member]`.
        key: A PRNG key. A link's noise does not depend on which other projections are selected.
        noise: "additive_gaussian", "additive_uniform", "multiplicative_gaussian" or
            "multiplicative_uniform".

    Returns:
        A copy of `model_or_run` with the new weights.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 3)], rand_range=0).init(jax.random.key(0))
        >>> noisy = lj.add_weight_noise(model, "hidden", 0.5, key=jax.random.key(1))
        >>> bool(noisy.weights["bias->hidden"].all())
        True
    """
    model = get_model(model_or_run)
    noise_range = validate_setting_value("noise_range", _stack_tracers(noise_range))
    noise_range = _broadcast_to_members(model, "noise_range", noise_range)
    state, links = GroupState().replace(noise=noise), _find_existing_links(model, where)
    validate_distinct_members(model)
    weights = _add_noise(state, validate_key(key), model.seed, noise_range, model.weights, links)
    return replace_model(model_or_run, _replace_weights(model, weights))


def randomize_weights[T: (Model, Run)](
    model_or_run: T,
    /,
    where: Names = "*",
    *,
    key: Array,
    rand_mean: ArrayLike | None = None,
    rand_range: ArrayLike | None = None,
) -> T:
    """Draw new weights for existing links, including frozen ones, as LENS's `randWeights` does.

    Each weight is uniform in `rand_mean ± rand_range`. Absent links stay absent, and a run keeps
    its optimizer state.

    Args:
        model_or_run: A model, an ensemble or a run.
        where: Projections, `select_links`, or groups for all that they receive, with the bias.
        key: A PRNG key. A link's draw does not depend on which other links are selected.
        rand_mean: A scalar, or `[member]`. The default is each projection's setting.
        rand_range: A scalar, or `[member]`. The default is each projection's setting.

    Returns:
        A copy of `model_or_run` with the new weights.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 3)], rand_range=0).init(jax.random.key(0))
        >>> links = lj.select_links(source="bias", units=[1])
        >>> model = lj.randomize_weights(model, links, key=jax.random.key(1), rand_mean=2)
        >>> model.weights["bias->hidden"].tolist()
        [[0.0, 2.0, 0.0]]
    """
    model = get_model(model_or_run)
    links = _find_existing_links(model, where)

    def resolve(name: str, value: ArrayLike | None) -> Arrays:
        if value is None:
            return {projection: model.get(name, projection) for projection in links}
        values = validate_setting_value(name, _stack_tracers(value))
        return dict.fromkeys(links, _broadcast_to_members(model, name, values))

    means, ranges = resolve("rand_mean", rand_mean), resolve("rand_range", rand_range)
    validate_distinct_members(model)
    weights = _draw_weights(validate_key(key), model.seed, model.weights, links, means, ranges)
    return replace_model(model_or_run, _replace_weights(model, weights))


def freeze[T: (Model, Run)](model_or_run: T, /, where: Names = "*") -> T:
    """Exclude projections and adaptive gains from training.

    Args:
        model_or_run: A model, an ensemble or a run.
        where: Projections, `select_links`, or groups for all that they receive and their
            adaptive gains.

    Returns:
        A copy of `model_or_run` with those parameters frozen.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 3)]).init(jax.random.key(0))
        >>> bool(lj.freeze(model, "hidden").get("frozen", "bias->hidden"))
        True
    """
    return model_or_run.set(_select_parameters(get_model(model_or_run), where), frozen=1)


def thaw[T: (Model, Run)](model_or_run: T, /, where: Names = "*") -> T:
    """Include projections and adaptive gains in training, even those that were declared frozen.

    Args:
        model_or_run: A model, an ensemble or a run.
        where: Projections, `select_links`, or groups for all that they receive and their
            adaptive gains.

    Returns:
        A copy of `model_or_run` with those parameters trainable.

    Examples:
        >>> model = lj.Network([lj.Group("hidden", 3)], frozen=True).init(jax.random.key(0))
        >>> bool(lj.thaw(model).get("frozen", "bias->hidden"))
        False
    """
    return model_or_run.set(_select_parameters(get_model(model_or_run), where), frozen=0)


def _select_parameters(model: Model, where: Names) -> list[str]:
    """Return the names and selectors whose `frozen` setting governs the selected parameters."""
    architecture, names = model.architecture, list_names(where)
    scopes = architecture.expand_scope_masks(names)
    trained_groups = {group for _, group in architecture.trainable_settings.values()}
    trained_groups |= architecture.get_group_sizes("ADAPTIVE_GAIN").keys()
    groups = [name for name in scopes if name in trained_groups]
    masks = architecture.select_link_masks(names, allow_empty=bool(groups))
    return groups + [
        key if mask.all() else select_links(name=key, units=mask[0]) for key, mask in masks.items()
    ]


def _replace_weights(model: Model, weights: Arrays) -> Model:
    """Unlike `model.replace`, this does not wait for `weights` in order to validate them."""
    return copy.replace(model, params=model.params | {"weights": model.weights | weights})


def _find_existing_links(model: Model, where: Names) -> Arrays:
    return _intersect_masks(model.links, model.architecture.select_link_masks(where))


def _intersect_masks(masks: Arrays, selected: Mapping[str, np.ndarray]) -> Arrays:
    """Return the `selected` part of `masks`, which may have a member axis."""
    return {
        name: masks[name] if x.all() else masks[name] & np.broadcast_to(x, masks[name].shape)
        for name, x in selected.items()
    }


def _stack_tracers(value: object) -> object:
    """Convert a list that holds tracers to an array, which NumPy cannot do."""
    value = materialize_iterators(value)
    return jnp.asarray(jax.tree.map(to_default_float, value)) if is_traced(value) else value


def _broadcast_to_members(model: Model, parameter: str, values: AnyArray) -> AnyArray:
    member_shape = np.shape(model.seed)
    if values.shape not in ((), member_shape):
        alternative = f" or one value for each of {model.members} members" if member_shape else ""
        raise ValueError(f"`{parameter}` must be a scalar{alternative}, got shape {values.shape}.")
    return get_array_module(values).broadcast_to(values, member_shape)


def _build_lesion_masks(
    model: Model,
    shapes: Shapes,
    proportion: ArrayLike | None,
    selection: ArrayLike | None,
    key: Array | None,
    selection_parameter: str,
) -> Arrays:
    """Return, for each name in `shapes`, a mask of the elements to remove."""
    if (proportion is None) == (selection is None):
        raise ValueError(f"Give either `proportion` and `key`, or `{selection_parameter}`.")
    if selection is not None:
        selection = materialize_iterators(selection)
        return {
            name: jnp.broadcast_to(
                _convert_to_mask(name, shape, selection, selection_parameter),
                np.shape(model.seed) + shape,
            )
            for name, shape in shapes.items()
        }
    probability = _validate_proportion(model, proportion)
    if key is None:
        raise ValueError("`proportion` selects at random: give key=jax.random.key(0).")
    validate_distinct_members(model)
    return _sample_masks(tuple(shapes.items()), probability, validate_key(key), model.seed)


def _validate_proportion(model: Model, proportion: ArrayLike | None) -> AnyArray:
    values = to_default_float(_stack_tracers(proportion))
    is_in_range = is_traced(values) or np.all((values >= 0) & (values <= 1))
    if not is_in_range or (values.ndim and model.members is None):
        raise ValueError(
            "`proportion` must be a scalar in [0, 1], or one such value for each member of an "
            f"ensemble, got {proportion!r}."
        )
    return _broadcast_to_members(model, "proportion", values)


def _convert_to_mask(
    name: str, shape: tuple[int, ...], selection: ArrayLike, parameter: str
) -> AnyArray:
    array = get_array_module(selection).asarray(selection)
    if array.dtype == bool:
        if array.shape != shape:
            raise ValueError(f"A mask for {name!r} must have shape {shape}, got {array.shape}.")
        return array
    index_shape = () if len(shape) == 1 else (len(shape),)
    has_index_shape = index_shape in (array.shape, array.shape[1:])
    if array.size and not (has_index_shape and array.dtype.kind in "iu"):
        raise ValueError(
            f"`{parameter}` must be a Boolean mask, or one list of integer indices"
            f"{' in pairs' if index_shape else ''} for all members, got {selection!r}."
        )
    indices = array.reshape(-1, len(shape)).astype(int)
    if not is_traced(indices):
        if np.any((indices < 0) | (indices >= shape)):
            raise ValueError(
                f"{name!r} has shape {shape}, so `{parameter}` is out of range: {selection!r}."
            )
        if len(np.unique(indices, axis=0)) < len(indices):
            raise ValueError(
                f"`{parameter}` must not repeat an index, got {selection!r}. If this is a mask, "
                "give it the dtype bool."
            )
    return jnp.zeros(shape, bool).at[tuple(indices.T)].set(True)


@jax.jit(static_argnums=0)
def _sample_masks(
    shapes: tuple[tuple[str, tuple[int, ...]], ...], probability: Array, key: Array, seed: Array
) -> Arrays:
    sizes = {name: math.prod(shape) for name, shape in shapes}

    def sample_member(key: Array, probability: Array) -> Arrays:
        mask = jax.random.uniform(key, (sum(sizes.values()),)) < probability
        return {name: mask[compute_slices(sizes)[name]].reshape(shape) for name, shape in shapes}

    return _map_members(sample_member, key, Stream.LESION, seed, probability)


@jax.jit
def _add_noise(
    state: GroupState, key: Array, seed: Array, noise_range: Array, weights: Arrays, links: Arrays
) -> Arrays:
    """Draw for all `weights`, so that each link has its own draw, and change those in `links`."""

    def add_member_noise(key: Array, noise_range: Array, weights: Arrays, links: Arrays) -> Arrays:
        vector, unravel = ravel_pytree(weights)
        noisy_weights = unravel(out_noise(state.replace(key=key, noise_range=noise_range), vector))
        return {name: jnp.where(links[name], noisy_weights[name], weights[name]) for name in links}

    arguments = noise_range, weights, links
    return _map_members(add_member_noise, key, Stream.WEIGHT_NOISE, seed, *arguments)


@jax.jit
def _draw_weights(
    key: Array, seed: Array, weights: Arrays, links: Arrays, means: Arrays, ranges: Arrays
) -> Arrays:
    """Draw for all `weights`, so that each link has its own draw, and change those in `links`."""

    def draw_member(
        key: Array, weights: Arrays, links: Arrays, means: Arrays, ranges: Arrays
    ) -> Arrays:
        vector, unravel = ravel_pytree(weights)
        # A subkey, so that the draws are independent of the initial weights from the same key.
        key = jax.random.fold_in(key, 1)
        samples = unravel(jax.random.uniform(key, vector.shape, vector.dtype, -1, 1))
        return {
            name: jnp.where(links[name], means[name] + ranges[name] * samples[name], weights[name])
            for name in links
        }

    return _map_members(draw_member, key, Stream.INIT, seed, weights, links, means, ranges)


def _map_members(
    function: Callable[..., Arrays], key: Array, stream: Stream, seed: Array, *arguments: PyTree
) -> Arrays:
    """Call `function` for each member, with that member's key and part of `arguments`."""

    def call_member(seed: Array, *arguments: PyTree) -> Arrays:
        return function(derive_member_key(key, stream, seed), *arguments)

    return (jax.vmap(call_member) if seed.ndim else call_member)(seed, *arguments)


@jax.jit
def _apply_lesion_masks(arrays: Arrays, masks: Arrays) -> Arrays:
    return jax.tree.map(lambda x, mask: jnp.where(mask, jnp.zeros_like(x), x), arrays, masks)
