"""Placement on a fleet, where a look at every node for each node of each job would be too slow.

A job first chooses a pod of consecutive nodes, and the placer then sees only that pod.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Int

from ..backend.rows import first_best, gather, get_row
from ..sim.interface import Observation
from .placers import Need, best_fit, of_type

POD_NODES = 256


def take_by_pods(
    observation: Observation,
    need: Need,
    take: Callable[[Observation, Need], Need],
    gpu_type: Int[Array, " slots"] | None,
) -> Need:
    """Gives a job its GPUs from the fullest pod that can hold it, or else from the emptiest pods.

    `take` places a job, or a part of one, in the cluster that it is shown.
    """
    cluster = observation.cluster
    width = min(POD_NODES, cluster.num_nodes)
    speed = gather(get_row(observation.gpu_speed, need.slot), cluster.gpu_type[::width])

    def by_pod(values: Array) -> Int[Array, "pods width"]:
        return jnp.pad(values, (0, -len(values) % width)).reshape(-1, width)

    def next_pod(need: Need) -> Need:
        free = of_type(observation, need, gpu_type).free
        # Count a pod's empty nodes and one more. Using its other gaps would scatter the job.
        is_empty = free == cluster.has_gpu.shape[1]
        offered = by_pod(free * is_empty).sum(axis=1) + by_pod(free * ~is_empty).max(axis=1)
        fits = (offered >= need.gpus).astype(jnp.int32)
        pod = first_best(offered > 0, fits, speed, best_fit(offered, need.gpus))
        # The last pod reaches back into its neighbour, so that all have one shape.
        first = jnp.minimum(pod * width, cluster.num_nodes - width)
        gpus = jnp.minimum(need.gpus, jnp.where(pod < len(offered), get_row(offered, pod), 0))
        free, gpu_job = _slice((need.free, need.gpu_job), first, width)
        part = take(_pod(observation, first, width), Need(need.slot, gpus, 0 * free, free, gpu_job))
        return need.replace(
            gpus=jnp.where(gpus > 0, need.gpus - gpus, 0),
            free=lax.dynamic_update_slice_in_dim(need.free, part.free, first, 0),
            gpu_job=lax.dynamic_update_slice_in_dim(need.gpu_job, part.gpu_job, first, 0),
        )

    return lax.while_loop(lambda need: need.gpus > 0, next_pod, need)


def _slice(arrays: tuple[Array, ...], first: Array, width: int, axis: int = 0) -> tuple[Array, ...]:
    return tuple(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, width, axis), arrays))


def _pod(observation: Observation, first: Int[Array, ""], width: int) -> Observation:
    """Cuts down to one pod the parts of the cluster that the built-in placers read."""
    cluster = observation.cluster
    has_gpu, kind, rack = _slice((cluster.has_gpu, cluster.gpu_type, cluster.rack), first, width)
    (link_above,) = _slice((cluster.topology.link_above,), first, width, axis=1)
    capacity, load = gather((cluster.topology.capacity, observation.link_load), link_above.ravel())
    renumbered = jnp.arange(link_above.size, dtype=jnp.int32).reshape(link_above.shape)
    if cluster.topology.upper_levels:  # a placer then tells the domains by their links
        is_first = (link_above != jnp.roll(link_above, 1, axis=1)).at[:, 0].set(True)
        renumbered = lax.cummax(renumbered * is_first, axis=1)
    pod = cluster.replace(
        has_gpu=has_gpu,
        gpu_type=kind,
        rack=rack - rack[0],
        topology=cluster.topology.replace(link_above=renumbered, capacity=capacity),
        num_racks=min(cluster.num_racks, width),
    )
    return observation.replace(cluster=pod, link_load=load)
