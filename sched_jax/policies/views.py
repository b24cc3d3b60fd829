"""Observations and decisions that are narrowed to some of the jobs, or some of the GPUs."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ..backend.rows import first_true, gather
from ..backend.segments import running_sums, segment_reduce
from ..sim.interface import IDLE, Decision, Observation


def counts_of(gpu_job: Int[Array, "nodes bays"], num_slots: int) -> Int[Array, " slots"]:
    return segment_reduce("add", jnp.ones(gpu_job.size, jnp.int32), gpu_job.ravel(), num_slots)


def _of_jobs(holder: Array, jobs: Bool[Array, " slots"]) -> Array:
    return jnp.where((holder < 0) | gather(jobs, holder), holder, IDLE)


def only(decision: Decision, jobs: Bool[Array, " slots"]) -> Decision:
    """Takes away the GPUs and servers of all other jobs."""
    servers = None if decision.server_job is None else _of_jobs(decision.server_job, jobs)
    return decision.replace(gpu_job=_of_jobs(decision.gpu_job, jobs), server_job=servers)


def with_jobs(
    seen: Observation,
    shown: Bool[Array, " slots"],
    keeps: Bool[Array, " slots"],
    most: Int[Array, " slots"],
) -> Observation:
    """Shows only some jobs, of which only some keep their GPUs, and none may have over `most`."""
    request, most = seen.request, jnp.where(shown, most, seen.request.max_gpus)
    servers = seen.servers and seen.servers.replace(
        server_job=_of_jobs(seen.servers.server_job, keeps), count=seen.servers.count * keeps
    )
    return seen.replace(
        present=shown,
        request=request.replace(gpus=jnp.minimum(request.gpus, most), max_gpus=most),
        gpu_job=_of_jobs(seen.gpu_job, keeps),
        gpus=seen.gpus * keeps,
        speed=seen.speed * keeps,
        servers=servers,
    )


def within(seen: Observation, gpus: Int[Array, ""]) -> Observation:
    """Shrinks the cluster to so many GPUs: those in use, and whole nodes of one type if it can."""
    cluster, free = seen.cluster, seen.free_gpus
    by_type = segment_reduce("add", free, cluster.gpu_type, len(cluster.gpu_types))
    is_common = cluster.gpu_type == first_true(by_type == by_type.max())
    is_whole = is_common & (free == jnp.max(free * is_common))
    taken, lacking = jnp.zeros_like(free), gpus - seen.gpus.sum()
    for nodes in (is_whole, is_common & ~is_whole, ~is_common):
        offered = free * nodes
        taken += jnp.clip(lacking - (running_sums(offered) - offered), 0, offered)
        lacking -= offered.sum()
    is_idle = cluster.has_gpu & (seen.gpu_job == IDLE)
    is_taken = is_idle & (jnp.cumsum(is_idle, axis=1) <= taken[:, None])
    return seen.replace(cluster=cluster.with_gpus(is_taken | (seen.gpu_job >= 0)))


def limited_to(
    seen: Observation, gpus: Int[Array, ""], hidden: Bool[Array, "nodes bays"]
) -> Observation:
    """Is `within` for jobs that need particular nodes: they may use so many GPUs, of any shown."""
    cluster = seen.cluster.with_gpus(seen.cluster.has_gpu & (~hidden | (seen.gpu_job >= 0)))
    return seen.replace(cluster=cluster.replace(gpu_limit=gpus))
