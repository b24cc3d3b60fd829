"""`sched-jax train`: trains a network or tunes knobs, and writes a checkpoint."""

import json
import sys
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from sched_jax import InputError, Policy, Scenario, make_policy
from sched_jax.comparison import Comparison, runnable_policies
from sched_jax.errors import as_tuple, check_flag
from sched_jax.io.versioned import write_file
from sched_jax.learn.dars.recipe import Recipe
from sched_jax.learn.dars.training import CHECKPOINT_FILE, train_dars
from sched_jax.learn.tune import OBJECTIVES, tune
from sched_jax.report.table import change, grid, with_interval
from sched_jax.settings import CHECKPOINT_VERSION

from .common import SCENARIO_KEYS, new_file, out_folder, policy_from, scenario_from, settings, show

_KEYS = (
    "policy",
    "policies",
    "objective",
    "train",
    "replicas",
    "seed",
    "out",
    "overwrite",
    "trim",
    *SCENARIO_KEYS,
)


def run(config: DictConfig) -> None:
    values = settings(config, _KEYS)
    scenario = scenario_from(values)
    has_policy = HydraConfig.get().runtime.choices["policy"] is not None
    if has_policy == (values["policies"] is not None) or (values["policy"] and not has_policy):
        raise InputError("give either policy=NAME, with its knobs, or policies=[A,B] or all")
    if has_policy and values["policy"].get("name") == "dars":
        _train(values, scenario)
    elif values["train"]:
        raise InputError("the train keys apply only to policy=dars")
    else:
        _tune(values | {"objective": values["objective"] or "jct"}, scenario)


def _train(values: dict[str, Any], scenario: Scenario) -> None:
    knobs = {knob: value for knob, value in values["policy"].items() if knob != "name"}
    if values["objective"] is not None:
        knobs.setdefault("objective", values["objective"])
    if values["trim"]:
        raise InputError("trim does not apply to training dars")
    if not isinstance(values["train"], dict):
        raise InputError(f"train takes keys, such as train.KEY=VALUE, not {values['train']!r}")
    folder, recipe = out_folder(values["out"]), Recipe.of(values["train"])
    overwrite = check_flag("overwrite", values["overwrite"])
    options = {key: values[key] for key in ("replicas", "seed")}
    curve = train_dars(scenario, knobs, recipe, folder, overwrite=overwrite, log=_log, **options)
    best = min(curve, key=lambda row: row["loss"])
    show(f"Wrote {folder / CHECKPOINT_FILE}, the best at {best['episodes']:,} episodes")


def _tune(values: dict[str, Any], scenario: Scenario) -> None:
    starts = _starts(values, scenario)
    path = new_file(values["out"], "checkpoint.json", check_flag("overwrite", values["overwrite"]))
    options = {key: values[key] for key in ("objective", "replicas", "seed", "trim")}
    about = Comparison(
        scenario, {n: p for n, (p, _) in starts.items()}, replicas=options["replicas"]
    )
    knobs, validation, rows = {}, {}, []
    for name, (start, given) in starts.items():
        fixed = given | set(scenario.conventions.get(name, {}))
        tuned = tune(name, start, scenario, fixed=fixed, log=_log, **options)
        is_objective = f"metric == '{OBJECTIVES[options['objective']][0]}'"
        before, after = (row for _, row in tuned.validation.summary.query(is_objective).iterrows())
        paired = tuned.validation.paired.query(is_objective).iloc[0]
        knobs[name] = tuned.knobs
        validation[name] = {"before": round(before["mean"], 4), "after": round(after["mean"], 4)}
        rows.append([name, with_interval(before), with_interval(after), change(paired)])
    checkpoint = {
        "format_version": CHECKPOINT_VERSION,
        "knobs": knobs,
        "validation": validation,
        "config": {key: value for key, value in about.config.items() if key != "policies"}
        | options,
    }
    write_file(path, json.dumps(checkpoint, indent=1))
    show(f"{options['objective']} on validation replicas, with 95% intervals\n")
    show(grid(["policy", "before", "after", "change, paired"], rows))
    show(f"\nWrote {path}")


def _log(line: str) -> None:
    print(line, file=sys.stderr)


def _starts(values: dict[str, Any], scenario: Scenario) -> dict[str, tuple[Policy, set[str]]]:
    """Each policy to start from, and the knobs that the user has fixed."""
    if values["policies"] is None:
        policy = values["policy"] or {}
        start = policy_from("policy", policy, scenario)
        return {policy["name"]: (start, set(policy))}
    names = as_tuple(values["policies"])
    if "dars" in names:
        raise InputError("dars has a network to train: give it alone, as policy=dars")
    if values["policies"] == "all":
        names = tuple(name for name in runnable_policies(scenario) if name != "dars")
    # From the defaults, not from what ships, so that this reproduces what ships.
    return {
        str(name): (make_policy(str(name), **scenario.conventions.get(str(name), {})), set())
        for name in names
    }
