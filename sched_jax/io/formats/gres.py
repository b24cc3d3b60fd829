"""Reads a Slurm job's needs from its trackable (TRES) or generic (GRES) resources."""

import re

import numpy as np
import pandas as pd

from ...cluster.features import mig_share
from ..table import Table
from .records import ReadSpec

ALLOCATED, REQUESTED = ("alloctres", "allocgres"), "reqtres"
# Before 20.11, Slurm may print the numeric id of "gpu" or "mps" in AllocGRES.
_NUMERIC_IDS = {"7696487": "gpu", "7565421": "mps"}
_RESOURCE = re.compile(r"(?:gres[/:])?([^:=]*)(?::(.*?))??(?:[:=]([\d.]+[KMG]?|(?<==).*))?")
_MEMORY = re.compile(r"(?:^|,)mem=([0-9]{1,15}(?:\.[0-9]+)?)([KMGTP]?)(?:,|$)")
_UNREAD = (np.nan, 0.0, 0.0, 0.0)


def _count(cell: str, is_sorted: bool) -> tuple[float, float, float, float]:
    """Gives a list's GPUs or NaN, its shards, its MPS count, and the GPUs that its slices fill.

    A job with shards or MPS has one GPU on each of its nodes.
    """
    if cell.endswith("+"):
        # What was cut off is safe to lose if the GPUs are known to come before it.
        has_passed = is_sorted and re.search(r"(^|,)[h-z][^,]*$", cell)
        if not has_passed and not re.search(r"gres/gpu=\d+,", cell):
            return _UNREAD
        cell = cell.rpartition(",")[0]
    if cell and not re.search(r"[=:]|^gpu$|^\(null\)$", cell):
        return _UNREAD
    counts: dict[tuple[str, bool], list[str]] = {}
    sizes: list[float] = []  # of the typed GPUs
    for item in re.sub(r"\(.*?\)|\s", "", cell).split(","):
        if found := _RESOURCE.fullmatch(item):
            name, is_typed = _NUMERIC_IDS.get(found[1], found[1]), bool(found[2])
            counts.setdefault((name, is_typed), []).append("1" if found[3] is None else found[3])
            if (name, is_typed) == ("gpu", True):
                sizes.append(mig_share(found[2]))

    def total(name: str) -> float:
        plain, typed = counts.get((name, False), []), counts.get((name, True), [])
        # TRES lists the same GPUs with their type and without; GRES lists each GPU once.
        numbers = (plain or typed) if "=" in cell else plain + typed
        is_valid = all(re.fullmatch("[0-9]{1,9}", number) for number in numbers)
        return sum(map(float, numbers)) if is_valid else np.nan

    if (gpus := total("gpu")) == 0 and (total("shard") or total("mps")):
        return max(1, total("node")), total("shard"), total("mps"), 0
    if gpus > 0 and min(sizes, default=1) < 1:
        typed = pd.to_numeric(counts["gpu", True], errors="coerce")
        return gpus, 0, 0, gpus - float(np.dot(typed, 1 - np.array(sizes)))
    return gpus, 0, 0, 0


def _counts(table: Table, field: str) -> np.ndarray:
    """Gives the numbers of `_count` for each row."""
    codes, distinct = pd.factorize(table.text(field).mask(table.is_missing(field), ""))
    # Newer releases sort the list by name. Older ones put the GPUs after memory and nodes.
    is_sorted = bool(distinct.str.contains(r"^billing=|gres/.*,mem=").any())
    counts = [_count(cell, is_sorted) for cell in distinct]
    return np.asarray(np.array(counts, np.float64).reshape(-1, 4)[codes])


def gpu_types_of(table: Table, notes: list[str]) -> pd.Series:
    """Gives the types of GPU that each job asked for, or else got, with `|` between them."""
    fields = [field for field in (REQUESTED, *ALLOCATED) if field in table.columns]
    codes, distinct = pd.factorize(table.text(fields[0]))
    # A name is whole only if its count follows.
    named = [re.findall(r"(?:^|,)(?:gres[/:])?gpu:([^:=,]+)[:=]\d", cell) for cell in distinct]
    types = np.array(["|".join(dict.fromkeys(own)) for own in named], object)
    if fields[0] != REQUESTED and len({*types} - {""}) > 1:
        notes.append(
            "Each job keeps the type of GPU that it got. With the field ReqTRES, only the jobs "
            "that asked for a type do."
        )
    return pd.Series(types[codes], dtype=str)


def got_whole_nodes(table: Table) -> np.ndarray:
    """Marks the jobs that got more GPUs than they asked for, on as many nodes as they asked for."""
    (nodes, gpus), (asked_nodes, asked_gpus) = (
        [amounts_of(table, resource, field) for resource in ("node", "gres/gpu")]
        for field in ("alloctres", REQUESTED)
    )
    return np.asarray((nodes == asked_nodes) & (gpus > asked_gpus))


def amounts_of(table: Table, resource: str, field: str | None = None) -> np.ndarray:
    """Gives how many of a resource, such as `node` or `cpu`, each job had, or NaN."""
    field = field or ("alloctres" if "alloctres" in table.columns else REQUESTED)
    codes, distinct = pd.factorize(table.text(field))
    found = (re.search(rf"(?:^|,){resource}=([0-9]{{1,9}})(?:,|$)", cell) for cell in distinct)
    return np.asarray(np.take([float(each[1]) if each else np.nan for each in found], codes))


def memory_of(table: Table) -> np.ndarray:
    """Gives each job's memory on all its nodes together, in GB, or NaN."""
    field = "alloctres" if "alloctres" in table.columns else REQUESTED
    codes, distinct = pd.factorize(table.text(field))
    sizes = [
        float(found[1]) * 1024.0 ** ("KMGTP".index(found[2] or "M") - 2) if found else np.nan
        for found in map(_MEMORY.search, distinct)
    ]
    return np.asarray(np.take(sizes, codes))


def gpus_of(table: Table, spec: ReadSpec, notes: list[str]) -> np.ndarray:
    """Takes each job's GPUs, or its share of one, from the first field that shows any."""
    first, *others = [field for field in ALLOCATED if field in table.columns] or [REQUESTED]
    counts = _counts(table, first)
    for field in others:  # a site may keep GPUs out of AllocTRES
        further = _counts(table, field)
        counts = np.where(~(counts[:, :1] > 0) & (further[:, :1] != 0), further, counts)
    gpus, shards, mps, sliced = counts.T
    for field in (first, *others) if np.isnan(gpus).any() else ():
        is_odd = np.isnan(gpus) & np.isnan(_counts(table, field)[:, 0])
        table.reject(is_odd, field, "must be a whole list of resources (sacct -P cuts none off)")
    if first == REQUESTED:
        notes.append("GPU counts are those requested: the file has no AllocTRES.")
    for key, name, units in (("shards_per_gpu", "shards", shards), ("mps_per_gpu", "MPS", mps)):
        if per_gpu := getattr(spec, key):
            # A share is of one GPU, so a job on several nodes takes a whole one on each.
            gpus = np.where(units > 0, np.maximum(units / per_gpu, gpus * (gpus > 1)), gpus)
        elif count := int((units > 0).sum()):
            notes.append(
                f"{count:,} jobs share GPUs by {name}, and get a whole one on each node. To give "
                f"them their share, set read.{key}."
            )
    if count := int((sliced > 0).sum()):
        is_whole = spec.mig == "whole"
        size = "a whole GPU" if is_whole else "its share of a GPU's compute"
        notes.append(f"{count:,} jobs ran on MIG slices, and each counts as {size} (read.mig).")
        gpus = gpus if is_whole else np.where(sliced > 0, sliced, gpus)
    return np.asarray(gpus)
