"""Reads the files that describe a cluster, recognising each by its content, and joins them."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..cluster.features import is_of_type
from ..cluster.layout import Layout, NodeLabels
from ..cluster.rules import SiteRules
from ..errors import InputError, as_tuple
from .formats.kubernetes import is_kubernetes
from .text import read_text
from .topologies import (
    kubernetes,
    matrices,
    nvidia_smi,
    sinfo,
    slurm_accounts,
    slurm_json,
    slurm_nodes,
    slurm_topology,
    tables,
    yaml_files,
)
from .topologies.description import MAX_BYTES, Description

_PASTED = re.compile(r"(?m)\x1b\[[\d;]*m|^```\w*")  # a terminal's colours, and Markdown's fences
_MAX_FEATURE_CELLS = 2**28
# A test of a file's text, and the reader for it. The first that passes is used.
_READERS = (
    (is_kubernetes, kubernetes.read_kubernetes_nodes),
    (slurm_json.is_slurm_json, slurm_json.read_slurm_json),
    (slurm_accounts.is_accounts, slurm_accounts.read_accounts),
    (slurm_topology.is_topology_conf, slurm_topology.read_topology_conf),
    (slurm_nodes.has_node_names, slurm_nodes.read_nodes),
    (nvidia_smi.is_nvidia_smi, nvidia_smi.read_nvidia_smi),
    (sinfo.is_sinfo, sinfo.read_sinfo),
    (yaml_files.is_yaml, yaml_files.read_yaml),
)


def describe(path: Path) -> Description:
    text = _PASTED.sub("", read_text(path, MAX_BYTES))
    for is_its_kind, read in _READERS:
        if is_its_kind(text):
            return read(path, text)
    try:
        return tables.read_node_table(path, text)
    except InputError:
        # A table of nodes with a fault in it must not pass for a matrix because it is square.
        matrix = matrices.read_bandwidths(path, text, needs_labels=tables.has_node_header(text))
        if matrix is None:
            raise
        return matrix


def cluster_keys(
    files: Sequence[Description], known_types: Collection[str], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Joins the files into `cluster.` keys and their `layout`. Later files prevail.

    `defaults` has the values for nodes of which the files say less than of the others.
    """
    keys = {key: value for file in files for key, value in file.keys.items()}
    knobs = {key: value for file in files for key, value in file.slurm_knobs.items()}
    notes = [note for file in files for note in file.notes]
    nodes, switches, measured = _joined(files, notes), None, None
    labels = NodeLabels()
    if nodes is not None:
        if "switches" in nodes:
            nodes, switches = _in_network_order(nodes)
        unsure = [key for file in files for key in file.unenforced]
        labels = _labels(files, nodes)._replace(
            unsure_keys=(*nodes.columns[nodes.isna().any()], *unsure)
        )
        if "gpu_type" in nodes:
            default = str(defaults["gpu_type"])
            nodes["gpu_type"] = _with_profiles(nodes, known_types, default, notes)
        for key in nodes.columns[nodes.isna().any()]:
            value = as_tuple(keys.get(key, defaults[key]))[0]
            notes.append(
                f"Nodes without their own {key} have {value}: {nodes[key].isna().sum():,}."
            )
            nodes[key] = nodes[key].astype(object).where(nodes[key].notna(), value)
        if "gpus_per_node" in nodes:
            nodes["gpus_per_node"] = nodes["gpus_per_node"].astype(int)
        keys |= {key: tuple(nodes[key].tolist()) for key in nodes} | {"nodes": len(nodes)}
    for file in [file for file in files if file.measured_gbps is not None][-1:]:
        measured = _measured(file, nodes, _unused(files))
        if keys.setdefault("nodes", len(measured)) != len(measured):
            raise InputError(f"{file.path}: has {len(measured):,} rows for {keys['nodes']} nodes")
        keys = _under_matrix(measured, switches is None) | keys
    times = {name: own for file in files for name, own in file.partition_times.items()}
    partitions = {} if nodes is None else _partitions(files, nodes)
    tables = [*(file.measured_gbps for file in files), nodes]
    indices = [table.index for table in tables if table is not None][-1:]
    names = [str(name) for own in indices if not isinstance(own, pd.RangeIndex) for name in own]
    layout = Layout(switches, measured, notes, knobs, partitions, times, names, labels)
    layout.rules = SiteRules.joined(file.rules for file in files)
    return keys | {"layout": layout}


def _partitions(files: Sequence[Description], nodes: pd.DataFrame) -> dict[str, np.ndarray]:
    """Marks the nodes of each partition."""
    listed = {name: own for file in files for name, own in file.partitions.items()}
    return {name: np.asarray(nodes.index.isin(own)) for name, own in listed.items()}


def _labels(files: Sequence[Description], nodes: pd.DataFrame) -> NodeLabels:
    listed = {name: own for file in files for name, own in file.features.items()}
    if len(listed) * len(nodes) > _MAX_FEATURE_CELLS:
        raise InputError(
            f"cluster.file: {len(listed):,} features times {len(nodes):,} nodes are past the limit "
            f"of {_MAX_FEATURE_CELLS:,}; delete the features that no job asks for"
        )
    kinds = nodes.get("gpu_type", pd.Series("", nodes.index)).fillna("")
    defaults = [file.default_partition for file in files if file.default_partition]
    return NodeLabels(
        {name: np.asarray(nodes.index.isin(own)) for name, own in listed.items()},
        {name: np.asarray(kinds == name) for name in kinds.unique() if name},
        "".join(defaults[-1:]),
        tuple(name for file in files for name in file.exclusive_partitions),
        "cpus_per_node" in nodes and bool(nodes["cpus_per_node"].notna().all()),
        {key: value for file in files for key, value in file.read_keys.items()},
        {name: level for file in files for name, level in file.levels.items()},
    )


def _unused(files: Sequence[Description]) -> list[str]:
    return [name for file in files for name in file.unused_nodes]


def _joined(files: Sequence[Description], notes: list[str]) -> pd.DataFrame | None:
    unused = _unused(files)
    named = [(f.path, f.nodes.drop(unused, errors="ignore")) for f in files if f.nodes is not None]
    if not named:
        return None
    # A site's list of nodes has login and CPU nodes, which its other files often leave out.
    names = [set(table.index) for _, table in named]
    idle = {
        name
        for _, table in named
        if "gpus_per_node" in table
        for name in table.index[table["gpus_per_node"] == 0]
    } - set.intersection(*names)
    if idle:
        notes.append(f"Nodes without GPUs that not every file names are left out: {len(idle):,}.")
    (first, nodes), *others = [(path, table[~table.index.isin(idle)]) for path, table in named]
    nodes = nodes.copy()
    for path, table in others:
        _check_same_nodes(first, nodes.index, path, table.index)
        for key in table:
            nodes[key] = table[key].fillna(nodes[key]) if key in nodes else table[key]
    if nodes.index.empty:
        raise InputError(f"{first}: none of its nodes has a GPU or is in the other files")
    return nodes


def _check_same_nodes(first: object, names: pd.Index, second: object, others: pd.Index) -> None:
    for name in names.symmetric_difference(others)[:1]:
        has, lacks = (first, second) if name in names else (second, first)
        raise InputError(f"the node {name!r} is in {has}, but not in {lacks}")


def _in_network_order(nodes: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Sorts the nodes by switch, and numbers the switches of each level from the racks up."""
    paths = nodes.pop("switches")
    depth = max(map(len, paths))
    # A switch is known by its whole path, and a short branch keeps its last switch.
    levels = [pd.factorize(paths.map(lambda path, n=n: path[:n]))[0] for n in range(depth, 0, -1)]
    order = np.lexsort(levels)
    numbers = [pd.factorize(level[order])[0] for level in levels]
    above = [level for level in numbers[1:] if level.any()]  # nothing crosses the root
    return nodes.iloc[order].copy(), np.array([numbers[0], *above], np.int32)


def _with_profiles(
    nodes: pd.DataFrame, known: Collection[str], default: str, notes: list[str]
) -> pd.Series:
    def known_as(name: str) -> str | None:
        return next((kind for kind in known if is_of_type(name, kind)), None)

    has_gpus = nodes.get("gpus_per_node", pd.Series(1, nodes.index)) > 0
    kinds = nodes["gpu_type"].map(known_as).where(has_gpus)
    if len(unknown := nodes["gpu_type"][has_gpus & kinds.isna()].replace("", "(unnamed)").unique()):
        notes.append(f"GPU types without profiles run as {default}: {', '.join(unknown[:10])}.")
    kinds = kinds.mask(has_gpus & kinds.isna(), default)
    return kinds.fillna(kinds.dropna().iloc[0] if has_gpus.any() else default)


def _measured(file: Description, nodes: pd.DataFrame | None, unused: list[str]) -> np.ndarray:
    matrix = file.measured_gbps
    assert matrix is not None
    if nodes is not None:
        if isinstance(matrix.index, pd.RangeIndex):
            raise InputError(f"{file.path}: must name its nodes, to be joined with another file")
        _check_same_nodes(
            "the other files", nodes.index, file.path, matrix.index.difference(unused)
        )
        matrix = matrix.loc[nodes.index, nodes.index]
    return np.asarray(matrix, np.float64)


def _under_matrix(measured: np.ndarray, one_rack: bool) -> dict[str, Any]:
    """Links that are no narrower than what was measured across them."""
    between = np.where(np.eye(len(measured), dtype=bool), 0, measured)
    nics = between.max(axis=1)
    keys: dict[str, Any] = {"nic_gbps": tuple(nics.tolist()), "uplink_gbps": float(nics.sum())}
    if (np.diag(measured) > 0).all():
        keys["inside_node_gbps"] = tuple(np.diag(measured).tolist())
    return keys | ({"nodes_per_rack": len(measured)} if one_rack else {})
