"""Pipeline jobs in the engine: which stage is on each GPU, and what step that makes."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import for_each, gather, get_row
from ..backend.segments import segment_reduce
from ..cluster.cluster import Cluster
from ..workload.mapping import MAPPERS
from ..workload.pipeline import MAX_STAGES, Pipeline, Wiring, following, previous
from .placed import Placement
from .rings import Edge
from .state import Slots, World

ByGpu = Int[Array, "nodes bays"]


def map_stages(
    world: World,
    slots: Slots,
    gpu_job: ByGpu,
    before: ByGpu,
    starts: Bool[Array, " slots"],
    mapper: str,
) -> ByGpu:
    """Maps the jobs that start; the others keep their stages."""
    wiring, profile = Wiring.of(world.cluster, world.physics.fixed_nic_share), slots.facts.profile

    def map_job(slot: Array, gpu_stage: Array) -> Array:
        is_own = gpu_job == slot
        offers = is_own.sum(axis=1, dtype=jnp.int32)
        ends = jnp.cumsum(MAPPERS[mapper](get_row(profile, slot), offers, wiring), axis=1)
        passed = jnp.cumsum(is_own, axis=1)[:, :, None] > ends[:, None, :]
        return jnp.where(is_own, passed.sum(axis=2, dtype=jnp.int32), gpu_stage)

    # A job with the wrong number of GPUs is a fault, which the checks report.
    staged = starts & (profile.replicas[:, 1] > 0) & (slots.gpus == slots.facts.request.gpus)
    return for_each(staged, map_job, jnp.where(gather(starts, gpu_job), 0, before))


def wrongly_staged(slots: Slots, gpu_job: ByGpu, gpu_stage: ByGpu) -> Bool[Array, " slots"]:
    profile: Pipeline = slots.facts.profile
    is_known = (gpu_job >= 0) & (gpu_stage >= 0) & (gpu_stage < MAX_STAGES)
    cell = jnp.where(is_known, gpu_job * MAX_STAGES + gpu_stage, -1).ravel()
    counts = segment_reduce("add", jnp.ones_like(cell), cell, profile.replicas.size)
    return (counts.reshape(profile.replicas.shape) != profile.replicas).any(axis=1)


class PipelineStep(PyTreeNode):
    """An iteration takes as long as the job's slowest replica does."""

    job: Int[Array, " gpus"]
    local_seconds: Float[Array, " gpus"]  # computing, and sending inside the node
    queued_bytes: Float[Array, " gpus"]  # that the job's stages send until this one is done
    owned_seconds: Float[Array, " gpus"]  # sending, over a fixed share of the NIC
    nic_bytes: Float[Array, " gpus"]  # that the job sends from this GPU's node
    edge_bytes: Float[Array, " slots"]  # over the job's busiest NIC
    node_bytes: Float[Array, " slots"]  # over all its NICs

    def _slowest(self, sending: Float[Array, " gpus"]) -> Float[Array, " slots"]:
        by_gpu = self.local_seconds + sending
        return segment_reduce("max", by_gpu, self.job, len(self.edge_bytes), 1e-9)

    def seconds(self, bandwidth: Float[Array, " slots"]) -> Float[Array, " slots"]:
        return self._slowest(self.queued_bytes / gather(bandwidth, self.job))

    def seconds_with_fixed_shares(self) -> Float[Array, " slots"]:
        return self._slowest(self.owned_seconds)


def pipeline_step(world: World, slots: Slots, gpu_job: ByGpu, gpu_stage: ByGpu) -> PipelineStep:
    wiring = jax.tree.map(lambda by_node: by_node[:, None], Wiring.of(world.cluster, False))
    cell = gather(slots.facts.request.model, gpu_job) * MAX_STAGES + gpu_stage
    stage = gather(jax.tree.map(jnp.ravel, world.profiles.stages), cell)
    is_fellow = gpu_job[:, :, None] == gpu_job[:, None, :]
    ahead = gpu_stage[:, None, :] - gpu_stage[:, :, None]
    before, here, after = ((is_fellow & (ahead == by)).sum(axis=2) for by in (-1, 0, 1))
    inside, outside = stage.exchange(before, here, after)
    own_part = (outside / here)[:, None, :]
    shared = jnp.minimum(outside[:, :, None] / here[:, None, :], own_part)
    queued, on_node = (jnp.where(is_fellow, part, 0).sum(axis=2) for part in (shared, own_part))
    job, num_slots = gpu_job.ravel(), len(slots.gpus)
    busiest = segment_reduce("max", on_node.ravel(), job, num_slots)
    # In fixed point, so that the order of addition cannot matter.
    units = own_part.ravel() / jnp.maximum(gather(busiest, job), 1) * 2**15 + 0.5
    return PipelineStep(
        job=job,
        local_seconds=(stage.compute + inside / wiring.inside).ravel(),
        queued_bytes=queued.ravel(),
        owned_seconds=(outside * wiring.gpus / here / wiring.nic).ravel(),
        nic_bytes=on_node.ravel(),
        edge_bytes=busiest,
        node_bytes=segment_reduce("add", units.astype(jnp.int32), job, num_slots) / 2**15 * busiest,
    )


def link_bytes(
    step: PipelineStep, cluster: Cluster, profile: Pipeline, placement: Placement
) -> Float[Array, "levels gpus"]:
    """Gives the bytes that each GPU's job sends up each link above that GPU, in a step."""
    assert placement.gpu_stage is not None
    shape = (len(step.edge_bytes), cluster.num_racks, MAX_STAGES)
    stages = jax.tree.map(lambda by_stage: by_stage[:, None], profile.stages)
    sent = [step.nic_bytes]
    for link in jnp.repeat(cluster.topology.link_above[1:], placement.gpu_job.shape[1], axis=1):
        under = step.job * cluster.num_racks + link - link[0]
        cell = jnp.where(step.job >= 0, under * MAX_STAGES + placement.gpu_stage.ravel(), -1)
        counts = segment_reduce("add", jnp.ones_like(cell), cell, math.prod(shape)).reshape(shape)
        _, outside = stages.exchange(previous(counts), counts, following(counts))
        sent.append(gather(outside.sum(axis=2).ravel(), under))
    return jnp.stack(sent)


def on_slowest_link(
    step: PipelineStep, cluster: Cluster, profile: Pipeline, placement: Placement
) -> PipelineStep:
    """Rescales a step's traffic so that it lasts as long as on the link that needs longest.

    The network times a job at the bandwidth of its narrowest link, which may not be that link.
    """
    sent = link_bytes(step, cluster, profile, placement)

    def on_its_links(edge: Edge) -> tuple[Array, Array]:
        capacity = jnp.minimum(edge.capacity, edge.ceiling)
        seconds = jnp.stack([gather(level, edge.place) for level in sent]) / capacity
        return edge.least(-seconds), edge.least(capacity)

    least_time, narrowest = placement.rings.least(on_its_links)
    longest = -least_time
    factor = jnp.where(step.edge_bytes > 0, longest * narrowest / step.edge_bytes, 1)
    return step.replace(
        queued_bytes=step.queued_bytes * gather(factor, step.job),
        edge_bytes=step.edge_bytes * factor,
    )
