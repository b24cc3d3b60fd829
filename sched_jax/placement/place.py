"""Turns GPU counts into an allocation, moving as few jobs as possible."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.lanes import is_serial, select, when
from ..backend.rows import first_true, gather, get_row, set_row
from ..errors import check_count
from ..sim.checks import OVERCOMMITTED
from ..sim.interface import IDLE, Observation
from .admission import Plan, admit_counts
from .holdings import held_type, take_idle
from .kueue import placer_named
from .limits import Limits
from .migration import MAX_MIGRATIONS, migrate
from .placers import ModelPlacer, NamedPlacer, Need, NextNode, PartialPlacer, of_type
from .pods import take_by_pods
from .side_by_side import place_in_one_loop

_LAST = 2**31 - 2  # after every job's rank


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

    Where jobs may run only on some nodes, each is kept to its own. Those that run are served
    first, and the others by arrival. A job for which too few are free gets as many GPUs as fit, if
    its range allows that, and otherwise waits.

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
    moving = (migrations, migration_cost)
    observation, placer = with_limits(observation, placer, resizes=True)
    if observation.request.nodes is None:
        return place_admitted(observation, gpus, placer, gpu_type, None, *moving)
    plan = admit_counts(observation, gpus, gpu_type)
    gpu_job = place_admitted(observation, plan.gpus, placer, plan.gpu_type, plan, *moving)
    fits = jnp.sum(jnp.maximum(gpus, 0)) <= observation.cluster.has_gpu.sum()
    return jnp.where(fits, gpu_job, OVERCOMMITTED)


def with_limits(
    observation: Observation, placer: str | NamedPlacer | ModelPlacer, resizes: bool
) -> tuple[Observation, NamedPlacer | ModelPlacer]:
    """Shows a policy the limits that its placer sets, so that it admits only jobs that fit."""
    placer = placer_named(placer) if isinstance(placer, str) else placer
    if isinstance(placer, ModelPlacer):
        return placer.imposed(observation, resizes)
    return observation, placer


def place_admitted(
    observation: Observation,
    gpus: Int[Array, " slots"],
    placer: str | NamedPlacer | ModelPlacer,
    gpu_type: Int[Array, " slots"] | None,
    plan: Plan | None,
    migrations: int,
    migration_cost: float,
) -> Int[Array, "nodes bays"]:
    """Is `place` for counts that fit. If jobs have `request.nodes`, the `plan` proves that."""
    seen, placer = with_limits(observation, placer, resizes=True)
    if seen is not observation:  # the counts were chosen without the placer's limits
        return place(
            seen, gpus, placer, gpu_type, migrations=migrations, migration_cost=migration_cost
        )
    if isinstance(placer, ModelPlacer):
        placer = placer.for_decision(observation, gpus)

    def arrange(gpu_job: Array, held: Array, changed: Array) -> Array:
        seen = observation.replace(gpu_job=gpu_job, gpus=held)
        is_plain = not isinstance(placer, ModelPlacer) and not seen.cluster.is_fleet
        if is_serial() or not is_plain or plan is not None:
            take = functools.partial(_take, observation, placer, gpu_type)
            remember = placer.remember if isinstance(placer, ModelPlacer) else lambda *_: None
            return rearrange(seen, gpus, changed, take, remember, plan)
        assert not isinstance(placer, ModelPlacer)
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
        start = of_type(observation, need, gpu_type) if placer.plans_whole_job else need
        return take_nodes(observation, need, placer.for_job(observation, start), gpu_type)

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
    cluster = observation.cluster
    if cluster.is_fleet and cluster.topology.measured is None and cluster.node_sets is None:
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
    if observation.request.nodes is not None:
        limits = Limits.of(observation, need.slot)
        next_node, gpu_type = _within(observation, limits, need, next_node, gpu_type), None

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

    need = lax.while_loop(lambda need: need.gpus > 0, take_from_node, need)
    if observation.request.nodes is None:
        return need
    return need.replace(free=need.free + need.taken - limits.claimed(need.taken))


def _within(
    observation: Observation,
    limits: Limits,
    start: Need,
    next_node: NextNode,
    gpu_type: Int[Array, " slots"] | None,
) -> NextNode:
    """Shows a placer free GPUs only on the nodes that the job may take next."""
    if gpu_type is not None:
        typed = limits.only(observation.cluster.gpu_type == get_row(gpu_type, start.slot))
        limits = select(typed.fits(start.free, start.gpus), typed, limits)
    usable = limits.first_fit(start.free, start.gpus)
    # A placer that spreads would put such a job on too many nodes.
    takes_all = (limits.request.count > 0) | limits.request.exclusive

    def next_own_node(need: Need) -> tuple[Array, Array]:
        offers = limits.offers(usable, need.taken, need.gpus)
        node, most = next_node(need.replace(free=jnp.where(offers > 0, need.free, 0)))
        offered = get_row(offers, node) * (node >= 0) * (node < len(offers))
        if (levels := limits.request.levels) is not None:
            most += -most % levels.pod_gpus
        return node, jnp.where(takes_all, offered, jnp.minimum(most, offered))

    return next_own_node


def rearrange(
    observation: Observation,
    gpus: Int[Array, " slots"],
    changed: Bool[Array, " slots"],
    take: Callable[[Need], Need],
    remember: Callable[[Any, Array], Any] = lambda memory, gpu_job: None,
    plan: Plan | None = None,
) -> Int[Array, "nodes bays"]:
    """Places afresh the jobs that have `changed`, among which are all whose GPU count does.

    If that leaves some job no room on its own nodes, the jobs go where the `plan` has them.
    """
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
        if plan is not None:
            are_placed = jnp.sum(gpu_job >= 0) == gpus.sum()
            return jnp.where(are_placed & ~jnp.asarray(plan.is_final), gpu_job, plan.gpu_job)
        if observation.cluster.is_fleet:  # one mark is enough, and spares a pass
            return set_row(gpu_job, jnp.int32(0), jnp.where(fits, gpu_job[0], OVERCOMMITTED))
        return jnp.where(fits, gpu_job, OVERCOMMITTED)

    return if_any(changed, place_changed)
