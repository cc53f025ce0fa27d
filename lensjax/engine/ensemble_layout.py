"""The partition of an ensemble across devices or threads."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lensjax.engine.plan import ExecutionPlan
from lensjax.engine.planner import get_working_set_size
from lensjax.utils.arrays import to_host
from lensjax.utils.types import AnyArray, PyTree
from lensjax.utils.validation import is_key, is_traced

_MEMBER_AXIS = "members"
REPLICATED, SHARDED = PartitionSpec(), PartitionSpec(_MEMBER_AXIS)


class EnsembleLayout(NamedTuple):
    """How members are distributed. Each device or thread runs its members in sequential chunks.

    Attributes:
        member_count: The size before padding, or None if the arrays have no member axis.
        padded_member_count: A multiple of `vmap_size` and of the devices or threads.
        vmap_size: The members in one vectorized chunk.
    """

    member_count: int | None = None
    padded_member_count: int = 1
    vmap_size: int = 1
    mesh: Mesh | None = None
    thread_count: int = 1

    def map_members(
        self, function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, members: PyTree
    ) -> PyTree:
        """Apply `function(shared, member)` to each member, in compiled code."""

        def map_on_device(shared: PyTree, members: PyTree) -> PyTree:
            if len(jax.tree.leaves(members)[0]) == 1:
                return add_member_axis(function(shared, remove_member_axis(members)))
            batch_size = self.vmap_size if self.vmap_size > 1 else None
            return jax.lax.map(lambda x: function(shared, x), members, batch_size=batch_size)

        if self.member_count is None:
            return function(shared, members)
        if self.mesh is None:
            return map_on_device(shared, members)
        # This replaces any mesh that the user has set, which has other axis names.
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            results = jax.shard_map(
                map_on_device,
                mesh=self.mesh,
                in_specs=(REPLICATED, SHARDED),
                out_specs=SHARDED,
                check_vma=False,
            )(shared, members)
            return jax.lax.with_sharding_constraint(results, NamedSharding(self.mesh, REPLICATED))

    def pad_members[T](self, members: T) -> T:
        """Repeat the last member up to `padded_member_count`."""
        if self.member_count is None or self.member_count == self.padded_member_count:
            return members
        rows = np.minimum(np.arange(self.padded_member_count), self.member_count - 1)
        return jax.tree.map(lambda leaf: to_host(leaf)[rows], members)

    def remove_padding[T](self, results: T) -> T:
        """Return an ensemble's results on the host. Every process receives all members."""
        if self.member_count is None:
            return results
        return jax.tree.map(lambda leaf: to_host(leaf)[: self.member_count], results)

    def distribute[T](self, tree: T, partition: PartitionSpec) -> T:
        """Transfer concrete arrays to the mesh, if there is one."""
        if self.mesh is None or is_traced(tree):
            return tree
        sharding = NamedSharding(self.mesh, partition)

        def distribute_leaf(leaf: AnyArray) -> AnyArray:
            if getattr(leaf, "sharding", None) == sharding:
                return leaf
            if is_key(leaf):
                data = jax.numpy.asarray(distribute_leaf(jax.random.key_data(leaf)))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            values = np.asarray(leaf)
            return jax.make_array_from_callback(values.shape, sharding, lambda i: values[i])

        return jax.tree.map(distribute_leaf, tree)


def build_ensemble_layout(
    plan: ExecutionPlan, member_count: int | None, mesh: Mesh | None, allow_threads: bool
) -> EnsembleLayout:
    """XLA gains little from several cores on one small network, so members get a thread each."""
    if member_count is None:
        if mesh is not None:
            raise ValueError("`mesh` distributes an ensemble's members: make one with lj.ensemble.")
        return EnsembleLayout()
    uses_threads = allow_threads and mesh is None and jax.default_backend() == "cpu"
    core_count = (os.process_cpu_count() or 1) if uses_threads else 1
    thread_count = math.ceil(member_count / math.ceil(member_count / core_count))
    worker_count = thread_count if mesh is None else mesh.size
    members_per_worker = math.ceil(member_count / worker_count)
    unit_count = sum(block.size for block in plan.blocks)
    values_per_member = plan.microbatch_size * unit_count + plan.layout.weight_count
    max_vmap_size = max(get_working_set_size() // values_per_member, 1)
    chunk_count = math.ceil(members_per_worker / max_vmap_size)
    vmap_size = math.ceil(members_per_worker / chunk_count)
    return EnsembleLayout(
        member_count=member_count,
        padded_member_count=worker_count * chunk_count * vmap_size,
        vmap_size=vmap_size,
        mesh=None if mesh is None else Mesh(mesh.devices.ravel(), (_MEMBER_AXIS,)),
        thread_count=thread_count,
    )


def add_member_axis[T](tree: T) -> T:
    return jax.tree.map(lambda leaf: to_host(leaf)[None], tree)


def remove_member_axis[T](tree: T) -> T:
    return jax.tree.map(lambda leaf: leaf[0], tree)
