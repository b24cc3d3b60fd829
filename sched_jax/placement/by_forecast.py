"""A placer that weighs a job's own forecast speed against the load that it adds to busy links."""

import jax.numpy as jnp
from jax import Array

from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL
from ..ops.rows import first_best, gather, get_row
from ..ops.segments import Reduction, segment_reduce
from ..sim.interface import Observation
from .forecast import forecast, pace_of, slowness_by_type
from .placers import ModelPlacer, Need, NextNode, best_fit

_STEPS = 50  # in a unit of log cost; nodes that cost about the same are chosen for a tight fit


class ByForecast(ModelPlacer):
    """Takes the node that is forecast to slow this job and the others the least."""

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        cluster, links = observation.cluster, observation.cluster.topology
        ones = jnp.ones(start.gpu_job.size, jnp.int32)
        placed = segment_reduce("add", ones, start.gpu_job.ravel(), observation.num_slots)
        load = forecast(observation, start.gpu_job, placed).link_load
        nic, uplink = (
            gather((links.capacity, load), links.link_above[level])
            for level in (NIC_LEVEL, RACK_LEVEL)
        )
        pace = pace_of(observation, start.slot, start.gpus)
        slowness = gather(get_row(slowness_by_type(observation), start.slot), cluster.gpu_type)
        num_types = len(cluster.gpu_types)
        pool = cluster.rack * num_types + cluster.gpu_type

        def next_node(need: Need) -> tuple[Array, Array]:
            def by_pool(how: Reduction, gpus: Array) -> Array:
                return gather(segment_reduce(how, gpus, pool, cluster.num_racks * num_types), pool)

            held, here = need.taken > 0, jnp.clip(need.free, 1, need.gpus)
            in_rack, in_use = by_pool("add", need.free), by_pool("add", need.taken)
            of_type = segment_reduce("add", need.free, cluster.gpu_type, num_types)
            lacks = gather(of_type, cluster.gpu_type) < need.gpus
            slowest = jnp.maximum(slowness, jnp.where(held, slowness, 1).max())
            slowest = jnp.where(lacks, slowness.max(), slowest)
            spans_nodes = held.any() | (here < need.gpus)
            spans_racks = (in_use < need.taken.sum()) | (in_rack < need.gpus)
            bandwidth, harm = links.inside_node, jnp.zeros_like(slowness)
            from_rack = jnp.clip(in_rack, 1, need.gpus)
            for (capacity, busy), crosses, is_new, share in (
                (nic, spans_nodes, True, here / start.gpus),
                (uplink, spans_racks, in_use == 0, from_rack / start.gpus),
            ):
                bandwidth = jnp.minimum(bandwidth, jnp.where(crosses, capacity / (1 + busy), 1e30))
                # The jobs on a link lose about its load times this job's. A piece that is a small
                # share of the job implies more links like it, and each is a chance to collide.
                harm += jnp.where(crosses & is_new, (busy + 0.1) / capacity / share, 0)
            seconds = pace.seconds(slowest, bandwidth)
            cost = jnp.log(seconds + pace.edge_bytes * harm / 2)
            scores = (best_fit(in_rack, need.gpus) * spans_nodes, best_fit(need.free, need.gpus))
            return first_best(need.free > 0, -jnp.round(_STEPS * cost), *scores), need.gpus

        return next_node
