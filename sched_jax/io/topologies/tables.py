"""Tables with a row for each node, and Tiresias's one-row table."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ...cluster.spec import MAX_GPUS_PER_NODE, MAX_NODES
from ...errors import InputError
from .. import cells
from ..table import HEADER_WITHIN_LINES, Table, normal, parse_table, positional_table
from ..text import lines_of
from . import node_columns as names
from .description import Description
from .slurm import expand_hosts, gpus_in_gres
from .slurm_nodes import add_gpus, add_slices, features_in

_TIRESIAS = ("num_switch", "num_node_p_switch", "num_gpu_p_node", "num_cpu_p_node", "mem_p_node")
# Published lists that have no header: their columns, and how a row of theirs looks.
_HEADERLESS = {
    ("machine", "gpu_type", "cap_cpu", "cap_mem", "cap_gpu"): r"[0-9a-f]{24},[^,]*(,\d+){3}",
    ("machine", "gpus", "single_gpu_mem"): r"m\d+,\d+,\d+ ?GB",
}
_NONE = r"(?i)<none>|<no value>|<nil>|\(null\)|none"  # as kubectl and sinfo print it
_ADVICE = (
    "A cluster's file is a topology.conf or topology.yaml, slurm.conf, the output of scontrol, "
    "sinfo or nvidia-smi, a table of nodes, a square of bandwidths, or YAML"
)


def _headings(text: str) -> Iterator[tuple[list[str], list[str]]]:
    """Splits each of the first lines as a header: at any delimiter, and at spaces."""
    for line in itertools.islice(lines_of(text), HEADER_WITHIN_LINES):
        if re.search("[A-Za-z]", head := line[:4096]):
            yield [*map(normal, re.split("[,;|\t]", head))], [*map(normal, head.split())]


def has_node_header(text: str) -> bool:
    """Whether a line looks like the header of a table of nodes, rather than like a title."""
    return any(
        (sum(map(bool, delimited)) > 1 and any(map(names.describes_node, delimited)))
        or sum(map(names.describes_node, spaced)) > 1
        for delimited, spaced in _headings(text)
    )


def read_node_table(path: Path, text: str) -> Description:
    headings = dict.fromkeys(name for ways in _headings(text) for way in ways for name in way)
    hosts = [name for name in names.HOSTS if name in headings] or ["node"]
    others = [name for name in headings if names.describes_node(name)][:64] or ["gpus"]
    layouts = {f"{host},{other}": (host, other) for host in hosts for other in others}
    try:
        table = parse_table(path, text, layouts | {"tiresias": _TIRESIAS}, advice=_ADVICE)
    except InputError:
        if has_node_header(text) or (headerless := _headerless(path, text)) is None:
            raise
        return nodes_of(headerless, "machine")
    if table.columns.keys() & {"submit_time", "creation_time", "job_id"}:
        raise InputError(f"{path}: holds jobs; give it as trace=")
    if table.layout != "tiresias":
        return nodes_of(table, table.layout.split(",")[0])
    table.reject(np.arange(len(table.lines)) > 0, "num_switch", "must be given once")
    racks, per_rack, gpus, cpus, memory = (
        int(table.numbers(column, low=1, high=1e9, whole=True)[0]) for column in _TIRESIAS
    )
    keys = {"nodes": racks * per_rack, "nodes_per_rack": per_rack, "gpus_per_node": gpus}
    return Description(
        path, "tiresias_cluster", keys | {"cpus_per_node": cpus, "memory_gb": memory}
    )


def _headerless(path: Path, text: str) -> Table | None:
    for columns, pattern in _HEADERLESS.items():

        def fits(row: list[str], pattern: str = pattern) -> bool:
            return bool(re.fullmatch(pattern, ",".join(row)))

        if table := positional_table(path, text, columns, fits):
            return table
    return None


def nodes_of(table: Table, host: str) -> Description:
    """Describes the nodes that the column `host` names, each by the other cells of its row."""
    table = _one_row_each(table, host)
    nodes = pd.DataFrame(index=list(table.text(host)))
    described, used = Description(table.path, "node_list", nodes=nodes), [host, *names.NODE_COUNTS]
    used += _add_gpus(described, table)
    for key, factors in names.NUMBERS.items():
        loose = names.LOOSE_NUMBERS.get(key, {})
        found = [name for name in factors if name in table.columns]
        for column in [*found, *(name for name in loose if _are_numbers(table, name).all())][:1]:
            nodes[key] = table.numbers(column, low=1e-3, high=1e9, unit=(factors | loose)[column])
            used.append(column)
    if switches := [name for name in names.SWITCHES if name in table.columns]:
        for column in switches:
            table.reject(table.text(column) == "", column, "must be given")
        nodes["switches"] = list(zip(*map(table.text, switches), strict=True))
        described.levels = {name: level for level, name in enumerate(switches[::-1], 1)}
    for column in [name for name in ("partition", "partitions") if name in table.columns][:1]:
        for node, cell in zip(nodes.index, table.text(column), strict=True):
            for name in re.findall(r"[^,;\s*]+", cell):
                described.partitions.setdefault(name, []).append(node)
        used.append(column)
    for column in [name for name in ("features", "feature") if name in table.columns][:1]:
        for node, cell in zip(nodes.index, table.text(column), strict=True):
            for name in features_in(cell):
                described.features.setdefault(name, []).append(node)
        used.append(column)
    if ignored := [name for name in table.columns if name not in (*used, *switches)]:
        described.notes.append(f"Ignored columns of {table.path.name}: {', '.join(ignored)}.")
    if "gpus_per_node" not in nodes:
        described.format = "host_switches"
        for column in [name for name in table.columns if names.may_count_gpus(name)][:1]:
            described.lacks_gpus = (
                f"its column {column} may hold the number of a node's GPUs; if so, name it gpus "
                "and keep only the number"
            )
    return described


def _one_row_each(table: Table, host: str) -> Table:
    """Repeats a row for each node in its host range."""
    table.reject(table.text(host) == "", host, "must be given")
    for column in (host, next(iter(table.columns))):
        is_sum = table.text(column).str.fullmatch(cells.TOTAL)
        table.reject(is_sum, column, "must name a node, not a sum")
    rows, hosts = [], []
    for row, (line, cell) in enumerate(zip(table.lines, table.text(host), strict=True)):
        expanded = expand_hosts(cell, f"{table.path}, line {line}")
        rows += [row] * len(expanded)
        hosts += expanded
        if len(hosts) > MAX_NODES:
            raise InputError(f"{table.path}, line {line}: past the limit of {MAX_NODES:,} nodes")
    named = np.bincount(rows, minlength=len(table.lines))
    table.reject(named == 0, host, "must name a node")
    for column in [name for name in names.NODE_COUNTS if name in table.columns]:
        reason = f"must be the number of nodes that {host} names, as in gpu[1-16]"
        table.reject(table.numbers(column) != named, column, reason)
    counts = [name for name in table.columns if names.is_gpu_count(name)]
    if counts and all("total" in name for name in counts):
        reason = f"must name one node, or {counts[0]} could count the GPUs of each or of all"
        table.reject(named > 1, host, reason)
    columns = {name: text[rows].reset_index(drop=True) for name, text in table.columns.items()}
    columns[host] = pd.Series(hosts, dtype=str)
    table = dataclasses.replace(table, columns=columns, lines=table.lines[rows])
    table.reject(table.text(host).duplicated(), host, "must differ from those above")
    return table


def _are_numbers(table: Table, column: str) -> np.ndarray:
    return np.asarray(table.text(column).str.fullmatch(r"0*[1-9][0-9]{0,8}(\.0)?"))


def _is_worded(text: pd.Series) -> bool:
    return bool(text.str.contains("[A-Za-z]").sum() > (text != "").sum() / 2)


def _add_gpus(described: Description, table: Table) -> list[str]:
    """Adds each node's count and type of GPUs, and returns the columns that gave them."""
    nodes = described.nodes
    assert nodes is not None
    candidates = [name for name in table.columns if names.is_gpu_count(name)]
    has_none = {name: table.text(name).str.fullmatch(_NONE) for name in table.columns}
    for column, is_none in has_none.items():
        table = table.with_text(column, table.text(column).mask(is_none, ""))
    # A column that is called just GPU often holds the type.
    worded = [name for name in candidates if _is_worded(table.text(name))]
    counts = [name for name in candidates if name not in worded] or worded
    counts = [name for name in counts if "total" not in name] or counts
    counts = ["gpus"] if "gpus" in counts else counts
    for column in counts:
        counted = table.with_text(column, table.text(column).mask(has_none[column], "0"))
        gpus = counted.numbers(column, whole=True, high=MAX_GPUS_PER_NODE)
        reason = f"must equal {counts[0]}, since either could count the GPUs (keep one of them)"
        table.reject(gpus != np.asarray(nodes.get("gpus_per_node", gpus)), column, reason)
        nodes["gpus_per_node"] = gpus
    if not counts and "gres" in table.columns:
        cells_at = zip(table.text("gres"), table.lines, strict=True)
        add_gpus(described, [gpus_in_gres(gres, f"{table.path}, line {n}") for gres, n in cells_at])
        counts = ["gres"]
    types = [name for name in (*names.TYPES[:-1], *worded, "model") if name in table.columns][:1]
    if "gpu_type" in nodes or not types:
        return counts
    nodes["gpu_type"] = list(table.text(types[0]))
    if "gpus_per_node" in nodes:
        add_slices(described, zip(nodes["gpu_type"], nodes["gpus_per_node"], strict=True))
    return counts + types
