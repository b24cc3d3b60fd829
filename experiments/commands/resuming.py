"""Decides whether a sweep skips a run that it has done before, or does it again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sched_jax.io.folders import clear_abandoned
from sched_jax.io.versioned import DamagedError
from sched_jax.report.page import PAGE
from sched_jax.run.results import check_out, read_replicas
from sched_jax.run.run_file import RUN_FILE, damaged_file, read_run
from sched_jax.scenario.provenance import differing_setting, versions

from . import user_files


class Earlier(NamedTuple):
    """What a sweep finds in a run's folder. An empty folder gives neither field."""

    replicas: pd.DataFrame | None = None  # of a run that is whole and current
    why_stale: str | None = None  # of one that must be replaced


def earlier_run(
    out: Path, command: str, config: dict[str, Any], sources: Mapping[str, Path], *, report: bool
) -> Earlier:
    """Looks at the folder of a sweep's run, and refuses one that holds another command's results.

    `sources` has the source file of each of the user's own parts, by key.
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
    if run.get("command") != command:
        check_out(out, config, overwrite=False)
    if why := _change_since(run, config, sources):
        return Earlier(why_stale=why)
    if name := damaged_file(out, run):
        return Earlier(why_stale=f"{name} is missing or damaged")
    if report and PAGE not in run["files"]:
        return Earlier(why_stale="it has no report")
    return Earlier(read_replicas(out)[1])


def _change_since(
    run: Mapping[str, Any], config: Mapping[str, Any], sources: Mapping[str, Path]
) -> str | None:
    for package, version in versions().items():
        if run["versions"].get(package) != version:
            return f"{package.removesuffix('_digest')} has changed"
    for label, source in sources.items():
        if name := user_files.changed_file(source, run.get("user_files", {}).get(label, {})):
            return f"{name} has changed"
    if key := differing_setting(run["config"], config):
        return f"its {key.removesuffix('_digest')} changed"
    return None
