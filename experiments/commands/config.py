"""Turns Hydra's config into the arguments of the library.

The library takes changes to a scenario or policy, and reads the shipped values itself. It must know
which is which: `cluster.file` replaces the scenario's sizes but not the user's, and tuned knobs
replace a policy's defaults but not the user's. So the shipped values are taken out again here.
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, cast

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from sched_jax import InputError, Scenario, make_scenario
from sched_jax.cluster.spec import CLUSTER_KEYS, MATRIX_KEY
from sched_jax.errors import check_choice
from sched_jax.io.formats.records import ReadSpec
from sched_jax.scenario.conf_files import CONF, flattened, merged, names_in, read_conf

SCENARIO_KEYS = tuple(inspect.signature(make_scenario).parameters)[1:]
_HELP_INDENT = " " * 20


def keys_of(command: str) -> tuple[str, ...]:
    """Lists the keys of a command's YAML file, and those of a scenario if it runs one."""
    keys = [key for key in read_conf(command) if key != "hydra"]
    return tuple(dict.fromkeys([*keys, *(SCENARIO_KEYS if "trace" in keys else ())]))


def section_help(section: str) -> str:
    """Lists the keys of a section such as `cluster`, as lines for `--help`."""
    part = ReadSpec if section == "read" else getattr(Scenario(name=""), section)
    keys = [field.name for field in dataclasses.fields(part)]
    text = " ".join([*CLUSTER_KEYS, MATRIX_KEY] if section == "cluster" else keys)
    return f"\n{_HELP_INDENT}".join(textwrap.wrap(text, 100 - len(_HELP_INDENT)))


def own_folders() -> list[str]:
    """Lists the folders of `--config-dir`."""
    sources = HydraConfig.get().runtime.config_sources
    return [source.path for source in sources if source.schema == "file"]


def settings(config: DictConfig, keys: Collection[str]) -> dict[str, Any]:
    """Gives a plain value for each of `keys`, without those of the shipped scenario and policy.

    Any other key would have no effect, so it is refused.
    """
    hydra = config.hydra if "hydra" in config else HydraConfig.get()
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    values = cast(dict[str, Any], OmegaConf.to_container(own, resolve=True))
    if "scenario" in keys:
        values = _as_changes(values, hydra)
    for key in values:
        check_choice("key", key, keys)
    return {key: values.get(key) for key in keys}


def _as_changes(values: dict[str, Any], hydra: Any) -> dict[str, Any]:
    scenario, policy = values.get("scenario") or {}, values.get("policy") or {}
    for group, node in {"scenario": scenario, "policy": policy}.items():
        if not isinstance(node, dict):
            raise InputError(f"{group} must name a file in the group {group}, not {node!r}")
    chosen, stated = hydra.runtime.choices, set(_stated_keys(hydra))
    shipped: dict[str, Any] = {}
    if scenario.get("preset") is not None:
        check_choice("scenario.preset", scenario["preset"], names_in("scenario"))
        shipped |= flattened(read_conf(f"scenario/{scenario['preset']}"))
    for name in (chosen.get("policy"), policy.get("name")):
        if name in names_in("policy"):
            shipped |= flattened(read_conf(f"policy/{name}"), "policy.")
            break
    for key in (*stated, "scenario.preset", "policy.name"):
        shipped.pop(key, None)
    values = _without(values, shipped, "")
    scenario = {"name": chosen.get("scenario") or "pollux", **(values.get("scenario") or {})}
    if values.get("trace") and scenario["name"] == "pollux" and "scenario" not in stated:
        scenario["is_named"] = False  # so the trace's jobs take their recorded durations
    # A scenario's file without `@package _global_` has its keys here.
    inside = {key: scenario.pop(key) for key in SCENARIO_KEYS if key in scenario}
    unset = [key for key in inside if values.get(key) is None]
    return merged(inside, values) | {key: inside[key] for key in unset} | {"scenario": scenario}


def _without(node: dict[str, Any], shipped: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    kept = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value:
            if rest := _without(value, shipped, f"{key}."):
                kept[name] = rest
        elif key not in shipped or shipped[key] != value:
            kept[name] = value
    return kept


def _stated_keys(hydra: Any) -> Iterator[str]:
    """Finds the keys that the user has set, which count even if they repeat a shipped value."""
    for override in OverridesParser.create().parse_overrides(list(hydra.overrides.task)):
        yield from flattened({override.key_or_group: override.value()})
    folders = own_folders()
    yield from _keys_in(PurePosixPath(str(hydra.job.config_name)), "", folders)
    for group, name in hydra.runtime.choices.items():
        yield from _keys_in(PurePosixPath(group, str(name)), group, folders)


def _keys_in(name: PurePosixPath, package: str, folders: list[str]) -> Iterator[str]:
    """Finds the keys in one of the user's YAML files, and in those of theirs that it extends."""
    file = f"{str(name).removesuffix('.yaml').lstrip('/')}.yaml"
    paths = [Path(folder, file) for folder in folders if Path(folder, file).is_file()]
    if not paths or (CONF / file).exists():  # Hydra prefers a shipped file
        return
    text = paths[0].read_text(encoding="utf-8")
    if header := re.search(r"^# *@package +(\S+)", text, re.MULTILINE):
        package = header[1].removeprefix("_global_").lstrip(".")
    content = yaml.safe_load(text) or {}
    for entry in content.pop("defaults", None) or ():
        if isinstance(entry, str):
            yield from _keys_in(name.parent / entry.partition("@")[0], package, folders)
    yield from flattened(content, package and f"{package}.")
