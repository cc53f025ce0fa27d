"""The pure functions, compiled into loops and called one at a time, beside `train`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import lensjax as lj
from benchmarks.measurement import measure_min_seconds, run_in_subprocess
from benchmarks.tables import print_header, print_row
from benchmarks.workloads import WORKLOADS
from tests.conformance.descriptions import build_optimizer

# How many updates or ticks a loop runs, by workload.
LOOP_LENGTHS = frozendict(xor=10_000, rogers=20)


def measure_calls(workload_name: str) -> dict[str, float]:
    """Return the duration of each call in seconds, without compilation."""
    workload, length = WORKLOADS[workload_name].build_workload(), LOOP_LENGTHS[workload_name]
    network, model, examples = workload.build_network(), workload.build_model(), workload.examples
    optimizer, key = build_optimizer(workload.description), jax.random.key(0)
    train_state = lj.init_train_state(model, optimizer)
    network_state = lj.init_network_state(model, len(examples))
    batch = examples.batch(jnp.arange(len(examples)))
    inputs = {name: values[:, 0] for name, values in batch.inputs.items()}
    run, links = lj.train(model, examples, optimizer, updates=1), lj.select_links(source="bias")
    longer_network = network.replace(intervals=2 * model.architecture.intervals)

    def compile_loop[T](step: Callable[[T], tuple[T, object]]) -> Callable[[T], object]:
        return jax.jit(
            lambda state: jax.lax.scan(lambda x, _: (step(x)[0], None), state, length=length)
        )

    train_loop = compile_loop(lambda state: lj.train_step(state, examples, optimizer))
    tick_loop = compile_loop(lambda state: lj.run_tick(model, state, inputs))
    differentiate = jax.jit(
        jax.grad(lambda params: lj.evaluate(model.replace(params=params), examples).error)
    )
    loops = {
        "`train`, an update": lambda: lj.train(model, examples, optimizer, updates=length),
        "`train_step` in `scan`, an update": lambda: train_loop(train_state),
        "`run_tick` in `scan`, a tick": lambda: tick_loop(network_state),
    }
    calls = {
        "`train_step`": lambda: lj.train_step(train_state, examples, optimizer),
        "`run_tick`": lambda: lj.run_tick(model, network_state, inputs),
        "`evaluate`": lambda: lj.evaluate(model, examples),
        "`jit(grad(evaluate))`": lambda: differentiate(model.params),
        "`init_train_state`": lambda: lj.init_train_state(model, optimizer),
        "`stack_models` of 10": lambda: lj.stack_models([model] * 10),
        "`Examples.stack` of 10": lambda: lj.Examples.stack([examples] * 10),
        "`transfer_state`": lambda: lj.transfer_state(run, longer_network),
        "`randomize_weights`": lambda: lj.randomize_weights(model, links, key=key),
    }
    seconds = {name: measure_min_seconds(loop) / length for name, loop in loops.items()}
    return seconds | {name: measure_min_seconds(call) for name, call in calls.items()}


def run_benchmark() -> None:
    columns = [run_in_subprocess(measure_calls, name) for name in LOOP_LENGTHS]
    print_header(["call", *(f"{name}, µs" for name in LOOP_LENGTHS)])
    for name in columns[0]:
        print_row([name, *(f"{column[name] * 1e6:,.1f}" for column in columns)])
