"""Features of the links that a job crosses, which need no measurement of its speed."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ...backend.pytree import PyTreeNode
from ...cluster.cluster import NIC_LEVEL, Cluster
from ...sim.rings import Edge, Rings, trace_rings
from ...sim.sharing import bandwidth_beside

# The time that a narrower link adds, and that sharing it adds; further nodes; slower GPUs.
SPREAD_TERMS = 4
SPREAD_FEATURES = SPREAD_TERMS + 1  # and the time that the job would spend sending anyway


class Neighbours(PyTreeNode):
    """What a scheduler knows about the jobs in the slots without measuring them."""

    gpus: Int[Array, " slots"]
    demand: Float[Array, " slots"]  # bytes a second on an edge of its ring, if sending were free
    slowness: Float[Array, "slots types"]  # of each GPU type, against the fastest

    @staticmethod
    def of(
        gpus: Int[Array, " slots"],
        requested: Int[Array, " slots"],
        traffic: Float[Array, " slots"],
        gpu_speed: Float[Array, "slots types"],
    ) -> "Neighbours":
        demand = 2 * traffic * jnp.maximum(gpus - 1, 0) / requested
        return Neighbours(gpus, demand, gpu_speed.max(axis=1, keepdims=True) / gpu_speed)

    def sending(self, cluster: Cluster) -> Float[Array, "*slots"]:
        """Gives the share of a step that a job would spend sending across the widest NIC."""
        return self.demand / (self.demand + cluster.topology.widest(NIC_LEVEL))

    def load_links(
        self, cluster: Cluster, gpu_job: Int[Array, "nodes bays"]
    ) -> tuple[Rings, Float[Array, " links"]]:
        """Gives the rings, and the sum of sending shares on each link."""
        rings, sending = trace_rings(cluster, gpu_job, len(self.gpus)), self.sending(cluster)
        return rings, rings.load(lambda edge: edge.of_job(sending))


class Spread(PyTreeNode):
    """How widely each job is spread over nodes, links and GPU types."""

    nodes: Int[Array, " jobs"]
    narrowest: Float[Array, " jobs"]  # of the links that it crosses; infinite on one node
    busiest: Float[Array, " jobs"]  # the same, when each is shared with its other jobs
    slowness: Float[Array, " jobs"]

    def features(
        self, cluster: Cluster, gpus: Array, demand: Array
    ) -> Float[Array, "features jobs"]:
        """Gives the inputs of a slowdown model. An ideal placement has zero in all but the last."""
        fewest, widest = cluster.best_case(gpus)
        alone = jnp.minimum(self.narrowest, widest)
        terms = [
            demand / alone - demand / widest,
            demand / jnp.minimum(self.busiest, alone) - demand / alone,
            jnp.maximum(self.nodes - fewest, 0) / 8,
            self.slowness - 1,
            demand / widest,
        ]
        return jnp.stack(jnp.broadcast_arrays(*terms))


def spread_of(
    cluster: Cluster, gpu_job: Int[Array, "nodes bays"], tenants: Neighbours
) -> tuple[Spread, Float[Array, " links"]]:
    """Gives the spread of each slot's job, and the load on each link."""
    (rings, load), sending = tenants.load_links(cluster, gpu_job), tenants.sending(cluster)

    def limits(edge: Edge) -> tuple[Array, Array, Array]:
        shared = bandwidth_beside(edge.of_others(load, edge.of_job(sending)), edge.capacity)
        return edge.least(edge.capacity), edge.least(shared), -edge.on_its_type(tenants.slowness)

    narrowest, busiest, pace = rings.least(limits)
    (nodes,) = rings.crossings(NIC_LEVEL)
    return Spread(nodes, narrowest, busiest, jnp.maximum(-pace, 1)), load
