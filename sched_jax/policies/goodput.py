"""Pollux (Qiao et al., OSDI 2021) and Sia (Jayaram Subramanya et al., SOSP 2023)."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import gather, get_row, least
from ..placement.holdings import held_type
from ..sim.interface import Observation, Services
from .base import UNLIMITED, Elastic, by_arrival, knob
from .grant import Grant
from .greedy import speed_on
from .knapsack import Choice, Offer, choose, is_regular, on_own_types, pools, sizes_and_speeds
from .queue import Queue

_LEAST_SPEEDUP = 1e-3  # added to each, so that an idle job costs much but not everything
# The seconds that Sia's authors measured for a restart. Their other models take the usual time.
_RESTARTS, _USUAL_RESTART = {"deepspeech": 25, "imagenet": 250, "bert": 120, "yolov3": 45}, 30


def _after_restart(seen: Observation, cost: Array | float) -> Float[Array, " slots"]:
    """Gives the share of its life for which a job will have trained if it restarts now."""
    age = seen.age + 1e-3 * seen.time_scale
    return jnp.clip((age - seen.restarts * cost) / (age + cost), 0.05, 1)


class Largest(PyTreeNode):
    queue: Queue
    gpus: Int[Array, " slots"]  # the most that each job has trained on


class Goodput(Elastic):
    """Minimises the sum of `goodput ** -fairness`, with a job's goodput cut if it must restart."""

    fairness: float = knob(1.0, 0.1, 0.25, 0.5, 1.0, 2.0, low=0.01, high=4)
    restart_cost: float = knob(30.0, 0.0, 10.0, 30.0, 100.0, 300.0, follows="pause")
    growth: float = knob(2.0, 2.0, 4.0, UNLIMITED, low=2)  # times the most GPUs so far
    interval: float = knob(60.0, 60.0, 240.0, 960.0, low=0.01, follows="round")

    def init(self, observation: Observation) -> Largest:
        return Largest(Queue.empty(observation.num_slots), jnp.zeros_like(observation.gpus))

    def allot(self, memory: Largest, observation: Observation) -> tuple[Largest, Grant]:
        request, age = observation.request, observation.age
        trained = jnp.where(observation.pause_left > 0, 0, observation.gpus)
        largest = jnp.where(observation.is_new, 0, jnp.maximum(memory.gpus, trained))
        # Without a limit on growth, a new job need not start small either.
        first = jnp.where(self.growth < UNLIMITED, request.min_gpus, request.max_gpus)
        limit = jnp.maximum(jnp.maximum(self.growth * largest, first), observation.gpus)
        queue = by_arrival(memory.queue, observation)
        choice, gpu_type = self._choose(queue, observation, limit, self._penalty(observation))
        # While a job can still grow, look again soon. Otherwise only the penalties change, and
        # they do so ever more slowly.
        held_back = (choice.gpus * 2 > limit) & (limit < request.max_gpus)
        patience = jnp.where(held_back, self.interval, jnp.maximum(self.interval, age / 2))
        grant = Grant(
            choice.gpus,
            gpu_type,
            wake_after=least(jnp.where(observation.present, patience, jnp.inf)),
        )
        return Largest(queue, largest), grant

    def _penalty(self, seen: Observation) -> Float[Array, " slots"]:
        return _after_restart(seen, self.restart_cost)

    def _value(self, goodput: Array, usable: Bool[Array, "..."]) -> Array:
        return jnp.where(usable, -jnp.exp(-self.fairness * jnp.log(goodput)), -jnp.inf)

    def _choose(
        self, queue: Queue, seen: Observation, limit: Array, penalty: Float[Array, " slots"]
    ) -> tuple[Choice, Int[Array, " slots"] | None]:
        raise NotImplementedError


class Pollux(Goodput):
    """Sizes jobs by their goodput relative to that on a fair share. It ignores GPU types."""

    def _choose(
        self, queue: Queue, seen: Observation, limit: Array, penalty: Float[Array, " slots"]
    ) -> tuple[Choice, None]:
        total = seen.cluster.num_gpus
        share = -(-total // jnp.maximum(queue.length, 1))

        def offer(position: Array, slot: Array) -> Offer:
            gpus, usable, speeds = sizes_and_speeds(seen, slot)
            fair_gpus = jnp.clip(share, gpus[0], get_row(seen.request.max_gpus, slot))
            held, most, cut = get_row((seen.gpus, limit, penalty), slot)
            speedup = speeds / speed_on(seen, slot, fair_gpus) * jnp.where(gpus == held, 1, cut)
            values = self._value(speedup + _LEAST_SPEEDUP, usable & (gpus <= most))
            return Offer(gpus[0], values[None], -(_LEAST_SPEEDUP**-self.fairness))

        return choose(queue, offer, jnp.array([total], jnp.int32)), None


class Sia(Goodput):
    """Gives each job GPUs of one type: a power of two within a node, or else whole nodes."""

    fairness: float = knob(0.5, 0.1, 0.25, 0.5, 1.0, 2.0, low=0.01, high=4)
    idle_penalty: float = knob(1.1, 1.1, 2.0, 10.0, low=1.001)

    def services(self) -> Services:
        return super().services().replace(one_gpu_type=True)

    def _penalty(self, seen: Observation) -> Float[Array, " slots"]:
        """Each model has its own cost, and a job that is younger than that pays none."""
        seconds = [
            next((own for part, own in _RESTARTS.items() if part in name), _USUAL_RESTART)
            for name in seen.models
        ]
        request = seen.request
        cost = self.restart_cost * gather(jnp.array(seconds) / _USUAL_RESTART, request.model)
        so_far = jnp.where(request.min_gpus == request.max_gpus, seen.gpu_time, seen.age)
        return jnp.where(so_far < cost, 1, _after_restart(seen, cost))

    def _choose(
        self, queue: Queue, seen: Observation, limit: Array, penalty: Float[Array, " slots"]
    ) -> tuple[Choice, Array]:
        capacity, prices = pools(seen)
        kinds, kind_held = jnp.arange(len(capacity))[:, None], held_type(seen)
        per_node = seen.cluster.node_size

        def offer(position: Array, slot: Array) -> Offer:
            gpus, usable, speeds = sizes_and_speeds(seen, slot)
            held, kind, most, cut, by_type = get_row(
                (seen.gpus, kind_held, limit, penalty, seen.gpu_speed), slot
            )
            usable &= is_regular(gpus, per_node) & (gpus <= most)
            goodput = gpus[0] * speeds / speeds[0] * (by_type / by_type.min())[:, None]
            free_to_go = (held == 0) | ((gpus == held) & (kinds == kind))
            values = self._value(goodput * jnp.where(free_to_go, 1, cut), usable)
            return Offer(gpus[0], values, -self.idle_penalty)

        choice = choose(queue, on_own_types(seen, offer), capacity, prices)
        return choice, choice.gpu_type
