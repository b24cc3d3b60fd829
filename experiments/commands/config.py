"""Turns the config that Hydra has merged into the arguments of the library.

Its keys hold only what the user has set, in their files or on the command line. The library lays
those over the preset, so a command and a Python call give the same scenario and policies.
"""

import dataclasses
import inspect
import textwrap
from collections.abc import Collection, Mapping
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from sched_jax import InputError, Policy, Scenario, make_policy, make_scenario
from sched_jax.cluster.spec import CLUSTER_KEYS, MATRIX_KEY
from sched_jax.errors import check_choice
from sched_jax.io.formats.records import ReadSpec
from sched_jax.registry import POLICIES
from sched_jax.scenario.conf_files import read_conf
from sched_jax.scenario.presets import SCENARIOS

from .targets import Sources, built, built_policy

SCENARIO_KEYS = tuple(inspect.signature(make_scenario).parameters)[1:]
_HELP_INDENT = " " * 20


def keys_of(command: str) -> tuple[str, ...]:
    """Lists the keys and groups of a command's YAML file, and of the files that it extends."""
    content = read_conf(command)
    keys = [key for key in content if key not in ("hydra", "defaults")]
    for entry in content.get("defaults", ()):
        if isinstance(entry, dict):
            keys += [group for group in entry if not group.startswith("override ")]
        elif entry != "_self_":
            keys += keys_of(entry)
    return tuple(keys)


def section_help(section: str) -> str:
    """Lists the keys of a section such as `cluster`, as lines for `--help`."""
    part = ReadSpec if section == "read" else getattr(Scenario(name=""), section)
    keys = [field.name for field in dataclasses.fields(part)]
    text = " ".join([*CLUSTER_KEYS, MATRIX_KEY] if section == "cluster" else keys)
    return f"\n{_HELP_INDENT}".join(textwrap.wrap(text, 100 - len(_HELP_INDENT)))


def merged(*configs: Mapping[str, Any]) -> dict[str, Any]:
    """Lays each nested mapping over those before it."""
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.merge(*configs)))


def settings(config: DictConfig, keys: Collection[str]) -> dict[str, Any]:
    """Gives a plain value for each of `keys`. Any other key would do nothing, and is refused."""
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    for group in ("scenario", "policy"):
        if not isinstance(node := values.get(group), dict | None):
            raise InputError(f"{group} must name a file in the group {group}, not {node!r}")
    if "scenario" in keys:
        own_scenario = values.get("scenario") or {}
        # A scenario's file without `@package _global_` has its keys there.
        for key in own_scenario.keys() & SCENARIO_KEYS:
            in_file, later = own_scenario.pop(key), values.get(key)
            values[key] = in_file if later is None else merged({key: in_file}, {key: later})[key]
        values["scenario"] = _named(own_scenario, values.pop("preset", None))
    for key in values:
        check_choice("key", key, keys)
    return {key: values.get(key) for key in keys}


def _named(own: dict[str, Any], shipped: Any) -> dict[str, Any]:
    """Gives the `scenario` keys with a `name`, and with the `preset` if the user chose any."""
    for key in own:
        check_choice("scenario key", key, ("name", "preset", "conventions", *SCENARIO_KEYS))
    if shipped is not None and shipped not in [read_conf(f"scenario/{n}") for n in SCENARIOS]:
        raise InputError(
            "a preset's values cannot be set or merged: write cluster.KEY, not preset.cluster.KEY. "
            "To train in several, write scenarios=[A,B]"
        )
    chosen = HydraConfig.get().runtime.choices["scenario"]
    name, preset = own.get("name", chosen), own.get("preset") or (shipped and shipped["name"])
    if preset is not None:
        check_choice("scenario.preset", preset, SCENARIOS)
    preset = name if name in tuple(SCENARIOS) else preset or (name and "pollux")
    return own | {"name": str(name or preset or "pollux"), "preset": preset}


def scenario_from(values: Mapping[str, Any], sources: Sources | None = None) -> Scenario:
    """Builds the scenario of a config. Adds the user's own parts in it to `sources`."""
    if values["trace"] is not None and not (isinstance(values["trace"], str) and values["trace"]):
        raise InputError(f"trace must be the path of a file, not {values['trace']!r}")
    own, sources = values["scenario"], {} if sources is None else sources
    check_knobs("scenario.conventions", conventions := own.get("conventions") or {}, POLICIES)
    changes = {k: built(k, values[k], sources) for k in SCENARIO_KEYS if values[k] is not None}
    scenario = make_scenario(own["preset"], **changes)
    fixed = {
        name: {**scenario.conventions.get(name, {}), **conventions[name]} for name in conventions
    }
    return dataclasses.replace(
        scenario, name=own["name"], conventions={**scenario.conventions, **fixed}
    )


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


def check_knobs(key: str, knobs: Any, labels: Collection[str]) -> None:
    """Checks that a section holds knobs by policy, for none but the given policies."""
    if not isinstance(knobs, dict) or not all(isinstance(own, dict) for own in knobs.values()):
        raise InputError(f"write a knob as {key}.POLICY.KNOB=VALUE")
    for label in knobs:
        check_choice(f"policy under {key}", label, labels)
