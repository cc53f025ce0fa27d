"""The benchmarked networks and example sets, in the JSON schema of the published models."""

import copy
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import lensjax as lj
from lensjax.outputs.output_type import OutputType
from lensjax.utils.types import NetworkType, PyTree
from tests.conformance.descriptions import build_network, load_published_model

type Description = dict[str, PyTree]
"""A network as JSON, with LENS's names for settings."""


class GroupDescription(NamedTuple):
    size: int
    types: str = ""
    settings: Mapping[str, float] = frozendict()


@dataclass
class Workload:
    description: Description
    examples: lj.Examples
    batch_size: int | None = None
    seed_count: int | None = None
    # lensjax runs these user-defined types where LENS runs the built-in type of the same key.
    custom_types: Mapping[str, OutputType] = frozendict()

    def build_network(self, **setting_overrides: float) -> lj.Network:
        description = copy.deepcopy(self.description)
        description["network"]["settings"] |= setting_overrides
        for group in description["groups"]:
            group["declared"] = [self.custom_types.get(name, name) for name in group["declared"]]
        return build_network(description)

    def build_model(self) -> lj.Model:
        network, key = self.build_network(), jax.random.key(0)
        return lj.ensemble(network, key, self.seed_count) if self.seed_count else network.init(key)


class WorkloadSpec(NamedTuple):
    build_workload: Callable[[], Workload]
    target_speedup: float | None = None  # Relative to LENS.


def get_reference_directory() -> Path:
    if "LENSJAX_REFERENCE" not in os.environ:
        raise FileNotFoundError(
            "set LENSJAX_REFERENCE to the directory of published models and data"
        )
    return Path(os.environ["LENSJAX_REFERENCE"]).resolve()


def build_description(
    groups: Mapping[str, GroupDescription],
    chains: Sequence[str],
    network_type: NetworkType = NetworkType.STANDARD,
    *,
    intervals: int = 1,
    ticks_per_interval: int = 1,
    elman_connections: Sequence[tuple[str, str]] = (),
    **settings: float,
) -> Description:
    """Describe a network. Each chain, such as "a b c", adds the projections a->b and b->c."""
    return {
        "network": {
            "type": network_type.value,
            "intervals": intervals,
            "ticksPerInterval": ticks_per_interval,
            "settings": {"randRange": 0.1} | settings,
        },
        "groups": [
            {
                "name": name,
                "size": group.size,
                "declared": group.types.split(),
                "settings": dict(group.settings),
            }
            for name, group in groups.items()
        ],
        "projections": [
            {"source": source, "target": target}
            for chain in chains
            for source, target in itertools.pairwise(chain.split())
        ],
        "elman": list(elman_connections),
        "training": {"algorithm": "dougsMomentum"},
    }


def describe_feedforward(
    input_size: int,
    hidden_size: int,
    output_size: int,
    output_types: str = "OUTPUT",
    **settings: float,
) -> Description:
    groups = {
        "input": GroupDescription(input_size, "INPUT"),
        "hidden": GroupDescription(hidden_size),
        "output": GroupDescription(output_size, output_types),
    }
    return build_description(groups, ["input hidden output"], **settings)


def describe_simple_recurrent(
    pattern_size: int,
    hidden_size: int,
    *,
    output_types: str,
    network_type: NetworkType,
    intervals: int,
) -> Description:
    groups = {
        "input": GroupDescription(pattern_size, "INPUT"),
        "context": GroupDescription(hidden_size, "ELMAN"),
        "hidden": GroupDescription(hidden_size),
        "output": GroupDescription(pattern_size, output_types),
    }
    chains = ["input hidden output", "context hidden"]
    return build_description(
        groups, chains, network_type, intervals=intervals, elman_connections=[("hidden", "context")]
    )


def sample_binary_patterns(*shape: int, density: float = 0.3) -> np.ndarray:
    """Return Bernoulli samples with probability `density`, seeded by `shape`."""
    return (np.random.default_rng(shape).random(shape, np.float32) < density).astype(np.float32)


def load_published_workload(name: str) -> Workload:
    description, _, examples = load_published_model(get_reference_directory(), name)
    return Workload(description, examples)


def load_workload(
    description: Description, file_name: str, batch_size: int | None = None
) -> Workload:
    """Pair a network with a published example file."""
    path = get_reference_directory() / "data" / file_name
    return Workload(description, lj.read_examples(path, build_network(description)), batch_size)


def build_digits() -> Workload:
    description = describe_feedforward(64, 20, 10, "OUTPUT SOFT_MAX")
    return load_workload(description, "hand-digits.trn.bex.gz")


def build_online_reading() -> Workload:
    return load_workload(describe_feedforward(105, 100, 61), "pmsp-words.ex.gz", batch_size=1)


def build_triangle() -> Workload:
    groups = {
        "vision": GroupDescription(2560, "INPUT"),
        "h1": GroupDescription(200),
        "h2": GroupDescription(250),
        "op": GroupDescription(200),
        "os": GroupDescription(500),
        "phonology": GroupDescription(61, "OUTPUT"),
        "semantics": GroupDescription(200, "OUTPUT"),
        "ps": GroupDescription(500),
        "sp": GroupDescription(200),
    }
    chains = ["vision h1 h2 op phonology ps semantics sp phonology", "h2 os semantics"]
    description = build_description(
        groups, chains, NetworkType.CONTINUOUS, intervals=10, ticks_per_interval=3
    )
    inputs = {"vision": sample_binary_patterns(200, 2560, density=0.15)}
    targets = {
        "phonology": sample_binary_patterns(200, 61, density=0.1),
        "semantics": sample_binary_patterns(200, 200, density=0.1),
    }
    examples = lj.Examples.from_arrays(inputs, targets).with_timing(max=10, grace=8)
    return Workload(description, examples, batch_size=1)


def build_hub(
    *,
    batch_size: int | None = None,
    example_count: int = 144,
    hub_size: int = 64,
    ticks_per_interval: int = 4,
) -> Workload:
    visible_types = "INPUT OUTPUT SOFT_CLAMP IN_INTEGR"
    groups = {
        "verbal": GroupDescription(150, visible_types),
        "visual": GroupDescription(64, visible_types),
        "hub": GroupDescription(hub_size, "IN_INTEGR"),
    }
    description = build_description(
        groups,
        ["verbal hub hub verbal", "visual hub visual"],
        NetworkType.CONTINUOUS,
        intervals=7,
        ticks_per_interval=ticks_per_interval,
        clampStrength=0.9,
    )
    patterns = {
        name: sample_binary_patterns(example_count, 1, groups[name].size)
        for name in ("verbal", "visual")
    }
    inputs = {name: np.hstack([values, np.nan * values]) for name, values in patterns.items()}
    inputs["verbal"][::2] = inputs["visual"][1::2] = np.nan
    targets = {name: values.repeat(2, 1) for name, values in patterns.items()}
    examples = lj.Examples.from_arrays(inputs, targets).with_timing(
        max=np.tile([3, 4], (example_count, 1)), grace=np.tile([3, 2], (example_count, 1))
    )
    return Workload(description, examples, batch_size)


def build_elman(
    vocabulary_size: int,
    hidden_size: int,
    *,
    length_range: tuple[int, int],
    batch_size: int | None,
    example_count: int = 500,
) -> Workload:
    """Build next-word prediction on random sentences. `length_range` is inclusive."""
    min_length, max_length = length_range
    description = describe_simple_recurrent(
        vocabulary_size,
        hidden_size,
        output_types="OUTPUT SOFT_MAX",
        network_type=NetworkType.STANDARD,
        intervals=max_length,
    )
    rng = np.random.default_rng(0)
    lengths = rng.integers(min_length, max_length + 1, example_count)
    sentences = [rng.integers(vocabulary_size, size=length + 1) for length in lengths]
    examples = lj.Examples.from_arrays(
        {"input": lj.OneHot([sentence[:-1] for sentence in sentences], vocabulary_size)},
        {"output": lj.OneHot([sentence[1:] for sentence in sentences], vocabulary_size)},
    )
    return Workload(description, examples, batch_size)


def build_kohonen(*, batch_size: int) -> Workload:
    map_settings = {"numColumns": 20, "neighborhood": 2}
    groups = {
        "input": GroupDescription(64, "INPUT"),
        "map": GroupDescription(400, "DISTANCE KOHONEN -BIASED", map_settings),
    }
    examples = lj.Examples.from_arrays({"input": np.random.default_rng(0).random((1000, 64))})
    return Workload(build_description(groups, ["input map"]), examples, batch_size)


def build_boltzmann() -> Workload:
    groups = {
        "input": GroupDescription(64, "INPUT"),
        "hidden": GroupDescription(64),
        "output": GroupDescription(32, "OUTPUT"),
    }
    chains = ["input hidden hidden output hidden"]
    description = build_description(
        groups, chains, NetworkType.BOLTZMANN, intervals=6, ticks_per_interval=4
    )
    examples = lj.Examples.from_arrays(
        {"input": sample_binary_patterns(100, 64)}, {"output": sample_binary_patterns(100, 32)}
    )
    return Workload(description, examples.with_timing(max=5, grace=2))


def build_xor(*, seed_count: int | None = None) -> Workload:
    inputs, targets = [[0, 0], [0, 1], [1, 0], [1, 1]], [[0], [1], [1], [0]]
    examples = lj.Examples.from_arrays({"input": inputs}, {"output": targets})
    return Workload(describe_feedforward(2, 2, 1, randRange=1), examples, seed_count=seed_count)


@lj.output_type(min_output=0, max_output=1)
def custom_logistic(state: lj.GroupState, x: Array) -> Array:
    return 0.5 + 0.5 * jnp.tanh(0.5 * state.gain * x)


def build_noisy_attractor() -> Workload:
    groups = {
        "spelling": GroupDescription(40, "INPUT"),
        "hidden": GroupDescription(80, "IN_NOISE LOGISTIC"),
        "meaning": GroupDescription(68, "OUTPUT"),
        "cleanup": GroupDescription(30),
    }
    description = build_description(
        groups,
        ["spelling hidden meaning cleanup meaning"],
        NetworkType.CONTINUOUS,
        intervals=8,
        ticks_per_interval=3,
        trainGroupCrit=0.5,
        noiseRange=0.1,
        learningRate=0.3,
    )
    examples = lj.Examples.from_arrays(
        {"spelling": sample_binary_patterns(60, 40)},
        {"meaning": sample_binary_patterns(60, 68, density=0.15)},
    ).with_timing(max=8, min=2, grace=1)
    return Workload(description, examples, custom_types={"LOGISTIC": custom_logistic})


def build_deep_autoencoder() -> Workload:
    groups = {
        "input": GroupDescription(200, "INPUT"),
        "encoder": GroupDescription(120, "TANH"),
        "code": GroupDescription(24, "LOGISTIC_COST"),
        "decoder": GroupDescription(120, "TANH"),
        "output": GroupDescription(200, "OUTPUT LINEAR"),
    }
    description = build_description(groups, ["input encoder code decoder output"])
    patterns = sample_binary_patterns(960, 200)
    examples = lj.Examples.from_arrays({"input": patterns}, {"output": patterns})
    return Workload(description, examples, batch_size=32)


def build_sequence_memory() -> Workload:
    description = describe_simple_recurrent(
        26, 100, output_types="OUTPUT", network_type=NetworkType.SRBPTT, intervals=12
    )
    inputs = sample_binary_patterns(320, 12, 26)
    examples = lj.Examples.from_arrays({"input": inputs}, {"output": np.roll(inputs, 3, axis=1)})
    return Workload(description, examples, batch_size=16)


WORKLOADS = {
    "rogers": WorkloadSpec(lambda: load_published_workload("rogers"), 14),
    "jackson": WorkloadSpec(lambda: load_published_workload("jackson"), 12),
    "pmsp-attractor": WorkloadSpec(lambda: load_published_workload("pmsp-attractor"), 30),
    "pmsp-feedforward": WorkloadSpec(lambda: load_published_workload("pmsp-feedforward"), 30),
    "triangle": WorkloadSpec(build_triangle, 14),
    "hub": WorkloadSpec(build_hub, 22),
    "hub-online": WorkloadSpec(lambda: build_hub(batch_size=1), 10),
    "digits": WorkloadSpec(build_digits, 16),
    "reading-online": WorkloadSpec(build_online_reading, 6),
    "elman-small": WorkloadSpec(lambda: build_elman(8, 20, length_range=(5, 5), batch_size=10), 4),
    "elman-online": WorkloadSpec(
        lambda: build_elman(30, 150, length_range=(3, 12), batch_size=1), 6.5
    ),
    "elman-large": WorkloadSpec(
        lambda: build_elman(1000, 300, length_range=(5, 20), batch_size=50), 32
    ),
    "kohonen": WorkloadSpec(lambda: build_kohonen(batch_size=100), 8),
    "kohonen-online": WorkloadSpec(lambda: build_kohonen(batch_size=1), 4.5),
    "boltzmann": WorkloadSpec(build_boltzmann, 18),
    "xor": WorkloadSpec(build_xor, 15),
    "xor-1000-seeds": WorkloadSpec(lambda: build_xor(seed_count=1000), 200),
    # Held out from performance tuning, and without targets.
    "noisy-attractor": WorkloadSpec(build_noisy_attractor),
    "deep-autoencoder": WorkloadSpec(build_deep_autoencoder),
    "sequence-memory": WorkloadSpec(build_sequence_memory),
}
