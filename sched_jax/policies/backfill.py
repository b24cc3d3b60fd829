"""Slurm's plan of when and on which nodes each waiting job will start.

The rules are those of Slurm 22.05's `sched/backfill` and `select/cons_tres`. All times are seconds
from now, and a running job is expected to end at its time limit.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from ..backend.lanes import when
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, gather, greatest, least, set_row
from ..backend.segments import occurring
from ..cluster.site import Site
from ..placement.holdings import take_idle
from ..sim.interface import IDLE
from .slurm_nodes import Free, Shape

_BATCH = 30.0  # Slurm tries a job after batches of ends, which span so many seconds and then double
_BITS = 32
Nodes = Bool[Array, " nodes"]
Times = Float[Array, "bays nodes"]


class Candidate(PyTreeNode):
    """A waiting job, in one of the partitions that it lists."""

    slot: Int[Array, ""]
    shape: Shape
    limit: Float[Array, ""]
    allowed: Nodes
    is_exclusive: Bool[Array, ""] | bool
    victims: Bool[Array, " slots"] | None  # the running jobs that it may preempt


class Ground(PyTreeNode):
    """What stays the same during a decision."""

    site: Site
    has_gpu: Bool[Array, "nodes bays"]
    size: Free
    clock: Float[Array, ""]  # the wall clock's seconds past the full hour
    resolution: Float[Array, ""] | float
    time_left: Float[Array, " slots"]
    is_exclusive: Bool[Array, " slots"] | None
    victim_order: tuple[Array, ...]  # the job with the highest of these is preempted first

    def busy_until(self, gpu_job: Int[Array, "nodes bays"]) -> Times:
        """Gives 0 for a free GPU, and infinity where there is none."""
        holder = gpu_job.T
        if self.is_exclusive is not None:  # such a job also keeps the GPUs that it does not use
            last = holder.max(axis=0)
            holder = jnp.where((last >= 0) & gather(self.is_exclusive, last), last, holder)
        busy = jnp.where(holder >= 0, gather(self.time_left, holder), 0)
        return jnp.where(self.has_gpu.T, busy, jnp.inf)

    def free(self, job: Candidate, busy_until: Times, usable: Nodes, time: Array | float) -> Free:
        free = jnp.sum(busy_until <= time, axis=0, dtype=jnp.int32)
        return jnp.where(usable & ((free == self.size) | ~jnp.asarray(job.is_exclusive)), free, 0)

    def fits(self, job: Candidate, busy_until: Times, usable: Nodes, time: Array | float) -> Array:
        return job.shape.fits(self.free(job, busy_until, usable, time), self.site, len(busy_until))

    def rounded(self, time: Array, step: Array | float) -> Array:
        """Rounds a time down to a multiple of `step` on the wall clock."""
        # Half a second keeps the errors of rounding from deciding, as Slurm counts whole seconds.
        return jnp.floor((time + self.clock + 0.5) / step) * step - self.clock


class Reservations(PyTreeNode):
    """The allocation so far, and the whole nodes that are reserved for waiting jobs."""

    gpu_job: Int[Array, "nodes bays"]
    busy_until: Times
    starts: Float[Array, " reservations"]
    ends: Float[Array, " reservations"]
    reserved: UInt32[Array, "words nodes"]  # with a bit for each reservation
    count: Int[Array, ""]

    @staticmethod
    def of(ground: Ground, gpu_job: Array, size: int) -> "Reservations":
        words = -(-size // _BITS)
        none, nowhere = jnp.zeros(words * _BITS), jnp.zeros((words, len(gpu_job)), jnp.uint32)
        return Reservations(gpu_job, ground.busy_until(gpu_job), none, none, nowhere, jnp.int32(0))

    @property
    def free(self) -> Free:
        return jnp.sum(self.busy_until == 0, axis=0, dtype=jnp.int32)

    def usable(self, job: Candidate, start: Array | float, end: Array) -> Nodes:
        """Marks the job's nodes that are not reserved at any time from `start` to `end`."""
        overlaps = (self.ends > start) & (self.starts <= end)
        mask = jnp.where(overlaps.reshape(-1, _BITS), _bits(), 0).sum(axis=1, dtype=jnp.uint32)
        return job.allowed & ((self.reserved & mask[:, None]).max(axis=0) == 0)

    def seen_by(self, ground: Ground, job: Candidate) -> Times:
        """Gives `busy_until` as it would be without the jobs that this one may preempt."""
        if (victims := job.victims) is None:
            return self.busy_until
        return when(
            victims.any(), lambda: ground.busy_until(self._without(victims)), self.busy_until
        )

    def with_start(self, ground: Ground, job: Candidate) -> "Reservations":
        """Starts a job that can start, and preempts others if it must."""
        plan, usable = self, self.usable(job, 0, job.limit)
        if job.victims is not None:
            lacks_room = ~ground.fits(job, self.busy_until, usable, 0)
            plan, usable = when(
                lacks_room, lambda: self._with_room(ground, job, usable), (self, usable)
            )
        free = ground.free(job, plan.busy_until, usable, 0)
        chosen = job.shape.chosen(free, ground.site)
        gpu_job = take_idle(plan.gpu_job, ground.has_gpu, job.shape.parts(free, chosen), job.slot)
        is_taken = (job.slot == gpu_job.T) | (chosen & job.is_exclusive & ground.has_gpu.T)
        return plan.replace(
            gpu_job=gpu_job, busy_until=jnp.where(is_taken, job.limit, plan.busy_until)
        )

    def with_reservation(
        self, ground: Ground, job: Candidate, busy_until: Times, horizon: Array | float
    ) -> "Reservations":
        """Reserves nodes for a job that cannot start, if it could start by `horizon`."""
        time, nodes = self._earliest(ground, job, busy_until, horizon)
        reserves = time <= horizon
        span = jnp.where(reserves, jnp.stack(_span(ground, time, job.limit)), 0)
        starts, ends = set_row((self.starts, self.ends), self.count, tuple(span))
        is_own = reserves & nodes & (jnp.arange(len(self.reserved)) == self.count // _BITS)[:, None]
        reserved = self.reserved | (jnp.uint32(is_own) << jnp.uint32(self.count % _BITS))
        return self.replace(
            starts=starts, ends=ends, reserved=reserved, count=self.count + reserves
        )

    def _without(self, jobs: Bool[Array, " slots"]) -> Int[Array, "nodes bays"]:
        return jnp.where(gather(jobs, self.gpu_job), IDLE, self.gpu_job)

    def _with_room(
        self, ground: Ground, job: Candidate, usable: Nodes
    ) -> tuple["Reservations", Nodes]:
        """Takes away victims until the job fits, and then spares those that were not in its way."""
        assert job.victims is not None
        slot = jnp.arange(len(job.victims))
        Carry = tuple[Reservations, Array, Array]

        def take_away(turn: Array, before: tuple[Carry, Nodes]) -> tuple[Carry, Nodes]:
            (_, among, last), nodes = before
            among &= occurring(jnp.where(nodes[:, None], self.gpu_job, IDLE).ravel(), len(slot))

            def goes_on(carry: Carry) -> Array:
                return ~ground.fits(job, carry[0].busy_until, nodes, 0) & jnp.any(among & ~carry[1])

            def one_more(carry: Carry) -> Carry:
                plan, gone = carry[:2]
                victim = first_best(among & ~gone, slot == last, *ground.victim_order)
                gpu_job = jnp.where(plan.gpu_job == victim, IDLE, plan.gpu_job)
                is_freed = (
                    (gpu_job.T == IDLE) & ground.has_gpu.T & jnp.any(plan.gpu_job == victim, axis=1)
                )
                plan = plan.replace(
                    gpu_job=gpu_job, busy_until=jnp.where(is_freed, 0, plan.busy_until)
                )
                return plan, gone | (slot == victim), victim

            after = lax.while_loop(goes_on, one_more, (self, jnp.zeros_like(among), last))
            return after, job.shape.chosen(
                ground.free(job, after[0].busy_until, nodes, 0), ground.site
            )

        (plan, *_), chosen = lax.fori_loop(
            0, 2, take_away, ((self, job.victims, jnp.int32(IDLE)), usable)
        )
        return plan, chosen

    def _earliest(
        self, ground: Ground, job: Candidate, busy_until: Times, horizon: Array | float
    ) -> tuple[Array, Nodes]:
        """Tries a job from now, and then from the end of one reservation after another."""
        ready = _ready(ground, job, busy_until)
        touching = lax.reduce_or(jnp.where(job.allowed, self.reserved, 0), (1,))
        ends = jnp.where((touching[:, None] & _bits()).ravel() > 0, self.ends, 0)
        Carry = tuple[Array, Array, Array]

        def next_after(start: Array) -> Array:
            return least(jnp.where(ends > start, ends, jnp.inf))

        def is_vain(start: Array) -> Array:
            """A quick test that spares most of the attempts."""
            is_ready = ready <= jnp.minimum(next_after(start), horizon)
            count = jnp.sum(self.usable(job, start, start + job.limit) & is_ready)
            return (start <= horizon) & (count < job.shape.nodes)

        def attempt(carry: Carry) -> Carry:
            start, later = carry[0], next_after(carry[0])
            usable = self.usable(job, start, start + job.limit)
            fit_time = _fit_time(ground, job, busy_until, usable, ready)
            time = jnp.maximum(fit_time, start)

            def with_nodes() -> Carry:
                nodes = job.shape.chosen(
                    ground.free(job, busy_until, usable, fit_time), ground.site
                )
                first, last = _span(ground, time, job.limit)
                collides = jnp.any(nodes & ~self.usable(job, first, last - 0.5)) & (time > start)
                return jnp.where(collides, time, jnp.inf), jnp.where(collides, jnp.inf, time), nodes

            return when(time <= jnp.minimum(later, horizon), with_nodes, (later, *carry[1:]))

        def next_attempt(carry: Carry) -> Carry:
            carry = (lax.while_loop(is_vain, next_after, carry[0]), *carry[1:])
            return when(carry[0] <= horizon, lambda: attempt(carry), carry)

        first = (jnp.float32(0), jnp.float32(jnp.inf), jnp.zeros_like(job.allowed))
        return lax.while_loop(lambda carry: carry[0] <= horizon, next_attempt, first)[1:]


def _bits() -> UInt32[Array, " bits"]:
    return jnp.left_shift(jnp.uint32(1), jnp.arange(_BITS, dtype=jnp.uint32))


def _span(ground: Ground, start: Array, limit: Array) -> tuple[Array, Array]:
    """Rounds a reservation down to backfill's resolution, of which it lasts at least one."""
    first, last = (ground.rounded(time, ground.resolution) for time in (start, start + limit))
    return first, jnp.maximum(last, first + ground.resolution)


def _ready(ground: Ground, job: Candidate, busy_until: Times) -> Float[Array, " nodes"]:
    """Gives the time at which each node has the fewest GPUs free that the job could use there."""
    needed = jnp.maximum(job.shape.fewest, jnp.where(job.is_exclusive, ground.size, 1))
    free_then = jnp.sum(busy_until[:, None] <= busy_until, axis=0, dtype=jnp.int32)
    ready: Array = jnp.where(free_then >= needed, busy_until, jnp.inf).min(axis=0)
    return ready


def _fit_time(
    ground: Ground, job: Candidate, busy_until: Times, usable: Nodes, ready: Array
) -> Float[Array, ""]:
    """Gives 0 if a job fits now, and else the last end in the first batch that makes room."""
    ready, ends = jnp.where(usable, ready, jnp.inf), jnp.where(usable, busy_until, jnp.inf)

    def after(time: Array, times: Array) -> Array:
        return least(jnp.where(times > time, times, jnp.inf))

    time = lax.while_loop(
        lambda time: (time < jnp.inf) & (jnp.sum(ready <= time) < job.shape.nodes),
        lambda time: after(time, ready),
        least(ready),
    )
    time = lax.while_loop(
        lambda time: (time < jnp.inf) & ~ground.fits(job, busy_until, usable, time),
        lambda time: after(time, ends),
        time,
    )
    first = ground.rounded(after(jnp.float32(0), ends), _BATCH) + _BATCH
    window = _BATCH * jnp.exp2(jnp.ceil(jnp.log2(jnp.maximum((time - first) / _BATCH, 1)) - 1e-4))
    last = greatest(jnp.where(ends <= jnp.maximum(first + window, time), ends, 0))
    # A batch goes on while the next job to end on any node is in time, even if this job cannot
    # use that node. It then also takes the next job on a node that this one can use.
    previous = greatest(jnp.where(ends < time, ends, 0))
    closes_earlier = (window > _BATCH) & (after(previous, busy_until) <= first + window / 2)
    beyond = after(last, ends)
    last = jnp.where((after(last, busy_until) <= first + window) & (beyond < jnp.inf), beyond, last)
    last = jnp.where(closes_earlier, time, last)
    return jnp.where((time > 0) & (time < jnp.inf), last, time)
