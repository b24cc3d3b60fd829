"""Tiresias (Gu et al., NSDI 2019): discretised least attained service."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import least
from ..sim.interface import Observation
from ..sim.state import INSTANT
from .base import Heuristic, knob
from .grant import Grant
from .queue import Queue

_LADDERS = [
    (first, first * step, first * step**2, first * step**3)
    for first in (1e3, 4e3, 16e3, 64e3, 256e3)
    for step in (2, 4)
]


class Levels(PyTreeNode):
    queue: Queue
    level: Int[Array, " slots"]


class Tiresias(Heuristic):
    """Demotes a job each time its attained service reaches a threshold. It needs no job sizes."""

    thresholds: tuple[float, ...] = knob((3250.0, 7200.0), *_LADDERS, follows="service")
    # Whether service is counted in GPU-seconds or in seconds.
    count_gpus: bool = knob(True, False, True)
    # Whether a demotion waits for the first whole second of run time that reaches the threshold.
    whole_seconds: bool = knob(False)
    # Whether running jobs move ahead of waiting ones in their level, or keep their order of entry.
    running_first: bool = knob(True, False, True)
    in_order: ClassVar[bool] = True

    def init(self, observation: Observation) -> Levels:
        return Levels(Queue.empty(observation.num_slots), jnp.zeros_like(observation.gpus))

    def allot(self, memory: Levels, observation: Observation) -> tuple[Levels, Grant]:
        request = observation.request
        weight = jnp.where(self.count_gpus, request.in_gpus(request.gpus), 1)
        level = jnp.zeros_like(memory.level)
        to_demotion = jnp.full_like(observation.run_time, jnp.inf)
        for threshold in self.thresholds:
            due = threshold / weight
            left = (
                jnp.where(self.whole_seconds, jnp.ceil(due - INSTANT), due) - observation.run_time
            )
            level += left <= INSTANT
            to_demotion = jnp.minimum(to_demotion, jnp.where(left > INSTANT, left, jnp.inf))

        joins = observation.is_new | (level != memory.level)
        waits = (observation.gpus == 0) & self.running_first
        rank = 3 * level + jnp.where(joins, 2, waits)
        tie = jnp.where(joins, observation.arrival_rank, 0)
        queue = memory.queue.sorted(observation.present, rank, tie)
        grant = Grant.in_order(observation, queue, observation.cluster.num_gpus, placer=self.placer)
        gpus = grant.gpus
        wake_after = least(jnp.where(gpus > 0, to_demotion, jnp.inf))
        grant = grant.replace(wake_after=wake_after)
        return Levels(queue, level), grant
