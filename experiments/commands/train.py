"""`sched-jax train`: trains a network or tunes knobs, and writes a checkpoint."""

import json
from functools import partial
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from sched_jax import InputError, Policy, Scenario, make_policy
from sched_jax.backend import hosts
from sched_jax.backend.compiler import reusing_traces
from sched_jax.errors import as_tuple, check_choice, check_flag
from sched_jax.io.versioned import write_file
from sched_jax.learn.checkpoints import CHECKPOINT_FILE
from sched_jax.learn.goals import Objective
from sched_jax.registry import POLICIES, names_where
from sched_jax.report.progress import log
from sched_jax.report.table import change, grid, with_interval
from sched_jax.run.comparison import Comparison, runnable_policies
from sched_jax.run.training import train
from sched_jax.run.tuning import OBJECTIVES, tune
from sched_jax.scenario.conf_files import flattened
from sched_jax.scenario.knobs import CHECKPOINT_VERSION, knobs_of
from sched_jax.scenario.presets import SCENARIOS

from .common import new_file, out_folder, show
from .config import SCENARIO_KEYS, keys_of, merged, policy_from, scenario_from, settings
from .targets import built

_TRAINED = names_where(lambda record: record.trainer)


@reusing_traces()
def run(config: DictConfig) -> None:
    values = settings(config, keys_of("train"))
    hosts.join(values["hosts"])
    mixture = _mixture(values)
    scenario = mixture[0][0]
    is_own = "_target_" in (values["policy"] or {})
    has_policy = is_own or HydraConfig.get().runtime.choices["policy"] is not None
    if has_policy == (values["policies"] is not None) or (values["policy"] and not has_policy):
        raise InputError("give either policy=NAME, with its knobs, or policies=[A,B] or all")
    if is_own or (has_policy and values["policy"].get("name") in _TRAINED):
        _train(values, mixture)
    elif any(values[key] for key in ("train", "tensorboard", "vary", "scenarios")):
        raise InputError(
            f"vary, scenarios and the train keys apply only to {', '.join(_TRAINED)} and networks "
            "of your own"
        )
    else:
        _tune(values | {"objective": values["objective"] or "jct"}, scenario)


def _mixture(values: dict[str, Any]) -> list[tuple[Scenario, Any]]:
    """Lays each entry of `scenarios` over the command's own keys."""
    if (entries := values["scenarios"]) is None:
        return [(scenario_from(values), {})]
    mixture = []
    for entry in as_tuple(entries):
        keys = dict(entry) if isinstance(entry, dict) else {"scenario": entry}
        own, scenario = keys.pop("train", {}), values["scenario"]
        if (name := keys.pop("scenario", None)) is not None:
            check_choice("scenario", name, SCENARIOS)
            scenario = scenario | {"name": name, "preset": name}
        for key in keys:
            check_choice("key of an entry of scenarios", key, ("scenario", "train", *SCENARIO_KEYS))
        changes = merged({key: values[key] for key in SCENARIO_KEYS}, keys)
        mixture.append((scenario_from(changes | {"scenario": scenario}), own))
    if not mixture:
        raise InputError("scenarios must list at least one")
    return mixture


def _train(values: dict[str, Any], mixture: list[tuple[Scenario, Any]]) -> None:
    knobs, keys, objective = dict(values["policy"]), values["train"], values["objective"]
    if values["trim"]:
        raise InputError("trim does not apply to training a network")
    if "_target_" in knobs:
        policy: Any = partial(policy_from, "policy", knobs, mixture[0][0])
        knobs = {}
        if objective is not None and isinstance(keys, dict):
            keys = {"utility_share": Objective.named(objective).index, **keys}
    else:
        knobs = built("policy", knobs, {})
        policy = knobs.pop("name")
        if "objective" in knobs_of(POLICIES[policy].default) and objective is not None:
            knobs.setdefault("objective", objective)
        elif objective not in (None, "jct"):
            raise InputError(f"{policy} trains only for objective=jct")
    folder = out_folder(values["out"])
    options = {key: values[key] for key in ("replicas", "seed", "overwrite", "tensorboard")}
    if values["callback"] is not None:
        options["callback"] = built("callback", values["callback"], {})
    vary = values["vary"]
    options["vary"] = flattened(vary) if isinstance(vary, dict) else vary
    train(policy, mixture, folder, knobs=knobs, recipe=keys, progress=True, **options)
    show(f"Wrote {folder / CHECKPOINT_FILE}")


def _tune(values: dict[str, Any], scenario: Scenario) -> None:
    starts = _starts(values, scenario)
    overwrite = check_flag("overwrite", values["overwrite"])
    path = hosts.by_first(lambda: new_file(values["out"], "checkpoint.json", overwrite))
    options = {key: values[key] for key in ("objective", "replicas", "seed", "trim")}
    about = Comparison(
        scenario, {n: p for n, (p, _) in starts.items()}, replicas=options["replicas"]
    )
    knobs, validation, rows = {}, {}, []
    for name, (start, given) in starts.items():
        fixed = given | set(scenario.conventions.get(name, {}))
        knobs[name], results = tune(name, start, scenario, fixed=fixed, log=log, **options)
        is_objective = f"metric == '{OBJECTIVES[options['objective']][0]}'"
        before, after = (row for _, row in results.summary.query(is_objective).iterrows())
        paired = results.paired.query(is_objective).iloc[0]
        # A learned placer is stored by its name or file. One of the user's own is not stored.
        if "placer" in given and isinstance(values["policy"]["placer"], str):
            knobs[name]["placer"] = values["policy"]["placer"]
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


def _check_tunable(name: object) -> None:
    if name in _TRAINED:
        raise InputError(f"{name} has a model to train: give it alone, as policy={name}")
    if name in tuple(POLICIES) and not POLICIES[str(name)].tunable:
        raise InputError(f"{name} has nothing to tune")


def _starts(values: dict[str, Any], scenario: Scenario) -> dict[str, tuple[Policy, set[str]]]:
    """Gives each policy to start from, with the knobs that the user has fixed."""
    if values["policies"] is None:
        policy = values["policy"] or {}
        _check_tunable(policy.get("name"))
        start = policy_from("policy", policy, scenario)
        return {policy["name"]: (start, set(policy))}
    names = as_tuple(values["policies"])
    for name in names:
        _check_tunable(name)
    if values["policies"] == "all":
        names = tuple(name for name in runnable_policies(scenario) if POLICIES[name].tunable)
    # From the defaults, not from what ships, so that this reproduces what ships.
    return {
        str(name): (make_policy(str(name), **scenario.conventions.get(str(name), {})), set())
        for name in names
    }
