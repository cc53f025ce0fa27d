"""The Rogers model as an eager PyTorch training loop. Requires `pip install torch`."""

import importlib.util

import numpy as np
lazy import torch

import lensjax as lj
from benchmarks.measurement import measure_update_seconds, run_in_subprocess
from benchmarks.training import measure_lensjax
from benchmarks.workloads import load_published_workload
from lensjax.network.architecture import BIAS

type Weights = dict[tuple[str, str], torch.Tensor]
"""Weight matrices, by source and target group."""


def measure_pytorch() -> float:
    """Return the duration of one update, after checking the error against `lj.loss`."""
    workload = load_published_workload("rogers")
    model, examples = workload.build_model(), workload.examples
    network = workload.description["network"]
    ticks_per_interval = network["ticksPerInterval"]
    batch = examples.batch()
    inputs, targets = (
        {name: torch.tensor(np.array(values)) for name, values in patterns.items()}
        for patterns in (batch.inputs, batch.targets)
    )
    # All examples have the same timing, and with random weights none ends early.
    event_ticks = examples[0].max_time * ticks_per_interval
    grace_ticks = examples[0].grace_time * ticks_per_interval
    schedule = [
        (event_index, tick_index >= grace_ticks[event_index])
        for event_index, tick_count in enumerate(event_ticks)
        for tick_index in range(int(tick_count))
    ][: network["intervals"] * ticks_per_interval]
    unclamped_groups = [name for name in model.group_sizes if name != BIAS and name not in inputs]

    def init_weights() -> Weights:
        return {
            tuple(name.split("->")): torch.tensor(
                np.array(matrix), requires_grad=not model.get("frozen", name)
            )
            for name, matrix in model.weights.items()
        }

    def compute_error(weights: Weights) -> torch.Tensor:
        outputs = {
            name: torch.full((len(examples), size), 0.5) for name, size in model.group_sizes.items()
        }
        outputs[BIAS], error = torch.ones(1, 1), 0
        for event_index, is_scored in schedule:
            net_inputs = {
                name: sum(
                    outputs[source] @ matrix
                    for (source, target), matrix in weights.items()
                    if target == name
                )
                for name in unclamped_groups
            }
            outputs |= {
                name: torch.lerp(outputs[name], torch.sigmoid(net_input), 1 / ticks_per_interval)
                for name, net_input in net_inputs.items()
            }
            outputs |= {name: values[:, event_index] for name, values in inputs.items()}
            if is_scored:
                for name, values in targets.items():
                    error = error + (outputs[name] - values[:, event_index]).square().sum()
        return error / ticks_per_interval

    def run_updates(update_count: int) -> int:
        weights = init_weights()
        trainable_weights = [matrix for matrix in weights.values() if matrix.requires_grad]
        optimizer = torch.optim.SGD(trainable_weights, network["settings"]["learningRate"])
        for _ in range(update_count):
            optimizer.zero_grad()
            compute_error(weights).backward()
            optimizer.step()
        return update_count

    initial_error = compute_error(init_weights()).item()
    np.testing.assert_allclose(initial_error, lj.loss(model, examples), rtol=1e-4)
    run_updates(1)
    return measure_update_seconds(run_updates)


def run_benchmark() -> None:
    if not importlib.util.find_spec("torch"):
        print("PyTorch is not installed.")
        return
    pytorch_seconds = run_in_subprocess(measure_pytorch)
    lensjax_seconds = run_in_subprocess(measure_lensjax, "rogers").update_seconds
    print(
        f"rogers: PyTorch {pytorch_seconds * 1e6:,.0f} µs, "
        f"lensjax {lensjax_seconds * 1e6:,.0f} µs: {pytorch_seconds / lensjax_seconds:.1f} times"
    )
