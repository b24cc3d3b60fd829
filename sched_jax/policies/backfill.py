"""Slurm's backfill, which plans when and on which nodes each waiting job will start.

The rules are those of Slurm 22.05's `sched/backfill` and `select/cons_tres`. All times are seconds
from now, and a running job is expected to end at its time limit.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ..backend.lanes import select
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, gather, get_row, greatest, least, set_row
from ..backend.segments import segment_reduce
from ..placement.holdings import take_idle

# Slurm tries a job after batches of ends. The first batch reaches this far past the first end, on
# average, plus a window that doubles from one batch to the next.
_ALIGNMENT, _WINDOW = 15.0, 30.0


class Shape(PyTreeNode):
    """What a job asks for: equal parts on the fewest nodes, as with `--gpus-per-node`."""

    gpus: Int[Array, ""]
    part: Int[Array, " nodes"]  # that it would take of each node; 0 where it cannot run
    limit: Float[Array, ""]

    @staticmethod
    def of(gpus: Array, limit: Array, size: Int[Array, " nodes"]) -> "Shape":
        nodes = -(-gpus // jnp.maximum(size.max(), 1))
        each = -(-gpus // jnp.maximum(nodes, 1))
        # Where too few nodes are that large, it takes whole nodes of any size.
        part = jnp.where(jnp.sum(size >= each) >= nodes, each * (size >= each), size)
        return Shape(gpus, part, limit)


class Reservations(PyTreeNode):
    """The allocation so far, and the whole nodes that are reserved for waiting jobs."""

    gpu_job: Int[Array, "nodes bays"]
    busy_until: Float[Array, "nodes bays"]  # 0 for a free GPU, and infinity where there is none
    starts: Float[Array, " reservations"]
    ends: Float[Array, " reservations"]
    reserved: Bool[Array, "reservations nodes"]
    count: Int[Array, ""]

    @staticmethod
    def of(
        gpu_job: Array, has_gpu: Array, time_left: Float[Array, " slots"], size: int
    ) -> "Reservations":
        busy = jnp.where(gpu_job >= 0, gather(time_left, gpu_job), jnp.where(has_gpu, 0, jnp.inf))
        none, nowhere = jnp.zeros(size), jnp.zeros((size, len(gpu_job)), bool)
        return Reservations(gpu_job, busy, none, none, nowhere, jnp.int32(0))

    @property
    def free_gpus(self) -> Int[Array, ""]:
        return jnp.sum(self.busy_until == 0, dtype=jnp.int32)

    def reserved_during(self, start: Array, end: Array) -> Bool[Array, " nodes"]:
        overlaps = (self.ends > start) & (self.starts < end)
        return jnp.any(self.reserved & overlaps[:, None], axis=0)

    def with_job(self, slot: Array, shape: Shape, horizon: Array | float) -> "Reservations":
        """Starts a job if no reservation is in its way, or else reserves nodes up to `horizon`."""
        horizon = jnp.where(self.count < len(self.starts), horizon, 0)
        time, nodes = self._earliest(shape, horizon)
        parts = jnp.where(nodes & (time == 0), shape.part, 0)
        counts = jnp.clip(shape.gpus - (jnp.cumsum(parts) - parts), 0, parts)
        gpu_job = take_idle(self.gpu_job, self.busy_until == 0, counts, slot)
        busy_until = jnp.where(gpu_job == slot, shape.limit, self.busy_until)
        table = (self.starts, self.ends, self.reserved)
        reserves = (time > 0) & (time <= horizon)
        table = select(
            reserves, set_row(table, self.count, (time, time + shape.limit, nodes)), table
        )
        return Reservations(gpu_job, busy_until, *table, self.count + reserves)

    def _earliest(self, shape: Shape, horizon: Array) -> tuple[Array, Bool[Array, " nodes"]]:
        """Tries a job from now, and then from the end of one reservation after another."""
        ready = self._ready(shape.part)

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            start = carry[0]
            usable = ~self.reserved_during(start, start + shape.limit)
            fit_time = self._fit_time(shape, ready, usable)
            time = jnp.maximum(fit_time, start)
            later = least(jnp.where(self.ends > start, self.ends, jnp.inf))
            is_in_time = (time <= later) & (time <= horizon)
            nodes = _consecutive(usable & (ready <= fit_time) & is_in_time, shape)
            collides = jnp.any(nodes & self.reserved_during(time, time + shape.limit))
            is_found = is_in_time & ~collides
            retry = jnp.where(is_in_time, time, later)
            return jnp.where(is_found, jnp.inf, retry), jnp.where(is_found, time, jnp.inf), nodes

        first = (jnp.float32(0), jnp.float32(jnp.inf), jnp.zeros(len(ready), bool))
        _, time, nodes = lax.while_loop(lambda carry: carry[0] <= horizon, attempt, first)
        return time, nodes

    def _ready(self, part: Int[Array, " nodes"]) -> Float[Array, " nodes"]:
        """Gives the time at which each node has `part` GPUs free."""
        free_then = jnp.sum(self.busy_until[:, None, :] <= self.busy_until[:, :, None], axis=2)
        suffices = (free_then >= part[:, None]) & (part[:, None] > 0)
        return jnp.where(suffices, self.busy_until, jnp.inf).min(axis=1)

    def _fit_time(self, shape: Shape, ready: Array, usable: Bool[Array, " nodes"]) -> Array:
        """Gives 0 if the job fits now, and else the last end in the first batch that makes room."""
        ends = jnp.where(usable[:, None] & (self.busy_until > 0), self.busy_until, jnp.inf)
        first, last = least(ends), greatest(jnp.where(ends < jnp.inf, ends, 0))

        def lacks_room(time: Array) -> Array:
            return jnp.where(usable & (ready <= time), shape.part, 0).sum() < shape.gpus

        def reach(window: Array) -> Array:
            return jnp.where(window > 0, jnp.minimum(first + _ALIGNMENT + window, last), 0)

        window = lax.while_loop(
            lambda window: lacks_room(reach(window)) & (reach(window) < last),
            lambda window: jnp.maximum(2 * window, _WINDOW),
            jnp.where(lacks_room(last), jnp.inf, 0),
        )
        time = greatest(jnp.where(ends <= reach(window), ends, 0))
        return jnp.where(window < jnp.inf, time, jnp.inf)


def _consecutive(eligible: Bool[Array, " nodes"], shape: Shape) -> Bool[Array, " nodes"]:
    """Chooses the tightest run of consecutive nodes that holds a job, or else the longest runs."""
    run = jnp.cumsum(~eligible, dtype=jnp.int32)
    offered = gather(segment_reduce("add", shape.part * eligible, run, len(run) + 1), run)

    def take_run(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, lacking = carry
        score = jnp.where(offered >= lacking, 2**30 - offered, offered)
        in_run = eligible & (run == get_row(run, first_best(eligible & ~chosen, score)))
        parts = jnp.where(in_run & ~chosen, shape.part, 0)
        taken = (parts > 0) & (jnp.cumsum(parts) - parts < lacking)
        return chosen | taken, jnp.where(taken.any(), lacking - jnp.sum(parts * taken), 0)

    start = (jnp.zeros_like(eligible), jnp.where(eligible.any(), shape.gpus, 0))
    chosen: Array = lax.while_loop(lambda carry: carry[1] > 0, take_run, start)[0]
    return chosen
