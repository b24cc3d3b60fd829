"""The six placers of Weng et al. (ATC 2023), by the rules of their simulator of Kubernetes.

As there, a node's score is cut to a whole number, and ties go by one random order of the nodes.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ..backend.lanes import when
from ..backend.rows import gather, get_row
from ..backend.segments import segment_reduce
from ..sim.interface import Observation
from ..sim.occupancy import Spare
from ..workload.resources import MILLI, TypicalJobs, capacities
from .own import Placer
from .placers import Need

_ROUNDING = 1e-4  # so that float32 puts no whole score just below itself


def _uniform(count: int, *words: Array | int) -> Float[Array, " count"]:
    """Hashes each index with some numbers, to 16 bits. No entry depends on the count."""
    bits = jnp.arange(count, dtype=jnp.uint32)
    for word in (*words, 0):
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + jnp.asarray(word, jnp.uint32)
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return (bits >> 16).astype(jnp.float32) / 2**16


class Scoring(Placer):
    """Gives a node up to 100 points. If no node holds all of a job, it takes the emptiest."""

    seed: int = 0  # of the order in which ties go

    def points(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        raise NotImplementedError

    def score(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        points = jnp.floor(jnp.maximum(self.points(observation, need), 0) + _ROUNDING)
        points = jnp.where(need.free >= need.gpus, points, need.free - need.gpus)
        return points + _uniform(len(points), self.seed)


def _scaled(observation: Observation, need: Need) -> tuple[Array, Array, Array, Array]:
    """Gives each node's free CPUs and GPUs, and the job's, as shares of the largest node's."""
    cpus, gpus = capacities(observation.cluster)[0].max(), MILLI * observation.cluster.node_size
    return (
        need.spare.cpu_milli / cpus,
        need.spare.gpu_milli.sum(axis=1) / gpus,
        need.gpus * need.asks.cpu_milli / cpus,
        need.gpus * need.asks.gpu_milli / gpus,
    )


class RandomFit(Scoring):
    """Takes any node that fits, and any of its GPUs."""

    def _luck(self, observation: Observation, need: Need, count: int, stream: int) -> Array:
        job, now = get_row(observation.arrival_rank, need.slot), observation.now.view(jnp.uint32)
        return _uniform(count, self.seed, job, now, stream)

    def points(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        return 2**16 * self._luck(observation, need, len(need.free), 0)

    def score_gpus(self, observation: Observation, need: Need, node: Array) -> Array:
        return self._luck(observation, need, need.gpu_job.shape[1], 1)


class DotProduct(Scoring):
    """Prefers the node whose free CPUs and GPUs have the least product with the job's."""

    def points(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        cpus, gpus, own_cpus, own_gpus = _scaled(observation, need)
        return 100 * (1 - (cpus * own_cpus + gpus * own_gpus) / 2)


class BestFit(Scoring):
    """Prefers the node that is left with the fewest CPUs and GPUs."""

    def points(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        cpus, gpus, own_cpus, own_gpus = _scaled(observation, need)
        return 100 * (1 - (cpus - own_cpus + gpus - own_gpus) / 2)


class GpuClustering(Scoring):
    """Keeps shares with shares, and jobs of whole GPUs with those of the same request."""

    def points(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        kind = get_row(observation.request.gpus, need.slot) * ~need.asks.is_small
        is_held = need.gpu_job >= 0
        is_used = is_held | (observation.cluster.has_gpu & (need.spare.gpu_milli < MILLI))
        is_alike = jnp.where(is_held, gather(observation.request.gpus, need.gpu_job), 0) == kind
        has_own, has_others = ((is_used & own).any(axis=1) for own in (is_alike, ~is_alike))
        bonus = jnp.where(has_own, 75, 25) - 25 * has_others
        return (25 * (1 - _scaled(observation, need)[1]) + bonus) * (need.asks.gpu_milli > 0)


class GpuPacking(Scoring):
    """Prefers a GPU that is shared already, then a node in use, and then the smallest idle node."""

    def points(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        spare, size = need.spare.gpu_milli, observation.cluster.has_gpu.sum(axis=1)
        fullest = jnp.where(spare >= need.asks.gpu_milli, spare, MILLI).min(axis=1)
        unshared = jnp.where(spare.sum(axis=1) < MILLI * size, 50 - need.gpus, 33 - size)
        return jnp.where(fullest < MILLI, 100 - fullest / 100, unshared) * (need.asks.gpu_milli > 0)


class Fgd(Scoring):
    """Fragmentation gradient descent: leaves the most GPU that the workload's typical jobs can use.

    Those are `observation.packing.typical`. Without it, they are the jobs that are present.
    """

    def points(self, observation: Observation, need: Need) -> Float[Array, " nodes"]:
        return self._points(observation, need, jnp.arange(len(need.free)), need.spare).max(axis=0)

    def score_gpus(self, observation: Observation, need: Need, node: Array) -> Array:
        spare = jax.tree.map(lambda by_node: get_row(by_node, node)[None], need.spare)
        points = self._points(observation, need, node[None], spare)[:, 0]
        return jnp.floor(points + _ROUNDING)

    def _points(
        self, observation: Observation, need: Need, nodes: Array, spare: Spare
    ) -> Float[Array, "bays some"]:
        """Scores each GPU of some nodes by the fragments that the job would remove there."""
        typical, sets, asks = _typical(observation), observation.cluster.node_sets, need.asks
        free, cpus_left = spare.gpu_milli.T, spare.cpu_milli - need.gpus * asks.cpu_milli

        def fall_in_fragments(before: Array) -> Array:
            """`before` has what is free on each GPU that the job might take."""
            after = before - asks.gpu_milli

            def add_shape(row: Array, total: Array) -> Array:
                shape = get_row(typical, row)
                allowed = True if sets is None else gather(get_row(sets, shape.node_set), nodes)
                holds = [own >= shape.gpu_milli for own in free]
                count = sum(jnp.int32(own) for own in holds)
                room = sum(own * gpu for own, gpu in zip(holds, free, strict=True))
                did, does = before >= shape.gpu_milli, after >= shape.gpu_milli
                lost = shape.usable(room, count, spare.cpu_milli, allowed) - shape.usable(
                    room - need.gpus * (did * before - does * after),
                    count - need.gpus * (did & ~does),
                    cpus_left,
                    allowed,
                )
                return total + shape.weight * (need.gpus * asks.gpu_milli - lost)

            shapes = jnp.where(typical.weight > 0, jnp.arange(len(typical.weight)) + 1, 0).max()
            fall = lax.fori_loop(0, shapes, add_shape, jnp.zeros(before.shape, jnp.float32))
            return jnp.broadcast_to(100 * jax.nn.sigmoid(fall / MILLI), free.shape)

        # All idle GPUs of a node are alike, so only a share needs a score for each.
        is_share, unused = asks.is_small & (asks.gpu_milli > 0), jnp.zeros(free.shape, jnp.float32)
        points = when(is_share, lambda: fall_in_fragments(free), unused)
        points = when(~is_share, lambda: fall_in_fragments(jnp.full_like(free[:1], MILLI)), points)
        return jnp.where(free >= asks.gpu_milli, points, 0)


def _typical(observation: Observation) -> TypicalJobs:
    if observation.packing is not None:
        return observation.packing.typical
    sizes: Int[Array, " bays"] = jnp.arange(1, observation.gpu_job.shape[1] + 1)
    on_a_node = jnp.minimum(observation.request.gpus, observation.cluster.node_size)
    jobs = segment_reduce("add", jnp.int32(observation.present), on_a_node - 1, len(sizes))
    none = jnp.zeros_like(sizes)
    return TypicalJobs(sizes, none + MILLI, none, none, jobs / jnp.maximum(jobs.sum(), 1))


SCORING_PLACERS: dict[str, type[Scoring]] = {
    "random": RandomFit,
    "dot_product": DotProduct,
    "gpu_clustering": GpuClustering,
    "gpu_packing": GpuPacking,
    "best_fit": BestFit,
    "fgd": Fgd,
}
