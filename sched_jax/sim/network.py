"""From a placement to speeds: rings, bottlenecks and contention.

A job's GPUs form a ring in the order of the cluster's GPUs. The ring enters each node and each
rack that the job uses once, so one pass over the GPUs finds every link that every job loads.
Parameter servers join the ring for that purpose: their job loads the same links.
"""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ..ops.lanes import when
from ..ops.rows import gather
from ..ops.segments import ring_predecessor, segment_reduce
from ..workload.pipeline import Pipeline
from ..workload.profile import Profile, Step
from ..workload.servers import MAX_SERVERS, ServerProfile, speed_terms, weighted
from .stages import PipelineStep, pipeline_step
from .state import Rates, Slots, World

# Loads are summed in fixed point, so that the order of addition cannot matter.
_LOAD_UNITS = 2.0**18
_ROUNDING = 2e-6


class Rings(struct.PyTreeNode):
    """The ring edge that leads into each GPU."""

    job: Int[Array, " gpus"]
    link: Int[Array, "levels gpus"]
    capacity: Float[Array, "levels gpus"]
    crosses: Bool[Array, "levels gpus"]
    ceiling: Float[Array, " gpus"]  # bandwidth limits that jobs do not share
    num_slots: int = struct.field(pytree_node=False)
    num_links: int = struct.field(pytree_node=False)

    def count(self, level: int) -> Int[Array, " slots"]:
        """How many of each job's edges cross this level."""
        crossing = self.crosses[level].astype(jnp.int32)
        return segment_reduce("add", crossing, self.job, self.num_slots)

    def least(self, by_gpu: Float[Array, " gpus"]) -> Float[Array, " slots"]:
        return segment_reduce("min", by_gpu, self.job, self.num_slots, 1e30)

    def least_on_links(self, by_edge: Float[Array, "levels gpus"]) -> Float[Array, " gpus"]:
        return jnp.where(self.crosses, by_edge, jnp.inf).min(axis=0)

    def load(
        self, by_edge: Float[Array, "*#levels gpus"]
    ) -> tuple[Float[Array, " links"], Float[Array, "levels gpus"]]:
        """Sums over the edges on each link; also returns each edge's own rounded part."""
        units = jnp.where(self.crosses, by_edge * _LOAD_UNITS + 0.5, 0).astype(jnp.int32)
        total = segment_reduce("add", units.ravel(), self.link.ravel(), self.num_links)
        return total / _LOAD_UNITS, units / _LOAD_UNITS


def trace_rings(cluster: Cluster, gpu_job: Int[Array, "nodes bays"], num_slots: int) -> Rings:
    topology = cluster.topology
    bays = gpu_job.shape[1]
    job = gpu_job.ravel()
    previous = ring_predecessor(job, num_slots)
    link = jnp.repeat(topology.link_above, bays, axis=1)
    crosses = jnp.stack([(job >= 0) & (level != gather(level, previous)) for level in link])
    ceiling = jnp.repeat(topology.inside_node, bays)
    if topology.measured is not None:
        node = jnp.arange(len(job)) // bays
        pair = gather(topology.measured.ravel(), previous // bays * len(gpu_job) + node)
        ceiling = jnp.minimum(ceiling, jnp.where(crosses[NIC_LEVEL], pair, jnp.inf))
    capacity = jnp.repeat(gather(topology.capacity, topology.link_above), bays, axis=1)
    return Rings(job, link, capacity, crosses, ceiling, num_slots, len(topology.capacity))


def _ring_step(
    world: World, slots: Slots, profile: Profile, rings: Rings, nodes: Int[Array, " slots"]
) -> tuple[Step, Float[Array, " slots"]]:
    cluster = world.cluster
    slowest = profile.gpu_speed[:, 0]
    if len(cluster.gpu_types) > 1:
        kind = jnp.repeat(cluster.gpu_type, cluster.has_gpu.shape[1])
        cell = rings.job * len(cluster.gpu_types) + kind
        slowest = rings.least(gather(profile.gpu_speed.ravel(), cell))
    step = profile.step(slots.batch_size, slots.gpus, nodes, slowest)
    return step, profile.gpu_speed.max(axis=1) / slowest


def server_terms(slots: Slots) -> list[Array]:
    request = slots.facts.request.servers
    assert request is not None and slots.servers is not None
    return speed_terms(slots.gpus, slots.servers, request.synchronous)


def _server_step(
    slots: Slots, profile: ServerProfile, gpu_job: Array, server_job: Array, balanced: bool
) -> Step:
    assert slots.servers is not None
    beside = jnp.sum(server_job[:, :, None] == gpu_job[:, None, :], axis=2, dtype=jnp.int32)
    fewest_beside = segment_reduce(
        "min", beside.ravel(), server_job.ravel(), len(slots.gpus), 2**20
    )
    remote_share = jnp.clip(1 - fewest_beside / jnp.maximum(slots.gpus, 1), 0, 1)
    cell = jnp.arange(len(slots.gpus)) * MAX_SERVERS + jnp.maximum(slots.servers - 1, 0)
    even, default = gather(
        (profile.balanced_imbalance.ravel(), profile.default_imbalance.ravel()), cell
    )
    return profile.step(server_terms(slots), jnp.where(balanced, even, default), remote_share)


def placed_rates(
    world: World,
    slots: Slots,
    gpu_job: Int[Array, "nodes bays"],
    server_job: Int[Array, "nodes seats"] | None = None,
    balanced: bool = False,
    gpu_stage: Int[Array, "nodes bays"] | None = None,
) -> Rates:
    profile, contention = slots.facts.profile, world.physics.contention
    tasks = gpu_job if server_job is None else jnp.concatenate([gpu_job, server_job], axis=1)
    rings = trace_rings(world.cluster, tasks, len(slots.present))
    node_edges, rack_edges = rings.count(NIC_LEVEL), rings.count(RACK_LEVEL)
    slowness = steps = jnp.ones_like(slots.batch_size)
    step: Step | PipelineStep
    if isinstance(profile, Pipeline):
        assert gpu_stage is not None
        step = pipeline_step(world, slots, gpu_job, gpu_stage)
    elif isinstance(profile, ServerProfile):
        assert server_job is not None
        step = _server_step(slots, profile, gpu_job, server_job, balanced)
    else:
        step, slowness = _ring_step(world, slots, profile, rings, node_edges)
        steps = profile.steps(slots.batch_size)

    def bottleneck(share: Float[Array, "levels gpus"]) -> Float[Array, " slots"]:
        return rings.least(jnp.minimum(rings.ceiling, rings.least_on_links(share)))

    alone = bottleneck(rings.capacity)
    sending = step.edge_bytes / alone / step.seconds(alone)
    link_load, own = rings.load(gather(sending, rings.job))
    others = gather(link_load, rings.link) - own
    seconds = step.seconds(bottleneck(rings.capacity / (1 + contention * others)))

    # Those shares can add up to more than a link carries; its jobs then slow down alike.
    usage, _ = rings.load(gather(step.edge_bytes / seconds, rings.job) / rings.capacity)
    overload = -rings.least(rings.least_on_links(-gather(usage, rings.link)))
    seconds *= 1 + jnp.minimum(contention, 1) * jnp.maximum(overload - 1, 0)

    running, node_bytes = slots.gpus > 0, None
    if isinstance(step, PipelineStep):
        seconds = when(world.physics.fixed_nic_share, step.seconds_with_fixed_shares, seconds)
        node_bytes = jnp.where(running, step.node_bytes / seconds, 0)
    speed = slots.facts.ideal_run_time / (steps * seconds)
    edge_rate = jnp.where(running, step.edge_bytes / seconds, 0)
    return Rates(
        speed=jnp.where(running, snap_to_one(speed), 0),
        node_bytes=edge_rate * node_edges if node_bytes is None else node_bytes,
        rack_bytes=edge_rate * rack_edges,
        nodes=node_edges,
        slowness=slowness,
        link_load=link_load,
    )


def ideal_rates(world: World, slots: Slots, before: Rates) -> Rates:
    """Without a network: every job runs as if ideally placed, and sends nothing."""
    facts, profile, running = slots.facts, slots.facts.profile, slots.gpus > 0

    def by_profile() -> Float[Array, " slots"]:
        if isinstance(profile, Pipeline):
            run_time = profile.best_seconds
        elif isinstance(profile, ServerProfile):
            run_time = weighted(profile.costs, server_terms(slots))
        else:
            run_time = profile.ideal_run_time(world.cluster, slots.batch_size, slots.gpus)
        return snap_to_one(facts.ideal_run_time / run_time)

    as_requested = (slots.gpus == facts.request.gpus) & (
        slots.batch_size == facts.request.batch_size
    )
    any_other = jnp.any(running & ~as_requested) | (world.seats > 0)
    speed = when(any_other, by_profile, jnp.ones_like(slots.batch_size))
    nodes = gather(world.cluster.fewest_nodes, slots.gpus) if world.is_elastic else before.nodes
    return before.replace(speed=jnp.where(running, speed, 0), nodes=nodes)


def snap_to_one(speed: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """An ideally placed job must take exactly its duration, however the formula rounds."""
    return jnp.where(jnp.abs(speed - 1) < _ROUNDING, 1, speed)
