"""The names under which records are saved and hashed.

Each table maps a saved key to an attribute. The keys and their order are part of the file format,
so renaming an attribute changes only the right-hand side.
"""

import collections
from collections.abc import Mapping

import jax

from lensjax.engine.block_state import BlockState
from lensjax.engine.clock import TickInfo
from lensjax.engine.tick_history import TickHistory, TickResiduals
from lensjax.network.architecture import Architecture, GroupSpec, ProjectionSpec, Source
from lensjax.network.model import Model
from lensjax.network.settings import Settings
from lensjax.optimizers import LensOptimizerState
from lensjax.polarity import Polarity, PolarityAccumulator
from lensjax.utils.types import PyTree

SAVED_KEYS: dict[type, dict[str, str]] = {
    Architecture: {
        "type": "type",
        "intervals": "intervals",
        "ticks_per_interval": "ticks_per_interval",
        "backprop_ticks": "backprop_ticks",
        "groups": "groups",
        "projections": "projections",
    },
    GroupSpec: {
        "name": "name",
        "size": "size",
        "flags": "flags",
        "input_types": "input_types",
        "output_types": "output_types",
        "cost_types": "cost_types",
        "has_min": "has_min",
        "has_max": "has_max",
        "noise": "noise",
        "num_columns": "num_columns",
        "periodic_boundary": "periodic_boundary",
        "input_sources": "input_sources",
        "output_sources": "output_sources",
        "target_sources": "target_sources",
    },
    ProjectionSpec: {
        "key": "key",
        "source": "source",
        "target": "target",
        "pattern": "pattern",
        "name": "name",
    },
    Source: {"group": "group", "field": "signal"},
    Model: {
        "params": "params",
        "links": "links",
        "alive": "alive",
        "settings": "settings",
        "total_updates": "total_updates",
        "seed": "seed",
        "swept": "swept",
    },
    Settings: {"table": "table", "arrays": "arrays"},
    BlockState: {
        "output": "output",
        "output_memory": "output_memory",
        "input_memory": "input_memory",
        "input": "input",
    },
    TickHistory: {
        "ticks": "residuals",
        "external_inputs": "external_inputs",
        "targets": "targets",
        "key": "key_data",
    },
    TickResiduals: {"time": "info", "before": "states", "inputs": "inputs", "outputs": "outputs"},
    TickInfo: {
        "tick": "tick_index",
        "event": "event",
        "previous_event": "previous_event",
        "active": "is_active",
        "in_grace_period": "in_grace_period",
    },
    LensOptimizerState: {
        "updates": "update_count",
        "learning_rate": "learning_rate",
        "momentum": "momentum",
        "weight_decay": "weight_decay",
        "rate_increment": "rate_increment",
        "rate_decrement": "rate_decrement",
        "made_with": "constructor_values",
        "last_step": "last_step",
        "link_rates": "link_rates",
    },
    Polarity: {"groups": "groups", "sizes": "sizes", "unbounded": "unbounded_groups"},
    PolarityAccumulator: {
        "low": "min_output",
        "high": "max_output",
        "alive": "alive",
        "total": "total",
        "excess": "compensation",
    },
}
# Their pytree paths spell the saved keys.
_SAVED_RECORD_TYPES = {
    cls: collections.namedtuple(f"Saved{cls.__name__}", SAVED_KEYS[cls])
    for cls in (
        Source,
        Model,
        Settings,
        BlockState,
        TickHistory,
        TickResiduals,
        TickInfo,
        LensOptimizerState,
    )
}


def get_saved_values(record: object) -> dict[str, PyTree]:
    """Return a record's attributes by saved key."""
    return {key: getattr(record, name) for key, name in SAVED_KEYS[type(record)].items()}


def get_attribute_values(cls: type, saved_values: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Return the arguments that construct `cls`. A missing key raises `KeyError`."""
    return {name: saved_values[key] for key, name in SAVED_KEYS[cls].items()}


def convert_to_saved_records(tree: PyTree) -> PyTree:
    """Replace each record in `tree` with a named tuple whose fields are its saved keys."""

    def convert_node(node: PyTree) -> PyTree:
        if type(node) not in _SAVED_RECORD_TYPES:
            return node
        return _SAVED_RECORD_TYPES[type(node)](**convert_to_saved_records(get_saved_values(node)))

    return jax.tree.map(convert_node, tree, is_leaf=lambda node: type(node) in _SAVED_RECORD_TYPES)
