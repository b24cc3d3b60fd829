"""The highest speed that any policy can give a job, for each GPU count and GPU type."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ..backend.rows import get_row
from ..cluster.cluster import NIC_LEVEL
from ..errors import InputError
from ..sim.effects.base import Effect, Interference, Shifting
from ..sim.effects.failures import Checkpoints
from ..sim.interface import Policy
from ..sim.job_models import Hybrids, ParameterServers, Pipelines, Ring
from ..sim.state import World
from ..workload.jobs import Request
from ..workload.pipeline import Pipeline
from ..workload.profile import Profile
from ..workload.servers import MAX_SERVERS, ServerProfile, speed_terms, weighted
from ..workload.step_time import OwnProfile

_ONLY_SLOWING = (Effect, Interference, Shifting, Checkpoints)
_BATCH_RANGES = 1024
_SLACK = 1e-6  # lets a count that the engine rounds up in float32 fall on either side

# Takes one job and one GPU count. The result has one entry if the GPU type makes no difference.
TopSpeed = Callable[[World, Request, Any, Int[Array, ""]], Float[Array, " pools"]]


def _ring(world: World, request: Request, profile: Profile, gpus: Array) -> Array:
    """No placement beats the ideal one, but a policy may give any job any batch of its model."""
    cluster = world.cluster
    nodes, bandwidth = cluster.best_case(gpus)

    def least_run_time(gpu_speed: Array) -> Array:
        step = profile.step(request.batch_size, gpus, nodes, gpu_speed)
        as_requested = profile.steps(request.batch_size) * step.seconds(bandwidth)
        return jnp.minimum(as_requested, _at_any_batch(profile, gpus, nodes, bandwidth, gpu_speed))

    by_type = profile.gpu_speed if world.physics.network else profile.gpu_speed.max(keepdims=True)
    ideal = profile.ideal_run_time(cluster, request.batch_size, request.gpus)
    return ideal / jax.vmap(least_run_time)(by_type)


def _at_any_batch(
    profile: Profile, gpus: Array, nodes: Array, bandwidth: Array, gpu_speed: Array
) -> Float[Array, ""]:
    """Bounds the run time from below, over ranges of local batches that cover all legal ones.

    In each range it takes the fewest steps and the shortest step. Most ranges hold one number.
    """
    first = jnp.ceil(profile.min_batch / gpus * (1 - _SLACK))
    last = jnp.maximum(jnp.ceil(profile.max_batch / gpus), first)
    inner = jnp.floor(first * (last / first) ** jnp.linspace(0, 1, _BATCH_RANGES)[:-1])
    high = jnp.append(jnp.clip(inner, first, last), last)
    low = jnp.minimum(jnp.append(first, high[:-1] + 1), high)

    fewest = jnp.ceil(low / profile.max_local_batch * (1 - _SLACK))  # micro-batches
    most = jnp.ceil(high / profile.max_local_batch)
    per_sample = profile.compute_per_sample * jnp.where(gpus > 1, 1, profile.solo_factor)
    compute = (fewest * profile.compute_fixed + per_sample * low) / gpu_speed
    step = profile.step(low * gpus, gpus, nodes, gpu_speed)

    def seconds(samples: Array) -> Array:
        overlapped = (profile.compute_fixed + per_sample * samples) / gpu_speed
        parts = step.replace(overlapped_compute=overlapped, serial_compute=compute - overlapped)
        return parts.seconds(bandwidth)

    # With the total compute fixed, a step's time is monotonic in its last micro-batch.
    largest = jnp.ceil(jnp.minimum(high / fewest, profile.max_local_batch))
    shortest = jnp.minimum(seconds(low / most), seconds(largest))
    return jnp.min(profile.steps(jnp.minimum(high * gpus, profile.max_batch)) * shortest)


def _servers(world: World, request: Request, profile: ServerProfile, gpus: Array) -> Array:
    """Takes the best number of servers, each beside as many workers as a node can hold."""
    assert request.servers is not None
    cluster, synchronous = world.cluster, request.servers.synchronous
    terms = speed_terms(gpus, jnp.arange(1, MAX_SERVERS + 1), synchronous)
    seconds = weighted(profile.costs, terms)
    if world.physics.network:
        imbalance = jnp.minimum(profile.default_imbalance, profile.balanced_imbalance)
        remote_share = jnp.maximum(1 - cluster.node_size / gpus, 0)
        seconds = profile.step(terms, imbalance, remote_share).seconds(cluster.best_case(gpus)[1])
    ideal = weighted(profile.costs, speed_terms(request.gpus, request.servers.count, synchronous))
    return ideal / seconds.min(keepdims=True)


def _pipeline(world: World, request: Request, profile: Pipeline, gpus: Array) -> Array:
    """Gives each stage the best node that it could have, whatever that leaves for the others."""
    if not world.physics.network:
        return jnp.ones(1)
    links, stage, bays = world.cluster.topology, profile.stages, world.cluster.has_gpu.shape[1]
    here = jnp.arange(1, bays + 1)[:, None]
    # A stage's time is linear in its neighbours on the node, so none or all of them is best.
    before = jnp.minimum(stage.before, bays - here) * jnp.arange(2)[:, None, None]
    after = jnp.minimum(stage.after, bays - here) * jnp.arange(2)[:, None, None, None]
    inside, outside = stage.exchange(before, here, after)
    seconds = stage.compute + inside / links.inside_node.max() + outside / links.widest(NIC_LEVEL)
    by_stage = jnp.where(here <= stage.replicas, seconds, jnp.inf).min(axis=(0, 1, 2))
    return profile.best_seconds / jnp.where(stage.replicas > 0, by_stage, 0).max(keepdims=True)


# By exact type, since a subclass may time its steps in another way.
_TOP_SPEEDS: dict[type, TopSpeed] = {
    Ring: _ring,
    ParameterServers: _servers,
    Pipelines: _pipeline,
    Hybrids: _pipeline,
}


def check_provable(world: World, policies: Mapping[str, Policy]) -> None:
    """Refuses a world in which nothing is known to limit a job's speed."""
    causes = [
        f"the effect {name} has a speed_factor, which may speed jobs up"
        for name, effect in world.effects.items()
        if type(effect).speed_factor not in [kind.speed_factor for kind in _ONLY_SLOWING]
    ]
    causes += [
        f"the policy {name} may put two jobs on one GPU, which then does more than one's work"
        for name, policy in policies.items()
        if world.pairing is not None and policy.services().pairs
    ]
    if world.packer is not None and world.packer.has_small_jobs:
        causes.append("some jobs take a share of a GPU or none, and the bound counts whole GPUs")
    if world.physics.kill_at_limit:
        causes.append("under physics.kill_at_limit, a job may end before its work is done")
    if isinstance(world.profiles, OwnProfile):
        causes.append("under workload.step_time, any placement or batch size may be the fastest")
    if type(world.job_model) not in _TOP_SPEEDS or world.stand_in is not None:
        causes.append(f"no top speed is known for the job model {type(world.job_model).__name__}")
    if causes:
        raise InputError(f"no lower bound can be proved, because {causes[0]}; set bound=false")


def top_speeds(
    world: World, request: Request, gpus: Int[Array, " rows"]
) -> Float[Array, "rows pools"]:
    """Gives the top speed of each row's job on that many GPUs, in each pool of equal GPUs.

    A job that mixes GPU types is no faster than it would be on any one of them.
    """

    def of_row(request: Request, gpus: Array) -> Array:
        profile = get_row(world.profiles, request.model)
        return _TOP_SPEEDS[type(world.job_model)](world, request, profile, gpus)

    return jax.vmap(of_row)(request, gpus)
