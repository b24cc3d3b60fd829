"""Jobs' GPUs, CPUs and memory as shares of the cluster's, for policies that weigh all three."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..placement.seating import resources_in
from ..sim.interface import Observation
from ..sim.occupancy import Occupancy
from ..workload.resources import MILLI, capacities


def _totals(seen: Observation) -> Float[Array, " 3"]:
    others = (jnp.float32(by_node).sum() for by_node in capacities(seen.cluster))
    return jnp.maximum(jnp.stack([jnp.float32(MILLI * seen.cluster.num_gpus), *others]), 1)


def demands(seen: Observation) -> Float[Array, "3 slots"]:
    """Gives the share of each resource that a job takes with each of its GPUs."""
    own = resources_in(seen)
    return jnp.stack([own.gpu_milli, own.cpu_milli, own.memory_mib]) / _totals(seen)[:, None]


def free_shares(seen: Observation) -> Float[Array, " 3"]:
    """Gives the share of each resource that the jobs in view leave free."""
    nowhere = jnp.full_like(seen.gpus, -1)
    sums = seen.packing and seen.packing.occupancy
    sums = sums or Occupancy.of(resources_in(seen), seen.gpu_job, nowhere)
    spare = sums.spare(seen.cluster, seen.gpu_job)
    parts = (spare.gpu_milli, spare.cpu_milli, spare.memory_mib)
    return jnp.stack([jnp.float32(part).sum() for part in parts]) / _totals(seen)
