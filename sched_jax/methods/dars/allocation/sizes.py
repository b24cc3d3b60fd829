"""A job's first choice: to wait, to keep its GPUs, or to take some number of some type."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ....backend.counts import divide_up
from ....backend.lanes import materialised, select
from ....backend.pytree import PyTreeNode
from ....backend.rows import first_true, gather, get_row, greatest
from ....backend.segments import segment_reduce
from ....cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ....placement.forecast import pace_of
from ....sim.interface import Observation
from ....sim.sharing import bandwidth_beside
from .draft import Draft, Fabric
from .inputs import Features, JobInputs, stacked
from .masking import Behind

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
    pool: Int[Array, " options"]  # a GPU type, or one past the last for any mix
    is_keep: Bool[Array, " options"]
    features: Float[Array, "features options"]
    context: Float[Array, " context"]


def num_pools(cluster: Cluster) -> int:
    return len(cluster.gpu_types) + (len(cluster.gpu_types) > 1)


def in_pools(cluster: Cluster) -> Bool[Array, "pools nodes"]:
    pools = jnp.arange(num_pools(cluster))[:, None]
    return (cluster.gpu_type == pools) | (pools == len(cluster.gpu_types))


def _ladder(observation: Observation, job: JobInputs, column: Array) -> Int[Array, " columns"]:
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

    def spread_of(self, gpus: Array, uplink_load: Float[Array, " racks"]) -> tuple[Array, Array]:
        """Gives the racks that a job of each size would need, and the load that it would meet."""
        racks = divide_up(gpus, jnp.maximum(self.by_rack.max(axis=1, keepdims=True), 1))
        load = sum(
            more * (gpus > jnp.where(uplink_load < limit, self.by_rack, 0).sum(axis=1)[:, None])
            for limit, more in _LOAD_CLASSES
        )
        return racks, load * (racks > 1)


def size_options(
    observation: Observation,
    fabric: Fabric,
    draft: Draft,
    job: JobInputs,
    behind: Behind,
    masked: Int[Array, ""],
    goal: Features,
) -> Sizes:
    """Describes the options of a job, given the jobs that are revealed in `draft`."""
    cluster, request, turn = observation.cluster, job.request, job.turn
    bays, holds = cluster.node_size, get_row(draft.gpus, turn)
    held, *room = materialised((draft.held_by(turn), draft.free, draft.open_to(turn)), turn)
    crossed = fabric.crossed_by(held)
    others_load = draft.load - crossed * get_row(draft.sending, turn) / fabric.capacity
    crossed, others_load = materialised((crossed, jnp.maximum(others_load, 0)), turn)
    free, opened = materialised([_Room.of(cluster, fabric, held + n) for n in room], turn)
    uplink_load = materialised(gather(others_load[RACK_LEVEL], fabric.first_nodes), turn)
    nic, uplink = (greatest(fabric.capacity[level]) for level in (NIC_LEVEL, RACK_LEVEL))

    column, pool = jnp.arange(_num_columns(observation)), jnp.arange(num_pools(cluster))[:, None]
    is_keep, runs = column == KEEP, column != WAIT
    spare = jnp.minimum(free.total - (column == ALL_FREE_BUT_ONE), request.max_gpus)
    ladder = materialised(_ladder(observation, job, column), turn)
    gpus = materialised(jnp.where(column >= _LADDER, ladder, spare), turn)
    gpus = jnp.where(is_keep, holds, gpus) * runs
    # The same size must not be offered twice, or it would be drawn twice as often.
    on_ladder = (gpus <= bays) | (gpus % bays == 0) | (gpus == request.max_gpus)
    is_twin = (column > KEEP) & (column < _LADDER) & (on_ladder | (gpus == request.min_gpus))
    gpus = materialised(jnp.where(is_twin | ((column <= KEEP) & (pool > 0)), 0, gpus), turn)

    pace = pace_of(observation, job.slot, gpus)
    slowness = jnp.append(job.type_slowness, job.type_slowness.max())[: len(pool), None]
    slowness = jnp.where(is_keep, greatest(jnp.where(held > 0, job.node_slowness, 1)), slowness)
    kept_bandwidth = fabric.bandwidth_of(crossed, others_load)
    met = jnp.where(crossed, others_load, 0)
    kept_load, kept_nic_load = greatest(met[RACK_LEVEL]), greatest(met[NIC_LEVEL])
    kept_racks = jnp.sum(
        gather(crossed[RACK_LEVEL], fabric.first_nodes) & (fabric.first_nodes < cluster.num_nodes)
    )
    pace, slowness, kept_bandwidth = materialised((pace, slowness, kept_bandwidth), turn)

    def outlook(room: _Room) -> tuple[Array, Array, Array]:
        """Forecasts each option's share of the job's best speed, its racks, and their load."""
        racks, load = materialised(room.spread_of(gpus, uplink_load), turn)
        bandwidth = jnp.where(
            racks > 1, bandwidth_beside(load, uplink, jnp.minimum(uplink, nic)), nic
        )
        bandwidth = jnp.where(gpus > room.in_a_node, bandwidth, fabric.topology.inside_node.max())
        seconds = pace.seconds(slowness, jnp.where(is_keep, kept_bandwidth, bandwidth))
        speed = jnp.where(gpus > 0, 1 / (seconds * job.best_speed), 0)
        return speed, jnp.where(is_keep, kept_racks, racks), jnp.where(is_keep, kept_load, load)

    evicts = (gpus > free.total) & ~is_keep
    by_force, in_peace = materialised((outlook(opened), outlook(free)), turn)
    speed, racks, load = materialised(select(evicts, by_force, in_peace), turn)
    in_whole_nodes = jnp.where(evicts, opened.in_whole_nodes, free.in_whole_nodes)
    fewest_nodes = materialised(gather(cluster.fewest_nodes, gpus), turn)
    nodes = jnp.where(is_keep, (held > 0).sum(), fewest_nodes)
    sending = pace.edge_bytes * speed * job.best_speed
    shortest = job.remaining / job.best_speed
    seconds = shortest / jnp.maximum(speed, 1e-3)
    log_speed = runs * jnp.log(jnp.maximum(speed, 1e-3))
    worth = gpus * job.per_gpu / job.best_speed  # its GPUs, in units that compare with `speed`
    cheapness = job.type_slowness.min() / slowness
    later, total = masked - turn - 1, opened.total[-1, 0]
    left = jnp.float32(total - gpus)
    log_share = runs * jnp.log(jnp.maximum(gpus, 1) * (later + 1) / jnp.maximum(total, 1))
    log_share = materialised(log_share, turn)
    has_later = later > 0

    def slowed(slot: Array) -> Array:
        """Gives the speed that the jobs behind would lose, if all were like this one."""
        shares = (gpus / jnp.maximum(later, 1) for gpus in (jnp.float32(total), left))
        before, after = (_speed_on(observation, slot, share, turn) for share in shares)
        return 3 * later * (before - after)

    features = {
        "waits": ~runs,
        "keeps": is_keep,
        "speed": 3 * speed,
        "log_speed": log_speed,
        "speed_by_evicting": 3 * (by_force[0] - speed),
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
        "harm": 4 * (load * sending / uplink + is_keep * kept_nic_load * sending / nic),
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
    context = _context(observation, job, behind, later, holds, speed[0, KEEP], free, opened)
    table = stacked(features)
    gpus, pool, is_keep = (x.ravel() for x in jnp.broadcast_arrays(gpus, pool, is_keep))
    return Sizes(gpus, pool, is_keep, table.reshape(len(table), -1), stacked({**context, **goal}))


def _speed_on(
    observation: Observation, slot: Array, gpus: Float[Array, "*shape"], turn: Array
) -> Array:
    """Interpolates a job's share of its best speed, which it keeps if offered more GPUs."""
    fewest, scaling = get_row((observation.request.min_gpus, observation.scaling), slot)
    best = greatest(scaling)
    column = jnp.clip(gpus - fewest, 0, first_true(scaling == best))
    column, best = materialised((column, best), turn)
    low = column.astype(jnp.int32)
    speed = gather(scaling, low) + (column - low) * (
        gather(scaling, low + 1) - gather(scaling, low)
    )
    return speed / best * jnp.minimum(gpus / fewest, 1)


def _context(
    observation: Observation,
    job: JobInputs,
    behind: Behind,
    later: Array,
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
    log_work, shortest = jnp.log(job.remaining / job.per_gpu), job.remaining / job.best_speed
    is_measured = (holds > 0) & (pause_left == 0) & (speed > 0)
    fastest = jnp.where(job.type_slowness == 1, jnp.arange(len(job.type_slowness)), 0).max()
    chatter = 2 * traffic * job.per_gpu / cluster.topology.widest(NIC_LEVEL)
    ratios = {
        "work": (job.remaining / job.per_gpu / 10_000, 0.4),
        "shortest_time": (shortest / 1000, 0.5),
        "jobs_behind": ((later + 1) / 4 * 128 / cluster.num_gpus, 0.7),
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
        "free_share": 3 * free.total[-1, 0] / cluster.num_gpus,
        "open_share": 2 * total / cluster.num_gpus - 1,
        "fast_share": 2 * get_row(opened.total[:, 0], fastest) / jnp.maximum(total, 1) - 1,
        "runs": holds > 0,
        "was_evicted": (had > 0) & (holds == 0),
        "is_paused": pause_left > 0,
        "kept_speed": 2 * kept_speed,
        "progress": 2 * progress / (progress + job.remaining) - 1,
        "type_matters": 2 * (1 - 1 / job.type_slowness.max()),
        "after_arrival": jnp.any(seen.is_new & seen.present),
    }


def allowed_sizes(
    cluster: Cluster, draft: Draft, job: JobInputs, sizes: Sizes, others_run: Bool[Array, ""]
) -> Bool[Array, " options"]:
    """Rules out what no longer fits. A job may not wait if that would leave the cluster idle."""
    holds = get_row(draft.gpus, job.turn)
    opened = materialised(draft.open_to(job.turn - 1), job.turn)
    room = materialised((in_pools(cluster) * opened).sum(axis=1), job.turn)
    fits = (sizes.gpus >= job.request.min_gpus) & (sizes.gpus <= gather(room, sizes.pool))
    fits = jnp.where(sizes.is_keep, (sizes.gpus > 0) & (holds > 0), fits)
    return jnp.where(jnp.arange(len(fits)) == WAIT, others_run | ~fits.any(), fits)
