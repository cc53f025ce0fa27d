"""The digests in files of format version 1. They are computed only to recognize those files."""

import functools

import jax
import numpy as np
import optax

from lensjax.network.architecture import Architecture
from lensjax.optimizers import LensOptimizer
from lensjax.training.architecture_json import encode_architecture
from lensjax.training.config import TrainConfig
from lensjax.training.digests import (
    CallDescription,
    describe_config,
    hash_values,
    list_run_state,
    list_schedule_targets,
)
from lensjax.training.optimizer_stages import build_abstract_weights, get_weight_shapes
from lensjax.training.run import Run
from lensjax.training.saved_keys import convert_to_saved_records
from lensjax.training.schedules import Schedules, evaluate_schedules
from lensjax.training.update_rules import call_optax
from lensjax.utils.arrays import get_default_float, use_standard_promotion
from lensjax.utils.types import PyTree

_SCHEDULE_SAMPLE_COUNT = 256


def hash_version1_config(config: TrainConfig, architecture: Architecture) -> str:
    targets = list_schedule_targets(config.schedules, architecture)
    return hash_values(_describe_config(config, architecture), targets)


def convert_to_version1(call: CallDescription, run: Run, config: TrainConfig) -> CallDescription:
    """Describe the same call, from `run`, as version 1 did. This omits the schedules."""
    model = run.model
    network = encode_architecture(model.architecture, lambda f: {"function": f.name})
    return {part: value for part, value in call.items() if part != "schedule"} | {
        "network": hash_values(network, model.settings),
        **_describe_config(config, model.architecture),
        "starting model": hash_values(*list_run_state(run)),
    }


def hash_version1_schedules(schedules: Schedules, initial_run: Run, run: Run) -> str:
    start, end = int(np.max(initial_run.updates)), int(np.max(run.updates))
    counts = np.linspace(start, end - 1, _SCHEDULE_SAMPLE_COUNT if end > start else 0).astype(int)
    targets = list_schedule_targets(schedules, run.model.architecture)
    return hash_values(targets, evaluate_schedules(schedules, counts))


def _describe_config(config: TrainConfig, architecture: Architecture) -> CallDescription:
    if isinstance(config.optimizer, LensOptimizer):
        return describe_config(config)
    return describe_config(config) | {"optimiser": _hash_program(config.optimizer, architecture)}


@functools.lru_cache(maxsize=8)
def _hash_program(optimizer: optax.GradientTransformation, architecture: Architecture) -> str:
    def first_step(weights: PyTree, grads: PyTree, value: PyTree) -> PyTree:  # The name is hashed.
        outputs = call_optax(optimizer, grads, optimizer.init(weights), weights, value=value)
        return convert_to_saved_records(outputs)

    weights = build_abstract_weights(get_weight_shapes(architecture))
    value = jax.ShapeDtypeStruct((), get_default_float())
    with use_standard_promotion():
        return hash_values(jax.jit(first_step).lower(weights, weights, value).as_text())
