"""Where one job fits, given its own nodes, its count of nodes and whether it shares them.

All here takes `free`, the GPUs that each node has to offer. That may be what is idle now, what
would be idle after some preemptions, or what will be at a later time.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, first_true, gather, get_row
from ..cluster.cluster import Cluster
from ..cluster.domains import Domains
from ..sim.interface import Observation
from ..workload.jobs import NodeRequest

ByNode = Int[Array, " nodes"]


class Limits(PyTreeNode):
    """One job's `NodeRequest` on the cluster as it is now."""

    request: NodeRequest
    choices: Bool[Array, "choices nodes"]
    size: ByNode  # the GPUs of each node that work
    bays: Int[Array, " bays"]  # 1, 2, and so on
    required: Domains | None = None  # of which one must hold the job, if it has `levels`
    slices: Domains | None = None

    @staticmethod
    def of(observation: Observation, slot: Int[Array, ""]) -> "Limits":
        request = get_row(observation.request.nodes, slot)
        assert request is not None
        return Limits.of_request(observation.cluster, request)

    @staticmethod
    def of_request(cluster: Cluster, request: NodeRequest) -> "Limits":
        assert cluster.node_sets is not None
        size = cluster.has_gpu.sum(axis=1, dtype=jnp.int32)
        bays = jnp.arange(1, cluster.has_gpu.shape[1] + 1, dtype=jnp.int32)
        levels = () if (own := request.levels) is None else (own.required, own.slice_level)
        domains = (Domains.at(cluster, level) for level in levels)
        return Limits(request, gather(cluster.node_sets, request.sets), size, bays, *domains)

    def only(self, nodes: Bool[Array, " nodes"]) -> "Limits":
        return self.replace(choices=self.choices & nodes)

    def usable(self, free: ByNode) -> Int[Array, "choices nodes"]:
        """Gives the most GPUs that the job could take of each node."""
        is_open = self.choices & (~self.request.exclusive | (free == self.size))
        usable = jnp.where(is_open, jnp.minimum(free, self.request.gpus_per_node), 0)
        return usable if (own := self.request.levels) is None else usable - usable % own.pod_gpus

    def room(self, free: ByNode) -> Int[Array, " choices"]:
        """Gives the most GPUs that the job could have in each of its choices."""
        usable, count = self.usable(free), self.request.count
        if self.request.levels is not None:
            return self._room_in_domains(usable).max(axis=1)
        counted = self._largest(usable, count) * (jnp.sum(usable > 0, axis=1) >= count)
        return jnp.where(count > 0, counted, usable.sum(axis=1, dtype=jnp.int32))

    def fits(self, free: ByNode, gpus: Int[Array, ""]) -> Bool[Array, ""]:
        return self.room(free).max() >= gpus

    def of_use(self, gpus: Int[Array, ""]) -> Bool[Array, " nodes"]:
        """Marks the nodes on which the job could run if the cluster were empty."""
        usable = self.usable(self.size)
        least = jnp.where(
            self.request.count > 0, gpus - self._largest(usable, self.request.count - 1), 1
        )
        if self.request.levels is not None:
            usable *= self._room_in_domains(usable) >= gpus
        return jnp.any((usable > 0) & (usable >= least[:, None]), axis=0)

    def first_fit(self, free: ByNode, gpus: Int[Array, ""]) -> ByNode:
        """Gives `usable` for the first choice that holds the job, or else zeros.

        With a required level, it is only for the smallest domain that holds the job.
        """
        fits = self.room(free) >= gpus
        usable = get_row(self.usable(free), first_true(fits)) * fits.any()
        if self.required is None:
            return usable
        room = self._room_in_domains(usable)
        smallest = first_best(room >= gpus, -room, -self.required.total(usable))
        return usable * (self.required.first == smallest)

    def offers(self, usable: ByNode, taken: ByNode, lacking: Int[Array, ""]) -> ByNode:
        """Gives what a job may take next from each node, so that the rest of it still fits.

        `usable` is from `first_fit`, before the job had `taken` anything.
        """
        fresh = jnp.where(taken > 0, 0, usable)
        later = self.request.count - jnp.sum(taken > 0, dtype=jnp.int32) - 1  # nodes after this
        suffices = fresh >= lacking - self._largest(fresh, later)
        counted = jnp.where(suffices, jnp.minimum(fresh, lacking - later), 0)
        if self.slices is not None and (own := self.request.levels) is not None:
            begun = self.slices.total(taken)
            is_open = begun % own.slice_gpus > 0  # a slice is finished before the next is begun
            left = self._in_slices(usable) - begun
            usable = taken + jnp.minimum(usable - taken, left) * (is_open | ~is_open.any())
        return jnp.where(self.request.count > 0, counted, jnp.minimum(usable - taken, lacking))

    def draw(
        self, free: ByNode, gpus: Int[Array, ""], scores: Callable[[ByNode], Sequence[Array]]
    ) -> ByNode:
        """Gives the job's GPUs on each node, or zeros if it does not fit.

        It takes all that it may of one node after another. `scores` ranks them by their `offers`.
        """
        usable = self.first_fit(free, gpus)

        def take(carry: tuple[ByNode, Array]) -> tuple[ByNode, Array]:
            taken, lacking = carry
            offers = self.offers(usable, taken, lacking)
            more = offers * (jnp.arange(len(offers)) == first_best(offers > 0, *scores(offers)))
            return taken + more, jnp.where(more.any(), lacking - more.sum(), 0)

        taken: ByNode = lax.while_loop(lambda c: c[1] > 0, take, (jnp.zeros_like(free), gpus))[0]
        return taken

    def claimed(self, taken: ByNode) -> ByNode:
        """Gives the GPUs that the job keeps from others: its own, or all of its nodes'."""
        return jnp.where(self.request.exclusive & (taken > 0), self.size, taken)

    def is_like(self, others: NodeRequest) -> Bool[Array, " slots"]:
        """Marks the jobs with the same limits. Where this job does not fit, no larger one does."""
        own = self.request
        is_like = (others.count == own.count) & (others.gpus_per_node == own.gpus_per_node)
        if own.levels is not None and (theirs := others.levels) is not None:
            for key in ("required", "pod_gpus", "slice_level", "slice_gpus"):
                is_like &= getattr(theirs, key) == getattr(own.levels, key)
        return is_like & (others.exclusive == own.exclusive) & (others.sets == own.sets).all(axis=1)

    def _in_slices(self, usable: Int[Array, "*choices nodes"]) -> Int[Array, "*choices nodes"]:
        """Gives each node the GPUs of the whole slices that its domain can hold."""
        assert self.slices is not None and self.request.levels is not None
        total = self.slices.total(usable)
        return total - total % self.request.levels.slice_gpus

    def _room_in_domains(
        self, usable: Int[Array, "*choices nodes"]
    ) -> Int[Array, "*choices nodes"]:
        """Gives each node the most GPUs that the job could have in its required domain."""
        assert self.required is not None and self.slices is not None
        count = self.request.count
        at_least = self.required.total(usable[..., None, :] >= self.bays[:, None])
        counted = jnp.minimum(at_least, count).sum(axis=-2) * (at_least[..., 0, :] >= count)
        sliced = self.required.total(self._in_slices(usable) * self.slices.is_first)
        return jnp.where(count > 0, counted, sliced)

    def _largest(self, usable: Int[Array, "*choices nodes"], count: Array) -> Int[Array, "..."]:
        """Sums the `count` largest entries, by counting those of each size, which needs no sort."""
        at_least = jnp.sum(usable[..., None, :] >= self.bays[:, None], axis=-1, dtype=jnp.int32)
        return jnp.minimum(at_least, count).sum(axis=-1)


def least_that_holds(
    holds: Callable[[Int[Array, ""]], Bool[Array, ""]], low: Int[Array, ""], high: Int[Array, ""]
) -> Int[Array, ""]:
    """Bisects for where a test begins to hold, or else gives `high`. It tries `low` first."""

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, tried, high = carry
        is_held = holds(tried)
        low, high = jnp.where(is_held, low, tried + 1), jnp.where(is_held, tried, high)
        return low, low + (high - low) // 2, high

    found: Array = lax.while_loop(lambda c: c[0] < c[2], halve, (low, low, high))[2]
    return found
