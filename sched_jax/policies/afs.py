"""AFS-L (Hwang et al., NSDI 2021): apathetic future share, with job lengths."""

import jax.numpy as jnp
from jax import Array, lax

from ..backend.lanes import select
from ..backend.rows import first_true, get_row, greatest, set_row
from ..sim.interface import Observation
from .base import Elastic, knob
from .grant import Grant
from .greedy import speed_on
from .knapsack import sizes_and_speeds
from .queue import Queue


class Afs(Elastic):
    """Gives each further GPU to the job that wins pairwise comparisons of relative gain."""

    # Whether a job may jump over sizes that gain nothing, such as one GPU past a full node.
    skip_dips: bool = knob(False, False, True)

    def allot(self, memory: Queue, observation: Observation) -> tuple[Queue, Grant]:
        request, total = observation.request, observation.cluster.num_gpus

        def claim(slot: Array, held: Array, free: Array) -> Array:
            """Returns a job's time left, two relative gains per GPU, and its next step's GPUs.

            The first gain applies if it is the shorter job of a pair, and the second otherwise.
            """
            gpus, usable, speeds = sizes_and_speeds(observation, slot)
            now, more = speed_on(observation, slot, held), gpus - held
            usable &= (held > 0) & (more > 0) & (more <= jnp.where(self.skip_dips, free, 1))
            gains = jnp.where(usable, (speeds - now) / jnp.maximum(more, 1), 0)
            gain, step = get_row((gains, more), first_true(gains >= greatest(gains) * (1 - 1e-5)))
            remaining = get_row(observation.remaining, slot)
            return jnp.stack([remaining / now, gain / now, gain / (now + gain), step])

        def winner(claims: Array) -> Array:
            def challenge(position: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
                rival, holder = get_row(claims, position), best[1]
                wins = jnp.where(rival[0] < holder[0], rival[1] > holder[2], holder[1] <= rival[2])
                return select((rival[1] > 0) & (wins | (best[0] < 0)), (position, rival), best)

            nobody = (jnp.int32(-1), jnp.zeros(4, jnp.float32))
            position: Array = lax.fori_loop(0, queue.length, challenge, nobody)[0]
            return position

        def award(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            free, position, gpus, claims = carry
            slot, step = (
                get_row(queue.order, position),
                get_row(claims, position)[3].astype(jnp.int32),
            )
            step = jnp.where(step <= free, step, 0)
            count = get_row(gpus, slot) + step
            claims = set_row(claims, position, claim(slot, count, free - step))
            return free - step, winner(claims), set_row(gpus, slot, count), claims

        def first_claim(position: Array, claims: Array) -> Array:
            slot = get_row(queue.order, position)
            return set_row(claims, position, claim(slot, get_row(fewest, slot), spare))

        length = observation.remaining / observation.scaling[:, 0]
        queue = memory.sorted(observation.present, length, observation.arrival_rank)
        fewest = queue.fill(request.min_gpus, total)
        spare = total - fewest.sum()
        claims = lax.fori_loop(
            0, queue.length, first_claim, jnp.zeros((len(fewest), 4), jnp.float32)
        )
        start = (spare, winner(claims), fewest, claims)
        gpus = lax.while_loop(lambda carry: (carry[0] > 0) & (carry[1] >= 0), award, start)[2]
        return queue, Grant(gpus, queue=queue)
