"""Turns GPU counts into an allocation, moving as few jobs as possible."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from ..errors import check_choice
from ..ops.rows import first_true, gather, get_row, narrow, set_row
from ..sim.decisions import OVERCOMMITTED
from ..sim.interface import IDLE, Observation
from .placers import PLACERS, Need


def place(
    observation: Observation, gpus: Int[Array, " slots"], placer: str = "pack"
) -> Int[Array, "nodes bays"]:
    """The `gpu_job` of a decision that gives each slot this many GPUs.

    A job whose count is unchanged keeps its GPUs. The others are placed anew, largest first and
    then by arrival. Asking for more GPUs than there are gives a decision that the engine refuses.
    """
    check_choice("placer", placer, PLACERS)
    has_gpu = observation.cluster.has_gpu
    gpus = jnp.where(observation.present, gpus, 0).astype(jnp.int32)
    changed = gpus != observation.gpus

    def take_from_node(carry: tuple[Array, Need]) -> tuple[Array, Need]:
        gpu_job, need = carry
        node, most = PLACERS[placer](observation, need)
        count = jnp.minimum(most, get_row(need.free, node))
        bays = get_row(gpu_job, node)
        idle = get_row(has_gpu, node) & (bays == IDLE)
        bays = jnp.where(idle & (jnp.cumsum(idle) <= count), need.slot, bays)
        taken = jnp.where(jnp.arange(len(need.free)) == node, count, 0)
        need = need.replace(
            gpus=need.gpus - count, taken=need.taken + taken, free=need.free - taken
        )
        return set_row(gpu_job, node, bays), need

    def place_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gpu_job, free, pending = carry
        slot = first_true(narrow(pending, gpus, -observation.arrival_rank))
        need = Need(slot, get_row(gpus, slot), jnp.zeros_like(free), free)
        gpu_job, need = lax.while_loop(lambda c: c[1].gpus > 0, take_from_node, (gpu_job, need))
        return gpu_job, need.free, set_row(pending, slot, False)

    def rearrange() -> Array:
        gpu_job = jnp.where(gather(changed, observation.gpu_job), IDLE, observation.gpu_job)
        free = observation.replace(gpu_job=gpu_job).free_gpus
        fits = jnp.sum(jnp.maximum(gpus, 0)) <= observation.cluster.num_gpus
        carry = (gpu_job, free, changed & (gpus > 0) & fits)
        gpu_job, _, _ = lax.while_loop(lambda c: c[2].any(), place_next, carry)
        return jnp.where(fits, gpu_job, OVERCOMMITTED)

    gpu_job: Array = lax.cond(changed.any(), rearrange, lambda: observation.gpu_job)
    return gpu_job
