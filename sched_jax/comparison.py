"""Runs policies on the same replicas of a scenario."""

import functools
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from .errors import InputError, check_choice, check_count, check_number
from .memory import check_memory
from .ops import hosts
from .ops.devices import on_cpu
from .placement.placers import ModelPlacer
from .policies import POLICIES
from .presets import Scenario
from .provenance import describe
from .provenance import versions as versions
from .report.progress import progress_bars
from .results import FORMAT_VERSION, Results
from .scenario import build, make_scenario
from .settings import make_policy
from .sim.interface import Policy
from .sim.runner import Runner
from .sim.state import World
from .sim.timeline import Timeline
from .tables import job_table, replica_table, timeline_tables
from .workload.sources import Workload

Policies = Sequence[str] | Mapping[str, str | Policy]

DEFAULT_REPLICAS = 256
MAX_REPLICAS = 1_000_000
MAX_JOB_ROWS = 100_000_000  # policies times replicas times jobs
_BYTES_A_JOB_ROW = 100  # at the peak, while the table of jobs is put together
_BYTES_A_REPLICA = 500


class OverloadWarning(UserWarning):
    """The jobs ask for more GPU time than the cluster has."""


def compare(
    scenario: Scenario | str,
    policies: Policies,
    *,
    replicas: int | None = None,
    seed: int = 0,
    trim: float = 0.0,
    job_replicas: int | None = None,
    batching: str = "auto",
    progress: bool = False,
) -> Results:
    """Simulates each policy on the same `replicas` workloads: 256 by default, 1 with a trace.

    `policies` lists built-in names, or maps labels to names or `Policy` objects. The first is the
    baseline. `trim` is the share of jobs that per-job metrics leave out at each end of a replica.
    With `job_replicas`, only the first so many replicas have rows in `Results.jobs`.
    `batching` is `vmap`, which runs replicas side by side as on an accelerator; `serial`, which
    runs one after another on each core; or `auto`, which is `serial` on a CPU.
    """
    options: dict[str, Any] = {"trim": trim, "job_replicas": job_replicas, "batching": batching}
    comparison = Comparison(scenario, policies, replicas=replicas, seed=seed, **options)
    if comparison.warning:
        warnings.warn(comparison.warning, OverloadWarning, stacklevel=2)
    return comparison.run(progress=progress, timeline=True)


class Comparison:
    """A run whose inputs have all been checked."""

    def __init__(
        self,
        scenario: Scenario | str,
        policies: Policies,
        *,
        replicas: int | None = None,
        seed: int = 0,
        trim: float = 0.0,
        job_replicas: int | None = None,
        batching: str = "auto",
        sources: Mapping[str, Mapping[str, Any]] | None = None,  # how users' policies were made
    ) -> None:
        self.sources = sources or {}
        check_choice("batching", batching, ("auto", "vmap", "serial"))
        self.vectorised = not on_cpu() if batching == "auto" else batching == "vmap"
        self.scenario = make_scenario(scenario) if isinstance(scenario, str) else scenario
        self.policies = _resolve(policies, self.scenario)
        if replicas is None:
            replicas = DEFAULT_REPLICAS if self.scenario.trace is None else 1
        self.replicas = check_count("replicas", replicas, 1, MAX_REPLICAS)
        self.seed = check_count("seed", seed, 0, 2**32 - 1)
        self.trim = check_number("trim", trim, 0, 0.49)
        self.world, self.workload = build(self.scenario)
        for label, policy in self.policies.items():
            if reason := why_unfit(policy, self.world, self.workload):
                raise InputError(f"policy {label} cannot run this scenario: {reason}")
        self.job_replicas = None
        if job_replicas is not None:
            check_count("job_replicas", job_replicas, 1, MAX_REPLICAS)
            self.job_replicas = int(job_replicas) if job_replicas < self.replicas else None
        kept = self.job_replicas or self.replicas
        rows = len(self.policies) * kept * self.workload.source.num_jobs
        advice = "keep the jobs of fewer replicas with job_replicas=N, or lower replicas"
        if rows > MAX_JOB_ROWS:
            raise InputError(
                f"policies times replicas times jobs is {rows:,}, past the limit of "
                f"{MAX_JOB_ROWS:,}; {advice}"
            )
        metric_rows = len(self.policies) * self.replicas
        check_memory(rows * _BYTES_A_JOB_ROW + metric_rows * _BYTES_A_REPLICA, advice)

    @property
    def warning(self) -> str | None:
        # Work that outlasts the submissions builds no queue, so the offered load may overstate it.
        load = self.workload.load_in_span
        if not load > 1:
            return None
        return (
            f"the offered load is {load:.2f} times the cluster's GPUs while jobs arrive, so the "
            "queue grows; lower it with load= or add nodes"
        )

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The settings and inputs that the results depend on, as plain JSON values."""
        return describe(
            self.scenario,
            self.policies,
            self.sources,
            replicas=self.replicas,
            seed=self.seed,
            trim=self.trim,
            job_replicas=self.job_replicas,
        )

    def run(
        self, *, progress: bool = False, timeline: bool = False, **runner_options: Any
    ) -> Results:
        """`timeline` follows replica 0 for the report, at some cost in time."""
        source = self.workload.source
        loads = {key: getattr(self.workload, key) for key in ("offered_load", "load_in_span")}
        config, made_by = self.config, versions()  # before the run, during which files may change
        timelines = {label: Timeline.of(source.num_jobs) for label in self.policies if timeline}
        if hosts.count() > 1:
            hosts.check_same(config | {"trace": None})  # its digest stands for a trace
            progress = False
        began = time.perf_counter()
        with progress_bars(self.policies, self.replicas * source.num_jobs, progress) as advance:
            runner = Runner(
                self.world,
                source,
                self.seed,
                self.trim,
                self.job_replicas,
                on_progress=advance,
                timelines=timelines,
                **{"vectorised": self.vectorised} | runner_options,
            )
            outcomes = runner.run(self.policies, self.replicas)
        trace, first_row = self.scenario.trace, self.workload.first_row
        names = None if trace is None else pd.Index(trace.jobs["job_id"][first_row:])
        replicas = replica_table(outcomes, self.replicas)
        jobs = job_table(outcomes, names, resampled=self.scenario.resample)
        device = jax.local_devices()[0]
        run = {
            "format_version": FORMAT_VERSION,
            "config": config,
            "workload": {
                "jobs": source.num_jobs,
                "gpus": self.world.cluster.num_gpus,
                **{key: None if math.isnan(load) else load for key, load in loads.items()},
                "skipped": self.scenario.trace.skipped if self.scenario.trace else {},
            },
            "notes": self.workload.notes,
            "versions": made_by,
            "device": {
                "platform": device.platform,
                "kind": device.device_kind,
                "count": jax.device_count(),
                "hosts": hosts.count(),
                "batching": "vmap" if runner.vectorised else "serial",
            },
            "compile_seconds": runner.compiler.seconds,
            "run_seconds": time.perf_counter() - began - runner.compiler.seconds,
        }
        if not timelines:
            return Results(run, replicas, jobs)
        return Results(run, replicas, jobs, *hosts.by_first(lambda: timeline_tables(timelines)))


def why_unfit(policy: Policy, world: World, workload: Workload) -> str | None:
    services, cluster = policy.services(), world.cluster
    if world.seats and not services.places_servers:
        return "its jobs need parameter servers, which only optimus, drf and tetris place"
    if world.seats and isinstance(getattr(policy, "placer", None), ModelPlacer):
        return "its placer does not place parameter servers"
    if services.max_nodes is not None and cluster.num_nodes > services.max_nodes:
        return f"it takes at most {services.max_nodes:,} nodes, not {cluster.num_nodes:,}"
    if services.one_gpu_type:
        request = workload.table.request
        needed = np.max(request.min_gpus if services.resizes else request.gpus)
        pool = cluster.largest_pool
        if needed > pool:
            return f"a job needs {needed} GPUs, it never mixes types, and no type has over {pool}"
    return None


def runnable_policies(scenario: Scenario) -> list[str]:
    world, workload = build(scenario)
    return [name for name, policy in POLICIES.items() if not why_unfit(policy, world, workload)]


def _resolve(policies: Policies, scenario: Scenario) -> dict[str, Policy]:
    if not isinstance(policies, Mapping):
        names = [policies] if isinstance(policies, str | Policy) else list(policies)
        for name in names:
            if isinstance(name, Policy):
                raise InputError("a Policy object needs a label: pass {'label': policy, ...}")
            if names.count(name) > 1:
                raise InputError(f"policies lists {name} twice")
        policies = {str(name): name for name in names}
    if not policies:
        raise InputError("policies is empty")
    return {
        str(label): policy if isinstance(policy, Policy) else make_policy(policy, scenario)
        for label, policy in policies.items()
    }
