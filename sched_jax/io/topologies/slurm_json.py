"""The nodes in the output of `sinfo --json` and of `scontrol show nodes --json`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...cluster.layout import PartitionTimes
from ..formats.json_lists import expecting, objects, slurm_number
from .description import Description
from .slurm import gpus_in_gres
from .slurm_nodes import Entry, Node, described_nodes

_GROUPS = re.compile(r'"sinfo"\s*:\s*\[')
# Until Slurm 23.02, sinfo listed single nodes as scontrol does.
_NODES = re.compile(r'"nodes"\s*:\s*\[')
_SLURMS_OWN = re.compile(r'"(meta|errors|real_memory)"\s*:')


def is_slurm_json(text: str) -> bool:
    return bool(_GROUPS.search(text) or (_NODES.search(text) and _SLURMS_OWN.search(text)))


def read_slurm_json(path: Path, text: str) -> Description:
    times: dict[str, PartitionTimes] = {}
    entries = list(_entries(path, text, times))
    described = described_nodes(path, "slurm_json", entries)
    described.partition_times = times
    if any(len(names) > 1 and node.gpus for _, names, node in entries):
        described.notes.append(
            "sinfo --json gives a group of nodes the GPUs of its first, though the others may "
            "have more or fewer; sinfo -N --json lists each node."
        )
    return described


def _entries(path: Path, text: str, times: dict[str, PartitionTimes]) -> Iterator[Entry]:
    """Yields the nodes, and adds to `times` the limits of their partitions."""
    are_groups = bool(_GROUPS.search(text))
    for line, entry in objects(path, text, "sinfo" if are_groups else "nodes"):
        where = f"{path}, line {line}"
        with expecting("a node as sinfo --json gives it", where):
            found = _group(entry, where, times) if are_groups else _single(entry, where)
        yield found


def _single(entry: Any, where: str) -> Entry:
    node = Node(
        gpus_in_gres(entry["gres"] or "", where),
        slurm_number(entry.get("cpus")),
        slurm_number(entry.get("real_memory")),
        f"{entry.get('state')} {entry.get('state_flags')}",
        _names(entry.get("partitions") or []),
        _features(entry.get("features")),
    )
    return where, list(_names([entry["name"]])), node


def _group(entry: Any, where: str, times: dict[str, PartitionTimes]) -> Entry:
    partition = entry.get("partition") or {}
    names = _names([partition["name"]] if partition.get("name") else [])
    for name in names:
        minutes = (partition.get(key, {}).get("time") for key in ("maximums", "defaults"))
        times[name] = PartitionTimes(*(60 * slurm_number(each) or math.nan for each in minutes))
    node = Node(
        gpus_in_gres(entry["gres"]["total"] or "", where),
        slurm_number(entry.get("cpus", {}).get("minimum")),
        slurm_number(entry.get("memory", {}).get("minimum")),
        str(entry.get("node", {}).get("state")),
        names,
        _features(entry.get("features", {}).get("total")),
    )
    return where, list(_names(entry["nodes"]["nodes"])), node


def _features(given: object) -> str:
    """Slurm gives them as a list or as text, by its release."""
    return ",".join(_names(given)) if isinstance(given, list) else str(given or "")


def _names(values: object) -> tuple[str, ...]:
    if not (isinstance(values, list) and all(isinstance(name, str) and name for name in values)):
        raise TypeError(f"{str(values)[:40]} is not a list of names")
    return tuple(values)
