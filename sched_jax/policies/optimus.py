"""Optimus (Peng et al., EuroSys 2018): each GPU goes where it saves the most remaining time."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import PRNGKeyArray

from ..ops.rows import gather
from ..placement.place import place
from ..sim.interface import Decision, Observation, Policy
from .greedy import grow_by_gain
from .priority import arrival
from .queue import Queue


class Optimus(Policy):
    """In order of arrival every job gets its fewest GPUs; the rest go by marginal gain."""

    placer: str = struct.field(pytree_node=False, default="topology")

    def init(self, observation: Observation) -> Queue:
        return Queue.empty(observation.num_slots)

    def decide(
        self, memory: Queue, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Queue, Decision]:
        request, total = observation.request, observation.cluster.num_gpus
        num_sizes = observation.scaling.shape[1]

        def time_saved(slot: Array, gpus: Array) -> Array:
            fewest, most, remaining = gather(
                (request.min_gpus, request.max_gpus, observation.remaining), slot
            )
            cell = slot * num_sizes + gpus - fewest
            now, then = (gather(observation.scaling.ravel(), cell + more) for more in (0, 1))
            return jnp.where((gpus > 0) & (gpus < most), remaining * (1 / now - 1 / then), 0)

        queue = memory.sorted(observation.present, arrival(observation), observation.arrival_rank)
        gpus = queue.fill(request.min_gpus, total)
        if num_sizes > 1:
            gpus = grow_by_gain(queue, gpus, total - gpus.sum(), time_saved)
        return queue, Decision(place(observation, gpus, self.placer))
