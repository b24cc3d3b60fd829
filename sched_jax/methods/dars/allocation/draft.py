"""The partial allocation that the reverse process refines, with the loads on its links.

Jobs are revealed in turns. A job whose turn has not come is masked: it still holds the GPUs that it
had, but a job that is revealed earlier may evict it.
"""

import functools

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from ....backend.pytree import PyTreeNode
from ....backend.rows import gather, get_row, least, set_row
from ....backend.segments import segment_reduce
from ....cluster.cluster import NIC_LEVEL, RACK_LEVEL, Topology
from ....placement.forecast import Demands, Pace
from ....sim.interface import IDLE, Observation
from ....sim.sharing import bandwidth_beside

FREE, FIXED = -1, -2  # in place of a turn; a fixed GPU is absent, or its job is not redrawn


class Fabric(PyTreeNode):
    """The network as the denoiser is shown it, with an entry for each node at each level."""

    topology: Topology
    capacity: Float[Array, "levels nodes"]
    rack: Int[Array, " nodes"]
    first_nodes: Int[Array, " racks"]
    is_visible: Bool[Array, ""] | bool

    @staticmethod
    def of(observation: Observation, is_visible: Bool[Array, ""] | bool) -> "Fabric":
        """If it is not visible, all nodes look as if they were in one rack, on equal idle links."""
        cluster, real = observation.cluster, observation.cluster.topology
        is_shown = is_visible | (jnp.arange(len(real.link_above)) == NIC_LEVEL)[:, None]
        topology = real.replace(
            link_above=jnp.where(is_shown, real.link_above, real.link_above[:, :1]),
            capacity=jnp.where(is_visible, real.capacity, real.widest(NIC_LEVEL)),
        )
        if real.measured is not None:
            topology = topology.replace(measured=jnp.where(is_visible, real.measured, jnp.inf))
        capacity = gather(topology.capacity, topology.link_above)
        rack, nodes = cluster.rack * is_visible, jnp.arange(cluster.num_nodes, dtype=jnp.int32)
        first_nodes = segment_reduce("min", nodes, rack, cluster.num_racks, cluster.num_nodes)
        return Fabric(topology, capacity, rack, first_nodes, is_visible)

    def in_rack(self, gpus: Int[Array, " nodes"]) -> Int[Array, " nodes"]:
        """Gives each node the sum over its rack."""
        return gather(segment_reduce("add", gpus, self.rack, len(self.first_nodes)), self.rack)

    def crossed_by(self, held: Int[Array, " nodes"]) -> Bool[Array, "levels nodes"]:
        """Marks the links that a job with these GPUs sends over."""
        below = [held, self.in_rack(held)]
        for links in self.topology.link_above[RACK_LEVEL + 1 :]:
            sums = segment_reduce("add", held, links, len(self.topology.capacity))
            below.append(gather(sums, links))
        return jnp.stack([(gpus > 0) & (gpus < held.sum()) for gpus in below])

    def bandwidth_of(
        self, crossed: Bool[Array, "levels nodes"], load: Float[Array, "levels nodes"] | None = None
    ) -> Float[Array, ""]:
        """Forecasts the bandwidth of a job that crosses these links, beside any others' load."""
        narrowest = least(jnp.where(crossed, self.capacity, jnp.inf))
        alone = jnp.minimum(narrowest, self.topology.inside_node.max())
        if load is None:
            return alone
        return least(jnp.where(crossed, bandwidth_beside(load, self.capacity, alone), alone))


class Draft(PyTreeNode):
    turn: Int[Array, "bays nodes"]  # of the job that holds each GPU
    gpus: Int[Array, " turns"]
    sending: Float[Array, " turns"]  # bytes a second over each link that the job crosses
    load: Float[Array, "levels nodes"]  # the share of its capacity that a link's jobs would use

    @staticmethod
    def of(
        observation: Observation, fabric: Fabric, slots: Int[Array, " turns"], count: Array
    ) -> "Draft":
        """Starts from the running allocation, in which the first `count` of `slots` are masked."""
        turns, holder = jnp.arange(len(slots), dtype=jnp.int32), observation.gpu_job.T
        masked = jnp.where(turns < count, slots, -1)
        turn_of = segment_reduce("max", turns, masked, observation.num_slots, FIXED)
        turn = jnp.where(holder == IDLE, FREE, gather(turn_of, holder))
        running = Demands.of(observation, observation.gpus).traffic(observation.gpu_job)
        load = gather(running.link_load, observation.cluster.topology.link_above)
        return Draft(
            jnp.where(observation.cluster.has_gpu.T, turn, FIXED),
            *gather((observation.gpus, running.sending * fabric.is_visible), slots),
            load * fabric.is_visible,
        )

    def count(self, marked: Bool[Array, "bays nodes"]) -> Int[Array, " nodes"]:
        # An unrolled sum vectorises over the nodes.
        return jnp.asarray(functools.reduce(jnp.add, marked.astype(jnp.int32)))

    def held_by(self, turn: Array | int) -> Int[Array, " nodes"]:
        return self.count(self.turn == turn)

    @property
    def free(self) -> Int[Array, " nodes"]:
        return self.held_by(FREE)

    def open_to(self, turn: Int[Array, ""]) -> Int[Array, " nodes"]:
        """Counts the GPUs that are free, or held by jobs that are still masked after this turn."""
        return self.count((self.turn == FREE) | (self.turn > turn))

    def without(self, fabric: Fabric, turn: Int[Array, ""]) -> "Draft":
        """Takes a job off its GPUs and its links."""
        own = get_row(self.sending, turn) / fabric.capacity * fabric.crossed_by(self.held_by(turn))
        return self.replace(
            turn=jnp.where(self.turn == turn, FREE, self.turn),
            gpus=set_row(self.gpus, turn, 0),
            load=jnp.maximum(self.load - own, 0),
        )

    def given(self, turn: Int[Array, ""], gpus: Int[Array, " nodes"]) -> "Draft":
        """Gives a job that many of each node's free GPUs."""
        rows, left = [], gpus
        for row in self.turn:
            takes = (row == FREE) & (left > 0)
            rows.append(jnp.where(takes, turn, row))
            left -= takes
        held = get_row(self.gpus, turn) + gpus.sum()
        return self.replace(turn=jnp.stack(rows), gpus=set_row(self.gpus, turn, held))

    def with_traffic(
        self, fabric: Fabric, turn: Int[Array, ""], pace: Pace, slowness: Float[Array, " nodes"]
    ) -> "Draft":
        """Puts the traffic of a job that has just been placed on its links."""
        held = self.held_by(turn)
        crossed, slowest = fabric.crossed_by(held), -least(jnp.where(held > 0, -slowness, -1))
        seconds = pace.seconds(slowest, fabric.bandwidth_of(crossed))
        sending = pace.edge_bytes / seconds * fabric.is_visible
        return self.replace(
            sending=set_row(self.sending, turn, sending),
            load=self.load + jnp.where(crossed, sending / fabric.capacity, 0),
        )

    def gpu_job(
        self, observation: Observation, slots: Int[Array, " turns"]
    ) -> Int[Array, "nodes bays"]:
        turn = self.turn.T
        others = jnp.where(turn == FREE, IDLE, observation.gpu_job)
        return jnp.where(turn >= 0, gather(slots, turn), others)
