"""Themis (Mahajan et al., NSDI 2020): finish-time fairness through leases and auctions."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ..backend.pytree import PyTreeNode
from ..backend.rows import get_row
from ..sim.interface import Observation
from .base import Elastic, knob
from .grant import Grant
from .greedy import speed_on
from .knapsack import Offer, choose, sizes_and_speeds
from .queue import Queue

_LEFTOVER_WEIGHT = 1e-3  # so small that the other jobs get only what the bidders leave


class Lease(PyTreeNode):
    queue: Queue
    began: Float[Array, ""]


class Themis(Elastic):
    """Auctions GPUs among the jobs with the worst finish-time fairness, rho.

    The auction maximises the product of the bidders' 1/rho. It covers all GPUs when the lease
    expires, and otherwise only the free ones.
    """

    lease: float = knob(600.0, 150.0, 300.0, 600.0, 1800.0, 5400.0, low=0.01, follows="round")
    fairness: float = knob(0.8, 0.0, 0.2, 0.5, 0.8, high=1)  # the share of jobs kept from bidding

    def init(self, observation: Observation) -> Lease:
        return Lease(Queue.empty(observation.num_slots), jnp.float32(-jnp.inf))

    def allot(self, memory: Lease, observation: Observation) -> tuple[Lease, Grant]:
        request, total = observation.request, observation.cluster.num_gpus
        slots, count = jnp.arange(observation.num_slots), jnp.maximum(observation.present.sum(), 1)
        share = total / count
        fair_gpus = jnp.clip(total // count, request.min_gpus, request.max_gpus)
        fair_speed = speed_on(observation, slots, fair_gpus) * jnp.minimum(share / fair_gpus, 1)
        fair_time = (observation.progress + observation.remaining) / fair_speed
        # A job without GPUs waits out a lease, and then has its fewest.
        idle_time = self.lease + observation.remaining / observation.scaling[:, 0]
        held_time = observation.remaining / speed_on(observation, slots, observation.gpus)
        rho = (observation.age + jnp.where(observation.gpus > 0, held_time, idle_time)) / fair_time
        queue = memory.queue.sorted(observation.present, -rho, observation.arrival_rank)

        def bid(position: Array, slot: Array) -> Offer:
            gpus, usable, speeds = sizes_and_speeds(observation, slot)
            age, remaining, idle = get_row(
                (observation.age, observation.remaining, idle_time), slot
            )
            bids = position < jnp.maximum((1 - self.fairness) * count - 1e-3, 1)
            gain = jnp.log((age + idle) / (age + remaining / speeds))
            values = jnp.where(usable, jnp.where(bids, 1, _LEFTOVER_WEIGHT) * gain, -jnp.inf)
            return Offer(gpus[0], values[None], 0.0)

        # Quotas may have an auction held again at the same instant.
        expired = observation.now >= (memory.began + self.lease) * (1 - 1e-6)
        expired |= observation.now == memory.began
        kept = jnp.where(expired, 0, observation.gpus)
        gpus = choose(queue, bid, (total - kept.sum())[None], held=kept).gpus
        began = jnp.where(expired, observation.now, memory.began)
        left = (began + self.lease) - observation.now
        grant = Grant(gpus, wake_after=jnp.where(observation.present.any(), left, jnp.inf))
        return Lease(queue, began), grant
