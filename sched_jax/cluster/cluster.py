"""The cluster and its network, as pytrees. Bandwidths are in bytes a second."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from ..backend.pytree import PyTreeNode
from ..backend.rows import gather, get_row
from .site import Site

NIC_LEVEL = 0
RACK_LEVEL = 1
FLEET_GPUS = 2**16  # from this size on, the engine and the placers work on a part at a time


def mean_over_nodes(
    values: Float[Array, "*rows nodes"], is_real: Bool[Array, " nodes"] | None
) -> Float[Array, "*rows"]:
    """Averages over the nodes, leaving out those that only pad the cluster."""
    if is_real is None:
        return values.mean(axis=-1)
    return jnp.where(is_real, values, 0).sum(axis=-1) / is_real.sum()


class Topology(PyTreeNode):
    """A tree of full-duplex links. Nodes under one link are numbered consecutively."""

    inside_node: Float[Array, " nodes"]  # NVLink or PCIe
    link_above: Int[Array, "levels nodes"]  # each node's NIC, its rack's uplink, and so on up
    capacity: Float[Array, " links"]
    measured: Float[Array, "nodes nodes"] | None = None  # a limit for each pair of nodes

    @property
    def upper_levels(self) -> range:
        """The levels above the racks."""
        return range(RACK_LEVEL + 1, self.link_above.shape[-2])

    def widest(self, level: int) -> Float[Array, ""]:
        return gather(self.capacity, self.link_above[level]).max()

    @property
    def bandwidth(self) -> Float[Array, "nodes nodes"]:
        """The slowest link between each pair of nodes. The diagonal is the bandwidth in a node."""
        return self._bandwidth(self.link_above[:, :, None], self.measured)

    def bandwidth_from(self, node: Int[Array, ""]) -> Float[Array, " nodes"]:
        """Gives one row of the bandwidth matrix, without computing the others."""
        own_links = get_row(self.link_above.T, node)[:, None, None]
        return self._bandwidth(own_links, get_row(self.measured, node))[0]

    def _bandwidth(
        self, own_links: Int[Array, "levels rows 1"], measured: Array | None
    ) -> Float[Array, "rows nodes"]:
        links = self.link_above[:, None, :]
        apart = own_links != links
        narrower = jnp.minimum(gather(self.capacity, own_links), gather(self.capacity, links))
        matrix = jnp.where(apart, narrower, jnp.inf).min(axis=0)
        if measured is not None:
            matrix = jnp.minimum(matrix, measured)
        return jnp.where(apart[NIC_LEVEL], matrix, self.inside_node)


class Cluster(PyTreeNode):
    """Nodes of GPUs. A GPU is addressed by its node and its bay in that node."""

    has_gpu: Bool[Array, "nodes bays"]  # nodes with fewer GPUs leave their last bays empty
    gpu_type: Int[Array, " nodes"]  # index into `gpu_types`
    cpus: Float[Array, " nodes"]
    memory_gb: Float[Array, " nodes"]
    rack: Int[Array, " nodes"]
    topology: Topology
    fewest_nodes: Int[Array, " gpus_plus_one"]  # the nodes needed for 0, 1, 2, ... GPUs
    most_gpus_under_link: Int[Array, " levels"]
    gpu_types: tuple[str, ...] = struct.field(pytree_node=False)
    num_racks: int = struct.field(pytree_node=False)
    largest_pool: int = struct.field(pytree_node=False)  # the most GPUs of one type
    # In a batch of different clusters, the smaller ones end in nodes that only pad the arrays.
    is_real: Bool[Array, " nodes"] | None = None
    # The sets of nodes to which jobs are limited, for `Request.nodes`. The first has every node.
    node_sets: Bool[Array, "sets nodes"] | None = None
    is_subset: Bool[Array, "sets sets"] | None = None  # whether the row's set is in the column's
    # Quotas may show a policy all the nodes, of whose GPUs it may use only so many.
    gpu_limit: Int[Array, ""] | None = None
    site: Site | None = None  # its accounts, partitions and QOS, for a policy that heeds them

    @property
    def num_nodes(self) -> int:
        return self.has_gpu.shape[0]

    @property
    def is_fleet(self) -> bool:
        return self.has_gpu.size >= FLEET_GPUS

    @property
    def num_gpus(self) -> Any:
        """The number of GPUs: an int, or a traced number if the cluster is padded."""
        if self.is_real is None:
            return len(self.fewest_nodes) - 1
        gpus = jnp.sum(self.has_gpu, dtype=jnp.int32)
        return gpus if self.gpu_limit is None else jnp.minimum(gpus, self.gpu_limit)

    @property
    def node_size(self) -> Any:
        """The GPUs of the largest node: an int, or a traced number if the cluster is padded."""
        if self.is_real is None:
            return self.has_gpu.shape[1]
        return jnp.sum(self.has_gpu, axis=1, dtype=jnp.int32).max()

    def with_gpus(self, has_gpu: Bool[Array, "nodes bays"]) -> "Cluster":
        """Gives the cluster that has only these of its GPUs."""
        # With this mask, the cluster counts its GPUs rather than reading an array's length.
        is_real = jnp.ones(self.num_nodes, bool) if self.is_real is None else self.is_real
        return self.replace(has_gpu=has_gpu, is_real=is_real)

    def with_node_sets(self, sets: Bool[np.ndarray, "sets nodes"]) -> "Cluster":
        """Gives the cluster whose jobs may be limited to these sets. It runs on the host."""
        is_subset = sets.astype(np.float32) @ (~sets).T.astype(np.float32) == 0
        return self.replace(node_sets=jax.device_put(sets), is_subset=jax.device_put(is_subset))

    def best_case(
        self, gpus: Int[Array, "*shape"]
    ) -> tuple[Int[Array, "*shape"], Float[Array, "*shape"]]:
        """Returns the fewest nodes and the highest bandwidth possible for a job of this size."""
        topology = self.topology
        nodes = gather(self.fewest_nodes, gpus)
        bandwidth = jnp.full(gpus.shape, topology.inside_node.max())
        for level in range(len(topology.link_above)):
            widest = topology.widest(level)
            must_cross = gpus > self.most_gpus_under_link[level]
            bandwidth = jnp.minimum(bandwidth, jnp.where(must_cross, widest, jnp.inf))
        if topology.measured is not None:
            widest = jnp.where(jnp.eye(self.num_nodes, dtype=bool), 0, topology.measured).max()
            bandwidth = jnp.minimum(bandwidth, jnp.where(nodes > 1, widest, jnp.inf))
        return nodes, bandwidth
