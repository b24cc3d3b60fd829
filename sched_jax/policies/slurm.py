"""Slurm: multifactor priority, and backfill by time limits."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from ..backend.lanes import when
from ..backend.pytree import PyTreeNode
from ..backend.rows import gather, get_row, greatest
from ..backend.segments import segment_reduce
from ..sim.interface import Decision, Observation, Policy, Services
from .backfill import Reservations, Shape
from .base import knob, mapper_knob, static_knob
from .easy_by_nodes import backfilled
from .history import Glance
from .queue import Queue

_ACCOUNTS = 256  # beyond so many, some share their fair share with others
_DAY = 86_400.0
_WEIGHTS = (0.0, 1e2, 1e3, 1e4, 1e5)
_MOST_WEIGHT = 2.0**32


class Usage(PyTreeNode):
    queue: Queue
    gpu_seconds: Float[Array, " accounts"]  # decayed
    before: Glance  # with each job's account as its user
    top_priority: Float[Array, ""]  # of all jobs so far, by which QOS is normalised


class Slurm(Policy):
    """Serves jobs by priority, and starts a later one early if it delays none that is planned.

    Each knob is named after a setting in `slurm.conf`, and has Slurm's default.
    """

    weight_age: float = knob(0.0, *_WEIGHTS, high=_MOST_WEIGHT)
    weight_job_size: float = knob(0.0, *_WEIGHTS, high=_MOST_WEIGHT)
    weight_fairshare: float = knob(0.0, *_WEIGHTS, high=_MOST_WEIGHT)
    weight_qos: float = knob(0.0, high=_MOST_WEIGHT)
    favor_small: bool = knob(False, False, True)
    max_age: float = knob(7 * _DAY, low=1)
    decay_half_life: float = knob(7 * _DAY, low=1)
    backfill: bool = knob(True)
    bf_window: float = knob(_DAY, 3600.0, _DAY, 7 * _DAY)
    default_time: float = knob(365 * _DAY, low=1, high=1e9)  # the limit of a job that has none
    reservations: int = static_knob(32, low=1, high=1024)  # later jobs start at once or not at all
    mapper: str = mapper_knob()

    def services(self) -> Services:
        return Services(mapper=self.mapper, preempts=False)

    def init(self, observation: Observation) -> Usage:
        queue = Queue.empty(observation.num_slots)
        return Usage(queue, jnp.zeros(_ACCOUNTS), _glance(observation), jnp.float32(0))

    def _priority(self, usage: Usage, observation: Observation) -> Float[Array, " slots"]:
        """Gives each job's priority, negated. Every factor lies between 0 and 1."""
        cluster, request = observation.cluster, observation.request

        def by_size() -> Array:
            nodes = gather(cluster.fewest_nodes, request.gpus) / cluster.has_gpu.any(axis=1).sum()
            size = jnp.minimum((nodes + request.gpus / cluster.num_gpus) / 2, 1)
            return jnp.where(self.favor_small, 1 - size, size)

        def by_share() -> Array:
            """The classic formula, with equal shares for the accounts that have had GPUs."""
            used = usage.gpu_seconds
            used *= jnp.sum(used > 0) / jnp.maximum(used.sum(), 1)
            return jnp.exp2(-gather(used, _account(observation)))

        unused = jnp.zeros_like(observation.age)
        return -(
            self.weight_age * jnp.minimum(observation.age / self.max_age, 1)
            + self.weight_job_size * when(self.weight_job_size > 0, by_size, unused)
            + self.weight_fairshare * when(self.weight_fairshare > 0, by_share, unused)
            + self.weight_qos * request.priority / jnp.maximum(usage.top_priority, 1e-9)
        )

    def decide(
        self, memory: Usage, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Usage, Decision]:
        cluster, request = observation.cluster, observation.request
        waiting = observation.present & (observation.gpus == 0)
        usage = self._updated(memory, observation)
        priority = self._priority(usage, observation)
        queue = memory.queue.sorted(waiting, priority, observation.arrival_rank)
        limit = jnp.inf if request.time_limit is None else request.time_limit
        limit = jnp.where(limit < jnp.inf, limit, self.default_time)
        # A job that is past its limit is expected to end at any moment.
        time_left = jnp.maximum(limit - observation.run_time, 1)
        if request.nodes is not None:  # only the first job of each partition has a reservation
            in_order = observation.replace(arrival_rank=queue.positions())
            return usage.replace(queue=queue), Decision(backfilled(in_order, time_left).gpu_job)
        size = cluster.has_gpu.sum(axis=1, dtype=jnp.int32)
        # A job's rank is its place in the queue while it is still worth a try.
        any_fits = jnp.where(waiting, request.gpus, 2**30).min() <= observation.free_gpus.sum()
        rank = when(any_fits, queue.positions, jnp.full_like(request.gpus, -1))
        rank = jnp.where(rank < 0, len(rank), rank)
        Carry = tuple[Array, Reservations]

        def may_start_more(carry: Carry) -> Array:
            return jnp.where(request.gpus <= carry[1].free_gpus, carry[0], len(rank)).min() < len(
                rank
            )

        def plan_next(carry: Carry) -> Carry:
            rank, plan = carry
            slot = get_row(queue.order, rank.min())
            gpus, seconds = get_row((request.gpus, time_left), slot)
            after = plan.with_job(
                slot, Shape.of(gpus, seconds, size), self.bf_window * self.backfill
            )
            starts = after.free_gpus < plan.free_gpus
            # Where a job finds no place, no longer one of its size will.
            is_hopeless = ~starts & (after.count == plan.count)
            is_done = is_hopeless & (request.gpus == gpus) & (time_left >= seconds)
            is_done |= (jnp.arange(len(rank)) == slot) | ~(self.backfill | starts)
            return jnp.where(is_done, len(rank), rank), after

        plan = Reservations.of(observation.gpu_job, cluster.has_gpu, time_left, self.reservations)
        gpu_job = lax.while_loop(may_start_more, plan_next, (rank, plan))[1].gpu_job
        return usage.replace(queue=queue), Decision(gpu_job)

    def _updated(self, usage: Usage, observation: Observation) -> Usage:
        def charged() -> Array:
            jobs, seconds = usage.before.jobs, observation.now - usage.before.time
            held = jobs.gpus * usage.before.have_run(observation)
            held = segment_reduce("add", held, jobs.user, _ACCOUNTS)
            return usage.gpu_seconds * jnp.exp2(-seconds / self.decay_half_life) + held * seconds

        top = greatest(jnp.where(observation.present, observation.request.priority, 0))
        return usage.replace(
            gpu_seconds=when(self.weight_fairshare > 0, charged, usage.gpu_seconds),
            before=_glance(observation),
            top_priority=jnp.maximum(usage.top_priority, top),
        )


def _glance(observation: Observation) -> Glance:
    return Glance.of(
        observation.replace(request=observation.request.replace(user=_account(observation)))
    )


def _account(observation: Observation) -> Int[Array, " slots"]:
    request = observation.request
    return (request.user if request.tenant is None else request.tenant) % _ACCOUNTS
