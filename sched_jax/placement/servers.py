"""Places the workers and parameter servers of jobs that have both."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..backend.lanes import select
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, gather, get_row, set_row
from ..sim.checks import spare_resources
from ..sim.interface import IDLE, Decision, Observation
from .holdings import take_idle
from .placers import NamedPlacer


class Room(PyTreeNode):
    """The free resources of each node."""

    gpus: Int[Array, " nodes"]
    seats: Int[Array, " nodes"]
    cpus: Float[Array, " nodes"]
    memory: Float[Array, " nodes"]


class Deal(PyTreeNode):
    """One job's workers and servers on each node, and the resources that remain free."""

    workers: Int[Array, " nodes"]
    servers: Int[Array, " nodes"]
    room: Room


def _deal(
    room: Room,
    allowed: Bool[Array, " nodes"],
    counts: tuple[Int[Array, ""], Int[Array, ""]],
    needs: tuple[Float[Array, " 2"], Float[Array, " 2"]],
    placer: NamedPlacer,
) -> Deal:
    """Places a job's workers and then its servers, one at a time, and drops any that do not fit."""
    (workers, servers), (worker_needs, server_needs) = counts, needs

    def deal_one(task: Array, deal: Deal) -> Deal:
        room, is_worker = deal.room, task < workers
        # Servers leave the CPUs and memory that a node's free GPUs would need.
        cpus, memory = jnp.where(is_worker, worker_needs, server_needs)
        reserved = jnp.where(is_worker, 0, room.gpus)
        fits = allowed & (jnp.where(is_worker, room.gpus, room.seats) > 0)
        fits &= room.cpus - reserved * worker_needs[0] >= cpus
        fits &= room.memory - reserved * worker_needs[1] >= memory
        of_role = jnp.where(is_worker, deal.workers, deal.servers)
        evenly = jnp.where(placer.is_one_of("topology", "spread"), -of_role, 0)
        by_load = jnp.where(placer.is_one_of("pack"), -room.cpus, room.cpus)
        chosen = jnp.arange(len(fits)) == first_best(fits, evenly, by_load)
        worker, server = chosen & is_worker, chosen & ~is_worker
        left = Room(
            room.gpus - worker,
            room.seats - server,
            room.cpus - chosen * cpus,
            room.memory - chosen * memory,
        )
        return Deal(deal.workers + worker, deal.servers + server, left)

    nothing = jnp.zeros_like(room.gpus)
    dealt: Deal = lax.fori_loop(0, workers + servers, deal_one, Deal(nothing, nothing, room))
    return dealt


def place_with_servers(
    observation: Observation,
    workers: Int[Array, " slots"],
    servers: Int[Array, " slots"],
    placer: NamedPlacer,
) -> Decision:
    """Places the jobs whose counts have changed, smallest first, and shrinks them to what fits.

    `topology` is Optimus's rule: it spreads a job evenly over the fewest nodes that can hold it.
    """
    held, request, cluster = observation.servers, observation.request.servers, observation.cluster
    assert held is not None and request is not None
    changed = (workers != observation.gpus) | (servers != held.count)
    Carry = tuple[Array, Array, Room, Array]

    def place_next(carry: Carry) -> Carry:
        gpu_job, server_job, room, pending = carry
        slot = first_best(pending, -(workers + servers), -observation.arrival_rank)
        counts = get_row((workers, servers), slot)
        needs = get_row((request.worker_needs, request.server_needs), slot)

        def widen(tried: tuple[Array, Deal]) -> tuple[Array, Deal]:
            allowed, deal = tried
            short_of_gpus = deal.workers.sum() < counts[0]
            best = first_best(~allowed, short_of_gpus * room.gpus, room.cpus)
            allowed |= (jnp.arange(len(allowed)) == best) | ~placer.is_one_of("topology")
            return allowed, _deal(room, allowed, counts, needs, placer)

        def falls_short(tried: tuple[Array, Deal]) -> Array:
            allowed, deal = tried
            return ~allowed.all() & (jnp.sum(deal.workers + deal.servers) < counts[0] + counts[1])

        nothing = Deal(jnp.zeros_like(room.gpus), jnp.zeros_like(room.gpus), room)
        _, deal = lax.while_loop(falls_short, widen, (jnp.zeros(len(room.gpus), bool), nothing))
        deal = select(deal.workers.any() & deal.servers.any(), deal, nothing)
        return (
            take_idle(gpu_job, cluster.has_gpu, deal.workers, slot),
            take_idle(server_job, True, deal.servers, slot),
            deal.room,
            set_row(pending, slot, False),
        )

    def rearrange() -> tuple[Array, Array]:
        gpu_job, server_job = (
            jnp.where(gather(changed, holder), IDLE, holder)
            for holder in (observation.gpu_job, held.server_job)
        )
        spare = spare_resources(cluster, request, gpu_job, server_job)
        free_gpus = observation.replace(gpu_job=gpu_job).free_gpus
        room = Room(free_gpus, jnp.sum(server_job == IDLE, axis=1, dtype=jnp.int32), *spare.T)
        carry = (gpu_job, server_job, room, changed & (workers > 0))
        return lax.while_loop(lambda carry: carry[3].any(), place_next, carry)[:2]

    unchanged = (observation.gpu_job, held.server_job)
    gpu_job, server_job = lax.cond(changed.any(), rearrange, lambda: unchanged)
    return Decision(gpu_job, server_job=server_job)
