"""A rule of our own: sizes, places and moves jobs by the forecast effect on speeds and links."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..backend.counts import divide_up
from ..backend.rows import gather, get_row, stable_mean
from ..backend.segments import segment_reduce
from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL
from ..placement.by_forecast import ByForecast
from ..placement.forecast import forecast, pace_of, slowness_by_type
from ..placement.holdings import held_type
from ..placement.migration import MAX_MIGRATIONS
from ..placement.placers import ModelPlacer, NamedPlacer
from ..sim.interface import Observation, Services
from ..sim.sharing import bandwidth_beside
from .base import Elastic, knob, static_knob
from .grant import Grant
from .knapsack import Offer, choose, is_regular, on_own_types, pools, sizes_and_speeds, work_left
from .queue import Queue


class Forecaster(Elastic):
    """Maximises a weighted sum of the speeds that jobs are forecast to reach on a busy network."""

    placer: NamedPlacer | ModelPlacer | str = knob(ByForecast())  # type: ignore[no-untyped-call]
    migrations: int = static_knob(2, 0, 2, 4, high=MAX_MIGRATIONS)
    work_exponent: float = knob(0.2, 0.0, 0.1, 0.2, 0.3, 0.45, 0.7, 1.0, 1.5, high=4)
    rank_exponent: float = knob(1.0, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, high=16)
    keep_bonus: float = knob(0.1, 0.0, 0.02, 0.05, 0.1, 0.15, 0.25, 0.4)
    # The speed, in GPUs, that is given up to save one uplink's full bandwidth of traffic.
    traffic_penalty: float = knob(0.0, 0.0, 0.3, 1.0, 2.0, 4.0, 8.0, 16.0)
    # The share of its value that a size loses unless it is a power of two or whole nodes.
    odd_discount: float = knob(0.1, 0.0, 0.03, 0.1, 0.2, 0.5, high=0.99)

    def services(self) -> Services:
        return super().services().replace(one_gpu_type=True)

    def allot(self, memory: Queue, observation: Observation) -> tuple[Queue, Grant]:
        cluster, links = observation.cluster, observation.cluster.topology
        per_gpu = observation.scaling[:, 0] / observation.request.min_gpus
        work, kind_held = work_left(observation), held_type(observation)
        queue = memory.sorted(observation.present, work, observation.arrival_rank)
        now = forecast(observation, observation.gpu_job, observation.gpus)
        slowness, in_a_rack = slowness_by_type(observation), _most_in_a_rack(observation)
        uplink, hour = links.widest(RACK_LEVEL), 3600 * observation.time_scale
        uplink_load = gather(now.link_load, links.link_above[RACK_LEVEL])
        met = stable_mean(uplink_load, cluster.has_gpu.any(axis=1))
        across_racks = bandwidth_beside(met, uplink, jnp.minimum(uplink, links.widest(NIC_LEVEL)))

        def offer(position: Array, slot: Array) -> Offer:
            gpus, usable, _ = sizes_and_speeds(observation, slot)
            left, remaining, unit = get_row((work, observation.remaining, per_gpu), slot)
            held, kind, seconds_now = get_row((observation.gpus, kind_held, now.seconds), slot)
            slow = get_row(slowness, slot)
            pace, racks = pace_of(observation, slot, gpus), divide_up(gpus, in_a_rack[:, None])
            bandwidth = cluster.best_case(gpus)[1]
            bandwidth = jnp.where(racks > 1, jnp.minimum(bandwidth, across_racks), bandwidth)
            seconds = pace.seconds(slow[:, None], bandwidth)
            is_held = (gpus == held) & (jnp.arange(len(slow))[:, None] == kind)
            seconds = jnp.where(is_held, seconds_now, seconds)
            sent = jnp.where(racks > 1, racks * pace.edge_bytes / seconds / uplink, 0)
            # A job must run at some time, so the traffic that it cannot avoid is free.
            worth = 1 / (seconds * unit) - self.traffic_penalty * (sent - sent[:, :1].min())
            worth *= 1 - self.odd_discount * ~is_regular(gpus, cluster.node_size)
            paused = remaining * seconds / (remaining * seconds + self.migration_cost)
            worth *= jnp.where(is_held, 1 + self.keep_bonus, paused)
            log_weight = self.rank_exponent * jnp.log(1 - position / queue.length)
            weight = jnp.exp(log_weight - self.work_exponent * jnp.log(left / hour))
            # Any job may run on idle GPUs, however little it is worth there.
            return Offer(
                gpus[0], jnp.where(usable, weight * jnp.maximum(worth, 1e-6), -jnp.inf), 0.0
            )

        choice = choose(queue, on_own_types(observation, offer), *pools(observation))
        return queue, Grant(choice.gpus, choice.gpu_type, queue=queue)


def _most_in_a_rack(observation: Observation) -> Int[Array, " types"]:
    """Gives the most GPUs of each type that any one rack has."""
    cluster, num_types = observation.cluster, len(observation.cluster.gpu_types)
    gpus: Int[Array, " nodes"] = cluster.has_gpu.sum(axis=1, dtype=jnp.int32)
    cell = cluster.gpu_type * cluster.num_racks + cluster.rack
    by_cell = segment_reduce("add", gpus, cell, num_types * cluster.num_racks)
    return jnp.maximum(by_cell.reshape(num_types, -1).max(axis=1), 1)
