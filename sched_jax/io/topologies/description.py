"""What one file says of a cluster."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ...cluster.layout import PartitionTimes
from ...cluster.rules import SiteRules

MAX_BYTES = 64 * 2**20  # of one file


@dataclass
class Description:
    path: Path | str  # or the key that gave it
    format: str
    keys: dict[str, Any] = field(default_factory=dict)  # `cluster.` keys that hold for all nodes
    # By node name: any `cluster.` keys that differ, and `switches`, from the top down to the rack.
    # A number that the file gives for only some nodes is NaN for the others.
    nodes: pd.DataFrame | None = None
    measured_gbps: pd.DataFrame | None = None  # with a RangeIndex if the nodes have no names
    notes: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # for `inspect`
    levels: dict[str, int] = field(default_factory=dict)  # by the file's names; a rack's is 1
    read_keys: dict[str, Any] = field(default_factory=dict)  # on how jobs share its GPUs
    # Why the scenario's GPUs a node would be wrong here; an error unless something else gives them.
    lacks_gpus: str | None = None
    slurm_knobs: dict[str, Any] = field(default_factory=dict)
    partitions: dict[str, list[str]] = field(default_factory=dict)  # the nodes of each
    partition_times: dict[str, PartitionTimes] = field(default_factory=dict)
    default_partition: str = ""
    exclusive_partitions: list[str] = field(default_factory=list)  # their jobs get whole nodes
    unenforced: tuple[str, ...] = ()  # `cluster.` keys by which the scheduler holds no job back
    features: dict[str, list[str]] = field(default_factory=dict)  # the nodes that have each
    rules: SiteRules = field(default_factory=SiteRules)
    unused_nodes: set[str] = field(default_factory=set)  # left out of the other files too
