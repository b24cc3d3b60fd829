"""Slurm's queue of waiting jobs, and the two passes over it: the main scheduler and backfill."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..backend.lanes import select, when
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, gather, get_row, is_ahead
from ..backend.segments import occurring
from ..cluster.site import Site
from ..sim.interface import Observation
from ..workload.jobs import NodeRequest
from .backfill import Candidate, Ground, Nodes, Reservations, Times
from .fair_share import account_of
from .slurm_nodes import Free, Shape

Entries = Bool[Array, " entries"]


class Entry(PyTreeNode):
    """A job in one of the partitions that it lists. The queue has an entry for each."""

    slot: Int[Array, "*entries"]
    gpus: Int[Array, "*entries"]
    limit: Float[Array, "*entries"]
    partition: Int[Array, "*entries"]
    node_set: Int[Array, "*entries"]
    nodes: Int[Array, "*entries"]
    gpus_per_node: Int[Array, "*entries"]
    is_exclusive: Bool[Array, "*entries"]
    kind: Int[Array, "*entries"]  # its class, for preemption
    user: Int[Array, "*entries"]
    account: Int[Array, "*entries"]

    @staticmethod
    def all_of(seen: Observation, site: Site, time_left: Float[Array, " slots"]) -> "Entry":
        request, zero = seen.request, jnp.zeros_like(seen.gpus)
        asked = request.nodes or NodeRequest(zero[:, None], zero, zero, zero > 0)
        partition = zero[:, None]
        if site.partitions is not None and request.partition is not None:
            partition = request.partition % len(site.partitions.tier)  # -1 stands for the last
        kind = zero if request.qos is None else request.qos
        entry = Entry(
            slot=jnp.arange(len(zero), dtype=jnp.int32),
            gpus=request.gpus,
            limit=time_left,
            partition=partition,
            node_set=asked.sets,
            nodes=asked.count,
            gpus_per_node=asked.gpus_per_node,
            is_exclusive=asked.exclusive,
            kind=partition if site.preemption and site.preemption.by_partition else kind,
            user=request.user,
            account=account_of(request),
        )
        shape = jnp.broadcast_shapes(partition.shape, asked.sets.shape)
        entries: Entry = jax.tree.map(
            lambda column: jnp.broadcast_to(column.reshape(len(zero), -1), shape).ravel(), entry
        )
        return entries

    def is_as_hard_as(self, other: "Entry") -> Entries:
        """Marks the entries that find no place wherever `other` finds none."""
        is_alike = (self.gpus == other.gpus) & (self.nodes == other.nodes)
        is_alike &= self.is_exclusive == other.is_exclusive
        is_plain = ((other.nodes == 1) | (other.gpus == 1)) & ~other.is_exclusive
        is_larger = is_plain & ((self.nodes > 0) | (other.gpus == 1))
        is_larger &= self.gpus >= other.gpus * self.nodes
        is_rival = (self.node_set == other.node_set) & (self.kind == other.kind)
        return is_rival & (self.limit >= other.limit) & (is_alike | is_larger)


class SlurmLimits(NamedTuple):
    """How far backfill goes. The limits on each owner's jobs map columns of `Entry` to counts."""

    window: Float[Array, ""] | float
    tests: int
    starts: int
    reservations: int
    by_owner: dict[tuple[str, ...], int]


class _Pass(PyTreeNode):
    plan: Reservations
    waiting: Entries
    open: Entries  # not yet tried
    hopeful: Entries  # open, and not known to be unable to start now
    counted: Entries  # towards backfill's limits
    closed: Nodes  # by the main scheduler, to all jobs behind one that must wait
    started: Int[Array, ""]
    # An entry that can start as the plan now stands, or -1. Backfill plans only for its sake.
    witness: Int[Array, ""]


class Pending(PyTreeNode):
    ground: Ground
    node_sets: Bool[Array, "sets nodes"] | None
    gpu_limit: Int[Array, ""] | None
    entries: Entry
    order: tuple[Array, ...]  # the entry with the highest of these goes first
    # The class of each job that was running at the start, and -1 for the others.
    running_kind: Int[Array, " slots"] | None

    def may_fit(self, free: Free) -> Entries:
        """Marks the entries whose nodes have enough free GPUs between them, or that may preempt."""
        room = free.sum()
        if self.node_sets is not None:
            room = gather(jnp.where(self.node_sets, free, 0).sum(axis=1), self.entries.node_set)
        fits = self.entries.gpus <= room
        if (preemption := self.ground.site.preemption) is None:
            return fits
        runs = jnp.any(self.running_kind == jnp.arange(len(preemption.rank))[:, None], axis=1)
        return fits | gather(jnp.any(preemption.may_stop & runs, axis=1), self.entries.kind)

    def served(
        self,
        plan: Reservations,
        waiting: Entries,
        limits: SlurmLimits,
        is_backfill: Bool[Array, ""],
    ) -> tuple[Reservations, Entries]:
        """Tries the entries in order, while any of them might start. Gives those that still wait.

        The main scheduler closes a partition's nodes to all behind a job that must wait. Backfill
        only reserves nodes for that job.
        """
        entries, group = (
            self.entries,
            when(is_backfill, lambda: self._groups(waiting), self.entries.slot * 0),
        )

        def turn(now: _Pass) -> _Pass:
            seeks = is_backfill & (now.witness < 0)
            at = select(
                seeks,
                first_best(now.hopeful, -entries.gpus, -entries.limit),
                self._first(now.open & (group == get_row(group, now.witness))),
            )
            entry = get_row(entries, at)
            job = self._candidate(entry, now.closed)
            busy_until = now.plan.seen_by(self.ground, job)
            fits = self.ground.fits(job, busy_until, now.plan.usable(job, 0, job.limit), 0)
            if self.gpu_limit is not None:
                fits &= job.shape.gpus + jnp.sum(now.plan.gpu_job >= 0) <= self.gpu_limit
            now = now.replace(hopeful=now.hopeful & (fits | ~entries.is_as_hard_as(entry)))
            now = when(
                ~seeks,
                lambda: self._tried(now, at, job, busy_until, fits, limits, is_backfill),
                now.replace(witness=jnp.where(fits, at, -1)),
            )
            return now.replace(hopeful=now.hopeful & now.open)

        nowhere, hopeful = jnp.zeros(len(plan.gpu_job), bool), waiting & self.may_fit(plan.free)
        start = _Pass(
            plan, waiting, waiting, hopeful, waiting, nowhere, jnp.int32(0), jnp.int32(-1)
        )
        end = lax.while_loop(lambda now: now.hopeful.any(), turn, start)
        return end.plan, end.waiting

    def _groups(self, waiting: Entries) -> Int[Array, " entries"]:
        """Numbers the entries so that no two of different numbers can compete for a node."""
        if self.node_sets is None:
            return jnp.zeros_like(self.entries.slot)
        count, entries = len(self.node_sets), self.entries
        sets = self.node_sets & occurring(jnp.where(waiting, entries.node_set, -1), count)[:, None]

        def spread(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            of_node = jnp.where(sets, carry[0][:, None], count).min(axis=0)
            return jnp.where(sets, of_node, count).min(axis=1), carry[0]

        first = jnp.arange(count, dtype=jnp.int32)
        of_set = lax.while_loop(lambda c: jnp.any(c[0] != c[1]), spread, (first, first - 1))[0]
        # A job that lists several partitions ties them together.
        is_tied = jnp.any(waiting & (entries.slot == jnp.roll(entries.slot, 1)))
        return jnp.where(is_tied, 0, gather(of_set, entries.node_set))

    def _candidate(self, entry: Entry, closed: Nodes) -> Candidate:
        ground, preemption = self.ground, self.ground.site.preemption
        allowed = ground.size > 0
        if self.node_sets is not None:
            allowed &= get_row(self.node_sets, entry.node_set)
        bays = ground.has_gpu.shape[1]
        # A job that has its nodes to itself takes whatever GPUs they have.
        most = jnp.where(entry.is_exclusive, bays, entry.gpus_per_node)
        shape = Shape.of(entry.gpus, entry.nodes, most, ground.size * allowed, ground.site, bays)
        victims = None
        if preemption is not None and self.running_kind is not None:
            may_stop = get_row(preemption.may_stop, entry.kind)
            victims = (self.running_kind >= 0) & gather(may_stop, self.running_kind)
        return Candidate(
            entry.slot, shape, entry.limit, allowed & ~closed, entry.is_exclusive, victims
        )

    def _first(self, among: Entries) -> Int[Array, ""]:
        first = first_best(among, *self.order)
        if (preemption := self.ground.site.preemption) is None:
            return first
        # Whatever its priority, a job goes before one that it could preempt.
        stronger = get_row(preemption.may_stop.T, get_row(self.entries.kind, first))
        among &= gather(stronger, self.entries.kind)
        return when(among.any(), lambda: first_best(among, *self.order), first)

    def _barred(self, now: _Pass, at: Array, limits: SlurmLimits) -> Entries:
        """Marks the entries that backfill's limits keep from being tried, from this one on."""
        entries, entry = self.entries, get_row(self.entries, at)
        ahead = now.counted & is_ahead(self.order, get_row(self.order, at))
        has_started_enough = (now.started >= limits.starts) & (limits.starts > 0)
        barred = has_started_enough | (~ahead & (ahead.sum() >= limits.tests))
        for columns, most in limits.by_owner.items():
            is_own = jnp.stack([getattr(entries, c) == getattr(entry, c) for c in columns]).all(0)
            barred |= is_own & ~ahead & (jnp.sum(ahead & is_own) >= most)
        return barred

    def _tried(
        self,
        now: _Pass,
        at: Array,
        job: Candidate,
        busy_until: Times,
        fits: Array,
        limits: SlurmLimits,
        is_backfill: Array,
    ) -> _Pass:
        """Starts a job, or else reserves nodes for it or closes its partition."""
        entries, entry, before = self.entries, get_row(self.entries, at), now.plan
        barred = self._barred(now, at, limits) & is_backfill
        starts, waits = fits & ~get_row(barred, at), ~fits & ~get_row(barred, at)
        plan = when(starts, lambda: before.with_start(self.ground, job), before)
        plans = waits & is_backfill & (before.count < limits.reservations)
        plan = when(
            plans, lambda: plan.with_reservation(self.ground, job, busy_until, limits.window), plan
        )
        is_futile = waits & (plan.count == before.count) & entries.is_as_hard_as(entry)
        closes, has_started = waits & ~is_backfill, starts & (entries.slot == entry.slot)
        is_done = (
            barred | is_futile | has_started | (closes & (entries.partition == entry.partition))
        )
        still = now.open & ~is_done & (jnp.arange(len(is_done)) != at)
        partitions = self.ground.site.partitions
        closed = True if partitions is None else get_row(partitions.has_node, entry.partition)
        # The victims of a job may leave more GPUs than it takes.
        may_free = job.victims is not None and job.victims.any()
        hopeful = when(
            starts, lambda: (now.hopeful | may_free) & self.may_fit(plan.free), now.hopeful
        )
        is_changed = starts | (plan.count > before.count) | ~get_row(still, now.witness)
        return _Pass(
            plan=plan,
            waiting=now.waiting & ~has_started,
            open=still & (hopeful | (plan.count < limits.reservations)),
            hopeful=hopeful,
            counted=now.counted & ~barred,
            closed=now.closed | (closed & closes),
            started=now.started + starts,
            witness=jnp.where(is_changed, -1, now.witness),
        )
