"""Rules that choose a job's next node, and how many GPUs to take there."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.lanes import switch, when
from ..backend.option import Option
from ..backend.pytree import PyTreeNode
from ..backend.rows import first_best, gather, get_row
from ..backend.segments import Reduction, among_equals
from ..cluster.cluster import Cluster
from ..sim.interface import Observation
from ..sim.occupancy import Spare
from ..sim.sharing import bandwidth_beside
from ..workload.resources import Resources

AT_HOME = 2**21  # above every score of `best_fit`


class Need(PyTreeNode):
    """The state of a job that is being placed: what it has taken, and what it still lacks."""

    slot: Int[Array, ""]
    gpus: Int[Array, ""]  # still to be found
    taken: Int[Array, " nodes"]  # by this job so far
    free: Int[Array, " nodes"]
    gpu_job: Int[Array, "nodes bays"]  # the allocation so far
    memory: Any = None  # what a `ModelPlacer` keeps of the jobs before this one
    # A `Placer` also learns what the job takes with each GPU, and what was free before it began.
    asks: Resources = None  # type: ignore[assignment]
    spare: Spare = None  # type: ignore[assignment]


# Returns a node that has a free GPU, and the most GPUs to take from it.
NodeRule = Callable[[Observation, Need], tuple[Int[Array, ""], Int[Array, ""]]]
NextNode = Callable[[Need], tuple[Array, Array]]


def best_fit(free: Int[Array, " n"], gpus: Int[Array, ""]) -> Int[Array, " n"]:
    """Scores the nodes or racks: the fullest that can hold `gpus` wins, or else the emptiest."""
    return jnp.where(free >= gpus, 2**20 - free, free)


def pack(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Chooses the fullest node that can hold the rest of the job, or else the emptiest."""
    return first_best(need.free > 0, best_fit(need.free, need.gpus)), need.gpus


def emptiest(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Takes as many GPUs as possible from the node with the most free GPUs."""
    return first_best(need.free > 0, need.free), need.gpus


def least_loaded(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Takes one GPU from the node with the most free GPUs."""
    return emptiest(observation, need)[0], jnp.int32(1)


def spread(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Takes one GPU from the node where the job has the fewest. Ties go to the emptiest node."""
    return first_best(need.free > 0, -need.taken, need.free), jnp.int32(1)


def topology(observation: Observation, need: Need) -> tuple[Array, Array]:
    """Packs a job into one node, or else into few racks and blocks, on fast and idle links."""
    cluster, held = observation.cluster, need.taken > 0
    fits_alone = (need.free >= need.gpus) & ~held.any()
    scores = [fits_alone.astype(jnp.int32)]
    if len(cluster.gpu_types) > 1:
        scores += _type_scores(observation, need)
    if cluster.topology.upper_levels:
        by_level = functools.partial(_tree_scores, observation, need)
        scores += when(~fits_alone.any(), by_level, [0 * need.free] * len(jax.eval_shape(by_level)))
    elif cluster.num_racks > 1:
        by_rack = functools.partial(rack_scores, observation, need)
        scores.append(when(~fits_alone.any(), by_rack, jnp.zeros_like(need.free)))
    scores.append(best_fit(need.free, need.gpus))
    if (measured := cluster.topology.measured) is not None:
        scores.append(jnp.where(held[:, None], measured, jnp.inf).min(axis=0))
    return first_best(need.free > 0, *scores, *spare_bandwidths(observation)), need.gpus


def rack_scores(observation: Observation, need: Need) -> Int[Array, " nodes"]:
    """Scores each node's rack by best fit. One that the job is filling gets `AT_HOME` more."""
    cluster = observation.cluster
    offered, at_home = _offers(cluster, need, cluster.rack, cluster.num_racks)
    return best_fit(offered, need.gpus) + AT_HOME * at_home


def _tree_scores(observation: Observation, need: Need) -> list[Int[Array, " nodes"]]:
    """Stays near the job's nodes, or else in the lowest domain that holds it, by best fit."""
    cluster, links = observation.cluster, observation.cluster.topology
    levels = [_offers(cluster, need, own, len(links.capacity)) for own in links.link_above[1:]]
    flags = [at_home for _, at_home in levels] + [offered >= need.gpus for offered, _ in levels]
    nearness = functools.reduce(lambda score, flag: 2 * score + flag, flags, 0 * need.free)
    return [nearness, *(best_fit(offered, need.gpus) for offered, _ in levels[::-1])]


def _offers(
    cluster: Cluster, need: Need, domain: Int[Array, " nodes"], num_domains: int
) -> tuple[Int[Array, " nodes"], Bool[Array, " nodes"]]:
    """Gives the GPUs that each node's rack or block offers, and whether the job is filling it."""

    def by_domain(how: Reduction, gpus: Array) -> Array:
        return among_equals(how, gpus, domain, num_domains)

    # Count its empty nodes and one more. Using its other gaps would load more NICs.
    empty = need.free == cluster.has_gpu.sum(axis=1)
    offered = by_domain("add", empty * need.free) + by_domain("max", ~empty * need.free)
    at_home = (by_domain("max", need.taken) > 0) & (
        offered >= jnp.minimum(need.gpus, need.free.max())
    )
    return offered, at_home


def spare_bandwidths(observation: Observation) -> list[Float[Array, " nodes"]]:
    """Gives the bandwidth that a further job would get on each node's NIC, and each link above."""
    links = observation.cluster.topology
    spare = bandwidth_beside(observation.link_load, links.capacity)
    return [gather(spare, links.link_above[level]) for level in range(len(links.link_above))]


def _type_scores(observation: Observation, need: Need) -> list[Array]:
    """Prefers the fastest GPU type that can hold the job, since the slowest GPU sets its pace."""
    kind, num_types = observation.cluster.gpu_type, len(observation.cluster.gpu_types)
    free, taken = (among_equals("add", n, kind, num_types) for n in (need.free, need.taken))
    speed = gather(get_row(observation.gpu_speed, need.slot), kind)
    return [2 * (taken > 0) + (free >= need.gpus), speed]


PLACERS: dict[str, NodeRule] = {
    "pack": pack,
    "spread": spread,
    "emptiest": emptiest,
    "topology": topology,
    "least_loaded": least_loaded,
    "heavy_edge": emptiest,  # as in A-SRPT's paper; the default `mapper` does the rest
}


class NamedPlacer(Option):
    NAMES = tuple(PLACERS)

    def next_node(
        self, observation: Observation, need: Need, without: NodeRule | None = None
    ) -> tuple[Array, Array]:
        """Applies the chosen rule, which is known not to be `without`."""
        own = [pack if rule is without else rule for rule in PLACERS.values()]
        rules = list(dict.fromkeys(own))
        index = get_row(jnp.array([rules.index(rule) for rule in own]), jnp.int32(self.index))
        return switch(index, [functools.partial(rule, observation, need) for rule in rules])


def of_type(observation: Observation, need: Need, gpu_type: Int[Array, " slots"] | None) -> Need:
    """Hides the free GPUs of other types than the job's, for as long as it has any of its own."""
    if gpu_type is None:
        return need
    free = need.free * (observation.cluster.gpu_type == get_row(gpu_type, need.slot))
    return need.replace(free=jnp.where(free.any(), free, need.free))


class ModelPlacer(PyTreeNode):
    """A placer with parameters of its own, such as a model of speeds or a neural network."""

    # Whether `for_job` works out all a job's nodes, and so must be shown only its type of GPU.
    plans_whole_job: ClassVar[bool] = False

    def imposed(self, observation: Observation, resizes: bool) -> tuple[Observation, "ModelPlacer"]:
        """Adds its own limits to the jobs' requests, and gives the placer that relies on those."""
        return observation, self

    def for_decision(self, observation: Observation, gpus: Int[Array, " slots"]) -> "ModelPlacer":
        """Gives the placer for these GPU counts, with whatever all its jobs share worked out."""
        return self

    def remember(self, memory: Any, gpu_job: Int[Array, "nodes bays"]) -> Any:
        """Adds the jobs on these GPUs to its memory, which is None before the first."""
        return None

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        """Returns the rule that chooses one job's nodes. It is called once, before the first."""
        raise NotImplementedError


class Following(ModelPlacer):
    """Takes first the nodes that a job has in an allocation which may break its limits."""

    wish: Int[Array, "nodes bays"]

    def for_job(self, observation: Observation, start: Need) -> NextNode:
        wished = jnp.sum(self.wish == start.slot, axis=1, dtype=jnp.int32)

        def next_node(need: Need) -> tuple[Array, Array]:
            scores = (jnp.minimum(wished, need.free), best_fit(need.free, need.gpus))
            return first_best(need.free > 0, *scores), need.gpus

        return next_node


class PartialPlacer(ModelPlacer):
    """A placer that knows of interference, and leaves the jobs that have none to a plain placer."""

    plain: NamedPlacer | ModelPlacer
    # The jobs to try to move in each decision, if that is more than the policy's `migrations`.
    moves: Int[Array, ""] | None = struct.field(default=None, kw_only=True)

    def for_decision(self, observation: Observation, gpus: Int[Array, " slots"]) -> ModelPlacer:
        if isinstance(self.plain, ModelPlacer):
            return self.replace(plain=self.plain.for_decision(observation, gpus))
        return self

    def remember(self, memory: Any, gpu_job: Int[Array, "nodes bays"]) -> Any:
        return self.plain.remember(memory, gpu_job) if isinstance(self.plain, ModelPlacer) else None

    def applies(self, observation: Observation, start: Need) -> Bool[Array, ""]:
        """Says whether this placer, and not the plain one, chooses the job's nodes."""
        raise NotImplementedError

    def slowdowns(
        self, observation: Observation, gpu_job: Int[Array, "nodes bays"]
    ) -> Float[Array, " slots"]:
        """Predicts the factor by which its neighbours stretch each job's time."""
        raise NotImplementedError
