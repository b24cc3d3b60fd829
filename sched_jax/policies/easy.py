"""EASY backfilling (Lifka, 1995)."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..backend.rows import first_best, get_row, set_row
from ..sim.interface import Observation, Services
from .base import Heuristic
from .easy_by_nodes import backfilled
from .grant import Grant
from .queue import Queue


class Easy(Heuristic):
    """Serves jobs by arrival, but starts a later one early if it should not delay the first."""

    def services(self) -> Services:
        return super().services().replace(preempts=False)

    def init(self, observation: Observation) -> tuple[Queue, Queue]:
        return Queue.empty(observation.num_slots), Queue.empty(observation.num_slots)

    def allot(
        self, memory: tuple[Queue, Queue], observation: Observation
    ) -> tuple[tuple[Queue, Queue], Grant]:
        if observation.request.nodes is not None:
            plan = backfilled(observation, _time_left(observation))
            return memory, Grant(plan.gpus, plan=plan)
        wanted, rank = observation.request.gpus, observation.arrival_rank
        waiting = observation.present & (observation.gpus == 0)
        queue = memory[0].sorted(waiting, jnp.zeros_like(observation.age), rank)
        gpus = observation.gpus + queue.fill(wanted, observation.free_gpus.sum(), blocking=True)
        free = observation.cluster.num_gpus - gpus.sum()
        head_needs = get_row(wanted, first_best(waiting & (gpus == 0), -rank))

        time_left = _time_left(observation)
        ending = memory[1].sorted(gpus > 0, time_left, rank)

        def release(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            shadow, available = carry
            time, held = get_row((time_left, gpus), get_row(ending.order, position))
            counts = (available < head_needs) | (time <= shadow)
            return jnp.where(counts, time, shadow), available + counts * held

        # The head can start at `shadow`, and leaves `available - head_needs` GPUs over.
        shadow, available = lax.fori_loop(0, ending.length, release, (jnp.float32(0), free))

        def backfill(
            position: Array, carry: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            gpus, free, extra = carry
            slot = get_row(queue.order, position)
            held, needs, time = get_row((gpus, wanted, time_left), slot)
            starts = (held == 0) & (needs <= free) & ((time <= shadow) | (needs <= extra))
            taken = starts * needs
            return set_row(gpus, slot, held + taken), free - taken, extra - (time > shadow) * taken

        gpus, _, _ = lax.fori_loop(0, queue.length, backfill, (gpus, free, available - head_needs))
        return (queue, ending), Grant(gpus)


def _time_left(observation: Observation) -> Float[Array, " slots"]:
    speed = jnp.where(observation.speed > 0, observation.speed, 1)
    return observation.pause_left + observation.remaining / speed
