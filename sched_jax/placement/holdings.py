"""Reads and writes which job holds each GPU."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..backend.segments import segment_reduce
from ..sim.interface import IDLE, Observation


def take_idle(holder: Array, exists: Array | bool, counts: Array, slot: Int[Array, ""]) -> Array:
    """Gives `slot` the first `counts` idle places in one node's row, or in every node's."""
    idle = exists & (holder == IDLE)
    return jnp.where(idle & (jnp.cumsum(idle, axis=-1) <= counts[..., None]), slot, holder)


def held_type(observation: Observation) -> Int[Array, " slots"]:
    """Returns the type of each job's GPUs, assuming that the job holds only one type."""
    kind = jnp.repeat(observation.cluster.gpu_type, observation.gpu_job.shape[1])
    return segment_reduce("max", kind, observation.gpu_job.ravel(), observation.num_slots)
