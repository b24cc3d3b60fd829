"""An allocation in the making, of whole GPUs and small jobs, with its sums by node."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from ..backend.lanes import Flag, select, while_any
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_true, gather, get_row, set_row
from ..cluster.cluster import Cluster
from ..sim.interface import IDLE, Observation
from ..sim.occupancy import Occupancy, Spare
from ..workload.jobs import NodeRequest
from ..workload.resources import MILLI, Resources

Tree = TypeVar("Tree")
_LAST = 2**30


def resources_in(seen: Observation) -> Resources:
    assert seen.request.resources is not None
    return seen.request.resources


def in_turn(
    jobs: Bool[Array, " slots"],
    rank: Int[Array, " slots"],
    update: Callable[[Array, Tree], Tree],
    start: Tree,
) -> Tree:
    """Applies `update(slot, value)` for each of some jobs, from the least rank on."""

    def turn(carry: tuple[Array, Tree], due: Flag) -> tuple[Array, Tree]:
        ranks, value = carry
        slot = first_true(ranks == ranks.min())
        return select(due, (set_row(ranks, slot, _LAST), update(slot, value)), carry)

    return while_any(lambda c: c[0].min() < _LAST, turn, (jnp.where(jobs, rank, _LAST), start))[1]


def gpus_on_offer(
    cluster: Cluster,
    spare: Spare,
    own: Resources,
    nodes: NodeRequest | None,
    wanted: Int[Array, ""],
    opens_gpus: Flag = True,
) -> Int[Array, " nodes"]:
    """Counts the GPUs that one job could take of each node, within its CPUs and memory."""
    most = jnp.where(opens_gpus, MILLI, MILLI - 1)
    holds = (spare.gpu_milli >= own.gpu_milli) & (spare.gpu_milli <= most)
    gpus = fed = jnp.where(own.gpu_milli > 0, holds.sum(axis=1, dtype=jnp.int32), cluster.cpus > 0)
    for left, each in ((spare.cpu_milli, own.cpu_milli), (spare.memory_mib, own.memory_mib)):
        fed = jnp.where(each > 0, jnp.minimum(fed, left // jnp.maximum(each, 1)), fed)
    if nodes is None:
        return fed
    # An exclusive job is offered all of a node, if that feeds the part that it would use.
    part = jnp.minimum(gpus, jnp.minimum(wanted, nodes.gpus_per_node))
    return jnp.where(nodes.exclusive, gpus * (fed >= part), fed)


class Seating(PyTreeNode):
    gpus: Int[Array, " slots"]  # 1 for a small job
    gpu_job: Int[Array, "nodes bays"]
    share_at: Int[Array, " slots"]
    occupancy: Occupancy

    @staticmethod
    def of(seen: Observation) -> "Seating":
        assert seen.packing is not None
        return Seating(seen.gpus, seen.gpu_job, seen.packing.share_at, seen.packing.occupancy)

    def spare(self, seen: Observation) -> Spare:
        return self.occupancy.spare(seen.cluster, self.gpu_job)

    def only(self, seen: Observation, jobs: Bool[Array, " slots"]) -> "Seating":
        """Takes out all other jobs, at a cost that does not grow with their number."""
        gpu_job = jnp.where(gather(jobs, self.gpu_job), self.gpu_job, IDLE)
        share_at = jnp.where(jobs, self.share_at, IDLE)
        sums = Occupancy.of(resources_in(seen), gpu_job, share_at)
        return Seating(self.gpus * jobs, gpu_job, share_at, sums)

    def is_open_to(self, seen: Observation, slot: Int[Array, ""]) -> Bool[Array, " nodes"]:
        """Marks the nodes that no exclusive job holds and, if this job is one, that are empty."""
        if seen.request.nodes is None:
            return jnp.ones(len(self.gpu_job), bool)
        is_empty = (self.gpu_job.max(axis=1) < 0) & (self.occupancy.small_jobs == 0)
        is_closed = seen.replace(gpu_job=self.gpu_job).is_closed
        return jnp.where(get_row(seen.request.nodes.exclusive, slot), is_empty, ~is_closed)

    def offers(
        self, seen: Observation, slot: Int[Array, ""], wanted: Array, opens_gpus: Array
    ) -> Int[Array, " nodes"]:
        own, nodes = get_row((resources_in(seen), seen.request.nodes), slot)
        gpus = gpus_on_offer(seen.cluster, self.spare(seen), own, nodes, wanted, opens_gpus)
        return gpus * self.is_open_to(seen, slot)

    def with_job(
        self, seen: Observation, slot: Array, places: Bool[Array, "nodes bays"], at: Array
    ) -> "Seating":
        """Gives a job these whole GPUs or, if it is small, puts it `at` a place."""
        gpus = places.sum(axis=1, dtype=jnp.int32)
        return Seating(
            set_row(self.gpus, slot, gpus.sum() + (at >= 0)),
            jnp.where(places, slot, self.gpu_job),
            set_row(self.share_at, slot, at),
            self.occupancy.plus(get_row(resources_in(seen), slot), gpus, at),
        )

    def with_job_if_free(
        self, seen: Observation, slot: Array, places: Bool[Array, "nodes bays"], at: Array
    ) -> "Seating":
        """Is `with_job`, unless that would put a GPU or a node over its capacity."""
        after = self.with_job(seen, slot, places, at)
        is_new = places.any(axis=1) | (after.occupancy.small_jobs > self.occupancy.small_jobs)
        clashes = after.occupancy.gpu_milli + MILLI * (jnp.int32(self.gpu_job >= 0) + places)
        is_over = (clashes.max() > MILLI) | jnp.any(is_new & ~self.is_open_to(seen, slot))
        return select(is_over | after.has_full_node(seen), self, after)

    def has_full_node(self, seen: Observation) -> Bool[Array, ""]:
        spare = self.spare(seen)
        return jnp.minimum(spare.cpu_milli, spare.memory_mib).min() < 0
