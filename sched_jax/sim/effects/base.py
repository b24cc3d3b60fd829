"""Effects: what happens to a cluster apart from its jobs' arrivals and its policy's decisions."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from ...backend.lanes import select
from ...backend.pytree import PyTreeNode
from ...backend.rows import gather
from ...backend.segments import segment_reduce
from ...backend.split import Split
from ...cluster.cluster import Cluster
from ..interface import Observation


class Effect(PyTreeNode):
    """The base class of something that happens to a cluster, such as a failure or a slowdown.

    Define only the methods that you need, since the others cost nothing, and pass an instance as
    `make_scenario(effects={"name": effect})`. Its fields are traced. Each method is a pure JAX
    function of the effect's `memory` and of `seen`, which is the true `Observation` of the whole
    cluster, whatever the policy may know. Every policy meets the same random keys.
    """

    # If True, the policy decides only at this effect's events. They do not wake an empty cluster.
    paces_decisions: ClassVar[bool] = False

    def init(self, seen: Observation, key: PRNGKeyArray) -> Any:
        """Gives the first memory, which is any pytree of arrays and is resized like a policy's."""
        return ()

    def next_event(self, memory: Any, seen: Observation) -> ArrayLike | tuple[Array, Array]:
        """Gives the time of the next event, in seconds from the first submission, or infinity.

        For more digits than a float32 has, give a pair of numbers that add up to the time.
        """
        return math.inf

    def on_event(self, memory: Any, seen: Observation, key: PRNGKeyArray) -> Any:
        """Gives the memory after the event that is due, from which `next_event` names the next."""
        return memory

    def available(self, memory: Any, seen: Observation) -> Bool[Array, " nodes *bays"] | None:
        """Marks the nodes, or the single GPUs, that can be used. It is asked after every step.

        A job that loses a GPU or a parameter server is preempted. It keeps its progress, unless
        an `on_stop` takes some away.
        """
        return None

    def on_stop(
        self, memory: Any, seen: Observation, stopped: Bool[Array, " slots"], planned: bool
    ) -> tuple[Any, Float[Array, " slots"]]:
        """Gives the memory, and the seconds of work that each job loses, when some are preempted.

        `seen` is from just before. `planned` says whether the policy took the jobs' GPUs, rather
        than an effect. It is asked even if no job has `stopped`.
        """
        return memory, jnp.zeros(seen.num_slots)

    def speed_factor(self, memory: Any, seen: Observation) -> Float[Array, "#slots"] | None:
        """Gives a factor of 0 or more on each job's speed.

        It is asked whenever the allocation changes, and after each of this effect's events.
        """
        return None

    def accrue(self, memory: Any, seen: Observation, seconds: Float[Array, ""]) -> Any:
        """Gives the memory after the cluster has been as in `seen` for this many seconds."""
        return memory

    def metrics(self, memory: Any) -> Mapping[str, ArrayLike]:
        """Gives numbers by name at the end of a replica, which become columns of the results."""
        return {}


class Rounds(Effect):
    """Lets the policy decide only at the multiples of `length`. Its memory is the next of them."""

    length: float
    paces_decisions: ClassVar[bool] = True

    def init(self, seen: Observation, key: PRNGKeyArray) -> Split:
        return Split.of(0.0)

    def next_event(self, memory: Split, seen: Observation) -> tuple[Array, Array]:
        return memory.high, memory.low

    def on_event(self, memory: Split, seen: Observation, key: PRNGKeyArray) -> Split:
        # Skips the rounds that passed on an empty cluster, but none that rounding may have hidden.
        surely_passed = seen.now * (1 - 2**-22) - memory.high
        return memory.plus(jnp.maximum(surely_passed // self.length, 1) * self.length)


class Interference(Effect):
    """Slows the jobs that share a node."""

    excess: Float[Array, "models models"]  # speed alone over speed beside another model, less 1
    strength: float

    def speed_factor(self, memory: Any, seen: Observation) -> Float[Array, " slots"]:
        second = None if seen.pairs is None else seen.pairs.gpu_partner
        crowded = crowding(self.excess, seen.cluster, seen.gpu_job, seen.request.model, second)
        return 1 / (1 + self.strength * crowded)


class Shifting(Effect):
    """Is one interference up to the time `at`, and another afterwards."""

    before: Interference
    after: Interference
    at: float

    def init(self, seen: Observation, key: PRNGKeyArray) -> Bool[Array, ""]:
        return jnp.array(False)

    def next_event(self, memory: Array, seen: Observation) -> Float[Array, ""]:
        return jnp.where(memory, jnp.inf, self.at)

    def on_event(self, memory: Array, seen: Observation, key: PRNGKeyArray) -> Bool[Array, ""]:
        return jnp.array(True)

    def speed_factor(self, memory: Array, seen: Observation) -> Float[Array, " slots"]:
        return select(memory, self.after, self.before).speed_factor((), seen)


def crowding(
    excess: Float[Array, "types types"],
    cluster: Cluster,
    gpu_job: Int[Array, "nodes bays"],
    job_type: Int[Array, " slots"],
    gpu_partner: Int[Array, "nodes bays"] | None = None,
) -> Float[Array, " slots"]:
    """On each job's worst node, `excess[its type, theirs]` summed over its neighbours' shares.

    A job's partner is no neighbour of it, and each job of another pair counts for half its GPUs.
    """
    if gpu_partner is not None:
        return _crowding_of_pairs(excess, cluster, jnp.stack([gpu_job, gpu_partner]), job_type)
    kind = gather(job_type, gpu_job)
    pairs = gather(excess.ravel(), kind[:, :, None] * len(excess) + kind[:, None, :])
    is_neighbour = (gpu_job[:, None, :] >= 0) & (gpu_job[:, None, :] != gpu_job[:, :, None])
    size = jnp.maximum(cluster.has_gpu.sum(axis=1, keepdims=True), 1)
    by_gpu = jnp.where(is_neighbour, pairs, 0).sum(axis=2) / size
    return segment_reduce("max", by_gpu.ravel(), gpu_job.ravel(), len(job_type))


def _crowding_of_pairs(
    excess: Float[Array, "types types"],
    cluster: Cluster,
    holder: Int[Array, "2 nodes bays"],
    job_type: Int[Array, " slots"],
) -> Float[Array, " slots"]:
    first, kind = holder[0], gather(job_type, holder)
    second_kind = jnp.where(holder[1] >= 0, kind[1], kind[0])
    row = kind[..., None] * len(excess)
    both = sum(gather(excess.ravel(), row + own[:, None, :]) for own in (kind[0], second_kind))
    is_neighbour = (first[:, None, :] >= 0) & (first[:, None, :] != holder[..., None])
    is_neighbour &= holder[1][:, None, :] != holder[..., None]
    size = jnp.maximum(cluster.has_gpu.sum(axis=1, keepdims=True), 1)
    by_gpu = jnp.where(is_neighbour, both / 2, 0).sum(axis=3) / size
    return segment_reduce("max", by_gpu.ravel(), holder.ravel(), len(job_type))
