"""Describes a scenario's jobs and cluster, without simulating."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..backend.compiler import Compiler
from ..cluster.cluster import Cluster
from ..cluster.layout import Layout
from ..cluster.spec import BYTES_PER_GIGABIT
from ..errors import InputError, as_tuple
from ..sim import programs
from .presets import SCENARIOS, Scenario
from .simulator import build

FORMAT_VERSION = 1
_MOST_NODES_DRAWN = 1024
_COLUMNS = ["submit_time", "num_gpus", "duration"]


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. `str()` gives the summary that the command prints."""

    facts: dict[str, Any]  # as `inspect.json` has them
    jobs: pd.DataFrame  # submit_time, num_gpus and duration
    gbps: np.ndarray  # between the first nodes

    def __str__(self) -> str:
        trace, cluster = self.facts["trace"], self.facts["cluster"]
        load = "not known" if trace["offered_load"] is None else f"{trace['offered_load']:.3g}"
        if trace.get("load_in_span") is not None:
            load += f" ({trace['load_in_span']:.3g} within the span of the submissions)"
        seconds = (
            "" if trace["gpu_seconds"] is None else f"{trace['gpu_seconds']:,.0f} GPU-seconds, "
        )
        types = ", ".join(f"{count:,} {kind}" for kind, count in cluster["gpus_by_type"].items())
        hours = trace["span_seconds"] / 3600
        encoding = f" ({trace['encoding']})" if trace.get("encoding") else ""
        of_trace = [
            f"Trace: {trace['format']}{encoding}, {trace['jobs']:,} jobs over {hours:,.1f} h, "
            f"{seconds}at most {trace['max_gpus']:,} GPUs a job",
            *(
                f"  read.{key}: " + ", ".join(f"{n} ({c:,})" for n, c in list(counts.items())[:12])
                for key in ("state", "vc")
                if (counts := trace.get(key))
            ),
        ]
        of_cluster = (
            f"Cluster: {cluster['nodes']:,} nodes in {cluster['racks']:,} racks, "
            f"{cluster['gpus']:,} GPUs ({types})"
        )
        if partitions := list(cluster["gpus_by_partition"].items())[:12]:
            of_cluster += "; by partition: " + ", ".join(f"{n} {c:,}" for n, c in partitions)
        lines = [*of_trace, of_cluster, f"Offered load: {load}"] if trace["jobs"] else [of_cluster]
        lines += self.facts["notes"]
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def inspect(scenario: Scenario, seed: int = 0) -> Inspection:
    """Describes a scenario's jobs and cluster, without simulating.

    If the scenario has no trace, the jobs are those that `seed` draws for replica 0.
    """
    cluster, trace = scenario.cluster.build(), scenario.trace
    load_in_span = math.nan
    try:
        everything = dataclasses.replace(scenario.workload, history=0 if trace else None)
        workload = build(dataclasses.replace(scenario, workload=everything, knowledge="oracle"))[1]
    except InputError as error:
        if trace is not None:
            jobs = trace.jobs.assign(num_gpus=trace.gpus)
            notes = [*trace.remarks, *scenario.cluster.notes, f"It cannot run as it is: {error}"]
        elif _lacks_only_speeds(scenario):
            jobs = pd.DataFrame(columns=_COLUMNS, dtype=float)
            notes = [
                *scenario.cluster.notes,
                f"The jobs of scenario={scenario.name} have no measured speed on some of these "
                "GPUs, so none is described. The jobs of a trace with durations run on any type.",
            ]
        else:
            raise
    else:
        drawn = (
            Compiler().call(programs.draw, workload.source, np.uint32(seed), np.zeros(1, np.int32))
            if trace is None
            else workload.table
        )
        columns = (drawn.submit.to_float64(), drawn.request.gpus, drawn.duration)
        jobs = pd.DataFrame(np.array(columns, np.float64).reshape(3, -1).T, columns=_COLUMNS)
        if trace is not None:  # the file's own numbers, which float32 would round
            jobs["duration"] = trace.jobs["duration"].fillna(jobs["duration"])
            jobs["num_gpus"] = trace.gpus.astype(float)
            load_in_span = workload.load_in_span
        notes = workload.notes
    gpu_seconds = (
        float((jobs["num_gpus"] * jobs["duration"]).sum())
        if jobs["duration"].notna().all()
        else None
    )
    span = float(jobs["submit_time"].to_numpy().max(initial=0))
    facts = {
        "format_version": FORMAT_VERSION,
        "trace": {
            "format": "generated" if trace is None else trace.format,
            "encoding": None if trace is None else trace.encoding,
            "jobs": len(jobs),
            "gpu_seconds": gpu_seconds,
            "skipped": {} if trace is None else trace.skipped,
            "max_gpus": math.ceil(jobs["num_gpus"].to_numpy().max(initial=0)),
            "span_seconds": span,
            "offered_load": gpu_seconds / span / cluster.num_gpus if gpu_seconds and span else None,
            "load_in_span": None if math.isnan(load_in_span) else load_in_span,
            **({} if trace is None else {"first_submit": trace.first_submit, **trace.labels}),
        },
        "cluster": _cluster_facts(cluster, scenario.cluster.at_scale().layout),
        "notes": notes,
    }
    return Inspection(facts, jobs[_COLUMNS], _bandwidths(cluster))


def _lacks_only_speeds(scenario: Scenario) -> bool:
    """Tells whether the scenario would run if its GPUs were of the preset's type."""
    usual = str(as_tuple(SCENARIOS[scenario.preset].cluster.gpu_type)[0])
    cluster = dataclasses.replace(scenario.cluster, gpu_type=usual)
    try:
        build(dataclasses.replace(scenario, cluster=cluster))
    except InputError:
        return False
    return True


def _cluster_facts(cluster: Cluster, layout: Layout | None) -> dict[str, Any]:
    size = np.asarray(cluster.has_gpu).sum(axis=1)
    gpus, partitions = np.bincount(cluster.gpu_type, size), layout.partitions if layout else {}
    return {
        "nodes": cluster.num_nodes,
        "gpus": cluster.num_gpus,
        "racks": cluster.num_racks,
        "switch_levels": len(cluster.topology.link_above) - 1,
        "gpus_by_type": dict(zip(cluster.gpu_types, gpus.astype(int).tolist(), strict=True)),
        "gpus_by_partition": {name: int(size[own].sum()) for name, own in partitions.items()},
    }


def _bandwidths(cluster: Cluster) -> np.ndarray:
    links, first = cluster.topology, slice(_MOST_NODES_DRAWN)
    some = links.replace(
        inside_node=links.inside_node[first],
        link_above=links.link_above[:, first],
        measured=None if links.measured is None else links.measured[first, first],
    )
    return np.asarray(some.bandwidth / BYTES_PER_GIGABIT)
