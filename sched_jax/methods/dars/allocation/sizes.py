"""A job's first choice: to wait, to keep its GPUs, or to take some number of some type."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ....backend.counts import divide_up
from ....backend.lanes import select
from ....backend.pytree import PyTreeNode
from ....backend.rows import first_true, gather, get_row, greatest
from ....backend.segments import segment_reduce
from ....cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ....placement.forecast import Pace, pace_of
from ....sim.interface import Observation
from ....sim.sharing import bandwidth_beside
from .draft import FREE, Draft, Fabric
from .inputs import Features, JobInputs, stacked, stage
from .masking import Behind, Masked

# The options form a table. Its rows are the GPU types, and then any mix of them. These are its
# first columns, and a ladder of sizes follows.
WAIT, KEEP, ALL_FREE, ALL_FREE_BUT_ONE, _LADDER = range(5)
_MOST_RUNGS = 20
NOMINAL_PAUSE = 60.0  # seconds; policies are not told the real one
# Racks are sorted into classes by their uplink's load. A job that does not fit below a limit is
# expected to meet that much more load.
_LOAD_CLASSES = ((0.05, 0.25), (0.4, 0.35), (0.9, 0.6))


class Sizes(PyTreeNode):
    gpus: Int[Array, " options"]
    features: Float[Array, "features options"]
    context: Float[Array, " context"]


def num_pools(cluster: Cluster) -> int:
    return len(cluster.gpu_types) + (len(cluster.gpu_types) > 1)


def pool_and_column(seen: Observation, option: Array) -> tuple[Array, Array]:
    """Finds an option in the table. Its pool is a GPU type, or one past the last for any mix."""
    return jnp.divmod(option, _num_columns(seen))


def in_pools(cluster: Cluster) -> Bool[Array, "pools nodes"]:
    pools = jnp.arange(num_pools(cluster))[:, None]
    return (cluster.gpu_type == pools) | (pools == len(cluster.gpu_types))


@stage
def _ladder(job: JobInputs, observation: Observation, column: Array) -> Int[Array, " columns"]:
    """Lists the job's sizes that lie within a node or fill whole nodes, thinned if too many."""
    bays, request = observation.cluster.node_size, job.request

    def rung_of(gpus: Array) -> Array:
        return jnp.where(gpus <= bays, gpus, bays - 1 + -(-gpus // bays))

    lowest = jnp.where(
        request.min_gpus <= bays, request.min_gpus, bays - 1 + request.min_gpus // bays
    )
    span, step = rung_of(request.max_gpus) - lowest, column - _LADDER
    thinned = jnp.round(jnp.exp(jnp.log1p(span) * step / (_MOST_RUNGS - 1))).astype(jnp.int32) - 1
    rung = lowest + jnp.maximum(step, thinned)
    gpus = jnp.where(rung <= bays, rung, (rung - bays + 1) * bays)
    return jnp.where(rung <= lowest + span, jnp.clip(gpus, request.min_gpus, request.max_gpus), 0)


def _num_columns(observation: Observation) -> int:
    sizes, cluster = observation.scaling.shape[1], observation.cluster
    if cluster.is_real is None:
        sizes = min(sizes, (sizes - 1) // cluster.node_size + cluster.node_size + 1)
    return _LADDER + min(sizes, _MOST_RUNGS)


class _Room(PyTreeNode):
    """Where each pool has GPUs to offer."""

    total: Int[Array, "pools 1"]
    in_a_node: Int[Array, "pools 1"]
    in_whole_nodes: Int[Array, "pools 1"]
    by_rack: Int[Array, "pools racks"]

    @staticmethod
    def of(cluster: Cluster, fabric: Fabric, gpus: Int[Array, " nodes"]) -> "_Room":
        types, racks = len(cluster.gpu_types), cluster.num_racks
        by_rack = segment_reduce("add", gpus, cluster.gpu_type * racks + fabric.rack, types * racks)
        by_rack = by_rack.reshape(types, racks)
        if types > 1:
            by_rack = jnp.concatenate([by_rack, by_rack.sum(axis=0, keepdims=True)])
        own = in_pools(cluster) * gpus
        whole = jnp.where(own == cluster.node_size, own, 0)
        total, in_whole_nodes = (x.sum(axis=1, keepdims=True) for x in (by_rack, whole))
        return _Room(total, own.max(axis=1, keepdims=True), in_whole_nodes, by_rack)


class _Kept(PyTreeNode):
    """What a job has if it keeps its GPUs."""

    slowness: Float[Array, ""]
    bandwidth: Float[Array, ""]
    racks: Int[Array, ""]
    uplink_load: Float[Array, ""]
    nic_load: Float[Array, ""]


class _Outlook(PyTreeNode):
    """What each option is forecast to give."""

    speed: Float[Array, "pools columns"]  # as a share of the job's best
    racks: Int[Array, "pools columns"]
    load: Float[Array, "pools columns"]  # that it meets on their uplinks


@stage
def _gpus_by_node(job: JobInputs, draft: Draft) -> tuple[Array, Array, Array]:
    """Counts the GPUs that the job holds, those that are free, and those that it could take."""
    return draft.held_by(job.turn), draft.free * job.may_use, draft.open_to(job.turn) * job.may_use


@stage
def _links(job: JobInputs, fabric: Fabric, draft: Draft, held: Array) -> tuple[Array, Array]:
    """Gives the links that the job crosses now, and the load of the other jobs on each link."""
    crossed = fabric.crossed_by(held)
    own = crossed * get_row(draft.sending, job.turn) / fabric.capacity
    return crossed, jnp.maximum(draft.load - own, 0)


@stage
def _kept(job: JobInputs, fabric: Fabric, held: Array, crossed: Array, others: Array) -> _Kept:
    met, is_rack = jnp.where(crossed, others, 0), fabric.first_nodes < len(held)
    return _Kept(
        greatest(jnp.where(held > 0, job.node_slowness, 1)),
        fabric.bandwidth_of(crossed, others),
        jnp.sum(gather(crossed[RACK_LEVEL], fabric.first_nodes) & is_rack),
        greatest(met[RACK_LEVEL]),
        greatest(met[NIC_LEVEL]),
    )


@stage
def _rooms(job: JobInputs, cluster: Cluster, fabric: Fabric, *gpus: Array) -> list[_Room]:
    return [_Room.of(cluster, fabric, own) for own in gpus]


@stage
def _offered(job: JobInputs, seen: Observation, draft: Draft, free: _Room) -> Array:
    """Gives the GPU count of each option, which is 0 for those that are not on offer."""
    request, bays = job.request, seen.cluster.node_size
    column, pool = jnp.arange(_num_columns(seen)), jnp.arange(num_pools(seen.cluster))[:, None]
    spare = jnp.minimum(free.total - (column == ALL_FREE_BUT_ONE), request.max_gpus)
    gpus = jnp.where(column >= _LADDER, _ladder(job, seen, column), spare)
    gpus = jnp.where(column == KEEP, get_row(draft.gpus, job.turn), gpus) * (column != WAIT)
    # The same size must not be offered twice, or it would be drawn twice as often.
    on_ladder = (gpus <= bays) | (gpus % bays == 0) | (gpus == request.max_gpus)
    is_twin = (column > KEEP) & (column < _LADDER) & (on_ladder | (gpus == request.min_gpus))
    return jnp.where(is_twin | ((column <= KEEP) & (pool > 0)), 0, gpus)


@stage
def _demands(
    job: JobInputs, seen: Observation, gpus: Array, kept: _Kept
) -> tuple[Pace, Array, Array]:
    """Gives each option's pace, the slowness of its GPUs, and the fewest nodes that hold it."""
    slowness = jnp.append(job.type_slowness, job.type_slowness.max())[: len(gpus), None]
    slowness = jnp.where(jnp.arange(gpus.shape[1]) == KEEP, kept.slowness, slowness)
    return pace_of(seen, job.slot, gpus), slowness, gather(seen.cluster.fewest_nodes, gpus)


@stage
def _outlook(
    job: JobInputs,
    fabric: Fabric,
    room: _Room,
    gpus: Array,
    pace: Pace,
    slowness: Array,
    kept: _Kept,
    others: Array,
) -> _Outlook:
    """Forecasts each option, if it takes its GPUs from this room."""
    nic, uplink = (greatest(fabric.capacity[level]) for level in (NIC_LEVEL, RACK_LEVEL))
    racks, load = _spread(job, room, gpus, gather(others[RACK_LEVEL], fabric.first_nodes))
    shared = bandwidth_beside(load, uplink, jnp.minimum(uplink, nic))
    bandwidth = jnp.where(racks > 1, shared, nic)
    bandwidth = jnp.where(gpus > room.in_a_node, bandwidth, fabric.topology.inside_node.max())
    is_keep = jnp.arange(gpus.shape[1]) == KEEP
    seconds = pace.seconds(slowness, jnp.where(is_keep, kept.bandwidth, bandwidth))
    return _Outlook(
        jnp.where(gpus > 0, 1 / (seconds * job.best_speed), 0),
        jnp.where(is_keep, kept.racks, racks),
        jnp.where(is_keep, kept.uplink_load, load),
    )


@stage
def _spread(job: JobInputs, room: _Room, gpus: Array, uplink_load: Array) -> tuple[Array, Array]:
    """Gives the racks that a job of each size would need, and the load that it would meet."""
    racks = divide_up(gpus, jnp.maximum(room.by_rack.max(axis=1, keepdims=True), 1))
    load = sum(
        more * (gpus > jnp.where(uplink_load < limit, room.by_rack, 0).sum(axis=1)[:, None])
        for limit, more in _LOAD_CLASSES
    )
    return racks, load * (racks > 1)


@stage
def _log_share(job: JobInputs, gpus: Array, later: Array, total: Array) -> Array:
    """Compares each size with an equal share of the GPUs that are left."""
    return jnp.log(jnp.maximum(gpus, 1) * (later + 1) / jnp.maximum(total, 1))


def size_options(
    observation: Observation,
    fabric: Fabric,
    draft: Draft,
    job: JobInputs,
    behind: Behind,
    masked: Masked,
    goal: Features,
) -> Sizes:
    """Describes the options of a job, given the jobs that are revealed in `draft`."""
    cluster, bays = observation.cluster, observation.cluster.node_size
    held, idle, within_reach = _gpus_by_node(job, draft)
    crossed, others = _links(job, fabric, draft, held)
    kept = _kept(job, fabric, held, crossed, others)
    free, opened = _rooms(job, cluster, fabric, held + idle, held + within_reach)
    gpus = _offered(job, observation, draft, free)
    pace, slowness, fewest_nodes = _demands(job, observation, gpus, kept)
    in_peace, by_force = (
        _outlook(job, fabric, room, gpus, pace, slowness, kept, others) for room in (free, opened)
    )

    column, pool = jnp.arange(gpus.shape[1]), jnp.arange(len(gpus))[:, None]
    is_keep, runs = column == KEEP, column != WAIT
    evicts = (gpus > free.total) & ~is_keep
    outlook = select(evicts, by_force, in_peace)
    speed, racks, load = outlook.speed, outlook.racks, outlook.load
    nic, uplink = (greatest(fabric.capacity[level]) for level in (NIC_LEVEL, RACK_LEVEL))
    in_whole_nodes = jnp.where(evicts, opened.in_whole_nodes, free.in_whole_nodes)
    nodes = jnp.where(is_keep, (held > 0).sum(), fewest_nodes)
    sending = pace.edge_bytes * speed * job.best_speed
    seconds = job.remaining / job.best_speed / jnp.maximum(speed, 1e-3)
    log_speed = runs * jnp.log(jnp.maximum(speed, 1e-3))
    worth = gpus * job.per_gpu / job.best_speed  # its GPUs, in units that compare with `speed`
    cheapness = job.type_slowness.min() / slowness
    later, total = masked.count - job.turn - 1, opened.total[-1, 0]
    left, has_later = jnp.float32(total - gpus), later > 0
    log_share = runs * _log_share(job, gpus, later, total)

    def slowed(slot: Array) -> Array:
        """Gives the speed that the jobs behind would lose, if all were like this one."""
        shares = (gpus / jnp.maximum(later, 1) for gpus in (jnp.float32(total), left))
        before, after = (_speed_on(job, observation, slot, share) for share in shares)
        return 3 * later * (before - after)

    features = {
        "waits": ~runs,
        "keeps": is_keep,
        "speed": 3 * speed,
        "log_speed": log_speed,
        "speed_by_evicting": 3 * (by_force.speed - speed),
        "pause_share": 3 * (runs & ~is_keep) * NOMINAL_PAUSE / (NOMINAL_PAUSE + seconds),
        "size_by_worth": jnp.minimum(2 * worth, 6),
        "fast_size_by_worth": 2 * worth * cheapness,
        "size_by_cluster": 4 * gpus / jnp.maximum(total, 1),
        "log_share": log_share,
        "log_share_squared": 0.3 * log_share**2,
        "log_left": has_later * jnp.log((left + 1) / (total + 1)),
        "starves_others": jnp.tanh(jnp.maximum(behind.fewest_gpus - left, 0) / (4 * bays)),
        "leaves_a_gpu": left > 0,
        "evicts": evicts,
        "evicted_share": jnp.maximum(gpus - free.total, 0) * evicts / jnp.maximum(gpus, 1),
        "leaves_free": runs * jnp.tanh(jnp.maximum(free.total[-1] - gpus, 0) / (2 * bays)),
        "spans_nodes": nodes > 1,
        "spans_racks": racks > 1,
        "rack_traffic": (racks > 1) * racks * sending / uplink,
        "node_traffic": (nodes > 1) * jnp.sqrt(nodes) * sending / nic,
        "uplink_load": load,
        "harm": 4 * (load * sending / uplink + is_keep * kept.nic_load * sending / nic),
        "ragged": gpus < nodes * bays,
        "scattered": jnp.where(
            is_keep, nodes > fewest_nodes, (gpus > in_whole_nodes) & (nodes > 1)
        ),
        "slow_type": 2 * runs * (1 - cheapness),
        "mixes_types": ~is_keep & runs & (pool == len(cluster.gpu_types)),
        "next_job_slowed": slowed(behind.next_slot),
        "last_job_slowed": slowed(behind.last_slot),
        "others_move": jnp.tanh(jnp.maximum(gpus - free.total, 0) * evicts * later / (4 * bays)),
    }
    holds = get_row(draft.gpus, job.turn)
    context = _context(observation, job, behind, masked, holds, speed[0, KEEP], free, opened)
    table = stacked(features)
    return Sizes(gpus.ravel(), table.reshape(len(table), -1), stacked({**context, **goal}))


def _speed_on(
    job: JobInputs, seen: Observation, slot: Array, gpus: Float[Array, "*shape"]
) -> Array:
    """Interpolates another job's share of its best speed, which it keeps if offered more GPUs."""
    fewest, scaling = get_row((seen.request.min_gpus, seen.scaling), slot)
    column, best = _up_to_best(job, scaling, gpus - fewest)
    low = column.astype(jnp.int32)
    below, above = gather(scaling, low), gather(scaling, low + 1)
    return (below + (column - low) * (above - below)) / best * jnp.minimum(gpus / fewest, 1)


@stage
def _up_to_best(job: JobInputs, scaling: Array, column: Array) -> tuple[Array, Array]:
    best = greatest(scaling)
    return jnp.clip(column, 0, first_true(scaling == best)), best


def _context(
    observation: Observation,
    job: JobInputs,
    behind: Behind,
    masked: Masked,
    holds: Array,
    kept_speed: Array,
    free: _Room,
    opened: _Room,
) -> Features:
    """Describes the job and the state of the reverse process. Ratios enter by their logarithms."""
    seen, request, cluster = observation, job.request, observation.cluster
    had, age, speed, pause_left, progress, traffic = get_row(
        (seen.gpus, seen.age, seen.speed, seen.pause_left, seen.progress, seen.traffic), job.slot
    )
    bays, total, present = cluster.node_size, opened.total[-1, 0], seen.present.sum()
    later = masked.count - job.turn - 1
    log_work, shortest = jnp.log(job.remaining / job.per_gpu), job.remaining / job.best_speed
    is_measured = (holds > 0) & (pause_left == 0) & (speed > 0)
    fastest = jnp.where(job.type_slowness == 1, jnp.arange(len(job.type_slowness)), 0).max()
    chatter = 2 * traffic * job.per_gpu / cluster.topology.widest(NIC_LEVEL)
    ratios = {
        "work": (job.remaining / job.per_gpu / 10_000, 0.4),
        "shortest_time": (shortest / 1000, 0.5),
        "jobs_behind": ((later + 1) / 4 * 128 / masked.gpus, 0.7),
        "crowding": (16 * present / cluster.num_gpus, 1),
        "gpus_for_each": ((total + 1) / (later + 1) / (2 * bays), 0.7),
        "gpus_for_requests": ((total + bays) / (behind.requested_gpus + request.gpus + bays), 1),
        "gpus_for_fewest": ((total + bays) / (behind.fewest_gpus + request.min_gpus + bays), 0.7),
        "fewest": (request.min_gpus / bays, 0.7),
        "requested": (request.gpus / bays, 0.7),
        "most": (request.max_gpus / (4 * bays), 0.6),
        "scaling": (job.best_speed / job.per_gpu / (2 * bays), 0.8),
        "chatter": (10 * chatter + 0.01, 0.5),
        "priority": (request.priority + 0.01, 1),
        "lateness": (2 * (age + shortest) / request.target, 1),
        "measured_speed": (jnp.where(is_measured, speed / (kept_speed * job.best_speed), 1), 3),
    }
    values, factors = (jnp.array(x, jnp.float32) for x in zip(*ratios.values(), strict=True))
    some = jnp.maximum(later, 1)
    return dict(zip(ratios, factors * jnp.log(values), strict=True)) | {
        "share_behind": 2 * later / (later + job.turn + 1) - 1,
        "is_last": later == 0,
        "next_work": 0.5 * (behind.next_log_work - log_work),
        "work_behind": 0.4 * (later > 0) * (behind.log_work / some - log_work),
        "scaling_behind": (later > 0) * (behind.scaling / some - jnp.log(2.0 * bays)),
        "free_share": 3 * free.total[-1, 0] / masked.gpus,
        "open_share": 2 * total / masked.gpus - 1,
        "fast_share": 2 * get_row(opened.total[:, 0], fastest) / jnp.maximum(total, 1) - 1,
        "runs": holds > 0,
        "was_evicted": (had > 0) & (holds == 0),
        "is_paused": pause_left > 0,
        "kept_speed": 2 * kept_speed,
        "progress": 2 * progress / (progress + job.remaining) - 1,
        "type_matters": 2 * (1 - 1 / job.type_slowness.max()),
        "after_arrival": jnp.any(seen.is_new & seen.present),
    }


@stage
def _gpus_within_reach(job: JobInputs, draft: Draft) -> Int[Array, " nodes"]:
    return draft.open_to(job.turn - 1) * job.may_use


@stage
def _by_pool(job: JobInputs, cluster: Cluster, gpus: Int[Array, " nodes"]) -> Int[Array, " pools"]:
    return (in_pools(cluster) * gpus).sum(axis=1)


def allowed_sizes(
    seen: Observation, draft: Draft, job: JobInputs, gpus: Int[Array, " options"]
) -> Bool[Array, " options"]:
    """Rules out what no longer fits. A job may not wait if that would leave the cluster idle."""
    cluster, holds, options = seen.cluster, get_row(draft.gpus, job.turn), jnp.arange(len(gpus))
    others_run = jnp.sum(cluster.has_gpu.T & (draft.turn != FREE)) > holds
    room = _by_pool(job, cluster, _gpus_within_reach(job, draft))
    fits = (gpus >= job.request.min_gpus) & (gpus <= room.repeat(_num_columns(seen)))
    fits = jnp.where(options == KEEP, (gpus > 0) & (holds > 0), fits)
    return jnp.where(options == WAIT, others_run | ~fits.any(), fits)
