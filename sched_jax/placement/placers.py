"""Rules that choose a job's next node, and how many GPUs to take there."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from ..cluster.cluster import NIC_LEVEL, RACK_LEVEL
from ..ops.lanes import when
from ..ops.option import Option
from ..ops.pytree import PyTreeNode
from ..ops.rows import first_true, gather, get_row, narrow
from ..ops.segments import Reduction, segment_reduce
from ..sim.interface import Observation


class Need(PyTreeNode):
    """The state of a job that is being placed: what it has taken, and what it still lacks."""

    slot: Int[Array, ""]
    gpus: Int[Array, ""]  # still to be found
    taken: Int[Array, " nodes"]  # by this job so far
    free: Int[Array, " nodes"]
    gpu_job: Int[Array, "nodes bays"]  # the allocation so far


# Returns a node that has a free GPU, and the most GPUs to take from it.
NodeRule = Callable[[Observation, Need], tuple[Int[Array, ""], Int[Array, ""]]]
NextNode = Callable[[Need], tuple[Array, Array]]


def best_fit(free: Int[Array, " n"], gpus: Int[Array, ""]) -> Int[Array, " n"]:
    """Scores the nodes or racks: the fullest that can hold `gpus` wins, or else the emptiest."""
    return jnp.where(free >= gpus, 2**20 - free, free)


def pack(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Chooses the fullest node that can hold the rest of the job, or else the emptiest."""
    return first_true(narrow(need.free > 0, best_fit(need.free, need.gpus))), need.gpus


def emptiest(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Takes as many GPUs as possible from the node with the most free GPUs."""
    return first_true(narrow(need.free > 0, need.free)), need.gpus


def least_loaded(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Takes one GPU from the node with the most free GPUs."""
    return emptiest(observation, need)[0], jnp.int32(1)


def spread(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Takes one GPU from the node where the job has the fewest. Ties go to the emptiest node."""
    return first_true(narrow(need.free > 0, -need.taken, need.free)), jnp.int32(1)


def topology(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Packs a job into one node, or else into few racks, preferring fast and lightly used links."""
    cluster = observation.cluster
    links = cluster.topology

    def by_rack(how: Reduction, gpus: Array) -> Array:
        return gather(segment_reduce(how, gpus, cluster.rack, cluster.num_racks), cluster.rack)

    def spare(level: int) -> Array:
        return gather(links.capacity / (1 + observation.link_load), links.link_above[level])

    held = need.taken > 0
    fits_alone = (need.free >= need.gpus) & ~held.any()
    candidates = narrow(need.free > 0, fits_alone.astype(jnp.int32))
    if len(cluster.gpu_types) > 1:
        candidates = _of_best_type(observation, need, candidates)

    def rack_score() -> Array:
        # Count a rack's empty nodes and one more. Using its other gaps would load more NICs.
        empty = need.free == cluster.has_gpu.sum(axis=1)
        offered = by_rack("add", empty * need.free) + by_rack("max", ~empty * need.free)
        at_home = (by_rack("max", need.taken) > 0) & (
            offered >= jnp.minimum(need.gpus, need.free.max())
        )
        return best_fit(offered, need.gpus) + 2**21 * at_home

    scores = [best_fit(need.free, need.gpus)]
    if cluster.num_racks > 1:
        scores.insert(0, when(~fits_alone.any(), rack_score, jnp.zeros_like(need.free)))
    if links.measured is not None:
        scores.append(jnp.where(held[:, None], links.measured, jnp.inf).min(axis=0))
    scores += [spare(NIC_LEVEL), spare(RACK_LEVEL)]
    return first_true(narrow(candidates, *scores)), need.gpus


def _of_best_type(
    observation: Observation, need: Need, candidates: Bool[Array, " nodes"]
) -> Bool[Array, " nodes"]:
    """Keeps the fastest GPU type that can hold the job, since the slowest GPU sets its pace."""
    kind, num_types = observation.cluster.gpu_type, len(observation.cluster.gpu_types)
    free, taken = (segment_reduce("add", n, kind, num_types) for n in (need.free, need.taken))
    score = 2 * (taken > 0) + (free >= need.gpus)
    return narrow(
        candidates, gather(score, kind), gather(get_row(observation.gpu_speed, need.slot), kind)
    )


PLACERS: dict[str, NodeRule] = {
    "pack": pack,
    "spread": spread,
    "emptiest": emptiest,
    "topology": topology,
    "least_loaded": least_loaded,
    "heavy_edge": emptiest,  # as in A-SRPT's paper; the default `mapper` does the rest
}


class Placer(Option):
    NAMES = tuple(PLACERS)


class ModelPlacer(PyTreeNode):
    """A placer with parameters of its own, such as a model of speeds or a neural network."""

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        """Returns the rule that chooses one job's nodes. It is called once, before the first."""
        raise NotImplementedError


class PartialPlacer(ModelPlacer):
    """A placer that knows of interference, and leaves the jobs that have none to a plain placer."""

    plain: Placer | ModelPlacer
    # The jobs to try to move in each decision, if that is more than the policy's `migrations`.
    moves: Int[Array, ""] | None = struct.field(default=None, kw_only=True)

    def applies(self, observation: Observation, start: Need) -> Bool[Array, ""]:
        """Says whether this placer, and not the plain one, chooses the job's nodes."""
        raise NotImplementedError

    def slowdowns(
        self, observation: Observation, gpu_job: Int[Array, "nodes bays"]
    ) -> Float[Array, " slots"]:
        """Predicts the factor by which its neighbours stretch each job's time."""
        raise NotImplementedError
