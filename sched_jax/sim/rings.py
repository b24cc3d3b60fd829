"""The links that each job's traffic crosses.

A job's GPUs form a ring in the order of the cluster's GPUs. The ring enters each node and each
rack that the job uses once, so one pass over its edges finds every link that every job loads.
A formula for one edge serves both ways of running: lanes apply it to the edges into all GPUs at
once, and a CPU core to one edge after another, leaving out those that stay within a job's node.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Integer

from ..backend.lanes import is_serial
from ..backend.pytree import PyTreeNode
from ..backend.rows import gather, get_row, listed, set_row
from ..backend.segments import COMBINE, Reduction, ring_predecessor, segment_reduce
from ..cluster.cluster import NIC_LEVEL, Cluster

Tree = TypeVar("Tree")
_LOAD_UNITS = 2.0**18  # loads are summed in fixed point, so that their order cannot matter
NO_LIMIT = 1e30  # the least of no values


class Edge(PyTreeNode):
    """The edge of a job's ring that leads into one of its GPUs."""

    place: Integer[Array, "*edges"]  # of that GPU, in `gpu_job.ravel()`
    job: Integer[Array, "*edges"]
    gpu_type: Integer[Array, "*edges"]
    ceiling: Float[Array, "*edges"]  # bandwidth limits that jobs do not share
    link: Integer[Array, " levels *edges"]
    capacity: Float[Array, " levels *edges"]
    crosses: Bool[Array, " levels *edges"]

    @staticmethod
    def between(cluster: Cluster, job: Array, source: Array, place: Array, bays: int) -> "Edge":
        """Describes the edge from a node to a place, of which each node has `bays`."""
        links, node = cluster.topology, place // bays
        link, before = (
            jnp.stack([gather(level, at) for level in links.link_above]) for at in (node, source)
        )
        crosses, link = (job >= 0) & (link != before), link.astype(job.dtype)
        kind, ceiling = gather((cluster.gpu_type, links.inside_node), node)
        if links.measured is not None:
            pair = gather(links.measured.ravel(), source * cluster.num_nodes + node)
            ceiling = jnp.minimum(ceiling, jnp.where(crosses[NIC_LEVEL], pair, jnp.inf))
        capacity = gather(links.capacity, link)
        return Edge(place, job, kind.astype(job.dtype), ceiling, link, capacity, crosses)

    def of_job(self, by_slot: Tree) -> Tree:
        return gather(by_slot, self.job)

    def on_its_type(self, by_type: Float[Array, "slots types"]) -> Float[Array, "*edges"]:
        return gather(by_type.ravel(), self.job * by_type.shape[1] + self.gpu_type)

    def least(self, by_level: Float[Array, " levels *edges"]) -> Float[Array, "*edges"]:
        """Gives the least value on the links that it crosses."""
        return jnp.where(self.crosses, by_level, jnp.inf).min(axis=0)

    def bandwidth(self, shares: Float[Array, " levels *edges"]) -> Float[Array, "*edges"]:
        """Gives its bandwidth, from the bandwidth that it gets on each link."""
        return jnp.minimum(self.ceiling, self.least(shares))

    def units(self, load: Float[Array, "*#shape"]) -> Int[Array, " levels *edges"]:
        return jnp.where(self.crosses, load * _LOAD_UNITS + 0.5, 0).astype(jnp.int32)

    def of_others(
        self, total: Float[Array, " links"], own: Array
    ) -> Float[Array, " levels *edges"]:
        """Takes this edge's part out of what `Rings.load` gave."""
        return gather(total, self.link) - self.units(own) / _LOAD_UNITS


class Rings(PyTreeNode):
    """The edges of all jobs' rings."""

    edges: Edge  # on a CPU core, with the edges along the first axis
    length: Int[Array, ""] | None  # there, the entries past it mean nothing
    num_slots: int = struct.field(pytree_node=False)
    num_links: int = struct.field(pytree_node=False)

    def _reduce(
        self,
        how: Reduction,
        entries: Callable[[Edge], tuple[Array, Any]],
        size: int,
        initial: float,
    ) -> Any:
        """Reduces the values of all edges by their ids, which have a row for each level or none."""
        if self.length is None:
            ids, values = entries(self.edges)
            return jax.tree.map(
                lambda own: segment_reduce(how, own.ravel(), ids.ravel(), size, initial), values
            )

        def add_edge(index: Array, totals: Any) -> Any:
            ids, values = jax.tree.map(jnp.ravel, entries(get_row(self.edges, index)))
            for row, at in enumerate(ids):
                own = jax.tree.map(lambda rows: rows[row], values)  # noqa: B023
                totals = set_row(totals, at, jax.tree.map(COMBINE[how], get_row(totals, at), own))
            return totals

        like = jax.eval_shape(lambda: entries(get_row(self.edges, jnp.int32(0)))[1])
        start = jax.tree.map(lambda own: jnp.full(size, initial, own.dtype), like)
        return lax.fori_loop(0, self.length, add_edge, start)

    def least(self, by_edge: Callable[[Edge], Tree]) -> Tree:
        """Gives each slot the least, over its job's edges, of each value of the formula."""
        found: Tree = self._reduce("min", lambda e: (e.job, by_edge(e)), self.num_slots, NO_LIMIT)
        return found

    def crossings(self, *levels: int) -> tuple[Int[Array, " slots"], ...]:
        """Counts how many of each job's edges cross each of these levels."""

        def counts(edge: Edge) -> tuple[Array, Any]:
            return edge.job, tuple(edge.crosses[level].astype(jnp.int32) for level in levels)

        found: tuple[Array, ...] = self._reduce("add", counts, self.num_slots, 0)
        return found

    def load(self, by_edge: Callable[[Edge], Tree]) -> Tree:
        """Gives each link the sum, over the edges that cross it, of each value of the formula."""

        def units(edge: Edge) -> tuple[Array, Any]:
            return edge.link, jax.tree.map(edge.units, by_edge(edge))

        totals = self._reduce("add", units, self.num_links, 0)
        found: Tree = jax.tree.map(lambda total: total / _LOAD_UNITS, totals)
        return found


def trace_rings(cluster: Cluster, gpu_job: Int[Array, "nodes bays"], num_slots: int) -> Rings:
    sizes = (num_slots, len(cluster.topology.capacity))
    if is_serial():
        return Rings(*_listed_edges(cluster, gpu_job, num_slots), *sizes)
    bays, job = gpu_job.shape[1], gpu_job.ravel()
    source = ring_predecessor(job, num_slots) // bays
    return Rings(Edge.between(cluster, job, source, jnp.arange(len(job)), bays), None, *sizes)


def _listed_edges(cluster: Cluster, gpu_job: Array, num_slots: int) -> tuple[Edge, Int[Array, ""]]:
    """Lists the edges into each job's first GPU on a node. Unsigned ids spare a CPU some checks."""
    bays, job = gpu_job.shape[1], gpu_job.ravel()
    enters = (job >= 0) & ((jnp.arange(len(job)) % bays == 0) | (job != jnp.roll(job, 1)))
    places, length = listed(enters)
    job = job.astype(jnp.uint32)

    def mark_last(index: Array, last: Array) -> Array:
        place = get_row(places, index)
        return set_row(last, get_row(job, place), place // bays)

    def edge_into(place: Array, last: Array) -> Edge:
        own = get_row(job, place)
        return Edge.between(cluster, own, get_row(last, own), place, bays)

    def add_edge(index: Array, carry: tuple[Edge, Array]) -> tuple[Edge, Array]:
        edges, last = carry
        edges = set_row(edges, index, edge_into(get_row(places, index), last))
        # Reading the edge back orders the two writes, which spares XLA a copy of `last`.
        edge = get_row(edges, index)
        is_read = edge.crosses.any() | (edge.ceiling >= 0)
        return edges, set_row(last, edge.job, jnp.where(is_read, edge.place // bays, 0))

    last = lax.fori_loop(0, length, mark_last, jnp.zeros(num_slots, jnp.uint32))
    like = jax.eval_shape(edge_into, places[0], last)
    blank = jax.tree.map(lambda row: jnp.zeros((len(job), *row.shape), row.dtype), like)
    return lax.fori_loop(0, length, add_edge, (blank, last))[0], length
