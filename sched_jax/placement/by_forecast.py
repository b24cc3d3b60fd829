"""A placer that weighs a job's own forecast speed against the load that it adds to busy links."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from ..backend.rows import first_best, gather, get_row
from ..backend.segments import among_equals
from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL
from ..sim.interface import Observation
from ..sim.sharing import bandwidth_beside
from .forecast import Demands
from .placers import ModelPlacer, Need, NextNode, best_fit

_STEPS = 50  # in a unit of log cost; nodes that cost about the same are chosen for a tight fit


class ByForecast(ModelPlacer):
    """Takes the node that is forecast to slow this job and the others the least."""

    def for_decision(self, observation: Observation, gpus: Int[Array, " slots"]) -> ModelPlacer:
        return _ByDemands(Demands.of(observation, gpus))


class _ByDemands(ModelPlacer):
    demands: Demands

    def remember(self, memory: Array | None, gpu_job: Int[Array, "nodes bays"]) -> Array:
        """Keeps the links' loads, to which each job adds its own."""
        return self.demands.traffic(gpu_job).link_load + (0 if memory is None else memory)

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        cluster, links = observation.cluster, observation.cluster.topology
        nic, uplink = (
            gather((links.capacity, start.memory), links.link_above[level])
            for level in (NIC_LEVEL, RACK_LEVEL)
        )
        pace = get_row(self.demands.pace, start.slot)
        slowness = gather(get_row(self.demands.slowness, start.slot), cluster.gpu_type)
        num_types = len(cluster.gpu_types)
        pool, num_pools = cluster.rack * num_types + cluster.gpu_type, cluster.num_racks * num_types
        at_first = among_equals("add", start.free, pool, num_pools)

        def next_node(need: Need) -> tuple[Array, Array]:
            held, here = need.taken > 0, jnp.clip(need.free, 1, need.gpus)
            in_use = among_equals("add", need.taken, pool, num_pools)
            of_type = among_equals("add", need.free, cluster.gpu_type, num_types)
            in_rack, lacks = (at_first - in_use) * (of_type > 0), of_type < need.gpus
            slowest = jnp.maximum(slowness, jnp.where(held, slowness, 1).max())
            slowest = jnp.where(lacks, slowness.max(), slowest)
            spans_nodes = held.any() | (here < need.gpus)
            spans_racks = (in_use < need.taken.sum()) | (in_rack < need.gpus)
            alone = jnp.minimum(links.inside_node, jnp.where(spans_nodes, nic[0], jnp.inf))
            alone = jnp.minimum(alone, jnp.where(spans_racks, uplink[0], jnp.inf))
            bandwidth, harm = alone, jnp.zeros_like(slowness)
            from_rack = jnp.clip(in_rack, 1, need.gpus)
            for (capacity, busy), crosses, is_new, share in (
                (nic, spans_nodes, True, here / start.gpus),
                (uplink, spans_racks, in_use == 0, from_rack / start.gpus),
            ):
                shared = bandwidth_beside(busy, capacity, alone)
                bandwidth = jnp.where(crosses, jnp.minimum(bandwidth, shared), bandwidth)
                # The jobs on a link lose about its load times this job's. A piece that is a small
                # share of the job implies more links like it, and each is a chance to collide.
                harm += jnp.where(crosses & is_new, (busy + 0.1) / capacity / share, 0)
            seconds = pace.seconds(slowest, bandwidth)
            cost = jnp.log(seconds + pace.edge_bytes * harm / 2)
            scores = (best_fit(in_rack, need.gpus) * spans_nodes, best_fit(need.free, need.gpus))
            return first_best(need.free > 0, -jnp.round(_STEPS * cost), *scores), need.gpus

        return next_node
