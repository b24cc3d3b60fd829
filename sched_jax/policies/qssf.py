"""Quasi-shortest-service-first (Hu et al., SC 2021), the scheduler studied on Helios."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import get_row, set_row, update_rows
from ..sim.interface import Observation, Services
from .base import Heuristic, knob
from .grant import Grant
from .history import Glance, Job
from .queue import Queue

_ROWS = 512  # of history for each kind of match; a newer match displaces one that has its row


class QssfMemory(PyTreeNode):
    tag: Int[Array, "*rows"]
    ended: Int[Array, "*rows"]
    run_time: Float[Array, "*rows"]  # their mean


def _matches(job: Job) -> list[tuple[Array, Array]]:
    """Gives the row and tag of each kind of similar job, from the loosest match to the closest."""
    own = job.group * 40_503 + job.user
    tags = [0 * job.user, job.user, job.group, own, own * 131 + job.gpus]
    return [(kind * _ROWS + tag % _ROWS, tag) for kind, tag in enumerate(tags)]


class PastJobs(PyTreeNode):
    queue: Queue
    before: Glance
    records: QssfMemory
    priority: Float[Array, " slots"]


class Qssf(Heuristic):
    """Starts jobs in order of their GPUs times their predicted duration, fixed on arrival.

    The prediction blends the mean run time of similar jobs with the run's own estimate, which
    stands in for the paper's gradient-boosted trees. The most similar have the job's user, group
    and GPU count. Failing those, it takes the user's in the group, the group's, the user's, or all.
    """

    history_weight: float = knob(0.1, 0.0, 0.1, 0.5, 1.0, high=1)
    blocking: bool = knob(True, False, True)
    in_order: ClassVar[bool] = True

    def services(self) -> Services:
        return super().services().replace(preempts=False)

    def init(self, observation: Observation) -> PastJobs:
        before = Glance.of(observation)
        none = jnp.zeros(len(_matches(before.jobs)) * _ROWS, jnp.int32)
        records, queue = (
            QssfMemory(none, none, jnp.float32(none)),
            Queue.empty(observation.num_slots),
        )
        return PastJobs(queue, before, records, jnp.zeros(observation.num_slots))

    def allot(self, memory: PastJobs, observation: Observation) -> tuple[PastJobs, Grant]:
        def record(job: Job, records: QssfMemory) -> QssfMemory:
            for row, tag in _matches(job):
                old = get_row(records, row)
                ended = jnp.where(old.tag == tag, old.ended, 0) + 1
                mean = (old.run_time * (ended - 1) + job.run_time) / ended
                records = set_row(records, row, QssfMemory(tag, ended, mean))
            return records

        def predict(slot: Array, _: object) -> tuple[Array, Array]:
            job, estimate = get_row((glance.jobs, observation.remaining), slot)
            similar = estimate
            for row, tag in _matches(job):
                found = get_row(records, row)
                similar = jnp.where((found.tag == tag) & (found.ended > 0), found.run_time, similar)
            return slot, job.gpus * (estimate + self.history_weight * (similar - estimate))

        records = memory.before.fold_ended(observation, record, memory.records)
        glance = Glance.of(observation)
        priority = update_rows(observation.present & observation.is_new, predict, memory.priority)
        waiting = observation.present & (observation.gpus == 0)
        queue = memory.queue.sorted(waiting, priority, observation.arrival_rank)
        free = observation.free_gpus.sum()
        grant = Grant.in_order(
            observation,
            queue,
            free,
            kept=observation.gpus,
            blocking=self.blocking,
            placer=self.placer,
            preempts=False,
        )
        return PastJobs(queue, glance, records, priority), grant
