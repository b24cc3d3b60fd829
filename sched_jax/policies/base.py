"""What the built-in policies share: knobs, a placer and a queue."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from flax import struct

from ..placement.placers import ModelPlacer, Placer
from ..sim.interface import Observation, Policy, Services
from ..workload.mapping import MAPPERS
from .queue import Queue

UNLIMITED = 1e6  # as a multiple of a count of GPUs


def knob(default: Any, *to_try: Any, low: float = 0, high: float = 1e12) -> Any:
    """Declares a traced setting, with the values that tuning tries and the allowed range."""
    metadata = {"to_try": to_try, "range": (low, high)}
    return struct.field(default=default, metadata=metadata, kw_only=True)


def static_knob(
    default: Any, *to_try: Any, low: int = 0, high: int = 0, choices: tuple[str, ...] = ()
) -> Any:
    """Declares a setting, such as a flag or a name, whose every value is compiled separately."""
    metadata = {"to_try": to_try, "range": (low, high), "choices": choices}
    return struct.field(default=default, pytree_node=False, metadata=metadata, kw_only=True)


def mapper_knob() -> Any:
    return static_knob("heavy_edge", choices=tuple(MAPPERS))


class Heuristic(Policy):
    _: KW_ONLY
    placer: Placer | ModelPlacer | str = knob("topology", "pack", "spread", "emptiest", "topology")
    mapper: str = mapper_knob()

    def __post_init__(self) -> None:
        if isinstance(self.placer, str):
            object.__setattr__(self, "placer", Placer.named(self.placer))

    def services(self) -> Services:
        return Services(mapper=self.mapper)

    def init(self, observation: Observation) -> Any:
        return Queue.empty(observation.num_slots)


class Elastic(Heuristic):
    """The base class of heuristics that choose how many GPUs each job gets."""

    adapt_batch: bool = static_knob(True)

    def services(self) -> Services:
        return super().services().replace(adapt_batch=self.adapt_batch, resizes=True)


def by_arrival(queue: Queue, observation: Observation) -> Queue:
    no_key = jnp.zeros_like(observation.age)
    return queue.sorted(observation.present, no_key, observation.arrival_rank)
