"""Turns a Hydra config into a finished run, for `compare` and `simulate`."""

import hashlib
import inspect
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from sched_jax import InputError
from sched_jax.backend import hosts
from sched_jax.backend.compiler import reusing_traces
from sched_jax.errors import check_flag, printable, printable_lines
from sched_jax.io.folders import check_new, claimed
from sched_jax.run.comparison import Comparison
from sched_jax.run.results import check_out
from sched_jax.run.run_file import RUN_FILE
from sched_jax.scenario.conf_files import flattened

from .config import policy_from, scenario_from
from .resuming import earlier_run, program_digests
from .targets import Sources, built

_NOT_SETTINGS = ("hosts.", "hosts=", "out=", "overwrite=", "report=")
_UNNAMED = (*_NOT_SETTINGS, "sweep=")  # in the folder of a sweep's run
_OPTIONS = tuple(inspect.signature(Comparison).parameters)[2:]

shared_traces = ExitStack()  # of the runs of a sweep; the command closes it
claims = ExitStack()  # on the files of one run; the command closes it after each


def new_file(out: object, name: str, overwrite: bool) -> Path:
    """Claims a file in the run's folder, and refuses one that exists."""
    path = out_folder(out) / name
    claims.enter_context(claimed(path))
    check_new(path, overwrite=overwrite)
    return path


def run_and_save(values: dict[str, Any], configs: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """Runs a comparison and returns its replicas. A sweep skips a run that is still current."""
    hosts.join(values["hosts"])
    comparison, sources = _comparison(values, configs)
    out, overwrite = out_folder(values["out"]), check_flag("overwrite", values["overwrite"])
    report = check_flag("report", values["report"])
    config, command = comparison.config, _command()
    is_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    files = {label: {own.path.name: own.config["source"]} for label, own in sources.items()}
    identity: dict[str, Any] = {"command": command, "user_files": files}
    if is_sweep and sources:
        identity["programs"] = program_digests(comparison)
    # A search may launch the same run twice at once. The second waits, and then skips it.
    hosts.by_first(lambda: claims.enter_context(claimed(out / RUN_FILE, wait=is_sweep)))
    if is_sweep and not overwrite:
        earlier = hosts.by_first(lambda: earlier_run(out, comparison, identity, report=report))
        if earlier.replicas is not None:
            show(f"Skipped {out}, which is finished")
            return earlier.replicas
        if earlier.why_stale:
            show(f"Redoing {out}: {earlier.why_stale}")
            overwrite = True
    hosts.by_first(lambda: check_out(out, config, overwrite=overwrite))
    warn(comparison.warning)
    if sources:  # a user's code may read globals that differ from run to run
        shared_traces.close()
    else:
        shared_traces.enter_context(reusing_traces())
    results = comparison.run(progress=True, timeline=report)
    results.run.update(identity)
    hosts.by_first(lambda: results.save(out, overwrite=overwrite, report=report))
    show(f"{results}\nResults are in {out}")
    return results.replicas


def _comparison(
    values: dict[str, Any], configs: Mapping[str, Mapping[str, Any]]
) -> tuple[Comparison, Sources]:
    """Builds a run. Its config records how each of the user's own parts was made."""
    sources: Sources = {}
    scenario = scenario_from(values, sources)
    options = {key: built(key, values[key], sources) for key in _OPTIONS if key in values}
    if isinstance(options["vary"], Mapping):
        options["vary"] = flattened(options["vary"])
    made_with = flattened({key: source.config for key, source in sources.items()})
    policies, about = {}, {}
    for label, config in configs.items():
        own: Sources = {}
        policies[label] = policy_from(label, config, scenario, own)
        inner = {key[len(label) + 1 :]: own[key].config for key in own if key != label}
        about[label] = (own[label].config if label in own else {}) | flattened(inner)
        sources |= own
    comparison = Comparison(scenario, policies, sources=about, **options)
    comparison.config.update(made_with)
    return comparison, sources


def _command() -> str:
    """Gives the command of this one run, without the keys that its results do not depend on."""
    hydra = HydraConfig.get()
    overrides = sorted(override.lstrip("+") for override in hydra.overrides.task)
    settings = [override for override in overrides if not override.startswith(_NOT_SETTINGS)]
    return " ".join(["sched-jax", str(hydra.job.config_name), *settings])


def warn(text: str | None) -> None:
    if text and hosts.is_first():
        print(f"sched-jax: warning: {printable(text)}", file=sys.stderr)


def show(text: str) -> None:
    """Prints even where the terminal's encoding lacks some of the characters."""
    if not hosts.is_first():
        return
    text, encoding = printable_lines(text), sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("±", "+-").replace("─", "-")
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def out_folder(out: object) -> Path:
    """Gives the folder of a run: `out`, or in a sweep one inside it, named after the overrides."""
    if not out:
        raise InputError("out must name a folder")
    hydra = HydraConfig.get()
    if hydra.mode != RunMode.MULTIRUN:
        return Path(str(out)).expanduser()
    overrides = sorted(override.lstrip("+") for override in hydra.overrides.task)
    exact = ",".join(o for o in overrides if not o.startswith(_UNNAMED)) or "default"
    name = re.sub(r"[^\w=,.+-]+", "_", re.sub(r"=[^,]*/", "=", exact).replace("'", ""))[:120]
    if name != exact:
        name += "-" + hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:8]
    return Path(hydra.sweep.dir).expanduser() / name
