"""Turns GPU counts into an allocation, moving as few jobs as possible."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..ops.kernels import fused
from ..ops.lanes import is_serial
from ..ops.rows import first_true, gather, get_row, narrow, set_row
from ..ops.segments import segment_reduce
from ..sim.checks import OVERCOMMITTED
from ..sim.interface import IDLE, Observation
from .placers import PLACERS, ModelPlacer, Need, NextNode, Placer


def take_idle(holder: Array, exists: Array | bool, counts: Array, slot: Int[Array, ""]) -> Array:
    """Gives `slot` the first `counts` idle places of a node's row, or of each node's."""
    idle = exists & (holder == IDLE)
    return jnp.where(idle & (jnp.cumsum(idle, axis=-1) <= counts[..., None]), slot, holder)


def held_type(observation: Observation) -> Int[Array, " slots"]:
    """The type of the GPUs that each job holds, if it holds just one type."""
    kind = jnp.repeat(observation.cluster.gpu_type, observation.gpu_job.shape[1])
    return segment_reduce("max", kind, observation.gpu_job.ravel(), observation.num_slots)


def place(
    observation: Observation,
    gpus: Int[Array, " slots"],
    placer: str | Placer | ModelPlacer = "pack",
    gpu_type: Int[Array, " slots"] | None = None,
) -> Int[Array, "nodes bays"]:
    """The `gpu_job` of a decision that gives each slot this many GPUs.

    A job whose count is unchanged keeps its GPUs. The others are placed anew, largest first and
    then by arrival. Asking for more GPUs than there are gives a decision that the engine refuses.
    With `gpu_type`, each job goes to GPUs of that type for as long as any are free.
    """

    def rule_for(start: Need) -> NextNode:
        if isinstance(placer, ModelPlacer):
            return placer.for_job(observation, start)
        rules = [functools.partial(choose, observation) for choose in PLACERS.values()]
        return functools.partial(lax.switch, Placer.named(placer).index, rules)

    gpus = jnp.where(observation.present, gpus, 0).astype(jnp.int32)
    moves = False if gpu_type is None else (gpus > 0) & (gpu_type != held_type(observation))
    return rearrange(observation, gpus, moves, rule_for, gpu_type)


def rearrange(
    observation: Observation,
    gpus: Int[Array, " slots"],
    moves: Bool[Array, " slots"] | bool,
    rule_for: Callable[[Need], NextNode],
    gpu_type: Int[Array, " slots"] | None,
) -> Int[Array, "nodes bays"]:
    """Places anew the jobs whose count changes, and those that `moves` names."""
    has_gpu, changed = observation.cluster.has_gpu, (gpus != observation.gpus) | moves

    def take_from_node(next_node: NextNode, need: Need) -> Need:
        offered = need
        if gpu_type is not None:
            of_type = need.free * (observation.cluster.gpu_type == get_row(gpu_type, need.slot))
            offered = need.replace(free=jnp.where(of_type.any(), of_type, need.free))
        node, most = next_node(offered)
        count = jnp.minimum(most, get_row(need.free, node))
        bays = take_idle(get_row(need.gpu_job, node), get_row(has_gpu, node), count, need.slot)
        taken = jnp.where(jnp.arange(len(need.free)) == node, count, 0)
        return need.replace(
            # A rule that finds no GPU ends the job's turn, or an idle lane would loop for ever.
            gpus=jnp.where(count > 0, need.gpus - count, 0),
            taken=need.taken + taken,
            free=need.free - taken,
            gpu_job=set_row(need.gpu_job, node, bays),
        )

    def place_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gpu_job, free, pending = carry
        slot = first_true(narrow(pending, gpus, -observation.arrival_rank))
        wanted = jnp.where(slot < len(pending), get_row(gpus, slot), 0)
        need = Need(slot, wanted, jnp.zeros_like(free), free, gpu_job)
        take = functools.partial(take_from_node, rule_for(need))
        need = lax.while_loop(lambda need: need.gpus > 0, take, need)
        return need.gpu_job, need.free, set_row(pending, slot, False)

    def place_changed() -> Array:
        gpu_job = jnp.where(gather(changed, observation.gpu_job), IDLE, observation.gpu_job)
        free = observation.replace(gpu_job=gpu_job).free_gpus
        fits = jnp.sum(jnp.maximum(gpus, 0)) <= observation.cluster.num_gpus
        carry = (gpu_job, free, changed & (gpus > 0) & fits)
        gpu_job, _, _ = lax.while_loop(lambda c: c[2].any(), place_next, carry)
        return jnp.where(fits, gpu_job, OVERCOMMITTED)

    if not is_serial():
        return fused(place_changed)
    gpu_job: Array = lax.cond(changed.any(), place_changed, lambda: observation.gpu_job)
    return gpu_job
