"""Quasi-shortest-service-first (Hu et al., SC 2021), the scheduler studied on Helios."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..ops.pytree import PyTreeNode
from ..ops.rows import gather, get_row, set_row
from ..sim.interface import Observation, Services
from .base import Grant, Heuristic, knob
from .history import Ended, Running
from .queue import Queue

_ROWS = 256  # of history, for users and again for groups; beyond so many, some share a row


def _rows(user: Array, group: Array) -> list[Array]:
    """Finds the history of a job's group, of its user, and of all jobs."""
    return [(group * 31 + user) % _ROWS, _ROWS + user % _ROWS, jnp.full_like(user, 2 * _ROWS)]


class History(PyTreeNode):
    queue: Queue
    running: Running
    ended: Int[Array, " rows"]
    run_time: Float[Array, " rows"]  # their mean
    priority: Float[Array, " slots"]


class Qssf(Heuristic):
    """Starts jobs in order of their GPUs times their predicted duration, fixed on arrival.

    The prediction blends the mean run time of similar jobs with the run's own estimate, which
    stands in for the paper's gradient-boosted trees.
    """

    history_weight: float = knob(0.1, 0.0, 0.1, 0.5, 1.0, high=1)
    blocking: bool = knob(True, False, True)

    def services(self) -> Services:
        return super().services().replace(preempts=False)

    def init(self, observation: Observation) -> History:
        queue, running = (
            Queue.empty(observation.num_slots),
            Running.of(observation, observation.gpus),
        )
        none = jnp.zeros(2 * _ROWS + 1, jnp.int32)
        return History(queue, running, none, none * 0.0, jnp.zeros(observation.num_slots))

    def order(self, memory: History, observation: Observation) -> Float[Array, " slots"]:
        request, similar = observation.request, observation.remaining
        for row in reversed(_rows(request.user, request.group)):
            ended, run_time = gather((memory.ended, memory.run_time), row)
            similar = jnp.where(ended > 0, run_time, similar)
        duration = observation.remaining + self.history_weight * (similar - observation.remaining)
        is_known = memory.queue.members & ~observation.is_new
        return jnp.where(is_known, memory.priority, request.gpus * duration)

    def allot(self, memory: History, observation: Observation) -> tuple[History, Grant]:
        def record(job: Ended, table: tuple[Array, Array]) -> tuple[Array, Array]:
            for row in _rows(job.user, job.group):
                ended, mean = get_row(table, row)
                table = set_row(table, row, (ended + 1, mean + (job.run_time - mean) / (ended + 1)))
            return table

        table = memory.running.fold_ended(observation, record, (memory.ended, memory.run_time))
        priority = self.order(memory.replace(ended=table[0], run_time=table[1]), observation)
        waiting = observation.present & (observation.gpus == 0)
        queue = memory.queue.sorted(waiting, priority, observation.arrival_rank)
        free = observation.free_gpus.sum()
        gpus = observation.gpus + queue.fill(observation.request.gpus, free, blocking=self.blocking)
        after = History(queue, Running.of(observation, gpus), *table, priority)
        return after, Grant(gpus)
