"""What the running jobs take of each node: shares of its GPUs, its CPUs and its memory."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import for_each, gather, get_row
from ..backend.segments import segment_reduce
from ..cluster.cluster import Cluster
from ..workload.resources import MILLI, Resources, capacities


class Spare(PyTreeNode):
    """What is free on each node."""

    gpu_milli: Int[Array, "nodes bays"]  # 1000 for an idle GPU, and 0 for a held or absent one
    cpu_milli: Int[Array, " nodes"]
    memory_mib: Int[Array, " nodes"]


class Occupancy(PyTreeNode):
    """Sums by node, which change only by the jobs that start and stop."""

    gpu_milli: Int[Array, "nodes bays"]  # of shares only; `gpu_job` has the whole GPUs
    cpu_milli: Int[Array, " nodes"]
    memory_mib: Int[Array, " nodes"]
    small_jobs: Int[Array, " nodes"]

    @staticmethod
    def empty(cluster: Cluster) -> "Occupancy":
        none = jnp.zeros(cluster.num_nodes, jnp.int32)
        return Occupancy(jnp.zeros(cluster.has_gpu.shape, jnp.int32), none, none, none)

    @staticmethod
    def of(
        resources: Resources, gpu_job: Int[Array, "nodes bays"], share_at: Int[Array, " slots"]
    ) -> "Occupancy":
        """Adds up a whole allocation."""
        nodes, bays = gpu_job.shape

        def of_small_jobs(amounts: Array) -> Array:
            return segment_reduce("add", amounts, share_at // bays, nodes)

        def by_node(amounts: Array) -> Array:
            whole = jnp.where(gpu_job >= 0, gather(amounts, gpu_job), 0)
            return whole.sum(axis=1, dtype=jnp.int32) + of_small_jobs(amounts)

        return Occupancy(
            segment_reduce("add", resources.gpu_milli, share_at, gpu_job.size).reshape(nodes, bays),
            by_node(resources.cpu_milli),
            by_node(resources.memory_mib),
            of_small_jobs(jnp.ones_like(share_at)),
        )

    def plus(
        self, own: Resources, gpus: Int[Array, " nodes"], at: Int[Array, ""], sign: int = 1
    ) -> "Occupancy":
        """Adds one job, which holds these whole GPUs or is `at` a place, or with -1 removes it."""
        nodes, bays = shape = self.gpu_milli.shape
        is_here = (jnp.arange(nodes) == at // bays).astype(jnp.int32)
        place = bays * lax.broadcasted_iota(jnp.int32, shape, 0) + jnp.arange(bays)
        return Occupancy(
            self.gpu_milli + jnp.where(place == at, sign * own.gpu_milli, 0),
            self.cpu_milli + sign * own.cpu_milli * (gpus + is_here),
            self.memory_mib + sign * own.memory_mib * (gpus + is_here),
            self.small_jobs + sign * is_here,
        )

    def plus_jobs(
        self,
        jobs: Bool[Array, " slots"],
        resources: Resources,
        holders: Int[Array, "nodes places"],
        share_at: Int[Array, " slots"],
        sign: int = 1,
    ) -> "Occupancy":
        """Adds some jobs of an allocation, or with -1 removes them."""

        def add(slot: Array, sums: Occupancy) -> Occupancy:
            own, at = get_row((resources, share_at), slot)
            return sums.plus(own, jnp.sum(holders == slot, axis=1, dtype=jnp.int32), at, sign)

        return for_each(jobs, add, self)

    def spare(self, cluster: Cluster, gpu_job: Int[Array, "nodes bays"]) -> Spare:
        cpus, memory = capacities(cluster)
        gpu_milli = jnp.where(cluster.has_gpu & (gpu_job < 0), MILLI - self.gpu_milli, 0)
        return Spare(gpu_milli, cpus - self.cpu_milli, memory - self.memory_mib)
