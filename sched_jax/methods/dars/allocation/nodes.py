"""A job's later choices: the next node to take GPUs from.

A node gives its free GPUs. If it has none, the job there that is revealed last is evicted. A job
that takes all of a node also takes as many as it needs of the empty ones beside it.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ....backend.lanes import materialised, when
from ....backend.pytree import PyTreeNode
from ....backend.rows import gather, get_row, greatest
from ....backend.segments import running_sums
from ....cluster.cluster import NIC_LEVEL, RACK_LEVEL, Cluster
from ....placement.forecast import Pace
from ....sim.sharing import bandwidth_beside
from .draft import Draft, Fabric
from .inputs import Features, JobInputs, stacked


class NodeNeed(PyTreeNode):
    """What a job has chosen, and what it still lacks."""

    gpus: Int[Array, ""]
    lacking: Int[Array, ""]
    in_pool: Bool[Array, " nodes"]
    pace: Pace
    reach: Float[Array, " nodes"]  # the least bandwidth from each node to those that it has taken

    def context(self, bays: Array | int) -> Features:
        return {
            "size": 0.7 * jnp.log(self.gpus / bays),
            "lacking": 0.7 * jnp.log(self.lacking / bays),
            "is_first": self.lacking == self.gpus,
            "spans_nodes": self.gpus > bays,
        }


def node_features(
    cluster: Cluster,
    fabric: Fabric,
    draft: Draft,
    job: JobInputs,
    need: NodeNeed,
    masked: Int[Array, ""],
) -> Float[Array, "features nodes"]:
    bays, lacking, turn = cluster.node_size, need.lacking, job.turn
    held, free, opened = materialised((draft.held_by(turn), draft.free, draft.open_to(turn)), turn)
    victim, size = draft.turn.max(axis=0), draft.count(cluster.has_gpu.T)
    evicts, piece = free == 0, jnp.minimum(lacking, bays)
    takes = jnp.minimum(jnp.where(evicts, draft.count(draft.turn == victim), free), lacking)
    could_take = jnp.minimum(opened, lacking)
    takes, victim, size = materialised((takes, victim, size), turn)
    rack_free, rack_open, rack_held, rack_size, other_types = (
        materialised(fabric.in_rack(gpus), turn)
        for gpus in (
            free * need.in_pool,
            opened * need.in_pool,
            held,
            size * need.in_pool,
            free * ~need.in_pool,
        )
    )
    taken, rack_size = need.gpus - lacking, jnp.maximum(rack_size, 1)
    spans_nodes = (held < taken) | (could_take < lacking)
    spans_racks = (rack_held < taken) | (rack_open < lacking)
    nic_load, uplink_load = draft.load[NIC_LEVEL], draft.load[RACK_LEVEL]
    nic, uplink = fabric.capacity[NIC_LEVEL], fabric.capacity[RACK_LEVEL]
    alone = jnp.minimum(need.reach, fabric.topology.inside_node)
    alone = jnp.minimum(alone, jnp.where(spans_nodes, nic, jnp.inf))
    alone = jnp.minimum(alone, jnp.where(spans_racks, uplink, jnp.inf))
    bandwidth = jnp.minimum(
        bandwidth_beside(spans_nodes * nic_load, nic, alone),
        bandwidth_beside(spans_racks * uplink_load, uplink, alone),
    )
    slowness = jnp.maximum(job.node_slowness, greatest(jnp.where(held > 0, job.node_slowness, 1)))
    seconds = need.pace.seconds(slowness, bandwidth)
    seconds, bandwidth = materialised((seconds, bandwidth), turn)
    sending, is_new_rack = need.pace.edge_bytes / seconds, spans_racks & (rack_held == 0)
    victim_gpus = jnp.maximum(gather(draft.gpus, victim), 1)
    features = {
        "takes": 2 * takes / piece,
        "could_take": 2 * could_take / piece,
        "evicts": evicts,
        "must_evict_later": could_take > takes,
        "victim_lateness": 2 * evicts * (victim + 1 - masked) / masked,
        "victim_size": 0.5 * evicts * jnp.log(victim_gpus / bays),
        "victim_surplus": evicts * jnp.tanh(jnp.maximum(victim_gpus - lacking, 0) / (2 * bays)),
        "left_free": 2 * jnp.maximum(free - takes, 0) / bays,
        "neighbours": 2 * (size - free - held - evicts * takes) / bays,
        "is_empty": free == size,
        "is_held": held > 0,
        "rack_is_held": 2 * (rack_held > 0),
        "rack_fits": rack_free >= lacking,
        "rack_free": 2 * jnp.minimum(rack_free / lacking, 1),
        "rack_open": 2 * jnp.minimum(rack_open / lacking, 1),
        "rack_surplus": 2 * jnp.maximum(rack_free - lacking, 0) / rack_size,
        "rack_closed": 2 * (1 - (rack_open + rack_held) / rack_size),
        "rack_other_types": other_types / rack_size,
        "spans_racks": spans_racks,
        "uplink_load_met": 2 * is_new_rack * uplink_load,
        "uplink_is_busy": is_new_rack & (uplink_load > 0.05),
        "uplink_load_unused": 2 * ~spans_racks * uplink_load,
        "nic_load": 2 * nic_load,
        "harm": 4 * sending * (is_new_rack * uplink_load / uplink + spans_nodes * nic_load / nic),
        "log_speed": -3 * jnp.log(seconds / need.pace.seconds(1.0, greatest(bandwidth))),
        "slow_type": 2 * (1 - 1 / job.node_slowness),
    }
    return stacked(features)


def take_from(
    cluster: Cluster,
    fabric: Fabric,
    draft: Draft,
    turn: Int[Array, ""],
    node: Int[Array, ""],
    need: NodeNeed,
) -> tuple[Draft, Int[Array, ""]]:
    """Gives a job GPUs of a node and of those like it, and says how many."""
    victim = get_row(draft.turn.max(axis=0), node)
    evicts = (get_row(draft.free, node) == 0) & (victim > turn)
    draft = when(evicts, lambda: draft.without(fabric, victim), draft)
    free, size = materialised((draft.free, draft.count(cluster.has_gpu.T)), turn)
    is_here, gpus = jnp.arange(len(free)) == node, jnp.minimum(get_row(free, node), need.lacking)

    def with_neighbours() -> Array:
        is_like = need.in_pool & (free == size) & ~is_here
        for trait in (fabric.rack, cluster.gpu_type, size):
            is_like &= trait == get_row(trait, node)
        return gpus * (is_here | is_like & (gpus * (1 + running_sums(1 * is_like)) <= need.lacking))

    taken = gpus * is_here
    if fabric.topology.measured is None:  # in a matrix, no two nodes are alike
        is_whole = (gpus == get_row(size, node)) & (2 * gpus <= need.lacking)
        taken = when(is_whole, with_neighbours, taken)
    return draft.given(turn, taken), taken.sum()
