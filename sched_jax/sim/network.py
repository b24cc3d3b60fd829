"""From a placement to speeds: bottlenecks and contention.

Parameter servers join their job's ring for this purpose, so that it loads the same links.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..backend.lanes import is_serial, when
from ..backend.rows import gather, get_row, update_rows
from ..backend.segments import segment_reduce
from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL
from .interface import IDLE
from .placed import Placement
from .rings import trace_rings
from .sharing import share_links
from .state import Rates, Slots, World

_ROUNDING = 2e-6
_SPARSE = 6  # slots for each GPU, from which a CPU core gathers the running jobs first


def placed_rates(
    world: World,
    slots: Slots,
    gpu_job: Int[Array, "nodes bays"],
    server_job: Int[Array, "nodes seats"] | None = None,
    balanced: bool = False,
    gpu_stage: Int[Array, "nodes bays"] | None = None,
) -> Rates:
    """Gives the speeds and traffic of jobs that share the network."""
    if is_serial() and server_job is None and len(slots.gpus) >= _SPARSE * gpu_job.size:
        return _of_running(world, slots, gpu_job, gpu_stage)
    profile, contention = slots.facts.profile, world.physics.contention
    tasks = gpu_job if server_job is None else jnp.concatenate([gpu_job, server_job], axis=1)
    rings = trace_rings(world.cluster, tasks, len(slots.present))
    levels = (NIC_LEVEL, RACK_LEVEL, *world.cluster.topology.upper_levels)
    node_edges, rack_edges, *upper_edges = rings.crossings(*levels)
    placement = Placement(gpu_job, server_job, gpu_stage, balanced, rings, node_edges)
    placed = world.job_model.steps(world, slots, profile, placement)
    step = placed.step

    alone = rings.least(lambda edge: edge.bandwidth(edge.capacity))
    seconds, _, link_load = share_links(rings, step, alone, world.physics.sharing, contention)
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
        upper_bytes=tuple(edge_rate * edges for edges in upper_edges),
    )


def _of_running(
    world: World, slots: Slots, gpu_job: Int[Array, "nodes bays"], gpu_stage: Array | None
) -> Rates:
    """Is `placed_rates` in a window that has a row for each GPU, so that a long queue is free."""
    holder, places = gpu_job.ravel(), jnp.arange(gpu_job.size, dtype=jnp.int32)
    row = segment_reduce("max", places, holder, len(slots.gpus), IDLE)
    rows = jnp.where(gpu_job == IDLE, IDLE, gather(row, gpu_job))
    few = gather(slots, holder)
    found = placed_rates(world, few, rows, gpu_stage=gpu_stage)
    is_own = rows.ravel() == places
    start = jax.tree.map(
        lambda x: jnp.zeros(len(slots.gpus), x.dtype), found.replace(link_load=None)
    )

    def of_row(place: Array, _: Rates) -> tuple[Array, Rates]:
        return get_row(holder, place), get_row(found.replace(link_load=None), place)

    rates: Rates = update_rows(is_own, of_row, start)
    return rates.replace(link_load=found.link_load)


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
