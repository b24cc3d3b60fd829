"""From a Hydra config to a finished run: what `compare` and `simulate` share."""

import hashlib
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import pandas as pd
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sched_jax import InputError, Policy, Scenario, make_policy, make_scenario
from sched_jax.comparison import Comparison
from sched_jax.errors import check_choice, check_flag
from sched_jax.io.folders import check_new
from sched_jax.ops import hosts
from sched_jax.ops.compiler import reusing_traces
from sched_jax.results import check_out

from . import targets, user_files
from .resuming import earlier_run

_CHANGES = (
    "trace",
    "read",
    "load",
    "cluster",
    "workload",
    "physics",
    "knowledge",
    "estimator",
    "resample",
)
_NOT_SETTINGS = ("hosts.", "hosts=", "out=", "overwrite=", "report=")
_UNNAMED = (*_NOT_SETTINGS, "sweep=")  # in the folder of a sweep's run
RUN_KEYS = ("scenario", *_CHANGES, "replicas", "seed", "trim", "out", "overwrite", "report")
SIMULATION_KEYS = (*RUN_KEYS, "job_replicas", "batching", "hosts")

shared_traces = ExitStack()  # of the runs of a sweep; the command closes it


def settings(config: DictConfig, keys: Collection[str]) -> dict[str, Any]:
    """Plain values. A key added with `+` would have no effect, so it is refused."""
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    for key in values:
        check_choice("key", key, keys)
    return {key: values.get(key) for key in keys}


def own_folders() -> list[str]:
    """Those of `--config-dir`."""
    sources = HydraConfig.get().runtime.config_sources
    return [source.path for source in sources if source.schema == "file"]


def policy_from(
    label: str, config: Mapping[str, Any], scenario: Scenario
) -> tuple[Policy, targets.Source | None]:
    """Builds a policy from its config. Also returns its source, or None if it is built in."""
    knobs = dict(config)
    name = knobs.pop("name", None)
    if "_target_" in knobs:
        return targets.load(knobs.pop("_target_"), knobs, own_folders())
    if name is None:
        raise InputError(
            f"policy/{label}.yaml must give the built-in policy that it varies as name, or your "
            "own as _target_"
        )
    return make_policy(name, scenario, **knobs), None


def scenario_from(values: dict[str, Any]) -> Scenario:
    if values["trace"] is not None and not (isinstance(values["trace"], str) and values["trace"]):
        raise InputError(f"trace must be the path of a file, not {values['trace']!r}")
    return make_scenario(values["scenario"]["name"], **{key: values[key] for key in _CHANGES})


def new_file(out: object, name: str, overwrite: bool) -> Path:
    path = out_folder(out) / name
    check_new(path, overwrite=overwrite)
    return path


def run_and_save(values: dict[str, Any], configs: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """Runs a comparison and returns its replicas. A sweep skips a run that is still current."""
    hosts.join(values["hosts"])
    scenario = scenario_from(values)
    made = {label: policy_from(label, config, scenario) for label, config in configs.items()}
    options = {key: values[key] for key in ("replicas", "seed", "trim", "job_replicas", "batching")}
    sources = {label: source for label, (_, source) in made.items() if source}
    comparison = Comparison(
        scenario,
        {label: policy for label, (policy, _) in made.items()},
        sources={label: source.config for label, source in sources.items()},
        **options,
    )
    out, overwrite = out_folder(values["out"]), check_flag("overwrite", values["overwrite"])
    report = check_flag("report", values["report"])
    config, command = comparison.config, _command()
    paths = {label: source.path for label, source in sources.items()}
    if HydraConfig.get().mode == RunMode.MULTIRUN and not overwrite:
        earlier = hosts.by_first(lambda: earlier_run(out, command, config, paths, report=report))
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
    results.run["command"] = command
    results.run["user_files"] = {label: user_files.digests(path) for label, path in paths.items()}
    hosts.by_first(lambda: results.save(out, overwrite=overwrite, report=report))
    show(f"{results}\nResults are in {out}")
    return results.replicas


def _command() -> str:
    """Gives the command of this one run, without the keys that its results do not depend on."""
    hydra = HydraConfig.get()
    overrides = sorted(override.lstrip("+") for override in hydra.overrides.task)
    settings = [override for override in overrides if not override.startswith(_NOT_SETTINGS)]
    return " ".join(["sched-jax", str(hydra.job.config_name), *settings])


def warn(text: str | None) -> None:
    if text and hosts.is_first():
        print(f"sched-jax: warning: {text}", file=sys.stderr)


def show(text: str) -> None:
    """Prints even where the terminal's encoding lacks some of the characters."""
    if not hosts.is_first():
        return
    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.replace("±", "+-").replace("─", "-")
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def out_folder(out: object) -> Path:
    """In a sweep, a folder inside `out` that is named after the run's overrides."""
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
