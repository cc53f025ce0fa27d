"""The digests that identify a call of `train` in saved runs and checkpoints.

The keys and the hashed values are part of the file format. Functions cannot be hashed, so they are
identified by fingerprints instead.
"""

import hashlib
import json

import jax
import numpy as np

from lensjax.network.architecture import Architecture
from lensjax.optimizers import LensOptimizer
from lensjax.training.architecture_json import encode_architecture, get_declared_values
from lensjax.training.config import TrainConfig
from lensjax.training.optimizer_state import flatten_optimizer_state
from lensjax.training.periodic_tests import PeriodicTests
from lensjax.training.run import UNNAMED, Run
from lensjax.training.saved_keys import convert_to_saved_records
from lensjax.training.schedules import Schedules
from lensjax.utils.types import PyTree
from lensjax.utils.validation import is_key

type CallDescription = dict[str, str]
"""A digest or a literal value for each part of a call."""


def hash_train_config(config: TrainConfig, architecture: Architecture) -> str:
    targets = list_schedule_targets(config.schedules, architecture)
    return hash_values(describe_config(config), targets)


def describe_call(run: Run, config: TrainConfig, tests: PeriodicTests) -> CallDescription:
    """Describe a call that starts from `run`."""
    model, architecture = run.model, run.model.architecture
    network = encode_architecture(architecture, encode_function=get_declared_values)
    return {
        "network": hash_values(network, model.settings),
        **describe_config(config),
        "polarity setting": str(config.polarity_point),
        "test set": _describe_tests(tests),
        "starting model": hash_values(*list_run_state(run), run.tick_history),
        "schedule": hash_values(list_schedule_targets(config.schedules, architecture)),
    }


def describe_config(config: TrainConfig) -> CallDescription:
    optimizer = config.optimizer
    is_lens = isinstance(optimizer, LensOptimizer)
    min_crit_batches = () if config.min_crit_batches == 1 else (config.min_crit_batches,)
    return {
        "example set": config.examples.fingerprint,
        "optimiser": hash_values(optimizer.algorithm, optimizer.init({})) if is_lens else "optax",
        "batch size": str(config.batch_size),
        "order": str(config.order),
        "key": hash_values(config.key),
        "criterion": str((config.criterion, config.stop_at_criterion, *min_crit_batches)),
    }


def _describe_tests(tests: PeriodicTests) -> str:
    fingerprints = {name: examples.fingerprint for name, examples in tests.sets.items()}
    if tests.metrics or fingerprints.keys() - {UNNAMED}:
        return hash_values(fingerprints, sorted(tests.metrics))
    return fingerprints.get(UNNAMED, "")


def list_run_state(run: Run) -> list[PyTree]:
    return [run.length, run.model, flatten_optimizer_state(run.opt_state), run.positions, run.carry]


def list_schedule_targets(
    schedules: Schedules, architecture: Architecture
) -> list[tuple[str, int | None]]:
    return [
        (name, None if is_hyperparameter else architecture.scope_indices[scope])
        for name, scope, is_hyperparameter in schedules
    ]


def hash_values(*values: PyTree) -> str:
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(convert_to_saved_records(values)):
        # The path distinguishes equal numbers under other names, such as another swept setting.
        digest.update(jax.tree_util.keystr(path).encode())
        if hasattr(leaf, "dtype"):
            digest.update(np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes())
        else:
            digest.update(json.dumps(leaf).encode())
    return digest.hexdigest()[:32]
