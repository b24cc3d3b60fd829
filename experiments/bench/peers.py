"""Our time for a replica, as a ratio to other simulators' in the same run."""

import shlex
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sched_jax.errors import InputError, check_choice
from sched_jax.report.table import grid
from sched_jax.run.comparison import Comparison
from sched_jax.scenario.building import make_scenario
from sched_jax.sim.runner import Runner

from . import plain_loop
from .timing import cold_compilation, in_new_process, time_command, time_comparison

_HEADER = (
    *("case", "replicas", "ms", "decisions/s", "compile (s)", "peak GB"),
    *("baseline", "its ms", "speed-up", "with compiling"),
)
_PLAIN_SECONDS = 2  # for which the plain loop is repeated, before our run and again after it
_TOLERANCE = 1  # second, between its end times and ours


@dataclass(frozen=True)
class Case:
    policy: str
    scenario: Mapping[str, Any]  # the arguments of `make_scenario`
    replicas: int | None = None  # None: the benchmark's

    @property
    def has_plain_loop(self) -> bool:
        return self.scenario.get("physics") == "ideal" and self.policy in plain_loop.RULES


def _rigid(policy: str, nodes: int, **source: Any) -> Case:
    cluster = {"nodes": nodes, "gpus_per_node": 8}
    return Case(policy, {"cluster": cluster, "physics": "ideal", **source})


CASES = {
    "philly2000": _rigid("srtf", 8, trace="reference/srtf_philly2000/jobs.csv"),
    "philly5000": _rigid("srsf", 8, trace="reference/srsf_philly5000/jobs.csv"),
    "philly": replace(_rigid("srtf", 128, trace="data/philly/philly.csv.gz"), replicas=1),
    "workload6": Case(
        "optimus", {"name": "pollux_paper", "trace": "data/pollux/workloads/workload-6.csv"}
    ),
}
_GENERATED = {
    "2,000 generated": _rigid("srtf", 8, workload={"jobs": 2000, "sizes": "lognormal"}, load=0.9),
    "160 generated": Case("optimus", {}),
}


@dataclass(frozen=True)
class Measured:
    seconds: float  # for a replica
    decisions: float
    compile_seconds: float
    resampled_seconds: float | None
    plain_seconds: float | None


def find_cases(data: Path, only: str | None) -> dict[str, Case]:
    """Gives the cases whose traces are in the folder `data`."""
    if only is not None:
        check_choice("case", only, CASES)
    traces = {name: data / case.scenario["trace"] for name, case in CASES.items()}
    if only is not None and not traces[only].exists():
        raise InputError(f"case={only} needs data=FOLDER with {CASES[only].scenario['trace']}")
    return {
        name: replace(case, scenario={**case.scenario, "trace": traces[name]})
        for name, case in CASES.items()
        if only in (None, name) and traces[name].exists()
    }


def measure_peers(
    cases: Mapping[str, Case], replicas: int, peer: str | None, peer_case: str
) -> list[str]:
    """Times each case against its baselines. The command `peer` simulates one of `peer_case`."""
    try:
        peer_seconds = None if peer is None else time_command(shlex.split(peer))
    except ValueError as error:
        raise InputError(f"peer: {error}") from error
    rows = []
    for name, case in (cases or _GENERATED).items():
        count = case.replicas or replicas
        ours, peak = in_new_process(_measure, case, count)
        baselines = {"plain loop": ours.plain_seconds}
        baselines["peer"] = peer_seconds if name == peer_case else None
        for label, seconds in (
            (f"{case.policy}, {name}", ours.seconds),
            ("  resampled", ours.resampled_seconds),
        ):
            if seconds is None:
                continue
            cells = [label, f"{count:,}", f"{seconds * 1e3:,.2f}"]
            cells += [
                f"{ours.decisions / seconds:,.0f}",
                f"{ours.compile_seconds:.1f}",
                f"{peak:.2f}",
            ]
            whole = seconds + ours.compile_seconds / count
            against = [
                [title, f"{its * 1e3:,.0f}", f"{its / seconds:,.1f}x", f"{its / whole:,.1f}x"]
                for title, its in baselines.items()
                if its is not None
            ]
            rows += [[*cells, *each] for each in against or [[""] * 4]]
    note = [] if cases else ["The jobs are generated, since data= holds none of the traces."]
    return [grid(_HEADER, rows), *note]


def _measure(case: Case, replicas: int) -> Measured:
    def comparison(resample: bool) -> Comparison:
        scenario = make_scenario(**case.scenario, resample=resample)
        return Comparison(scenario, [case.policy], replicas=replicas)

    with cold_compilation():
        copies = comparison(resample=False)
        before, expected = (
            _time_plain_loop(copies, case.policy) if case.has_plain_loop else ([], [])
        )
        ours = time_comparison(copies)
        plain = None
        if before:
            ends = ours.results.jobs.query("replica == 0")["end_time"]
            if not np.allclose(expected, ends, rtol=0, atol=_TOLERANCE):
                raise RuntimeError("the engine and the plain loop computed different schedules")
            plain = statistics.median(before + _time_plain_loop(copies, case.policy)[0])
        resampled = None
        if case.scenario.get("trace") is not None and replicas > 1:
            resampled = time_comparison(comparison(resample=True)).seconds
    decisions = float(ours.results.replicas["decisions"].mean())
    return Measured(ours.seconds, decisions, ours.compile_seconds, resampled, plain)


def _time_plain_loop(run: Comparison, policy: str) -> tuple[list[float], list[float]]:
    """Times the plain loop on the first replica, several times. Also gives its end times."""
    table = run.workload.table
    if run.scenario.trace is None:
        drawn = Runner(run.world, run.workload.source, run.seed).draw(np.zeros(1, np.int32))
        table = jax.tree.map(lambda array: array[0], drawn)
    columns = (table.submit.to_float64(), table.request.gpus, table.duration)
    jobs = list(zip(*(column.tolist() for column in columns), strict=True))
    times: list[float] = []
    deadline = time.perf_counter() + _PLAIN_SECONDS
    while (began := time.perf_counter()) < deadline:
        ends = plain_loop.end_times(jobs, run.world.cluster.num_gpus, policy)
        times.append(time.perf_counter() - began)
    return times, ends
