"""Turns GPU counts into an allocation, moving as few jobs as possible."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.lanes import is_serial, when
from ..backend.rows import first_true, gather, get_row, set_row
from ..backend.segments import segment_reduce
from ..errors import check_count
from ..sim.checks import OVERCOMMITTED
from ..sim.interface import IDLE, Observation
from .migration import MAX_MIGRATIONS, migrate
from .placers import ModelPlacer, NamedPlacer, Need, NextNode, PartialPlacer, of_type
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
    placer: str | NamedPlacer | ModelPlacer = "pack",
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
        placer: The rule that chooses nodes: a built-in placer's name, a `NamedPlacer`, or a learned
            policy's `placer`.
        gpu_type: An index into `cluster.gpu_types` for each slot. If it is given, a job takes GPUs
            of that type for as long as any are free. With -1 it takes any.
        migrations: The number of badly placed jobs to try to move. It may not be traced.
        migration_cost: The seconds that a move is taken to cost each job that it pauses.

    Returns:
        The `gpu_job` of a `Decision`: the slot that holds each GPU, or -1, by node.
    """
    gpus = jnp.where(observation.present, gpus, 0).astype(jnp.int32)
    if isinstance(placer, ModelPlacer):
        placer = placer.for_decision(observation, gpus)

    def arrange(gpu_job: Array, held: Array, changed: Array) -> Array:
        seen = observation.replace(gpu_job=gpu_job, gpus=held)
        if is_serial() or isinstance(placer, ModelPlacer) or seen.cluster.is_fleet:
            take = functools.partial(_take, observation, placer, gpu_type)
            remember = placer.remember if isinstance(placer, ModelPlacer) else lambda *_: None
            return rearrange(seen, gpus, changed, take, remember)
        return place_in_one_loop(seen, gpus, changed, NamedPlacer.named(placer), gpu_type)

    changed = gpus != observation.gpus
    if gpu_type is not None:
        changed |= (gpus > 0) & (gpu_type >= 0) & (gpu_type != held_type(observation))
    tries: Any = check_count("migrations", migrations, 0, MAX_MIGRATIONS)
    if isinstance(placer, PartialPlacer) and placer.moves is not None:
        tries = jnp.maximum(tries, placer.moves)
    elif not tries:
        return arrange(observation.gpu_job, observation.gpus, changed)
    slowdowns = placer.slowdowns if isinstance(placer, PartialPlacer) else None
    return migrate(observation, gpus, changed, arrange, tries, migration_cost, slowdowns)


def _take(
    observation: Observation,
    placer: str | NamedPlacer | ModelPlacer,
    gpu_type: Int[Array, " slots"] | None,
    need: Need,
) -> Need:
    """Gives one job its GPUs, by any kind of placer."""

    def by_model() -> Need:
        assert isinstance(placer, ModelPlacer)
        return take_nodes(observation, need, placer.for_job(observation, need), gpu_type)

    def by_rule(seen: Observation, need: Need) -> Need:
        assert not isinstance(placer, ModelPlacer)
        next_node = functools.partial(NamedPlacer.named(placer).next_node, seen)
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
    changed: Bool[Array, " slots"],
    take: Callable[[Need], Need],
    remember: Callable[[Any, Array], Any] = lambda memory, gpu_job: None,
) -> Int[Array, "nodes bays"]:
    """Places afresh the jobs that have `changed`, among which are all whose GPU count does."""
    Carry = tuple[Array, Array, Array, Array, Any]

    def place_next(carry: Carry) -> Carry:
        gpu_job, free, pending, most, memory = carry
        rank = jnp.where(pending == most, observation.arrival_rank, _LAST)
        slot = first_true(rank == rank.min())
        need = take(Need(slot, most, jnp.zeros_like(free), free, gpu_job, memory))
        pending = set_row(pending, slot, 0)
        memory = remember(memory, jnp.where(need.gpu_job == slot, slot, IDLE))
        return need.gpu_job, need.free, pending, pending.max(), memory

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
        carry = (gpu_job, free, pending, jnp.where(fits, pending.max(), 0), remember(None, gpu_job))
        gpu_job, *_ = lax.while_loop(lambda carry: carry[3] > 0, place_next, carry)
        if observation.cluster.is_fleet:  # one mark is enough, and spares a pass
            return set_row(gpu_job, jnp.int32(0), jnp.where(fits, gpu_job[0], OVERCOMMITTED))
        return jnp.where(fits, gpu_job, OVERCOMMITTED)

    return if_any(changed, place_changed)
