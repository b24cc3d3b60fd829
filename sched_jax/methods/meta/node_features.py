"""Predicts the effects of putting a job's next workers on each node."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ...backend.counts import divide_up
from ...backend.pytree import PyTreeNode
from ...backend.rows import gather, get_row
from ...backend.segments import segment_reduce
from ...cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ...placement.placers import Need
from ...sim.interface import Observation
from .slowdown import SlowdownModel
from .spread import Neighbours, Spread


class Prospects(PyTreeNode):
    takes: Int[Array, " nodes"]
    crowding: Float[Array, " nodes"]  # the job's own, on its worst node
    spreading: Float[Array, " nodes"]
    harm: Float[Array, " nodes"]  # the crowding that it adds, summed over its neighbours
    gpu_harm: Float[Array, " nodes"]  # the same, summed over their GPUs
    crosses: Bool[Array, "levels nodes"]
    link_harm: Float[Array, "levels nodes"]  # its sending share times that of the others

    @property
    def slowdown(self) -> Float[Array, " nodes"]:
        return (1 + self.crowding) * (1 + self.spreading)


class Surroundings(PyTreeNode):
    """The facts about the cluster that stay the same while one job's workers are placed."""

    cluster: Cluster
    model: SlowdownModel
    job: Neighbours  # without the axis of slots
    size: Int[Array, " nodes"]
    load: Float[Array, "levels nodes"]  # on the links above each node
    suffered: Float[Array, " nodes"]
    inflicted: Float[Array, "2 nodes"]  # by one worker: on the neighbours, and on their GPUs
    # Between a typical job and this node's jobs, and then this job: both ways, for a whole node.
    friction: Float[Array, " nodes"]
    own_friction: Float[Array, ""]

    @staticmethod
    def of(observation: Observation, start: Need, model: SlowdownModel) -> "Surroundings":
        cluster, gpu_job, request = observation.cluster, start.gpu_job, observation.request
        is_held, size = gpu_job >= 0, jnp.maximum(cluster.has_gpu.sum(axis=1), 1)
        gpus = segment_reduce(
            "add", jnp.ones(gpu_job.size, jnp.int32), gpu_job.ravel(), len(request.gpus)
        )
        gpus = jnp.where(jnp.arange(len(gpus)) == start.slot, start.gpus, gpus)
        tenants = Neighbours.of(gpus, request.gpus, observation.traffic, observation.gpu_speed)
        rows = model.rows_of(observation.models, request.model)
        excess, own, theirs = (
            model.typical_excess,
            get_row(rows, start.slot),
            gather(rows, gpu_job),
        )

        def by_node(by_gpu: Array) -> Array:
            return jnp.where(is_held, by_gpu, 0).sum(axis=1) / size

        inflicted = gather(get_row(excess.T, own), theirs)
        # The running jobs stand for those that will come.
        counts = segment_reduce(
            "add", is_held.ravel().astype(jnp.int32), theirs.ravel(), len(excess)
        )
        counts += jnp.arange(len(excess)) == own
        friction = ((excess + excess.T) * counts).sum(axis=1) / counts.sum()
        return Surroundings(
            cluster=cluster,
            model=model,
            job=get_row(tenants, start.slot),
            size=size,
            load=gather(tenants.load_links(cluster, gpu_job)[1], cluster.topology.link_above),
            suffered=by_node(gather(get_row(excess, own), theirs)),
            inflicted=jnp.stack([by_node(inflicted / gather(gpus, gpu_job)), by_node(inflicted)]),
            friction=by_node(gather(friction, theirs)),
            own_friction=get_row(friction, own),
        )

    def in_rack(self, by_node: Int[Array, " nodes"]) -> Int[Array, " nodes"]:
        rack = self.cluster.rack
        return gather(segment_reduce("add", by_node, rack, self.cluster.num_racks), rack)

    def prospects(self, need: Need) -> Prospects:
        cluster, job, is_own = self.cluster, self.job, need.taken > 0
        takes = jnp.minimum(need.free, need.gpus)

        def worst(by_node: Array) -> Array:
            return jnp.maximum(by_node, jnp.where(is_own, by_node, 0).max(axis=-1, keepdims=True))

        crosses = jnp.stack(
            [need.taken + takes < job.gpus, self.in_rack(need.taken + need.free) < job.gpus]
        )
        crosses |= jnp.stack([need.taken, self.in_rack(need.taken)]) < need.taken.sum()
        levels = slice(NIC_LEVEL, RACK_LEVEL + 1)
        load = self.load[levels]
        capacity = gather(cluster.topology.capacity, cluster.topology.link_above[levels])
        narrowest, busiest = (
            1 / jnp.where(crosses, worst(share / capacity), 1e-30).max(axis=0)
            for share in (1, 1 + load)
        )
        further = divide_up(need.gpus - takes, jnp.maximum(need.free.max(), 1))
        nodes = is_own.sum() + ~is_own + further
        spread = Spread(nodes, narrowest, busiest, worst(self._slowness(need)))
        return Prospects(
            takes=takes,
            crowding=worst(self.suffered),
            spreading=self.model.mean_spreading(spread.features(cluster, job.gpus, job.demand)),
            harm=takes * self.inflicted[0],
            gpu_harm=takes * self.inflicted[1],
            crosses=crosses,
            link_harm=crosses * load * job.sending(cluster),
        )

    def _slowness(self, need: Need) -> Float[Array, " nodes"]:
        """Gives the slowdown from GPU types. If a job must mix them, the slowest sets its pace."""
        kind, by_type = self.cluster.gpu_type, self.job.slowness
        if len(by_type) == 1:
            return jnp.ones(len(kind), jnp.float32)
        fits = segment_reduce("add", need.free, kind, len(by_type)) >= need.gpus
        return gather(jnp.where(fits, by_type, by_type.max()), kind)
