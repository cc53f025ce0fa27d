"""The correspondence between the states of two optimizers.

A node is a record in a state, such as `ScaleByAdamState`, and is identified by its pytree path. A
stage is a node that has an array for each projection and does not wrap another node. A stage is
named after the transformation that updates it, because adam and adamax share a type of record.
"""

import functools
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import GetAttrKey, SequenceKey, keystr

from lensjax.network.architecture import Architecture
from lensjax.optimizers import LensOptimizer
from lensjax.training.saved_keys import convert_to_saved_records
from lensjax.training.update_rules import call_optax
from lensjax.utils.arrays import get_default_float, use_standard_promotion
from lensjax.utils.types import AnyArray, PyTree

type Shapes = frozendict[str, tuple[int, ...]]

_LENS_STAGE_NAME, _LENS_STAGE_FIELD = "lens", ".made_with"


class _Node(NamedTuple):
    """`fields` are the paths of its leaves, relative to `path`. Only a stage has a name."""

    path: str
    fields: tuple[str, ...]
    stage_name: str | None


def flatten_with_paths(state: PyTree) -> dict[str, PyTree]:
    """Return a state's leaves by their saved paths."""
    leaves = jax.tree.leaves_with_path(convert_to_saved_records(state))
    return {keystr(path): leaf for path, leaf in leaves}


def get_weight_shapes(architecture: Architecture) -> Shapes:
    return frozendict(
        {p.key: architecture.get_projection_shape(p) for p in architecture.projections}
        | dict.fromkeys(architecture.trainable_settings, ())
    )


def build_abstract_weights(shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
    return {key: jax.ShapeDtypeStruct(shape, get_default_float()) for key, shape in shapes.items()}


def get_stage_names(
    optimizer: optax.GradientTransformation, architecture: Architecture
) -> dict[str, str]:
    """Return the name of each stage by its path, in order."""
    if isinstance(optimizer, LensOptimizer):
        return {"": _LENS_STAGE_NAME}
    nodes = _find_nodes(optimizer, get_weight_shapes(architecture))
    return {node.path: node.stage_name for node in nodes if node.stage_name is not None}


def match_state_paths(
    optimizer: optax.GradientTransformation,
    architecture: Architecture,
    leaves: Mapping[str, AnyArray],
    previous_leaves: Mapping[str, AnyArray],
    previous_names: Mapping[str, str],
) -> tuple[dict[str, str], bool]:
    """Return the previous path of each leaf that has one, and whether the algorithm is the same.

    The leaves have a member axis. `previous_names` is empty if the names are unknown.
    """
    names, used_paths = get_stage_names(optimizer, architecture), set[str]()
    source_paths: dict[str, str] = {}
    if isinstance(optimizer, LensOptimizer):
        nodes = [_Node("", tuple(leaves), _LENS_STAGE_NAME)]
    else:
        nodes = _find_nodes(optimizer, get_weight_shapes(architecture))

    new_names = _find_new_parameters(get_weight_shapes(architecture), previous_leaves)
    nodes = [_omit_parameters(node, new_names) for node in nodes]

    def is_match(node: _Node, path: str) -> bool:
        for field in node.fields:
            previous = previous_leaves.get(path + field)
            if previous is None or previous.shape != leaves[node.path + field].shape:
                return False
        if node.stage_name is None:
            return True
        if previous_names:
            return _get_lineage(previous_names, path) == _get_lineage(names, node.path)
        return sum(other.startswith(path) for other in previous_leaves) == len(node.fields)

    for node in nodes:
        field = node.fields[0]
        paths = (path.removesuffix(field) for path in previous_leaves if path.endswith(field))
        if matches := [path for path in paths if is_match(node, path)]:
            source = min(matches, key=lambda path: (path in used_paths, path != node.path))
            used_paths.add(source)
            source_paths |= {node.path + field: source + field for field in node.fields}
    is_restored = [n.path + n.fields[0] in source_paths for n in nodes if n.stage_name is not None]
    if any(is_restored):
        return source_paths, all(is_restored)
    had_stages = previous_names or any(_is_float_array(x, 2) for x in previous_leaves.values())
    return ({}, False) if is_restored or had_stages else (source_paths, True)


def _find_new_parameters(names: Iterable[str], previous_paths: Iterable[str]) -> list[str]:
    """Return the path components of the parameters that `transfer_state` has added."""
    text = "".join(previous_paths)
    return [component for name in names if (component := f"[{name!r}]") not in text]


def _omit_parameters(node: _Node, components: Sequence[str]) -> _Node:
    """The omitted leaves keep their initial values. A node of only new parameters is unchanged."""
    fields = tuple(field for field in node.fields if not any(x in field for x in components))
    return node._replace(fields=fields) if any("[" in field for field in fields) else node


def _get_lineage(names: Mapping[str, str], path: str) -> tuple[str, set[str]] | None:
    """A stage's state also depends on the stages that transform its input."""
    if path not in names:
        return None
    return names[path], set(list(names.values())[: list(names).index(path) + 1])


def _is_float_array(leaf: AnyArray, min_ndim: int) -> bool:
    return leaf.ndim >= min_ndim and jnp.issubdtype(leaf.dtype, jnp.floating)


@functools.lru_cache(maxsize=32)
def _find_nodes(optimizer: optax.GradientTransformation, shapes: Shapes) -> list[_Node]:
    state, names_by_fields = _trace_update(optimizer, shapes)
    leaves_by_node: dict[str, dict[str, AnyArray]] = {}
    for path, leaf in jax.tree.leaves_with_path(convert_to_saved_records(state)):
        if GetAttrKey("hyperparams") in path:  # They belong to the optimizer, not to the run.
            continue
        chain_depth = len(list(itertools.takewhile(lambda k: isinstance(k, SequenceKey), path)))
        depths = (depth for depth, key in enumerate(path) if isinstance(key, GetAttrKey))
        depth = max(depths, default=chain_depth)
        leaves_by_node.setdefault(keystr(path[:depth]), {})[keystr(path[depth:])] = leaf

    def get_stage_name(path: str, leaves: Mapping[str, AnyArray]) -> str | None:
        is_wrapper = any(other != path and other.startswith(path) for other in leaves_by_node)
        if is_wrapper or not any(_is_float_array(leaf, 1) for leaf in leaves.values()):
            return None
        if _LENS_STAGE_FIELD in leaves:
            return _LENS_STAGE_NAME
        return names_by_fields.get(tuple(leaves), "")

    return [_Node(p, tuple(x), get_stage_name(p, x)) for p, x in leaves_by_node.items()]


def _trace_update(
    optimizer: optax.GradientTransformation, shapes: Shapes
) -> tuple[PyTree, dict[tuple[str, ...], str]]:
    """Return the abstract state, and the innermost function that returns each record's fields.

    A chain keeps its transformations in closures, and `inject_hyperparams` builds them on each
    call, so they are found by observing which functions return `(updates, state)`.
    """
    names_by_fields: dict[tuple[str, ...], str] = {}
    scaled_paths: set[tuple[str, ...]] = set()

    def record_return(frame: FrameType, event: str, value: object) -> None:
        match event, value:
            case "return", tuple([dict(updates), state]) if updates.keys() == shapes.keys():
                name = frame.f_code.co_qualname.removesuffix(".<locals>.update_fn")
                update_paths = tuple(flatten_with_paths(updates))
                # After the learning rate, as in lars, a state holds steps instead of gradients.
                suffix = " after scale" if update_paths in scaled_paths else ""
                names_by_fields.setdefault(tuple(flatten_with_paths(state)), name + suffix)
                if name in ("scale", "scale_by_schedule"):
                    scaled_paths.add(update_paths)

    def init_and_update(weights: PyTree) -> PyTree:
        state, value = optimizer.init(weights), jnp.ones((), get_default_float())
        previous_profiler = sys.getprofile()
        sys.setprofile(record_return)
        try:
            call_optax(optimizer, weights, state, weights, value=value)
        finally:
            sys.setprofile(previous_profiler)
        return state

    with use_standard_promotion():
        return jax.eval_shape(init_and_update, build_abstract_weights(shapes)), names_by_fields
