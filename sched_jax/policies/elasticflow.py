"""An elastic scheduler for deadlines, after ElasticFlow (Gu et al., ASPLOS 2023)."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..ops.rows import get_row
from ..sim.interface import Observation
from .base import Elastic, Grant, knob
from .knapsack import Offer, choose, sizes_and_speeds, work_left
from .queue import Queue

_AFTER_DEADLINES = 1e10  # seconds; puts the jobs without a deadline in reach behind the others


class ElasticFlow(Elastic):
    """Gives each job the fewest GPUs that meet its deadline, earliest deadline first.

    The GPUs that are left go where they add the most speed. The paper turns away a job whose
    deadline cannot be met. Here it runs as the jobs without a deadline do, shortest first.
    """

    margin: float = knob(1.2, 1.0, 1.2, 1.5, 2.0, low=1)  # the factor on a job's remaining time
    keep_bonus: float = knob(0.2, 0.0, 0.05, 0.2, 0.5)  # for the same size

    def _shares(self, observation: Observation) -> tuple[Int[Array, " slots"], Array]:
        """Gives each job's minimum satisfactory share, or 0, and the time to its deadline."""
        request = observation.request
        deadline = jnp.inf if request.deadline is None else request.deadline
        left = deadline - observation.age
        gpus = request.min_gpus[:, None] + jnp.arange(observation.scaling.shape[1])
        seconds = observation.remaining[:, None] / observation.scaling

        def fewest(margin: float) -> Array:
            meets = (margin * seconds <= left[:, None]) & (gpus <= request.max_gpus[:, None])
            return jnp.where(meets, gpus, 2**30).min(axis=1)

        with_margin = fewest(self.margin)
        share = jnp.where(with_margin < 2**30, with_margin, fewest(1.0))
        return jnp.where((share < 2**30) & (left < jnp.inf), share, 0), left

    def order(self, memory: Queue, observation: Observation) -> Float[Array, " slots"]:
        share, left = self._shares(observation)
        return jnp.where(share > 0, left, _AFTER_DEADLINES * work_left(observation))

    def allot(self, memory: Queue, observation: Observation) -> tuple[Queue, Grant]:
        request, total = observation.request, observation.cluster.num_gpus
        order, (share, _) = self.order(memory, observation), self._shares(observation)
        queue = memory.sorted(observation.present, order, observation.arrival_rank)
        granted = queue.fill(jnp.where(share > 0, share, request.min_gpus), total)

        def offer(position: Array, slot: Array) -> Offer:
            gpus, usable, speeds = sizes_and_speeds(observation, slot)
            worth = gpus[0] * speeds / speeds[0]
            worth *= 1 + self.keep_bonus * (gpus == get_row(observation.gpus, slot))
            return Offer(gpus[0], jnp.where(usable, worth, -jnp.inf)[None], 0.0)

        gpus = choose(queue, offer, (total - granted.sum())[None], held=granted).gpus
        return queue, Grant(gpus)
