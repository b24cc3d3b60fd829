"""Decides whether a sweep skips a run that it has done before, or does it again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pandas as pd

from sched_jax import Policy, Sim, load_results
from sched_jax.backend.digests import program_digest
from sched_jax.io.folders import clear_abandoned
from sched_jax.io.versioned import DamagedError
from sched_jax.report.page import PAGE
from sched_jax.run.comparison import Comparison
from sched_jax.run.results import check_out, read_replicas
from sched_jax.run.run_file import RUN_FILE, damaged_file, read_run
from sched_jax.scenario.provenance import differing_setting, versions

_WINDOW = 32  # any will do, since the program is only traced


class Earlier(NamedTuple):
    """What a sweep finds in a run's folder. An empty folder gives neither field."""

    replicas: pd.DataFrame | None = None  # of a run that is whole and current
    why_stale: str | None = None  # of one that must be replaced


def program_digests(comparison: Comparison) -> dict[str, str]:
    """Identifies what each policy's run computes, wherever a user's code took its values from."""

    def first_event(sim: Sim, policy: Policy) -> Any:
        state = sim.step(policy, sim.init(policy, jax.random.key(0)))
        return state, sim.metrics(state)

    sim = Sim(comparison.world, comparison.workload.source, _WINDOW, not comparison.vectorised)
    return {
        label: program_digest(first_event, sim, own) for label, own in comparison.policies.items()
    }


def earlier_run(
    out: Path, comparison: Comparison, identity: Mapping[str, Any], *, report: bool
) -> Earlier:
    """Looks at the folder of a sweep's run, and refuses one that holds another command's results.

    `identity` has the run's `command`, and the digests of its `user_files` and `programs`.
    """
    clear_abandoned(out)
    if not any(out.glob("[!.]*")):
        return Earlier()
    if not (out / RUN_FILE).exists():
        return Earlier(why_stale=f"{RUN_FILE} is missing")
    try:
        run = read_run(out)
    except DamagedError:
        return Earlier(why_stale=f"{RUN_FILE} is damaged")
    if run.get("command") != identity["command"]:
        check_out(out, comparison.config, overwrite=False)
    if why := _change_since(run, comparison.config, identity):
        return Earlier(why_stale=why)
    if name := damaged_file(out, run):
        return Earlier(why_stale=f"{name} is missing or damaged")
    if report and PAGE not in run["files"]:
        return Earlier(why_stale="it has no report")
    if comparison.metrics.functions:
        stored = load_results(out)
        if name := comparison.metrics.first_changed(stored.jobs, stored.replicas):
            return Earlier(why_stale=f"the metric {name} has changed")
    return Earlier(read_replicas(out)[1])


def _change_since(
    run: Mapping[str, Any], config: Mapping[str, Any], identity: Mapping[str, Any]
) -> str | None:
    for package, version in versions().items():
        if run["versions"].get(package) != version:
            return f"{package.removesuffix('_digest')} has changed"
    for label, files in identity["user_files"].items():
        for name, digest in files.items():
            if run.get("user_files", {}).get(label, {}).get(name, digest) != digest:
                return f"{name} has changed"
    if key := differing_setting(run["config"], config):
        return f"its {key.removesuffix('_digest')} changed"
    if run.get("programs") != identity.get("programs"):
        return "what your code computes has changed"
    return None
