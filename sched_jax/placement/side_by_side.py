"""The built-in placers for replicas that run side by side, in one loop of few turns.

Nested loops over jobs and nodes would each wait for their slowest replica. Here a turn takes a
replica's next node, of whichever job, and all the like nodes that the placer would take after it.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.lanes import Flag, while_any
from ..backend.rows import gather, get_row, is_ahead
from ..backend.segments import MOST_PAIRS
from ..sim.checks import OVERCOMMITTED
from ..sim.interface import IDLE, Observation
from .placers import AT_HOME, NamedPlacer, Need, of_type, rack_scores, spare_bandwidths, topology

# Gives the GPUs that a job takes from each node in one turn, and their total.
NextNodes = Callable[[Need], tuple[Int[Array, " nodes"], Int[Array, ""]]]


def place_in_one_loop(
    observation: Observation,
    gpus: Int[Array, " slots"],
    changed: Bool[Array, " slots"],
    placer: NamedPlacer,
    gpu_type: Int[Array, " slots"] | None,
) -> Int[Array, "nodes bays"]:
    """Gives the allocation that `rearrange` does."""
    gpu_job = jnp.where(gather(changed, observation.gpu_job), IDLE, observation.gpu_job)
    fits = jnp.sum(jnp.maximum(gpus, 0)) <= observation.cluster.num_gpus
    slots = jnp.arange(len(gpus), dtype=jnp.int32)
    keys = (jnp.where(changed & fits, -gpus, 0), observation.arrival_rank, slots)
    sizes, _, order = lax.sort(keys, num_keys=3, is_stable=False)
    idle = observation.cluster.has_gpu & (gpu_job == IDLE)
    # Counting from a node's last idle GPU, so that those up to its `free` are still idle.
    ordinal = idle * jnp.cumsum(idle[:, ::-1], axis=1, dtype=jnp.int16)[:, ::-1]

    # The position of the job in `order`, the GPUs that it has so far, and the nodes' state.
    Carry = tuple[Array, Array, Array, Array]

    def lacking(carry: Carry) -> Array:
        return jnp.where(carry[0] < len(gpus), -get_row(sizes, carry[0]) - carry[1].sum(), 0)

    def take(next_nodes: NextNodes, carry: Carry, due: Flag) -> Carry:
        position, taken, free, holder = carry
        need = Need(get_row(order, position), lacking(carry), taken, free, gpu_job)
        counts, total = next_nodes(of_type(observation, need, gpu_type))
        counts *= due
        is_taken = (ordinal > (free - counts)[:, None]) & (ordinal <= free[:, None])
        is_placed = due & ((total == need.gpus) | (total == 0))
        holder = jnp.where(is_taken, need.slot.astype(holder.dtype), holder)
        return position + is_placed, jnp.where(is_placed, 0, taken + counts), free - counts, holder

    def place_all(next_nodes: NextNodes) -> Array:
        free = ordinal.max(axis=1).astype(jnp.int32)
        holder = gpu_job.astype(jnp.int16 if len(gpus) < 2**15 else jnp.int32)
        turn, start = functools.partial(take, next_nodes), (jnp.int32(0), 0 * free, free, holder)
        return while_any(lambda carry: lacking(carry) > 0, turn, start, unroll=2)[3].astype(
            jnp.int32
        )

    gpu_job = lax.cond(
        placer.is_one_of("topology"),
        lambda: place_all(_by_topology(observation)),
        lambda: place_all(_by_free_gpus(observation, placer)),
    )
    return jnp.where(fits, gpu_job, OVERCOMMITTED)


def _by_free_gpus(observation: Observation, placer: NamedPlacer) -> NextNodes:
    """Unless it takes one GPU at a time, such a placer goes on with the nodes that are as empty."""

    def next_nodes(need: Need) -> tuple[Array, Array]:
        node, most = placer.next_node(observation, need, without=topology)
        follows = placer.is_one_of("pack", "emptiest", "heavy_edge")
        return _with_like_nodes(need, node, most, follows, jnp.arange(len(need.free)))

    return next_nodes


def _by_topology(observation: Observation) -> NextNodes:
    """`topology` goes on with a rack's empty nodes, unless the job has another rack to fill."""
    cluster = observation.cluster
    is_uniform = len(cluster.gpu_types) == 1 and cluster.topology.measured is None
    rank = None
    if is_uniform and cluster.num_nodes**2 <= MOST_PAIRS:
        keys = [*spare_bandwidths(observation), -jnp.arange(cluster.num_nodes)]
        rank = is_ahead(keys, [key[:, None] for key in keys]).sum(axis=1, dtype=jnp.int32)

    def next_nodes(need: Need) -> tuple[Array, Array]:
        node, most = topology(observation, need)
        in_rack = cluster.rack == get_row(cluster.rack, node)
        is_partial = (need.free == get_row(need.free, node)) & (need.free < cluster.has_gpu.sum(1))
        is_in_doubt = jnp.where(in_rack, is_partial, rack_scores(observation, need) >= AT_HOME)
        return _with_like_nodes(need, node, most, in_rack & ~is_in_doubt.any(), rank)

    return next_nodes


def _with_like_nodes(
    need: Need,
    node: Int[Array, ""],
    most: Int[Array, ""],
    follows: Bool[Array, "*nodes"],
    rank: Int[Array, " nodes"] | None,
) -> tuple[Int[Array, " nodes"], Int[Array, ""]]:
    """Takes a node and, if it is the emptiest, those like it that `follows` marks, by `rank`."""
    nodes = jnp.arange(len(need.free))
    free = jnp.where(node < len(nodes), get_row(need.free, node), 0)
    count = jnp.minimum(most, free)
    if rank is None or len(nodes) ** 2 > MOST_PAIRS:
        return jnp.where(nodes == node, count, 0), count
    is_next = (nodes == node) | (follows & (need.free == free) & (free == need.free.max()))
    ahead = jnp.sum(is_next & (rank < rank[:, None]), axis=1, dtype=jnp.int32)
    counts = jnp.where(is_next & ((ahead + 1) * count <= need.gpus), count, 0)
    return counts, counts.sum()
