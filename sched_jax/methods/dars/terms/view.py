"""What the network sees of an observation. Jobs are in order of work left, least first."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ....backend.pytree import PyTreeNode
from ....backend.rows import gather, get_row, set_row
from ....backend.segments import running_sums, segment_reduce
from ....cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ....learn.nets.sets import Members, times
from ....policies.knapsack import work_left
from ....policies.queue import Queue
from ....sim.interface import Observation

JOB_FEATURES = 40
NODE_FEATURES = 5
GOAL_FEATURES = 3
_FEWEST_JOBS, _SPARE_JOBS = 64, 16


class View(PyTreeNode):
    members: Members
    goal: Float[Array, " goal"]  # one, whether utility is the objective, the bandwidth weight
    jobs: Float[Array, "jobs features"]
    held: Float[Array, "jobs nodes"]  # the share of each node
    type_speed: Float[Array, "jobs types"]
    nodes: Float[Array, "features nodes"]
    node_type: Int[Array, " nodes"]
    smoothing: Float[Array, "nodes nodes"]  # a column averages over the nodes close to one
    is_real: Bool[Array, " nodes"] | None = None  # as in a padded `Cluster`


class Standing(PyTreeNode):
    """What the projection needs to know of each job, beyond the observation."""

    gpu_type: Int[Array, "*jobs"]
    room: Float[Array, "*jobs types"]  # the most GPUs close together that no other job holds
    can_tidy: Bool[Array, "*jobs"]  # it is scattered, and there is room to gather it
    chatter: Float[Array, "*jobs"]  # the share of a NIC that it fills for each GPU's worth of work


def closeness_of(cluster: Cluster) -> Float[Array, "nodes nodes"]:
    """Gives the bandwidth between nodes when all send at once, scaled from 0 to 1.

    An idle uplink is as wide as a NIC, so the plain matrix would not show the racks.
    """
    topology, links = cluster.topology, cluster.topology.link_above
    below = segment_reduce(
        "add", jnp.ones_like(links).ravel(), links.ravel(), len(topology.capacity)
    )
    shared = topology.replace(capacity=topology.capacity / jnp.maximum(below, 1)).bandwidth
    apart = ~jnp.eye(len(shared), dtype=bool)
    if cluster.is_real is not None:
        apart &= cluster.is_real & cluster.is_real[:, None]
    least, most = jnp.where(apart, shared, jnp.inf).min(), jnp.where(apart, shared, 0).max()
    return jnp.where(apart & (most > least), (shared - least) / (most - least), 1)


def without_padding(
    cluster: Cluster, closeness: Float[Array, "nodes nodes"]
) -> Float[Array, "nodes nodes"]:
    """Makes the nodes that pad a cluster close only to each other."""
    if cluster.is_real is None:
        return closeness
    return jnp.where(cluster.is_real == cluster.is_real[:, None], closeness, 0)


def room_near(
    free: Int[Array, " nodes"], size: Int[Array, " nodes"], closeness: Float[Array, "nodes nodes"]
) -> Float[Array, " nodes"]:
    """Counts the free GPUs of each node and of the empty nodes close to it."""
    empty = free == size
    return times(jnp.float32(empty * free), jnp.round(closeness)) + ~empty * free


def candidates(queue: Queue, seen: Observation) -> Queue:
    """Cuts a long queue short a little past the jobs that could fill the cluster."""
    order = queue.order[: max(seen.cluster.has_gpu.size + _SPARE_JOBS, _FEWEST_JOBS)]
    is_listed = jnp.arange(len(order)) < queue.length
    needed = running_sums(gather(seen.request.min_gpus, order) * is_listed)
    most = jnp.maximum(jnp.sum(needed <= seen.cluster.num_gpus) + _SPARE_JOBS, _FEWEST_JOBS)
    return queue.replace(order=order, length=jnp.minimum(queue.length, most))


def describe(
    seen: Observation,
    queue: Queue,
    closeness: Float[Array, "nodes nodes"],
    goal: Float[Array, " goal"],
) -> tuple[View, Standing]:
    cluster, free, work = seen.cluster, seen.free_gpus, work_left(seen)
    size, bays = cluster.has_gpu.sum(axis=1, dtype=jnp.int32), cluster.node_size
    links = cluster.topology.link_above
    nic = cluster.topology.widest(NIC_LEVEL)
    of_type = cluster.gpu_type == jnp.arange(len(cluster.gpu_types))[:, None]
    free_share = free.sum() / cluster.num_gpus

    def add_work(position: Array, sums: Array) -> Array:
        before = jnp.where(position > 0, get_row(sums, position - 1), 0)
        return set_row(sums, position, before + get_row(work, get_row(queue.order, position)))

    soonest = jnp.where(seen.gpus > 0, seen.remaining / jnp.maximum(seen.speed, 0.1), 1e5).min()
    members = Members(queue.length)
    ahead = lax.fori_loop(0, queue.length, add_work, jnp.zeros(len(queue.order)))

    def describe_job(position: Array, slot: Array) -> tuple[Array, Array, Array, Standing]:
        request, scaling, gpu_speed = get_row((seen.request, seen.scaling, seen.gpu_speed), slot)
        gpus, speed, age, remaining, progress, pause_left = get_row(
            (seen.gpus, seen.speed, seen.age, seen.remaining, seen.progress, seen.pause_left), slot
        )
        held = jnp.sum(seen.gpu_job == slot, axis=1, dtype=jnp.int32)
        running, per_gpu = gpus > 0, scaling[0] / request.min_gpus
        type_speed = gpu_speed / gpu_speed.max()
        gpu_type = jnp.where(held > 0, cluster.gpu_type, 0).max()
        room = jnp.where(of_type, room_near(free + held, size, closeness), 0).max(axis=1)
        is_split = times(jnp.float32(held), jnp.round(closeness)).max() < gpus
        spare_nodes = (held > 0).sum() - get_row(cluster.fewest_nodes, gpus)
        can_tidy = (is_split | (spare_nodes > 0)) & (gpus <= get_row(room, gpu_type))
        chatter = 2 * get_row(seen.traffic, slot) * per_gpu / nic

        sizes = jnp.array([gpus, bays, 2 * bays, 4 * bays, request.max_gpus])
        sizes = jnp.clip(sizes, request.min_gpus, request.max_gpus)
        speeds = gather(scaling, sizes - request.min_gpus)
        efficiency = speeds / (sizes * per_gpu)
        expected = speeds[0] * get_row(type_speed, gpu_type)
        time_left = remaining / jnp.where(running, expected, 1)
        beside = jnp.clip(position + jnp.arange(-1, 2), 0, queue.length - 1)
        before, own, after = gather(work, gather(queue.order, beside))
        behind = 1 - position / queue.length
        # Each is about 1 for a typical job, and the factor brings its logarithm to about ±1.
        ratios = [
            (own / 10_000, 0.4),
            (time_left / 1000, 0.5),
            (remaining / 1000, 0.5),
            (after / own, 0.5),
            (own / before, 0.5),
            (get_row(ahead, position) / own, 1),
            (get_row(ahead, queue.length - 1) / (1000 * cluster.num_gpus), 0.5),
            (soonest / 300, 0.5),
            (2 * behind, 1),
            (16 * queue.length / cluster.num_gpus, 1),
            (jnp.maximum(gpus, 1) / bays, 0.7),
            (request.min_gpus, 0.7),
            (jnp.minimum(request.max_gpus / bays, 1), 0.7),
            (10 * chatter, 0.5),
            (request.priority, 1.5),
            (2 * (age + time_left) / request.target, 1),
            (jnp.where(running & (pause_left == 0), speed / expected, 1), 2),
        ]
        values, factors = (jnp.array(column, jnp.float32) for column in zip(*ratios, strict=True))
        logarithms = jnp.log(jnp.maximum(values, 1e-3)) * factors
        others = [
            2,  # so that a step of training moves all jobs more than it moves a few
            2 * behind - 1,
            position == 0,
            position == queue.length - 1,
            2 / queue.length - 0.5,
            running,
            pause_left > 0,
            jnp.any(seen.is_new & seen.present),
            2 * running / (1 + time_left / 200),
            2 * progress / (progress + remaining + 1e-3) - 1,
            jnp.minimum(age / request.target, 2),
            is_split,
            jnp.minimum(spare_nodes, 2),
            4 * (1 - type_speed.min()) - 2 * (type_speed.min() < 1),
            2 * running * (1 - get_row(type_speed, gpu_type)),
            2 * free_share - 0.5,
            goal[1],
            goal[2],
        ]
        features = jnp.concatenate([logarithms, jnp.array(others, jnp.float32), 3 * efficiency - 2])
        features = jnp.clip(jnp.nan_to_num(features), -5, 5)
        return features, held / bays, type_speed, Standing(gpu_type, room, can_tidy, chatter)

    jobs, held, type_speed, standing = members.map(
        describe_job, jnp.arange(len(queue.order)), queue.order
    )
    smoothing = closeness / closeness.sum(axis=0)
    loads = jnp.tanh(gather(seen.link_load, links[NIC_LEVEL : RACK_LEVEL + 1]))
    nodes = jnp.stack([free / bays, free == size, times(free / bays, smoothing), *loads])
    by_node = (nodes, cluster.gpu_type, smoothing, cluster.is_real)
    return View(members, goal, jobs, held, type_speed, *by_node), standing
