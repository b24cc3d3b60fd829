"""Turns GPU counts into an allocation, moving as few jobs as possible."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..errors import check_count
from ..ops.lanes import is_serial, when
from ..ops.rows import first_true, gather, get_row, set_row
from ..ops.segments import segment_reduce
from ..sim.checks import OVERCOMMITTED
from ..sim.interface import IDLE, Observation
from .migration import MAX_MIGRATIONS, migrate
from .placers import ModelPlacer, Need, NextNode, PartialPlacer, Placer, of_type
from .pods import take_by_pods
from .side_by_side import place_in_one_loop

_LAST = 2**31 - 2  # after every job's rank


def take_idle(holder: Array, exists: Array | bool, counts: Array, slot: Int[Array, ""]) -> Array:
    """Gives `slot` the first `counts` idle places in one node's row, or in every node's."""
    idle = exists & (holder == IDLE)
    return jnp.where(idle & (jnp.cumsum(idle, axis=-1) <= counts[..., None]), slot, holder)


def held_type(observation: Observation) -> Int[Array, " slots"]:
    """Returns the type of each job's GPUs, assuming that the job holds only one type."""
    kind = jnp.repeat(observation.cluster.gpu_type, observation.gpu_job.shape[1])
    return segment_reduce("max", kind, observation.gpu_job.ravel(), observation.num_slots)


def place(
    observation: Observation,
    gpus: Int[Array, " slots"],
    placer: str | Placer | ModelPlacer = "pack",
    gpu_type: Int[Array, " slots"] | None = None,
    *,
    migrations: int = 0,
    migration_cost: float = 60.0,
) -> Int[Array, "nodes bays"]:
    """Turns a GPU count for each job into an allocation.

    A job whose count is unchanged keeps its GPUs. The others are placed afresh, largest first and
    then by arrival.

    Args:
        observation: What the policy was shown.
        gpus: The number of GPUs for each slot. If they add up to more than the cluster has, the
            engine refuses the decision.
        placer: The rule that chooses nodes: a built-in placer's name, a `Placer`, or a learned
            policy's `placer`.
        gpu_type: An index into `cluster.gpu_types` for each slot. If it is given, a job takes GPUs
            of that type for as long as any are free.
        migrations: The number of badly placed jobs to try to move. It may not be traced.
        migration_cost: The seconds that a move is taken to cost each job that it pauses.

    Returns:
        The `gpu_job` of a `Decision`: the slot that holds each GPU, or -1, by node.
    """

    def arrange(seen: Observation, moves: Array | bool) -> Array:
        if is_serial() or isinstance(placer, ModelPlacer) or seen.cluster.is_fleet:
            take = functools.partial(_take, observation, placer, gpu_type)
            return rearrange(seen, gpus, moves, take)
        return place_in_one_loop(seen, gpus, moves, Placer.named(placer), gpu_type)

    gpus = jnp.where(observation.present, gpus, 0).astype(jnp.int32)
    moves = False if gpu_type is None else (gpus > 0) & (gpu_type != held_type(observation))
    gpu_job = arrange(observation, moves)
    moves_more = placer.moves if isinstance(placer, PartialPlacer) else None
    if not check_count("migrations", migrations, 0, MAX_MIGRATIONS) and moves_more is None:
        return gpu_job

    def replace(gpu_job: Array, moves: Array) -> Array:
        return arrange(observation.replace(gpu_job=gpu_job, gpus=gpus), moves)

    if not isinstance(placer, PartialPlacer):
        return migrate(observation, gpu_job, gpus, replace, migrations, migration_cost)
    tries = jnp.maximum(migrations, 0 if moves_more is None else moves_more)
    arguments = (observation, gpu_job, gpus, replace, tries, migration_cost, placer.slowdowns)
    return when(tries > 0, lambda: migrate(*arguments), gpu_job)


def _take(
    observation: Observation,
    placer: str | Placer | ModelPlacer,
    gpu_type: Int[Array, " slots"] | None,
    need: Need,
) -> Need:
    """Gives one job its GPUs, by any kind of placer."""

    def by_model() -> Need:
        assert isinstance(placer, ModelPlacer)
        return take_nodes(observation, need, placer.for_job(observation, need), gpu_type)

    def by_rule(seen: Observation, need: Need) -> Need:
        assert not isinstance(placer, ModelPlacer)
        next_node = functools.partial(Placer.named(placer).next_node, seen)
        return take_nodes(seen, need, next_node, gpu_type)

    if isinstance(placer, PartialPlacer):
        applies = placer.applies(observation, need)
        plainly = when(~applies, lambda: _take(observation, placer.plain, gpu_type, need), need)
        return when(applies, by_model, plainly)
    if isinstance(placer, ModelPlacer):
        return by_model()
    if observation.cluster.is_fleet and observation.cluster.topology.measured is None:
        return take_by_pods(observation, need, by_rule, gpu_type)
    return by_rule(observation, need)


def take_nodes(
    observation: Observation,
    need: Need,
    next_node: NextNode,
    gpu_type: Int[Array, " slots"] | None,
) -> Need:
    """Gives one job its GPUs, from one node after another."""
    has_gpu = observation.cluster.has_gpu

    def take_from_node(need: Need) -> Need:
        node, most = next_node(of_type(observation, need, gpu_type))
        count = jnp.minimum(most, get_row(need.free, node))
        bays = take_idle(get_row(need.gpu_job, node), get_row(has_gpu, node), count, need.slot)
        taken = jnp.where(jnp.arange(len(need.free)) == node, count, 0)
        return need.replace(
            # Stop if the rule finds no GPU. Under vmap, an idle replica would loop for ever.
            gpus=jnp.where(count > 0, need.gpus - count, 0),
            taken=need.taken + taken,
            free=need.free - taken,
            gpu_job=set_row(need.gpu_job, node, bays),
        )

    return lax.while_loop(lambda need: need.gpus > 0, take_from_node, need)


def rearrange(
    observation: Observation,
    gpus: Int[Array, " slots"],
    moves: Bool[Array, " slots"] | bool,
    take: Callable[[Need], Need],
) -> Int[Array, "nodes bays"]:
    """Places afresh the jobs whose GPU count changes, and those that `moves` marks."""
    changed = (gpus != observation.gpus) | moves
    Carry = tuple[Array, Array, Array, Array]

    def place_next(carry: Carry) -> Carry:
        gpu_job, free, pending, most = carry
        rank = jnp.where(pending == most, observation.arrival_rank, _LAST)
        slot = first_true(rank == rank.min())
        need = take(Need(slot, most, jnp.zeros_like(free), free, gpu_job))
        pending = set_row(pending, slot, 0)
        return need.gpu_job, need.free, pending, pending.max()

    def released() -> Array:
        return jnp.where(gather(changed, observation.gpu_job), IDLE, observation.gpu_job)

    def if_any(jobs: Array, compute: Callable[[], Array]) -> Array:
        """Skips a pass over a fleet's GPUs. On a smaller cluster the test would cost as much."""
        if not observation.cluster.is_fleet:
            return compute()
        return when(jobs.any(), compute, observation.gpu_job)

    def place_changed() -> Array:
        gpu_job = if_any(changed & (observation.gpus > 0), released)
        free = observation.replace(gpu_job=gpu_job).free_gpus
        fits = jnp.sum(jnp.maximum(gpus, 0)) <= observation.cluster.num_gpus
        pending = jnp.where(changed, gpus, 0)
        carry = (gpu_job, free, pending, jnp.where(fits, pending.max(), 0))
        gpu_job, *_ = lax.while_loop(lambda carry: carry[3] > 0, place_next, carry)
        if observation.cluster.is_fleet:  # one mark is enough, and spares a pass
            return set_row(gpu_job, jnp.int32(0), jnp.where(fits, gpu_job[0], OVERCOMMITTED))
        return jnp.where(fits, gpu_job, OVERCOMMITTED)

    return if_any(changed, place_changed)
