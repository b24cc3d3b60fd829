"""Each node's place in the network and in Slurm's partitions, as read from a cluster's files."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from .rules import SiteRules


class PartitionTimes(NamedTuple):
    """A partition's `MaxTime` and `DefaultTime` in seconds, with NaN for one that is not set."""

    max_time: float
    default_time: float


class NodeLabels(NamedTuple):
    """What else a cluster's files say that limits where a job may run."""

    features: Mapping[str, Bool[np.ndarray, " nodes"]] = {}  # by name, in lower case
    gpu_names: Mapping[str, Bool[np.ndarray, " nodes"]] = {}  # the types, as the site names them
    default_partition: str = ""
    exclusive: tuple[
        str, ...
    ] = ()  # the partitions whose jobs get whole nodes; '' for no partition
    has_cpus: bool = False  # whether the files count the nodes' CPUs
    read_keys: Mapping[str, object] = {}  # defaults for `read.`, on how jobs share the GPUs
    levels: Mapping[str, int] = {}  # of the network, by the site's names; a rack's is 1
    # The `cluster.` keys that the files give for only some nodes, or say are not enforced.
    unsure_keys: tuple[str, ...] = ()

    def of_nodes(self, nodes: Int[np.ndarray, " copies"]) -> "NodeLabels":
        return self._replace(
            features={name: has_node[nodes] for name, has_node in self.features.items()},
            gpu_names={name: has_node[nodes] for name, has_node in self.gpu_names.items()},
        )


class Layout:
    """The switches above each node, the bandwidths measured between nodes, and the partitions.

    The first row of `switches` numbers each node's rack, and each further row the next level up.
    """

    rules = SiteRules()

    def __init__(
        self,
        switches: Int[np.ndarray, "levels nodes"] | None,
        measured_gbps: Float[np.ndarray, "nodes nodes"] | None,
        notes: Sequence[str],
        slurm_knobs: Mapping[str, object],  # that `slurm.conf` sets
        partitions: Mapping[str, Bool[np.ndarray, " nodes"]],
        partition_times: Mapping[str, PartitionTimes],  # the default partition's also under ''
        names: Sequence[str],  # of the nodes, or none
        labels: NodeLabels,
    ) -> None:
        self.switches, self.measured_gbps, self.notes = switches, measured_gbps, tuple(notes)
        self.slurm_knobs, self.names, self.labels = dict(slurm_knobs), tuple(names), labels
        self.partitions, self.partition_times = dict(partitions), dict(partition_times)

    def of_nodes(self, nodes: Int[np.ndarray, " copies"]) -> "Layout":
        """Gives the layout of copies of these nodes, each in its node's rack and partitions."""
        assert self.measured_gbps is None
        copies = copy.copy(self)
        copies.partitions = {name: has_node[nodes] for name, has_node in self.partitions.items()}
        copies.names = self.names and tuple(self.names[node] for node in nodes)
        copies.labels = self.labels.of_nodes(nodes)
        if self.switches is not None:
            levels = [np.unique(level[nodes], return_inverse=True)[1] for level in self.switches]
            copies.switches = np.array(levels, np.int32)
        return copies

    def __str__(self) -> str:
        arrays = (self.switches, self.measured_gbps, *self.partitions.values())
        content = b"".join(array.tobytes() for array in arrays if array is not None)
        content += ",".join([*self.partitions, *self.names]).encode()
        if self.labels.features or self.labels.exclusive:
            content += b"".join(nodes.tobytes() for nodes in self.labels.features.values())
            content += ",".join([*self.labels.features, *self.labels.exclusive]).encode()
        content += b"" if self.rules == SiteRules() else repr(self.rules).encode()
        return f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"
