"""An elastic scheduler for deadlines, after ElasticFlow (Gu et al., ASPLOS 2023)."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..backend.lanes import Flag, while_any
from ..backend.rows import first_best
from ..sim.interface import Observation
from .base import Elastic, knob
from .grant import Grant
from .greedy import speed_on
from .knapsack import work_left
from .queue import Queue

_RESOLUTION = 1e-4  # of a relative change in GPU time; rounding must not order linear jobs


class ElasticFlow(Elastic):
    """Gives each job the fewest GPUs that meet its deadline, earliest deadline first.

    The GPUs that are left double one job after another, each time the one whose GPU time grows
    least for each GPU. The paper turns away a job whose deadline cannot be met. Here it runs as the
    jobs without a deadline do, shortest first.
    """

    margin: float = knob(1.2, 1.0, 1.2, 1.5, 2.0, low=1)  # the factor on a job's remaining time
    keep_bonus: float = knob(0.2, 0.0, 0.05, 0.2, 0.5)  # on growing back to its size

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

    def allot(self, memory: Queue, observation: Observation) -> tuple[Queue, Grant]:
        request, total = observation.request, observation.cluster.num_gpus
        share, left = self._shares(observation)
        order = jnp.where(share > 0, -1 / left, work_left(observation))
        queue = memory.sorted(observation.present, order, observation.arrival_rank)
        gpus = queue.fill(jnp.where(share > 0, share, request.min_gpus), total)
        if observation.scaling.shape[1] > 1:
            gpus = self._grown(observation, gpus)
        return queue, Grant(gpus, queue=queue)

    def _grown(self, seen: Observation, gpus: Int[Array, " slots"]) -> Int[Array, " slots"]:
        slots = jnp.arange(seen.num_slots)

        def with_cheapest(gpus: Array) -> tuple[Array, Array, Array]:
            doubled = jnp.minimum(2 * gpus, seen.request.max_gpus)
            now, then = speed_on(seen, slots, gpus), speed_on(seen, slots, doubled)
            growth = jnp.round((doubled * now / (gpus * then) - 1) / _RESOLUTION)
            cost = growth * gpus * seen.remaining / (now * (doubled - gpus))
            cost /= 1 + self.keep_bonus * ((doubled <= seen.gpus) & (cost > 0))
            fits = (doubled > gpus) & (doubled - gpus <= seen.cluster.num_gpus - gpus.sum())
            able = fits & (then > now * (1 + _RESOLUTION))
            return gpus, doubled, first_best(able, jnp.where(able, -cost, 0), -seen.arrival_rank)

        def grow(carry: tuple[Array, Array, Array], _: Flag) -> tuple[Array, Array, Array]:
            gpus, doubled, slot = carry
            return with_cheapest(jnp.where(slots == slot, doubled, gpus))

        return while_any(lambda carry: carry[2] < len(slots), grow, with_cheapest(gpus))[0]
