"""Predicts how fast jobs would run in a placement, from what a policy can observe.

A job's time for a second of work is its compute plus its all-reduce. Its slowest GPU stretches the
first, and its narrowest and busiest link the second. Every job is taken to be a ring, and jobs that
share a node are taken not to interfere.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..ops.pytree import PyTreeNode
from ..ops.rows import gather
from ..sim.interface import Observation
from ..sim.network import trace_rings

_MOST_SENDING = 0.9  # of an ideally placed job's time; estimates of its speed could imply more


class Pace(PyTreeNode):
    """What a second of a job's work takes, at some GPU count."""

    compute: Float[Array, "*jobs"]  # seconds on its fastest GPU type
    edge_bytes: Float[Array, "*jobs"]  # over each edge of its ring

    def seconds(self, slowness: Array | float, bandwidth: Array) -> Array:
        return self.compute * slowness + self.edge_bytes / bandwidth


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
    sending: Float[Array, " slots"]  # bytes a second over each edge of its ring, if it were alone


def forecast(
    observation: Observation, gpu_job: Int[Array, "nodes bays"], gpus: Int[Array, " slots"]
) -> Forecast:
    """Predicts the time of each job that has its `gpus` in this allocation."""
    cluster = observation.cluster
    pace = pace_of(observation, jnp.arange(observation.num_slots), gpus)
    rings = trace_rings(cluster, gpu_job, observation.num_slots)
    slowness: Array | float = 1.0
    if len(cluster.gpu_types) > 1:
        cell = rings.job * len(cluster.gpu_types) + jnp.repeat(cluster.gpu_type, gpu_job.shape[1])
        slowness = -rings.least(-gather(slowness_by_type(observation).ravel(), cell))
    alone = rings.bottleneck(rings.capacity)
    rate = pace.edge_bytes / pace.seconds(slowness, alone)
    load, own = rings.load(gather(rate, rings.job) / rings.capacity)
    shared = rings.bottleneck(rings.capacity / (1 + gather(load, rings.link) - own))
    ideal = pace.seconds(1.0, cluster.best_case(jnp.maximum(gpus, 1))[1])
    return Forecast(pace.seconds(slowness, shared), ideal, load, rate)
