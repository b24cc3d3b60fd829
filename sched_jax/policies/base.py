"""What the built-in policies share: knobs, a placer and a queue."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from ..backend.pytree import PyTreeNode
from ..placement.migration import MAX_MIGRATIONS
from ..placement.place import place
from ..placement.placers import ModelPlacer, NamedPlacer
from ..sim.interface import Decision, Observation, Policy, Services
from ..workload.mapping import MAPPERS
from .queue import Queue

UNLIMITED = 1e6  # as a multiple of a count of GPUs
_PLACERS_TO_TRY = ("pack", "spread", "emptiest", "topology", "forecaster")


def knob(
    default: Any, *to_try: Any, low: float = 0, high: float = 1e12, follows: str | None = None
) -> Any:
    """Declares a traced setting, with the values that tuning tries and the allowed range.

    A knob with a unit of time or work `follows` one of the factors of `scenario.scale.Scale`.
    """
    metadata = {"to_try": to_try, "range": (low, high), "follows": follows}
    return struct.field(default=default, metadata=metadata, kw_only=True)


def static_knob(
    default: Any, *to_try: Any, low: int = 0, high: int = 0, choices: tuple[str, ...] = ()
) -> Any:
    """Declares a setting, such as a flag or a name, whose every value is compiled separately."""
    metadata = {"to_try": to_try, "range": (low, high), "choices": choices}
    return struct.field(default=default, pytree_node=False, metadata=metadata, kw_only=True)


def mapper_knob() -> Any:
    return static_knob("heavy_edge", choices=tuple(MAPPERS))


class Grant(PyTreeNode):
    """How many GPUs each job gets, before a placer says which."""

    gpus: Int[Array, " slots"]
    gpu_type: Int[Array, " slots"] | None = None
    wake_after: Float[Array, ""] | float = math.inf


class Heuristic(Policy):
    """A policy that chooses each job's GPU count, and leaves the rest to its placer."""

    _: KW_ONLY
    placer: NamedPlacer | ModelPlacer | str = knob("topology", *_PLACERS_TO_TRY)
    mapper: str = mapper_knob()
    migrations: int = static_knob(0, 0, 2, high=MAX_MIGRATIONS)  # jobs to try to move in a decision
    migration_cost: float = knob(60.0, 20.0, 60.0, 180.0, follows="pause")  # seconds

    def __post_init__(self) -> None:
        if isinstance(self.placer, str):
            object.__setattr__(self, "placer", NamedPlacer.named(self.placer))

    def services(self) -> Services:
        return Services(mapper=self.mapper)

    def init(self, observation: Observation) -> Any:
        return Queue.empty(observation.num_slots)

    def allot(self, memory: Any, observation: Observation) -> tuple[Any, Grant | Decision]:
        """Gives the new memory and the counts, or a whole decision if jobs have servers."""
        raise NotImplementedError

    def decide(
        self, memory: Any, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Any, Decision]:
        memory, grant = self.allot(memory, observation)
        if isinstance(grant, Decision):
            return memory, grant
        moving: dict[str, Any] = {
            "migrations": self.migrations,
            "migration_cost": self.migration_cost,
        }
        gpu_job = place(observation, grant.gpus, self.placer, grant.gpu_type, **moving)
        return memory, Decision(gpu_job, wake_after=grant.wake_after)


class Elastic(Heuristic):
    """The base class of heuristics that choose how many GPUs each job gets."""

    adapt_batch: bool = static_knob(True)

    def services(self) -> Services:
        return super().services().replace(adapt_batch=self.adapt_batch, resizes=True)


def by_arrival(queue: Queue, observation: Observation) -> Queue:
    no_key = jnp.zeros_like(observation.age)
    return queue.sorted(observation.present, no_key, observation.arrival_rank)
