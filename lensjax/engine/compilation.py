"""The one compilation path: `jax.jit` with XLA options, over an ensemble's threads or devices."""

import functools
import operator
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from lensjax.engine.ensemble_layout import REPLICATED, SHARDED, EnsembleLayout
from lensjax.engine.plan import ExecutionPlan, Strategy
from lensjax.utils.arrays import to_host
from lensjax.utils.types import AnyArray, PyTree
from lensjax.utils.validation import is_key

# Below this many multiply-adds in a microbatch, XLA's own threads cost more than they save.
_MIN_FLOPS_FOR_THREADING = 2**23


def compile_for_ensemble[Shared, Member, Output](
    function: Callable[..., Output], plan: ExecutionPlan, layout: EnsembleLayout, *static: Hashable
) -> Callable[[Shared, Member], Output]:
    """Compile `function(plan, *static, shared, member)`, and map it over the members.

    The result takes `(shared, members)`. Programs are cached by all arguments of this call.
    """
    compiled = _build_program(function, plan, layout, static)

    def run_ensemble(shared: Shared, members: Member) -> Output:
        members = layout.distribute(layout.pad_members(members), SHARDED)
        if layout.thread_count > 1:
            return layout.remove_padding(_run_on_threads(compiled, layout, shared, members))
        try:
            return layout.remove_padding(compiled(layout.distribute(shared, REPLICATED), members))
        except TypeError as error:
            if "forward-mode" in str(error):
                error.add_note(
                    "This network supports only reverse mode: use jax.grad or jax.jacrev."
                )
            raise

    return run_ensemble


# Each program holds about 100 memory mappings, of which a process may have 65,530.
@functools.lru_cache(maxsize=128)
def _build_program(
    function: Callable[..., PyTree],
    plan: ExecutionPlan,
    layout: EnsembleLayout,
    static: tuple[Hashable, ...],
) -> jax.stages.Wrapped:
    @functools.wraps(function, assigned=("__name__",))
    def run_members(shared: PyTree, members: PyTree) -> PyTree:
        return layout.map_members(functools.partial(function, plan, *static), shared, members)

    del run_members.__wrapped__
    return jax.jit(run_members, compiler_options=_choose_compiler_options(plan, layout))


def _choose_compiler_options(
    plan: ExecutionPlan, layout: EnsembleLayout
) -> dict[str, str | int | bool]:
    """Return options for XLA's CPU backend. They affect only speed and rounding."""
    # Eigen's matrix products use several cores better than YNNPACK's. YNNPACK's reductions are
    # faster than XLA's, except on the arrays that hold every tick of many examples.
    stores_ticks = plan.strategy in (Strategy.BPTT, Strategy.BOLTZMANN) and plan.microbatch_size > 1
    options: dict[str, str | int | bool] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": ""
        if stores_ticks
        else "LIBRARY_FUSION_TYPE_REDUCE",
    }
    flops = layout.vmap_size * plan.microbatch_size * plan.tick_count * plan.layout.weight_count
    if layout.thread_count > 1 or flops < _MIN_FLOPS_FOR_THREADING:
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options


def _run_on_threads(
    compiled: jax.stages.Wrapped, layout: EnsembleLayout, shared: PyTree, members: PyTree
) -> PyTree:
    size, members = (
        layout.padded_member_count // layout.thread_count,
        jax.tree.map(to_host, members),
    )
    shards = [
        jax.tree.map(operator.itemgetter(slice(start, start + size)), members)
        for start in range(0, layout.padded_member_count, size)
    ]
    # Compiled on this thread, because others do not see the caller's context managers.
    executable = compiled.lower(shared, shards[0]).compile()
    with ThreadPoolExecutor(layout.thread_count) as pool:
        results = pool.map(lambda shard: jax.block_until_ready(executable(shared, shard)), shards)
        return jax.tree.map(_concatenate, *results)


def _concatenate(*shards: AnyArray) -> AnyArray:
    return jnp.concatenate(shards) if is_key(shards[0]) else np.concatenate(shards)
