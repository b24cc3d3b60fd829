"""A cluster as a user describes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from ..errors import InputError, as_tuple, check_count, check_number
from .cluster import Cluster, Topology

BYTES_PER_GIGABIT = 1e9 / 8
MAX_NODES = 16_384
MAX_GPUS = 65_535  # the engine counts a job's GPUs in 16 bits
MAX_GPUS_PER_NODE = 4_096


@dataclass(frozen=True, kw_only=True)
class ClusterSpec:
    """Nodes in racks. A list in place of a value splits the nodes into that many equal runs.

    The defaults are the testbed of the Pollux measurements, with the bandwidths that its
    all-reduce achieved. The racks and their uplinks are assumed.
    """

    nodes: int = 16
    gpus_per_node: int | Sequence[int] = 4
    gpu_type: str | Sequence[str] = "t4"
    cpus_per_node: float | Sequence[float] = 48
    memory_gb: float | Sequence[float] = 192
    nodes_per_rack: int = 4
    inside_node_gbps: float | Sequence[float] = 16
    nic_gbps: float | Sequence[float] = 4.5
    uplink_gbps: float = 9

    def build(self) -> Cluster:
        nodes = check_count("cluster.nodes", self.nodes, 1, MAX_NODES)
        per_rack = check_count("cluster.nodes_per_rack", self.nodes_per_rack, 1, MAX_NODES)
        sizes = self._by_node("gpus_per_node")
        gpus = np.array(
            [check_count("cluster.gpus_per_node", size, 0, MAX_GPUS_PER_NODE) for size in sizes]
        )
        if not 1 <= nodes * gpus.max() <= MAX_GPUS:
            raise InputError(
                f"cluster.nodes times cluster.gpus_per_node must be between 1 and {MAX_GPUS:,}, "
                f"not {nodes * gpus.max():,}"
            )
        type_names = [str(name).lower() for name in self._by_node("gpu_type")]
        gpu_types = tuple(dict.fromkeys(type_names))
        gpu_type = np.array([gpu_types.index(name) for name in type_names], np.int32)
        rack = np.arange(nodes, dtype=np.int32) // per_rack
        num_racks = int(rack[-1]) + 1
        uplink = check_number("cluster.uplink_gbps", self.uplink_gbps, 1e-3)
        gigabits = np.append(self._numbers("nic_gbps"), np.full(num_racks, uplink, np.float32))
        topology = Topology(
            inside_node=jnp.asarray(self._numbers("inside_node_gbps") * BYTES_PER_GIGABIT),
            link_above=jnp.asarray(np.stack([np.arange(nodes, dtype=np.int32), nodes + rack])),
            capacity=jnp.asarray(gigabits * BYTES_PER_GIGABIT),
        )
        largest_first = np.append(0, np.cumsum(np.sort(gpus)[::-1]))
        fewest_nodes = np.searchsorted(largest_first, np.arange(gpus.sum() + 1))
        most_under_link = [gpus.max(), np.bincount(rack, gpus).max()]
        return Cluster(
            has_gpu=jnp.asarray(np.arange(gpus.max()) < gpus[:, None]),
            gpu_type=jnp.asarray(gpu_type),
            cpus=jnp.asarray(self._numbers("cpus_per_node")),
            memory_gb=jnp.asarray(self._numbers("memory_gb")),
            rack=jnp.asarray(rack),
            topology=topology,
            fewest_nodes=jnp.asarray(fewest_nodes.astype(np.int32)),
            most_gpus_under_link=jnp.asarray(np.array(most_under_link, np.int32)),
            gpu_types=gpu_types,
            num_racks=num_racks,
            largest_pool=int(np.bincount(gpu_type, gpus).max()),
        )

    def _by_node(self, key: str) -> list[object]:
        values = as_tuple(getattr(self, key))
        if not values or self.nodes % len(values):
            raise InputError(
                f"cluster.{key} lists {len(values)} values, which do not divide {self.nodes} nodes"
            )
        return [value for value in values for _ in range(self.nodes // len(values))]

    def _numbers(self, key: str) -> np.ndarray:
        values = [check_number(f"cluster.{key}", value, 1e-3) for value in self._by_node(key)]
        return np.array(values, np.float32)
