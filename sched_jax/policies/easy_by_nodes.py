"""EASY backfilling for jobs that may run only on some nodes.

A job that cannot start reserves GPUs on particular nodes, unless an earlier one is waiting for any
of its nodes. So each partition has a first job of its own.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..backend.lanes import Flag, select, when, while_any
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_true, gather, get_row, set_row
from ..placement.admission import Plan
from ..placement.holdings import take_idle
from ..placement.limits import ByNode, Limits, least_that_holds
from ..sim.interface import Observation
from ..sim.state import INSTANT

_LATEST = 0x7F7FFFFF  # the bits of the greatest float; positive floats are in the order of theirs


class _Schedule(PyTreeNode):
    plan: Plan
    busy_until: Float[Array, "nodes bays"]  # 0 for a free GPU, and infinity where there is none
    shadow: Float[Array, " nodes"]  # when the first job that waits for it can start, or infinity
    spare: ByNode  # the GPUs that this job leaves over then
    is_pending: Bool[Array, " slots"]

    def free_at(self, time: Array | float) -> ByNode:
        return jnp.sum(self.busy_until <= time, axis=1, dtype=jnp.int32)


def backfilled(seen: Observation, time_left: Float[Array, " slots"]) -> Plan:
    """Starts waiting jobs by arrival, each where it delays no job that has a reservation."""
    cluster, wanted, nodes = seen.cluster, seen.request.gpus, seen.request.nodes
    assert nodes is not None
    time_left = jnp.maximum(time_left, INSTANT)

    def turn(schedule: _Schedule, due: Flag) -> _Schedule:
        ranks = jnp.where(schedule.is_pending, seen.arrival_rank, 2**30)
        slot = first_true(ranks == ranks.min())
        limits, (gpus, seconds) = Limits.of(seen, slot), get_row((wanted, time_left), slot)
        idle, outlasts = schedule.free_at(0), seconds > schedule.shadow
        free = jnp.where(outlasts, jnp.minimum(idle, schedule.spare), idle)
        left = cluster.num_gpus - schedule.plan.gpus.sum()
        fits = limits.fits(free, gpus) & (gpus <= left)
        is_first = ~jnp.any(limits.of_use(gpus) & (schedule.shadow < jnp.inf))
        reserves = ~fits & is_first
        after = when(reserves, lambda: _reserved(schedule, limits, gpus * reserves), schedule)
        job = (slot, gpus * fits, seconds)
        after = when(fits, lambda: _started(after, limits, free, *job), after)
        is_lost = ~fits & limits.is_like(nodes) & (wanted >= gpus)
        is_lost &= (time_left >= seconds) | ~limits.fits(idle, gpus)
        is_pending = set_row(after.is_pending & ~is_lost & idle.any(), slot, False)
        return select(due, after.replace(is_pending=is_pending), schedule)

    ends = jnp.where(seen.gpu_job >= 0, gather(time_left, seen.gpu_job), 0)
    ends = jnp.where(seen.is_closed[:, None], ends.max(axis=1, keepdims=True), ends)
    start = _Schedule(
        Plan(seen.gpus, seen.gpu_job, None, jnp.array(False)),
        jnp.where(cluster.has_gpu, ends, jnp.inf),
        jnp.full(cluster.num_nodes, jnp.inf, jnp.float32),
        jnp.zeros(cluster.num_nodes, jnp.int32),
        seen.present & (seen.gpus == 0),
    )
    return while_any(lambda schedule: schedule.is_pending.any(), turn, start).plan


def _reserved(schedule: _Schedule, limits: Limits, gpus: Array) -> _Schedule:
    def as_time(bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, jnp.float32)

    def fits_at(bits: Array) -> Array:
        return limits.fits(schedule.free_at(as_time(bits)), gpus)

    time = as_time(least_that_holds(fits_at, jnp.int32(0), jnp.int32(_LATEST)))
    free, idle = schedule.free_at(time), schedule.free_at(0)
    # GPUs that are busy until then are reserved first, since no other job could use them.
    taken = limits.draw(free, gpus, lambda offers: (jnp.minimum(offers, free - idle), -idle))
    of_use = limits.of_use(gpus)
    return schedule.replace(
        shadow=jnp.where(of_use, time, schedule.shadow),
        spare=jnp.where(of_use, free - limits.claimed(taken), schedule.spare),
    )


def _started(
    schedule: _Schedule, limits: Limits, free: ByNode, slot: Int[Array, ""], gpus: Array, end: Array
) -> _Schedule:
    taken, plan = limits.draw(free, gpus, lambda offers: (offers, -free)), schedule.plan
    claimed, is_idle, outlasts = (
        limits.claimed(taken),
        schedule.busy_until == 0,
        end > schedule.shadow,
    )
    gpu_job = take_idle(plan.gpu_job, is_idle, taken, slot)
    is_claimed = (gpu_job == slot) | (is_idle & (claimed > taken)[:, None])
    # A placer knows nothing of reservations, and might put this job in the way of one.
    is_final = plan.is_final | jnp.any(outlasts & limits.choices)
    return schedule.replace(
        plan=Plan(set_row(plan.gpus, slot, gpus), gpu_job, None, is_final),
        busy_until=jnp.where(is_claimed, end, schedule.busy_until),
        spare=schedule.spare - outlasts * claimed,
    )
