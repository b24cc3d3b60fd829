"""Turns a Hydra config into a finished run, for `compare` and `simulate`."""

import dataclasses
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

from sched_jax import InputError, Policy, Scenario, make_policy, make_scenario
from sched_jax.backend import hosts
from sched_jax.backend.compiler import reusing_traces
from sched_jax.errors import check_choice, check_flag, printable, printable_lines
from sched_jax.io.folders import check_new, claimed
from sched_jax.registry import POLICIES
from sched_jax.run.comparison import Comparison
from sched_jax.run.results import check_out
from sched_jax.run.run_file import RUN_FILE
from sched_jax.scenario.conf_files import flattened, merged
from sched_jax.scenario.presets import SCENARIOS

from . import user_files
from .config import SCENARIO_KEYS, keys_of
from .config import settings as settings
from .resuming import earlier_run
from .targets import Sources, built, built_policy

_NOT_SETTINGS = ("hosts.", "hosts=", "out=", "overwrite=", "report=")
_UNNAMED = (*_NOT_SETTINGS, "sweep=")  # in the folder of a sweep's run
_OPTIONS = tuple(inspect.signature(Comparison).parameters)[2:]
RUN_KEYS = keys_of("run")

shared_traces = ExitStack()  # of the runs of a sweep; the command closes it
claims = ExitStack()  # on the files of one run; the command closes it after each


def policy_from(
    label: str, config: Mapping[str, Any], scenario: Scenario, sources: Sources | None = None
) -> Policy:
    """Builds a policy from its config. Adds the user's own parts in it to `sources`."""
    knobs, sources = dict(config), {} if sources is None else sources
    name = knobs.pop("name", None)
    if "_target_" in knobs:
        return built_policy(label, knobs, sources)
    if name is None:
        raise InputError(
            f"policy/{label}.yaml must give the built-in policy that it varies as name, or your "
            "own as _target_"
        )
    return make_policy(name, scenario, **built(label, knobs, sources))


def preset_of(values: Mapping[str, Any]) -> str:
    """Names the shipped scenario that the chosen one is, or starts from."""
    name, preset = values["scenario"]["name"], values["scenario"].get("preset")
    return str(name if name in tuple(SCENARIOS) else preset or "pollux")


def scenario_from(values: dict[str, Any], sources: Sources | None = None) -> Scenario:
    """Builds the scenario of a config. Adds the user's own parts in it to `sources`."""
    user_files.unload_if_edited()  # here, so that all parts of a run come from the same modules
    if values["trace"] is not None and not (isinstance(values["trace"], str) and values["trace"]):
        raise InputError(f"trace must be the path of a file, not {values['trace']!r}")
    own, sources = values["scenario"], {} if sources is None else sources
    for key in own:
        check_choice(
            "scenario key", key, ("name", "preset", "is_named", "conventions", *SCENARIO_KEYS)
        )
    conventions = own.get("conventions") or {}
    check_knobs("scenario.conventions", conventions, tuple(POLICIES))
    given = [key for key in SCENARIO_KEYS if values[key] is not None]
    preset = preset_of(values) if own.get("is_named", True) else None
    scenario = make_scenario(preset, **{k: built(k, values[k], sources) for k in given})
    return dataclasses.replace(
        scenario, name=str(own["name"]), conventions=merged(scenario.conventions, conventions)
    )


def check_knobs(key: str, knobs: Any, labels: tuple[str, ...]) -> None:
    """Checks that a section holds knobs by policy, for none but the given policies."""
    if not isinstance(knobs, dict) or not all(isinstance(own, dict) for own in knobs.values()):
        raise InputError(f"write a knob as {key}.POLICY.KNOB=VALUE")
    for label in knobs:
        check_choice(f"policy under {key}", label, labels)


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
    paths = {label: source.path for label, source in sources.items()}
    is_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    # A search may launch the same run twice at once. The second waits, and then skips it.
    hosts.by_first(lambda: claims.enter_context(claimed(out / RUN_FILE, wait=is_sweep)))
    if is_sweep and not overwrite:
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
