"""Predicts how fast jobs would run in a placement, from what a policy can observe.

A job's time for a second of work is its compute plus its all-reduce. Its slowest GPU stretches the
first, and the links that it shares the second, by the engine's own rule. Every job is taken to be a
ring, and jobs that share a node are taken not to interfere.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import gather
from ..cluster.cluster import Cluster
from ..sim.interface import Observation
from ..sim.rings import Edge, Rings, trace_rings
from ..sim.sharing import share_links

_MOST_SENDING = 0.9  # of an ideally placed job's time; estimates of its speed could imply more


class Pace(PyTreeNode):
    """What a second of a job's work takes, at some GPU count."""

    compute: Float[Array, "*jobs"]  # seconds on its fastest GPU type
    edge_bytes: Float[Array, "*jobs"]  # over each edge of its ring

    def seconds(self, slowness: Array | float, bandwidth: Array) -> Array:
        return self.compute * slowness + self.edge_bytes / bandwidth


class _Step(PyTreeNode):
    """A second of work on the GPUs that a job has, in the form that `share_links` times."""

    compute: Float[Array, " slots"]
    edge_bytes: Float[Array, " slots"]

    def seconds(self, bandwidth: Float[Array, " slots"]) -> Float[Array, " slots"]:
        return self.compute + self.edge_bytes / bandwidth


def pace_of(
    observation: Observation, slot: Int[Array, "*#jobs"], gpus: Int[Array, "*jobs"]
) -> Pace:
    """Splits the time of an ideally placed job into compute and traffic."""
    fewest, traffic = gather((observation.request.min_gpus, observation.traffic), slot)
    num_sizes, workers = observation.scaling.shape[1], jnp.maximum(gpus, 1)
    cell = slot * num_sizes + jnp.clip(gpus - fewest, 0, num_sizes - 1)
    ideal = 1 / gather(observation.scaling.ravel(), cell)
    _, bandwidth = observation.cluster.best_case(workers)
    sending = jnp.minimum(2 * (1 - 1 / workers) * traffic / bandwidth, _MOST_SENDING * ideal)
    return Pace(ideal - sending, sending * bandwidth)


def slowness_by_type(observation: Observation) -> Float[Array, "slots types"]:
    return observation.gpu_speed.max(axis=1, keepdims=True) / observation.gpu_speed


class Forecast(PyTreeNode):
    seconds: Float[Array, " slots"]  # for a second of work; it means nothing without GPUs
    ideal: Float[Array, " slots"]  # the same if the job were alone and ideally linked
    link_load: Float[Array, " links"]  # the share of its capacity that its jobs would use alone


class Traffic(PyTreeNode):
    link_load: Float[Array, " links"]  # as in a `Forecast`
    sending: Float[Array, " slots"]  # bytes a second over each edge of its ring, if it were alone


class Demands(PyTreeNode):
    """What the jobs need at their GPU counts, wherever they are placed."""

    cluster: Cluster
    pace: Pace
    slowness: Float[Array, "slots types"]
    ideal: Float[Array, " slots"]

    @staticmethod
    def of(observation: Observation, gpus: Int[Array, " slots"]) -> "Demands":
        cluster, pace = observation.cluster, pace_of(observation, jnp.arange(len(gpus)), gpus)
        ideal = pace.seconds(1.0, cluster.best_case(jnp.maximum(gpus, 1))[1])
        return Demands(cluster, pace, slowness_by_type(observation), ideal)

    def _alone(self, gpu_job: Int[Array, "nodes bays"]) -> tuple[Rings, _Step, Array, Array]:
        """Gives the rings and the steps, and each job's bandwidth and rate of sending if alone."""
        rings = trace_rings(self.cluster, gpu_job, len(self.ideal))
        is_mixed = len(self.cluster.gpu_types) > 1

        def limits(edge: Edge) -> tuple[Array, Array | None]:
            negated = -edge.on_its_type(self.slowness) if is_mixed else None
            return edge.bandwidth(edge.capacity), negated

        alone, negated = rings.least(limits)
        step = _Step(self.pace.compute * (1 if negated is None else -negated), self.pace.edge_bytes)
        return rings, step, alone, step.edge_bytes / step.seconds(alone)

    def traffic(self, gpu_job: Int[Array, "nodes bays"]) -> Traffic:
        rings, _, _, rate = self._alone(gpu_job)
        return Traffic(rings.load(lambda edge: edge.of_job(rate) / edge.capacity), rate)

    def forecast(self, gpu_job: Int[Array, "nodes bays"]) -> Forecast:
        """Predicts the time of each job that has its GPUs in this allocation."""
        rings, step, alone, _ = self._alone(gpu_job)
        shared = share_links(rings, step, alone)
        return Forecast(shared.seconds, self.ideal, shared.load)


def forecast(
    observation: Observation, gpu_job: Int[Array, "nodes bays"], gpus: Int[Array, " slots"]
) -> Forecast:
    return Demands.of(observation, gpus).forecast(gpu_job)
