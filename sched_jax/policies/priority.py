"""Policies that serve rigid requests in the order of one number for each job."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ..errors import PolicyError
from ..placement.place import place
from ..sim.interface import Decision, Observation
from .base import Heuristic, knob
from .queue import Queue


class Priority(Heuristic):
    """Serves the job with the least `rule(observation)` first; ties go to the earlier arrival.

    Every job gets the GPUs that it requested, or none.
    """

    rule: Callable[[Observation], Float[Array, " slots"]] = struct.field(pytree_node=False)
    preemptive: bool = knob(False)
    blocking: bool = knob(False)

    def decide(
        self, memory: Queue, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Queue, Decision]:
        kept = jnp.where(self.preemptive, 0, observation.gpus)
        members = observation.present & (kept == 0)
        priority = self.rule(observation)
        if jnp.shape(priority) != members.shape:
            raise PolicyError(f"its rule must give one number a slot, not {jnp.shape(priority)}")
        queue = memory.sorted(members, priority, observation.arrival_rank)
        free = observation.cluster.num_gpus - kept.sum()
        gpus = kept + queue.fill(observation.request.gpus, free, blocking=self.blocking)
        # NaN has no place in an order; the engine reports it when it arrives as the wake-up.
        wake_after = jnp.where(jnp.any(members & jnp.isnan(priority)), jnp.nan, jnp.inf)
        return queue, Decision(place(observation, gpus, self.placer), wake_after=wake_after)


def arrival(observation: Observation) -> Float[Array, " slots"]:
    return jnp.zeros_like(observation.age)


def remaining_time(observation: Observation) -> Float[Array, " slots"]:
    return observation.remaining


def remaining_service(observation: Observation) -> Float[Array, " slots"]:
    return observation.remaining * observation.request.gpus
