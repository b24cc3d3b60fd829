"""YAML files: one of our own with the `cluster.` keys, or Slurm's `topology.yaml`."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from ...cluster.spec import CLUSTER_KEYS, MATRIX_KEY, MAX_MEASURED_NODES
from ...errors import InputError, check_choice
from ..table import Table, normal
from . import node_columns
from .description import Description
from .matrices import bandwidths_from_array
from .slurm_topology import is_topology_yaml, read_topology_yaml
from .tables import nodes_of

_MAX_CHARACTERS = 2**21
_KEYS = (*(key for key in CLUSTER_KEYS if key != "file"), MATRIX_KEY)


def is_yaml(text: str) -> bool:
    keys = "|".join(("cluster", "file", *_KEYS))
    ours, slurms = rf'[ {{]*"?({keys})', r'[ \[]*[-{][ {]*"?(topology|cluster_default)'
    return bool(re.search(rf'(?m)(?:^|\r)(?:{ours}|{slurms})"? *:', text[:65_536]))


def read_yaml(path: Path, text: str) -> Description:
    """Reads either kind. Among our keys, `nodes` may be a list of rows as of a table of nodes."""
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path}: past the limit of 2 MiB for YAML")
    try:
        # Every value stays text, so that a name such as 010 or no does.
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: broken YAML ({' '.join(str(error).split())[:200]})") from error
    if is_topology_yaml(content):
        return read_topology_yaml(path, content)
    content = content.get("cluster", content) if isinstance(content, dict) else None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected keys such as nodes and gpus_per_node")
    if "meta" in content or "errors" in content:
        raise InputError(f"{path}: give the output of sinfo or scontrol with --json, not --yaml")
    rows = content.pop("nodes") if isinstance(content.get("nodes"), list) else None
    described = Description(path, "") if rows is None else nodes_of(_as_table(path, rows), "name")
    for key, value in content.items():
        check_choice(f"key in {path}", key, _KEYS)
        if key == MATRIX_KEY:
            described.measured_gbps = _matrix(f"{path}: {key}", value, described.nodes)
        elif isinstance(value, list):
            described.keys[key] = tuple(_scalar(path, key, each) for each in value)
        else:
            described.keys[key] = _scalar(path, key, value)
    return dataclasses.replace(described, format="yaml")


def _scalar(path: Path, key: str, value: object) -> object:
    if not isinstance(value, str):
        raise InputError(f"{path}: {key} must be a value, or a list of values")
    if key != "gpu_type" and re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?", value):
        return int(value) if value.isdigit() else float(value)
    return value


def _matrix(key: str, rows: object, nodes: pd.DataFrame | None) -> pd.DataFrame:
    """Reads a list of rows of Gb/s, which are in the order of the file's own nodes."""
    if not isinstance(rows, list) or not all(
        isinstance(row, list) and len(row) == len(rows) and all(isinstance(x, str) for x in row)
        for row in rows[:MAX_MEASURED_NODES]
    ):
        raise InputError(f"{key} must be a square of numbers, as a list of rows")
    matrix = bandwidths_from_array(key, rows).measured_gbps
    assert matrix is not None
    if nodes is None:
        return matrix
    if len(nodes) != len(matrix):
        raise InputError(f"{key} has {len(matrix):,} rows for {len(nodes):,} nodes")
    return matrix.set_axis(nodes.index).set_axis(nodes.index, axis=1)


def _as_table(path: Path, rows: list[Any]) -> Table:
    """Makes a table of the entries of `nodes`, whose numbers stand for its lines."""
    for row in rows or [None]:
        if not (isinstance(row, dict) and all(isinstance(value, str) for value in row.values())):
            raise InputError(
                f"{path}: each entry of nodes must be like {{name: 'n[1-4]', gpus: 8}}"
            )
    frame = pd.DataFrame([{normal(key): value for key, value in row.items()} for row in rows])
    for key in frame:
        if not node_columns.describes_node(key) and key not in ("partition", "features"):
            usual = ("name", "gpus", "gpu_type", "cpus", "memory_gb", "nic_gbps", "rack", "spine")
            check_choice(f"key of a node in {path}", key, usual)
    columns = {key: frame[key].fillna("").astype(str) for key in frame}
    return Table(path, "yaml", columns, np.arange(1, len(rows) + 1), ",")
