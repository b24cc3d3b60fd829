"""What jobs need besides a count of GPUs, in whole numbers so that all sums are exact."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.pytree import PyTreeNode
from ..cluster.cluster import Cluster

MILLI = 1000  # thousandths in a GPU or a CPU, which are Kubernetes's units
MIB_PER_GB = 1024
_MOST = 2**26  # of either on one node, so that no sum over its jobs overflows


class Resources(PyTreeNode):
    """What a job takes with each GPU that it holds.

    A small job is one with a share of one GPU, or with no GPU. It counts as a job of one GPU in
    `Request.gpus` and `Observation.gpus`.
    """

    gpu_milli: Int[Array, "*jobs"]  # 1000 for whole GPUs, and 0 for a job with none
    cpu_milli: Int[Array, "*jobs"]
    memory_mib: Int[Array, "*jobs"]

    @property
    def is_small(self) -> Bool[Array, "*jobs"]:
        return self.gpu_milli < MILLI


class TypicalJobs(PyTreeNode):
    """The commonest shapes of job in a whole workload, as its operator would know them."""

    gpus: Int[Array, " shapes"]  # on one node
    gpu_milli: Int[Array, " shapes"]
    cpu_milli: Int[Array, " shapes"]  # for all those GPUs together
    node_set: Int[Array, " shapes"]  # a row of `Cluster.node_sets`
    weight: Float[Array, " shapes"]  # they add up to 1; the last rows may be padding, with 0

    def usable(self, spare: Any, count: Any, cpu_milli: Any, allowed: Any) -> Int[Array, "..."]:
        """Gives the thousandths of a node's GPUs that a shape could use. The rest are fragments.

        `spare` and `count` sum and count the GPUs that each have room for the shape's share.
        """
        fits = allowed & (self.gpu_milli > 0) & (count >= self.gpus) & (cpu_milli >= self.cpu_milli)
        return jnp.where(fits, spare, 0)


def capacities(cluster: Cluster, xp: Any = jnp) -> tuple[Int[Array, " nodes"], ...]:
    """Gives each node's CPUs and memory, in the units of `Resources`."""
    amounts = (xp.asarray(cluster.cpus) * MILLI, xp.asarray(cluster.memory_gb) * MIB_PER_GB)
    return tuple(xp.minimum(xp.round(amount), _MOST).astype(xp.int32) for amount in amounts)
