"""Places jobs one by one where they have shares of a GPU, or needs of CPUs and memory.

Whether a job fits then depends on where the earlier ones went, so one pass both admits and places.
"""

import functools

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Int

from ..backend.lanes import Flag, select, when, while_any
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, first_true, get_row, set_row
from ..sim.interface import IDLE, Observation
from ..workload.jobs import NodeRequest
from ..workload.resources import MILLI
from .admission import PINNED
from .holdings import take_idle
from .limits import ByNode, Limits, least_that_holds
from .own import Placer
from .place import take_nodes
from .placers import ModelPlacer, NamedPlacer, Need
from .seating import Seating, in_turn, resources_in

_LAST = 2**30


def pack_in_order(
    observation: Observation,
    start: Seating,
    rank: Int[Array, " slots"],
    wanted: Int[Array, " slots"],
    placer: NamedPlacer | ModelPlacer,
    *,
    fewest: Int[Array, " slots"] | None = None,
    blocking: Flag = False,
    displaces: bool = False,
    opens_gpus: Bool[Array, " slots"] | None = None,
) -> Seating:
    """Gives each job that has no GPUs yet, in turn, what it wants or else no less than `fewest`.

    Args:
        observation: It has `packing`.
        start: The jobs that are placed already.
        rank: Distinct numbers, of which the least goes first, or `PINNED`.
        wanted, fewest: Counts of GPUs, with 1 for a small job.
        placer: Chooses among the nodes that can hold a job.
        blocking: Whether a job that does not fit keeps later ones off the nodes that it could use.
        displaces: Whether a job may take the place of placed ones of later rank, the last first.
        opens_gpus: The jobs that may take idle GPUs, which must come first. By default all may.
    """
    opens = jnp.ones_like(observation.present) if opens_gpus is None else opens_gpus
    fewest = wanted if fewest is None else fewest
    line = _Line(observation, rank, wanted, fewest, opens, placer, blocking, displaces)
    is_pending = observation.present & (wanted > 0) & (start.gpus == 0)
    first = _Progress(start, is_pending, jnp.ones(observation.cluster.num_nodes, bool))

    def turn(progress: _Progress, due: Flag) -> _Progress:
        return select(due, line.after_next(progress), progress)

    return while_any(lambda progress: progress.is_pending.any(), turn, first).seating


class _Progress(PyTreeNode):
    seating: Seating
    is_pending: Bool[Array, " slots"]
    is_open: Bool[Array, " nodes"]  # no job that blocks is waiting for it


class _Line(PyTreeNode):
    """All that stays the same while the jobs take their turns."""

    seen: Observation
    rank: Int[Array, " slots"]
    wanted: Int[Array, " slots"]
    fewest: Int[Array, " slots"]
    opens: Bool[Array, " slots"]
    placer: NamedPlacer | ModelPlacer
    blocking: Flag
    displaces: bool = struct.field(pytree_node=False)

    def after_next(self, progress: _Progress) -> _Progress:
        """Gives the next job its turn, and passes over those that can no longer fit."""
        ranks = jnp.where(progress.is_pending, self.rank, _LAST)
        slot, now = first_true(ranks == ranks.min()), progress.seating
        rank, wanted, fewest, opens = get_row(
            (self.rank, self.wanted, self.fewest, self.opens), slot
        )
        limits = _limits(self.seen, slot)

        def offered(seating: Seating) -> tuple[ByNode, Array]:
            free = seating.offers(self.seen, slot, wanted, opens) * progress.is_open
            return free, jnp.minimum(limits.room(free).max(), wanted)

        trial, (free, gpus), may_displace = now, offered(now), jnp.array(False)
        if self.displaces:
            later = jnp.where(now.gpus > 0, self.rank, PINNED).max() - rank
            may_displace = later > 0

            def with_next(count: Array) -> Seating:
                return now.only(self.seen, self.rank <= rank + count)

            def with_room() -> tuple[Seating, ByNode, Array]:
                too_many = least_that_holds(
                    lambda count: offered(with_next(count))[1] < fewest,
                    jnp.int32(0),
                    jnp.where(is_short, later, 0),
                )
                fewer = with_next(jnp.maximum(too_many - 1, 0))
                return fewer, *offered(fewer)

            is_short = may_displace & (gpus < fewest)
            trial, free, gpus = when(is_short, with_room, (trial, free, gpus))
        fits = gpus >= fewest

        def placed() -> _Progress:
            seating = self._placed(trial, now, slot, free, gpus * fits)
            if self.displaces:
                seating = when(is_short, lambda: self._put_back(seating, now), seating)
            is_displaced = (now.gpus > 0) & (seating.gpus == 0)
            is_pending = set_row(progress.is_pending | is_displaced, slot, False)
            return _Progress(seating, is_pending, progress.is_open)

        progress = when(
            ~fits, lambda: self._passed_over(progress, slot, limits, may_displace), progress
        )
        return when(fits, placed, progress)

    def _passed_over(
        self, progress: _Progress, slot: Array, limits: Limits, may_displace: Array
    ) -> _Progress:
        """Gives up on a job that does not fit, and on all that need as much of the same nodes."""
        resources, nodes = resources_in(self.seen), self.seen.request.nodes
        own, fewest = get_row((resources, self.fewest), slot)
        is_lost = (self.fewest >= fewest) & (resources.gpu_milli >= own.gpu_milli)
        is_lost &= (resources.cpu_milli >= own.cpu_milli) & (resources.memory_mib >= own.memory_mib)
        if nodes is not None:
            is_lost &= limits.is_like(nodes)
        of_use = jnp.where(own.gpu_milli > 0, limits.of_use(fewest), limits.choices.any(axis=0))
        is_open = progress.is_open & ~(of_use & self.blocking)
        spare = progress.seating.spare(self.seen).gpu_milli * is_open[:, None]
        # A job that blocks needs its turn however large it is, while any node is left to hold back.
        is_too_large = (resources.gpu_milli > spare.max()) & ~may_displace
        is_lost |= jnp.where(self.blocking, ~is_open.any(), is_too_large)
        is_pending = set_row(progress.is_pending & ~is_lost, slot, False)
        return _Progress(progress.seating, is_pending, is_open)

    def _placed(
        self, trial: Seating, now: Seating, slot: Array, free: ByNode, gpus: Array
    ) -> Seating:
        """Places a job that fits in `trial`, where it can on GPUs that are also free `now`."""
        seen, placer, spare = self.seen, self.placer, trial.spare(self.seen)
        own, opens = get_row((resources_in(seen), self.opens), slot)
        holds = (spare.gpu_milli >= own.gpu_milli) & (opens | (spare.gpu_milli < MILLI))
        if not isinstance(placer, Placer):  # a rule that knows of no shares would fill no GPU up
            shared = free * jnp.any(holds & (spare.gpu_milli < MILLI), axis=1)
            fills = (own.gpu_milli > 0) & _limits(seen, slot).fits(shared, jnp.int32(1))
            free = jnp.where(fills, shared, free)
        need = Need(slot, gpus, jnp.zeros_like(free), free, trial.gpu_job, None, own, spare)
        if isinstance(placer, ModelPlacer):
            next_node = placer.for_job(seen, need)
        else:
            next_node = functools.partial(placer.next_node, seen)
        taken = take_nodes(seen, need, next_node, None).taken
        node = first_true(taken > 0)

        scores = [-get_row(spare.gpu_milli, node)]
        if isinstance(placer, Placer):
            scores = [placer.checked_gpu_scores(seen, need, node)]
        bay = jnp.where(own.gpu_milli > 0, first_best(get_row(holds, node), *scores), 0)
        at = jnp.where(own.is_small & taken.any(), node * holds.shape[1] + bay, IDLE)
        whole, gpu_job = taken * ~own.is_small, trial.gpu_job
        if self.displaces:
            gpu_job = take_idle(gpu_job, now.spare(seen).gpu_milli == MILLI, whole, slot)
        lacking = whole - jnp.sum(gpu_job == slot, axis=1, dtype=jnp.int32)
        gpu_job = take_idle(gpu_job, spare.gpu_milli == MILLI, lacking, slot)
        return trial.with_job(seen, slot, gpu_job == slot, at)

    def _put_back(self, seating: Seating, before: Seating) -> Seating:
        """Lets the jobs that were taken out on trial stay, unless they are in the way."""
        is_out = (before.gpus > 0) & (seating.gpus == 0)

        def put_back(slot: Array, seating: Seating) -> Seating:
            places = before.gpu_job == slot
            return seating.with_job_if_free(self.seen, slot, places, get_row(before.share_at, slot))

        return in_turn(is_out, self.rank, put_back, seating)


def _limits(seen: Observation, slot: Int[Array, ""]) -> Limits:
    if seen.request.nodes is not None:
        return Limits.of(seen, slot)
    nodes, bays = seen.gpu_job.shape
    anywhere = NodeRequest(jnp.zeros(1, jnp.int32), jnp.int32(0), jnp.int32(bays), jnp.array(False))
    size = seen.cluster.has_gpu.sum(axis=1, dtype=jnp.int32)
    return Limits(anywhere, jnp.ones((1, nodes), bool), size, jnp.arange(1, bays + 1))
