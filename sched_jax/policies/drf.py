"""Dominant resource fairness (Ghodsi et al., NSDI 2011)."""

import jax.numpy as jnp
from jax import Array

from ..backend.rows import gather
from ..sim.interface import Decision, Observation, Services
from .base import UNLIMITED, Elastic, by_arrival, knob
from .demands import demands
from .grant import Grant
from .greedy import grow_by_gain
from .queue import Queue
from .tasks import Shares, hand_out


class Drf(Elastic):
    """Gives the next worker, and a server with it, to the job with the smallest dominant share."""

    cap: float = knob(UNLIMITED, 0.5, 1.0, 1.5, 2.0, 4.0, UNLIMITED)  # times the requested GPUs

    def services(self) -> Services:
        return super().services().replace(places_servers=True)

    def allot(self, memory: Queue, observation: Observation) -> tuple[Queue, Grant | Decision]:
        request, total = observation.request, observation.cluster.num_gpus
        most = jnp.clip(jnp.floor(self.cap * request.gpus), request.min_gpus, request.max_gpus)

        def pair_score(shares: Shares) -> tuple[float, float, Array]:
            held = shares.workers * (shares.worker_needs + shares.server_needs)
            return (
                0,
                0,
                jnp.where(shares.workers < most, 2 - (held / shares.capacity).max(axis=0), 0),
            )

        dominant = None if request.resources is None else demands(observation).max(axis=0)

        def poverty(slot: Array, gpus: Array) -> Array:
            held = gpus if dominant is None else gpus * gather(dominant, slot)
            return jnp.where((gpus > 0) & (gpus < gather(most, slot)), 1 / held, 0)

        if observation.servers is not None:
            return memory, hand_out(observation, pair_score, self.placer)
        queue = by_arrival(memory, observation)
        gpus = queue.fill(request.min_gpus, total)
        gpus = grow_by_gain(queue, gpus, total - gpus.sum(), poverty, observation.scaling.shape[1])
        return queue, Grant(gpus)
