"""A cluster as a user describes it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from ..errors import InputError, as_tuple, check_count, check_number
from .cluster import Cluster, Topology
from .layout import Layout, NodeLabels
from .scaling import Scaled, scaled

BYTES_PER_GIGABIT = 1e9 / 8
MAX_NODES = 131_072
MAX_GPUS = 1_048_576
MAX_GPUS_PER_NODE = 4_096
MAX_MEASURED_NODES = 2_048
MAX_LEVELS = 8  # of switches
_BY_NODE = (
    "gpus_per_node",
    "gpu_type",
    "cpus_per_node",
    "memory_gb",
    "inside_node_gbps",
    "nic_gbps",
)


@dataclass(frozen=True, kw_only=True)
class ClusterSpec:
    """A cluster's settings. A list in place of a value divides the nodes into equal groups.

    The defaults are the testbed of the Pollux measurements, with the bandwidths that its
    all-reduce achieved. The racks and their uplinks are assumed.
    """

    nodes: int = 16
    gpus_per_node: int | Sequence[int] = 4
    gpu_type: str | Sequence[str] = "t4"
    cpus_per_node: float | Sequence[float] = 48
    memory_gb: float | Sequence[float] = 192
    nodes_per_rack: int = 4
    # The racks under each switch of the next level. A list adds further levels above that one.
    racks_per_block: int | Sequence[int] | None = None
    inside_node_gbps: float | Sequence[float] = 16
    nic_gbps: float | Sequence[float] = 4.5
    # A rack's uplink. A list adds the levels above; those it omits carry all the links below them.
    uplink_gbps: float | Sequence[float] = 9
    scale: float = 1.0  # so many times the GPUs of each type and partition
    file: str | Sequence[str] | None = None
    layout: Layout | None = None  # from the files, or from `cluster.bandwidth_gbps`

    def build(self) -> Cluster:
        if (spec := self.at_scale()) is not self:
            return spec.build()
        gpus, type_names = self._gpus(), self._type_names()
        gpu_types = tuple(dict.fromkeys(type_names))
        gpu_type = np.array([gpu_types.index(name) for name in type_names], np.int32)
        switches = self._switches()
        rack = switches[0]
        largest_first = np.append(0, np.cumsum(np.sort(gpus)[::-1]))
        fewest_nodes = np.searchsorted(largest_first, np.arange(gpus.sum() + 1))
        most_under_link = [gpus.max(), *(np.bincount(level, gpus).max() for level in switches)]
        return Cluster(
            has_gpu=jax.device_put(np.arange(gpus.max()) < gpus[:, None]),
            gpu_type=jax.device_put(gpu_type),
            cpus=jax.device_put(self._numbers("cpus_per_node")),
            memory_gb=jax.device_put(self._numbers("memory_gb")),
            rack=jax.device_put(rack),
            topology=self._topology(switches),
            fewest_nodes=jax.device_put(fewest_nodes.astype(np.int32)),
            most_gpus_under_link=jax.device_put(np.array(most_under_link, np.int32)),
            gpu_types=gpu_types,
            num_racks=int(rack[-1]) + 1,
            largest_pool=int(np.bincount(gpu_type, gpus).max()),
        )

    @property
    def notes(self) -> list[str]:
        """What was assumed in reading the files, and what `scale` changes."""
        notes = [] if self.layout is None else list(self.layout.notes)
        return notes if self.scale == 1 else [*notes, self._copies().note]

    def at_scale(self) -> "ClusterSpec":
        """Gives the same cluster with `scale` applied to its nodes and to its layout."""
        check_count("cluster.nodes", self.nodes, 1, MAX_NODES)
        if check_number("cluster.scale", self.scale, 1e-3, 1e3) == 1:
            return self
        source, gpus, _ = self._copies()
        by_node: dict[str, Any] = {
            key: np.array(self._by_node(key), object)[source].tolist() for key in _BY_NODE
        }
        by_node["gpus_per_node"] = gpus.tolist()
        layout = None if self.layout is None else self.layout.of_nodes(source)
        return dataclasses.replace(self, **by_node, nodes=len(source), layout=layout, scale=1.0)

    def _copies(self) -> Scaled:
        nodes = math.floor(self.nodes * self.scale + 0.5)
        check_count("cluster.nodes times cluster.scale", nodes, 1, MAX_NODES)
        if self.layout is not None and self.layout.measured_gbps is not None:
            raise InputError("cluster.scale cannot change a cluster whose bandwidths were measured")
        partitions = {} if self.layout is None else self.layout.partitions
        labels = NodeLabels() if self.layout is None else self.layout.labels
        return scaled(self._gpus(), self._type_names(), partitions, labels, self.scale)

    def _gpus(self) -> Int[np.ndarray, " nodes"]:
        sizes = self._by_node("gpus_per_node")
        gpus = np.array(
            [check_count("cluster.gpus_per_node", size, 0, MAX_GPUS_PER_NODE) for size in sizes]
        )
        if not 1 <= self.nodes * gpus.max() <= MAX_GPUS:
            raise InputError(
                f"cluster.nodes times cluster.gpus_per_node must be between 1 and {MAX_GPUS:,}, "
                f"not {self.nodes * gpus.max():,}"
            )
        return gpus

    def _type_names(self) -> list[str]:
        return [str(name).lower() for name in self._by_node("gpu_type")]

    def _switches(self) -> Int[np.ndarray, "levels nodes"]:
        per_rack = check_count("cluster.nodes_per_rack", self.nodes_per_rack, 1, MAX_NODES)
        levels = [np.arange(self.nodes, dtype=np.int32) // per_rack]
        if self.layout is not None and self.layout.switches is not None:
            levels = list(self.layout.switches)
        counts = () if self.racks_per_block is None else as_tuple(self.racks_per_block)
        if counts and len(levels) > 1:
            raise InputError("cluster.racks_per_block cannot change the levels of cluster.file")
        if len(counts) >= MAX_LEVELS:
            raise InputError(f"cluster.racks_per_block may list at most {MAX_LEVELS - 1} levels")
        for count in counts:
            levels.append(levels[-1] // check_count("cluster.racks_per_block", count, 1, MAX_NODES))
        return np.array(levels)

    def _topology(self, switches: Int[np.ndarray, "levels nodes"]) -> Topology:
        given = [check_number("cluster.uplink_gbps", x, 1e-3) for x in as_tuple(self.uplink_gbps)]
        if not 1 <= len(given) <= len(switches):
            raise InputError(
                f"cluster.uplink_gbps lists {len(given)} levels, but there are {len(switches)}"
            )
        below = np.arange(self.nodes)
        links, gigabits = [below], [self._numbers("nic_gbps")]
        for level, numbers in enumerate(switches):
            carried = np.bincount(numbers[np.unique(below, return_index=True)[1]], gigabits[-1])
            links.append(sum(map(len, gigabits)) + numbers)
            gigabits.append(np.full(len(carried), given[level]) if level < len(given) else carried)
            below = numbers
        measured = None
        if self.layout is not None and self.layout.measured_gbps is not None:
            between = np.where(np.eye(self.nodes, dtype=bool), 0, self.layout.measured_gbps)
            measured = jax.device_put(between.astype(np.float32) * BYTES_PER_GIGABIT)
        return Topology(
            inside_node=jax.device_put(self._numbers("inside_node_gbps") * BYTES_PER_GIGABIT),
            link_above=jax.device_put(np.array(links, np.int32)),
            capacity=jax.device_put(
                np.concatenate(gigabits).astype(np.float32) * BYTES_PER_GIGABIT
            ),
            measured=measured,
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


CLUSTER_KEYS = tuple(key.name for key in dataclasses.fields(ClusterSpec) if key.name != "layout")
MATRIX_KEY = "bandwidth_gbps"  # kept in `layout`, which a run's config records by its digest
