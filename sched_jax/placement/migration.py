"""Moves running jobs to better GPUs, where the forecast gain outweighs the pauses."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..ops.lanes import select
from ..ops.pytree import PyTreeNode
from ..ops.rows import first_best, first_true, gather, get_row, set_row, stable_mean
from ..ops.segments import segment_reduce
from ..sim.interface import IDLE, Observation
from .forecast import Forecast, forecast

Allocation = Int[Array, "nodes bays"]
# Places the marked jobs afresh, in an allocation that holds all the jobs.
Replace = Callable[[Allocation, Bool[Array, " slots"]], Allocation]

MAX_MIGRATIONS = 64
_HORIZON = 3600.0  # seconds for which a placement is expected to last, at most
_LEAST_LOSS = 0.02  # of a job's time, for it to be worth a look


class _Plan(PyTreeNode):
    gpu_job: Allocation
    expected: Forecast
    moved: Bool[Array, " slots"]  # the jobs that this plan pauses


def migrate(
    observation: Observation,
    gpu_job: Allocation,
    gpus: Int[Array, " slots"],
    replace: Replace,
    tries: int | Int[Array, ""],
    pause: float,
    slowdowns: Callable[[Observation, Allocation], Float[Array, " slots"]] | None = None,
) -> Allocation:
    """Tries to move the jobs that lose the most time to their placement, at most `tries` of them.

    Each is placed afresh, along with the jobs that are pausing anyway. Then it is tried again with
    the jobs that are in the way on its best nodes. A move is kept if it saves more than it costs.
    `slowdowns` predicts the interference between jobs, which the forecast leaves out.
    """
    cluster, running = observation.cluster, gpus > 0
    # A second that a job loses also delays the others, by its share of the cluster.
    weight = 1 + observation.present.sum() * gpus / cluster.num_gpus

    def plan_of(gpu_job: Allocation) -> _Plan:
        is_new = jnp.ravel(gpu_job != observation.gpu_job).astype(jnp.int32)
        gained = segment_reduce("max", is_new, gpu_job.ravel(), len(gpus)) > 0
        moved = running & (gained | (gpus != observation.gpus))
        expected = forecast(observation, gpu_job, gpus)
        if slowdowns is not None:
            expected = expected.replace(seconds=expected.seconds * slowdowns(observation, gpu_job))
        return _Plan(gpu_job, expected, moved)

    def work_ahead(plan: _Plan) -> Array:
        return jnp.minimum(observation.remaining, _HORIZON / plan.expected.seconds)

    def better(plan: _Plan, trial: _Plan) -> _Plan:
        saved = work_ahead(plan) * (plan.expected.seconds - trial.expected.seconds)
        saved = weight * (saved - pause * (trial.moved.astype(jnp.int32) - plan.moved))
        gain, loss = (stable_mean(jnp.maximum(x, 0), running) for x in (saved, -saved))
        return select((gain > 1.01 * loss) & (gain > 1e-2), trial, plan)

    def worst(plan: _Plan, untried: Array) -> Array:
        lost = plan.expected.seconds - plan.expected.ideal
        seconds = work_ahead(plan) * lost
        suffers = untried & (lost > _LEAST_LOSS * plan.expected.ideal)
        suffers &= plan.moved | (seconds > pause)
        return first_best(suffers, weight * seconds, -observation.arrival_rank)

    Carry = tuple[_Plan, Array, Array, Array]

    def try_next(carry: Carry) -> Carry:
        # Even turns move the job alone, and odd ones clear its best nodes too.
        plan, untried, slot, turn = carry
        clears = turn % 2 == 1
        moves = plan.moved | (jnp.arange(len(gpus)) == slot)
        moves |= _in_the_way(observation, plan.gpu_job, slot, get_row(gpus, slot) * clears)
        plan = better(plan, plan_of(replace(plan.gpu_job, moves)))
        untried = set_row(untried, slot, False)
        return plan, untried, jnp.where(clears, worst(plan, untried), slot), turn + 1

    def goes_on(carry: Carry) -> Array:
        return (carry[2] < len(gpus)) & (carry[3] < 2 * tries)

    first = plan_of(gpu_job)
    start = (first, running, worst(first, running), jnp.int32(0))
    best: Allocation = lax.while_loop(goes_on, try_next, start)[0].gpu_job
    return best


def _in_the_way(
    observation: Observation, gpu_job: Allocation, slot: Int[Array, ""], gpus: Int[Array, ""]
) -> Bool[Array, " slots"]:
    """Marks the jobs on the nodes that could hold `gpus` of one job with the least upheaval."""
    cluster = observation.cluster
    size = cluster.has_gpu.sum(axis=1, dtype=jnp.int32)
    own = jnp.sum(gpu_job == slot, axis=1, dtype=jnp.int32)
    at_hand = own + jnp.sum(cluster.has_gpu & (gpu_job == IDLE), axis=1, dtype=jnp.int32)
    by_type = segment_reduce("add", own, cluster.gpu_type, len(cluster.gpu_types))
    of_type = cluster.gpu_type == first_true(by_type == by_type.max())
    in_rack = segment_reduce("add", at_hand * of_type, cluster.rack, cluster.num_racks)
    scores = (of_type.astype(jnp.int32), gather(in_rack, cluster.rack), -cluster.rack, at_hand)

    def add_node(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, lacking = carry
        node = first_best(~chosen & (size > 0), *scores)
        return set_row(chosen, node, True), lacking - jnp.maximum(get_row(size, node), 1)

    chosen, _ = lax.while_loop(lambda c: c[1] > 0, add_node, (jnp.zeros(len(size), bool), gpus))
    holders = jnp.where(chosen[:, None], gpu_job, IDLE).ravel()
    return segment_reduce("max", jnp.ones_like(holders), holders, observation.num_slots) > 0
