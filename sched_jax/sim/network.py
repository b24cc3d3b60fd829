"""From a placement to speeds: rings, bottlenecks and contention.

A job's GPUs form a ring in the order of the cluster's GPUs. The ring enters each node and each
rack that the job uses once, so one pass over the GPUs finds every link that every job loads.
Parameter servers join the ring for that purpose: their job loads the same links.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ..ops.lanes import when
from ..ops.pytree import PyTreeNode
from ..ops.rows import gather
from ..ops.segments import ring_predecessor, segment_reduce
from .sharing import added_sending_time, damped_square, others_sending
from .state import Rates, Slots, World

# Loads are summed in fixed point, so that the order of addition cannot matter.
_LOAD_UNITS = 2.0**18
_ROUNDING = 2e-6


class Rings(PyTreeNode):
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

    def bottleneck(self, share: Float[Array, "levels gpus"]) -> Float[Array, " slots"]:
        """Gives each job's bandwidth, from the bandwidth that each edge gets on each link."""
        return self.least(jnp.minimum(self.ceiling, self.least_on_links(share)))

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


class Placement(NamedTuple):
    """Where the jobs' tasks are."""

    gpu_job: Int[Array, "nodes bays"]
    server_job: Int[Array, "nodes seats"] | None
    gpu_stage: Int[Array, "nodes bays"] | None
    balanced: bool  # whether a job's parameters are spread evenly over its servers
    rings: Rings


class StepTime(Protocol):
    @property
    def edge_bytes(self) -> Float[Array, " slots"]: ...

    def seconds(self, bandwidth: Float[Array, " slots"]) -> Float[Array, " slots"]: ...


class PlacedSteps(NamedTuple):
    """What a job model tells the network about each placed job."""

    step: StepTime
    num_steps: Float[Array, " slots"] | float = 1.0  # in the job's ideal run time
    slowness: Float[Array, " slots"] | float = 1.0  # as in `Rates`
    node_bytes: Float[Array, " slots"] | None = None  # in a step; None: the same over each NIC
    on_fixed_shares: Callable[[], Float[Array, " slots"]] | None = None  # the step's seconds


def placed_rates(
    world: World,
    slots: Slots,
    gpu_job: Int[Array, "nodes bays"],
    server_job: Int[Array, "nodes seats"] | None = None,
    balanced: bool = False,
    gpu_stage: Int[Array, "nodes bays"] | None = None,
) -> Rates:
    """Gives the speeds and traffic of jobs that share the network."""
    profile, contention = slots.facts.profile, world.physics.contention
    tasks = gpu_job if server_job is None else jnp.concatenate([gpu_job, server_job], axis=1)
    rings = trace_rings(world.cluster, tasks, len(slots.present))
    node_edges, rack_edges = rings.count(NIC_LEVEL), rings.count(RACK_LEVEL)
    placement = Placement(gpu_job, server_job, gpu_stage, balanced, rings)
    placed = world.job_model.steps(world, slots, profile, placement)
    step = placed.step

    alone = rings.bottleneck(rings.capacity)
    sending = step.edge_bytes / alone / step.seconds(alone)
    link_load, own = rings.load(gather(sending, rings.job))
    if world.physics.sharing == "additive":
        shares = rings.capacity / (1 + contention * (gather(link_load, rings.link) - own))
    else:
        shares = _queued_shares(rings, alone, sending, contention)
    seconds = step.seconds(rings.bottleneck(shares))

    # Those shares can add up to more than a link carries; its jobs then slow down alike.
    usage, _ = rings.load(gather(step.edge_bytes / seconds, rings.job) / rings.capacity)
    overload = -rings.least(rings.least_on_links(-gather(usage, rings.link)))
    seconds *= 1 + jnp.minimum(contention, 1) * jnp.maximum(overload - 1, 0)

    if placed.on_fixed_shares is not None:
        seconds = when(world.physics.fixed_nic_share, placed.on_fixed_shares, seconds)
    running = slots.gpus > 0
    speed = slots.facts.ideal_run_time / (placed.num_steps * seconds)
    edge_rate = jnp.where(running, step.edge_bytes / seconds, 0)
    node_rate = edge_rate * node_edges
    if placed.node_bytes is not None:
        node_rate = jnp.where(running, placed.node_bytes / seconds, 0)
    return Rates(
        speed=jnp.where(running, snap_to_one(speed), 0),
        node_bytes=node_rate,
        rack_bytes=edge_rate * rack_edges,
        nodes=node_edges,
        slowness=placed.slowness * jnp.ones_like(speed),
        link_load=link_load,
    )


def _queued_shares(
    rings: Rings, alone: Float[Array, " slots"], sending: Float[Array, " slots"], contention: float
) -> Float[Array, "levels gpus"]:
    """Gives the mean bandwidth of each edge on each link while its job sends."""

    def of_others(by_edge: Array) -> Array:
        total, own = rings.load(by_edge)
        return gather(total, rings.link) - own

    alone, sending = gather((alone, sending), rings.job)
    reach = jnp.minimum(alone / rings.capacity, 1)
    load = sending * reach
    queue = others_sending(of_others(load), of_others(damped_square(load)))
    return alone / (1 + contention * added_sending_time(queue, reach))


def ideal_rates(world: World, slots: Slots, before: Rates) -> Rates:
    """Gives the speeds without a network: every job runs as if ideally placed."""
    facts, profile, running = slots.facts, slots.facts.profile, slots.gpus > 0

    def by_profile() -> Float[Array, " slots"]:
        run_time = world.job_model.ideal_run_time(world, slots, profile)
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
