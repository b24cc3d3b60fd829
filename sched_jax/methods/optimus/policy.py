"""Optimus (Peng et al., EuroSys 2018): each task goes where it saves the most remaining time."""

import jax.numpy as jnp
from jax import Array, lax

from ...backend.rows import gather, get_row
from ...policies.base import Elastic, by_arrival, knob
from ...policies.grant import Grant
from ...policies.greedy import grow_by_gain, speed_on
from ...policies.knapsack import Offer, choose, sizes_and_speeds
from ...policies.queue import Queue
from ...policies.tasks import Shares, hand_out
from ...sim.interface import Decision, Observation, Services
from ...workload.servers import speed_terms, weighted

_FIRST = 1e30  # the score of a job's first worker and server


class Optimus(Elastic):
    """Gives each job its fewest tasks in order of arrival, and the rest by marginal gain."""

    by_gain: bool = knob(True)  # if not, in equal shares, with one server for each worker
    # Whether a ring job may jump over sizes that gain nothing, such as one GPU past a full node.
    skip_dips: bool = knob(False, False, True)
    balance_blocks: bool = knob(True)

    def services(self) -> Services:
        return super().services().replace(places_servers=True, balance_blocks=self.balance_blocks)

    def allot(self, memory: Queue, observation: Observation) -> tuple[Queue, Grant | Decision]:
        if observation.servers is not None:
            return memory, self._with_servers(observation)
        request, total = observation.request, observation.cluster.num_gpus

        def time_saved(slot: Array, gpus: Array) -> Array:
            most, remaining = gather((request.max_gpus, observation.remaining), slot)
            now, then = (speed_on(observation, slot, gpus + more) for more in (0, 1))
            gain = jnp.where(self.by_gain, remaining * (1 / now - 1 / then), 1 / gpus)
            return jnp.where((gpus > 0) & (gpus < most), gain, 0)

        def offer(position: Array, slot: Array) -> Offer:
            gpus, usable, speeds = sizes_and_speeds(observation, slot)
            values = -get_row(observation.remaining, slot) / speeds
            return Offer(gpus[0], jnp.where(usable, values, -jnp.inf)[None], 0.0)

        queue = by_arrival(memory, observation)
        gpus = queue.fill(request.min_gpus, total)
        if (sizes := observation.scaling.shape[1]) > 1:
            fewest, free = gpus, total - gpus.sum()
            gpus = lax.cond(
                self.skip_dips & self.by_gain,
                lambda: choose(queue, offer, free[None], held=fewest).gpus,
                lambda: grow_by_gain(queue, fewest, free, time_saved, sizes),
            )
        return queue, Grant(gpus)

    def _with_servers(self, observation: Observation) -> Decision:
        assert observation.servers is not None and observation.request.servers is not None
        costs, synchronous = observation.servers.costs, observation.request.servers.synchronous

        def score(shares: Shares) -> tuple[Array, Array, Array]:
            def time_left(more_workers: int, more_servers: int) -> Array:
                workers, servers = shares.workers + more_workers, shares.servers + more_servers
                return observation.remaining * weighted(
                    costs, speed_terms(workers, servers, synchronous)
                )

            def gain(time_then: Array, needs: Array) -> Array:
                share = needs / shares.capacity
                dominant = jnp.where(share >= share.max(axis=0) * (1 - 1e-6), needs, 0).max(axis=0)
                saved = time_left(0, 0) - time_then
                is_real = saved > 1e-5 * time_then  # and not rounding
                return jnp.where(started & self.by_gain & is_real, saved / dominant, 0)

            started = shares.workers > 0
            pair = jnp.where(started, jnp.where(self.by_gain, 0, 1 / shares.workers), _FIRST)
            return (
                gain(time_left(0, 1), shares.server_needs),
                gain(time_left(1, 0), shares.worker_needs),
                pair,
            )

        return hand_out(observation, score, self.placer)
