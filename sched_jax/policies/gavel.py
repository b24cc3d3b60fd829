"""Gavel's max-min fairness over GPU types (Narayanan et al., OSDI 2020)."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from ..ops.rows import get_row, least
from ..placement.place import held_type
from ..sim.interface import Decision, Observation, Services
from .base import Heuristic, by_arrival, knob
from .knapsack import Offer, choose, pools
from .queue import Queue

_FAIRNESS = 8.0  # alpha-fairness tends to max-min as this grows


class Received(struct.PyTreeNode):
    queue: Queue
    average: Float[Array, " slots"]  # of `current`, over the recent rounds
    current: Float[Array, " slots"]  # GPUs held, times their speed over the cluster's mean
    age: Float[Array, " slots"]


class Gavel(Heuristic):
    """Lets rigid jobs take turns on the GPU types, to maximise the lowest normalised throughput.

    In place of Gavel's linear program, each round weights jobs by how little they have received
    and solves that assignment. The time shares converge on the program's.
    """

    interval: float = knob(360.0, 180.0, 360.0, 1080.0, 3600.0, low=1)
    memory_rounds: float = knob(30.0, 3.0, 10.0, 30.0, 100.0, low=1)
    keep_bonus: float = knob(0.0, 0.0, 0.1, 0.5, 2.0, 8.0)  # for staying on the same GPUs

    def services(self) -> Services:
        return super().services().replace(one_gpu_type=True)

    def init(self, observation: Observation) -> Received:
        zero = jnp.zeros_like(observation.age)
        return Received(Queue.empty(observation.num_slots), zero, zero, zero)

    def decide(
        self, memory: Received, observation: Observation, key: PRNGKeyArray
    ) -> tuple[Received, Decision]:
        wanted, present = observation.request.gpus, observation.present
        capacity, prices = pools(observation)
        kinds, kind_held = jnp.arange(len(capacity)), held_type(observation)
        mean_speed = (observation.gpu_speed * capacity).sum(axis=1) / observation.cluster.num_gpus
        throughput = observation.gpu_speed * (wanted / mean_speed)[:, None]

        # This is a plain mean while the job is young, and a moving mean later.
        horizon = jnp.clip(observation.age, 1e-3, self.memory_rounds * self.interval)
        recent = jnp.clip((observation.age - memory.age) / horizon, 0, 1)
        average = memory.average + recent * (memory.current - memory.average)
        average = jnp.where(observation.is_new, 0, average)
        received = average / observation.request.priority.clip(1e-3) + 0.05
        relative = least(jnp.where(present, received, jnp.inf)) / received
        weight = jnp.exp(_FAIRNESS * jnp.log(relative.clip(1e-4)))

        def offer(position: Array, slot: Array) -> Offer:
            stays = (get_row(observation.gpus, slot) > 0) & (kinds == get_row(kind_held, slot))
            values = (
                get_row(weight, slot) * get_row(throughput, slot) * (1 + self.keep_bonus * stays)
            )
            return Offer(get_row(wanted, slot)[None], values[:, None], 0.0)

        queue = by_arrival(memory.queue, observation)
        choice = choose(queue, offer, capacity, prices)
        chosen = (choice.gpus[:, None] > 0) & (kinds == choice.gpu_type[:, None])
        current = jnp.where(chosen, throughput, 0).sum(axis=1)
        wanting = jnp.any(present & (current < throughput.max(axis=1) * (1 - 1e-6)))
        decision = Decision(
            self.place(observation, choice.gpus, choice.gpu_type),
            wake_after=jnp.where(wanting, self.interval, jnp.inf),
        )
        return Received(queue, average, current, observation.age), decision
